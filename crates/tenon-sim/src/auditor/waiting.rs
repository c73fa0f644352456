//! Promise 5: a pod that could run does not wait for long.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use tenon_runtime::now;
use tenon_sandbox::{
    Size,
    kubelet_rules::{DISK_ZONE_LABEL, millis},
};

use super::{Auditor, DISRUPTED, POOL, RESERVED, since};
use crate::{
    kube::{Kind, Object},
    model::{
        kubelet::declared_features,
        placement::{Filter, Host, hosts},
    },
    scenario::{
        Action, Fault, Pause,
        manifests::{HOSTNAME, ZONE},
    },
};

/// The hostname of a node that could be bought.
const NEW_HOST: &str = "new";
/// The longest wait beside a Ready node that has room.
const BESIDE_ROOM: Duration = Duration::from_secs(30);
/// The wait for a node that must be bought is at most this, and [`LAUNCHES`] launches.
const PLANNING: Duration = Duration::from_mins(1);
/// The scheduler may give a new node to other pods, and a spread can need one node after another.
const LAUNCHES: u32 = 3;
/// After a fault, the longest back-off can still have to run out.
const RECOVERY: Duration = Duration::from_mins(8);
/// A pool waits longer after nodes that failed young.
const RECOVERY_FROM_LOSSES: Duration = Duration::from_mins(25);
const RESTART: Duration = Duration::from_mins(1);
/// How long Tenon avoids an offering that Azure had no capacity for.
const AVOIDANCE: Duration = Duration::from_mins(65);
/// `--launch-timeout`, and the time to notice.
const LAUNCH_DEADLINE: Duration = Duration::from_secs(330);

#[derive(Default)]
pub(super) struct Watch {
    /// By pod UID.
    pods: BTreeMap<String, Wait>,
    /// Until when a fault has kept the controller from seeing or writing the cluster.
    blinded_until: Timestamp,
    /// Until when a fault has kept nodes from being bought.
    hindered_until: Timestamp,
    /// When launches were last paused.
    paused_at: Timestamp,
    /// Until when each zone or size may be avoided.
    avoided: BTreeMap<String, Timestamp>,
}

struct Wait {
    /// Since when the pod could have run, on a Ready node or on a new one.
    since: Timestamp,
    /// The room that it could use now, and since when.
    room: Option<(Room, Timestamp)>,
}

/// A node and its number of pods. If the scheduler binds others there first, the room is not going unused.
type Room = (String, usize);

impl Watch {
    pub fn could_run(&self, pod: &Object) -> bool {
        self.pods.contains_key(pod.uid())
    }

    pub fn has_shortage(&self) -> bool {
        self.avoided.values().any(|until| now() < *until)
    }

    pub fn excuse_lost_node(&mut self) {
        self.hindered_until = now() + RECOVERY_FROM_LOSSES;
    }

    /// The time for which the controller has been free to work.
    pub fn unhindered_for(&self) -> Duration {
        since(self.blinded_until.max(self.hindered_until))
    }
}

impl Auditor {
    /// Whether the controller can see and write the cluster, and has not been paused.
    pub(super) fn may_remove(&self) -> bool {
        self.disruption.is_paused() == Pause::Off
            && self.waiting.blinded_until < now()
            && !self.has_failing_watch()
            && !self.faults.iter().any(|it| matches!(it, Fault::WatchLags(..) | Fault::WatchSilent(_)))
    }

    pub(crate) fn saw_restart(&mut self) {
        self.reasons.saw_restart();
        self.waiting.blinded_until = self.waiting.blinded_until.max(now() + RESTART);
    }

    /// These can take away the node that a pod was waiting for.
    pub(super) fn excuse_waiting(&mut self, action: &Action) {
        use Action::*;
        if let Delete(Kind::Node | Kind::NodeClaim, _)
        | ForceDelete(..)
        | DeleteVm(_)
        | EvictSpot(_)
        | Notice(..)
        | Replace(..)
        | RestorePool(_)
        | Patch(Kind::NodeClaim, ..) = action
        {
            self.reasons.saw_loss();
            self.reasons.saw_eviction(matches!(action, DeleteVm(_) | EvictSpot(_) | Notice(..)));
            // A vanished VM is noticed at the next garbage collection.
            self.waiting.hindered_until = self.waiting.hindered_until.max(now() + Duration::from_mins(3));
        }
    }

