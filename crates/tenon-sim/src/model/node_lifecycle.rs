//! What kube-controller-manager does about nodes that are not Ready, and about the pods of nodes that are gone.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use tenon_runtime::now;

use super::{Alarm, replace_taints, set_condition};
use crate::{
    kube::{Kind, Object, Taint},
    world::World,
};

/// `--node-monitor-grace-period`.
const GRACE: Duration = Duration::from_secs(50);
/// The toleration that admission gives every pod.
const DEFAULT_TOLERATION: Duration = Duration::from_secs(300);
/// The pod garbage collector's quarantine for a missing node.
const QUARANTINE: Duration = Duration::from_secs(40);
const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

#[derive(Default)]
pub(super) struct NodeLifecycle {
    /// Since when each node that has pods has been not Ready, or gone.
    troubled: BTreeMap<(String, bool), Timestamp>,
}

impl NodeLifecycle {
    pub fn step(&mut self, world: &mut World, alarm: &mut Alarm) {
        world.store.copies(Kind::Node).iter().for_each(|node| taint(world, node, alarm));
        let earlier = std::mem::take(&mut self.troubled);
        for pod in world.store.copies(Kind::Pod) {
            let Some(name) = pod.pod().node() else { continue };
            let node = world.store.get(Kind::Node, name);
            if node.is_some_and(|node| node.is_ready) {
                continue;
            }
            let key = (name.to_owned(), node.is_none());
            let since =
                *self.troubled.entry(key.clone()).or_insert(earlier.get(&key).copied().unwrap_or_else(now));
            let taint = Taint { key: NOT_READY.into(), effect: "NoExecute".into(), ..Taint::default() };
            let stays =
                pod.deleted_at.is_some() || pod.pod().is_owned_by("DaemonSet") || pod.pod().tolerates(&taint);
            if node.is_none() {
                if alarm.is_due(since + QUARANTINE) {
                    world.store.delete(Kind::Pod, &pod.name, Some(0));
                }
            } else if pod.is_ready {
                world.store.edit(Kind::Pod, &pod.name, |json| set_condition(json, "Ready", "False", ""));
            } else if !stays && alarm.is_due(since + DEFAULT_TOLERATION) {
                world.trace.reach("a taint evicted a pod");
                world.store.delete(Kind::Pod, &pod.name, None);
            }
        }
    }
}

fn taint(world: &mut World, node: &Object, alarm: &mut Alarm) {
    let silent_since = world.kubelets.get(&node.name).and_then(|kubelet| kubelet.silent_since);
    let is_unreachable = silent_since.is_some_and(|since| alarm.is_due(since + GRACE));
    let wanted = if is_unreachable { Some(UNREACHABLE) } else { (!node.is_ready).then_some(NOT_READY) };
    if [NOT_READY, UNREACHABLE].into_iter().find(|key| node.has_taint(key)) != wanted {
        world.store.edit(Kind::Node, &node.name, |json| {
            if is_unreachable {
                set_condition(json, "Ready", "Unknown", "NodeStatusUnknown");
            }
            let taints = wanted.iter().flat_map(|key| {
                ["NoSchedule", "NoExecute"].map(|effect| json!({"key": key, "effect": effect}))
            });
            replace_taints(json, |key| [NOT_READY, UNREACHABLE].contains(&key), taints.collect());
        });
    }
}
