//! The nodes of the cluster once a plan is carried out. A new one could become any node that its claim
//! allows.

use std::{borrow::Cow, collections::BTreeSet, ptr, rc::Rc, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::{
    Effect, Labels, Operator, Requirement, Resources, Taint,
    names::{label, resource},
};

use super::{Violation, limits::Limits, violation};
use crate::{
    DaemonSet, DiskType, InstanceType, MinValuesPolicy, NewNode, Node, NodeFeatures, Offering, Options, Plan,
    Pod, PodShape, Pool, Snapshot, Stage, VolumeSlots,
    devices::{Inventory, Usage},
};

pub(super) struct Host<'a> {
    title: Cow<'a, str>,
    /// One for an existing node. For a new one, each offering that its requirements admit.
    pub possible_nodes: Rc<[Rc<PossibleNode<'a>>]>,
    pub residents: &'a [Arc<Pod>],
    pub added: Cow<'a, [Arc<Pod>]>,
    /// The labels in which its possible nodes can differ.
    varying: Option<&'a BTreeSet<String>>,
}

/// One node that a host could turn out to be.
pub(super) struct PossibleNode<'a> {
    offer: Option<(&'a InstanceType, &'a Offering)>,
    /// Those of the existing node, or those that a claim adds to its offering's.
    labels: &'a Labels,
    existing: Option<&'a Node>,
    pub taints: &'a [Taint],
    /// What residents and DaemonSets leave.
    pub room: Resources,
    pub volume_slots: &'a VolumeSlots,
    /// Those of an existing node have no slots instead.
    pub missing_drivers: Option<&'a BTreeSet<String>>,
    pub features: NodeFeatures,
    /// The pods that DaemonSets are yet to start there.
    pub daemons: Vec<&'a PodShape>,
}

impl<'a> PossibleNode<'a> {
    pub fn label(&self, key: &str) -> Option<&'a str> {
        match (self.offer, key) {
            (None, _) => label::value(self.labels, key),
            (_, label::REGISTERED | label::INITIALIZED) => Some("true"),
            (_, label::HOSTNAME | label::NODE_NAME) => Some("?"),
            (Some((size, offering)), _) => [&*offering.labels, &size.labels, self.labels]
                .into_iter()
                .find_map(|all| all.get(key))
                .map(String::as_str),
        }
    }

    pub fn meets(&self, term: &[Requirement]) -> bool {
        term.iter().all(|requirement| requirement.allows(self.label(&requirement.key)))
    }

    pub fn is_selected_by(&self, shape: &PodShape) -> bool {
        let terms = &shape.required_terms;
        self.meets(&shape.node_selector) && (terms.is_empty() || terms.iter().any(|term| self.meets(term)))
    }

    pub fn untolerated_taint(&self, shape: &PodShape) -> Option<&'a Taint> {
        let mut hard = self.taints.iter().filter(|taint| taint.effect != Effect::PreferNoSchedule);
        hard.find(|taint| !taint.is_tolerated_by(&shape.tolerations))
    }

    pub fn attaches(&self, disk: &DiskType) -> bool {
        let of_size = |key: &str| self.existing?.size.as_ref()?.labels.get(key).map(String::as_str);
        disk.needs.iter().all(|(need, _)| need.allows(self.label(&need.key).or_else(|| of_size(&need.key))))
    }

    pub fn inventory(&self) -> Option<&'a Inventory> {
        self.offer.map(|(size, _)| &size.devices)
    }

    pub fn device_usage(&self, snapshot: &Snapshot) -> Usage {
        let unused = || Usage::new(&self.inventory().cloned().unwrap_or_default());
        self.existing.map_or_else(unused, |node| Usage::of_node(&snapshot.devices, node))
    }

    fn runs(&self, set: &DaemonSet) -> bool {
        self.is_selected_by(&set.shape) && self.untolerated_taint(&set.shape).is_none()
    }
}

impl<'a> Host<'a> {
    /// The possible nodes to look at for a label: all of them if they can differ in it, and else one.
    pub fn showing(&self, key: &str) -> &[Rc<PossibleNode<'a>>] {
        let varies = self.varying.is_some_and(|keys| keys.contains(key));
        &self.possible_nodes[..if varies { self.possible_nodes.len() } else { 1 }]
    }

    pub fn name(&self, possible: &PossibleNode) -> String {
        let bought = |(size, offering): (&InstanceType, &Offering)| {
            format!("{} as {} {} in {}", self.title, offering.capacity_type(), size.name, offering.zone())
        };
        possible.offer.map_or_else(|| self.title.to_string(), bought)
    }

    /// Equal for hosts that share their possible nodes.
    pub fn identity(&self) -> usize {
        Rc::as_ptr(&self.possible_nodes).addr()
    }
}

