//! Kubelets, and the agents beside them. The rules for sizes and times are the sandbox's.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde_json::json;
use tenon_runtime::now;
use tenon_sandbox::{
    NodeHealth,
    azure::{Hooks, Machine},
    kubelet_rules as rules,
};

use super::{Alarm, replace_taints, set_condition, volumes};
use crate::{
    kube::{Kind, Object},
    scenario::Fault,
    world::{Shared, World},
};

/// The startup taint that an agent removes from each node.
pub(crate) const STARTUP_TAINT: &str = "example.com/agent-not-ready";
/// On a pod: the CPU that it is resized to in place once it is Ready, as after a start-up boost.
pub(crate) const RESIZE_TO: &str = "example.com/resize-to";
pub(super) const RESTART_ALL: &str = "RestartAllContainersOnContainerExits";
/// On a Node without a VM: its pods run all the same.
const FAKE_NODE: &str = "kwok.x-k8s.io/node";
/// How long a node works while [`Fault::NewNodesFail`] lasts.
const SHORT_LIFE: Duration = Duration::from_secs(45);

pub(crate) struct Kubelet {
    pub(super) machine: Machine,
    ready_at: Timestamp,
    fails_at: Option<Timestamp>,
    /// When it stopped reporting.
    pub silent_since: Option<Timestamp>,
}

pub(crate) struct Guests(pub Shared);

impl Hooks for Guests {
    fn run_script(&self, machine: Machine, script: String) -> BoxFuture<'static, Result<()>> {
        let (world, power) = (self.0.clone(), machine.power.clone());
        let joined = world.with(|world| join(world, machine, &script));
        tokio::spawn(async move {
            power.cancelled().await;
            world.with(World::wake_all);
        });
        Box::pin(async { joined })
    }
}

/// What a kubelet of this version declares by default, of the features that bear on scheduling.
pub(crate) fn declared_features(version: &str) -> Option<[&'static str; 1]> {
    (version.split('.').nth(1)?.parse::<u32>().ok()? >= 36).then_some([RESTART_ALL])
}

fn join(world: &mut World, machine: Machine, script: &str) -> Result<()> {
    let (node, token) =
        rules::registration(&machine, script, world.memory_overhead_percent, &world.kubernetes_version)?;
    // The Node of a restored VM has joined before.
    if world.store.get(Kind::Node, &machine.hostname).is_some()
        && !world.kubelets.contains_key(&machine.hostname)
    {
        let kubelet = Kubelet { machine, ready_at: now(), fails_at: None, silent_since: None };
        world.kubelets.insert(kubelet.machine.hostname.clone(), kubelet);
        return Ok(());
    }
    let (id, secret) = token.split_once('.').unwrap_or_default();
    let known = world.store.get(Kind::Secret, &format!("bootstrap-token-{id}"));
    ensure!(
        known.is_some_and(|it| it.json["stringData"]["token-secret"] == secret),
        "the API server refused the bootstrap token"
    );
    let mut json = serde_json::to_value(node)?;
    if let Some(features) = declared_features(&world.kubernetes_version) {
        json["status"]["declaredFeatures"] = json!(features);
    }
    // As the API server's admission does, so that no pod is bound before the node is Ready.
    replace_taints(
        &mut json,
        |_| false,
        vec![json!({"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"})],
    );
    let node = world.store.create(Kind::Node, json).context("the Node exists")?;
    world.store.create(Kind::CSINode, rules::csi_node(&serde_json::from_str(node.text())?, &machine));
    let ready_at = now() + world.node_startup.mul_f64(fastrand::f64());
    let fails_at = world.faults().any(|it| matches!(it, Fault::NewNodesFail)).then(|| ready_at + SHORT_LIFE);
    world.kubelets.insert(node.name.clone(), Kubelet { machine, ready_at, fails_at, silent_since: None });
    Ok(())
}

impl World {
    /// How a node's kubelet fares. One that has no power is unreachable.
    fn health(&self, node: &str, alarm: &mut Alarm) -> NodeHealth {
        let Some(kubelet) = self.kubelets.get(node) else {
            let is_fake =
                self.store.get(Kind::Node, node).is_some_and(|it| it.annotation(FAKE_NODE).is_some());
            return if is_fake { NodeHealth::Ready } else { NodeHealth::Unreachable };
        };
        let injected = self.faults().find_map(|fault| match fault {
            Fault::Node(name, health) if name.as_name() == Some(node) => Some(*health),
            Fault::NewNodesFail if kubelet.fails_at.is_some_and(|time| alarm.is_due(time)) => {
                Some(NodeHealth::NotReady)
            }
            _ => None,
        });
        match injected {
            _ if kubelet.machine.power.is_cancelled() => NodeHealth::Unreachable,
            Some(health) => health,
            None if alarm.is_due(kubelet.ready_at) => NodeHealth::Ready,
            None => NodeHealth::NotReady,
        }
    }
}

