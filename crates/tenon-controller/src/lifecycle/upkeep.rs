//! Keeps the status of a working node's claim current.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{
    Condition, NodeClaim, Quantity, Resources, Status,
    names::condition::{CONSISTENT_STATE_FOUND, CONSOLIDATABLE, INITIALIZED},
};

use crate::{Context, Result, api::set_condition, clock, index::NodeInfo, queue::Requeue};

/// A busy node's stamp is written this often at most.
const STAMP_SPACING: Duration = Duration::from_secs(10);

pub async fn keep_up(context: &Context, claim: &NodeClaim) -> Result<Requeue> {
    let Some(node) = context.index().node_of(claim).cloned() else { return Ok(None) };
    let stored = claim.status.as_ref().and_then(|status| status.last_pod_event_time);
    let seen =
        context.index().last_pod_event(&node.name).and_then(|at| Timestamp::from_second(at.as_second()).ok());
    let latest = stored.max(seen);
    let stamp_wait =
        stored.filter(|_| latest != stored).and_then(|stored| clock::left(stored, STAMP_SPACING));

    let pool = claim.pool().and_then(|name| context.pool(name));
    let calm_needed = pool
        .filter(|pool| !pool.is_static())
        .and_then(|pool| pool.spec.disruption.consolidate_after.duration());
    let calm_since = latest.or(claim.conditions().true_since(INITIALIZED));
    let calm_wait = calm_since.zip(calm_needed).map(|(since, needed)| clock::left(since, needed));
    let consistency = consistency(claim, &node);
    if consistency.status == Status::False {
        context.events.warning(claim, "FailedConsistencyCheck", &consistency.message);
    }

    context
        .edit_claim_status(claim.name(), |status| {
            if stamp_wait.is_none() {
                status.last_pod_event_time = latest;
            }
            match calm_wait {
                Some(None) => {
                    set_condition(&mut status.conditions, claim, Condition::met(CONSOLIDATABLE, ""))
                }
                _ => status.conditions.remove(CONSOLIDATABLE),
            }
            set_condition(&mut status.conditions, claim, consistency.clone());
        })
        .await?;
    Ok(stamp_wait.into_iter().chain(calm_wait.flatten()).min())
}

/// Whether the node has at least nine tenths of what was predicted, of each resource that was asked for.
fn consistency(claim: &NodeClaim, node: &NodeInfo) -> Condition {
    let predicted = claim.status.as_ref().map(|status| Resources::from(&status.capacity)).unwrap_or_default();
    let mut requested = claim.spec.resources.iter().flat_map(|resources| resources.requests.keys());
    let Some(short) = requested.find(|name| node.capacity.get(name) < predicted.get(name) / 10 * 9) else {
        return Condition::met(CONSISTENT_STATE_FOUND, "");
    };
    let [real, predicted] =
        [&node.capacity, &predicted].map(|amounts| Quantity::of(short, amounts.get(short)));
    let message = format!("the Node has {real} of {short}, where {predicted} was predicted");
    Condition::new(CONSISTENT_STATE_FOUND, Status::False, "ConsistencyCheckFailed", message)
}