pub(super) fn all<'a>(
    snapshot: &'a Snapshot,
    options: &Options,
    limits: &Limits,
    plan: &'a Plan,
) -> Result<Vec<Host<'a>>, Violation> {
    let mut added = FxHashMap::<usize, Vec<_>>::default();
    for placement in &plan.existing {
        if snapshot.nodes.get(placement.node).is_none_or(|node| node.stage == Stage::Leaving) {
            return Err(violation(format!("node {}", placement.node), "is leaving or does not exist"));
        }
        added.entry(placement.node).or_default().extend(placement.pods.iter().cloned());
    }
    let staying = snapshot.nodes.iter().enumerate().filter(|(_, node)| node.stage != Stage::Leaving);
    let mut hosts: Vec<_> =
        staying.map(|(at, node)| existing(snapshot, node, added.remove(&at).unwrap_or_default())).collect();

    let (mut by_claim, mut launcher) =
        (FxHashMap::default(), Launcher { snapshot, options, limits, made: FxHashMap::default() });
    for (at, node) in plan.new_nodes.iter().enumerate() {
        let title = format!("new node {} of NodePool {}", at + 1, node.pool);
        let key = (&node.pool, &node.labels, &node.requirements, node.min_values_relaxed);
        let possible_nodes: Rc<[_]> = match by_claim.get(&key) {
            Some(possible_nodes) => Rc::clone(possible_nodes),
            None => launcher.admitted(node).map_err(|problem| violation(&title, problem))?.into(),
        };
        let is_chosen = |(size, offering): (&InstanceType, &Offering)| {
            size.name == node.instance_type.name && *offering == node.offering && *size == *node.instance_type
        };
        let chosen =
            possible_nodes.iter().filter_map(|possible| possible.offer).find(|offer| is_chosen(*offer));
        if !chosen.is_some_and(|(_, offering)| offering.available) {
            return Err(violation(
                title,
                "its offering is unavailable, or not one that its requirements admit",
            ));
        } else if node.pods.is_empty() {
            return Err(violation(title, "has no pods"));
        }
        by_claim.insert(key, Rc::clone(&possible_nodes));
        hosts.push(Host {
            title: title.into(),
            possible_nodes,
            residents: &[],
            added: node.pods.as_slice().into(),
            varying: snapshot.pool(&node.pool).map(|pool| &pool.catalog.label_keys),
        });
    }
    Ok(hosts)
}

fn existing<'a>(snapshot: &'a Snapshot, node: &'a Node, added: Vec<Arc<Pod>>) -> Host<'a> {
    let mut possible = PossibleNode {
        offer: None,
        labels: &node.labels,
        existing: Some(node),
        taints: &node.taints,
        room: Resources::default(),
        volume_slots: &node.volume_slots,
        missing_drivers: None,
        features: node.features,
        daemons: Vec::new(),
    };
    if !added.is_empty() {
        let present: FxHashSet<_> = node.pods.iter().filter_map(|pod| pod.shape.daemon_set()).collect();
        let absent = snapshot.daemon_sets.iter().filter(|set| !present.contains(&set.id));
        possible.daemons = absent.filter(|set| possible.runs(set)).map(|set| &*set.shape).collect();
        possible.room = node.allocatable.clone();
        possible.room -= &node.requested();
        possible.daemons.iter().for_each(|shape| possible.room -= &shape.requests);
    }
    Host {
        title: node.name.as_str().into(),
        possible_nodes: [Rc::new(possible)].into(),
        residents: &node.pods,
        added: added.into(),
        varying: None,
    }
}

struct Launcher<'a, 'o> {
    snapshot: &'a Snapshot,
    options: &'o Options,
    limits: &'o Limits<'o>,
    /// By the claim's labels, which name its pool, and then by offering.
    made: FxHashMap<&'a Labels, FxHashMap<*const Offering, Rc<PossibleNode<'a>>>>,
}

