//! The objects of a cluster, and the ways to look them up.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::Debug,
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::PodSpec, scheduling::v1::PriorityClass},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use serde::de::DeserializeOwned;
use tenon_api::{
    Booking, ClaimPhase, ControllerStatus, DisruptionPolicy, Labels, NodeClaim, NodeOverlay, NodePool,
    NodeStatus, Pause, PauseNote, PlanRecord, PoolSelector, Published, QuantityError, Record,
    names::annotation,
};
use tenon_planner::{
    DaemonSet, Pod, PodBudget, Room, Storage,
    devices::Devices,
    pod::{Admission, Phase, Shapes, template_requests},
};

use crate::{
    buffer::{Buffer, BufferPods, Unresolved},
    change::{Change, Transition},
    node::NodeInfo,
    observed::{Abilities, ObservedNodes},
    overlays::Overlays,
    pods::Pods,
    requests::Requests,
    templates::Templates,
};

pub(crate) type Applied = Result<(), QuantityError>;

/// A kind that the index keeps.
pub trait Indexed:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
    /// Stores the object under `key`, or with `None` removes what is there.
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied;

    /// The keys of the objects that may have come from a reply or a direct read, and so be unknown to the watch.
    fn keys_unknown_to_watch(_: &Index) -> Vec<Box<str>> {
        Vec::new()
    }

    /// Keeps what can be read of an object that cannot be read whole.
    fn salvage(_: &mut Index, _key: &str, _json: &str) {}
}

