//! What Tenon asks of a cloud.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod catalog_cache;
pub mod conformance;
mod error;
mod gate;
#[cfg(test)]
mod memory;
mod provider;
pub mod watch;

pub use catalog_cache::{CatalogCache, Listing, is_suspicious_loss};
pub use error::CloudError;
pub use gate::{Blocked, Pause, Write, WriteGate};
pub use provider::{
    Claimed, ClassKind, ClassState, CloudProvider, Deletion, Drift, Instance, InstanceState, Presence,
    RepairPolicy,
};