impl<'a> Launcher<'a, '_> {
    /// Every node that a claim with these requirements could become.
    fn admitted(&mut self, node: &'a NewNode) -> Result<Vec<Rc<PossibleNode<'a>>>, String> {
        let snapshot = self.snapshot;
        let pool = snapshot.pool(&node.pool).ok_or("the pool does not exist")?;
        if pool.blocked.is_some() || pool.object.spec.replicas.is_some() {
            return Err("the pool may not launch nodes".to_owned());
        }
        let mut declared = pool.object.spec.template.metadata.labels.iter().flatten();
        if node.labels.get(label::NODE_POOL) != Some(&node.pool)
            || declared.any(|(k, v)| node.labels.get(k) != Some(v))
        {
            return Err("lacks a label of its pool".to_owned());
        }
        let (named, others): (Vec<_>, Vec<_>) = node
            .requirements
            .iter()
            .partition(|r| r.key == label::INSTANCE_TYPE && r.operator == Operator::In);
        let (first, rest) = named.split_first().ok_or("its requirements list no sizes")?;
        let others: Vec<_> = others.iter().chain(rest).map(|r| (*r).clone().canonical()).collect();

        let made = self.made.entry(&node.labels).or_default();
        let mut possible_nodes = Vec::new();
        for size in first.values.iter().filter_map(|name| pool.catalog.get(name)) {
            let sold = |key: &String| size.labels.get(key);
            let (of_size, open): (Vec<_>, Vec<_>) = others.iter().partition(|r| sold(&r.key).is_some());
            for offering in size.offerings.iter().filter(|_| of_size.iter().all(|r| r.matches(&size.labels)))
            {
                let value =
                    |key| offering.labels.get(key).or_else(|| node.labels.get(key)).map(String::as_str);
                if !open.iter().all(|r| r.allows(value(&r.key))) {
                    continue;
                }
                if let Some(possible) = made.get(&ptr::from_ref(offering)) {
                    possible_nodes.push(Rc::clone(possible));
                } else if let Some(possible) = launch(snapshot, pool, &node.labels, size, offering)? {
                    if !self.limits.allow_alone(pool, size, offering) {
                        return Err(format!("{} alone exceeds a limit or the cap on spending", size.name));
                    }
                    possible_nodes.push(Rc::clone(made.entry(offering).or_insert(Rc::new(possible))));
                }
            }
        }
        let may_relax =
            node.min_values_relaxed && self.options.min_values_policy == MinValuesPolicy::BestEffort;
        if may_relax {
            Ok(possible_nodes)
        } else {
            has_min_values(pool, &possible_nodes).map(|()| possible_nodes)
        }
    }
}

/// `None` if the offering contradicts the claim's labels, which rules it out at launch.
fn launch<'a>(
    snapshot: &'a Snapshot,
    pool: &'a Pool,
    own: &'a Labels,
    size: &'a InstanceType,
    offering: &'a Offering,
) -> Result<Option<PossibleNode<'a>>, String> {
    let spec = &pool.object.spec.template.spec;
    let possible = PossibleNode {
        offer: Some((size, offering)),
        labels: own,
        existing: None,
        taints: spec.taints(),
        room: Resources::default(),
        volume_slots: &size.volume_slots,
        missing_drivers: Some(&pool.missing_drivers),
        features: pool.node_features,
        daemons: Vec::new(),
    };
    if own.iter().any(|(key, value)| possible.label(key) != Some(value)) {
        return Ok(None);
    }
    if let Some(broken) = spec.requirements.iter().find(|r| !possible.meets(&[(*r).clone().canonical()])) {
        return Err(format!(
            "{} in {} would break the pool's requirement {broken}",
            size.name,
            offering.zone()
        ));
    }
    let observed = pool.observed.get(&size.name);
    let runs =
        |set: &&DaemonSet| possible.runs(set) || observed.is_some_and(|o| o.daemon_sets.contains(&set.id));
    let daemons: Vec<_> = snapshot.daemon_sets.iter().filter(runs).map(|set| &*set.shape).collect();
    let mut room = size.allocatable.clone();
    for name in [resource::CPU, resource::MEMORY, resource::PODS, resource::EPHEMERAL_STORAGE] {
        let seen = observed.map(|observed| observed.allocatable.get(name)).filter(|seen| *seen > 0);
        room.set(name, room.get(name).min(seen.unwrap_or(i64::MAX)));
    }
    let overhead: Resources = daemons.iter().map(|shape| &shape.requests).sum();
    if !overhead.fits_in(&room) {
        return Err(format!("{} has no room for its DaemonSets", size.name));
    }
    room -= &overhead;
    Ok(Some(PossibleNode { room, daemons, ..possible }))
}

fn has_min_values(pool: &Pool, possible_nodes: &[Rc<PossibleNode>]) -> Result<(), String> {
    for requirement in &pool.object.spec.template.spec.requirements {
        let key = label::canonical(&requirement.key);
        let Some(least) = requirement.min_values.filter(|_| pool.catalog.label_keys.contains(key)) else {
            continue;
        };
        let values = possible_nodes
            .iter()
            .filter_map(|possible| Some((possible, possible.offer?.0)))
            .flat_map(|(possible, size)| {
                size.offerings
                    .iter()
                    .filter_map(|offering| offering.labels.get(key))
                    .map(String::as_str)
                    .chain(possible.label(key))
            });
        if values.collect::<BTreeSet<_>>().len() < least.try_into().unwrap_or(0) {
            return Err(format!("has fewer than {least} values of {key}"));
        }
    }
    Ok(())
}
