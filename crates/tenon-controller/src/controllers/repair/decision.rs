//! Whether a node is unhealthy enough to be removed, and whether too many others are too.

use std::sync::Arc;

use jiff::Timestamp;
use tenon_api::{NodeClaim, time};
use tenon_cloud::RepairPolicy;
use tenon_runtime::Requeue;
use tenon_state::{Index, NodeInfo};

use crate::breaker::too_many_unhealthy;

pub struct View<'a> {
    pub index: &'a Index,
    pub claim: &'a NodeClaim,
    pub policies: &'a [RepairPolicy],
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(Requeue),
    Blocked { node: Arc<NodeInfo>, cause: String },
    Repair { node: Arc<NodeInfo>, policy: RepairPolicy, failed_at: Timestamp },
}

pub fn next(view: &View, now: Timestamp) -> Step {
    let claim = view.claim;
    let node = view.index.node_of(claim).filter(|_| claim.node_name().is_some());
    let Some((node, (policy, since))) =
        node.and_then(|node| Some((node.clone(), first_due(view.policies, node)?)))
    else {
        return Step::Wait(None);
    };
    if let Some(wait) = time::left(since, policy.toleration, now) {
        return Step::Wait(Some(wait));
    }
    let is_being_repaired =
        claim.deleted_at().is_some() && claim.termination_deadline().is_some_and(|deadline| deadline <= now);
    if is_being_repaired {
        return Step::Wait(None);
    }
    match too_many_unhealthy(view.index, claim.pool(), |node| first_due(view.policies, node).is_some()) {
        Some(cause) => Step::Blocked { node, cause },
        None => Step::Repair { node, policy, failed_at: since },
    }
}

/// Of the policies that a node breaks, the one whose toleration ends first, and since when the node has broken it.
/// A condition without a time is never due.
fn first_due(policies: &[RepairPolicy], node: &NodeInfo) -> Option<(RepairPolicy, Timestamp)> {
    let broken = |policy: &RepairPolicy| {
        let found =
            node.conditions.iter().find(|c| c.kind == policy.condition && c.status == policy.status)?;
        Some((*policy, found.since.unwrap_or(Timestamp::MAX)))
    };
    policies.iter().filter_map(broken).min_by_key(|(policy, since)| time::after(*since, policy.toleration))
}

/// The message of a repair's event. A claim that was deleted before only has its drain cut short.
pub fn describe(claim: &NodeClaim, policy: &RepairPolicy, since: Timestamp) -> String {
    let action =
        if claim.deleted_at().is_some() { "Ending the drain of the node" } else { "Removing the node" };
    let RepairPolicy { condition, status, .. } = policy;
    format!(
        "{action}, which has had {condition}={status} since {since:.0}. Its pods are deleted, whatever protects them"
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tenon_api::names::annotation::TERMINATION_TIMESTAMP;

    use super::*;
    use crate::fixtures::{World, annotated, at, deleted, node, running_claim};

    #[test]
    fn one_unhealthy_node_is_repaired_after_its_toleration_and_two_of_two_are_not() {
        let unhealthy = || World::running().with(node("a", false));
        let repaired = annotated(deleted(running_claim("a")), TERMINATION_TIMESTAMP, &at(600).to_string());
        let cases = [
            (World::running(), 600, "idle"),
            (unhealthy(), 599, "wait"),
            (unhealthy(), 600, "repair"),
            (unhealthy().with(running_claim("b")).with(node("b", true)), 600, "repair"),
            (unhealthy().with(running_claim("b")).with(node("b", false)), 600, "blocked"),
            (unhealthy().with(deleted(running_claim("a"))), 600, "repair"),
            (unhealthy().with(repaired), 600, "idle"),
        ];
        let policies =
            &[RepairPolicy { condition: "Ready", status: "False", toleration: Duration::from_mins(10) }];
        for (row, (world, now, expected)) in cases.into_iter().enumerate() {
            let step = match next(&View { index: &world.index, claim: world.claim(), policies }, at(now)) {
                Step::Wait(None) => "idle",
                Step::Wait(Some(_)) => "wait",
                Step::Blocked { .. } => "blocked",
                Step::Repair { .. } => "repair",
            };
            assert_eq!(step, expected, "row {row}");
        }
    }
}
