//! What every controller runs on, a cloud provider's included: the clock, the write gate, an API client whose
//! writes pass that gate, watches, work queues and leader election.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod client;
mod clock;
mod election;
mod error;
mod gate;
mod queue;
mod refusals;
pub mod watch;

pub use client::{Api, Client, ClientLimits, WriteIntent};
pub use clock::{Panic, compute, now, simulate};
pub use election::{Election, LeaseSettings};
pub use error::{Error, ReconcileErrors, Result};
pub use gate::{Blocked, Write, WriteGate};
pub use queue::{Queue, Requeue, reconcile_span};
