//! The status of a running node's claim, and the advice for its pods.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{
    Condition, NodeClaim, NodePool, Quantity, Resources, Status,
    names::condition::{CONSISTENT_STATE_FOUND, INITIALIZED},
    time,
};
use tenon_planner::{Pod, pod::Protection};
use tenon_runtime::Requeue;
use tenon_state::{Index, NodeInfo, surge};

use crate::brake::Loss;

/// A busy node's `lastPodEventTime` is written this often at most, as in Karpenter.
const POD_EVENT_SPACING: Duration = Duration::from_secs(10);
/// A node that is NotReady for this long has failed. It is longer than a reboot, and shorter than the five minutes
/// after which Kubernetes evicts the pods.
const NOT_READY_TIMEOUT: Duration = Duration::from_mins(3);

#[derive(Debug, PartialEq)]
pub struct Upkeep {
    pub node: String,
    pub last_pod_event: Option<Timestamp>,
    pub is_consolidatable: bool,
    pub consistency: Condition,
    /// Since when the node has been NotReady, once that counts as its failure.
    pub failed_at: Option<Timestamp>,
    pub loss: Loss,
}

pub fn next(
    index: &Index,
    claim: &NodeClaim,
    node: &NodeInfo,
    pool: Option<&NodePool>,
    now: Timestamp,
) -> (Upkeep, Requeue) {
    let not_ready_since =
        node.conditions.iter().find(|it| it.kind == "Ready" && it.status != "True").and_then(|it| it.since);
    let until_failed = not_ready_since.and_then(|since| time::left(since, NOT_READY_TIMEOUT, now));

    let stored = claim.status.as_ref().and_then(|status| status.last_pod_event_time);
    let seen = index.last_pod_event(&node.name).and_then(|at| Timestamp::from_second(at.as_second()).ok());
    let latest = stored.max(seen);
    let until_written =
        stored.filter(|_| latest != stored).and_then(|stored| time::left(stored, POD_EVENT_SPACING, now));

    let consolidate_after = pool
        .filter(|pool| !pool.is_static())
        .and_then(|pool| pool.spec.disruption.consolidate_after.duration());
    let quiet_since = latest.or(claim.conditions().true_since(INITIALIZED));
    let consolidatable_at = quiet_since.zip(consolidate_after).map(|(since, wait)| time::after(since, wait));

    let upkeep = Upkeep {
        node: node.name.clone(),
        last_pod_event: if until_written.is_some() { stored } else { latest },
        is_consolidatable: consolidatable_at.is_some_and(|at| at <= now),
        consistency: consistency(claim, node),
        failed_at: not_ready_since.filter(|_| until_failed.is_none()),
        loss: Loss::of(node),
    };
    let waits = [until_failed, until_written, consolidatable_at.and_then(|at| time::until(at, now))];
    (upkeep, waits.into_iter().flatten().min())
}

pub struct Advice {
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// How a pod's annotations will be read, so that its owner learns of a mistake long before a drain depends on it.
pub fn advice(index: &Index, pod: &Pod, now: Timestamp) -> impl Iterator<Item = Advice> {
    let protection = match &pod.shape.protection {
        Protection::Invalid(value) => Some(Advice {
            is_warning: true,
            reason: "InvalidDoNotDisruptAnnotation",
            message: format!(
                "karpenter.sh/do-not-disrupt is {value:?}, neither \"true\" nor a duration, and is ignored"
            ),
        }),
        _ => pod.protected_until().filter(|end| now < *end).map(|end| Advice {
            is_warning: false,
            reason: "DoNotDisruptUntil",
            message: format!("The pod will not be evicted until {end}"),
        }),
    };
    let surge = surge::check(index, pod).and_then(Result::err).map(|cause| Advice {
        is_warning: true,
        reason: "SurgeUnsafe",
        message: format!("The pod will be evicted before it has a successor, because {cause}"),
    });
    protection.into_iter().chain(surge)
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

#[cfg(test)]
mod tests {
    use tenon_api::SpanOrNever;

    use super::*;
    use crate::fixtures::{World, at, node, pod, pool, running_claim};

    #[test]
    fn pod_events_are_written_sparingly_and_put_off_consolidation() {
        let mut pool = pool();
        pool.spec.disruption.consolidate_after = SpanOrNever::After("1h".parse().unwrap());
        let mut claim = running_claim("a");
        claim.status.get_or_insert_default().last_pod_event_time = Some(at(100));
        let mut world = World::running().with(claim);
        world.index.track_changes();
        world = world.with(pod("arrival", 100, Some("a")));
        world.index.take_changes(at(103));

        let cases = [
            (104, (at(100), false), Some(6)),
            (110, (at(103), false), Some(3593)),
            (3703, (at(103), true), None),
        ];
        for (now, (event, is_consolidatable), requeue) in cases {
            let (upkeep, wait) =
                next(&world.index, world.claim(), world.index.node("a").unwrap(), Some(&pool), at(now));
            assert_eq!(
                (upkeep.last_pod_event, upkeep.is_consolidatable, wait),
                (Some(event), is_consolidatable, requeue.map(Duration::from_secs))
            );
        }
    }

    #[test]
    fn a_node_has_failed_once_it_has_been_not_ready_for_longer_than_a_reboot() {
        let world = World::running().with(node("a", false));
        for (now, failed_at, requeue) in [(179, None, Some(Duration::from_secs(1))), (180, Some(at(0)), None)]
        {
            let (upkeep, wait) =
                next(&world.index, world.claim(), world.index.node("a").unwrap(), None, at(now));
            assert_eq!((upkeep.failed_at, wait), (failed_at, requeue));
        }
    }
}
