//! Promise 3: voluntary disruption stays within budgets, and stops for whatever a user has set to stop it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use tenon_runtime::now;

use super::{Auditor, DISRUPTED, DISRUPTION, POOL, Write, duration, gangs::booking, since};
use crate::{
    kube::{Kind, Object},
    scenario::{Action, Pause, Target},
};

/// A write that was already on its way when a user said stop is no breach.
pub(super) const IN_FLIGHT: Duration = Duration::from_secs(20);
/// A node is tainted up to this long after the budget had room for it: `--disruption-timeout`.
const BUDGET_MEMORY: Duration = Duration::from_mins(10);
/// A VM that takes longer to be deleted no longer counts against a budget.
const LONGEST_DELETION: Duration = Duration::from_mins(5);
pub(super) const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const ROLLOUT: &str = "tenon.dev/rollout";

#[derive(Default)]
pub(super) struct Watch {
    /// The nodes that were tainted before anyone had deleted them or their claims.
    voluntary: BTreeSet<String>,
    /// By pool: when its budget last allowed each number of nodes.
    allowances: BTreeMap<String, BTreeMap<u64, Timestamp>>,
    /// The pause that was last asked for, and since when it is acknowledged.
    pause: (Pause, Option<Timestamp>),
    /// By kind and name: since when an object has said that nothing, or it, is to be disrupted.
    holds: BTreeMap<(Kind, String), Timestamp>,
    /// By pool: the beginning and end of its halt.
    halts: BTreeMap<String, (Timestamp, Timestamp)>,
    /// When a pool, its class or its images last changed, which may end a halt.
    changed_at: Timestamp,
}

impl Watch {
    pub fn is_paused(&self) -> Pause {
        self.pause.0
    }
}

fn is_hold(object: &Object) -> bool {
    match object.kind {
        Kind::DisruptionPolicy => object.spec()["paused"] == true,
        Kind::NodePool => {
            let is_damaged = |text: &str| text == "{" || text.contains("OfALaterRelease");
            object.annotation(ROLLOUT).is_some_and(is_damaged)
                || object.spec()["disruption"]["budgets"][0]["schedule"].is_string()
        }
        _ => object.annotation(DO_NOT_DISRUPT) == Some("true"),
    }
}

impl Auditor {
    pub(crate) fn saw_acknowledgement(&mut self, pause: Pause) {
        if self.disruption.pause.0 == pause {
            self.disruption.pause.1.get_or_insert_with(now);
        }
    }

    pub(super) fn follow_holds(&mut self, action: &Action) {
        let watch = &mut self.disruption;
        match action {
            Action::Pause(pause) if *pause != watch.pause.0 => watch.pause = (*pause, None),
            Action::Patch(Kind::NodePool | Kind::AzureNodeClass, ..)
            | Action::Azure(_)
            | Action::ForceDelete(Kind::NodePool, Target::Named(_)) => {
                watch.halts.clear();
                watch.changed_at = now();
            }
            _ => {}
        }
    }

    /// Whether a user's setting, or a halt, keeps all of a pool's nodes.
    pub(super) fn is_pool_held(&self, pool: &str) -> bool {
        let is_held = |(kind, name): &(Kind, String)| {
            *kind == Kind::DisruptionPolicy || (*kind == Kind::NodePool && name == pool)
        };
        let is_halted =
            self.objects.get(Kind::NodePool, pool).is_some_and(|it| it.true_since("RolloutHalted").is_some());
        is_halted || self.disruption.holds.keys().any(is_held) || self.disruption.pause.0 != Pause::Off
    }

    pub(super) fn check_disruption(&mut self, old: Option<&Object>, new: Option<&Object>) {
        let Some(object) = new.or(old) else { return };
        if new.is_some_and(is_hold) {
            self.disruption.holds.entry((object.kind, object.name.clone())).or_insert_with(now);
        } else if old.is_some_and(is_hold) {
            self.disruption.holds.remove(&(object.kind, object.name.clone()));
        }
        match object.kind {
            Kind::Node if !new.is_some_and(|it| it.has_taint(DISRUPTED)) => {
                _ = self.disruption.voluntary.remove(&object.name)
            }
            Kind::Node if !old.is_some_and(|it| it.has_taint(DISRUPTED)) => self.check_taint(object),
            Kind::NodePool => self.follow_halt(old, object),
            Kind::NodeClaim => self.check_claim(old, object),
            _ => {}
        }
        if matches!(object.kind, Kind::NodePool | Kind::NodeClaim) {
            [old, new].into_iter().flatten().for_each(|object| self.note_allowance(object));
        }
    }

