//! Decides the next step of each claim's reservation.

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    Effect, NodeClaim, PlanRecord, Taint,
    names::{condition, taint},
    time,
};
use tenon_planner::Pod;
use tenon_state::{Assignments, BINDING_TIMEOUT, Index, NodeInfo, has_waited};

use super::daemon_room::{self, EvictionRounds};
use crate::{ownership::Ownership, settings::Settings};

/// How long a full node may keep its DaemonSets out so that other claims' pods do not take their room.
const DAEMON_ROOM_GUARD: Duration = Duration::from_secs(15);

/// How long a pod of higher priority than the planned ones waits, if no other node is on its way for it.
const PRIORITY_TIMEOUT: Duration = Duration::from_secs(2);

pub struct View<'a> {
    pub index: &'a Index,
    pub ownership: &'a Ownership,
    pub settings: &'a Settings,
    /// The claims whose last step is still being taken.
    pub busy: HashSet<&'a str>,
}

pub struct Decision {
    /// At most one for each claim, by its name. The most urgent comes first.
    pub steps: Vec<(String, Step)>,
    /// Whether a step may fall due without any change in the cluster.
    pub is_waiting: bool,
}

pub enum Step {
    /// Let these pods onto the node.
    Tolerate(Vec<Arc<Pod>>),
    /// Open the node to all pods, but keep the assignments.
    Unreserve,
    /// Open the node and end the assignments, if the record is still this one.
    End(Box<PlanRecord>),
    /// Remove a taint that the claim's record no longer asks for.
    RemoveTaint { node: String, taint: Taint },
    /// Evict pods that took the room of a DaemonSet's pod.
    MakeRoom { daemon: Arc<Pod>, unplanned: Vec<Arc<Pod>> },
}

pub fn next(view: &View, rounds: &mut EvictionRounds, now: Timestamp) -> Decision {
    let View { index, settings, .. } = *view;
    let is_ours = |claim: &&Arc<NodeClaim>| view.ownership.manages(claim.class());
    let mut steps = Vec::new();

    for node in index.nodes().filter(|node| node.has_taint(taint::RESERVED)) {
        if let Some(claim) = index.claim_of(node).filter(is_ours).filter(|claim| !claim.plan().wants_taint())
        {
            steps.push((
                claim,
                Step::RemoveTaint { node: node.name.clone(), taint: Taint::reserved(claim.uid()) },
            ));
        }
    }
    let assignments = Assignments::of(index, now);
    let kept =
        index.claims_with_assigned_pods().filter(|(claim, _)| is_ours(claim) && claim.deleted_at().is_none());
    let mut is_waiting = false;
    for (claim, plan) in kept {
        let reservation = Reservation { index, settings, assignments: &assignments, claim, plan, now };
        steps.extend(reservation.step().map(|step| (claim, step)));
        is_waiting = true;
    }
    rounds.forget_scheduled(index);
    for (daemon, node) in index.unschedulable_daemon_pods() {
        let Some((node, claim)) =
            index.node(node).and_then(|node| Some((node, index.claim_of(node).filter(is_ours)?)))
        else {
            continue;
        };
        let window = settings.reservation_timeout.saturating_add(settings.disruption.disruption_timeout);
        let unplanned = daemon_room::pods_to_evict(index, claim, node, daemon, window, now);
        if unplanned.first().is_some_and(|first| rounds.allows(&daemon.uid, &first.uid)) {
            steps.push((claim, Step::MakeRoom { daemon: daemon.clone(), unplanned }));
            is_waiting = true;
        }
    }

    steps.sort_by_key(|(claim, _)| claim.node_name().is_none());
    let mut seen = view.busy.clone();
    steps.retain(|(claim, _)| seen.insert(claim.name()));
    Decision {
        steps: steps.into_iter().map(|(claim, step)| (claim.name().to_owned(), step)).collect(),
        is_waiting,
    }
}

/// One claim whose node is being kept for particular pods.
struct Reservation<'a> {
    now: Timestamp,
    settings: &'a Settings,
    index: &'a Index,
    assignments: &'a Assignments,
    claim: &'a NodeClaim,
    plan: &'a PlanRecord,
}

