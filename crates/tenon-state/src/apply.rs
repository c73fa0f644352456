//! How each kind of object enters and leaves the index.

use std::sync::Arc;

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        core::v1::{LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, PodTemplate},
        node::v1::RuntimeClass,
        policy::v1::PodDisruptionBudget,
        resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice},
        storage::v1::{CSIDriver, CSINode, StorageClass, VolumeAttachment},
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use kube::Resource;
use serde::Deserialize;
use tenon_api::{
    CapacityBuffer, DisruptionPolicy, NodeClaim, NodeOverlay, NodePool, PoolSelector, ProvisioningRequest,
    names::annotation,
};
use tenon_planner::{PodBudget, pod};

use crate::{
    abilities,
    buffer::Buffer,
    change::{Change, Transition},
    index::{Applied, ClaimEntry, DeploymentInfo, Index, Indexed, put},
    node::NodeInfo,
    observed::Observation,
};

/// Tenon's own writes reach the index before their watch events do, and must not be undone by older ones.
fn is_stale(incoming: Option<&ObjectMeta>, stored_uid: &str, stored_version: Option<&str>) -> bool {
    let number = |version: Option<&str>| version?.parse::<u128>().ok();
    let same_object = incoming.filter(|metadata| metadata.uid.as_deref() == Some(stored_uid));
    let versions =
        same_object.and_then(|new| number(new.resource_version.as_deref())).zip(number(stored_version));
    versions.is_some_and(|(new, stored)| new <= stored)
}

fn is_older<K: Resource>(incoming: Option<&K>, stored: Option<&Arc<K>>) -> bool {
    stored.map(|stored| stored.meta()).is_some_and(|stored| {
        let uid = stored.uid.as_deref().unwrap_or_default();
        is_stale(incoming.map(K::meta), uid, stored.resource_version.as_deref())
    })
}

/// Keeps what a node has shown of its size, for when it is gone.
fn remember_observation(index: &mut Index, node: &NodeInfo) {
    if let Some(claim) = index.claim_of(node)
        && let Some((pool, observation)) =
            claim.pool().zip(Observation::of(claim, node, index.daemon_sets(), &index.devices))
    {
        index.observed.remember(pool.to_owned(), observation);
    }
}

impl Indexed for NodePool {
    fn keys_unknown_to_watch(index: &Index) -> Vec<Box<str>> {
        index.pools.keys().map(|name| name.as_str().into()).collect()
    }

    fn store(index: &mut Index, key: &str, pool: Option<Self>) -> Applied {
        if is_older(pool.as_ref(), index.pool(key)) {
            return Ok(());
        }
        fn declared(pool: &NodePool) -> impl PartialEq {
            (
                &pool.spec,
                [annotation::POOL_HASH, annotation::POOL_HASH_VERSION].map(|key| pool.annotation(key)),
            )
        }
        if pool.as_ref().map(declared) != index.pool(key).map(|pool| declared(pool)) {
            index.departed.remove(key);
            index.changed(Change::PoolSpec(key.to_owned()));
        }
        index
            .transitions
            .extend(index.pool(key).filter(|_| pool.is_none()).cloned().map(Transition::PoolRemoved));
        if pool.is_none() {
            index.observed.forget_pool(key);
        }
        if put(&mut index.pools, key, pool.map(Arc::new)) {
            index.changed(Change::Pool(key.to_owned()));
        }
        Ok(())
    }
}

impl Indexed for NodeClaim {
    fn keys_unknown_to_watch(index: &Index) -> Vec<Box<str>> {
        index.claims().map(|claim| claim.name().into()).collect()
    }

    fn store(index: &mut Index, key: &str, claim: Option<Self>) -> Applied {
        if is_older(claim.as_ref(), index.claim(key)) {
            return Ok(());
        }
        let old = index.claims.remove(key).map(|entry| entry.object);
        if let Some(id) = old.as_ref().and_then(|old| old.provider_id()) {
            index.claim_by_id.remove(&id.to_lowercase());
        }
        if let Some(pool) = claim.as_ref().or(old.as_deref()).and_then(NodeClaim::pool) {
            index.changed(Change::Pool(pool.to_owned()));
        }
        if let Some(claim) = claim {
            index.claim_by_id.extend(claim.provider_id().map(|id| (id.to_lowercase(), key.to_owned())));
            index.claims.insert(key.to_owned(), ClaimEntry { plan: claim.plan(), object: Arc::new(claim) });
        } else if let Some(node) = old.and_then(|old| index.node_of(&old)) {
            index.changed(Change::Node(node.name.clone()));
        }
        index.changed(Change::Claim(key.to_owned()));
        Ok(())
    }
}

