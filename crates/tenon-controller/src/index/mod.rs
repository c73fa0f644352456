//! The cluster's state, reduced to what decisions need. It is synchronous: watches feed it in the
//! controller, and files or listings in the read-only commands.

mod apply;
mod assignment;
mod buffers;
mod learning;
mod node;
mod overlays;
mod pods;
mod rollout;
mod snapshot;
mod surge;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tenon_api::{DisruptionPolicy, Labels, NodeClaim, NodePool, PlanRecord, PoolSelector, names::annotation};
use tenon_cloud::{Claimed, Pause};
use tenon_planner::{DaemonSet, Pod, PodBudget, Storage, VolumeSlots, disruption::Mark, pod::Shapes};

pub use apply::{Indexed, key_of};
pub use assignment::{Assignments, BINDING_PATIENCE, has_waited};
pub use buffers::{Buffer, Spare, Unresolved};
pub use node::{NodeCondition, NodeInfo};
pub use rollout::StoredRollout;
pub use snapshot::View;

/// What an update touched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The claim, its Node, or a pod on that Node.
    Claim(String),
    /// A Node that no claim names.
    Node(String),
    /// The pool, or one of its claims.
    Pool(String),
    /// The pool's spec or hash version. Comes with a `Pool`.
    PoolSpec(String),
    /// A pod began to wait for a node.
    NewPending,
    /// Any other change to a pod that is not bound.
    Unbound,
    DaemonSets,
    /// A CapacityBuffer's spec.
    Buffer(String),
    /// Volumes, namespaces, budgets or policies.
    Other,
}

/// A change that metrics count.
#[derive(Debug)]
pub enum Transition {
    PoolRemoved(Arc<NodePool>),
    NodeConditions { old: Arc<NodeInfo>, new: Arc<NodeInfo> },
    PodStarted { created_at: Timestamp },
}

#[derive(Debug, Default)]
pub struct Index {
    pools: BTreeMap<String, Arc<NodePool>>,
    claims: BTreeMap<String, ClaimEntry>,
    nodes: BTreeMap<String, Arc<NodeInfo>>,
    /// By provider ID, in lower case since Azure's APIs disagree on case.
    claim_by_id: HashMap<String, String>,
    nodes_by_id: HashMap<String, BTreeSet<String>>,
    pods: pods::Pods,
    shapes: Shapes,
    daemon_sets: BTreeMap<String, DaemonSet>,
    deployments: BTreeMap<String, surge::Scale>,
    pod_budgets: BTreeMap<String, Arc<PodBudget>>,
    policies: BTreeMap<String, Arc<DisruptionPolicy>>,
    /// The pools that each policy which cannot be read selects.
    unreadable_policies: BTreeMap<String, PoolSelector>,
    overlays: overlays::Overlays,
    buffers: BTreeMap<String, Buffer>,
    storage: Arc<Storage>,
    volume_slots: HashMap<String, VolumeSlots>,
    /// The node and PersistentVolume of each VolumeAttachment.
    attachments: BTreeMap<String, (String, String)>,
    namespaces: Arc<BTreeMap<String, Labels>>,
    /// Of the Namespace `kube-system`.
    pause_holder: ObjectMeta,
    /// Why objects could not be read, by kind and key.
    unreadable: BTreeMap<(String, String), String>,
    lessons: learning::Lessons,
    /// Until when each node awaits pods that were placed on it without a reservation.
    nominations: HashMap<String, Timestamp>,
    /// `None` until [`Index::track_changes`].
    changes: Option<Vec<Change>>,
    transitions: Vec<Transition>,
    revision: u64,
}

#[derive(Debug)]
struct ClaimEntry {
    object: Arc<NodeClaim>,
    plan: PlanRecord,
}

impl Index {
    /// From now on, updates are news rather than the first listing.
    pub fn track_changes(&mut self) {
        self.changes.get_or_insert_default();
    }

    /// Whether the first listing of every kind is in.
    pub fn is_synced(&self) -> bool {
        self.changes.is_some()
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        self.changes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn take_transitions(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.transitions)
    }

    /// Grows with each change that a snapshot could show.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    fn note(&mut self, change: Change) {
        self.revision += 1;
        if let Some(changes) = &mut self.changes {
            changes.push(change);
        }
    }

    fn note_node(&mut self, name: &str) {
        let claim = self.nodes.get(name).and_then(|node| self.claim_of(node));
        self.note(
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
    pub fn holding_claims(&self) -> impl Iterator<Item = (&Arc<NodeClaim>, &PlanRecord)> {
        self.claims.values().filter(|entry| entry.plan.is_holding()).map(|entry| (&entry.object, &entry.plan))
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

    /// Whether a claim's node is being deleted, has failed, or has been chosen for disruption.
    pub fn is_leaving(&self, claim: &NodeClaim) -> bool {
        claim.deleted_at().is_some()
            || Mark::on(claim).is_some()
            || claim.annotation(annotation::FAILED).is_some()
            || self.node_of(claim).is_some_and(|node| node.deleted_at.is_some())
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
    pub fn stranded_daemons(&self) -> impl Iterator<Item = (&Arc<Pod>, &str)> {
        self.pods.stranded.iter().filter_map(|(id, node)| Some((self.pod(id)?, node.as_str())))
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

    pub fn pause_request(&self) -> Option<&str> {
        self.pause_annotation(annotation::PAUSE_REQUEST)
    }

    fn pause_annotation(&self, key: &str) -> Option<&str> {
        self.pause_holder.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// What the claims name. One that cannot be read still protects its machine.
    pub fn claimed(&self) -> Claimed {
        let unreadable = self.unreadable.keys().filter(|(kind, _)| kind == "NodeClaim").map(|(_, name)| name);
        Claimed {
            names: self.claims.keys().chain(unreadable).cloned().collect(),
            provider_ids: self.claim_by_id.keys().cloned().collect(),
        }
    }

    /// Keeps a node from disruption while pods that were placed on it arrive.
    pub fn nominate(&mut self, node: &str, until: Timestamp) {
        if self.nodes.contains_key(node) {
            self.nominations.insert(node.to_owned(), until);
        }
    }
}
