//! kube-scheduler's queue: priority, back-off, binding, and preemption with nomination.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use rustc_hash::FxHasher;
use serde_json::{Value, json};
use tenon_runtime::now;

use super::{
    Alarm, devices,
    placement::{Filter, Host, hosts},
    set_condition, volumes,
};
use crate::{
    kube::{Kind, Object},
    world::World,
};

const LONGEST_BACKOFF: u64 = 10;

#[derive(Default)]
pub(super) struct Scheduler {
    /// By pod UID.
    failures: BTreeMap<String, Failure>,
}

struct Failure {
    count: u32,
    retry_at: Timestamp,
    /// The pod is tried again only once it or the [`placement_inputs`] have changed, as with kube-scheduler's
    /// queueing hints. Other attempts would only lengthen its back-off.
    pod: Arc<Object>,
    inputs: u64,
}

/// A hash of what can make room for a pod: the nodes, their devices, the volumes, and the pods that are bound or nominated.
fn placement_inputs(world: &mut World) -> u64 {
    let mut hasher = FxHasher::default();
    for kind in [Kind::Node, Kind::PersistentVolume, Kind::PersistentVolumeClaim, Kind::ResourceSlice] {
        world.store.log(kind).latest.borrow().hash(&mut hasher);
    }
    for object in world.store.all(Kind::Pod) {
        let pod = object.pod();
        if let Some(node) = pod.node().or(pod.nominated_node.as_deref()) {
            (&object.name, node, pod.requests, pod.is_finished(), object.deleted_at.is_some())
                .hash(&mut hasher);
        }
    }
    hasher.finish()
}

impl Scheduler {
    pub fn step(&mut self, world: &mut World, alarm: &mut Alarm) {
        let mut queue: Vec<_> =
            world.store.all(Kind::Pod).filter(|it| it.pod().is_queued()).cloned().collect();
        let mut earlier = std::mem::take(&mut self.failures);
        self.failures = queue.iter().filter_map(|pod| earlier.remove_entry(pod.uid())).collect();
        if queue.is_empty() {
            return;
        }
        let inputs = placement_inputs(world);
        queue.retain(|pod| {
            self.failures.get(pod.uid()).is_none_or(|it| {
                (it.inputs != inputs || !Arc::ptr_eq(&it.pod, pod)) && alarm.is_due(it.retry_at)
            })
        });
        if queue.is_empty() {
            return;
        }
        queue.sort_by_cached_key(|pod| (Reverse(pod.pod().priority), pod.created_at()));
        let mut hosts = hosts(&world.store);
        let failed: Vec<_> = queue.iter().filter(|pod| !schedule(world, &mut hosts, pod)).collect();
        for pod in failed {
            let count = self.failures.get(pod.uid()).map_or(0, |it| it.count) + 1;
            let retry_at = now() + Duration::from_secs(LONGEST_BACKOFF.min(1 << (count - 1).min(8)));
            // The attempt has written the pod's status.
            let pod = world.store.get(Kind::Pod, &pod.name).unwrap_or(pod).clone();
            self.failures.insert(pod.uid().to_owned(), Failure { count, retry_at, pod, inputs });
        }
    }
}

/// kube-scheduler judges a node with all its lower pods gone, so a pod does not preempt where it needs one of them.
fn keeps_affinity_without(
    pod: &Object,
    hosts: &BTreeMap<String, Host>,
    host: &Host,
    lower: &[Arc<Object>],
) -> bool {
    pod.pod().near.iter().all(|term| {
        let domain = |host: &Host| host.node.labels.get(&term.topology_key).cloned();
        let has_match = |other: &&Host| {
            other
                .pods
                .iter()
                .any(|it| term.selects(&it.labels) && !lower.iter().any(|gone| gone.name == it.name))
        };
        let matched: Vec<_> = hosts.values().filter(has_match).map(domain).collect();
        matched.contains(&domain(host)) || (matched.is_empty() && term.selects(&pod.labels))
    })
}

/// Returns whether the pod is now bound.
fn schedule(world: &mut World, hosts: &mut BTreeMap<String, Host>, pod: &Arc<Object>) -> bool {
    let filter = Filter::new(pod, hosts, &world.store);
    let admitting: Vec<_> = hosts.values().filter(|host| filter.admits(&host.node, "")).collect();
    let is_nominated = |host: &Host| pod.pod().nominated_node.as_ref() == Some(&host.node.name);
    let feasible = admitting.iter().filter(|host| host.has_room(pod, &[]));
    let best = feasible.max_by_key(|host| (is_nominated(host), filter.score(host), fastrand::u32(..)));
    if let Some(node) = best.map(|host| host.node.clone()) {
        volumes::provision(world, pod, &node);
        devices::allocate(world, pod, &node);
        let bound = world.store.edit(Kind::Pod, &pod.name, |json| {
            json_patch::merge(
                json,
                &json!({"spec": {"nodeName": node.name}, "status": {"nominatedNodeName": null}}),
            );
            set_condition(json, "PodScheduled", "True", "");
        });
        hosts.values_mut().for_each(|host| host.nominated.retain(|it| it.name != pod.name));
        hosts.entry(node.name.clone()).and_modify(|host| host.pods.extend(bound));
        return true;
    }

    let is_lower = |other: &&Arc<Object>| other.pod().priority < pod.pod().priority;
    let awaited = admitting.iter().find(|host| {
        is_nominated(host) && host.pods.iter().filter(is_lower).any(|victim| victim.deleted_at.is_some())
    });
    let victims_on = |host: &Host| {
        let mut lower: Vec<_> = host.pods.iter().filter(is_lower).cloned().collect();
        if !keeps_affinity_without(pod, hosts, host, &lower) {
            return None;
        }
        lower.sort_by_key(|it| (it.pod().priority, Reverse(it.pod().requests)));
        let enough = (1..=lower.len()).find(|count| host.has_room(pod, &lower[..*count]))?;
        Some((host.node.name.clone(), lower[..enough].to_vec()))
    };
    let preemption = match awaited {
        Some(host) => Some((host.node.name.clone(), Vec::new())),
        None => admitting.into_iter().filter_map(victims_on).min_by_key(|(_, victims)| victims.len()),
    };
    for victim in preemption.iter().flat_map(|(_, victims)| victims) {
        world.trace.reach("a pod was preempted");
        world.store.delete(Kind::Pod, &victim.name, None);
    }
    let nominated = preemption.as_ref().map_or(Value::Null, |(node, _)| node.as_str().into());
    world.store.edit(Kind::Pod, &pod.name, |json| {
        set_condition(json, "PodScheduled", "False", "Unschedulable");
        json_patch::merge(json, &json!({"status": {"nominatedNodeName": nominated}}));
    });
    if preemption.is_some() {
        *hosts = super::placement::hosts(&world.store);
    }
    false
}
