//! Pods, reduced to what decisions need. Equal pods share one [`PodShape`].

mod admission;
mod convert;
mod selector_index;
mod size;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{Effect, Labels, Operator, Requirement, Resources, Taint, Toleration, names::label};

use crate::NodeFeatures;

pub use admission::Admission;
pub(crate) use convert::node_term;
pub use convert::{Shapes, selector};
pub(crate) use selector_index::{IndexedSelector, SelectorIndex};
pub use size::template_requests;

/// The kind that owns a pod which only stands for spare room.
pub const SPARE_OWNER: &str = "CapacityBuffer";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub shape: Arc<PodShape>,
    /// The names of its PersistentVolumeClaims.
    pub volume_claims: Vec<String>,
    /// For each of its shape's `resource_claims`, the ResourceClaim that was made from the template. It may be shorter.
    pub generated_claims: Vec<Option<String>>,
    /// The ResourceClaim that the scheduler made for its extended resources.
    pub extended_resource_claim: Option<String>,
    /// The node that it is bound to.
    pub node: Option<String>,
    pub phase: Phase,
    pub ready: bool,
    /// The scheduler tried it, found no node, and is not preempting for it.
    pub unschedulable: bool,
    /// The node on which the scheduler is preempting for it.
    pub nominated_node: Option<String>,
    /// Its spec asks for a size that its node can never give it.
    pub is_resize_infeasible: bool,
    /// Its size may have been changed in place, and no autoscaler will size its successor.
    pub may_be_resized: bool,
    /// What it was seen to request before it was made smaller in place.
    pub earlier_requests: Option<Box<Resources>>,
    /// The shape that its successor will start with, if that is larger than its own.
    pub successor_shape: Option<Arc<PodShape>>,
    pub created_at: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    /// When its grace period ends, if it is being deleted.
    pub deleted_at: Option<Timestamp>,
    /// The UIDs of the claims whose reservation it tolerates. These are not in the shape.
    pub reservations: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodShape {
    pub namespace: String,
    pub labels: Labels,
    pub owner: Option<Owner>,
    /// What the scheduler counts, overhead and one of `pods` included.
    pub requests: Resources,
    pub limits: Resources,
    /// The node selector. All of it must hold. Here and below, node label keys are canonical.
    pub node_selector: NodeTerm,
    /// Required node affinity. One term must hold, if there are any.
    pub required_terms: Vec<NodeTerm>,
    /// Preferred node affinity with weights, heaviest first.
    pub preferred_terms: Vec<(i32, NodeTerm)>,
    pub tolerations: Vec<Toleration>,
    /// Required terms first, then preferred ones, heaviest first.
    pub affinities: Vec<AffinityTerm>,
    pub anti_affinities: Vec<AffinityTerm>,
    pub spreads: Vec<Spread>,
    pub host_ports: Vec<HostPort>,
    pub resource_claims: Vec<ClaimSource>,
    /// The name of the ProvisioningRequest that it is part of.
    pub request: Option<String>,
    /// What its node must declare.
    pub node_features: NodeFeatures,
    /// Something in the pod that Tenon cannot plan for.
    pub unsupported: Option<Unsupported>,
    pub priority: i32,
    /// Its priority class is `system-cluster-critical` or `system-node-critical`.
    pub critical: bool,
    pub deletion_cost: i32,
    pub protection: Protection,
    pub surge: Surge,
    pub grace_period: Duration,
}

/// Requirements on a node's labels that must all hold.
pub type NodeTerm = Vec<Requirement>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Unsupported {
    /// Only a pod that is yet to be made from a template can have this.
    #[error("the API server would refuse it: {0}")]
    Refused(String),
}

/// Where a pod's ResourceClaim comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ClaimSource {
    Named(String),
    Template(String),
}

impl std::fmt::Display for ClaimSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Named(name) => write!(f, "ResourceClaim {name}"),
            Self::Template(name) => write!(f, "ResourceClaimTemplate {name}"),
        }
    }
}

/// The `karpenter.sh/do-not-disrupt` annotation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Protection {
    #[default]
    None,
    Always,
    /// For this long after the pod starts.
    For(Duration),
    /// A value that means nothing, and so does not protect.
    Invalid(String),
}

/// Whether a Deployment's only pod gets a Ready successor before its eviction.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Surge {
    /// As the policies of its node's pool say.
    #[default]
    Unset,
    Wanted,
    Refused,
    /// This Deployment, by `namespace/name`, has been made to start the successor.
    Begun(String),
}

