//! Whether there is anything to plan, and what to do about a plan's pods. The planner decides what to buy.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use tenon_api::{NodeClaim, Resources, WaitReason};
use tenon_planner::{CheckedPlan, Pod, Pool, Snapshot, Unplaced, launch};
use tenon_state::{Assignments, Index};

use crate::{findings::WaitingPods, ownership::Ownership};

/// What a pass has to plan for. It is read from the index, which costs far less than a snapshot.
#[derive(Debug, PartialEq)]
pub struct Work {
    /// The leaving claims that have pods to move.
    pub drains: BTreeSet<String>,
    pub has_unassigned_pods: bool,
}

impl Work {
    pub fn of(index: &Index, ownership: &Ownership, now: Timestamp) -> Self {
        let drains = ownership
            .claims(index)
            .filter(|claim| index.phase(claim).is_leaving() && index.has_pods_to_move(claim));
        let assigned = Assignments::of(index, now).pods;
        Self {
            drains: drains.map(|claim| claim.name().to_owned()).collect(),
            has_unassigned_pods: index.unbound_pods().any(|pod| {
                pod.is_provisionable()
                    && !assigned.contains(&pod.uid)
                    && index.requests().holding(pod).is_none()
            }),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.drains.is_empty() && !self.has_unassigned_pods
    }
}

#[derive(Debug)]
pub enum Step<'a> {
    /// Add pods to the plan record of a claim that is starting or reserved.
    Assign {
        claim: &'a str,
        pods: &'a [Arc<Pod>],
    },
    /// Keep an open node from disruption until the scheduler has put pods on it.
    Nominate {
        node: &'a str,
        pods: &'a [Arc<Pod>],
    },
    ReportUnplaced(&'a Unplaced),
    ReportNothingOnSale(&'a Pool),
}

/// No pending pod is to wait for a node whose image may not boot.
pub fn close_starting_canaries(snapshot: &mut Snapshot) {
    let is_canary = |claim: &Arc<NodeClaim>| claim.is_image_canary() && !claim.plan().replaces.is_empty();
    for node in snapshot
        .nodes
        .iter_mut()
        .filter(|it| it.stage.is_starting() && it.claim.as_ref().is_some_and(is_canary))
    {
        Arc::make_mut(node).allocatable = Resources::default();
    }
}

/// Notes why the plan buys no node for some pods.
pub fn note_waiting_pods(snapshot: &Snapshot, plan: &CheckedPlan, waiting: &mut WaitingPods) {
    plan.unplaced.iter().for_each(|group| waiting.add(&group.pods, group.cause, &group.reason));
    for (node, pods) in plan.existing.iter().filter_map(|it| Some((snapshot.nodes.get(it.node)?, &it.pods))) {
        if !node.stage.is_starting() {
            waiting.add(
                pods,
                WaitReason::HasRoom,
                &format!("node {} has room for it, so nothing is bought", node.name),
            );
        }
    }
}

/// The steps for the pods that a plan buys no node for.
pub fn next<'a>(snapshot: &'a Snapshot, plan: &'a CheckedPlan) -> Vec<Step<'a>> {
    let placed = plan.existing.iter().filter_map(|placement| {
        let (node, pods) = (snapshot.nodes.get(placement.node)?, &placement.pods);
        Some(match node.claim.as_ref().filter(|claim| node.stage.is_starting() || claim.plan().reserved) {
            Some(claim) => Step::Assign { claim: claim.name(), pods },
            None => Step::Nominate { node: &node.name, pods },
        })
    });
    let sells_nothing =
        |pool: &&Pool| !plan.unplaced.is_empty() && pool.blocked.is_none() && !launch::has_offering(pool);
    placed
        .chain(plan.unplaced.iter().map(Step::ReportUnplaced))
        .chain(snapshot.pools.iter().filter(sells_nothing).map(Step::ReportNothingOnSale))
        .collect()
}

#[cfg(test)]
mod tests {
    use tenon_api::{
        Requirement,
        names::{annotation::PLAN, condition::LAUNCHED, label},
    };

    use super::*;
    use crate::fixtures::{World, annotated, at, claim, claim_with, deleted, node, pod, pool, running_claim};

    #[test]
    fn only_pods_without_a_claim_and_pods_of_leaving_nodes_need_a_plan() {
        let draining = || World::running().with(deleted(running_claim("a")));
        let pending = || World::new().with(pod("p", 100, None));
        let cases = [
            (World::running().with(pod("p", 100, Some("a"))), false),
            (pending(), true),
            (pending().with(annotated(claim("a"), PLAN, r#"{"pods": ["p"]}"#)), false),
            (draining(), false),
            (draining().with(pod("p", 100, Some("a"))), true),
        ];
        for (row, (world, needs_plan)) in cases.into_iter().enumerate() {
            assert_eq!(!Work::of(&world.index, &world.ownership, at(1)).is_empty(), needs_plan, "row {row}");
        }
    }

    #[test]
    fn pods_are_assigned_to_a_claim_that_is_kept_and_nominated_to_an_open_node() {
        let mut nowhere = pool();
        nowhere.spec.template.spec.requirements = vec![Requirement::equals(label::ZONE, "unlisted")];
        let cases: [(_, _, &[_]); 6] = [
            (World::new(), 100, &[]),
            (World::running(), 100, &["nominate"]),
            (
                World::running().with(annotated(running_claim("a"), PLAN, r#"{"reserved": true}"#)),
                100,
                &["assign"],
            ),
            (World::new().with(claim_with("a", &[LAUNCHED])).with(node("a", false)), 100, &["assign"]),
            (World::new(), 9000, &["unplaced"]),
            (World::new().with(nowhere), 100, &["unplaced", "nothing on sale"]),
        ];
        for (row, (world, millicores, expected)) in cases.into_iter().enumerate() {
            let (snapshot, plan) = world.with(pod("p", millicores, None)).plan();
            let name = |step: &Step| match step {
                Step::Assign { .. } => "assign",
                Step::Nominate { .. } => "nominate",
                Step::ReportUnplaced(_) => "unplaced",
                Step::ReportNothingOnSale(_) => "nothing on sale",
            };
            assert_eq!(next(&snapshot, &plan).iter().map(name).collect::<Vec<_>>(), expected, "row {row}");
        }
    }

    #[test]
    fn a_new_empty_node_is_kept_for_the_pods_of_a_node_that_is_gone() {
        let is_kept = |world: World| world.snapshot().nodes[0].nominated;
        let orphaned = || World::running().with(pod("orphan", 100, Some("gone")));
        assert_eq!(
            [World::running(), orphaned(), orphaned().with(pod("own", 100, Some("a")))].map(is_kept),
            [false, true, false]
        );
    }
}