impl Indexed for Node {
    fn keys_unknown_to_watch(index: &Index) -> Vec<Box<str>> {
        index.nodes.keys().map(|name| name.as_str().into()).collect()
    }

    fn store(index: &mut Index, key: &str, node: Option<Self>) -> Applied {
        let old = index.nodes.get(key).cloned();
        let metadata = node.as_ref().map(|node| &node.metadata);
        if old.as_ref().is_some_and(|old| is_stale(metadata, &old.uid, Some(&old.resource_version))) {
            return Ok(());
        }
        let new = node.map(NodeInfo::try_from).transpose()?;
        if let (Some(old), None) = (&old, &new) {
            remember_observation(index, old);
            abilities::remember(index, old);
            index.node_changed(key);
            index.nominations.remove(key);
            index.pods.forget_node(key);
        }
        if let Some(id) = old.as_ref().and_then(|old| old.provider_id.as_ref()).map(|id| id.to_lowercase()) {
            let names = index.nodes_by_id.entry(id.clone()).or_default();
            names.remove(key);
            if names.is_empty() {
                index.nodes_by_id.remove(&id);
            }
        }
        let Some(new) = new else {
            index.nodes.remove(key);
            return Ok(());
        };
        if let Some(id) = &new.provider_id {
            index.nodes_by_id.entry(id.to_lowercase()).or_default().insert(key.to_owned());
        }
        let new = Arc::new(new);
        if let Some(old) = old.clone().filter(|old| old.conditions != new.conditions) {
            index.transitions.push(Transition::NodeConditions { old, new: new.clone() });
        }
        let changed = old.is_none_or(|old| old.differs_from(&new));
        index.nodes.insert(key.to_owned(), new);
        if changed {
            index.node_changed(key);
        }
        Ok(())
    }
}

impl Indexed for Pod {
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied {
        let mut pod = object.as_ref().map(|object| index.shapes.pod(object)).transpose()?;
        if let Some(new) = &mut pod {
            index.pods.all.get(key).into_iter().for_each(|old| new.remember_size_of(old));
            new.size_successor(index.templates.requests_for(new), &mut index.shapes);
        }
        let is_unschedulable_daemon =
            pod.as_ref().is_some_and(|p| p.unschedulable && p.shape.is_owned_by("DaemonSet"));
        index.set_pod(key, pod);
        if let Some(node) = object.as_ref().filter(|_| is_unschedulable_daemon).and_then(pinned_node) {
            index.pods.unschedulable_daemons.insert(key.to_owned(), node.clone());
        }
        Ok(())
    }
}

/// The node that the DaemonSet controller made a pod for.
fn pinned_node(pod: &Pod) -> Option<&String> {
    let affinity = pod.spec.as_ref()?.affinity.as_ref()?.node_affinity.as_ref()?;
    let term =
        affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms.first()?;
    term.match_fields.as_ref()?.first()?.values.as_ref()?.first()
}

impl Indexed for PodDisruptionBudget {
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied {
        let budget = object.map(|object| {
            let spec = object.spec.unwrap_or_default();
            let is = |amount: &Option<IntOrString>, text: &str| match amount {
                Some(IntOrString::Int(number)) => number.to_string() == text,
                Some(IntOrString::String(percent)) => percent == text,
                None => false,
            };
            Arc::new(PodBudget {
                namespace: object.metadata.namespace.unwrap_or_default(),
                name: object.metadata.name.unwrap_or_default(),
                selector: pod::selector(spec.selector.as_ref()),
                is_satisfied: object.status.as_ref().is_some_and(|it| {
                    (1..=it.current_healthy.unwrap_or(0)).contains(&it.desired_healthy.unwrap_or(0))
                }),
                allowed: object.status.and_then(|status| status.disruptions_allowed).unwrap_or(0),
                never_allows: is(&spec.max_unavailable, "0")
                    || is(&spec.max_unavailable, "0%")
                    || is(&spec.min_available, "100%"),
                exempts_unready: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
            })
        });
        if put(&mut index.pod_budgets, key, budget) {
            index.changed(Change::Other);
        }
        Ok(())
    }
}

