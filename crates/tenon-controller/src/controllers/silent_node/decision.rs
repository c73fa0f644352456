//! Whether a silent node is taken to have lost its OS disk.
//!
//! The cloud does not report the loss. So a node is kept whenever its silence may be part of an outage.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tenon_api::{ClaimPhase, NodeClaim, time};
use tenon_runtime::Requeue;
use tenon_state::{Index, NodeCondition, NodeInfo};

use crate::breaker::too_many_unhealthy;

/// Twice the time after which Kubernetes evicts the node's pods, and longer than a reboot.
pub const LONGEST_SILENCE: Duration = Duration::from_mins(10);
/// When an outage ends, its nodes come back within this time of each other.
const RECOVERY: Duration = Duration::from_mins(5);
pub const RECHECK: Duration = Duration::from_mins(2);

pub struct View<'a> {
    pub index: &'a Index,
    pub claim: &'a NodeClaim,
    /// How long this process has had a current view of the cluster.
    pub stable_for: Duration,
    pub done: Done,
}

/// What this reconcile has found so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Done {
    pub runs_on_ephemeral_disk: Option<bool>,
    pub nodes_listed: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(Requeue),
    Keep {
        node: Arc<NodeInfo>,
        cause: Cause,
    },
    CheckVm,
    /// A watch that lags may not have shown this node recover, or the others fail.
    ReadNodes,
    Remove(Arc<NodeInfo>),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("it has karpenter.sh/do-not-disrupt")]
    Protected,
    #[error("its Node cannot be read")]
    Unreadable,
    #[error("it holds the local volume of PersistentVolumeClaim {0}")]
    LocalVolume(String),
    #[error("{0}")]
    Breaker(String),
    #[error("Node {0} has just come back, and this one may follow")]
    OthersRecover(String),
    #[error("its VM is not known to be running on an ephemeral OS disk")]
    DiskNotLost,
}

pub fn next(view: &View, now: Timestamp) -> Step {
    let View { index, claim, stable_for, done } = *view;
    let node = index.node_of(claim).filter(|_| index.phase(claim) == ClaimPhase::Running);
    // A kubelet that reports False still has its certificate.
    let Some((node, silent_since)) = node.and_then(|node| Some((node.clone(), since(node, "Unknown")?)))
    else {
        return Step::Wait(None);
    };
    // While Tenon could not reach the API server, the kubelet may not have been able to either.
    let unobserved = LONGEST_SILENCE.checked_sub(stable_for).filter(|left| !left.is_zero());
    if let Some(wait) = time::left(silent_since, LONGEST_SILENCE, now).max(unobserved) {
        return Step::Wait(Some(wait));
    }
    if let Some(cause) = protection(index, &node).or_else(|| outage(view, silent_since, now)) {
        return Step::Keep { node, cause };
    }
    match (done.runs_on_ephemeral_disk, done.nodes_listed) {
        (None, _) => Step::CheckVm,
        (Some(false), _) => Step::Keep { node, cause: Cause::DiskNotLost },
        (_, None) => Step::ReadNodes,
        // The index still has nodes that are gone, which the breaker has counted as healthy.
        (_, Some(listed)) if listed < index.nodes().count() => Step::Wait(Some(RECHECK)),
        _ => Step::Remove(node),
    }
}

fn protection(index: &Index, node: &NodeInfo) -> Option<Cause> {
    if node.do_not_disrupt {
        Some(Cause::Protected)
    } else if index.why_unreadable::<Node>(&node.name).is_some() {
        Some(Cause::Unreadable)
    } else {
        index.storage().local_claims().get(node.name.as_str()).map(|id| Cause::LocalVolume((*id).to_owned()))
    }
}

fn outage(view: &View, silent_since: Timestamp, now: Timestamp) -> Option<Cause> {
    let is_unhealthy = |node: &NodeInfo| readiness(node).is_some_and(|ready| ready.status != "True");
    let breaker = |pool| too_many_unhealthy(view.index, pool, is_unhealthy);
    // The last nodes to come back are too few for the breaker. A node that joined since was not in the outage.
    let has_just_recovered = |other: &&Arc<NodeInfo>| {
        other.created_at.is_some_and(|created| created < silent_since)
            && since(other, "True").is_some_and(|ready| time::left(ready, RECOVERY, now).is_some())
    };
    let recovered = || view.index.nodes().find(has_just_recovered);
    (breaker(view.claim.pool()).or_else(|| breaker(None)).map(Cause::Breaker))
        .or_else(|| Some(Cause::OthersRecover(recovered()?.name.clone())))
}

fn readiness(node: &NodeInfo) -> Option<&NodeCondition> {
    node.conditions.iter().find(|condition| condition.kind == "Ready")
}

