//! The cluster at one moment, as far as any decision needs it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use tenon_api::{
    Choice, ClaimPhase, CloudStatus, DisruptionPolicy, DisruptionRecord, Labels, NodeClaim, NodePool,
    PlanRecord, Resources, Taint,
    names::{label, resource, taint},
};

use crate::{
    Catalog, DiskType, InstanceType, NewNode, NodeFeatures, Pod, PodShape, PodVolumes, Quota, Room, Storage,
    VolumeSlots,
    bill::Commitments,
    devices::{DeviceNeeds, Devices, Inventory},
    disruption::{CapReason, Trend},
    eviction::{BudgetIndex, is_never_allowed},
    launch,
    pod::{NodeTerm, Protection, Selector},
};

/// Cheap to clone: all that is large is shared.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// Sorted by name.
    pub pools: Vec<Pool>,
    /// Every node, whoever made it, and every claim that has no node yet.
    pub nodes: Vec<Arc<Node>>,
    /// The pods to find a place for.
    pub pending: Vec<Arc<Pod>>,
    /// The pods that CapacityBuffers keep room for. None of them exists.
    pub spare: Vec<Arc<Pod>>,
    pub daemon_sets: Vec<DaemonSet>,
    pub storage: Arc<Storage>,
    pub devices: Arc<Devices>,
    pub disk_types: Arc<[DiskType]>,
    /// The labels of each namespace.
    pub namespaces: Arc<BTreeMap<String, Labels>>,
    /// What is left once every claim in `nodes` has launched.
    pub quota: Quota,
    /// The limits of those quotas, and why offerings are avoided. It only words reasons, and decides nothing.
    pub cloud: Arc<CloudStatus>,
    /// The USD an hour that new nodes may add to the bill, if there is a cap. Negative if it is exceeded already.
    pub spend_left: Option<f64>,
    pub commitments: Arc<Commitments>,
    pub pod_budgets: Vec<Arc<PodBudget>>,
    pub policies: Vec<Arc<DisruptionPolicy>>,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub object: Arc<NodePool>,
    pub catalog: Arc<Catalog>,
    /// Why the pool may launch nothing now, such as a class that is not ready.
    pub blocked: Option<String>,
    /// What real nodes of this pool have shown, by instance type.
    pub observed: Arc<BTreeMap<String, Observed>>,
    /// What its next node will declare.
    pub node_features: NodeFeatures,
    /// The CSI drivers that its nodes lack, and without which the scheduler binds no pod that uses them.
    pub missing_drivers: BTreeSet<String>,
    /// What forbids disrupting its nodes, beyond what the objects in the snapshot say.
    pub disruption_blocks: Vec<CapReason>,
    /// `None` if its demand is steady, or its history is not known.
    pub trend: Option<Trend>,
}

/// Corrections to the catalog's predictions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    /// Where its CPU, memory, pods or ephemeral storage is above zero and below the prediction, it wins.
    pub allocatable: Resources,
    /// DaemonSets that ran there, by `namespace/name`. They may select labels that no catalog predicts.
    pub daemon_sets: BTreeSet<String>,
    /// What its DRA drivers published.
    pub devices: Inventory,
}

/// As much of a [`ClaimPhase`] as planning needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// A claim that has no VM yet.
    Planned,
    /// A claim whose node is not initialized yet.
    Booting,
    /// An initialized node, or one that no claim made.
    Running,
    /// Being deleted, or chosen for disruption. It takes no pods.
    Leaving,
}

impl Stage {
    pub fn is_starting(self) -> bool {
        matches!(self, Self::Planned | Self::Booting)
    }
}