impl Indexed for DisruptionPolicy {
    fn keys_unknown_to_watch(index: &Index) -> Vec<Box<str>> {
        index
            .policies
            .keys()
            .chain(index.unreadable_policies.keys())
            .map(|name| name.as_str().into())
            .collect()
    }

    fn salvage(index: &mut Index, key: &str, json: &str) {
        let object: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
        index.unreadable_policies.insert(
            key.to_owned(),
            PoolSelector::deserialize(&object["spec"]["nodePools"]).unwrap_or_default(),
        );
    }

    fn store(index: &mut Index, key: &str, policy: Option<Self>) -> Applied {
        if is_older(policy.as_ref(), index.policies.get(key)) {
            return Ok(());
        }
        if index.unreadable_policies.remove(key).is_some() {
            index.changed(Change::Other);
        }
        if put(&mut index.policies, key, policy.map(Arc::new)) {
            index.changed(Change::Other);
        }
        Ok(())
    }
}

impl Indexed for Namespace {
    fn store(index: &mut Index, key: &str, namespace: Option<Self>) -> Applied {
        let metadata = namespace.map(|namespace| namespace.metadata);
        if key == "kube-system" {
            let stored = &index.kube_system;
            if is_stale(
                metadata.as_ref(),
                stored.uid.as_deref().unwrap_or_default(),
                stored.resource_version.as_deref(),
            ) {
                return Ok(());
            }
            index.kube_system = metadata.clone().unwrap_or_default();
        }
        put(
            Arc::make_mut(&mut index.namespaces),
            key,
            metadata.map(|metadata| metadata.labels.unwrap_or_default()),
        );
        index.changed(Change::Other);
        Ok(())
    }
}

impl Indexed for CSINode {
    fn store(index: &mut Index, key: &str, node: Option<Self>) -> Applied {
        match node {
            Some(node) => {
                let names = node.spec.drivers.iter().map(|driver| driver.name.clone());
                index.drivers_seen.entry(key.to_owned()).or_default().extend(names);
                let limits = node.spec.drivers.into_iter().map(|driver| {
                    (driver.name, driver.allocatable.and_then(|it| u32::try_from(it.count?).ok()))
                });
                index.csi_drivers.insert(key.to_owned(), limits.collect())
            }
            None => {
                if index.node(key).is_none() {
                    index.drivers_seen.remove(key);
                }
                index.csi_drivers.remove(key)
            }
        };
        index.changed(Change::Other);
        Ok(())
    }
}

impl Indexed for CSIDriver {
    fn store(index: &mut Index, key: &str, driver: Option<Self>) -> Applied {
        if driver.is_some_and(|driver| driver.spec.prevent_pod_scheduling_if_missing == Some(true)) {
            index.required_drivers.insert(key.to_owned());
        } else {
            index.required_drivers.remove(key);
        }
        index.changed(Change::Other);
        Ok(())
    }
}

impl Indexed for VolumeAttachment {
    fn store(index: &mut Index, key: &str, attachment: Option<Self>) -> Applied {
        let new = attachment.and_then(|a| Some((a.spec.node_name, a.spec.source.persistent_volume_name?)));
        let node = new.as_ref().or(index.attachments.get(key)).map(|(node, _)| node.clone());
        if let Some(node) = node.filter(|_| put(&mut index.attachments, key, new)) {
            index.node_changed(&node);
        }
        Ok(())
    }
}

impl Indexed for Deployment {
    fn store(index: &mut Index, key: &str, deployment: Option<Self>) -> Applied {
        let spec = deployment.filter(|it| it.metadata.deletion_timestamp.is_none()).map(|it| it.spec);
        index.set_template("Deployment", key, spec.as_ref().and_then(|spec| spec.template.spec.as_ref()))?;
        let info = spec.map(|spec| DeploymentInfo {
            replicas: spec.replicas.unwrap_or(1),
            has_recreate_strategy: spec.strategy.and_then(|strategy| strategy.type_).as_deref()
                == Some("Recreate"),
        });
        if put(&mut index.deployments, key, info) {
            index.changed(Change::Other);
        }
        Ok(())
    }
}

impl Indexed for DaemonSet {
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied {
        match object {
            None => drop(index.templates.daemon_sets.remove(key)),
            Some(mut set) => {
                index.shapes.daemon_set(&set, &index.templates.admission)?;
                // The annotation in which kubectl keeps the whole manifest is the larger part of many objects.
                (set.metadata.annotations, set.status) = (None, None);
                index.templates.daemon_sets.insert(key.to_owned(), set);
            }
        }
        index.admit_daemon_set(key)
    }
}

