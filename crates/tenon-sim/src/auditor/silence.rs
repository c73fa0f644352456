//! Promises 3, 4 and 6 for a node that is silent while its VM runs: when it may be removed, and when it must be.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    Auditor, POOL,
    disruption::{DO_NOT_DISRUPT, IN_FLIGHT},
    since,
};
use crate::{
    kube::{Kind, Object},
    scenario::Fault,
};

const LONGEST_SILENCE: Duration = Duration::from_mins(10);
const MOST_UNHEALTHY_PERCENT: usize = 20;

/// The status of a node that says it is not Ready or has fallen silent, and for how long that has been so.
fn trouble(node: &Object) -> Option<(&str, Duration)> {
    let ready = node.condition("Ready").filter(|_| !node.is_ready)?;
    let began: Timestamp = ready["lastTransitionTime"].as_str()?.parse().ok()?;
    Some((ready["status"].as_str()?, since(began)))
}

impl Auditor {
    pub(crate) fn saw_wipe(&mut self, node: String) {
        self.wiped.insert(node);
        self.reasons.saw_loss();
        self.waiting.excuse_lost_node();
    }

    pub(super) fn follow_wiped(&mut self, old: Option<&Object>, new: Option<&Object>) {
        let Some(node) = old.filter(|it| it.kind == Kind::Node && self.wiped.contains(&it.name)) else {
            return;
        };
        // Repair counts the loss against the pool only when it removes the node.
        if new.is_none_or(|new| new.deleted_at != node.deleted_at) {
            self.reasons.saw_loss();
            self.waiting.excuse_lost_node();
        }
        if new.is_none() {
            self.wiped.remove(&node.name);
        }
    }

    /// For an unhealthy node whose claim is deleted though it has not expired, and no budget has admitted it.
    pub(super) fn objection_to_removing_silent(&self, node: &Object) -> Option<(u8, String)> {
        let is_faulty =
            |fault: &Fault| matches!(fault, Fault::Node(it, _) if it.as_name() == Some(&node.name));
        // Any other node may have lost its VM.
        let has_vm = self.wiped.contains(&node.name) || self.faults.iter().any(is_faulty);
        let (status, lasted) = trouble(node).filter(|_| has_vm && !self.is_repairing())?;
        let objections = [
            (status != "Unknown" || lasted < LONGEST_SILENCE, 3, "its kubelet had not been silent for long"),
            (self.has_held(Kind::Node, &node.name), 3, "its Node has do-not-disrupt"),
            (self.is_one_of_many(node, IN_FLIGHT, 1), 3, "many nodes are unhealthy with it"),
            (self.local_volume_on(node).is_some(), 6, "its node holds a local volume"),
        ];
        objections.into_iter().find_map(|(holds, promise, what)| holds.then(|| (promise, what.to_owned())))
    }

    /// Whether a node that can never rejoin has a reason to be there at rest.
    pub(super) fn may_stay_silent(&self, node: &Object) -> bool {
        node.annotation(DO_NOT_DISRUPT) == Some("true")
            || self.local_volume_on(node).is_some()
            || self.is_one_of_many(node, Duration::ZERO, 0)
    }

    /// Whether too many nodes of its pool, or of the cluster, have been unhealthy for `time`. Up to `just_gone`
    /// healthy nodes may have left since the controller counted.
    fn is_one_of_many(&self, node: &Object, time: Duration, just_gone: usize) -> bool {
        let pool_of = |node: &Object| self.claim_of(&node.name).and_then(|claim| claim.label(POOL));
        let are_many = |nodes: Vec<&Arc<Object>>| {
            let unhealthy = nodes.iter().filter(|it| trouble(it).is_some_and(|(_, lasted)| lasted >= time));
            unhealthy.count() > ((nodes.len() + just_gone) * MOST_UNHEALTHY_PERCENT).div_ceil(100)
        };
        let (all, pool) = (self.objects.all(Kind::Node), pool_of(node));
        are_many(all.clone().collect())
            || (pool.is_some() && are_many(all.filter(|other| pool_of(other) == pool).collect()))
    }
}
