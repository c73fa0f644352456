//! Keeps the status of a working node's claim current.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{
    Condition, NodeClaim, Quantity, Resources, Status,
    names::condition::{CONSISTENT_STATE_FOUND, CONSOLIDATABLE, INITIALIZED},
};
use tenon_planner::pod::Protection;

use crate::{
    Context, Result, api::set_condition, brake, clock, events::Event, index::NodeInfo, queue::Requeue,
};

/// A busy node's stamp is written this often at most.
const STAMP_SPACING: Duration = Duration::from_secs(10);
/// Longer than a reboot, and shorter than the five minutes after which Kubernetes evicts the pods.
const UNREADY_PATIENCE: Duration = Duration::from_mins(3);
/// Events live for an hour.
const ADVICE_REPEAT: Duration = Duration::from_secs(3600);

pub async fn keep_up(context: &Context, claim: &NodeClaim) -> Result<Requeue> {
    let Some(node) = context.index().node_of(claim).cloned() else { return Ok(None) };
    advise_pods(context, &node.name);
    let failure_wait = report_failure(context, claim, &node).await?;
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
    Ok(stamp_wait.into_iter().chain(calm_wait.flatten()).chain(failure_wait).min())
}

/// Tells the pool's brake of a node that stays NotReady. Its pods will be bought another, which may fare the same.
async fn report_failure(context: &Context, claim: &NodeClaim, node: &NodeInfo) -> Result<Requeue> {
    let unready = node.conditions.iter().find(|it| it.kind == "Ready" && it.status != "True");
    let Some(since) = unready.and_then(|it| it.since) else { return Ok(None) };
    if let Some(wait) = clock::left(since, UNREADY_PATIENCE) {
        return Ok(Some(wait));
    }
    brake::record_loss(
        context,
        claim,
        since,
        &format!("Node {} turned NotReady soon after it joined", node.name),
    )
    .await?;
    Ok(None)
}

/// Tells pods how their annotations will be read, long before a drain depends on it.
fn advise_pods(context: &Context, node: &str) {
    let index = context.index();
    for pod in index.pods_on(node).filter(|pod| pod.deleted_at.is_none()) {
        let protection = match &pod.shape.protection {
            Protection::Invalid(value) => {
                let message = format!(
                    "karpenter.sh/do-not-disrupt is {value:?}, neither \"true\" nor a duration, and is ignored"
                );
                Some(Event::warning(pod, "InvalidDoNotDisruptAnnotation", message))
            }
            _ => pod.protected_until().filter(|end| tenon_runtime::now() < *end).map(|end| {
                Event::normal(pod, "DoNotDisruptUntil", format!("The pod will not be evicted until {end}"))
            }),
        };
        let surge = index.surge(pod).and_then(Result::err).map(|cause| {
            Event::warning(
                pod,
                "SurgeUnsafe",
                format!("The pod will be evicted before it has a successor, because {cause}"),
            )
        });
        protection
            .into_iter()
            .chain(surge)
            .for_each(|event| context.events.publish(event.every(ADVICE_REPEAT)));
    }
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
