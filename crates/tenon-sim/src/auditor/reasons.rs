//! Promise 8: Tenon says why a pod waits or a drifted node stays, and what it says is so.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::Value;
use tenon_api::Held;
use tenon_runtime::now;

use super::{Auditor, DISRUPTION, POOL, disruption::DO_NOT_DISRUPT, gangs::booking, since};
use crate::{
    kube::{Kind, Object},
    model::{budgets::covers, placement::hosts},
    scenario::{Fault, Pause},
};

/// The longest that a reason may be missing, or stand without grounds.
const LONGEST_WRONG: Duration = Duration::from_mins(1);
/// After a fault that kept it from seeing or writing, the controller may need this long to have a Lease and a view.
const RECOVERY: Duration = Duration::from_mins(2);
/// How long a pool or a pod goes on backing off for what once failed.
const BACK_OFF: Duration = Duration::from_mins(65);

#[derive(Default)]
pub(super) struct Watch {
    /// When the controller last could not see or write.
    blind_at: Timestamp,
    /// A process that starts while a watch fails does not lead until that is over.
    is_waiting_to_lead: bool,
    /// When a fault last made launches fail, and when one last set a quota.
    failing_at: Option<Timestamp>,
    quota_at: Option<Timestamp>,
    /// When admission last refused writes.
    refused_at: Timestamp,
    /// Whether Azure has ever refused or withdrawn an offering.
    was_short: bool,
    /// Each complaint, and since when it has held.
    wrong: BTreeMap<(String, String), Timestamp>,
}

impl Watch {
    pub fn saw_restart(&mut self) {
        (self.blind_at, self.is_waiting_to_lead) = (now(), true);
    }

    pub fn saw_eviction(&mut self, may_be_one: bool) {
        self.was_short |= may_be_one;
    }

    pub fn saw_loss(&mut self) {
        self.failing_at = Some(now());
    }
}

