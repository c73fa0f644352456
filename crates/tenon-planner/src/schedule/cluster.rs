//! The nodes of the snapshot as places for pods, and the counts that rules keep.

use std::{collections::VecDeque, rc::Rc, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::names::label;

use super::{
    constraints::ActiveConstraints,
    context::Context,
    demand::{Amounts, Group, fits, plus},
    topology::{Domain, Topology},
};
use crate::{
    DaemonSet, Node, Pod,
    devices::{DeviceNeeds, Usage},
};

#[derive(Clone)]
pub(super) struct Cluster<'a> {
    context: &'a Context<'a>,
    pub topology: Topology<'a>,
    /// By node. Each is worked out when a pod first looks at it.
    node_rooms: Vec<Option<Rc<NodeRoom>>>,
    /// By node, an upper bound on its free CPU, memory and pod slots. It is enough to pass over a full node.
    most_room: Vec<[i64; 3]>,
    /// By node, for those that a pod with a claim has looked at.
    devices: FxHashMap<usize, Usage>,
    /// The host of each claim that pods share, once the first of them has a place.
    claim_hosts: FxHashMap<Arc<str>, usize>,
}

#[derive(Clone)]
struct NodeRoom {
    room: Amounts,
    /// The DaemonSets whose pods are yet to come, in order.
    awaited: Vec<usize>,
}

/// How far one group has looked through the nodes, so that it looks at each only once.
#[derive(Default)]
pub(super) struct Scan {
    seen: usize,
    /// Nodes that suit the group, by their domains under its multi-node rules.
    found: Vec<(Vec<Domain>, VecDeque<usize>)>,
}