/// Since when the node's `Ready` condition has had this status.
fn since(node: &NodeInfo, status: &str) -> Option<Timestamp> {
    readiness(node).filter(|ready| ready.status == status)?.since
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::Time};
    use serde_json::json;
    use tenon_api::names::{annotation::DO_NOT_DISRUPT, condition, label};

    use super::*;
    use crate::fixtures::{World, annotated, at, claim_with, deleted, node, running_claim};

    fn node_with(name: &str, status: &str, since: Option<i64>) -> core::Node {
        let mut node = node(name, true);
        let ready = &mut node.status.as_mut().unwrap().conditions.as_mut().unwrap()[0];
        (ready.status, ready.last_transition_time) = (status.into(), since.map(|since| Time(at(since))));
        node
    }

    fn silent(name: &str) -> core::Node {
        node_with(name, "Unknown", Some(100))
    }

    /// The node `a` is silent, and `b` is Ready.
    fn world() -> World {
        World::running().with(silent("a")).with(running_claim("b")).with(node("b", true))
    }

    /// The steps of one reconcile at `at(700)`.
    fn steps(world: &World, stable_for: u64, is_ephemeral: bool) -> String {
        let (mut done, mut names) = (Done::default(), String::new());
        let (index, claim, stable_for) = (&world.index, world.claim(), Duration::from_secs(stable_for));
        let listed = index.nodes().filter(|node| node.name != "gone").count();
        loop {
            match next(&View { index, claim, stable_for, done }, at(700)) {
                Step::CheckVm => {
                    (done.runs_on_ephemeral_disk, names) = (Some(is_ephemeral), names + "CheckVm ")
                }
                Step::ReadNodes => (done.nodes_listed, names) = (Some(listed), names + "ReadNodes "),
                Step::Remove(_) => return names + "Remove",
                Step::Keep { cause: Cause::Breaker(_), .. } => return names + "Breaker",
                Step::Keep { cause, .. } => return format!("{names}{cause:?}"),
                wait => return format!("{names}{wait:?}"),
            }
        }
    }

    #[test]
    fn a_node_is_removed_only_after_a_silence_that_was_watched_and_on_an_ephemeral_disk() {
        let joining = claim_with("a", &[condition::LAUNCHED, condition::REGISTERED]);
        let cases = [
            (world(), 600, true, "CheckVm ReadNodes Remove"),
            (world(), 600, false, "CheckVm DiskNotLost"),
            (world(), 30, true, "Wait(Some(570s))"),
            (world().with(node_with("a", "Unknown", Some(101))), 600, true, "Wait(Some(1s))"),
            (world().with(node_with("a", "Unknown", None)), 600, true, "Wait(None)"),
            (world().with(node("a", false)), 600, true, "Wait(None)"),
            (world().with(node("a", true)), 600, true, "Wait(None)"),
            (world().with(node("gone", true)), 600, true, "CheckVm ReadNodes Wait(Some(120s))"),
            (world().with(joining), 600, true, "Wait(None)"),
            (world().with(deleted(running_claim("a"))), 600, true, "Wait(None)"),
        ];
        for (row, (world, stable_for, is_ephemeral, expected)) in cases.into_iter().enumerate() {
            assert_eq!(steps(&world, stable_for, is_ephemeral), expected, "row {row}");
        }
    }

    #[test]
    fn a_node_is_kept_if_an_outage_could_be_the_cause_or_a_user_may_want_it() {
        let mut successor = node_with("new", "True", Some(690));
        successor.metadata.creation_timestamp = Some(Time(at(680)));
        let here =
            json!([{"matchExpressions": [{"key": label::HOSTNAME, "operator": "In", "values": ["a"]}]}]);
        let volume = json!({"metadata": {"name": "pv"}, "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": here}}}});
        let volume: core::PersistentVolume = serde_json::from_value(volume).unwrap();
        let data = json!({"metadata": {"name": "data", "namespace": "n"}, "spec": {"volumeName": "pv"}});
        let data: core::PersistentVolumeClaim = serde_json::from_value(data).unwrap();
        let large = || (0..20).fold(world(), |world, n| world.with(node(&format!("foreign-{n}"), true)));
        let cases = [
            (large().with(running_claim("c")).with(silent("c")), "Breaker"),
            (world().with(silent("foreign")), "Breaker"),
            (large().with(silent("foreign")), "CheckVm ReadNodes Remove"),
            (world().with(node("b", false)), "Breaker"),
            (world().with(node_with("b", "True", Some(401))), r#"OthersRecover("b")"#),
            (world().with(node_with("b", "True", Some(400))), "CheckVm ReadNodes Remove"),
            (world().with(successor), "CheckVm ReadNodes Remove"),
            (world().with(annotated(silent("a"), DO_NOT_DISRUPT, "true")), "Protected"),
            (world().with(volume).with(data), r#"LocalVolume("n/data")"#),
        ];
        for (row, (world, expected)) in cases.into_iter().enumerate() {
            assert_eq!(steps(&world, 600, true), expected, "row {row}");
        }
    }
}