fn is_recent(time: Option<Timestamp>) -> bool {
    time.is_some_and(|time| since(time) < BACK_OFF)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Auditor {
    pub(super) fn follow_grounds(&mut self) {
        use Fault::*;
        let has_failing_watch = self.has_failing_watch();
        let watch = &mut self.reasons;
        watch.is_waiting_to_lead &= has_failing_watch || since(watch.blind_at) < RECOVERY;
        if watch.is_waiting_to_lead && has_failing_watch {
            watch.blind_at = now();
        }
        for fault in &self.faults {
            if matches!(
                fault,
                ApiServerDown | ApiChaos | LeaderCutOff | Panics | WatchLags(..) | WatchSilent(_) | OldCrds
            ) {
                watch.blind_at = now();
            }
            if !matches!(fault, PricesDown | DetachStuck | OldCrds) {
                watch.failing_at = Some(now());
            }
            if matches!(fault, Admission { .. }) {
                watch.refused_at = now();
            }
            watch.quota_at = if matches!(fault, Quota(_)) { Some(now()) } else { watch.quota_at };
            watch.was_short |= matches!(
                fault,
                DeadZone(_) | NoCapacity(_) | SizeRetired(_) | Catalog(_) | HungOperations | ArmChaos
            );
        }
    }

    pub(super) fn has_failing_watch(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault, Fault::WatchFails(_)))
    }

    /// The controller learns that its writes pass again only when it next tries one.
    fn refuses_writes(&self) -> bool {
        since(self.reasons.refused_at) < RECOVERY
    }

    pub(super) fn check_reasons(&mut self) {
        self.follow_grounds();
        let earlier = std::mem::take(&mut self.reasons.wrong);
        if since(self.reasons.blind_at) < RECOVERY {
            return;
        }
        let with_time = |complaint| (earlier.get(&complaint).copied().unwrap_or_else(now), complaint);
        for (time, (subject, complaint)) in self.complaints().into_iter().map(with_time) {
            if since(time) > LONGEST_WRONG {
                self.breach(8, format!("for over a minute, {subject} {complaint}"), &[&subject]);
            }
            self.reasons.wrong.insert((subject, complaint), time);
        }
    }

    /// What is wrong with the published status now, each with the name of a pod or a node.
    fn complaints(&self) -> Vec<(String, String)> {
        let status = self.objects.get(Kind::ControllerStatus, "tenon");
        let list = |pointer| status.map_or(&[][..], |status| status.list(pointer));
        let (waiting, kept) = (list("/status/waitingPods"), list("/status/keptNodes"));
        let mut complaints = Vec::new();
        if !list("/status/failingWatches").is_empty() {
            let groundless = ("a watch".to_owned(), "is said to fail, and does not".to_owned());
            // The controller may not know of the pod or the node at all.
            return Vec::from_iter((!self.has_failing_watch()).then_some(groundless));
        }
        let is_waiting = |pod: &&Arc<Object>| {
            let is_refused = pod.condition("PodScheduled").is_some_and(|it| it["reason"] == "Unschedulable");
            is_refused
                && pod.pod().is_queued()
                && pod.pod().nominated_node.is_none()
                && !pod.pod().is_owned_by("DaemonSet")
        };
        for pod in self.ours(Kind::Pod).filter(is_waiting) {
            let owner = format!("default/{}", pod.label("app").unwrap_or(&pod.name));
            let given = waiting.iter().filter(|it| it["owner"] == *owner || names(it, &pod.name));
            // The list has a limit. A pod beyond it has only its events.
            if waiting.len() == Held::<String>::MOST_GROUPS && given.clone().next().is_none() {
                continue;
            }
            complaints.extend(complaint(&pod.name, given, |reason| self.has_grounds_to_wait(pod, reason)));
        }
        let stays = |claim: &&Arc<Object>| {
            claim.true_since("Drifted").is_some()
                && claim.deleted_at.is_none()
                && [DISRUPTION, "tenon.dev/failed", "tenon.dev/interrupted"]
                    .iter()
                    .all(|key| claim.annotation(key).is_none())
        };
        for claim in self.ours(Kind::NodeClaim).filter(stays) {
            let Some(node) = self.node_of(claim).filter(|node| node.deleted_at.is_none()) else { continue };
            let given = kept.iter().filter(|it| it["owner"].as_str() == claim.label(POOL));
            complaints
                .extend(complaint(&node.name, given, |reason| self.has_grounds_to_stay(claim, node, reason)));
        }
        complaints
    }

    fn has_unready_pool(&self) -> bool {
        let mut objects = self.ours(Kind::NodePool).chain(self.ours(Kind::AzureNodeClass));
        objects.any(|it| !it.is_ready || it.deleted_at.is_some()) || is_recent(self.reasons.failing_at)
    }

    fn has_limits(&self) -> bool {
        self.ours(Kind::NodePool).any(|pool| pool.spec()["limits"].is_object())
    }

    /// A pod that waits for its node has taken its place in the spread, though the scheduler does not count it yet.
    fn is_spread_against_planned_pods(&self, pod: &Object) -> bool {
        let is_planned_sibling = |other: &Arc<Object>| {
            other.uid() != pod.uid()
                && other.label("app") == pod.label("app")
                && other.pod().node().is_none()
                && self.ours(Kind::NodeClaim).any(|claim| {
                    claim.record("tenon.dev/plan")["pods"]
                        .as_array()
                        .is_some_and(|pods| pods.iter().any(|uid| uid == other.uid()))
                })
        };
        pod.pod().spreads.iter().any(|it| it.when_unsatisfiable == "DoNotSchedule")
            && self.ours(Kind::Pod).any(is_planned_sibling)
    }

    fn has_grounds_to_wait(&self, pod: &Object, reason: &str) -> bool {
        let could_run = self.waiting.could_run(pod);
        match reason {
            "Paused" => self.disruption.is_paused() == Pause::All,
            "WatchFailing" => self.has_failing_watch(),
            // A pod that the scheduler never binds is bought one node after another.
            "LaunchesFailing" => is_recent(self.reasons.failing_at) || !could_run,
            "WriteFailing" => self.refuses_writes(),
            "Quota" => is_recent(self.reasons.quota_at),
            "NoCapacity" => self.reasons.was_short,
            "SpendCap" => self.flag("--max-hourly-spend").is_some(),
            "Limit" => self.has_limits(),
            "PoolNotReady" => self.has_unready_pool(),
            "Constraint" => !could_run || self.reasons.was_short || self.is_spread_against_planned_pods(pod),
            "HasRoom" => hosts(&self.objects).values().any(|host| host.has_room(pod, &[])),
            "Starting" => {
                let is_kept = |claim: &Object| {
                    ["pods", "expects"].iter().any(|it| !claim.record("tenon.dev/plan")[it].is_null())
                };
                self.ours(Kind::NodeClaim).any(|claim| is_kept(claim))
            }
            "ProvisioningRequest" => self.request_holding(pod).is_some(),
            "OutOfScope" => self.flag("--pod-selector").or(self.flag("--pod-namespace-selector")).is_some(),
            _ => false,
        }
    }

    fn has_grounds_to_stay(&self, claim: &Object, node: &Object, reason: &str) -> bool {
        let policy_has =
            |field: &str| self.objects.all(Kind::DisruptionPolicy).any(|it| !it.spec()[field].is_null());
        let pool = self.pool_of(claim);
        let is_busy = || {
            self.ours(Kind::NodeClaim).any(|it| {
                it.deleted_at.is_some()
                    || it.annotation(DISRUPTION).or(it.annotation("tenon.dev/interrupted")).is_some()
            }) || pool.is_some_and(|pool| pool.record("tenon.dev/rollout")["moves"].is_object())
        };
        let pods = || self.objects.pods_on(&node.name);
        match reason {
            "Paused" => self.disruption.is_paused() != Pause::Off,
            "WatchFailing" => self.has_failing_watch(),
            "Budget" => {
                let is_down = |it: &Arc<Object>| {
                    self.node_of(it).is_none_or(|node| !node.is_ready || node.deleted_at.is_some())
                };
                let is_zero = |budget: &Value| text(&budget["nodes"]).trim_end_matches('%') == "0";
                is_busy()
                    || self.ours(Kind::NodeClaim).any(is_down)
                    || pool.is_some_and(|pool| pool.list("/spec/disruption/budgets").iter().any(is_zero))
            }
            "SlowStart" => is_busy(),
            "WriteFailing" => self.refuses_writes(),
            "Unreadable" => pool.is_some_and(|pool| {
                self.is_pool_held(&pool.name) || pool.annotation("tenon.dev/rollout").is_some()
            }),
            "PolicyPaused" => policy_has("paused"),
            "Window" => policy_has("windows"),
            "MaxNodesPerHour" => policy_has("maxNodesPerHour"),
            "Canary" => policy_has("canary"),
            "RolloutHalted" => pool.is_some_and(|pool| pool.record("tenon.dev/rollout")["halt"].is_object()),
            "LaunchesFailing" => is_recent(self.reasons.failing_at),
            "DoNotDisrupt" => {
                pods().map(|pod| &**pod).chain([node]).any(|it| it.annotation(DO_NOT_DISRUPT).is_some())
            }
            "PodDisruptionBudget" => {
                pods().any(|pod| self.objects.all(Kind::PodDisruptionBudget).any(|it| covers(it, pod)))
            }
            "LocalVolume" => self.local_volume_on(node).is_some(),
            "NoReplacement" => {
                !self.is_replaceable(claim, node)
                    || self.has_unready_pool()
                    || self.reasons.was_short
                    || self.has_limits()
            }
            "UnattachableDisk" => pods().any(|pod| !pod.spec()["volumes"].is_null()),
            "NotInitialized" => claim.true_since("Initialized").is_none(),
            "Nominated" => is_busy() || self.ours(Kind::Pod).any(|pod| pod.pod().node().is_none()),
            "NoPool" => pool.is_none(),
            "Booked" => !booking(claim).is_null(),
            _ => false,
        }
    }
}

fn names(entry: &Value, name: &str) -> bool {
    entry["names"].as_array().is_some_and(|names| names.iter().any(|it| it == name))
}

/// `given` are the entries of the object's workload or pool. One that names it decides; else any that leaves some
/// unnamed may be about it.
fn complaint<'a>(
    name: &str,
    given: impl Iterator<Item = &'a Value> + Clone,
    has_grounds: impl Fn(&str) -> bool,
) -> Option<(String, String)> {
    let has_unnamed =
        |entry: &&Value| entry["count"].as_u64() > entry["names"].as_array().map(|it| it.len() as u64);
    let own: Vec<_> = match given.clone().find(|entry| names(entry, name)) {
        Some(named) => vec![named],
        None => given.filter(has_unnamed).collect(),
    };
    let complaint = match own.first() {
        _ if own.iter().any(|entry| has_grounds(text(&entry["reason"]))) => return None,
        Some(entry) => format!("is said to be held by {}, and is not", text(&entry["reason"])),
        None => "is held, and no reason is given".to_owned(),
    };
    Some((name.to_owned(), complaint))
}
