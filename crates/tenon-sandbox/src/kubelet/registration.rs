//! The Node that a kubelet registers, and what Azure's node agents then add to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceSlice};
use k8s_openapi::api::storage::v1::CSINode;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::Fleet;
use super::gpus::{GPU_DRIVER, gpu_slice};
use super::heartbeat::{conditions, owner};
use super::join::PATIENCE;
use super::payload::Payload;
use super::quantity::millis;
use super::storage::{DRIVER, ZONE_LABEL};
use crate::azure::{LOCATION, Machine};
use crate::support::{retry, spawn_until};
use crate::{NodeHealth, Switch};

pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const DEFAULT_EVICTION: &str = "memory.available<100Mi,nodefs.available<10%";
const GPU_DELAY: Duration = Duration::from_millis(500);

pub(super) fn node(
    machine: &Machine,
    payload: &Payload,
    overhead_percent: u8,
    version: &str,
) -> Result<Node> {
    let name = payload.node_name.as_ref().unwrap_or(&machine.hostname);
    let arch = &machine.size.arch;
    let mut labels = payload.labels.clone();
    labels.insert("kubernetes.io/hostname".to_owned(), name.clone());
    for prefix in ["", "beta."] {
        labels.insert(format!("{prefix}kubernetes.io/os"), "linux".to_owned());
        labels.insert(format!("{prefix}kubernetes.io/arch"), arch.clone());
    }
    let mut taints = payload.taints.clone();
    if payload.flags.get("cloud-provider").is_some_and(|provider| provider == "external") {
        taints.push(json!({"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}));
    }
    let (capacity, allocatable) = resources(machine, &payload.flags, overhead_percent)?;
    let node = json!({
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
        },
        "spec": {"taints": taints, "providerID": payload.flags.get("provider-id")},
        "status": {
            "capacity": capacity,
            "allocatable": allocatable,
            "conditions": conditions(NodeHealth::NotReady),
            "addresses": [{"type": "InternalIP", "address": machine.address}, {"type": "Hostname", "address": name}],
            "nodeInfo": {
                "architecture": arch,
                "operatingSystem": "linux",
                "osImage": "Tenon sandbox",
                "kubeletVersion": payload.version.as_deref().unwrap_or(version),
            },
        },
    });
    serde_json::from_value(node).context("the taints are malformed")
}

/// A node's capacity, and what is left of it after the kubelet's reservations.
fn resources(
    machine: &Machine,
    flags: &BTreeMap<String, String>,
    overhead_percent: u8,
) -> Result<(Value, Value)> {
    let flag = |name: &str, default| flags.get(name).map_or(default, String::as_str);
    let pods: u32 = flag("max-pods", "110").parse().context("kubelet: --max-pods is not a number")?;
    let memory_kib = i128::from(machine.size.memory_mib) * 1024 * (100 - i128::from(overhead_percent)) / 100;
    let (mut capacity, mut allocatable) =
        (json!({"pods": pods.to_string()}), json!({"pods": pods.to_string()}));
    for (resource, signal, total, (unit, suffix)) in [
        ("cpu", "", i128::from(machine.size.vcpus_available) * 1000, (1, "m")),
        ("memory", "memory.available", memory_kib * 1_024_000, (1_024_000, "Ki")),
        (
            "ephemeral-storage",
            "nodefs.available",
            i128::from(machine.disk_gib << 30) * 1000,
            (1_024_000, "Ki"),
        ),
    ] {
        let mut left = total;
        for (name, default, key, separator) in [
            ("kube-reserved", "", resource, '='),
            ("system-reserved", "", resource, '='),
            ("eviction-hard", DEFAULT_EVICTION, signal, '<'),
        ] {
            for entry in flag(name, default).split(',').filter(|entry| !entry.is_empty()) {
                let malformed = || format!("kubelet: --{name} has the malformed entry {entry:?}");
                let (entry_key, amount) = entry.split_once(separator).with_context(malformed)?;
                if entry_key.trim() == key {
                    let share = amount.strip_suffix('%').and_then(millis).filter(|share| *share <= 100_000);
                    left -= share
                        .map(|share| total * share / 100_000)
                        .or(millis(amount))
                        .with_context(malformed)?;
                }
            }
        }
        ensure!(left >= 0, "kubelet: the reservations of {resource} exceed its capacity");
        capacity[resource] = format!("{}{suffix}", total / unit).into();
        allocatable[resource] = format!("{}{suffix}", left / unit).into();
    }
    Ok((capacity, allocatable))
}

/// What the disk driver publishes about a node.
pub fn csi_node(node: &Node, machine: &Machine) -> Value {
    let name = node.name_any();
    let driver = json!({
        "name": DRIVER, "nodeID": name, "topologyKeys": [ZONE_LABEL],
        "allocatable": {"count": machine.size.max_data_disks},
    });
    json!({"metadata": {"name": name, "ownerReferences": [owner(node)]}, "spec": {"drivers": [driver]}})
}

/// The labels that cloud-node-manager adds.
pub fn cloud_labels(machine: &Machine) -> [(&'static str, &str); 3] {
    [
        ("node.kubernetes.io/instance-type", &machine.size.name),
        ("topology.kubernetes.io/region", LOCATION),
        ("topology.kubernetes.io/zone", &machine.zone),
    ]
}

impl Fleet {
    /// Runs the kubelet of a registered node, and the agents that would run beside it.
    pub(super) fn start_node(self: &Arc<Self>, node: Node, machine: Machine, gpus: Switch) {
        self.start_kubelet(&node, NodeHealth::NotReady, machine.power.clone());
        let fleet = self.clone();
        spawn_until(&machine.power.clone(), async move {
            if let Err(error) = fleet.bring_up(&node, &machine, gpus).await {
                tracing::debug!("node {} did not come up: {error:#}", node.name_any());
            }
        });
    }

    async fn bring_up(&self, node: &Node, machine: &Machine, gpus: Switch) -> Result<()> {
        let name = node.name_any();
        let csi_node = csi_node(node, machine);
        retry(PATIENCE, || self.create::<CSINode>(None, &csi_node)).await?;
        retry(PATIENCE, || self.initialize(&name, machine)).await?;
        retry(PATIENCE, || self.set_health(&name, NodeHealth::Ready)).await?;

        if let Some(slice) = gpu_slice(node, machine).filter(|_| gpus == Switch::On) {
            tokio::time::sleep(GPU_DELAY).await;
            // Where the DRA driver's class is installed, the driver runs in place of the device plugin.
            let classes = Api::<DeviceClass>::all(self.client.clone());
            if retry(PATIENCE, || classes.get_opt(GPU_DRIVER)).await?.is_some() {
                return retry(PATIENCE, || self.create::<ResourceSlice>(None, &slice)).await;
            }
            let amount = json!({"nvidia.com/gpu": machine.size.nvidia_gpus().to_string()});
            let (path, patch) =
                (format!("{name}/status"), json!({"status": {"capacity": amount, "allocatable": amount}}));
            retry(PATIENCE, || self.patch::<Node>(None, &path, &patch)).await?;
        }
        Ok(())
    }

    /// The work of the disk driver's registrar, and of cloud-node-manager if the kubelet asked for it.
    async fn initialize(&self, name: &str, machine: &Machine) -> Result<()> {
        let node = Api::<Node>::all(self.client.clone()).get(name).await?;
        let disk_zone = if machine.zone == "0" { "" } else { &machine.zone };
        let mut patch = json!({"metadata": {
            "resourceVersion": node.resource_version(),
            "labels": {ZONE_LABEL: disk_zone},
            "annotations": {"csi.volume.kubernetes.io/nodeid": json!({DRIVER: name}).to_string()},
        }});
        let spec = node.spec.unwrap_or_default();
        let (waiting, taints): (Vec<_>, Vec<_>) =
            spec.taints.into_iter().flatten().partition(|it| it.key == UNINITIALIZED);
        if !waiting.is_empty() {
            let provider_id = spec.provider_id.as_ref().unwrap_or(&machine.provider_id);
            patch["spec"] = json!({"taints": taints, "providerID": provider_id});
            for (key, value) in cloud_labels(machine) {
                patch["metadata"]["labels"][key] = value.into();
            }
        }
        Ok(self.patch::<Node>(None, name, &patch).await?)
    }
}
