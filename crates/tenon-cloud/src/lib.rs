//! What Tenon asks of a cloud.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod error;
mod gate;
mod provider;

pub use error::CloudError;
pub use gate::{Blocked, Pause, Write, WriteGate};
pub use provider::{
    Claimed, ClassKind, ClassState, CloudProvider, Deletion, Drift, Instance, InstanceState, Presence,
};
