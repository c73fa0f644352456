//! The controllers of Deployments, StatefulSets, Jobs and DaemonSets. ReplicaSets exist only as owners' names.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};
use tenon_runtime::now;

use crate::{
    kube::{Kind, Object, Pod, Taint},
    world::World,
};

const TEMPLATE_HASH: &str = "pod-template-hash";

/// The kind and name of the workload that a pod belongs to.
pub(super) fn workload_of(pod: &Object) -> Option<(Kind, &str)> {
    let (kind, name) = pod.pod().owner.as_ref()?;
    match kind.as_str() {
        "ReplicaSet" => Some((Kind::Deployment, name.rsplit_once('-')?.0)),
        other => Some((Kind::named(other)?, name)),
    }
}

pub(super) fn replicas(workload: &Object) -> usize {
    workload.spec()["replicas"].as_u64().unwrap_or(1) as usize
}

pub(super) fn step(world: &mut World) {
    let all = world.store.copies(Kind::Pod);
    let mut owned = BTreeMap::<_, Vec<&Object>>::new();
    for pod in &all {
        match workload_of(pod) {
            // A ReplicaSet releases a pod that its selector no longer matches.
            Some((Kind::Deployment, _)) if pod.label(TEMPLATE_HASH).is_none() => {
                world.store.merge(Kind::Pod, &pod.name, &json!({"metadata": {"ownerReferences": null}}));
            }
            Some(workload) => owned.entry(workload).or_default().push(pod),
            None => {}
        }
    }
    let workloads = [Kind::Deployment, Kind::StatefulSet, Kind::Job, Kind::DaemonSet]
        .map(|kind| world.store.copies(kind));
    for workload in workloads.iter().flatten() {
        let pods = owned.remove(&(workload.kind, workload.name.as_str())).unwrap_or_default();
        match workload.kind {
            Kind::Deployment => deployment(world, workload, pods),
            Kind::StatefulSet => stateful_set(world, workload, &pods),
            Kind::Job if workload.spec()["suspend"] == true => {}
            Kind::Job => job(world, workload, &pods),
            _ => daemon_set(world, workload, &pods),
        }
    }
    owned.into_values().flatten().for_each(|orphan| delete(world, orphan));
}

fn delete(world: &mut World, pod: &Object) {
    if pod.deleted_at.is_none() {
        world.store.delete(Kind::Pod, &pod.name, None);
    }
}

fn create(world: &mut World, pod: Value) {
    let pod = super::admission::admit(&world.store, pod);
    world.store.create(Kind::Pod, pod);
}

fn new_pod(workload: &Object, name: Option<String>) -> Value {
    let mut pod = workload.spec()["template"].clone();
    let name = name.unwrap_or_else(|| format!("{}-{:06x}", workload.name, fastrand::u32(..1 << 24)));
    let metadata =
        json!({"name": name, "namespace": "default", "ownerReferences": super::owned_by(workload)});
    json_patch::merge(&mut pod, &json!({"metadata": metadata, "status": {"phase": "Pending"}}));
    pod
}

/// A rolling update with the default 25% of surge and of unavailability.
fn deployment(world: &mut World, workload: &Object, mut pods: Vec<&Object>) {
    let (hash, wanted) = (workload.template_hash().to_owned(), replicas(workload));
    pods.retain(|pod| pod.deleted_at.is_none());
    if pods.len() == wanted && pods.iter().all(|pod| pod.label(TEMPLATE_HASH) == Some(&hash)) {
        return;
    }
    sort_for_deletion(&mut pods);
    let (new, old): (Vec<&Object>, Vec<&Object>) =
        pods.iter().partition(|pod| pod.label(TEMPLATE_HASH) == Some(&hash));

    new.iter().take(new.len().saturating_sub(wanted)).for_each(|pod| delete(world, pod));
    let room = (wanted + wanted.div_ceil(4)).saturating_sub(pods.len());
    for _ in 0..wanted.saturating_sub(new.len()).min(room) {
        let mut pod = new_pod(workload, None);
        pod["metadata"]["labels"][TEMPLATE_HASH] = hash.as_str().into();
        let owner = json!({"kind": "ReplicaSet", "name": format!("{}-{hash}", workload.name)});
        json_patch::merge(&mut pod["metadata"]["ownerReferences"][0], &owner);
        create(world, pod);
    }
    let available = old.len() + new.iter().filter(|pod| pod.is_ready).count();
    for pod in old.iter().take(available.saturating_sub(wanted - wanted / 4)) {
        world.trace.reach("a Deployment rolled");
        delete(world, pod);
    }
}