/// A label selector for pods or namespaces. The default matches nothing, as an absent one does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Option<Vec<Requirement>>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AffinityTerm {
    pub topology_key: String,
    /// Includes `matchLabelKeys` and `mismatchLabelKeys`.
    pub selector: Selector,
    /// The pod's own namespace if the term names none and has no namespace selector.
    pub namespaces: Vec<String>,
    pub namespace_selector: Selector,
    /// `None` for a required term.
    pub weight: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Spread {
    pub topology_key: String,
    /// Includes `matchLabelKeys`.
    pub selector: Selector,
    pub max_skew: i32,
    pub min_domains: Option<i32>,
    /// `DoNotSchedule` rather than `ScheduleAnyway`.
    pub required: bool,
    pub honors_affinity: bool,
    pub honors_taints: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// `None` is every address.
    pub ip: Option<String>,
    pub port: i32,
    pub protocol: String,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.as_ref().is_some_and(|all| all.iter().all(|requirement| requirement.matches(labels)))
    }
}

impl AffinityTerm {
    /// `namespaces` has the labels of each namespace.
    pub fn selects(&self, shape: &PodShape, namespaces: &BTreeMap<String, Labels>) -> bool {
        let by_label =
            || self.namespace_selector.matches(namespaces.get(&shape.namespace).unwrap_or(&Labels::new()));
        self.selector.matches(&shape.labels) && (self.namespaces.contains(&shape.namespace) || by_label())
    }
}

impl HostPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.ip.is_none() || other.ip.is_none() || self.ip == other.ip)
    }
}

impl PodShape {
    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.kind == kind)
    }

    pub fn is_spare(&self) -> bool {
        self.is_owned_by(SPARE_OWNER)
    }

    /// The `namespace/name` of the DaemonSet that owns the pod.
    pub fn daemon_set(&self) -> Option<String> {
        let owner = self.owner.as_ref().filter(|owner| owner.kind == "DaemonSet")?;
        Some(format!("{}/{}", self.namespace, owner.name))
    }

    /// DaemonSet and mirror pods live and die with their node.
    pub fn belongs_to_node(&self) -> bool {
        self.is_owned_by("DaemonSet") || self.is_owned_by("Node")
    }

    /// Whether the scheduler can still put such a pod on a node that is being drained.
    pub fn tolerates_disruption(&self) -> bool {
        Taint::disrupted().is_tolerated_by(&self.tolerations)
    }

    /// Whether a drain leaves the pod alone: a mirror pod, or a DaemonSet's pod that would come straight
    /// back.
    pub fn outlasts_drain(&self) -> bool {
        self.is_owned_by("Node") || (self.belongs_to_node() && self.tolerates_disruption())
    }

    /// Whether the pod rules out every node that a pool makes, by requiring the pool label to be absent.
    pub fn shuns_pools(&self) -> bool {
        let shuns = |term: &NodeTerm| {
            term.iter().any(|r| r.key == label::NODE_POOL && r.operator == Operator::DoesNotExist)
        };
        !self.required_terms.is_empty() && self.required_terms.iter().all(shuns)
    }

    /// Whether the scheduler's default spread applies: the pod is a replica, and declares none.
    pub(crate) fn takes_default_spreads(&self) -> bool {
        let kinds = ["Deployment", "ReplicaSet", "ReplicationController", "StatefulSet"];
        self.spreads.is_empty() && kinds.iter().any(|kind| self.is_owned_by(kind))
    }

    pub fn required_affinities(&self) -> impl Iterator<Item = &AffinityTerm> {
        self.affinities.iter().filter(|term| term.weight.is_none())
    }

    /// The ResourceClaims that it names. Their devices stay on one node for as long as any pod there uses them.
    pub fn shared_claims(&self) -> impl Iterator<Item = &String> {
        self.resource_claims
            .iter()
            .filter_map(|source| if let ClaimSource::Named(name) = source { Some(name) } else { None })
    }

    /// Whether the pod can run only on a node that has a certain other pod.
    pub fn needs_neighbour(&self) -> bool {
        self.required_affinities().any(|term| term.topology_key == label::HOSTNAME)
    }

    /// Whether a node with these labels and taints would take the pod, if it had room.
    pub fn may_run_on(&self, labels: &Labels, taints: &[Taint]) -> bool {
        let mut hard = taints.iter().filter(|taint| taint.effect != Effect::PreferNoSchedule);
        self.selects(labels) && hard.all(|taint| taint.is_tolerated_by(&self.tolerations))
    }

    /// Whether the node selector and required node affinity accept these labels.
    pub fn selects(&self, labels: &Labels) -> bool {
        let matches = |term: &NodeTerm| term.iter().all(|requirement| requirement.matches(labels));
        matches(&self.node_selector)
            && (self.required_terms.is_empty() || self.required_terms.iter().any(matches))
    }
}