    pub(super) fn follow_faults(&mut self) {
        use Fault::*;
        let (watch, later) = (&mut self.waiting, now() + RECOVERY);
        if self.disruption.is_paused() == Pause::All {
            watch.paused_at = now();
            watch.hindered_until = watch.hindered_until.max(now() + RESTART);
        }
        for fault in &self.faults {
            match fault {
                DeadZone(zone) => _ = watch.avoided.insert(format!("eastus-{zone}"), now() + AVOIDANCE),
                NoCapacity(size) | SizeRetired(size) => {
                    // Its larger siblings are avoided with it.
                    let family =
                        self.setup.sizes.iter().find(|it| it.name == *size).map(|it| it.family.clone());
                    watch.avoided.extend(family.map(|family| (family, now() + AVOIDANCE * 24)));
                }
                // Only an image that a class has nothing to fall back from can hold up a pod.
                BrokenImage(version) => {
                    let mut images =
                        self.objects.all(Kind::AzureNodeClass).flat_map(|it| it.list("/status/images"));
                    if images.any(|image| image["id"].as_str().is_some_and(|id| id.ends_with(version))) {
                        watch.hindered_until = watch.hindered_until.max(later);
                    }
                }
                OldCrds
                | PricesDown
                | DetachStuck
                | Admission { kind: Kind::Event | Kind::NodePool | Kind::AzureNodeClass, .. } => {}
                WatchFails(kind) | WatchLags(kind, _) | WatchSilent(kind)
                    if matches!(
                        kind,
                        Kind::PodDisruptionBudget
                            | Kind::DisruptionPolicy
                            | Kind::Deployment
                            | Kind::VolumeAttachment
                    ) => {}
                ArmChaos | Catalog(_) | ScriptsFail | HungOperations | Quota(_) | ReaderRole => {
                    watch.hindered_until = watch.hindered_until.max(later)
                }
                NewNodesFail | Node(..) => watch.excuse_lost_node(),
                _ => watch.blinded_until = later,
            }
        }
    }

    fn purchase_bound(&self) -> Duration {
        let setup = &self.setup;
        let launch = setup.operation_time
            + setup.boot_delay
            + setup.boot_jitter
            + setup.node_startup
            + Duration::from_secs(20);
        // A shortage is learned from three failed allocations, each of which leaves a VM to delete.
        let shortages = self.waiting.avoided.values().filter(|until| now() < **until).count() as u32;
        PLANNING + launch * LAUNCHES + (setup.operation_time * 2 + Duration::from_secs(20)) * 3 * shortages
    }

    /// The unbound pods that could run: each with a Ready node that has room, or else with none.
    pub(super) fn runnable_pods(&self) -> Vec<(Arc<Object>, Option<Room>)> {
        let is_waiting = |pod: &&Arc<Object>| pod.pod().is_queued() && !pod.pod().is_owned_by("DaemonSet");
        let waiting: Vec<_> = self
            .objects
            .all(Kind::Pod)
            .filter(is_waiting)
            .filter(|it| it.pod().nominated_node.is_none())
            .collect();
        if waiting.is_empty() {
            return Vec::new();
        }
        let (hosts, on_sale) = (hosts(&self.objects), std::cell::LazyCell::new(|| self.on_sale()));
        let is_open =
            |host: &&Host| host.node.is_ready && host.node.label("karpenter.sh/initialized").is_some();
        let runnable = waiting.into_iter().filter_map(|pod| {
            let mut filter = Filter::new(pod, &hosts, &self.objects);
            filter.expect_daemons_on(NEW_HOST, &self.objects);
            let ignored =
                |host: &Host| if self.is_booked_for_others(&host.node.name, pod) { "" } else { RESERVED };
            let takes = |host: &&Host| host.has_room(pod, &[]) && filter.admits(&host.node, ignored(host));
            match hosts.values().filter(is_open).find(takes) {
                Some(host) => Some((pod.clone(), Some((host.node.name.clone(), host.pods.len())))),
                None if self.request_holding(pod).is_some() => None,
                None => on_sale.iter().any(|host| takes(&host)).then(|| (pod.clone(), None)),
            }
        });
        runnable.collect()
    }

