//! Volumes that wait for their first consumer: zonal disks, which attach to one node at a time, and local ones.

use std::{collections::BTreeMap, time::Duration};

use serde_json::json;
use tenon_sandbox::kubelet_rules::{DISK_DRIVER, DISK_ZONE_LABEL};

use super::Alarm;
use crate::{
    kube::{Kind, Object, Objects},
    scenario::{
        Fault,
        manifests::{DISK_CLASS, LOCAL_CLASS, PREMIUM_CLASS},
    },
    world::World,
};

const PREMIUM_STORAGE: &str = "karpenter.azure.com/sku-storage-premium-capable";
const DETACH: Duration = Duration::from_secs(10);

pub(super) fn is_served(objects: &Objects, claim: &str) -> bool {
    let claim = objects.get(Kind::PersistentVolumeClaim, claim);
    claim.is_some_and(|claim| {
        [DISK_CLASS, PREMIUM_CLASS, LOCAL_CLASS]
            .iter()
            .any(|class| claim.spec()["storageClassName"] == *class)
    })
}

/// Whether the pod has a Premium disk, and `node` is of a size that cannot attach one. `node` may be a NodeClaim.
pub(crate) fn cannot_attach(objects: &Objects, pod: &Object, node: &Object) -> bool {
    let mut claims =
        pod.pod().kubelet.claims().filter_map(|name| objects.get(Kind::PersistentVolumeClaim, name));
    node.label(PREMIUM_STORAGE) == Some("false")
        && claims.any(|claim| claim.spec()["storageClassName"] == PREMIUM_CLASS)
}

/// Binds the claims of a pod that is about to be bound to `node`.
pub(super) fn provision(world: &mut World, pod: &Object, node: &Object) {
    for name in pod.pod().kubelet.claims() {
        let claim = world.store.get(Kind::PersistentVolumeClaim, name);
        let Some(claim) = claim.filter(|claim| claim.spec()["volumeName"].is_null()) else { continue };
        let (volume, is_local) = (format!("pv-{name}"), claim.spec()["storageClassName"] == LOCAL_CLASS);
        let (key, mut spec) = match is_local {
            true => ("kubernetes.io/hostname", json!({"local": {"path": "/mnt/data"}})),
            false => (DISK_ZONE_LABEL, json!({"csi": {"driver": DISK_DRIVER, "volumeHandle": volume}})),
        };
        let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": [node.label(key)]}]});
        spec["storageClassName"] = claim.spec()["storageClassName"].clone();
        spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [term]}});
        world.trace.reach(if is_local { "a local volume was bound" } else { "a disk was bound" });
        world.store.create(Kind::PersistentVolume, json!({"metadata": {"name": volume}, "spec": spec}));
        world.store.merge(Kind::PersistentVolumeClaim, name, &json!({"spec": {"volumeName": volume}}));
    }
}

fn disks_of<'a>(objects: &'a Objects, pod: &'a Object) -> impl Iterator<Item = &'a str> {
    objects
        .volumes_of(pod)
        .filter(|volume| volume.spec()["csi"].is_object())
        .map(|volume| volume.name.as_str())
}

pub(super) fn are_attached(objects: &Objects, pod: &Object) -> bool {
    let is_here =
        |attachment: &std::sync::Arc<Object>| attachment.spec()["nodeName"].as_str() == pod.pod().node();
    disks_of(objects, pod).all(|disk| objects.get(Kind::VolumeAttachment, disk).is_some_and(is_here))
}

/// A VolumeAttachment has its volume's name.
pub(super) fn attach(world: &mut World, alarm: &mut Alarm) {
    let bound = world.store.all(Kind::Pod).filter_map(|pod| Some((pod, pod.pod().node()?)));
    let wanted: BTreeMap<_, _> = bound
        .filter(|(pod, node)| {
            world.store.get(Kind::Node, node).is_none_or(|it| !cannot_attach(&world.store, pod, it))
        })
        .flat_map(|(pod, node)| {
            disks_of(&world.store, pod).map(move |disk| (disk.to_owned(), node.to_owned()))
        })
        .collect();
    let is_stuck = world.faults().any(|fault| matches!(fault, Fault::DetachStuck));
    for attachment in world.store.copies(Kind::VolumeAttachment) {
        let (name, node) = (&attachment.name, attachment.spec()["nodeName"].as_str().unwrap_or_default());
        if attachment.deleted_at.is_none() && wanted.get(name).is_some_and(|it| it == node) {
            continue;
        }
        let since =
            world.store.delete(attachment.kind, name, None).and_then(|it| it.deleted_at).unwrap_or_default();
        if world.store.get(Kind::Node, node).is_none() || (!is_stuck && alarm.is_due(since + DETACH)) {
            world.store.merge(attachment.kind, name, &json!({"metadata": {"finalizers": null}}));
        }
    }
    for (disk, node) in wanted {
        if world.store.get(Kind::VolumeAttachment, &disk).is_none()
            && world.store.get(Kind::Node, &node).is_some()
        {
            let spec =
                json!({"attacher": DISK_DRIVER, "nodeName": node, "source": {"persistentVolumeName": disk}});
            let metadata = json!({"name": disk, "finalizers": ["external-attacher/disk-csi-azure-com"]});
            world.store.create(Kind::VolumeAttachment, json!({"metadata": metadata, "spec": spec}));
        }
    }
}
