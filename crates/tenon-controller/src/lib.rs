//! Tenon's cluster index and controllers. They know no cloud but through `CloudProvider`.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

pub mod api;
pub mod brake;
mod capacity;
pub mod clock;
mod context;
pub mod disruption;
pub mod drift;
mod error;
pub mod events;
mod garbage;
pub mod index;
mod leader;
mod lifecycle;
mod manager;
mod metrics;
mod observe;
pub mod pause;
mod pool;
mod provisioning;
pub mod queue;
mod reservation;
mod server;
pub mod settings;
mod termination;
pub mod uninstall;
mod watch;

pub use context::Context;
pub use error::{Error, Result};
pub use manager::{Stopped, run, run_without_servers};
pub use settings::Settings;
