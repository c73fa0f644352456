//! Dynamic resource allocation of GPUs: NVIDIA's driver, the ResourceClaim controller, and the scheduler's part.

use std::time::Duration;

use serde_json::{Value, json};
use tenon_sandbox::kubelet_rules::{GPU_DRIVER, gpu_slice};

use super::{Alarm, owned_by};
use crate::{
    kube::{Kind, Object},
    world::World,
};

/// From when a node is Ready until its driver has published.
const DRIVER_START: Duration = Duration::from_secs(12);

/// The driver runs wherever its DeviceClass is installed.
pub(super) fn publish_slices(world: &mut World, alarm: &mut Alarm) {
    if world.store.get(Kind::DeviceClass, GPU_DRIVER).is_none() {
        return;
    }
    for node in world.store.copies(Kind::Node) {
        let is_published = world.store.get(Kind::ResourceSlice, &slice_name(&node)).is_some();
        let Some(kubelet) =
            world.kubelets.get(&node.name).filter(|it| !is_published && it.machine.size.nvidia_gpus() > 0)
        else {
            continue;
        };
        if node.true_since("Ready").is_some_and(|since| alarm.is_due(since + DRIVER_START)) {
            let typed =
                serde_json::from_str(node.text()).expect("the simulated world makes only valid nodes");
            gpu_slice(&typed, &kubelet.machine)
                .and_then(|slice| world.store.create(Kind::ResourceSlice, slice));
        }
    }
}

fn slice_name(node: &Object) -> String {
    format!("{}-{GPU_DRIVER}", node.name)
}

/// A pod's claim has the pod's name, and goes when the pod ends.
pub(super) fn make_claims(world: &mut World) {
    remove_ended_claims(world);
    let lacks_claim = |pod: &&std::sync::Arc<Object>| {
        pod.pod().gpus > 0 && pod.json["status"]["resourceClaimStatuses"].is_null()
    };
    for pod in world.store.all(Kind::Pod).filter(lacks_claim).cloned().collect::<Vec<_>>() {
        let wanted = &pod.spec()["resourceClaims"][0];
        let template = wanted["resourceClaimTemplateName"]
            .as_str()
            .and_then(|name| world.store.get(Kind::ResourceClaimTemplate, name));
        let Some(spec) = template.map(|it| it.spec()["spec"].clone()) else { continue };
        let metadata = json!({"name": pod.name, "namespace": "default", "ownerReferences": owned_by(&pod)});
        world.store.create(Kind::ResourceClaim, json!({"metadata": metadata, "spec": spec}));
        let made = json!([{"name": wanted["name"], "resourceClaimName": pod.name}]);
        world.store.merge(Kind::Pod, &pod.name, &json!({"status": {"resourceClaimStatuses": made}}));
    }
}

fn remove_ended_claims(world: &mut World) {
    for claim in world.store.copies(Kind::ResourceClaim) {
        if world.store.get(Kind::Pod, &claim.name).is_none_or(|pod| pod.pod().is_finished()) {
            world.store.delete(claim.kind, &claim.name, None);
        }
    }
}

/// Gives the first free GPUs of `node` to a pod that is about to be bound there.
pub(super) fn allocate(world: &mut World, pod: &Object, node: &Object) {
    let Some(slice) =
        world.store.get(Kind::ResourceSlice, &slice_name(node)).filter(|_| pod.pod().gpus > 0).cloned()
    else {
        return;
    };
    remove_ended_claims(world);
    let taken: Vec<_> = world
        .store
        .all(Kind::ResourceClaim)
        .flat_map(|it| it.list("/status/allocation/devices/results"))
        .collect();
    let result = |device: &Value| json!({"request": "gpus", "driver": GPU_DRIVER, "pool": node.name, "device": device["name"]});
    let free = slice.list("/spec/devices").iter().map(result).filter(|it| !taken.contains(&it));
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]});
    let allocation = json!({
        "devices": {"results": free.take(pod.pod().gpus).collect::<Vec<_>>()},
        "nodeSelector": {"nodeSelectorTerms": [term]},
    });
    world.trace.reach("a GPU was allocated");
    world.store.merge(Kind::ResourceClaim, &pod.name, &json!({"status": {"allocation": allocation}}));
}