impl Pod {
    /// `namespace/name`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.shape.namespace, self.name)
    }

    /// The `namespace/name` of its Deployment, StatefulSet, Job or other owner, else its own.
    pub fn workload(&self) -> String {
        let Some(owner) = &self.shape.owner else { return self.id() };
        let hash = self.shape.labels.get("pod-template-hash").filter(|_| owner.kind == "ReplicaSet");
        let deployment = hash.and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
        format!("{}/{}", self.shape.namespace, deployment.unwrap_or(&owner.name))
    }

    /// A key that a pod shares with its successor, the pod that its owner makes in its place.
    pub fn successor_key(&self) -> String {
        match &self.shape.owner {
            // A StatefulSet's pods differ in their volumes, and each successor has the same name.
            Some(owner) if owner.kind != "StatefulSet" => {
                format!("{}/{}/{}", self.shape.namespace, owner.kind, owner.name)
            }
            _ => self.id(),
        }
    }

    pub(crate) fn claim_ids(&self) -> impl Iterator<Item = String> {
        self.volume_claims.iter().map(|name| format!("{}/{name}", self.shape.namespace))
    }

    pub(crate) fn bound_to(&self, node: &str) -> Arc<Self> {
        Arc::new(Self { node: Some(node.to_owned()), unschedulable: false, ..self.clone() })
    }

    /// The pod as it needs room on another node.
    pub fn as_successor(self: &Arc<Self>) -> Arc<Self> {
        match &self.successor_shape {
            Some(shape) => Arc::new(Self { shape: shape.clone(), ..Self::clone(self) }),
            None => self.clone(),
        }
    }

    /// Keeps the largest requests that this pod has had, given its `earlier` version.
    pub fn remember_size_of(&mut self, earlier: &Self) {
        // The version before the kubelet's refusal still counted the size that was asked for.
        let granted = (!self.is_resize_infeasible).then_some(&earlier.shape.requests);
        let largest = earlier.earlier_requests.as_deref().or(granted).filter(|_| earlier.uid == self.uid);
        self.earlier_requests =
            largest.filter(|largest| !largest.fits_in(&self.shape.requests)).cloned().map(Box::new);
    }

    /// Sets `successor_shape`. `template` is what the template of the pod's owner requests, if that is known.
    pub fn size_successor(&mut self, template: Option<&Resources>, shapes: &mut Shapes) {
        let mut requests = self.shape.requests.clone();
        for larger in
            self.earlier_requests.as_deref().into_iter().chain(template.filter(|_| self.may_be_resized))
        {
            requests.combine(larger, i64::max);
        }
        self.successor_shape = (requests != self.shape.requests)
            .then(|| shapes.intern(PodShape { requests, ..PodShape::clone(&self.shape) }));
    }

    pub fn is_spare(&self) -> bool {
        self.shape.is_spare()
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether the pod is waiting for a node that Tenon could buy.
    pub fn is_provisionable(&self) -> bool {
        self.unschedulable
            && self.node.is_none()
            && self.deleted_at.is_none()
            && !self.is_finished()
            && !self.shape.belongs_to_node()
    }

    /// Whether the pod, or a successor, needs another node if its own goes.
    pub fn is_reschedulable(&self) -> bool {
        // A StatefulSet makes the successor only after this pod is gone.
        let awaits_successor = self.deleted_at.is_none() || self.shape.is_owned_by("StatefulSet");
        let has_successor = matches!(self.shape.surge, Surge::Begun(_));
        awaits_successor && !has_successor && !self.is_finished() && !self.shape.belongs_to_node()
    }

    /// Whether `karpenter.sh/do-not-disrupt` forbids evicting the pod now.
    pub fn is_protected(&self, now: Timestamp) -> bool {
        let active = match self.shape.protection {
            Protection::None | Protection::Invalid(_) => false,
            Protection::Always => true,
            Protection::For(_) => self.protected_until().is_none_or(|end| now < end),
        };
        active && self.deleted_at.is_none() && !self.is_finished()
    }

    /// When a protection with a duration ends, once the pod has started.
    pub fn protected_until(&self) -> Option<Timestamp> {
        let Protection::For(duration) = self.shape.protection else { return None };
        self.started_at?.checked_add(duration).ok()
    }
}
