//! The nodes of the snapshot as places for pods, and the counts that rules keep.

use std::{collections::VecDeque, rc::Rc};

use rustc_hash::FxHashSet;
use tenon_api::names::label;

use super::{
    constraints::ActiveConstraints,
    context::Context,
    demand::{Amounts, plus},
    market::untolerated,
    rule::Kind,
    topology::{Domain, Topology},
};
use crate::{DaemonSet, Node};

#[derive(Clone)]
pub(super) struct Cluster<'a> {
    context: &'a Context<'a>,
    pub topology: Topology<'a>,
    /// By node. Each is worked out when a pod first looks at it.
    node_rooms: Vec<Option<Rc<NodeRoom>>>,
}

#[derive(Clone)]
struct NodeRoom {
    room: Amounts,
    /// The DaemonSets whose pods are yet to come.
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
        Self { context, topology, node_rooms: vec![None; context.snapshot.nodes.len()] }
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

    pub fn host_room(&self, constraints: &ActiveConstraints, host: usize) -> u32 {
        constraints
            .host_roles
            .iter()
            .map(|role| self.topology.room(role, Some(host)))
            .min()
            .unwrap_or(u32::MAX)
    }

    /// Whether the group needs a neighbour that the host does not have yet.
    pub fn awaits_neighbour(&self, constraints: &ActiveConstraints, host: usize) -> bool {
        let mut near = constraints
            .host_roles
            .iter()
            .filter(|role| self.context.demand.rules[role.rule].kind == Kind::Affinity);
        near.any(|role| self.topology.room(role, Some(host)) == 0)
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
    }

    /// The next node that may take a pod of the group.
    pub fn find(&mut self, constraints: &ActiveConstraints, scan: &mut Scan) -> Option<usize> {
        for (domains, nodes) in &mut scan.found {
            let mut at = 0;
            while let Some(&node) = nodes.get(at).filter(|_| self.multi_node_room(constraints, domains) > 0) {
                if self.space(constraints, node) > 0 && self.host_room(constraints, node) > 0 {
                    return Some(node);
                } else if self.space(constraints, node) > 0 && self.awaits_neighbour(constraints, node) {
                    at += 1;
                } else {
                    nodes.remove(at);
                }
            }
        }
        while let Some(&node) = self.context.hosts.get(scan.seen) {
            scan.seen += 1;
            if self.space(constraints, node) == 0 || !constraints.suits(&self.context.snapshot.nodes[node]) {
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

    /// Puts up to `most` pods on a node that [`Self::find`] gave, and returns how many it took.
    pub fn put(&mut self, constraints: &ActiveConstraints, node: usize, most: u32) -> u32 {
        let domains = self.domains(constraints, node);
        let allowed = self.multi_node_room(constraints, &domains).min(self.host_room(constraints, node));
        let pods = most.min(allowed).min(self.space(constraints, node));
        self.record(constraints, &domains, Some(node), pods);
        if let Some(node_room) = self.node_rooms[node].as_mut().map(Rc::make_mut) {
            node_room.room = plus(&node_room.room, &constraints.group.size, -i64::from(pods));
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
        let context = self.context;
        let node_room = self.node_rooms[node]
            .get_or_insert_with(|| node_room(context, &context.snapshot.nodes[node]).into());
        if constraints.clashes.iter().any(|daemon| node_room.awaited.contains(daemon)) {
            return 0;
        }
        let asked = || constraints.group.size.iter().zip(&node_room.room).filter(|(need, _)| **need > 0);
        if asked().any(|(need, room)| need > room) {
            return 0;
        }
        asked().map(|(need, room)| u32::try_from(room / need).unwrap_or(u32::MAX)).min().unwrap_or(u32::MAX)
    }
}

fn node_room(context: &Context, node: &Node) -> NodeRoom {
    let (snapshot, axes) = (context.snapshot, &context.demand.axes);
    let mut free = node.room().resources().clone();
    let mut present = Vec::new();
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
        let suits = || {
            set.shape.selects(&node.labels)
                && untolerated(&node.taints, &set.shape.tolerations, false).is_none()
        };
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
    NodeRoom { room, awaited }
}
