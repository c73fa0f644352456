//! The cluster with every move that is already decided, in which further moves are tried.

use std::{cell::OnceCell, sync::Arc};

use jiff::Timestamp;
use tenon_api::{DisruptionReason, Resources};

use super::{
    Command, Kept, Rollout, Rules,
    allowance::policies,
    command::running,
    settling::{has_long_been_idle, settling_until},
    survey::drifted_since,
};
use crate::{Effort, NewNode, Node, Options, Plan, Pod, Snapshot, Stage, check, plan::plan_or_unplaced};

pub(super) struct World<'a> {
    /// Has nothing pending. Nodes keep the indices that they have in the snapshot it came from.
    pub snapshot: Snapshot,
    pub rules: &'a Rules,
    pub now: Timestamp,
    pub reseatings_left: usize,
    options: Options,
    /// Pools where kube-scheduler has not filled other nodes' room as planned. Only a replacement's
    /// room is reserved, so their consolidation counts on nothing else.
    wary: Vec<String>,
    /// Each node without its free room: it still counts for topology and limits.
    closed: Vec<OnceCell<Arc<Node>>>,
}

/// A plan for the pods of some nodes, not yet checked.
pub(super) struct Trial {
    pub removed: Vec<usize>,
    pub command: Command,
    pub question: Snapshot,
    pub plan: Plan,
}

impl<'a> World<'a> {
    /// Pods that wait for a node, or are leaving one, get their room first.
    pub fn new(snapshot: &Snapshot, rules: &'a Rules, effort: Effort, now: Timestamp) -> Self {
        let options = Options { effort, ..rules.options.clone() };
        let wary =
            snapshot.pools.iter().filter(|pool| Rollout::of(&pool.object).has_been_set_back(snapshot, now));
        let wary = wary.map(|pool| pool.name().to_owned()).collect();
        let closed = vec![OnceCell::new(); snapshot.nodes.len()];
        let mut world = Self {
            snapshot: Snapshot { pending: Vec::new(), ..snapshot.clone() },
            rules,
            now,
            reseatings_left: super::spare::MOST_RESEATINGS,
            options,
            wary,
            closed,
        };
        if !snapshot.pending.is_empty() {
            world.settle(&plan_or_unplaced(snapshot, &world.options));
        }
        if !snapshot.spare.is_empty() {
            world.seat(world.seats(None));
        }
        world
    }

    pub fn edit(&mut self, index: usize) -> &mut Node {
        self.closed[index].take();
        Arc::make_mut(&mut self.snapshot.nodes[index])
    }

    fn settle(&mut self, plan: &Plan) {
        for placement in &plan.existing {
            let node = self.edit(placement.node);
            node.pods.extend(placement.pods.iter().cloned());
            node.nominated = true;
        }
        plan.new_nodes.iter().for_each(|new| self.buy(new));
    }

    fn buy(&mut self, new: &NewNode) {
        let name = format!("planned-{}", self.snapshot.nodes.len());
        let Some(node) = running(&self.snapshot, new, &name, self.now) else { return };
        for quota in new.offering.quotas.iter() {
            self.snapshot
                .quota
                .entry(quota.clone())
                .and_modify(|left| *left -= new.instance_type.quota_units);
        }
        self.snapshot.spend_left = self.snapshot.spend_left.map(|left| left - node.price.unwrap_or(0.0));
        self.snapshot.nodes.push(Arc::new(Node { stage: Stage::Planned, ..node }));
        self.closed.push(OnceCell::new());
    }

    /// Makes a node take no more pods.
    pub fn close(&mut self, index: usize) {
        self.edit(index).allocatable = Resources::default();
    }

    /// Whether a node is still free to be removed: no earlier move took it or sends pods to it.
    pub fn is_free(&self, index: usize) -> Result<(), Kept> {
        match &self.snapshot.nodes[index] {
            node if node.stage == Stage::Leaving => Err(Kept::Leaving),
            node if node.nominated => Err(Kept::Nominated),
            _ => Ok(()),
        }
    }

