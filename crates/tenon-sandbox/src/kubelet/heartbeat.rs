//! A kubelet's signs of life: its lease and its node's conditions.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::join::PATIENCE;
use super::{Fleet, Host, status_code};
use crate::NodeHealth;
use crate::support::{now, retry, spawn_until};

/// The reason that the control plane gives when a kubelet has fallen silent.
pub(super) const SILENT: &str = "NodeStatusUnknown";
const LEASE_NAMESPACE: &str = "kube-node-lease";
const RENEWAL: Duration = Duration::from_secs(10);

pub(super) fn owner(node: &Node) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "name": node.name_any(), "uid": node.uid()})
}

/// The kubelet's own conditions. A strategic patch leaves all others alone.
pub fn conditions(health: NodeHealth) -> Value {
    let (status, reason) = match health {
        NodeHealth::Ready => ("True", "KubeletReady"),
        NodeHealth::NotReady => ("False", "KubeletNotReady"),
        NodeHealth::Unreachable => ("Unknown", SILENT),
    };
    let time = now();
    [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", status, reason),
    ]
    .map(|(kind, status, reason)| {
        json!({
            "type": kind,
            "status": status,
            "reason": reason,
            "message": "reported by a simulated kubelet",
            "lastHeartbeatTime": time,
            "lastTransitionTime": time,
        })
    })
    .into_iter()
    .collect()
}

impl Fleet {
    /// Runs a kubelet until its power goes or its Node is deleted.
    pub(super) fn start_kubelet(self: &Arc<Self>, node: &Node, health: NodeHealth, power: CancellationToken) {
        let (fleet, name, owner) = (self.clone(), node.name_any(), owner(node));
        let host = self.host(&name);
        host.update(|state| (state.simulated, state.health) = (true, Some(health)));
        spawn_until(&self.stop, async move {
            power.run_until_cancelled(fleet.beat(&name, &owner, &host)).await;
            host.update(|state| state.health = None);
        });
    }

    /// Gives a kubelet to a Node that someone else created.
    pub(super) fn adopt(self: &Arc<Self>, node: Node) {
        self.start_kubelet(&node, NodeHealth::Ready, self.stop.clone());
        let mut patch = json!({"status": {"conditions": conditions(NodeHealth::Ready)}});
        if node.status.as_ref().is_none_or(|status| status.allocatable.is_none()) {
            let room = json!({"cpu": "32", "memory": "256Gi", "pods": "110"});
            patch["status"]["capacity"] = room.clone();
            patch["status"]["allocatable"] = room;
        }
        let (fleet, path) = (self.clone(), format!("{}/status", node.name_any()));
        spawn_until(
            &self.stop,
            async move { retry(PATIENCE, || fleet.patch::<Node>(None, &path, &patch)).await },
        );
    }

    pub(super) async fn report_health(&self, node: &str, health: NodeHealth) -> kube::Result<()> {
        let patch = json!({"status": {"conditions": conditions(health)}});
        self.patch::<Node>(None, &format!("{node}/status"), &patch).await
    }

    /// A failed write waits for the next beat.
    async fn beat(&self, name: &str, owner: &Value, host: &Host) {
        let leases = Api::<Lease>::namespaced(self.client.clone(), LEASE_NAMESPACE);
        loop {
            let state = *host.state.borrow();
            let Some(health) = state.health else { return };
            if health != NodeHealth::Unreachable {
                let lease = json!({
                    "metadata": {"name": name, "ownerReferences": [owner]},
                    "spec": {
                        "holderIdentity": name,
                        "leaseDurationSeconds": 40,
                        "renewTime": format!("{:.6}", Timestamp::now()),
                    },
                });
                let renewal =
                    leases.patch_metadata(name, &PatchParams::default(), &Patch::Merge(&lease)).await;
                if renewal.is_err_and(|error| status_code(&error) == Some(404)) {
                    let _ = self.create::<Lease>(Some(LEASE_NAMESPACE), &lease).await;
                }
                if state.presumed_dead {
                    let _ = self.report_health(name, health).await;
                }
            }
            tokio::time::sleep(RENEWAL).await;
        }
    }
}