    /// Notes the most nodes that a pool's budget could allow, as the pool is or just was.
    fn note_allowance(&mut self, object: &Object) {
        let pool =
            if object.kind == Kind::NodePool { Some(object) } else { self.pool_of(object).map(|it| &**it) };
        let Some(pool) = pool else { return };
        let is_member = |claim: &&std::sync::Arc<Object>| claim.label(POOL) == Some(&pool.name);
        let nodes = self
            .ours(Kind::NodeClaim)
            .filter(is_member)
            .filter(|it| it.true_since("Initialized").is_some())
            .count() as u64;
        let budget = pool.spec()["disruption"]["budgets"][0]["nodes"].as_str().unwrap_or("10%");
        let amount = budget.trim_end_matches('%').parse::<u64>().unwrap_or(0);
        let allowed = if budget.ends_with('%') { (amount * (nodes + 1)).div_ceil(100) } else { amount };
        let name = pool.name.clone();
        self.disruption.allowances.entry(name).or_default().insert(allowed, now());
    }

    fn check_taint(&mut self, node: &Object) {
        if node.deleted_at.is_some()
            || self.noticed.contains(&node.name)
            || self.claim_of(&node.name).is_none_or(|claim| claim.deleted_at.is_some())
        {
            return;
        }
        self.disruption.voluntary.insert(node.name.clone());
        self.note_allowance(node);
        self.check_preemptor(node);
        self.check_not_booked(node);
        let (Some(pool), watch) = (node.label(POOL), &self.disruption) else { return };
        let counts = |name: &&String| {
            let Some(claim) = self.claim_of(name).filter(|claim| claim.label(POOL) == Some(pool)) else {
                return false;
            };
            // A node that has been given back loses its taint a moment after its claim's annotation.
            (claim.annotation(DISRUPTION).is_some() || claim.deleted_at.is_some())
                && claim
                    .true_since("InstanceTerminating")
                    .is_none_or(|time| since(time) < LONGEST_DELETION - IN_FLIGHT)
        };
        let disrupted: Vec<_> = watch.voluntary.iter().filter(counts).cloned().collect();
        let recent =
            watch.allowances.get(pool).into_iter().flatten().filter(|(_, at)| since(**at) < BUDGET_MEMORY);
        let allowed = recent.map(|(allowed, _)| *allowed).max().unwrap_or(u64::MAX);
        if disrupted.len() as u64 > allowed {
            let names: Vec<_> = disrupted.iter().map(String::as_str).collect();
            self.breach(3, format!("{names:?} are disrupted under a budget of {allowed}"), &names);
        }
    }

    fn follow_halt(&mut self, old: Option<&Object>, pool: &Object) {
        let until = |pool: &Object| pool.record(ROLLOUT)["halt"]["until"].as_str()?.parse::<Timestamp>().ok();
        // A class is checked every five minutes, so a new image can end a halt that began after it was published.
        let is_settled = since(self.disruption.changed_at) > Duration::from_secs(20);
        if let Some(end) =
            until(pool).filter(|end| is_settled && old.is_some_and(|old| until(old) != Some(*end)))
        {
            self.disruption.halts.insert(pool.name.clone(), (now(), end));
        } else if old.is_some_and(|old| until(old).is_some())
            && until(pool).is_none()
            && pool.annotation("karpenter.sh/nodepool-hash").is_some()
        {
            // The controller or a user has ended the halt. Writing the pool anew drops every annotation.
            self.disruption.halts.remove(&pool.name);
        }
    }

    fn check_claim(&mut self, old: Option<&Object>, claim: &Object) {
        let size = claim.label("node.kubernetes.io/instance-type").unwrap_or_default();
        let drift = claim.condition("Drifted").filter(|it| it["status"] == "True");
        if drift.is_some_and(|it| it["reason"] == "InstanceTypeNotFound") && !self.retired.contains(size) {
            self.breach(
                3,
                format!("{} drifted for want of {size}, which is on sale", claim.name),
                &[&claim.name],
            );
        }
        let is_chosen = |claim: &Object| {
            claim.annotation(DISRUPTION).is_some() && claim.record(DISRUPTION)["reason"] == "Drifted"
        };
        let halt = claim.label(POOL).and_then(|pool| self.disruption.halts.get(pool));
        if halt.is_some_and(|(began, end)| since(*began) > IN_FLIGHT && now() < *end)
            && is_chosen(claim)
            && !old.is_some_and(is_chosen)
        {
            self.breach(
                3,
                format!("{} is being replaced while its pool's rollout is halted", claim.name),
                &[claim.label(POOL).unwrap_or_default()],
            );
        }
    }