impl Indexed for StatefulSet {
    fn store(index: &mut Index, key: &str, set: Option<Self>) -> Applied {
        index.set_template("StatefulSet", key, set.and_then(|set| set.spec.template.spec).as_ref())
    }
}

impl Indexed for LimitRange {
    fn store(index: &mut Index, key: &str, range: Option<Self>) -> Applied {
        index.templates.admission.set_limit_range(key, range)?;
        if index.is_synced() {
            index.admit_daemon_sets();
        }
        Ok(())
    }
}

impl Indexed for RuntimeClass {
    fn store(index: &mut Index, key: &str, class: Option<Self>) -> Applied {
        index.templates.admission.set_runtime_class(key, class)?;
        if index.is_synced() {
            index.admit_daemon_sets();
        }
        Ok(())
    }
}

impl Indexed for tenon_api::Commitment {
    fn store(index: &mut Index, key: &str, commitment: Option<Self>) -> Applied {
        if put(&mut index.commitments, key, commitment.map(Arc::new)) {
            index.changed(Change::Other);
        }
        Ok(())
    }
}

/// No decision rests on it, so it causes no [`Change`].
impl Indexed for tenon_api::ControllerStatus {
    fn store(index: &mut Index, key: &str, status: Option<Self>) -> Applied {
        if key == Self::NAME && !is_older(status.as_ref(), index.controller_status.as_ref()) {
            index.controller_status = status.map(Arc::new);
        }
        Ok(())
    }
}

impl Indexed for NodeOverlay {
    fn store(index: &mut Index, key: &str, overlay: Option<Self>) -> Applied {
        index.overlays.set(key, overlay);
        index.changed(Change::Other);
        Ok(())
    }
}

impl Indexed for CapacityBuffer {
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied {
        let old = index.buffers.remove(key);
        let is_same = object.as_ref().map(|new| &new.spec) == old.as_ref().map(|old| &old.object.spec);
        let resolution = old.and_then(|old| old.resolution);
        index
            .buffers
            .extend(object.map(|new| (key.to_owned(), Buffer { object: Arc::new(new), resolution })));
        index.changed(if is_same { Change::Other } else { Change::Buffer(key.to_owned()) });
        Ok(())
    }
}

impl Indexed for ProvisioningRequest {
    fn keys_unknown_to_watch(index: &Index) -> Vec<Box<str>> {
        index.requests.objects.keys().map(|id| id.as_str().into()).collect()
    }

    fn store(index: &mut Index, key: &str, request: Option<Self>) -> Applied {
        if !is_older(request.as_ref(), index.requests.get(key))
            && put(&mut index.requests.objects, key, request.map(Arc::new))
        {
            index.changed(Change::Other);
        }
        Ok(())
    }
}

impl Indexed for PodTemplate {
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied {
        if put(&mut index.requests.templates, key, object.map(|it| it.template.unwrap_or_default())) {
            index.changed(Change::Other);
        }
        Ok(())
    }
}

impl Indexed for ResourceSlice {
    fn store(index: &mut Index, key: &str, slice: Option<Self>) -> Applied {
        // A driver takes its slices away before its node goes.
        let leaving = index
            .devices
            .node_of_slice(key)
            .filter(|_| slice.is_none())
            .and_then(|name| index.node(name))
            .cloned();
        leaving.iter().for_each(|node| remember_observation(index, node));
        if let Some(node) = Arc::make_mut(&mut index.devices).set_slice(key, slice.as_ref()) {
            index.node_changed(&node);
        }
        Ok(())
    }
}

/// For a kind that one of the planner's own stores keeps.
macro_rules! stored_kind {
    ($kind:ty, $store:ident.$set:ident) => {
        impl Indexed for $kind {
            fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied {
                Arc::make_mut(&mut index.$store).$set(key, object.as_ref());
                index.changed(Change::Other);
                Ok(())
            }
        }
    };
}

stored_kind!(PersistentVolumeClaim, storage.set_claim);
stored_kind!(PersistentVolume, storage.set_volume);
stored_kind!(StorageClass, storage.set_class);
stored_kind!(DeviceClass, devices.set_class);
stored_kind!(ResourceClaimTemplate, devices.set_template);
stored_kind!(ResourceClaim, devices.set_claim);