    /// The largest node that each pool may buy in each zone, with less room than any real one would have.
    pub(super) fn on_sale(&self) -> Vec<Host> {
        let is_avoided = |name: &str| self.waiting.avoided.get(name).is_some_and(|until| now() < *until);
        let mut hosts = Vec::new();
        for pool in self
            .ours(Kind::NodePool)
            .filter(|pool| pool.spec()["replicas"].is_null() && self.flag("--max-hourly-spend").is_none())
        {
            let left = |resource: &str, unlaunched: i128| {
                let claims = self.ours(Kind::NodeClaim).filter(|claim| claim.label(POOL) == Some(&pool.name));
                let used = |claim: &Arc<Object>| {
                    claim.json["status"]["capacity"][resource].as_str().and_then(millis).unwrap_or(unlaunched)
                };
                pool.spec()["limits"][resource].as_str().and_then(millis).unwrap_or(i128::MAX)
                    - claims.map(used).sum::<i128>()
            };
            let (cpu_left, gpus_left) = (left("cpu", 16_000), left("nvidia.com/gpu", 0));
            let listed = pool.spec()["template"]["spec"]["requirements"][1]["values"].as_array();
            let is_allowed = |size: &&Size| {
                listed.is_none_or(|names| names.iter().any(|name| *name == *size.name))
                    && i128::from(size.vcpus) * 1000 <= cpu_left
                    && i128::from(size.nvidia_gpus()) * 1000 <= gpus_left
                    && !is_avoided(&size.family)
            };
            let Some(size) =
                self.setup.sizes.iter().filter(is_allowed).max_by_key(|size| (size.vcpus, size.memory_mib))
            else {
                continue;
            };
            let room = json!({"cpu": format!("{}m", size.vcpus * 1000 - 700), "memory": format!("{}Mi", size.memory_mib / 2), "pods": "9"});
            let status = json!({"allocatable": room, "declaredFeatures": declared_features(&self.setup.kubernetes_version)});
            for zone in (1..=3).map(|number| format!("eastus-{number}")).filter(|zone| !is_avoided(zone)) {
                let labels = json!({POOL: pool.name, ZONE: zone, DISK_ZONE_LABEL: zone, HOSTNAME: NEW_HOST, "kubernetes.io/os": "linux"});
                let node = Object::new(Kind::Node, json!({"metadata": {"labels": labels}, "status": status}));
                hosts.push(Host { gpus: size.nvidia_gpus() as usize, ..Host::new(node) });
            }
        }
        hosts
    }

    pub(super) fn check_waiting(&mut self) {
        let (mut earlier, bound) = (std::mem::take(&mut self.waiting.pods), self.purchase_bound());
        for (pod, room) in self.runnable_pods() {
            let (anywhere, last_room) =
                earlier.remove(pod.uid()).map_or((now(), None), |it| (it.since, it.room));
            let room = room.map(|room| last_room.filter(|(last, _)| *last == room).unwrap_or((room, now())));
            self.waiting.pods.insert(pod.uid().to_owned(), Wait { since: anywhere, room: room.clone() });
            self.outcome.longest_wait = self.outcome.longest_wait.max(since(anywhere).as_secs());
            let name = &pod.name;
            if let Some(((node, _), _)) =
                room.filter(|(_, time)| since(self.waiting.blinded_until.max(*time)) > BESIDE_ROOM)
            {
                self.breach(
                    5,
                    format!("{name} has waited over {BESIDE_ROOM:?} beside room on {node}"),
                    &[name, &node],
                );
            } else if since(anywhere).min(self.waiting.unhindered_for()) > bound {
                self.breach(
                    5,
                    format!("{name} has waited over {bound:?} for a node that may be bought"),
                    &[name, "Chose"],
                );
            }
        }
    }

    /// A node that a pod is preempting on is that pod's room, and is not to be taken from it.
    pub(super) fn check_preemptor(&mut self, node: &Object) {
        let is_preempting = |pod: &&Arc<Object>| {
            pod.pod().nominated_node.as_ref() == Some(&node.name)
                && since(pod.created_at()) > Duration::from_secs(10)
        };
        let is_old = |victim: &Arc<Object>| victim.deleted_at.is_some();
        let pod = self
            .objects
            .all(Kind::Pod)
            .find(is_preempting)
            .filter(|_| self.workloads_on(&node.name).all(is_old));
        if let Some(pod) = pod
            .cloned()
            .filter(|_| node.has_taint(DISRUPTED) && since(self.waiting.blinded_until) > Duration::ZERO)
        {
            self.breach(
                5,
                format!("{} was disrupted while {} was preempting there", node.name, pod.name),
                &[&node.name, &pod.name],
            );
        }
    }

    /// A claim that hangs holds its pods, whatever Azure does.
    pub(super) fn check_launch_deadline(&mut self) {
        let is_hung = |claim: &&Arc<Object>| {
            let launch = claim.condition("Launched").filter(|it| it["status"] != "True");
            let began = launch.and_then(|it| it["lastTransitionTime"].as_str()?.parse::<Timestamp>().ok());
            let is_live = claim.deleted_at.is_none() && claim.annotation("tenon.dev/failed").is_none();
            is_live
                && began.is_some_and(|began| {
                    since(began.max(self.waiting.blinded_until).max(self.waiting.paused_at)) > LAUNCH_DEADLINE
                })
        };
        let hung = self.ours(Kind::NodeClaim).find(is_hung).cloned();
        if let Some(claim) = hung {
            self.breach(
                5,
                format!("{} still holds its pods after --launch-timeout", claim.name),
                &[&claim.name],
            );
        }
    }
}