    pub(super) fn has_held(&self, kind: Kind, name: &str) -> bool {
        self.disruption.holds.get(&(kind, name.to_owned())).is_some_and(|time| since(*time) > IN_FLIGHT)
    }

    pub(super) fn check_permitted(&mut self, write: Write) {
        let (pause, acknowledged) = self.disruption.pause;
        let (is_launch, name) = match write {
            Write::CreateClaim => (true, "nodeclaims"),
            Write::CreateVm(name) => (true, name),
            Write::DeleteVm(name) | Write::Evict(name) | Write::Delete(_, name) => (false, name),
        };
        let is_forbidden = pause == Pause::All || (pause == Pause::Disruption && !is_launch);
        if is_forbidden && acknowledged.is_some_and(|time| since(time) > Duration::from_secs(1)) {
            self.breach(3, format!("a write to {name} came after `tenon pause` had succeeded"), &[name]);
        }
        match write {
            Write::Evict(pod) if self.is_protected(pod) => {
                self.breach(3, format!("{pod} was evicted in spite of do-not-disrupt"), &[pod])
            }
            Write::Delete(Kind::NodeClaim, name) => {
                let claim =
                    self.objects.get(Kind::NodeClaim, name).filter(|claim| claim.deleted_at.is_none());
                if let Some((promise, objection)) = claim.and_then(|claim| self.objection_to_deleting(claim))
                {
                    self.breach(promise, format!("{name} was deleted, though {objection}"), &[name]);
                }
            }
            _ => {}
        }
    }

    fn is_protected(&self, name: &str) -> bool {
        let Some(pod) = self.objects.get(Kind::Pod, name).filter(|pod| pod.deleted_at.is_none()) else {
            return false;
        };
        let started = pod.json["status"]["startTime"].as_str().and_then(|time| time.parse().ok());
        let period = duration(&pod.json["metadata"]["annotations"][DO_NOT_DISRUPT]);
        self.has_held(Kind::Pod, name)
            || period.zip(started).is_some_and(|(period, started)| since(started) + IN_FLIGHT < period)
    }

    fn objection_to_deleting(&self, claim: &Object) -> Option<(u8, String)> {
        let node = self
            .node_of(claim)
            .filter(|node| node.deleted_at.is_none() && !self.destroyed.contains(&node.name))?;
        if duration(&claim.spec()["expireAfter"]).is_some_and(|life| since(claim.created_at()) >= life) {
            return None;
        }
        if self.noticed.contains(&node.name) {
            return self
                .local_volume_on(node)
                .map(|it| (6, format!("its node would come back with the volume {}", it.name)));
        }
        let pool = self.pool_of(claim);

        let was_unhealthy = node.true_since("Ready").is_none_or(|time| since(time) < IN_FLIGHT);
        if claim.true_since("Initialized").is_none() || booking(claim)["isBought"] == true {
            return None;
        }
        if !self.disruption.voluntary.contains(&node.name) {
            return match pool.is_some_and(|pool| pool.spec()["replicas"].is_number()) {
                true => None,
                false if was_unhealthy && claim.annotation("tenon.dev/image-canary").is_some() => None,
                false if was_unhealthy => self.objection_to_removing_silent(node),
                false => Some((3, "its node is healthy, and no budget had admitted it".to_owned())),
            };
        }
        if was_unhealthy {
            return None;
        }
        let policies = self.objects.all(Kind::DisruptionPolicy).map(|it| &**it);
        if let Some(holder) = policies.chain([&**node]).find(|it| self.has_held(it.kind, &it.name)) {
            return Some((3, format!("{} {} forbids that", holder.kind.name(), holder.name)));
        }
        let chosen =
            claim.record(DISRUPTION)["since"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
        let damaged = pool.and_then(|pool| self.disruption.holds.get(&(Kind::NodePool, pool.name.clone())));
        if damaged.zip(chosen).is_some_and(|(damaged, chosen)| *damaged + BUDGET_MEMORY < chosen) {
            return Some((3, "its pool's budget or rollout record cannot be read".to_owned()));
        }
        self.local_volume_on(node)
            .map(|volume| (6, format!("its node holds the local volume {}", volume.name)))
    }
}
