//! Decides the next step of each claim's reservation.

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    Effect, NodeClaim, PlanRecord, Resources, Taint,
    names::{condition, taint},
};
use tenon_planner::Pod;

use super::squeeze;
use crate::{
    Context, clock,
    index::{Assignments, BINDING_PATIENCE, Index, NodeInfo, has_waited},
};

/// How long a full node may keep its DaemonSets out so that other claims' pods do not take their room.
const DAEMON_ROOM_GUARD: Duration = Duration::from_secs(15);

/// How long a pod of higher priority than the planned ones waits, if no other node is on its way for it.
const URGENT_PATIENCE: Duration = Duration::from_secs(2);

pub enum Step {
    /// Let these pods onto the node.
    Tolerate(Vec<Arc<Pod>>),
    /// Open the node to all pods, but keep the assignments.
    Unreserve,
    /// Open the node and end the assignments, if the record is still this one.
    Release(Box<PlanRecord>),
    /// Remove a taint that the claim's record no longer asks for.
    Lift {
        node: String,
        taint: Taint,
    },
    MakeRoom {
        daemon: Arc<Pod>,
        intruders: Vec<Arc<Pod>>,
    },
}

/// The steps to take now by claim, most urgent first, and whether any claim is waiting on a deadline.
pub fn next_steps(
    context: &Context,
    busy: &HashSet<&str>,
    rounds: &mut squeeze::Rounds,
) -> (Vec<(String, Step)>, bool) {
    let index = context.index();
    let is_ours = |claim: &&Arc<NodeClaim>| context.manages(claim.class());
    let mut steps = Vec::new();

    for node in index.nodes().filter(|node| node.has_taint(taint::RESERVED)) {
        if let Some(claim) = index.claim_of(node).filter(is_ours).filter(|claim| !claim.plan().reserved) {
            steps.push((claim, Step::Lift { node: node.name.clone(), taint: Taint::reserved(claim.uid()) }));
        }
    }
    let assignments = index.assignments(tenon_runtime::now());
    let holding = index.holding_claims().filter(|(claim, _)| is_ours(claim) && claim.deleted_at().is_none());
    let mut is_waiting = false;
    for (claim, plan) in holding {
        let hold = Hold { context, index: &index, assignments: &assignments, claim, plan };
        steps.extend(hold.step().map(|step| (claim, step)));
        is_waiting = true;
    }
    rounds.forget_placed(&index);
    for (daemon, node) in index.stranded_daemons() {
        let Some((node, claim)) =
            index.node(node).and_then(|node| Some((node, index.claim_of(node).filter(is_ours)?)))
        else {
            continue;
        };
        let window = context
            .settings
            .reservation_timeout
            .saturating_add(context.settings.disruption.disruption_timeout);
        let intruders = squeeze::intruders(&index, claim, node, daemon, window);
        if intruders.first().is_some_and(|first| rounds.allows(&daemon.uid, &first.uid)) {
            steps.push((claim, Step::MakeRoom { daemon: daemon.clone(), intruders }));
            is_waiting = true;
        }
    }

    steps.sort_by_key(|(claim, _)| claim.node_name().is_none());
    let mut seen = busy.clone();
    steps.retain(|(claim, _)| seen.insert(claim.name()));
    (steps.into_iter().map(|(claim, step)| (claim.name().to_owned(), step)).collect(), is_waiting)
}

struct Hold<'a> {
    context: &'a Context,
    index: &'a Index,
    assignments: &'a Assignments,
    claim: &'a NodeClaim,
    plan: &'a PlanRecord,
}