    /// Whether a move may count on a node's room.
    pub fn receives(&self, node: &Node, reason: DisruptionReason, foreign_allowed: bool) -> bool {
        let is_usable = node.stage == Stage::Running && node.ready;
        // Pods that go to a drifted node would move twice, and prove nothing about its replacement.
        if reason == DisruptionReason::Drifted {
            return is_usable && drifted_since(node).is_none();
        }
        let pool =
            node.pool().and_then(|name| self.snapshot.pool(name)).filter(|_| !self.rules.ignore_delays);
        is_usable
            && (foreign_allowed || node.claim.is_some())
            && pool.is_none_or(|pool| {
                settling_until(node, pool, self.now).is_none() || has_long_been_idle(node, pool, self.now)
            })
    }

    /// The snapshot in which `removed` are leaving, `pending` wait, and only `open` nodes have room.
    pub fn question(
        &self,
        removed: &[usize],
        pending: Vec<Arc<Pod>>,
        open: impl Fn(&Node) -> bool,
    ) -> Snapshot {
        let mut question = Snapshot { pending, ..self.snapshot.clone() };
        for (node, closed) in question.nodes.iter_mut().zip(&self.closed) {
            if node.stage != Stage::Leaving && !open(node) {
                let full = || Arc::new(Node { allocatable: Resources::default(), ..(**node).clone() });
                *node = closed.get_or_init(full).clone();
            }
        }
        for index in removed {
            Arc::make_mut(&mut question.nodes[*index]).stage = Stage::Leaving;
        }
        question
    }

    /// Plans for the pods of `removed`, some of which may find no place.
    pub fn attempt(&self, removed: &[usize], reason: DisruptionReason) -> Trial {
        let nodes = || removed.iter().map(|index| &self.snapshot.nodes[*index]);
        let pools = nodes().filter_map(|node| self.snapshot.pool(node.pool()?));
        let mut policies = pools.flat_map(|pool| policies(&self.snapshot, &pool.object));
        let foreign_allowed = policies.all(|policy| policy.spec.use_foreign_nodes != Some(false));
        let pods = nodes().flat_map(|node| node.movable_pods()).map(Pod::as_successor).collect();
        let is_wary = reason == DisruptionReason::Underutilized
            && nodes().any(|node| self.wary.iter().any(|pool| node.pool() == Some(pool)));
        let question =
            self.question(removed, pods, |node| !is_wary && self.receives(node, reason, foreign_allowed));
        self.answer(removed, reason, question)
    }

    pub fn answer(&self, removed: &[usize], reason: DisruptionReason, question: Snapshot) -> Trial {
        let plan = if question.pending.is_empty() {
            Plan::default()
        } else {
            plan_or_unplaced(&question, &self.options)
        };
        let moves = plan.existing.iter().map(|to| (question.nodes[to.node].name.clone(), to.pods.clone()));
        let command = Command {
            reason,
            nodes: removed.iter().map(|index| self.snapshot.nodes[*index].clone()).collect(),
            queued: 0,
            replacements: plan.new_nodes.clone(),
            moves: moves.collect(),
        };
        Trial { removed: removed.to_vec(), command, question, plan }
    }

    /// Checks a trial's plan and makes it part of the world.
    pub fn commit(&mut self, trial: Trial) -> Result<Command, Kept> {
        if !trial.question.pending.is_empty() {
            check(&trial.question, &self.options, &trial.plan)
                .map_err(|fault| Kept::Unsafe(fault.to_string()))?;
        }
        drop(trial.question);
        self.settle(&trial.plan);
        trial.removed.iter().for_each(|index| self.edit(*index).stage = Stage::Leaving);
        Ok(trial.command)
    }

    /// Removes a node that has no pods to move.
    pub fn drop_empty(&mut self, index: usize, reason: DisruptionReason) -> Command {
        let nodes = vec![self.snapshot.nodes[index].clone()];
        self.edit(index).stage = Stage::Leaving;
        Command { reason, nodes, queued: 0, replacements: Vec::new(), moves: Vec::new() }
    }
}

impl Trial {
    pub fn placing_all(self) -> Result<Self, Kept> {
        match self.plan.unplaced.iter().find_map(|group| Some((group.pods.first()?, &group.reason))) {
            Some((pod, reason)) => Err(Kept::NoPlace { pod: pod.id(), reason: reason.clone() }),
            None => Ok(self),
        }
    }
}