/// `namespace/name`, or the name of a cluster-scoped object.
pub fn key_of(metadata: &ObjectMeta) -> String {
    let name = metadata.name.as_deref().unwrap_or_default();
    metadata.namespace.as_ref().map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

#[derive(Debug, Default)]
pub struct Index {
    pub(crate) pools: BTreeMap<String, Arc<NodePool>>,
    pub(crate) claims: BTreeMap<String, ClaimEntry>,
    pub(crate) nodes: BTreeMap<String, Arc<NodeInfo>>,
    /// By provider ID, in lower case since Azure's APIs disagree on case.
    pub(crate) claim_by_id: HashMap<String, String>,
    pub(crate) nodes_by_id: HashMap<String, BTreeSet<String>>,
    pub(crate) pods: Pods,
    pub(crate) shapes: Shapes,
    pub(crate) templates: Templates,
    pub(crate) daemon_sets: BTreeMap<String, DaemonSet>,
    pub(crate) deployments: BTreeMap<String, DeploymentInfo>,
    pub(crate) pod_budgets: BTreeMap<String, Arc<PodBudget>>,
    pub(crate) policies: BTreeMap<String, Arc<DisruptionPolicy>>,
    /// For each policy that cannot be read, the pools that it selects.
    pub(crate) unreadable_policies: BTreeMap<String, PoolSelector>,
    pub(crate) commitments: BTreeMap<String, Arc<tenon_api::Commitment>>,
    pub(crate) controller_status: Option<Arc<ControllerStatus>>,
    pub(crate) overlays: Overlays,
    pub(crate) buffers: BTreeMap<String, Buffer>,
    pub(crate) requests: Requests,
    pub(crate) storage: Arc<Storage>,
    pub(crate) devices: Arc<Devices>,
    /// By node: the CSI drivers that have registered, each with its attach limit if it has one.
    pub(crate) csi_drivers: HashMap<String, BTreeMap<String, Option<u32>>>,
    /// By node: the CSI drivers that have registered at any time.
    pub(crate) drivers_seen: HashMap<String, BTreeSet<String>>,
    /// The CSI drivers with `preventPodSchedulingIfMissing`.
    pub(crate) required_drivers: BTreeSet<String>,
    /// By pool: its last node to go.
    pub(crate) departed: HashMap<String, Abilities>,
    /// The node and PersistentVolume of each VolumeAttachment.
    pub(crate) attachments: BTreeMap<String, (String, String)>,
    pub(crate) namespaces: Arc<BTreeMap<String, Labels>>,
    /// The metadata of the Namespace whose annotation is the pause.
    pub(crate) kube_system: ObjectMeta,
    /// Why objects could not be read, by kind and key.
    pub(crate) unreadable: BTreeMap<(String, String), String>,
    pub(crate) observed: ObservedNodes,
    /// Until when each node awaits pods that were planned onto it without a reservation.
    pub(crate) nominations: HashMap<String, Timestamp>,
    /// The leaving claims whose pods were in provisioning's last plan.
    planned_drains: BTreeSet<String>,
    /// `None` until [`Index::track_changes`].
    changes: Option<Vec<Change>>,
    pub(crate) transitions: Vec<Transition>,
    revision: u64,
}

#[derive(Debug)]
pub(crate) struct ClaimEntry {
    pub object: Arc<NodeClaim>,
    /// Parsed once, since every snapshot reads it.
    pub plan: PlanRecord,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeploymentInfo {
    pub replicas: i32,
    pub has_recreate_strategy: bool,
}

impl Index {
    /// Adds or updates an object. A namespaced one must have its namespace set.
    pub fn apply<K: Indexed>(&mut self, mut object: K) -> Applied {
        object.meta_mut().managed_fields = None;
        let key = key_of(object.meta());
        self.forget_unreadable::<K>(&key);
        K::store(self, &key, Some(object))
    }

    pub fn remove<K: Indexed>(&mut self, key: &str) {
        self.forget_unreadable::<K>(key);
        // Only reading an object can fail.
        let _ = K::store(self, key, None);
    }

    /// Records an object that exists but cannot be read. Its last readable version stays.
    pub fn set_unreadable<K: Indexed>(&mut self, key: &str, cause: String) {
        self.unreadable.insert((K::kind(&()).into_owned(), key.to_owned()), cause);
        self.changed(Change::Other);
    }

    pub fn why_unreadable<K: Indexed>(&self, key: &str) -> Option<&str> {
        self.unreadable.get(&(K::kind(&()).into_owned(), key.to_owned())).map(String::as_str)
    }

    fn forget_unreadable<K: Indexed>(&mut self, key: &str) {
        if !self.unreadable.is_empty() {
            self.unreadable.remove(&(K::kind(&()).into_owned(), key.to_owned()));
        }
    }

    /// Call this once the first listing of every kind is in. Later updates are reported as changes.
    pub fn track_changes(&mut self) {
        self.apply_templates();
        self.changes.get_or_insert_default();
    }

    /// Whether the first listing of every kind is in.
    pub fn is_synced(&self) -> bool {
        self.changes.is_some()
    }

    /// What has changed since the last call. `now` is taken for the time of those changes.
    pub fn take_changes(&mut self, now: Timestamp) -> (Vec<Change>, Vec<Transition>) {
        self.pods.stamp_events(now);
        (self.changes.as_mut().map(std::mem::take).unwrap_or_default(), std::mem::take(&mut self.transitions))
    }

    /// Grows with each change that a snapshot could show.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub(crate) fn changed(&mut self, change: Change) {
        self.revision += 1;
        if let Some(changes) = &mut self.changes {
            changes.push(change);
        }
    }

    pub(crate) fn node_changed(&mut self, name: &str) {
        let claim = self.nodes.get(name).and_then(|node| self.claim_of(node));
        self.changed(
            claim.map_or_else(|| Change::Node(name.into()), |claim| Change::Claim(claim.name().into())),
        );
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<NodePool>> {
        self.pools.values()
    }

    pub fn pool(&self, name: &str) -> Option<&Arc<NodePool>> {
        self.pools.get(name)
    }

    /// Every claim, whoever manages it.
    pub fn claims(&self) -> impl Iterator<Item = &Arc<NodeClaim>> {
        self.claims.values().map(|entry| &entry.object)
    }

    pub fn claim(&self, name: &str) -> Option<&Arc<NodeClaim>> {
        self.claims.get(name).map(|entry| &entry.object)
    }

    /// The claims whose nodes are still being kept for particular pods.
    pub fn claims_with_assigned_pods(&self) -> impl Iterator<Item = (&Arc<NodeClaim>, &PlanRecord)> {
        let kept = self.claims.values().filter(|entry| entry.plan.has_assigned_pods());
        kept.map(|entry| (&entry.object, &entry.plan))
    }

    pub fn bookings(&self) -> impl Iterator<Item = (&Arc<NodeClaim>, &Booking)> {
        self.claims.values().filter_map(|entry| Some((&entry.object, entry.plan.booking.as_ref()?)))
    }

    pub fn claims_of<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = &'a Arc<NodeClaim>> {
        self.claims().filter(move |claim| claim.pool() == Some(pool))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.nodes.values()
    }

    pub fn node(&self, name: &str) -> Option<&Arc<NodeInfo>> {
        self.nodes.get(name)
    }

    /// The Nodes with a claim's provider ID. More than one is a fault.
    pub fn nodes_of(&self, claim: &NodeClaim) -> impl Iterator<Item = &Arc<NodeInfo>> + use<'_> {
        let names = claim.provider_id().and_then(|id| self.nodes_by_id.get(&id.to_lowercase()));
        names.into_iter().flatten().filter_map(|name| self.nodes.get(name))
    }

    /// The claim's Node: the one it registered, else the first with its provider ID.
    pub fn node_of(&self, claim: &NodeClaim) -> Option<&Arc<NodeInfo>> {
        self.nodes_of(claim).find(|node| claim.node_name().is_none_or(|name| name == node.name))
    }

    pub fn claim_of(&self, node: &NodeInfo) -> Option<&Arc<NodeClaim>> {
        self.claim(self.claim_by_id.get(&node.provider_id.as_ref()?.to_lowercase())?)
    }

    pub fn phase(&self, claim: &NodeClaim) -> ClaimPhase {
        let node = match self.node_of(claim) {
            None => NodeStatus::Missing,
            Some(node) if node.deleted_at.is_some() => NodeStatus::Deleted,
            Some(_) => NodeStatus::Present,
        };
        ClaimPhase::of(claim, node)
    }

    /// Whether the claim's node has pods that need another node if it goes.
    pub fn has_pods_to_move(&self, claim: &NodeClaim) -> bool {
        self.node_of(claim).is_some_and(|node| self.pods_on(&node.name).any(|pod| pod.is_reschedulable()))
    }

    /// What the pods that are bound to the node leave free.
    pub fn room_on(&self, node: &NodeInfo) -> Room {
        let mut allocatable = node.allocatable.clone();
        self.devices.add_extended_resources(&self.devices.on_node(&node.name), &mut allocatable);
        Room::new(&allocatable, self.pods_on(&node.name))
    }

    /// By `namespace/name`. Finished pods are not kept.
    pub fn pod(&self, id: &str) -> Option<&Arc<Pod>> {
        self.pods.all.get(id)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.all.values()
    }

    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.pods.by_node.get(node).into_iter().flat_map(BTreeMap::values)
    }

    pub fn unbound_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.unbound.values()
    }

    /// DaemonSet pods that the scheduler could not fit, each with the node that it is meant for.
    pub fn unschedulable_daemon_pods(&self) -> impl Iterator<Item = (&Arc<Pod>, &str)> {
        self.pods.unschedulable_daemons.iter().filter_map(|(id, node)| Some((self.pod(id)?, node.as_str())))
    }

    /// When this process last saw a pod, other than a DaemonSet's, arrive on the node or leave it.
    pub fn last_pod_event(&self, node: &str) -> Option<Timestamp> {
        self.pods.last_event.get(node).copied()
    }

    pub fn daemon_sets(&self) -> impl Iterator<Item = &DaemonSet> {
        self.daemon_sets.values()
    }

    pub fn pod_budgets(&self) -> impl Iterator<Item = &Arc<PodBudget>> {
        self.pod_budgets.values()
    }

    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub fn requests(&self) -> &Requests {
        &self.requests
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The PersistentVolumes that are attached to a node.
    pub fn attached_volumes<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a str> {
        self.attachments.values().filter(move |(on, _)| on == node).map(|(_, volume)| volume.as_str())
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&Labels> {
        self.namespaces.get(name)
    }

    pub fn pause(&self) -> Pause {
        Pause::from_annotation(self.pause_annotation(annotation::PAUSE))
    }

    pub fn pause_note(&self) -> Option<PauseNote> {
        PauseNote::read(&self.kube_system).valid().filter(|_| self.pause() != Pause::Off)
    }

    pub fn controller_status(&self) -> Option<&Arc<ControllerStatus>> {
        self.controller_status.as_ref()
    }

    /// What a leader has last published.
    pub fn published(&self) -> Option<&Published> {
        self.controller_status.as_ref()?.status.as_ref()
    }

    pub fn pause_request(&self) -> Option<&str> {
        self.pause_annotation(annotation::PAUSE_REQUEST)
    }

    fn pause_annotation(&self, key: &str) -> Option<&str> {
        self.kube_system.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// The name of every claim. One that cannot be read is included, so that it still protects its VM.
    pub fn claim_names(&self) -> BTreeSet<String> {
        let unreadable = self.unreadable.keys().filter(|(kind, _)| kind == "NodeClaim").map(|(_, name)| name);
        self.claims.keys().chain(unreadable).cloned().collect()
    }

    /// In lower case.
    pub fn claimed_provider_ids(&self) -> BTreeSet<String> {
        self.claim_by_id.keys().cloned().collect()
    }

    pub fn policies_of<'a>(&'a self, pool: &'a NodePool) -> impl Iterator<Item = &'a Arc<DisruptionPolicy>> {
        self.policies.values().filter(|policy| policy.spec.node_pools.selects(pool))
    }

    pub fn commitments(&self) -> impl Iterator<Item = &Arc<tenon_api::Commitment>> {
        self.commitments.values()
    }

    pub fn overlays(&self) -> impl Iterator<Item = &Arc<NodeOverlay>> {
        self.overlays.objects()
    }

    /// Each with its `namespace/name`.
    pub fn buffers(&self) -> impl Iterator<Item = (&String, &Buffer)> {
        self.buffers.iter()
    }

    pub fn buffer(&self, key: &str) -> Option<&Buffer> {
        self.buffers.get(key)
    }

    pub fn resolve_buffer(&mut self, key: &str, resolution: Result<BufferPods, Unresolved>) {
        let differs = |buffer: &&mut Buffer| buffer.resolution.as_ref() != Some(&resolution);
        if let Some(buffer) = self.buffers.get_mut(key).filter(differs) {
            buffer.resolution = Some(resolution);
            self.changed(Change::Other);
        }
    }

    /// Keeps a node from disruption while pods that were planned onto it arrive.
    pub fn nominate(&mut self, node: &str, until: Timestamp) {
        if self.nodes.contains_key(node) {
            self.nominations.insert(node.to_owned(), until);
        }
    }

    /// Records the leaving claims whose pods provisioning has just found room for, or tried to.
    pub fn set_planned_drains(&mut self, claims: BTreeSet<String>) {
        self.planned_drains = claims;
    }

    pub fn is_drain_planned(&self, claim: &str) -> bool {
        self.planned_drains.contains(claim)
    }

    /// Shows a toleration that Tenon has just added, so that it is not added again before the watch reports it.
    pub fn add_reservation(&mut self, pod: &Pod, claim_uid: &str) {
        let id = pod.id();
        let known = self.pod(&id).filter(|known| known.uid == pod.uid);
        if let Some(known) = known.filter(|known| !known.reservations.iter().any(|uid| uid == claim_uid)) {
            let mut patched = Pod::clone(known);
            patched.reservations.push(claim_uid.to_owned());
            self.set_pod(&id, Some(patched));
        }
    }

    /// Stores a pod that is already converted, in place of any of its name.
    pub fn put_pod(&mut self, pod: Pod) {
        self.set_pod(&pod.id(), Some(pod));
    }

    /// `None` removes the pod.
    pub(crate) fn set_pod(&mut self, id: &str, pod: Option<Pod>) {
        let new = pod.filter(|pod| !pod.is_finished()).map(Arc::new);
        if self.pods.all.get(id) == new.as_ref() {
            return;
        }
        let old = self.pods.replace(id, new.clone());
        if let Some((old, new)) = old.as_ref().zip(new.as_ref())
            && (old.phase, new.phase) == (Phase::Pending, Phase::Running)
        {
            self.transitions.extend(new.created_at.map(|created_at| Transition::PodStarted { created_at }));
        }
        if self.is_synced() {
            self.pods.record_events(old.as_ref(), new.as_ref(), &self.nodes);
        }
        let was_waiting =
            |new: &Pod| old.as_ref().is_some_and(|old| old.is_provisionable() && old.uid == new.uid);
        if new.as_ref().is_some_and(|new| new.is_provisionable() && !was_waiting(new)) {
            self.changed(Change::NewPending);
        }
        let mut nodes: Vec<_> = old.iter().chain(&new).map(|pod| pod.node.as_deref()).collect();
        nodes.dedup();
        for node in nodes {
            match node {
                Some(node) => self.node_changed(node),
                None => self.changed(Change::Unbound),
            }
        }
    }
}

impl Index {
    pub fn admission(&self) -> &Admission {
        &self.templates.admission
    }

    pub fn add_priority_class(&mut self, class: PriorityClass) {
        self.templates.admission.add_priority_class(class);
    }

    /// Records the pod template of a workload, or with `None` forgets it.
    pub fn set_template(&mut self, kind: &str, key: &str, spec: Option<&PodSpec>) -> Applied {
        let requests = spec.map(template_requests).transpose()?;
        let of_kind = self.templates.requests.entry(kind.to_owned()).or_default();
        let before = match requests.clone() {
            Some(requests) => of_kind.insert(key.to_owned(), requests),
            None => of_kind.remove(key),
        };
        if before != requests && self.is_synced() {
            self.size_successors(|pod| {
                key.split_once('/').is_some_and(|(namespace, _)| namespace == pod.shape.namespace)
            });
        }
        Ok(())
    }

    /// Applies every template. Objects come in any order at first, so this is done once they are all in.
    pub fn apply_templates(&mut self) {
        self.size_successors(|_| true);
        self.admit_daemon_sets();
    }

    fn size_successors(&mut self, is_concerned: impl Fn(&Pod) -> bool) {
        let mut resized = Vec::new();
        for (id, pod) in self.pods.all.iter().filter(|(_, pod)| pod.may_be_resized && is_concerned(pod)) {
            let template = self.templates.requests_for(pod);
            if pod.successor_shape.is_some() || template.is_some_and(|it| !it.fits_in(&pod.shape.requests)) {
                let mut pod = Pod::clone(pod);
                pod.size_successor(template, &mut self.shapes);
                resized.push((Arc::clone(id), pod));
            }
        }
        resized.into_iter().for_each(|(id, pod)| self.set_pod(&id, Some(pod)));
    }

    pub(crate) fn admit_daemon_sets(&mut self) {
        for key in Vec::from_iter(self.templates.daemon_sets.keys().cloned()) {
            // Both the template and the defaults were read before, so this cannot fail.
            let _ = self.admit_daemon_set(&key);
        }
    }

    pub(crate) fn admit_daemon_set(&mut self, key: &str) -> Applied {
        let object = self.templates.daemon_sets.get(key);
        let admitted =
            object.map(|object| self.shapes.daemon_set(object, &self.templates.admission)).transpose()?;
        if put(&mut self.daemon_sets, key, admitted) {
            self.observed.forget_daemon_set(key);
            // It may be a driver's, or a sign of an upgrade.
            self.departed.clear();
            self.changed(Change::DaemonSets);
        }
        Ok(())
    }
}

/// Sets or removes an entry, and says whether that changed anything.
pub(crate) fn put<V: PartialEq>(map: &mut BTreeMap<String, V>, key: &str, value: Option<V>) -> bool {
    let changed = map.get(key) != value.as_ref();
    match value {
        Some(value) => map.insert(key.to_owned(), value),
        None => map.remove(key),
    };
    changed
}
