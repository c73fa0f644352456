//! What the cloud sells, at what price, and how much of it the account may have.

use std::sync::Arc;

use async_trait::async_trait;
use tenon_api::{Choice, CloudStatus, NodeClassRef};
use tenon_planner::{Catalog, Quota};

#[async_trait]
pub trait Market: Send + Sync {
    /// Keeps sizes, prices and quota fresh, for ever. It only reads, so it runs on a standby too.
    async fn run(self: Arc<Self>);

    /// `None` until the class and the sizes are known. The same `Arc` until something changes.
    ///
    /// For one of [`Classes::observed_kinds`](crate::Classes::observed_kinds), it is an estimate of what the other
    /// provisioner would offer.
    fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>>;

    /// What is left once every launch under way, and each of these claims, has its machine.
    /// A claim that is both is counted once.
    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota;

    fn size_presence(&self, instance_type: &str) -> Presence;

    fn status(&self) -> Arc<CloudStatus> {
        Arc::default()
    }

    /// Takes over what an earlier leader published: its avoidances, and whatever has not been read yet.
    fn restore(&self, _earlier: &CloudStatus) {}

    /// The cloud has taken back a spot VM of this offering, or is about to.
    fn spot_evicted(&self, _choice: &Choice) {}

    /// Forgets every avoidance, and reads the quota again.
    fn retry(&self) {}
}

/// Whether the cloud still lists a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Listed,
    /// Not in the last listing, or nothing is listed yet. A claim's Drifted condition stays as it is.
    Unknown,
    /// Missing from three complete listings in a row.
    Gone,
}
