//! Where a claim is in its life. Everything that depends on that asks [`ClaimPhase::of`].

use crate::{
    NodeClaim,
    names::{
        annotation,
        condition::{INITIALIZED, INSTANCE_TERMINATING, REGISTERED},
    },
};

/// The state of a claim's Node object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NodeStatus {
    Missing,
    Present,
    /// It has a `deletionTimestamp`, and a finalizer keeps it.
    Deleted,
}

/// Derived from the claim and its Node each time, and never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClaimPhase {
    /// It has no VM yet.
    Launching,
    /// Its VM exists, and no Node has been registered for it yet.
    Joining,
    /// Its Node is registered, and not yet ready for pods.
    Initializing,
    Running,
    /// It had a Node, which is gone.
    NodeLost,
    /// A command of drift or consolidation has chosen it, or it has a notice, and it is not deleted yet. It may still be given back.
    Disrupting,
    /// Its Node is being deleted, and the claim is not yet.
    NodeDeleted,
    /// It will never be a working node, and is deleted as soon as no pause forbids that.
    Failed,
    /// It is being deleted: its pods are evicted and their volumes detach.
    Draining,
    /// It is being deleted, and the cloud has been asked to delete its VM.
    DeletingVm,
}

impl ClaimPhase {
    pub fn of(claim: &NodeClaim, node: NodeStatus) -> Self {
        let is = |condition| claim.conditions().is_true(condition);
        if claim.deleted_at().is_some() {
            if is(INSTANCE_TERMINATING) { Self::DeletingVm } else { Self::Draining }
        } else if claim.annotation(annotation::FAILED).is_some() {
            Self::Failed
        } else if node == NodeStatus::Deleted {
            Self::NodeDeleted
        } else if claim.disruption().valid().is_some() || claim.is_interrupted() {
            Self::Disrupting
        } else if node == NodeStatus::Missing && claim.node_name().is_some() {
            Self::NodeLost
        } else if claim.provider_id().is_none() {
            Self::Launching
        } else if is(INITIALIZED) {
            Self::Running
        } else if is(REGISTERED) {
            Self::Initializing
        } else {
            Self::Joining
        }
    }

    /// Whether the claim has a `deletionTimestamp`.
    pub fn is_deleted(self) -> bool {
        matches!(self, Self::Draining | Self::DeletingVm)
    }

    /// Whether someone has decided that the node goes. Nobody has for [`Self::NodeLost`].
    pub fn is_leaving(self) -> bool {
        self.is_deleted() || matches!(self, Self::Failed | Self::NodeDeleted | Self::Disrupting)
    }

    pub fn is_starting(self) -> bool {
        matches!(self, Self::Launching | Self::Joining | Self::Initializing)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{ClaimPhase::*, NodeStatus::*, *};

    const AT: &str = "2027-01-15T08:00:00Z";

    fn claim(facts: &str) -> NodeClaim {
        let mut claim = json!({
            "metadata": {},
            "spec": {"nodeClassRef": {"group": "g", "kind": "K", "name": "n"}, "requirements": []},
        });
        let mut conditions = Vec::new();
        let record = json!({"command": "x", "reason": "Empty", "since": AT, "place": 0}).to_string();
        for fact in facts.split_whitespace() {
            match fact {
                "vm" => claim["status"]["providerID"] = json!("azure:///vm"),
                "named" => claim["status"]["nodeName"] = json!("node"),
                "deleted" => claim["metadata"]["deletionTimestamp"] = json!(AT),
                "failed" => claim["metadata"]["annotations"][annotation::FAILED] = json!("why"),
                "chosen" => claim["metadata"]["annotations"][annotation::DISRUPTION] = json!(record),
                "garbled" => claim["metadata"]["annotations"][annotation::DISRUPTION] = json!("{"),
                kind => conditions.push(json!({"type": kind, "status": "True", "lastTransitionTime": AT})),
            }
        }
        claim["status"]["conditions"] = json!(conditions);
        serde_json::from_value(claim).unwrap()
    }

    #[test]
    fn the_first_matching_phase_wins() {
        // The predicates are: starting, leaving, deleted.
        for (facts, node, phase, predicates) in [
            ("", Missing, Launching, [true, false, false]),
            ("vm", Missing, Joining, [true, false, false]),
            ("vm", Present, Joining, [true, false, false]),
            ("vm named Registered", Present, Initializing, [true, false, false]),
            ("vm named Registered Initialized", Present, Running, [false; 3]),
            ("vm named Initialized garbled", Present, Running, [false; 3]),
            ("vm named Initialized InstanceTerminating", Present, Running, [false; 3]),
            ("vm named Initialized", Missing, NodeLost, [false; 3]),
            ("vm named Initialized chosen", Missing, Disrupting, [false, true, false]),
            ("vm named Initialized chosen", Deleted, NodeDeleted, [false, true, false]),
            ("vm named chosen failed", Deleted, Failed, [false, true, false]),
            ("vm named chosen failed deleted", Deleted, Draining, [false, true, true]),
            ("vm named failed deleted InstanceTerminating", Deleted, DeletingVm, [false, true, true]),
        ] {
            assert_eq!(ClaimPhase::of(&claim(facts), node), phase, "{facts}, {node:?}");
            assert_eq!(
                [phase.is_starting(), phase.is_leaving(), phase.is_deleted()],
                predicates,
                "{phase:?}"
            );
        }
    }
}