impl Hold<'_> {
    fn step(&self) -> Option<Step> {
        let (claim, plan) = (self.claim, self.plan);
        let release = || Some(Step::Release(Box::new(plan.clone())));
        let initialized = claim.conditions().true_since(condition::INITIALIZED);
        if plan.reserved && !self.context.settings.reserve_nodes {
            return Some(Step::Unreserve);
        }
        if plan.reserved && initialized.is_some_and(|since| self.keeps_a_pod_waiting(since)) {
            return Some(Step::Unreserve);
        }
        if self.is_overdue() {
            // A node that is slow to initialize may be waiting for a DaemonSet that the taint keeps out.
            return if initialized.is_some() { release() } else { plan.reserved.then_some(Step::Unreserve) };
        }
        let awaited = self.assignments.by_claim.get(claim.name()).map_or(&[][..], Vec::as_slice);
        let lacks_toleration =
            |pod: &&Arc<Pod>| pod.node.is_none() && !pod.reservations.iter().any(|r| r == claim.uid());
        let unpatched: Vec<_> = awaited.iter().filter(lacks_toleration).cloned().collect();
        if plan.reserved && !unpatched.is_empty() {
            return Some(Step::Tolerate(unpatched));
        }
        // A successor may not exist yet: its predecessor is not marked, or has only just been evicted.
        let awaits_successor = self.assignments.incomplete.contains(claim.name())
            && self.replaced().any(|old| initialized.is_none() || self.index.is_leaving(old));
        if !awaited.is_empty() || awaits_successor {
            return None;
        }
        // Pods can bind before the claim says that their node has joined.
        let joined = initialized.or(claim.conditions().true_since(condition::REGISTERED));
        let is_guarding = joined.is_none_or(|since| clock::left(since, DAEMON_ROOM_GUARD).is_some())
            && self
                .index
                .node_of(claim)
                .is_some_and(|node| plan.reserved && self.daemon_room_is_at_risk(node));
        if is_guarding { None } else { release() }
    }

    /// Whether a pod that is not planned for the node has waited long enough beside room that it could use.
    /// Spreads and affinities are the scheduler's to judge, so the node may be opened for a pod that stays away.
    fn keeps_a_pod_waiting(&self, initialized: Timestamp) -> bool {
        let Some(node) = self.index.node_of(self.claim).filter(|node| node.is_ready()) else { return false };
        let planned = self.assignments.by_claim.get(self.claim.name()).map_or(&[][..], Vec::as_slice);
        let own_priority = planned.iter().map(|pod| pod.shape.priority).max();
        let (room, now) = (self.room(node), tenon_runtime::now());
        let is_kept_out = |pod: &&Arc<Pod>| {
            pod.is_provisionable() && !pod.reservations.iter().any(|uid| uid == self.claim.uid())
        };
        self.index.unbound_pods().filter(is_kept_out).any(|pod| {
            let is_urgent = own_priority.is_some_and(|own| pod.shape.priority > own)
                && !self.assignments.pods.contains(&pod.uid);
            let is_admitted = |taint: &Taint| {
                taint.key == taint::RESERVED
                    || taint.effect == Effect::PreferNoSchedule
                    || taint.is_tolerated_by(&pod.shape.tolerations)
            };
            has_waited(pod, initialized, if is_urgent { URGENT_PATIENCE } else { BINDING_PATIENCE }, now)
                && pod.shape.requests.fits_in(&room)
                && pod.shape.selects(&node.labels)
                && node.taints.iter().all(is_admitted)
        })
    }

    /// What the bound pods leave.
    fn room(&self, node: &NodeInfo) -> Resources {
        let mut room = node.allocatable.clone();
        room -= &self.index.pods_on(&node.name).map(|pod| &pod.shape.requests).sum::<Resources>();
        room
    }

    fn replaced(&self) -> impl Iterator<Item = &Arc<NodeClaim>> {
        self.plan.replaces.iter().filter_map(|name| self.index.claim(name))
    }

    /// The wait starts when the node is ready, and again with the drain of each node that it replaces.
    fn is_overdue(&self) -> bool {
        let since = |kind| self.claim.conditions().true_since(kind);
        let Some(ready) = since(condition::INITIALIZED).or(since(condition::REGISTERED)) else {
            return false;
        };
        let queued = self.replaced().any(|old| self.index.is_leaving(old) && old.deleted_at().is_none());
        let start = self.replaced().filter_map(|old| old.deleted_at()).fold(ready, Ord::max);
        let is_draining_others = self.replaced().any(|old| old.deleted_at().is_some());
        let still_its_turn = queued && !is_draining_others && since(condition::INITIALIZED).is_some();
        !still_its_turn && clock::left(start, self.context.settings.reservation_timeout).is_none()
    }

    /// Whether a pod that waits for another claim would fit where a DaemonSet has yet to go.
    fn daemon_room_is_at_risk(&self, node: &NodeInfo) -> bool {
        let reservation = Taint::reserved(self.claim.uid());
        let mut sets = self.index.daemon_sets().map(|set| &set.shape);
        if !sets.any(|set| !reservation.is_tolerated_by(&set.tolerations) && set.selects(&node.labels)) {
            return false;
        }
        let room = self.room(node);
        let mut waiting = self.assignments.by_claim.values().flatten().filter(|pod| pod.node.is_none());
        waiting.any(|pod| pod.shape.requests.fits_in(&room) && pod.shape.selects(&node.labels))
    }
}
