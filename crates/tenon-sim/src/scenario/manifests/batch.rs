//! Manifests for GPUs, ProvisioningRequests and reserved capacity.

use serde_json::{Value, json};
use tenon_sandbox::{azure::reservation_group_id, kubelet_rules::GPU_DRIVER};

use super::{With, annotated};

pub const ONE_GPU: &str = "Standard_NC4as_T4_v3";
pub const FOUR_GPUS: &str = "Standard_NC64as_T4_v3";
/// On a pod: its ProvisioningRequest.
pub const CONSUMES: &str = "autoscaling.x-k8s.io/consume-provisioning-request";

/// NVIDIA's DeviceClass, and the templates that [`claiming`] names.
pub fn gpu_driver() -> Vec<Value> {
    let selector = json!({"cel": {"expression": format!("device.driver == '{GPU_DRIVER}'")}});
    let class = json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": GPU_DRIVER}, "spec": {"selectors": [selector]}});
    let template = |count: usize| {
        let request = json!({"name": "gpus", "exactly": {"deviceClassName": GPU_DRIVER, "count": count}});
        claim_template(&format!("gpus-{count}"), json!({"requests": [request]}))
    };
    [class].into_iter().chain([1, 2, 8].map(template)).collect()
}

/// `devices` has the claim's requests and constraints.
pub fn claim_template(name: &str, devices: Value) -> Value {
    json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate",
        "metadata": {"name": name, "namespace": "default"}, "spec": {"spec": {"devices": devices}},
    })
}

/// Each of a workload's pods claims 1, 2 or 8 GPUs.
pub fn claiming(workload: Value, gpus: usize) -> Value {
    workload.with_pod(
        "resourceClaims",
        json!([{"name": "gpus", "resourceClaimTemplateName": format!("gpus-{gpus}")}]),
    )
}

/// An atomic scale-up. Each set is the name of a PodTemplate and a number of pods.
pub fn provisioning_request(name: &str, sets: &[(&str, usize)]) -> Value {
    let sets: Vec<_> =
        sets.iter().map(|(name, count)| json!({"podTemplateRef": {"name": name}, "count": count})).collect();
    json!({
        "apiVersion": "autoscaling.x-k8s.io/v1", "kind": "ProvisioningRequest", "metadata": {"name": name, "namespace": "default"},
        "spec": {"provisioningClassName": "best-effort-atomic-scale-up.autoscaling.x-k8s.io", "podSets": sets},
    })
}

pub fn consuming(workload: Value, request: &str) -> Value {
    annotated(workload, CONSUMES, request)
}

/// A Job that the queue holds until a ProvisioningRequest with these parameters has room for it.
pub fn queued(job: Value, parameters: Value) -> Value {
    job.with("spec.suspend", json!(true)).with("metadata.annotations", parameters)
}

/// A patch to an AzureNodeClass that names the emulator's capacity reservation group.
pub fn using_reservations() -> Value {
    json!({"spec": {"capacityReservation": {"groupID": reservation_group_id()}}})
}