impl Reservation<'_> {
    fn step(&self) -> Option<Step> {
        let (claim, plan) = (self.claim, self.plan);
        let end = || Some(Step::End(Box::new(plan.clone())));
        let initialized = claim.conditions().true_since(condition::INITIALIZED);
        if plan.reserved && !self.settings.reserve_nodes {
            return Some(Step::Unreserve);
        }
        if plan.reserved && initialized.is_some_and(|since| self.keeps_a_pod_waiting(since)) {
            return Some(Step::Unreserve);
        }
        if self.is_overdue() {
            // A node that is slow to initialize may be waiting for a DaemonSet that the taint keeps out.
            return if initialized.is_some() { end() } else { plan.reserved.then_some(Step::Unreserve) };
        }
        let awaited = self.assignments.by_claim.get(claim.name()).map_or(&[][..], Vec::as_slice);
        let lacks_toleration =
            |pod: &&Arc<Pod>| pod.node.is_none() && !pod.reservations.iter().any(|r| r == claim.uid());
        let unpatched: Vec<_> = awaited.iter().filter(lacks_toleration).cloned().collect();
        if plan.reserved && !unpatched.is_empty() {
            return Some(Step::Tolerate(unpatched));
        }
        // A successor may not exist yet: its predecessor is still to be evicted, or has only just been.
        let awaits_successor = self.assignments.incomplete.contains(claim.name())
            && self.replaced().any(|old| initialized.is_none() || self.index.phase(old).is_leaving());
        if !awaited.is_empty() || awaits_successor {
            return None;
        }
        // Pods can bind before the claim says that their node has joined.
        let joined = initialized.or(claim.conditions().true_since(condition::REGISTERED));
        let is_guarding = joined.is_none_or(|since| time::left(since, DAEMON_ROOM_GUARD, self.now).is_some())
            && self
                .index
                .node_of(claim)
                .is_some_and(|node| plan.reserved && self.daemon_room_is_at_risk(node));
        if is_guarding { None } else { end() }
    }

    /// Whether a pod that is not planned for the node has waited long enough beside room that it could use.
    /// Spreads and affinities are the scheduler's to judge, so the node may be opened for a pod that stays away.
    fn keeps_a_pod_waiting(&self, initialized: Timestamp) -> bool {
        let Some(node) = self.index.node_of(self.claim).filter(|node| node.is_ready()) else { return false };
        let planned = self.assignments.by_claim.get(self.claim.name()).map_or(&[][..], Vec::as_slice);
        let own_priority = planned.iter().map(|pod| pod.shape.priority).max();
        let (room, now) = (self.index.room_on(node), self.now);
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
            has_waited(pod, initialized, if is_urgent { PRIORITY_TIMEOUT } else { BINDING_TIMEOUT }, now)
                && room.fits(pod)
                && pod.shape.selects(&node.labels)
                && node.taints.iter().all(is_admitted)
        })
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
        let queued =
            self.replaced().any(|old| self.index.phase(old).is_leaving() && old.deleted_at().is_none());
        let start = self.replaced().filter_map(|old| old.deleted_at()).fold(ready, Ord::max);
        let is_draining_others = self.replaced().any(|old| old.deleted_at().is_some());
        let awaits_first_drain = queued && !is_draining_others && since(condition::INITIALIZED).is_some();
        !awaits_first_drain && time::left(start, self.settings.reservation_timeout, self.now).is_none()
    }

    /// Whether a pod that waits for another claim would fit where a DaemonSet has yet to go.
    fn daemon_room_is_at_risk(&self, node: &NodeInfo) -> bool {
        let reservation = Taint::reserved(self.claim.uid());
        let mut sets = self.index.daemon_sets().map(|set| &set.shape);
        if !sets.any(|set| !reservation.is_tolerated_by(&set.tolerations) && set.selects(&node.labels)) {
            return false;
        }
        let room = self.index.room_on(node);
        let mut waiting = self.assignments.by_claim.values().flatten().filter(|pod| pod.node.is_none());
        waiting.any(|pod| room.fits(pod) && pod.shape.selects(&node.labels))
    }
}

#[cfg(test)]
mod tests {
    use tenon_api::names::annotation::PLAN;

    use super::*;
    use crate::fixtures::{World, annotated, at, claim, node, pod, running_claim};

    const RESERVED: &str = r#"{"reserved": true, "pods": ["planned"]}"#;

    fn step(world: &World, busy: &[&str], now: i64) -> &'static str {
        let view = View {
            index: &world.index,
            ownership: &world.ownership,
            settings: &world.settings,
            busy: busy.iter().copied().collect(),
        };
        match next(&view, &mut EvictionRounds::default(), at(now)).steps.pop() {
            None => "wait",
            Some((_, Step::Tolerate(_))) => "tolerate",
            Some((_, Step::Unreserve)) => "unreserve",
            Some((_, Step::End(_))) => "end",
            Some((_, Step::RemoveTaint { .. })) => "remove taint",
            Some((_, Step::MakeRoom { .. })) => "make room",
        }
    }

    /// The node is ready, and its planned pod tolerates the reservation and has not bound yet.
    fn awaiting() -> World {
        let mut world = World::running()
            .with(annotated(running_claim("a"), PLAN, RESERVED))
            .with(pod("planned", 500, None));
        let planned = world.index.pod("default/planned").unwrap().clone();
        world.index.add_reservation(&planned, "a");
        world
    }

    #[test]
    fn a_node_is_kept_for_its_pods_but_keeps_no_other_waiting_for_long() {
        let starting =
            || World::new().with(annotated(claim("a"), PLAN, RESERVED)).with(pod("planned", 500, None));
        let mut urgent = pod("other", 500, None);
        urgent.spec.as_mut().unwrap().priority = Some(100);
        let mut tainted = node("a", true);
        let taint = serde_json::json!([{"key": taint::RESERVED, "value": "a", "effect": "NoSchedule"}]);
        tainted.spec.as_mut().unwrap().taints = serde_json::from_value(taint).unwrap();
        let mut switched_off = starting();
        switched_off.settings.reserve_nodes = false;
        let cases = [
            (starting(), 1, "tolerate"),
            (switched_off, 1, "unreserve"),
            (awaiting(), 14, "wait"),
            (awaiting(), 15, "end"),
            (awaiting().with(pod("planned", 500, Some("a"))), 1, "end"),
            (awaiting().with(pod("other", 500, None)), 14, "wait"),
            (awaiting().with(pod("other", 500, None)), 15, "unreserve"),
            (awaiting().with(urgent.clone()), 1, "wait"),
            (awaiting().with(urgent), 2, "unreserve"),
            (World::running().with(tainted), 1, "remove taint"),
        ];
        for (row, (world, now, expected)) in cases.iter().enumerate() {
            assert_eq!(step(world, &[], *now), *expected, "row {row}");
            assert_eq!(step(world, &["a"], *now), "wait", "row {row}");
        }
    }
}