impl<'a> Cluster<'a> {
    pub fn new(context: &'a Context<'a>, topology: Topology<'a>) -> Self {
        let nodes = &context.snapshot.nodes;
        let most_room =
            nodes.iter().map(|node| first_axes(context.demand.axes.of(&node.allocatable))).collect();
        let mut claim_hosts = FxHashMap::default();
        for (at, node) in nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| context.demand.axes.has_devices && node.stage != crate::Stage::Leaving)
        {
            for shape in node.pods.iter().map(|pod| &pod.shape) {
                claim_hosts.extend(
                    shape.shared_claims().map(|name| (format!("{}/{name}", shape.namespace).into(), at)),
                );
            }
        }
        Self {
            context,
            topology,
            node_rooms: vec![None; nodes.len()],
            most_room,
            devices: FxHashMap::default(),
            claim_hosts,
        }
    }

    /// How many pods the multi-node rules allow in these domains. If there is any such rule it is at most
    /// one, because each pod changes the counts.
    pub fn multi_node_room(&self, constraints: &ActiveConstraints, domains: &[Domain]) -> u32 {
        let rooms = constraints
            .multi_node_roles
            .iter()
            .zip(domains)
            .map(|(role, at)| self.topology.room(role, *at).min(1));
        rooms.min().unwrap_or(u32::MAX)
    }

    pub fn is_tied_to_another_host(&self, group: &Group, host: usize) -> bool {
        shared_claims(group).any(|id| self.claim_hosts.get(id).is_some_and(|own| *own != host))
    }

    pub fn host_room(&self, constraints: &ActiveConstraints, host: usize) -> u32 {
        if self.is_tied_to_another_host(constraints.group, host) {
            return 0;
        }
        constraints
            .host_roles
            .iter()
            .map(|role| self.topology.room(role, Some(host)))
            .min()
            .unwrap_or(u32::MAX)
    }

    /// The only hosts that the group may go to, if it needs a neighbour. The first pod of a group that selects itself
    /// needs none.
    pub fn neighbour_hosts(&self, constraints: &ActiveConstraints) -> Option<Vec<usize>> {
        let mut needs = constraints.host_affinities(self.context).filter(|role| role.owns);
        let role = needs.find(|role| !(role.counts && self.topology.is_unused(role.rule)))?;
        Some(self.topology.hosts_counted_by(role.rule))
    }

    /// The indices of the group's `domain_offers` that may take a pod now: the emptiest for its spreads
    /// first, then the cheapest.
    pub fn open_domain_offers(&self, constraints: &ActiveConstraints) -> Vec<usize> {
        let domain_offers = &constraints.domain_offers;
        let mut open: Vec<_> = (0..domain_offers.len())
            .filter(|at| self.multi_node_room(constraints, &domain_offers[*at].domains) > 0)
            .collect();
        open.sort_by_key(|at| {
            let spreads = constraints
                .multi_node_roles
                .iter()
                .zip(&domain_offers[*at].domains)
                .filter(|(role, _)| role.max_skew.is_some());
            spreads.map(|(role, domain)| self.topology.skew(role.rule, *domain)).sum::<u64>()
        });
        open
    }

    pub fn record(
        &mut self,
        constraints: &ActiveConstraints,
        domains: &[Domain],
        host: Option<usize>,
        pods: u32,
    ) {
        constraints
            .multi_node_roles
            .iter()
            .zip(domains)
            .for_each(|(role, domain)| self.topology.record(role, *domain, pods));
        constraints.host_roles.iter().for_each(|role| self.topology.record(role, host, pods));
        if let Some(host) = host.filter(|_| pods > 0) {
            self.claim_hosts.extend(shared_claims(constraints.group).map(|id| (id.clone(), host)));
        }
    }

    /// The next node that may take a pod of the group.
    pub fn find(&mut self, constraints: &ActiveConstraints, scan: &mut Scan) -> Option<usize> {
        if let Some(hosts) = self.neighbour_hosts(constraints) {
            let nodes = self.context.snapshot.nodes.len();
            let mut existing = hosts.into_iter().take_while(|host| *host < nodes);
            return existing.find(|node| {
                self.has_room(*node, &constraints.group.size) && self.admits(constraints, *node)
            });
        }
        for (domains, nodes) in &mut scan.found {
            while let Some(&node) = nodes.front().filter(|_| self.multi_node_room(constraints, domains) > 0) {
                if self.space(constraints, node) > 0 && self.host_room(constraints, node) > 0 {
                    return Some(node);
                }
                nodes.pop_front();
            }
        }
        while let Some(node) =
            self.next_with_room(&constraints.hosts, &mut scan.seen, &constraints.group.size)
        {
            if !self.suits(constraints, node) {
                continue;
            }
            let domains = self.domains(constraints, node);
            let is_open =
                self.multi_node_room(constraints, &domains) > 0 && self.host_room(constraints, node) > 0;
            match scan.found.iter_mut().find(|(known, _)| *known == domains) {
                Some((_, nodes)) => nodes.push_back(node),
                None => scan.found.push((domains, [node].into())),
            }
            if is_open {
                return Some(node);
            }
        }
        None
    }

    /// The next of `nodes` that has room for `need`. `seen` counts those that have been looked at.
    pub fn next_with_room(&mut self, nodes: &[usize], seen: &mut usize, need: &[i64]) -> Option<usize> {
        let [cpu, memory, pods] = first_axes(need.iter().copied());
        loop {
            let may_fit = |node: &usize| {
                let most = &self.most_room[*node];
                (cpu <= most[0]) & (memory <= most[1]) & (pods <= most[2])
            };
            let Some(skipped) = nodes[*seen..].iter().position(may_fit) else {
                *seen = nodes.len();
                return None;
            };
            *seen += skipped + 1;
            if self.has_room(nodes[*seen - 1], need) {
                return Some(nodes[*seen - 1]);
            }
        }
    }

    fn has_room(&mut self, node: usize, need: &[i64]) -> bool {
        fits(need, &self.most_room[node])
            && need.iter().zip(&self.room_of(node).room).all(|(need, room)| *need <= 0 || need <= room)
    }

    /// Whether the node itself, its DaemonSets and its free devices suit the group.
    pub fn suits(&mut self, constraints: &ActiveConstraints, node: usize) -> bool {
        let (context, selection) = (self.context, &constraints.selection);
        let (snapshot, awaited) = (context.snapshot, &self.room_of(node).awaited);
        let (at, node) = (node, &snapshot.nodes[node]);
        let is_coming = |daemon: &usize| {
            awaited.binary_search(daemon).is_ok()
                && snapshot.daemon_sets[*daemon].shape.may_run_on(&node.labels, &node.taints)
        };
        // During a DaemonSet's rollout, its pod on a node may have other labels than its template.
        let is_neighbour = |pod: &Arc<Pod>| {
            let mut terms = constraints.group.shape.required_affinities();
            pod.shape.belongs_to_node() && terms.all(|term| term.selects(&pod.shape, &snapshot.namespaces))
        };
        selection.clashes.iter().all(|daemon| awaited.binary_search(daemon).is_err())
            && (selection.beside.is_empty()
                || selection.beside.iter().any(is_coming)
                || node.pods.iter().any(is_neighbour))
            && !constraints
                .spared
                .iter()
                .any(|id| context.demand.census.has_lone_pod(*id, &context.demand.rules[*id], node))
            && constraints.suits(node)
            && constraints
                .group
                .traits
                .devices
                .as_ref()
                .is_none_or(|needs| self.devices_of(at).with(needs, 1).is_some())
    }

    fn devices_of(&mut self, node: usize) -> &mut Usage {
        let snapshot = self.context.snapshot;
        self.devices.entry(node).or_insert_with(|| Usage::of_node(&snapshot.devices, &snapshot.nodes[node]))
    }

    /// Gives up to `most` pods devices of the node, and returns how many got them.
    fn allocate(&mut self, needs: &DeviceNeeds, node: usize, most: u32) -> u32 {
        let usage = self.devices_of(node);
        (0..most).take_while(|_| usage.with(needs, 1).map(|after| *usage = after).is_some()).count() as u32
    }

    /// Whether the node suits the group, and its rules allow a pod there now.
    pub fn admits(&mut self, constraints: &ActiveConstraints, node: usize) -> bool {
        self.host_room(constraints, node) > 0
            && self.suits(constraints, node)
            && self.multi_node_room(constraints, &self.domains(constraints, node)) > 0
    }

    fn room_of(&mut self, node: usize) -> &NodeRoom {
        let (context, most_room) = (self.context, &mut self.most_room[node]);
        self.node_rooms[node].get_or_insert_with(|| {
            let found = node_room(context, &context.snapshot.nodes[node]);
            *most_room = first_axes(found.room.iter().copied());
            found.into()
        })
    }

    /// Puts up to `most` pods on a node that [`Self::find`] gave, and returns how many it took.
    pub fn put(&mut self, constraints: &ActiveConstraints, node: usize, most: u32) -> u32 {
        let domains = self.domains(constraints, node);
        let allowed = self.multi_node_room(constraints, &domains).min(self.host_room(constraints, node));
        let pods = most.min(allowed).min(self.space(constraints, node));
        let pods =
            constraints.group.traits.devices.as_ref().map_or(pods, |needs| self.allocate(needs, node, pods));
        self.record(constraints, &domains, Some(node), pods);
        if let Some(node_room) = self.node_rooms[node].as_mut().map(Rc::make_mut) {
            node_room.room = plus(&node_room.room, &constraints.group.size, -i64::from(pods));
            self.most_room[node] = first_axes(node_room.room.iter().copied());
        }
        pods
    }

    fn domains(&self, constraints: &ActiveConstraints, node: usize) -> Vec<Domain> {
        constraints
            .multi_node_roles
            .iter()
            .map(|role| self.context.domain_index.of_node(role.rule, node))
            .collect()
    }

    /// How many of the group's pods the node has resources for.
    fn space(&mut self, constraints: &ActiveConstraints, node: usize) -> u32 {
        if constraints
            .group
            .traits
            .devices
            .as_ref()
            .is_some_and(|needs| self.devices_of(node).with(needs, 1).is_none())
        {
            return 0;
        }
        let node_room = self.room_of(node);
        let asked = || constraints.group.size.iter().zip(&node_room.room).filter(|(need, _)| **need > 0);
        if asked().any(|(need, room)| need > room) {
            return 0;
        }
        asked().map(|(need, room)| u32::try_from(room / need).unwrap_or(u32::MAX)).min().unwrap_or(u32::MAX)
    }
}

