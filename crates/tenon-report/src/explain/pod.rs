//! Why a pod is pending, or what its node is.

use std::sync::Arc;

use anyhow::Context;
use tenon_api::{Held, Quantity, WaitReason, names::resource, text};
use tenon_planner::{
    Node, Pod, checked_plan,
    eviction::{self, Verdict},
    pod::Surge,
};
use tenon_state::surge;

use super::{Explainer, Explanation};
use crate::{output, plan::FAILED_CHECK, problems, status::State};

impl Explainer<'_> {
    /// `id` is `namespace/name`.
    pub fn pod(&self, id: &str) -> anyhow::Result<Explanation> {
        let pod = self.index.pod(id).with_context(|| format!("there is no pod {id}, or it has finished"))?;
        let has_pod = |node: &&Arc<Node>| match &pod.node {
            Some(name) => node.name == *name,
            None => node.pods.iter().any(|other| other.uid == pod.uid),
        };
        let node = self.snapshot.nodes.iter().find(has_pod);
        let published = self.published_cause(pod, node.is_some());
        let (summary, cause) = match (&pod.node, node) {
            (Some(name), _) => (format!("is bound to node {name}"), None),
            (None, Some(node)) => (
                format!(
                    "is pending, and assigned to NodeClaim {}, which is {:?}",
                    node.claim_name(),
                    State::of(self.index, node)
                ),
                None,
            ),
            (None, None) if published.is_some() => ("is pending".to_owned(), None),
            (None, None) => ("is pending".to_owned(), Some(self.why_pending(pod)?)),
        };
        let mut explanation = self.explanation("Pod", id, summary);
        let lead = |held: &Held<WaitReason>| {
            if held.reason < WaitReason::HasRoom { "It cannot be placed" } else { "It waits" }
        };
        explanation
            .add("Why it is pending", published.map(|it| format!("{}: {}", lead(it), it.message)).or(cause));
        explanation.add("Next step", published.map(|it| problems::next_step(it.reason).to_owned()));
        let requests = pod.shape.requests.iter().filter(|(name, _)| *name != resource::PODS);
        let requests: Vec<_> =
            requests.map(|(name, amount)| format!("{name} {}", Quantity::of(name, amount))).collect();
        explanation
            .add("Requests", [if requests.is_empty() { "none".to_owned() } else { requests.join(", ") }]);
        if let Some(node) = node {
            explanation.add("Its node", self.size(node).into_iter().chain(self.start_up(node)));
        }
        if pod.node.is_some() {
            explanation.add("What would hold up its eviction", self.eviction_obstacle(pod));
        }
        Ok(explanation)
    }

    /// The status names only a few pods of each workload, so the others take the cause that their workload has.
    fn published_cause(&self, pod: &Pod, is_assigned: bool) -> Option<&Held<WaitReason>> {
        let (published, workload) = (self.index.published().filter(|_| !self.lacks_leader)?, pod.workload());
        let applies = |held: &&Held<WaitReason>| match held.reason {
            WaitReason::Starting | WaitReason::Planning => false,
            WaitReason::Paused
            | WaitReason::WatchFailing
            | WaitReason::WriteFailing
            | WaitReason::LaunchesFailing => true,
            _ => !is_assigned,
        };
        let own =
            published.waiting_pods.iter().filter(|held| pod.is_provisionable() && held.owner == workload);
        let named = own.clone().find(|held| held.names.contains(&pod.name));
        named.or_else(|| own.filter(applies).find(|held| held.count > held.names.len())).filter(applies)
    }

    fn why_pending(&self, pod: &Arc<Pod>) -> anyhow::Result<String> {
        if pod.deleted_at.is_some() {
            return Ok("It is being deleted, so no node is bought for it.".to_owned());
        }
        if pod.shape.belongs_to_node() {
            let unschedulable =
                self.index.unschedulable_daemon_pods().find(|(other, _)| other.uid == pod.uid);
            let place = unschedulable
                .map_or(String::new(), |(_, node)| format!(" The scheduler cannot fit it on {node}."));
            return Ok(format!("It belongs to one node, so no other is bought for it.{place}"));
        }
        if let Some(request) = self.index.requests().holding(pod) {
            let name = request.metadata.name.as_deref().unwrap_or_default();
            return Ok(format!(
                "It is part of ProvisioningRequest {name}, so no node is bought for it alone. {}",
                request.why_pods_wait()
            ));
        }
        if !pod.unschedulable {
            return Ok("The scheduler has not marked it Unschedulable, so no node is bought for it: it has \
                       scheduling gates, has not been tried yet, or waits for pods that it preempted."
                .to_owned());
        }
        // All pending pods are planned, since they share nodes and limits with this one.
        let plan = checked_plan(self.snapshot, &self.options.planner).context(FAILED_CHECK)?;
        let includes = |pods: &[Arc<Pod>]| pods.iter().any(|other| other.uid == pod.uid);
        if let Some(new) = plan.new_nodes.iter().find(|node| includes(&node.pods)) {
            let (price, pods) = (output::price(new.offering.price), text::count(new.pods.len(), "pod"));
            return Ok(format!(
                "No node has room. NodePool {} can buy {} for {pods}, at {price} an hour. If no claim appears, \
                 see the events, and check that the controller runs and that its pod scope includes this pod.",
                new.pool,
                new.choice()
            ));
        }
        let existing = plan.existing.iter().find(|placed| includes(&placed.pods));
        if let Some(node) = existing.and_then(|placed| self.snapshot.nodes.get(placed.node)) {
            return Ok(format!(
                "Node {} ({:?}) has room for it, so nothing is bought.",
                node.name,
                State::of(self.index, node)
            ));
        }
        let unplaced = plan.unplaced.iter().find(|group| includes(&group.pods));
        Ok(format!("It cannot be placed: {}", unplaced.context("the plan leaves the pod out")?.reason))
    }

    pub(super) fn eviction_obstacle(&self, pod: &Pod) -> Option<String> {
        if let Some(end) = pod.deleted_at {
            return Some(format!("it is shutting down, and its grace period ends at {end}"));
        }
        if pod.is_protected(self.now) {
            let until = pod.protected_until().map_or(String::new(), |end| format!(" until {end}"));
            return Some(format!("it has the annotation karpenter.sh/do-not-disrupt{until}"));
        }
        let awaits_successor = matches!(&pod.shape.surge, Surge::Begun(deployment) if pod.ready && surge::lacks_ready_pod(self.index, deployment));
        if awaits_successor || surge::check(self.index, pod) == Some(Ok(())) {
            return Some("it stays until its successor is Ready".to_owned());
        }
        match eviction::verdict(pod, self.index.pod_budgets().map(Arc::as_ref)) {
            Verdict::Allowed => None,
            Verdict::Exempt(budget) | Verdict::Refused(budget) => {
                Some(format!("PodDisruptionBudget {} allows no eviction now", budget.name))
            }
            Verdict::SeveralBudgets(all) => Some(format!(
                "several PodDisruptionBudgets select it: {}",
                text::list(all.iter().map(|b| &b.name), 3)
            )),
        }
    }
}
