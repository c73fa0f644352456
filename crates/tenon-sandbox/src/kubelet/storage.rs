//! The Azure Disk CSI driver: it provisions, attaches and detaches volumes that exist only in Kubernetes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::join::PATIENCE;
use super::pod_model::BoundPod;
use super::{Fleet, RETRY, follow};
use crate::DetachMode;
use crate::azure::LOCATION;
use crate::support::{retry, spawn_until};

pub const DRIVER: &str = "disk.csi.azure.com";
pub const ZONE_LABEL: &str = "topology.disk.csi.azure.com/zone";
const FINALIZER: &str = "external-attacher/disk-csi-azure-com";

impl Fleet {
    pub(super) async fn attach_volumes(self: Arc<Self>) {
        // Whether each attachment was last seen being deleted.
        let mut seen = HashMap::new();
        follow(
            Api::<VolumeAttachment>::all(self.client.clone()),
            watcher::Config::default(),
            |uid, attachment| {
                let Some(attachment) = attachment.filter(|it| it.spec.attacher == DRIVER) else {
                    seen.remove(uid);
                    return;
                };
                let deleting = attachment.metadata.deletion_timestamp.is_some();
                if seen.insert(uid.to_owned(), deleting) != Some(deleting) {
                    let (fleet, name, spec) = (self.clone(), attachment.name_any(), attachment.spec);
                    let link = (spec.node_name, spec.source.persistent_volume_name.unwrap_or_default());
                    spawn_until(&self.stop, async move {
                        if deleting {
                            fleet.detach(&name, link).await
                        } else {
                            fleet.attach(&name, link).await
                        }
                    });
                }
            },
        )
        .await;
    }

    async fn attach(&self, name: &str, link: (String, String)) -> Result<()> {
        for (path, patch) in [
            (name.to_owned(), json!({"metadata": {"finalizers": [FINALIZER]}})),
            (format!("{name}/status"), json!({"status": {"attached": true}})),
        ] {
            retry(PATIENCE, || self.patch::<VolumeAttachment>(None, &path, &patch)).await?;
        }
        self.attached.lock().insert(link);
        Ok(())
    }

    async fn detach(&self, name: &str, link: (String, String)) -> Result<()> {
        self.attached.lock().remove(&link);
        let start = Instant::now();
        let pending = || match self.faults.lock().detach {
            (DetachMode::Ok, _) => false,
            (DetachMode::Slow, time) => start.elapsed() < time,
            (DetachMode::Stuck, _) => true,
        };
        let node_runs =
            || self.hosts.lock().get(&link.0).is_some_and(|host| host.state.borrow().health.is_some());
        while pending() && node_runs() {
            tokio::time::sleep(RETRY).await;
        }
        let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
        Ok(retry(PATIENCE, || self.patch::<VolumeAttachment>(None, name, &patch)).await?)
    }

    /// Whether each of the pod's Azure disks is attached to its node.
    pub(super) async fn volumes_attached(&self, pod: &BoundPod) -> Result<bool> {
        for claim in pod.claims() {
            let claims = Api::<PersistentVolumeClaim>::namespaced(
                self.client.clone(),
                &pod.namespace().unwrap_or_default(),
            );
            let Some(name) = claims.get(claim).await?.spec.and_then(|spec| spec.volume_name) else {
                return Ok(false);
            };
            let volume = Api::<PersistentVolume>::all(self.client.clone()).get(&name).await?;
            let is_disk = volume.spec.and_then(|spec| spec.csi).is_some_and(|csi| csi.driver == DRIVER);
            if is_disk && !self.attached.lock().contains(&(pod.spec.node_name.clone(), name)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) async fn provision_volumes(self: Arc<Self>) {
        let mut served = HashSet::new();
        follow(
            Api::<PersistentVolumeClaim>::all(self.client.clone()),
            watcher::Config::default(),
            |uid, claim| {
                let Some(claim) = claim else {
                    served.remove(uid);
                    return;
                };
                let ours = claim
                    .annotations()
                    .get("volume.kubernetes.io/storage-provisioner")
                    .is_some_and(|it| it == DRIVER);
                if ours && served.insert(uid.to_owned()) {
                    let fleet = self.clone();
                    spawn_until(&self.stop, async move { retry(PATIENCE, || fleet.provision(&claim)).await });
                }
            },
        )
        .await;
    }

    /// Creates a volume in the zone of the node that the scheduler chose, or else in the first zone.
    async fn provision(&self, claim: &PersistentVolumeClaim) -> Result<()> {
        let zone = match claim.annotations().get("volume.kubernetes.io/selected-node") {
            Some(node) => {
                Api::<Node>::all(self.client.clone()).get(node).await?.labels().get(ZONE_LABEL).cloned()
            }
            None => Some(format!("{LOCATION}-1")),
        };
        let affinity = zone.map(|zone| {
            let in_zone = json!({"key": ZONE_LABEL, "operator": "In", "values": [zone]});
            json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]}})
        });
        let (name, spec) = (format!("pvc-{}", claim.uid().unwrap_or_default()), json!(claim.spec));
        let volume = json!({
            "metadata": {"name": name},
            "spec": {
                "capacity": spec["resources"]["requests"],
                "accessModes": spec["accessModes"],
                "volumeMode": spec["volumeMode"],
                "storageClassName": spec["storageClassName"],
                "claimRef": {"namespace": claim.namespace(), "name": claim.name_any(), "uid": claim.uid()},
                "csi": {"driver": DRIVER, "volumeHandle": name},
                "nodeAffinity": affinity,
            },
        });
        self.create::<PersistentVolume>(None, &volume).await
    }
}
