//! What NVIDIA's DRA driver publishes about a node.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::heartbeat::owner;
use crate::azure::Machine;

/// The driver's name, and that of the DeviceClass which is installed with it.
pub const GPU_DRIVER: &str = "gpu.nvidia.com";

/// Each model by a part of a size's name: the product, the architecture, the compute capability and the memory.
const MODELS: [(&str, [&str; 4]); 4] = [
    ("_T4_", ["Tesla T4", "Turing", "7.5.0", "15Gi"]),
    ("_A100_", ["NVIDIA A100 80GB PCIe", "Ampere", "8.0.0", "80Gi"]),
    ("_A10_", ["NVIDIA A10-24Q", "Ampere", "8.6.0", "24512Mi"]),
    ("_H100_", ["NVIDIA H100 NVL", "Hopper", "9.0.0", "95830Mi"]),
];
const OTHER_MODEL: [&str; 4] = ["Tesla V100-PCIE-16GB", "Volta", "7.0.0", "16Gi"];

/// `None` for a size without an NVIDIA GPU. Each two GPUs share a PCIe root.
pub fn gpu_slice(node: &Node, machine: &Machine) -> Option<Value> {
    let (name, size) = (node.name_any(), &machine.size);
    let model = MODELS.iter().find(|(part, _)| size.name.contains(part));
    let [product, architecture, compute, memory] = model.map_or(OTHER_MODEL, |(_, model)| *model);
    let device = |number: u32| {
        let attributes = json!({
            "type": {"string": "gpu"},
            "uuid": {"string": format!("GPU-{}-{number}", machine.address)},
            "productName": {"string": product},
            "architecture": {"string": architecture},
            "cudaComputeCapability": {"version": compute},
            "driverVersion": {"version": "580.95.5"},
            "resource.kubernetes.io/pcieRoot": {"string": format!("pci000{}:00", number / 2)},
        });
        json!({"name": format!("gpu-{number}"), "attributes": attributes, "capacity": {"memory": {"value": memory}}})
    };
    let devices: Vec<_> = (0..size.nvidia_gpus()).map(device).collect();
    let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
    (!devices.is_empty()).then(|| {
        json!({
            "metadata": {"name": format!("{name}-{GPU_DRIVER}"), "ownerReferences": [owner(node)]},
            "spec": {"driver": GPU_DRIVER, "nodeName": name, "pool": pool, "devices": devices},
        })
    })
}
