//! The back-off from consolidations that save nothing.
//!
//! kube-scheduler may place evicted pods otherwise than planned, so that provisioning buys the removed node back.
//! Without a back-off, the same consolidation would then be made again and again.

use jiff::Timestamp;
use tenon_api::{
    ConsolidationBaseline, DisruptionReason, NodePool, Resources, RolloutRecord, Setback, TotalRequests,
};

use super::{DisruptionTimeouts, after, live_pods, nodes_of};
use crate::{
    Snapshot,
    disruption::{CapReason, command::bill_of, price::PRICE_EPSILON},
};

/// A pod that was made smaller in place counts at its successor's size, so that moving it changes nothing.
fn total_requests(snapshot: &Snapshot) -> TotalRequests {
    let shapes = live_pods(snapshot).map(|pod| pod.successor_shape.as_ref().unwrap_or(&pod.shape));
    let requested: Resources = shapes.map(|shape| &shape.requests).sum();
    (requested.cpu, requested.memory)
}

fn baseline(snapshot: &Snapshot, now: Timestamp) -> ConsolidationBaseline {
    let cost = bill_of(snapshot);
    ConsolidationBaseline {
        since: now,
        demand: total_requests(snapshot),
        cost: ((cost + PRICE_EPSILON) * 1e6) as i64,
    }
}

/// To be called before a command for underutilized nodes of the pool starts.
pub fn begin_consolidation(record: &mut RolloutRecord, snapshot: &Snapshot, now: Timestamp) {
    record.consolidating.get_or_insert_with(|| baseline(snapshot, now));
}

/// Why no new consolidation may start.
pub(in crate::disruption) fn consolidation_cap(record: &RolloutRecord, now: Timestamp) -> Option<CapReason> {
    match &record.setback {
        Some(setback) if now < setback.until => Some(CapReason::Setback(setback.until)),
        _ => record.consolidating.is_some().then_some(CapReason::Consolidating),
    }
}

/// Whether a consolidation has saved nothing while the cluster's pods requested what they do now.
pub(in crate::disruption) fn has_been_set_back(record: &RolloutRecord, snapshot: &Snapshot) -> bool {
    record.setback.as_ref().is_some_and(|setback| setback.demand == total_requests(snapshot))
}

/// Once the consolidation under way has finished or timed out, compares the cluster with what it was before.
pub(super) fn advance(
    record: &mut RolloutRecord,
    snapshot: &Snapshot,
    pool: &NodePool,
    timeouts: &DisruptionTimeouts,
    now: Timestamp,
) {
    let is_running = || {
        let mut records = nodes_of(snapshot, pool).filter_map(|node| node.disruption());
        records.any(|record| record.reason == DisruptionReason::Underutilized)
    };
    let is_over =
        |before: &mut ConsolidationBaseline| after(before.since, timeouts.timeout) <= now || !is_running();
    let Some(before) = record.consolidating.take_if(is_over) else { return };

    let (demand, latest) = (before.demand, baseline(snapshot, now));
    record.setback.take_if(|earlier| earlier.demand != demand);
    // The requests can seem less for a while, as when a successor was bound to the node that has gone.
    let has_grown = latest.demand.0 > demand.0 || latest.demand.1 > demand.1;
    if !has_grown && latest.cost >= before.cost {
        let count = record.setback.as_ref().map_or(0, |earlier| earlier.count).saturating_add(1);
        record.setback = Some(Setback { demand, count, until: timeouts.retry_at(count, now) });
    }
}
