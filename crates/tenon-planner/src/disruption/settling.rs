//! `consolidateAfter`: a node whose pods have just changed is *settling*, and is left alone.
//!
//! kube-scheduler gives each new pod to the emptiest node, so a steady stream of small, short-lived pods
//! would keep every idle node settling for ever. A node that has been idle for twice `consolidateAfter` is
//! therefore *overdue*, and is consolidated all the same.

use jiff::Timestamp;
use rustc_hash::FxHashSet;
use tenon_api::names::condition;

use crate::{Node, Pool, Snapshot, Stage};

/// Until when a node's pods have changed too lately for consolidation to take from it or add to it.
pub(super) fn settling_until(node: &Node, pool: &Pool, now: Timestamp) -> Option<Timestamp> {
    let claim = node.claim.as_ref()?;
    let last_event = claim.status.as_ref().and_then(|status| status.last_pod_event_time);
    let since = last_event.or(claim.conditions().true_since(condition::INITIALIZED))?;
    let wait = pool.object.spec.disruption.consolidate_after.duration()?;
    Some(since.checked_add(wait).unwrap_or(Timestamp::MAX)).filter(|until| now < *until)
}

/// Whether a node has been idle for twice `consolidateAfter`.
pub(super) fn has_long_been_idle(node: &Node, pool: &Pool, now: Timestamp) -> bool {
    let wait = pool.object.spec.disruption.consolidate_after.duration();
    node.idle_since
        .zip(wait)
        .is_some_and(|(since, wait)| since.checked_add(wait.saturating_mul(2)).is_ok_and(|end| end <= now))
}

/// The overdue nodes. Each pool keeps one of them for the next small pods, unless a busy node has a quarter
/// of that one's CPU and memory free.
pub(super) fn overdue_nodes(snapshot: &Snapshot, now: Timestamp) -> FxHashSet<&str> {
    let mut overdue = FxHashSet::default();
    let by_pool = snapshot.nodes_by_pool();
    for pool in &snapshot.pools {
        let members = by_pool.get(pool.name()).into_iter().flatten().copied();
        let working = members.filter(|node| node.stage == Stage::Running && node.ready);
        let (mut idle, busy): (Vec<_>, Vec<_>) =
            working.partition(|node| has_long_been_idle(node, pool, now));
        idle.retain(|node| settling_until(node, pool, now).is_some());
        let Some(first) = idle.first() else { continue };
        let has_room = |node: &&std::sync::Arc<Node>| {
            let room = node.room();
            let free = room.resources();
            let is_busy = !Node::is_idle(&node.load(), &node.allocatable);
            is_busy && free.cpu >= first.allocatable.cpu / 4 && free.memory >= first.allocatable.memory / 4
        };
        let kept = usize::from(!busy.iter().any(has_room));
        overdue.extend(idle.into_iter().skip(kept).map(|node| node.name.as_str()));
    }
    overdue
}