/// The order in which a ReplicaSet deletes: unbound, unready, on the node with the most of these pods, and newest. Ages
/// count only by their power of two, and chance decides between equals.
fn sort_for_deletion(pods: &mut [&Object]) {
    let mut on_node = BTreeMap::<_, usize>::new();
    pods.iter().for_each(|pod| *on_node.entry(pod.pod().node()).or_default() += 1);
    pods.sort_by_cached_key(|pod| {
        let age = now().duration_since(pod.created_at()).as_nanos().max(1).ilog2();
        let node = pod.pod().node();
        (node.is_some(), pod.is_ready, Reverse(on_node[&node]), age, fastrand::u32(..))
    });
}

/// With `podManagementPolicy: Parallel`. A pod's successor has its name, so it comes only once the pod is gone.
fn stateful_set(world: &mut World, workload: &Object, pods: &[&Object]) {
    let names: Vec<_> =
        (0..replicas(workload)).map(|ordinal| format!("{}-{ordinal}", workload.name)).collect();
    pods.iter().filter(|pod| !names.contains(&pod.name)).for_each(|pod| delete(world, pod));
    for name in names.into_iter().filter(|name| pods.iter().all(|pod| pod.name != *name)) {
        let mut pod = new_pod(workload, Some(name.clone()));
        for template in workload.list("/spec/volumeClaimTemplates") {
            let metadata = json!({"name": format!("data-{name}"), "namespace": "default"});
            pod["spec"]["volumes"] =
                json!([{"name": "data", "persistentVolumeClaim": {"claimName": metadata["name"]}}]);
            world
                .store
                .create(Kind::PersistentVolumeClaim, json!({"metadata": metadata, "spec": template["spec"]}));
        }
        create(world, pod);
    }
}

/// It runs `parallelism` pods to their end, and is then deleted, as with `ttlSecondsAfterFinished: 0`.
fn job(world: &mut World, workload: &Object, pods: &[&Object]) {
    let wanted = workload.spec()["parallelism"].as_u64().unwrap_or(1) as usize;
    // A pod that has finished counts for good, although it is deleted with its node.
    let mut finished = workload.json["status"]["finished"].as_object().cloned().unwrap_or_default();
    let (known, staying) = (finished.len(), pods.iter().filter(|pod| pod.deleted_at.is_none()));
    let (done, active): (Vec<&&Object>, Vec<_>) = staying.partition(|pod| pod.pod().is_finished());
    finished.extend(done.iter().map(|pod| (pod.name.clone(), json!(true))));
    if finished.len() >= wanted {
        world.trace.reach("a Job finished");
        world.store.delete(Kind::Job, &workload.name, None);
        return;
    }
    if finished.len() > known {
        world.store.merge(Kind::Job, &workload.name, &json!({"status": {"finished": finished}}));
    }
    for _ in finished.len() + active.len()..wanted {
        create(world, new_pod(workload, None));
    }
}

fn daemon_set(world: &mut World, workload: &Object, pods: &[&Object]) {
    let template = Pod::new(&workload.spec()["template"]);
    let is_tolerated = |taint: &Taint| {
        template.tolerates(taint)
            || (taint.effect == "NoExecute" && taint.key.starts_with("node.kubernetes.io/"))
    };
    let target = |pod: &'_ Object| pod.annotation("node").map(str::to_owned).unwrap_or_default();
    let served: BTreeMap<_, _> = pods.iter().map(|pod| (target(pod), *pod)).collect();
    for (_, pod) in
        served.iter().filter(|(node, _)| world.store.get(Kind::Node, node).is_none()).collect::<Vec<_>>()
    {
        delete(world, pod);
    }
    let lacks = |node: &&Arc<Object>| {
        !served.contains_key(&node.name)
            && node.taints.iter().all(is_tolerated)
            && template.selects_node(&node.name, &node.labels)
    };
    for node in world.store.all(Kind::Node).filter(lacks).cloned().collect::<Vec<_>>() {
        let mut pod = new_pod(workload, None);
        let term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]});
        pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!({"nodeSelectorTerms": [term]});
        pod["metadata"]["annotations"]["node"] = node.name.as_str().into();
        create(world, pod);
    }
}