/// Each kubelet's `Ready` condition, and the work of cloud-node-manager and the other agents.
pub(super) fn report_nodes(world: &mut World, alarm: &mut Alarm) {
    let store = &world.store;
    world.kubelets.retain(|name, _| store.get(Kind::Node, name).is_some());
    for node in world.store.copies(Kind::Node) {
        let health = world.health(&node.name, alarm);
        let Some(kubelet) = world.kubelets.get_mut(&node.name) else { continue };
        let was_silent = kubelet.silent_since.is_some();
        kubelet.silent_since =
            (health == NodeHealth::Unreachable).then(|| kubelet.silent_since.unwrap_or_else(now));
        let (machine, is_ready) = (kubelet.machine.clone(), health == NodeHealth::Ready);
        let status = if is_ready { "True" } else { "False" };
        let is_starting = is_ready && (node.has_taint(rules::UNINITIALIZED) || node.has_taint(STARTUP_TAINT));
        if health == NodeHealth::Unreachable {
            if !was_silent {
                world.wake_all();
            }
        } else if is_starting || node.condition("Ready").is_none_or(|ready| ready["status"] != status) {
            world.store.edit(Kind::Node, &node.name, |json| {
                set_condition(json, "Ready", status, "Kubelet");
                replace_taints(
                    json,
                    |key| is_ready && [rules::UNINITIALIZED, STARTUP_TAINT].contains(&key),
                    Vec::new(),
                );
                json["spec"]["providerID"] = machine.provider_id.as_str().into();
                for (key, value) in rules::cloud_labels(&machine)
                    .into_iter()
                    .chain([(rules::DISK_ZONE_LABEL, &*machine.zone)])
                {
                    json["metadata"]["labels"][key] = value.into();
                }
            });
        }
    }
}

/// When each pod started and began to stop, by UID.
#[derive(Default)]
pub(super) struct Pods(BTreeMap<String, (Option<Timestamp>, Option<Timestamp>)>);

impl Pods {
    pub fn step(&mut self, world: &mut World, alarm: &mut Alarm) {
        let nodes = world.store.copies(Kind::Node);
        let health: BTreeMap<_, _> =
            nodes.iter().map(|node| (node.name.as_str(), world.health(&node.name, alarm))).collect();
        let mut earlier = std::mem::take(&mut self.0);
        for object in world.store.copies(Kind::Pod) {
            let pod = object.pod();
            let Some(health) = pod.node().and_then(|node| health.get(node)).filter(|_| !pod.is_finished())
            else {
                continue;
            };
            let (uid, (mut started, mut stopping)) =
                earlier.remove_entry(object.uid()).unwrap_or_else(|| (object.uid().to_owned(), (None, None)));
            match (health, object.deleted_at) {
                (NodeHealth::Unreachable, _) | (NodeHealth::NotReady, None) => {}
                (_, Some(deadline)) => {
                    let end = deadline.min(*stopping.get_or_insert_with(now) + pod.kubelet.stop_time());
                    if started.is_none() || alarm.is_due(end) {
                        report(world, &object, "Failed", false, started.unwrap_or_else(now));
                        world.store.delete(Kind::Pod, &object.name, Some(0));
                    }
                }
                (NodeHealth::Ready, None)
                    if started.is_some() || volumes::are_attached(&world.store, &object) =>
                {
                    keep_running(world, &object, *started.get_or_insert_with(now), alarm);
                }
                (NodeHealth::Ready, None) => {}
            }
            self.0.insert(uid, (started, stopping));
        }
    }
}

fn report(world: &mut World, object: &Object, phase: &str, is_ready: bool, started: Timestamp) {
    let mut status = rules::pod_status(&object.pod().kubelet, phase, is_ready, started);
    status["conditions"]
        .as_array_mut()
        .into_iter()
        .for_each(|all| all.extend(object.condition("PodScheduled").cloned()));
    world.store.merge(Kind::Pod, &object.name, &json!({"status": status}));
}

fn keep_running(world: &mut World, object: &Object, started: Timestamp, alarm: &mut Alarm) {
    let pod = &object.pod().kubelet;
    let is_over = pod.run_for().is_some_and(|time| alarm.is_due(started + time));
    let is_ready =
        !is_over && (object.is_ready || (alarm.is_due(started + pod.ready_after()) && pod.can_be_ready()));
    let phase = if is_over { "Succeeded" } else { "Running" };
    if pod.status.phase != phase || object.is_ready != is_ready {
        report(world, object, phase, is_ready, started);
    } else if let Some(cpu) = object
        .annotation(RESIZE_TO)
        .filter(|cpu| is_ready && rules::millis(cpu) != Some(object.pod().requests[0]))
    {
        world.trace.reach("a pod was resized");
        world.store.edit(Kind::Pod, &object.name, |json| {
            json["spec"]["containers"][0]["resources"]["requests"]["cpu"] = cpu.into()
        });
    }
}