impl From<ClaimPhase> for Stage {
    fn from(phase: ClaimPhase) -> Self {
        use ClaimPhase::*;
        match phase {
            Launching => Self::Planned,
            Joining | Initializing => Self::Booting,
            Running => Self::Running,
            // A claim whose Node is gone is about to be deleted.
            NodeLost | Disrupting | NodeDeleted | Failed | Draining | DeletingVm => Self::Leaving,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    /// The Node's name, or the claim's until there is a Node.
    pub name: String,
    /// `None` for a node that is not Tenon's, which counts as capacity and is never changed.
    pub claim: Option<Arc<NodeClaim>>,
    pub stage: Stage,
    /// Whether the Node's Ready condition is true.
    pub ready: bool,
    pub do_not_disrupt: bool,
    /// Pods are on their way to it, so it must not be disrupted.
    pub nominated: bool,
    /// Since when its pods have asked for little of it, as far as is known; see [`Node::is_idle`].
    pub idle_since: Option<Timestamp>,
    /// The labels that the node has, and will have once initialized. Always has a hostname.
    pub labels: Arc<Labels>,
    /// The taints that pods must tolerate: not those of start-up or reservation. A cordon is one, and so is a booking.
    pub taints: Vec<Taint>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub volume_slots: VolumeSlots,
    pub devices: Inventory,
    pub features: NodeFeatures,
    /// The catalog's entry. It has the labels of the size, which a node that no claim made lacks.
    pub size: Option<Arc<InstanceType>>,
    /// USD an hour, if known.
    pub price: Option<f64>,
    /// The unfinished pods that are bound to the node, and the unbound ones assigned to it.
    pub pods: Vec<Arc<Pod>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DaemonSet {
    /// `namespace/name`.
    pub id: String,
    /// Its pod, with the tolerations that the DaemonSet controller adds.
    pub shape: Arc<PodShape>,
    /// What its template requests before admission adds to it.
    pub written_requests: Resources,
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodBudget {
    pub namespace: String,
    pub name: String,
    pub selector: Selector,
    /// The evictions that it allows now.
    pub allowed: i32,
    /// It asks for healthy pods, and has them. If it asks for none, the API server still protects an unready pod.
    pub is_satisfied: bool,
    /// `maxUnavailable: 0` or `minAvailable: 100%`.
    pub never_allows: bool,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub exempts_unready: bool,
}

impl PodBudget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.shape.namespace && self.selector.matches(&pod.shape.labels)
    }
}

impl Pool {
    pub fn new(object: Arc<NodePool>, catalog: Arc<Catalog>) -> Self {
        Self {
            node_features: catalog.node_features,
            missing_drivers: BTreeSet::new(),
            object,
            catalog,
            blocked: None,
            observed: Arc::default(),
            disruption_blocks: Vec::new(),
            trend: None,
        }
    }

    pub fn name(&self) -> &str {
        self.object.name()
    }
}

impl Node {
    /// A node of which nothing else is known.
    pub fn new(name: impl Into<String>, stage: Stage) -> Self {
        Self {
            name: name.into(),
            claim: None,
            stage,
            ready: false,
            do_not_disrupt: false,
            nominated: false,
            idle_since: None,
            labels: Arc::default(),
            taints: Vec::new(),
            capacity: Resources::default(),
            allocatable: Resources::default(),
            volume_slots: VolumeSlots::new(),
            devices: Inventory::default(),
            features: NodeFeatures::default(),
            size: None,
            price: None,
            pods: Vec::new(),
        }
    }

    /// The node that a plan's `new` node would become, with its pods on it. Its DaemonSets' pods are implied.
    pub fn planned(name: &str, pool: &NodePool, new: &NewNode) -> Self {
        let mut claim = launch::unchecked_claim(name, pool, new, &PlanRecord::default());
        let mut labels = new.labels.clone();
        labels.extend(new.instance_type.labels_with(&new.offering));
        claim.metadata.labels = Some(labels.clone());
        let later = [(label::HOSTNAME, name), (label::REGISTERED, "true"), (label::INITIALIZED, "true")];
        labels.extend(later.map(|(key, value)| (key.to_owned(), value.to_owned())));
        Self {
            name: name.to_owned(),
            stage: Stage::Planned,
            ready: false,
            do_not_disrupt: false,
            nominated: false,
            idle_since: None,
            labels: Arc::new(labels),
            taints: claim.spec.node.taints().to_vec(),
            capacity: new.instance_type.capacity.clone(),
            allocatable: new.instance_type.allocatable.clone(),
            volume_slots: new.instance_type.volume_slots.clone(),
            devices: new.instance_type.devices.clone(),
            // It may declare more, but these are certain.
            features: new.pods.iter().fold(NodeFeatures::default(), |all, pod| all | pod.shape.node_features),
            size: Some(new.instance_type.clone()),
            price: new.offering.price,
            pods: new.pods.iter().map(|pod| pod.bound_to(name)).collect(),
            claim: Some(Arc::new(claim)),
        }
    }

    /// Whether its room is kept for a ProvisioningRequest.
    pub fn is_booked(&self) -> bool {
        self.taints.iter().any(|it| it.key == taint::RESERVED)
    }

    /// What its pods leave free.
    pub fn room(&self) -> Room {
        Room::new(&self.allocatable, &self.pods)
    }

    /// The disruption that is removing the node, if its claim has a readable record of one.
    pub fn disruption(&self) -> Option<DisruptionRecord> {
        self.claim.as_ref()?.disruption().valid()
    }

    /// The pool that made the node, if it is Tenon's.
    pub fn pool(&self) -> Option<&str> {
        self.claim.as_ref()?.pool()
    }

    /// The name of the node's claim, or nothing for a foreign node.
    pub fn claim_name(&self) -> &str {
        self.claim.as_ref().map_or("", |claim| claim.name())
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        label::value(&self.labels, key)
    }

    pub fn attaches(&self, disk: &DiskType) -> bool {
        let of_size = |key: &str| self.size.as_ref()?.labels.get(key).map(String::as_str);
        disk.needs.iter().all(|(need, _)| need.allows(self.label(&need.key).or_else(|| of_size(&need.key))))
    }

    /// What the node was bought as, if its labels say.
    pub fn choice(&self) -> Option<Choice> {
        Some(Choice {
            instance_type: self.label(label::INSTANCE_TYPE)?.to_owned(),
            zone: self.label(label::ZONE)?.to_owned(),
            capacity_type: self.label(label::CAPACITY_TYPE)?.to_owned(),
        })
    }

    /// Whether pods that request `load` use at most a quarter of a node's CPU and memory, and no device.
    pub fn is_idle(load: &Resources, allocatable: &Resources) -> bool {
        load.cpu <= allocatable.cpu / 4
            && load.memory <= allocatable.memory / 4
            && load.extended().next().is_none()
    }

    pub fn requested(&self) -> Resources {
        self.pods.iter().map(|pod| &pod.shape.requests).sum()
    }

    /// The pods that need another node if this one goes.
    pub fn movable_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.is_reschedulable())
    }

