//! The devices that NVIDIA's DRA driver is expected to publish on each size.
//!
//! Only what the hardware decides is listed. The figures are from data sheets and reports of `nvidia-smi`,
//! and not from Azure's nodes. The first real node of a size corrects all of this.

use std::sync::Arc;

use tenon_api::{Quantity, Resources, names::resource};
use tenon_planner::devices::{Attribute, Device, Inventory};

use crate::sizes::SizeName;

const DRIVER: &str = "gpu.nvidia.com";

/// The product's name, brand, architecture, CUDA compute capability and memory in MiB.
type Model = (&'static str, &'static str, &'static str, &'static str, i64);

fn model(name: &SizeName, vcpus: i64) -> Option<Model> {
    Some(match (name.capitals, name.accelerator, name.version) {
        (_, Some("T4"), _) => ("Tesla T4", "Nvidia", "Turing", "7.5.0", 15_360),
        ("NC", Some("A100"), _) => ("NVIDIA A100 80GB PCIe", "Nvidia", "Ampere", "8.0.0", 81_920),
        ("ND", Some("A100"), _) => ("NVIDIA A100-SXM4-80GB", "Nvidia", "Ampere", "8.0.0", 81_920),
        ("ND", None, Some("4")) => ("NVIDIA A100-SXM4-40GB", "Nvidia", "Ampere", "8.0.0", 40_960),
        ("NC", Some("H100"), _) => ("NVIDIA H100 NVL", "Nvidia", "Hopper", "9.0.0", 95_830),
        ("ND", Some("H100"), _) => ("NVIDIA H100 80GB HBM3", "Nvidia", "Hopper", "9.0.0", 81_559),
        ("ND", Some("H200"), _) => ("NVIDIA H200", "Nvidia", "Hopper", "9.0.0", 143_771),
        ("NC", None, Some("3")) => ("Tesla V100-PCIE-16GB", "Tesla", "Volta", "7.0.0", 16_384),
        ("ND", None, Some("2")) => ("Tesla V100-SXM2-32GB", "Tesla", "Volta", "7.0.0", 32_768),
        ("NV", None, Some("3")) => ("Tesla M60", "Tesla", "Maxwell", "5.2.0", 8_192),
        // These sizes have a share of an A10, which 36 vCPUs have whole.
        ("NV", Some("A10"), _) => match vcpus {
            ..12 => ("NVIDIA A10-4Q", "NvidiaVWS", "Ampere", "8.6.0", 4_096),
            12..18 => ("NVIDIA A10-8Q", "NvidiaVWS", "Ampere", "8.6.0", 8_192),
            18..36 => ("NVIDIA A10-12Q", "NvidiaVWS", "Ampere", "8.6.0", 12_288),
            _ => ("NVIDIA A10-24Q", "NvidiaVWS", "Ampere", "8.6.0", 24_512),
        },
        _ => return None,
    })
}

/// A GPU of a model that is not listed has only its type.
pub fn nvidia_devices(size: &str, capacity: &Resources) -> Inventory {
    let count = usize::try_from(capacity.get("nvidia.com/gpu")).unwrap_or(0).min(128);
    if count == 0 {
        return Inventory::default();
    }
    let text = |value: &str| Attribute::String(value.to_owned());
    let (mut attributes, mut memory) = (vec![("type", text("gpu"))], None);
    if let Some((product, brand, architecture, compute, mib)) =
        SizeName::parse(size).and_then(|name| model(&name, capacity.cpu / 1000))
    {
        attributes.extend([
            ("productName", text(product)),
            ("brand", text(brand)),
            ("architecture", text(architecture)),
            ("cudaComputeCapability", Attribute::Version(compute.to_owned())),
        ]);
        memory = Some(("memory", Quantity::of(resource::MEMORY, mib << 20)));
    }
    std::iter::repeat_n(Arc::new(Device::new(DRIVER, attributes, memory)), count).collect()
}
