//! Calls to Azure Resource Manager.
//!
//! Request bodies are the SDK's models, but its client is not used: it repeats a PUT in place of
//! polling, fails a whole page on one unknown value, and logs bodies that hold bootstrap tokens.

mod client;
mod credential;
mod error;
mod operation;
mod permission;
mod scope;
mod throttle;
pub(crate) mod transport;

pub use self::transport::Transport;

pub(crate) use self::{
    client::{Arm, follow},
    error::{ArmError, Refusal, with_sources},
    operation::{Operation, PollBackoff},
    scope::{Kind, Scope, segment},
    transport::network,
};
pub(crate) use permission::{DEPLOY_TO_RESERVATION, Permission};
