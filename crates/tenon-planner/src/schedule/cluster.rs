//! The nodes of the snapshot as places for pods, and the counts that rules keep.

use std::{collections::VecDeque, rc::Rc};

use rustc_hash::FxHashSet;
use tenon_api::names::label;

use super::{
    context::Context,
    demand::{Amounts, plus},
    market::untolerated,
    rule::Kind,
    stance::Stance,
    topology::{Domain, Topology},
};
use crate::{DaemonSet, Node};

#[derive(Clone)]
pub(super) struct Cluster<'a> {
    context: &'a Context<'a>,
    pub topology: Topology<'a>,
    /// By node. Each is worked out when a pod first looks at it.
    vacancies: Vec<Option<Rc<Vacancy>>>,
}

#[derive(Clone)]
struct Vacancy {
    room: Amounts,
    /// The DaemonSets whose pods are yet to come.
    awaited: Vec<usize>,
}

/// One group's progress through the nodes.
#[derive(Default)]
pub(super) struct Scan {
    seen: usize,
    /// Nodes that suit the group, by their domains under its wide ties.
    found: Vec<(Vec<Domain>, VecDeque<usize>)>,
}

impl<'a> Cluster<'a> {
    pub fn new(context: &'a Context<'a>, topology: Topology<'a>) -> Self {
        Self { context, topology, vacancies: vec![None; context.snapshot.nodes.len()] }
    }

    /// How many pods the wide ties allow in these domains. One, if there are ties: each pod moves the counts.
    pub fn wide_room(&self, stance: &Stance, domains: &[Domain]) -> u32 {
        let rooms = stance.wide_ties.iter().zip(domains).map(|(tie, at)| self.topology.room(tie, *at).min(1));
        rooms.min().unwrap_or(u32::MAX)
    }

    pub fn host_room(&self, stance: &Stance, host: usize) -> u32 {
        stance.host_ties.iter().map(|tie| self.topology.room(tie, Some(host))).min().unwrap_or(u32::MAX)
    }

    /// Whether the group needs a neighbour that the host does not have yet.
    pub fn awaits_neighbour(&self, stance: &Stance, host: usize) -> bool {
        let mut near =
            stance.host_ties.iter().filter(|tie| self.context.demand.rules[tie.rule].kind == Kind::Near);
        near.any(|tie| self.topology.room(tie, Some(host)) == 0)
    }

    /// The cells that may take a pod now: the emptiest for its spreads first, then the cheapest.
    pub fn open_cells(&self, stance: &Stance) -> Vec<usize> {
        let cells = &stance.cells;
        let mut open: Vec<_> =
            (0..cells.len()).filter(|at| self.wide_room(stance, &cells[*at].domains) > 0).collect();
        open.sort_by_key(|at| {
            let spreads =
                stance.wide_ties.iter().zip(&cells[*at].domains).filter(|(tie, _)| tie.max_skew.is_some());
            spreads.map(|(tie, domain)| self.topology.crowding(tie.rule, *domain)).sum::<u64>()
        });
        open
    }

    pub fn record(&mut self, stance: &Stance, domains: &[Domain], host: Option<usize>, pods: u32) {
        stance
            .wide_ties
            .iter()
            .zip(domains)
            .for_each(|(tie, domain)| self.topology.record(tie, *domain, pods));
        stance.host_ties.iter().for_each(|tie| self.topology.record(tie, host, pods));
    }

    /// The next node that may take a pod of the group.
    pub fn find(&mut self, stance: &Stance, scan: &mut Scan) -> Option<usize> {
        for (domains, nodes) in &mut scan.found {
            let mut at = 0;
            while let Some(&node) = nodes.get(at).filter(|_| self.wide_room(stance, domains) > 0) {
                if self.space(stance, node) > 0 && self.host_room(stance, node) > 0 {
                    return Some(node);
                } else if self.space(stance, node) > 0 && self.awaits_neighbour(stance, node) {
                    at += 1;
                } else {
                    nodes.remove(at);
                }
            }
        }
        while let Some(&node) = self.context.hosts.get(scan.seen) {
            scan.seen += 1;
            if self.space(stance, node) == 0 || !stance.suits(&self.context.snapshot.nodes[node]) {
                continue;
            }
            let domains = self.domains(stance, node);
            let is_open = self.wide_room(stance, &domains) > 0 && self.host_room(stance, node) > 0;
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
    pub fn put(&mut self, stance: &Stance, node: usize, most: u32) -> u32 {
        let domains = self.domains(stance, node);
        let allowed = self.wide_room(stance, &domains).min(self.host_room(stance, node));
        let pods = most.min(allowed).min(self.space(stance, node));
        self.record(stance, &domains, Some(node), pods);
        if let Some(vacancy) = self.vacancies[node].as_mut().map(Rc::make_mut) {
            vacancy.room = plus(&vacancy.room, &stance.group.size, -i64::from(pods));
        }
        pods
    }

    fn domains(&self, stance: &Stance, node: usize) -> Vec<Domain> {
        stance.wide_ties.iter().map(|tie| self.context.atlas.of_node(tie.rule, node)).collect()
    }

    /// How many of the group's pods the node has resources for.
    fn space(&mut self, stance: &Stance, node: usize) -> u32 {
        let context = self.context;
        let vacancy = self.vacancies[node]
            .get_or_insert_with(|| vacancy(context, &context.snapshot.nodes[node]).into());
        if stance.clashes.iter().any(|daemon| vacancy.awaited.contains(daemon)) {
            return 0;
        }
        let asked = || stance.group.size.iter().zip(&vacancy.room).filter(|(need, _)| **need > 0);
        if asked().any(|(need, room)| need > room) {
            return 0;
        }
        asked().map(|(need, room)| u32::try_from(room / need).unwrap_or(u32::MAX)).min().unwrap_or(u32::MAX)
    }
}

fn vacancy(context: &Context, node: &Node) -> Vacancy {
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
    Vacancy { room, awaited }
}
