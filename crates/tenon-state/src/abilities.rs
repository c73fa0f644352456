//! What only a real node can show about its pool's next one: its kubelet's features, and its CSI drivers.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use tenon_api::{NodeClaim, names::condition, time};
use tenon_planner::{Catalog, NodeFeatures};

use crate::{index::Index, node::NodeInfo, observed::Abilities};

/// A driver that has not registered this long after its node did is not coming.
const DRIVER_PATIENCE: Duration = Duration::from_mins(5);
/// How long a node that is gone still counts. Without this memory, a node would be bought for the same pod each time
/// that the last one was removed as empty. With a longer one, an upgrade of the kubelet would go unnoticed.
const MEMORY: Duration = Duration::from_hours(6);

fn shown_by(index: &Index, claim: &NodeClaim, node: &NodeInfo, now: Timestamp) -> Option<Abilities> {
    let conditions = claim.conditions();
    // A driver that has crashed, or has left a node that is shutting down, will still come to the next one.
    let seen = index.drivers_seen.get(&node.name);
    let never_came =
        missing_drivers(index, node, now).filter(|it| seen.is_none_or(|seen| !seen.contains(*it)));
    conditions.is_true(condition::INITIALIZED).then(|| Abilities {
        joined_at: node.created_at,
        seen_at: now,
        is_drifted: conditions.is_true(condition::DRIFTED),
        features: node.features,
        missing_drivers: never_came.cloned().collect(),
    })
}

/// Call it for a node that is going, while its claim is still in the index.
pub(crate) fn remember(index: &mut Index, node: &NodeInfo) {
    let entry = index.claim_of(node).and_then(|claim| {
        let at = node.deleted_at.or(claim.deleted_at())?;
        Some((claim.pool()?.to_owned(), shown_by(index, claim, node, at)?))
    });
    index.departed.extend(entry);
    index.drivers_seen.remove(&node.name);
}

/// The drivers with `preventPodSchedulingIfMissing` that the node has had time to register, and has not.
pub(crate) fn missing_drivers<'a>(
    index: &'a Index,
    node: &NodeInfo,
    now: Timestamp,
) -> impl Iterator<Item = &'a String> + use<'a> {
    let has_had_time = node.created_at.is_none_or(|at| time::left(at, DRIVER_PATIENCE, now).is_none());
    let registered = index.csi_drivers.get(&node.name);
    let is_missing =
        move |driver: &&String| has_had_time && registered.is_none_or(|it| !it.contains_key(*driver));
    index.required_drivers.iter().filter(is_missing)
}

/// The features that a pool's next node will declare, and the drivers that it will lack.
pub(crate) fn of_next_node(
    index: &Index,
    pool: &str,
    claims: &[&NodeClaim],
    catalog: &Catalog,
    now: Timestamp,
) -> (NodeFeatures, BTreeSet<String>) {
    let live = claims.iter().filter_map(|claim| shown_by(index, claim, index.node_of(claim)?, now));
    let (mut drifted, mut current): (Vec<_>, Vec<_>) = live.partition(|it| it.is_drifted);
    if let Some(last) = index.departed.get(pool).filter(|it| now < time::after(it.seen_at, MEMORY)) {
        let known = if last.is_drifted { &mut drifted } else { &mut current };
        if known.is_empty() {
            known.push(last.clone());
        }
    }
    let newest = |nodes: &[Abilities]| nodes.iter().max_by_key(|it| it.joined_at).map(|it| it.features);
    // The successor of a drifted node may differ from it. A guess in the pods' favour costs one node, which corrects it.
    let features = newest(&current).unwrap_or(catalog.node_features | newest(&drifted).unwrap_or_default());
    // One node whose driver is broken must not stop the pool.
    let missing = current.into_iter().map(|it| it.missing_drivers).reduce(|all, one| &all & &one);
    (features, missing.unwrap_or_default())
}