    /// What those pods request.
    pub(crate) fn load(&self) -> Resources {
        self.movable_pods().map(|pod| &pod.shape.requests).sum()
    }
}

impl Snapshot {
    /// The pods on leaving nodes that no drain may evict, each with its node's index. They stay where they are, so
    /// pods with an affinity to them can still run in their domain.
    pub(crate) fn held_pods(&self) -> Vec<(usize, &Pod)> {
        let budgets = std::cell::LazyCell::new(|| BudgetIndex::new(&self.pod_budgets));
        let is_held = |pod: &Pod| {
            pod.shape.protection == Protection::Always || is_never_allowed(pod, budgets.covering(pod))
        };
        let is_draining = |node: &Node| node.claim.as_ref().is_some_and(|claim| claim.deleted_at().is_some());
        let draining = self.nodes.iter().enumerate().filter(|(_, node)| is_draining(node));
        let pods = draining.flat_map(|(at, node)| node.movable_pods().map(move |pod| (at, &**pod)));
        pods.filter(|(_, pod)| is_held(pod)).collect()
    }

    /// What a pod's claims ask of the node that it goes to. The error is why no node will do.
    pub(crate) fn device_needs(&self, pod: &Pod) -> Result<DeviceNeeds, String> {
        // The scheduler frees a claim's devices once the last pod that uses them is gone.
        self.devices.resolve(pod, |reach: &[NodeTerm]| {
            let mut staying = self.nodes.iter().filter(|node| node.stage != Stage::Leaving);
            staying.any(|node| reach.iter().any(|term| term.iter().all(|it| it.matches(&node.labels))))
        })
    }

    /// The types among a pod's disks that not every node can attach.
    pub(crate) fn disk_types_of(&self, volumes: &PodVolumes) -> Vec<&DiskType> {
        let is_used =
            |known: &&DiskType| volumes.disk_types.iter().any(|name| name.eq_ignore_ascii_case(known.name));
        self.disk_types.iter().filter(is_used).collect()
    }

    /// Tenon's nodes, by the name of their pool.
    pub fn nodes_by_pool(&self) -> FxHashMap<&str, Vec<&Arc<Node>>> {
        let mut by_pool = FxHashMap::<_, Vec<_>>::default();
        for (pool, node) in self.nodes.iter().filter_map(|node| Some((node.pool()?, node))) {
            by_pool.entry(pool).or_default().push(node);
        }
        by_pool
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name() == name)
    }

    /// The capacity and number of a pool's nodes that are staying.
    pub fn usage(&self, pool: &str) -> Resources {
        let staying = || self.nodes.iter().filter(|n| n.stage != Stage::Leaving && n.pool() == Some(pool));
        let count = i64::try_from(staying().count()).unwrap_or(i64::MAX);
        staying().map(|node| &node.capacity).sum::<Resources>().with(resource::NODES, count)
    }
}
