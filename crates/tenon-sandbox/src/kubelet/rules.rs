//! What a simulated kubelet decides, without its connection to a cluster. The simulator uses these too.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;

pub use super::gpus::{GPU_DRIVER, gpu_slice};
pub use super::heartbeat::conditions as node_conditions;
pub use super::pod_model::BoundPod;
pub use super::pods::status as pod_status;
pub use super::quantity::{Amounts, millis};
pub use super::registration::{UNINITIALIZED, cloud_labels, csi_node};
pub use super::storage::{DRIVER as DISK_DRIVER, ZONE_LABEL as DISK_ZONE_LABEL};
use super::{payload::Payload, registration};
use crate::azure::Machine;

/// The Node that a bootstrap script registers on a machine, and the token that it joins with.
pub fn registration(
    machine: &Machine,
    script: &str,
    memory_overhead_percent: u8,
    version: &str,
) -> Result<(Node, String)> {
    let payload = Payload::parse(script)?;
    Ok((registration::node(machine, &payload, memory_overhead_percent, version)?, payload.token))
}

/// Fails if no kubelet would start from the script, on any machine.
pub fn check_script(script: &str) -> Result<()> {
    Payload::parse(script).map(drop)
}
