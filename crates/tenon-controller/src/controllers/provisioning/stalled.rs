//! Pods that wait because a drain does.
//!
//! A plan takes a leaving node's pods for gone. kube-scheduler counts them until they are, in spreads and
//! affinities. If the drain in turn waits for the pending pod, as a budget or a surge does, neither would end.

use std::sync::Arc;

use jiff::Timestamp;
use tenon_api::{Resources, names::condition::INITIALIZED};
use tenon_planner::{CheckedPlan, Pod, Snapshot, Stage};
use tenon_state::{BINDING_TIMEOUT, has_waited};

/// Takes the pods out of a plan that the scheduler has had time to put where it says, and has not.
pub fn take_stalled_pods(snapshot: &Snapshot, plan: &mut CheckedPlan, now: Timestamp) -> Vec<Arc<Pod>> {
    let has_live_pods =
        |pods: &[Arc<Pod>]| pods.iter().any(|pod| pod.deleted_at.is_none() && !pod.shape.belongs_to_node());
    if !snapshot.nodes.iter().any(|node| node.stage == Stage::Leaving && has_live_pods(&node.pods)) {
        return Vec::new();
    }
    let mut stalled = Vec::new();
    for placement in &mut plan.existing {
        let node = &snapshot.nodes[placement.node];
        // A foreign node is taken to have been ready all along.
        let ready_since = node
            .claim
            .as_ref()
            .map_or(Some(Timestamp::MIN), |claim| claim.conditions().true_since(INITIALIZED));
        let is_stalled = |pod: &mut Arc<Pod>| {
            let has_neighbours = !(pod.shape.spreads.is_empty()
                && pod.shape.affinities.is_empty()
                && pod.shape.anti_affinities.is_empty());
            // Twice the timeout, so that the reservation controller first tries opening the node.
            has_neighbours
                && ready_since.is_some_and(|since| has_waited(pod, since, BINDING_TIMEOUT * 2, now))
        };
        stalled.extend(placement.pods.extract_if(.., is_stalled));
    }
    plan.existing.retain(|placement| !placement.pods.is_empty());
    stalled
}

/// The cluster with the pods of leaving nodes still in place, and only `pods` pending.
pub fn as_the_scheduler_sees_it(mut snapshot: Snapshot, pods: Vec<Arc<Pod>>) -> Snapshot {
    for node in snapshot.nodes.iter_mut().map(Arc::make_mut) {
        // Pods of other nodes stand in here for successors that do not exist yet.
        node.pods.retain(|pod| pod.node.as_ref().is_none_or(|name| *name == node.name));
        if node.stage == Stage::Leaving {
            (node.stage, node.allocatable) = (Stage::Running, Resources::default());
        }
    }
    Snapshot { pending: pods, ..snapshot }
}
