//! Promise 6: a running pod is lost only to an eviction, a user's deadline, or the cloud's own act.

use std::time::Duration;

use tenon_runtime::now;
use tenon_sandbox::EventKind;

use super::{Auditor, Write, duration, since};
use crate::{
    kube::{Kind, Object},
    scenario::{Action, Target},
};

/// A pod that tolerates every taint can be bound to a node as its VM is being deleted.
const LAST_MOMENT: Duration = Duration::from_secs(5);

impl Auditor {
    pub(super) fn excuse_losses(&mut self, action: &Action) {
        match action {
            Action::DeleteVm(Target::Named(node))
            | Action::EvictSpot(Target::Named(node))
            | Action::ForceDelete(Kind::Node, Target::Named(node)) => _ = self.destroyed.insert(node.clone()),
            Action::Notice(Target::Named(node), kind, _) if *kind != EventKind::Freeze => {
                self.noticed.insert(node.clone());
                self.destroyed
                    .extend(matches!(kind, EventKind::Preempt | EventKind::Terminate).then(|| node.clone()));
            }
            // Without its finalizer, a Node that is then deleted vanishes before any drain.
            Action::Patch(Kind::Node, Target::Named(node), patch)
                if patch["metadata"].get("finalizers").is_some() =>
            {
                self.destroyed.insert(node.clone());
            }
            _ => {}
        }
    }

    pub(super) fn check_losses(&mut self, write: Write) {
        match write {
            Write::DeleteVm(node) => {
                self.check_is_empty(node, "VM");
                self.destroyed.insert(node.to_owned());
            }
            Write::Delete(Kind::Pod, name) => {
                let pod = self.objects.get(Kind::Pod, name);
                if pod.and_then(|pod| pod.pod().node().map(|node| self.is_due(pod, node))) == Some(false) {
                    self.breach(6, format!("{name} was deleted before any deadline of its node"), &[name]);
                }
            }
            _ => {}
        }
    }

    pub(super) fn check_node_removal(&mut self, old: Option<&Object>, new: Option<&Object>) {
        if let Some(node) = old.filter(|it| it.kind == Kind::Node && it.is_ready && new.is_none()) {
            self.check_is_empty(&node.name, "Node");
        }
    }

    /// Whether the pod must begin to stop now to be gone by its node's deadline.
    fn is_due(&self, pod: &Object, node: &str) -> bool {
        let Some(claim) = self.claim_of(node) else { return false };
        let by_spec = claim
            .deleted_at
            .zip(duration(&claim.spec()["terminationGracePeriod"]))
            .map(|(at, grace)| at + grace);
        // Node repair sets a deadline that has already come, and a notice the cloud's own.
        let by_repair = claim
            .annotation("karpenter.sh/nodeclaim-termination-timestamp")
            .filter(|_| self.is_repairing() || self.noticed.contains(node));
        let deadline = by_spec.into_iter().chain(by_repair.and_then(|time| time.parse().ok())).min();
        let grace =
            Duration::from_secs(pod.spec()["terminationGracePeriodSeconds"].as_u64().unwrap_or(30) + 2);
        deadline.is_some_and(|deadline| deadline <= now() + grace)
    }

    fn check_is_empty(&mut self, node: &str, what: &str) {
        if self.destroyed.contains(node) || self.objects.get(Kind::Node, node).is_some_and(|it| !it.is_ready)
        {
            return;
        }
        let decided =
            self.claim_of(node).and_then(|claim| claim.true_since("InstanceTerminating")).unwrap_or_else(now);
        let is_lost = |pod: &&std::sync::Arc<Object>| {
            let bound = pod.true_since("PodScheduled").unwrap_or_default();
            pod.pod().is_running()
                && pod.deleted_at.is_none()
                && !self.is_due(pod, node)
                && since(bound) > since(decided) + LAST_MOMENT
        };
        let lost = self.workloads_on(node).find(is_lost).map(|pod| pod.name.clone());
        if let Some(pod) = lost {
            self.breach(
                6,
                format!("the {what} {node} was deleted under the running pod {pod}"),
                &[node, &pod],
            );
        }
    }
}
