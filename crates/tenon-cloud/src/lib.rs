//! What Tenon asks of a cloud: one trait for each job, and a [`Cloud`] that holds all three.
//!
//! Methods that are not async answer from memory. A new provider must pass [`conformance::check`].
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod catalog_cache;
mod classes;
pub mod conformance;
mod error;
mod machines;
mod market;
#[cfg(test)]
mod memory;

use std::sync::Arc;

pub use catalog_cache::{CatalogCache, Listing, is_suspicious_loss};
pub use classes::{ClassImages, ClassKind, ClassState, Classes, Drift};
pub use error::CloudError;
pub use machines::{Claimed, Deletion, Instance, InstanceState, MachineRef, Machines, RepairPolicy};
pub use market::{Market, Presence};
use tokio::sync::watch;

/// One cloud's provider.
#[derive(Clone)]
pub struct Cloud {
    /// For metrics: `azure`.
    pub name: &'static str,
    pub classes: Arc<dyn Classes>,
    pub market: Arc<dyn Market>,
    pub machines: Arc<dyn Machines>,
    /// Fires when an answer of `classes` or `market` may have changed. Clone it and call `mark_unchanged`.
    pub changes: watch::Receiver<()>,
}

impl Cloud {
    /// Runs [`Classes::run`] and [`Market::run`], for ever.
    pub async fn run(self) {
        tokio::join!(self.market.run(), self.classes.run());
    }
}
