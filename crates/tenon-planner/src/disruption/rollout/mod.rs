//! The rules that update a pool's [`RolloutRecord`]. Each function changes the record that it is given, and
//! the caller stores it.
//!
//! `drift` paces the replacement of drifted nodes, and halts it if the new ones are bad. `consolidation` backs
//! off from consolidations that save nothing. `caps` turns the record into limits on new commands.

mod consolidation;
mod drift;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tenon_api::{Backoff, DisruptionReason, NodePool, RolloutRecord, time};

pub use self::{
    consolidation::begin_consolidation,
    drift::{fail, revision_of},
};
pub(super) use self::{
    consolidation::{consolidation_cap, has_been_set_back},
    drift::{max_in_flight, soaks_until},
};
use super::caps::policies;
use crate::{Node, Pod, Snapshot};

/// The wait after repeated failures grows to 64 times the first.
const MOST_DOUBLINGS: u32 = 6;
/// The period of `maxNodesPerHour`.
const HOUR: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy, Debug)]
pub struct DisruptionTimeouts {
    /// For replacements to be initialized, and for a chosen node to become drainable.
    pub timeout: Duration,
    /// For a moved pod to be Ready.
    pub ready_timeout: Duration,
    /// The wait after the first failure. It doubles with each further one.
    pub backoff: Duration,
}

impl DisruptionTimeouts {
    fn retry_at(&self, failures: usize, now: Timestamp) -> Timestamp {
        let retries = u32::try_from(failures.saturating_sub(1)).unwrap_or(u32::MAX);
        after(now, Backoff::doubling(self.backoff, MOST_DOUBLINGS).delay(retries))
    }
}

/// To be called before a node of the pool is drained. A second call changes nothing.
pub fn begin_drain(
    record: &mut RolloutRecord,
    snapshot: &Snapshot,
    pool: &NodePool,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) {
    if node.movable_pods().next().is_none() && !pool.is_static() {
        return;
    }
    let since = after(now, Duration::ZERO);
    if policies(snapshot, pool).any(|policy| policy.spec.max_nodes_per_hour.is_some()) {
        record.drained.entry(node.claim_name().to_owned()).or_insert(since);
    }
    if reason == DisruptionReason::Drifted {
        drift::begin_move(record, snapshot, node, since);
    }
}

/// Brings the record up to date. `revision` is `None` while the pool's class is not ready.
pub fn advance(
    record: &mut RolloutRecord,
    snapshot: &Snapshot,
    pool: &NodePool,
    revision: Option<&str>,
    timeouts: &DisruptionTimeouts,
    now: Timestamp,
) {
    record.drained.retain(|_, at| now.duration_since(*at) < HOUR);
    drift::advance(record, snapshot, pool, revision, timeouts, now);
    consolidation::advance(record, snapshot, pool, timeouts, now);
}

/// Whether [`begin_drain`] has entered the claim.
pub(super) fn has_recorded(record: &RolloutRecord, claim: &str) -> bool {
    record.moves.contains_key(claim) || record.drained.contains_key(claim)
}

pub(super) fn drained_in_last_hour(record: &RolloutRecord, now: Timestamp) -> usize {
    record.drained.values().filter(|at| now.duration_since(**at) < HOUR).count()
}

/// In whole seconds, like the `creationTimestamp` of the pods that these times are compared with.
fn after(start: Timestamp, wait: Duration) -> Timestamp {
    let later = time::after(start, wait);
    Timestamp::from_second(later.as_second()).unwrap_or(later)
}

fn nodes_of<'a>(snapshot: &'a Snapshot, pool: &'a NodePool) -> impl Iterator<Item = &'a Node> {
    snapshot.nodes.iter().map(|node| &**node).filter(|node| node.pool() == Some(pool.name()))
}

/// Each workload pod that is not being deleted, once. The snapshot has a pod that is about to move twice: on its
/// node, and as pending or on its next node.
fn live_pods(snapshot: &Snapshot) -> impl Iterator<Item = &Pod> {
    let placed = snapshot.nodes.iter().flat_map(|node| {
        node.movable_pods().filter(|pod| pod.node.as_ref().is_none_or(|name| *name == node.name))
    });
    let pods = placed.chain(snapshot.pending.iter().filter(|pod| pod.node.is_none()));
    pods.map(|pod| &**pod).filter(|pod| pod.deleted_at.is_none())
}