fn shared_claims<'a>(group: &'a Group) -> impl Iterator<Item = &'a Arc<str>> {
    group.traits.devices.iter().flat_map(|needs| needs.shared_claims())
}

/// CPU, memory and pods. A pod that asks for none of one fits a node that is overcommitted on it.
fn first_axes(mut room: impl Iterator<Item = i64>) -> [i64; 3] {
    std::array::from_fn(|_| room.next().unwrap_or(0).max(0))
}

fn node_room(context: &Context, node: &Node) -> NodeRoom {
    let (snapshot, axes) = (context.snapshot, &context.demand.axes);
    let mut free = node.room().resources().clone();
    let mut present = FxHashSet::default();
    for shape in node.pods.iter().map(|pod| &*pod.shape) {
        let owner = shape.owner.as_ref().filter(|owner| owner.kind == "DaemonSet");
        present.extend(owner.map(|owner| (shape.namespace.as_str(), owner.name.as_str())));
    }
    let was_observed = |set: &DaemonSet| {
        let observed = || snapshot.pool(node.pool()?)?.observed.get(node.label(label::INSTANCE_TYPE)?);
        node.stage != crate::Stage::Running
            && observed().is_some_and(|seen| seen.daemon_sets.contains(&set.id))
    };
    let is_awaited = |set: &DaemonSet| {
        let suits = || set.shape.may_run_on(&node.labels, &node.taints);
        set.id.split_once('/').is_none_or(|id| !present.contains(&id)) && (suits() || was_observed(set))
    };
    let awaited: Vec<_> =
        (0..snapshot.daemon_sets.len()).filter(|at| is_awaited(&snapshot.daemon_sets[*at])).collect();
    awaited.iter().for_each(|at| free -= &snapshot.daemon_sets[*at].shape.requests);

    let mut room: Amounts = axes.of(&free).collect();
    if !axes.drivers.is_empty() {
        let volumes = node.pods.iter().filter_map(|pod| snapshot.storage.resolve(pod).ok());
        let attached: FxHashSet<_> = volumes.flat_map(|volumes| volumes.attachments).collect();
        let taken = |driver| attached.iter().filter(|(by, _)| by == driver).count() as i64;
        room.extend(
            axes.slots(&node.volume_slots).zip(&axes.drivers).map(|(slots, driver)| slots - taken(driver)),
        );
    }
    room.extend(axes.has_devices.then_some(node.devices.len() as i64));
    NodeRoom { room, awaited }
}
