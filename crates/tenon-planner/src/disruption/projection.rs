//! The cluster as it will be after the commands decided so far. Further commands are tried against it, so
//! that no two count on the same room.

use std::{borrow::Borrow, cell::OnceCell, sync::Arc};

use jiff::Timestamp;
use rustc_hash::FxHashSet;
use tenon_api::{DisruptionReason, Resources};

use super::{
    CheckedCommand, Command, DisruptionOptions, KeepReason,
    candidates::drifted_since,
    caps::policies,
    command::BillChange,
    hazards::may_split_neighbours,
    lower_bound::LowerBound,
    rollout,
    settling::{has_long_been_idle, settling_until},
};
use crate::{
    CheckedPlan, Effort, Ledger, NewNode, Node, Options, Plan, Pod, Snapshot, Stage, check::approve,
    ledger::credit_spend, plan::plan_or_unplaced, spot,
};

pub(super) struct Projection<'a> {
    /// Has nothing pending. Nodes keep the indices that they have in the snapshot it came from.
    pub snapshot: Snapshot,
    pub options: &'a DisruptionOptions,
    pub now: Timestamp,
    pub spare_plans_left: usize,
    planner: Options,
    /// The pending pods that have no place, as things stand.
    unplaced: Vec<Arc<Pod>>,
    /// Pools where a consolidation has saved nothing, because kube-scheduler did not use other nodes' room as
    /// planned. Their consolidations count only on replacements, whose room is reserved.
    pools_in_setback: Vec<String>,
    /// A cache of each node with no allocatable. Such a node takes no pods, and still counts for topology and
    /// limits.
    closed: Vec<OnceCell<Arc<Node>>>,
    lower_bound: OnceCell<LowerBound>,
}

/// A plan for the pods of some nodes, not yet checked.
pub(super) struct Trial {
    pub removed: Vec<usize>,
    pub command: Command,
    pub what_if: Snapshot,
    pub plan: Plan,
}

impl<'a> Projection<'a> {
    /// Pending pods, and those of leaving nodes, get their room before any command can count on it.
    pub fn new(snapshot: &Snapshot, options: &'a DisruptionOptions, effort: Effort, now: Timestamp) -> Self {
        let planner = Options { effort, ..options.planner.clone() };
        let pools_in_setback = snapshot
            .pools
            .iter()
            .filter(|pool| rollout::has_been_set_back(&pool.object.rollout().or_default(), snapshot));
        let pools_in_setback = pools_in_setback.map(|pool| pool.name().to_owned()).collect();
        let closed = vec![OnceCell::new(); snapshot.nodes.len()];
        let mut projection = Self {
            snapshot: Snapshot { pending: Vec::new(), ..snapshot.clone() },
            options,
            now,
            spare_plans_left: super::spare::MOST_SPARE_PLANS,
            planner,
            unplaced: Vec::new(),
            pools_in_setback,
            closed,
            lower_bound: OnceCell::new(),
        };
        if !snapshot.pending.is_empty() {
            let plan = plan_or_unplaced(snapshot, &projection.planner);
            projection.apply_plan(&plan);
            projection.unplaced = plan.unplaced.into_iter().flat_map(|group| group.pods).collect();
        }
        spot::close_offerings_on_probation(&mut projection.snapshot, now);
        if !snapshot.spare.is_empty() {
            projection.set_spare_pods(projection.plan_spare_pods(None));
        }
        projection
    }

    /// For the nodes of any pool.
    pub fn lower_bound(&self) -> &LowerBound {
        self.lower_bound.get_or_init(|| LowerBound::new(&self.snapshot.pools))
    }

    pub fn edit(&mut self, index: usize) -> &mut Node {
        self.closed[index].take();
        Arc::make_mut(&mut self.snapshot.nodes[index])
    }

    fn apply_plan(&mut self, plan: &Plan<impl Borrow<NewNode>>) {
        for placement in &plan.existing {
            let node = self.edit(placement.node);
            node.pods.extend(placement.pods.iter().cloned());
            node.nominated = true;
        }
        if plan.new_nodes.is_empty() {
            return;
        }
        let mut ledger = Ledger::new(&self.snapshot);
        for new in plan.new_nodes.iter().map(Borrow::borrow) {
            let Some(pool) = self.snapshot.pool(&new.pool) else { continue };
            let node = Node::planned(&format!("planned-{}", self.snapshot.nodes.len()), &pool.object, new);
            ledger.charge(&new.pool, &new.instance_type, &new.offering);
            self.snapshot.nodes.push(Arc::new(node));
            self.closed.push(OnceCell::new());
        }
        ledger.store_in(&mut self.snapshot);
    }

    /// Makes a node take no more pods.
    pub fn close(&mut self, index: usize) {
        self.edit(index).allocatable = Resources::default();
    }

    /// Whether a node is still free to be removed: no earlier move took it or sends pods to it.
    pub fn is_free(&self, index: usize) -> Result<(), KeepReason> {
        match &self.snapshot.nodes[index] {
            node if node.stage == Stage::Leaving => Err(KeepReason::Leaving),
            node if node.nominated => Err(KeepReason::Nominated),
            _ => Ok(()),
        }
    }

    /// Whether a move may count on a node's room.
    pub fn receives(&self, node: &Node, reason: DisruptionReason, foreign_allowed: bool) -> bool {
        let is_usable = node.stage == Stage::Running && node.ready && !node.is_booked();
        // Pods that go to a drifted node would move twice, and prove nothing about its replacement.
        if reason == DisruptionReason::Drifted {
            return is_usable && drifted_since(node).is_none();
        }
        let pool =
            node.pool().and_then(|name| self.snapshot.pool(name)).filter(|_| !self.options.ignore_delays);
        is_usable
            && (foreign_allowed || node.claim.is_some())
            && pool.is_none_or(|pool| {
                settling_until(node, pool, self.now).is_none() || has_long_been_idle(node, pool, self.now)
            })
    }

    /// The snapshot in which `removed` are leaving, `pending` wait, and only `open` nodes have room.
    pub fn what_if(
        &self,
        removed: &[usize],
        pending: Vec<Arc<Pod>>,
        open: impl Fn(&Node) -> bool,
    ) -> Snapshot {
        let mut what_if = Snapshot { pending, ..self.snapshot.clone() };
        for (node, closed) in what_if.nodes.iter_mut().zip(&self.closed) {
            if node.stage != Stage::Leaving && !open(node) {
                let full = || Arc::new(Node { allocatable: Resources::default(), ..(**node).clone() });
                *node = closed.get_or_init(full).clone();
            }
        }
        for index in removed {
            Arc::make_mut(&mut what_if.nodes[*index]).stage = Stage::Leaving;
        }
        credit_spend(&mut what_if, removed);
        what_if
    }

    /// Plans for the pods of `removed`, some of which may find no place.
    pub fn attempt(&self, removed: &[usize], reason: DisruptionReason) -> Trial {
        let nodes = || removed.iter().map(|index| &self.snapshot.nodes[*index]);
        let pools = nodes().filter_map(|node| self.snapshot.pool(node.pool()?));
        let mut policies = pools.flat_map(|pool| policies(&self.snapshot, &pool.object));
        let foreign_allowed = policies.all(|policy| policy.spec.use_foreign_nodes != Some(false));
        let pods: Vec<_> = nodes().flat_map(|node| node.movable_pods()).map(Pod::as_successor).collect();
        let is_in_setback = reason == DisruptionReason::Underutilized
            && nodes().any(|node| self.pools_in_setback.iter().any(|pool| node.pool() == Some(pool)));
        // Then no existing node is counted on, and the replacements hold every pod. That keeps them the emptiest nodes,
        // which are those that the scheduler prefers.
        let is_self_contained = is_in_setback || may_split_neighbours(&self.snapshot, removed, &pods);
        let what_if = self.what_if(removed, pods, |node| {
            !is_self_contained && self.receives(node, reason, foreign_allowed)
        });
        self.plan_what_if(removed, reason, what_if)
    }

    /// Plans for the pending pods of a [`Self::what_if`] snapshot.
    pub fn plan_what_if(&self, removed: &[usize], reason: DisruptionReason, what_if: Snapshot) -> Trial {
        let plan = if what_if.pending.is_empty() {
            Plan::default()
        } else {
            plan_or_unplaced(&what_if, &self.planner)
        };
        let moves = plan.existing.iter().map(|to| (what_if.nodes[to.node].name.clone(), to.pods.clone()));
        let nodes: Vec<_> = removed.iter().map(|index| self.snapshot.nodes[*index].clone()).collect();
        let command = Command {
            reason,
            bill_change: BillChange::of(&self.snapshot, &nodes, &plan.new_nodes),
            nodes,
            queued: 0,
            replacements: plan.new_nodes.clone(),
            moves: moves.collect(),
        };
        Trial { removed: removed.to_vec(), command, what_if, plan }
    }

    /// Checks a trial's plan and makes it part of the projection.
    pub fn commit(&mut self, trial: Trial) -> Result<CheckedCommand, KeepReason> {
        let Trial { removed, command, what_if, mut plan } = trial;
        // The command's fallbacks may have been narrowed since planning, and what is bought must be what is checked.
        for (planned, replacement) in plan.new_nodes.iter_mut().zip(&command.replacements) {
            planned.requirements.clone_from(&replacement.requirements);
        }
        let plan = if what_if.pending.is_empty() {
            CheckedPlan::default()
        } else {
            // A replacement's room is reserved.
            if plan.new_nodes.is_empty() {
                self.check_none_is_displaced(&what_if)?;
            }
            approve(&what_if, &self.planner, plan)
                .map_err(|violation| KeepReason::Unsafe(violation.to_string()))?
        };
        // The what-if snapshot shares every node, so editing one while it exists would copy that node.
        drop(what_if);
        if !plan.new_nodes.is_empty() {
            credit_spend(&mut self.snapshot, &removed);
        }
        self.apply_plan(&plan);
        removed.iter().for_each(|index| self.edit(*index).stage = Stage::Leaving);

        let mut purchases = plan.new_nodes;
        for (purchase, replacement) in purchases.iter_mut().zip(&command.replacements) {
            // The replacement of a static pool's node was planned for a placeholder.
            if replacement.pods.is_empty() {
                purchase.drop_pods();
            }
        }
        Ok(CheckedCommand::new(command, purchases))
    }

    /// A move can open a place for a pod that has none now, as under a spread, and that place may be the moved pod's.
    fn check_none_is_displaced(&self, what_if: &Snapshot) -> Result<(), KeepReason> {
        if self.unplaced.is_empty() {
            return Ok(());
        }
        let pending = self.unplaced.iter().chain(&what_if.pending).cloned().collect();
        let plan = plan_or_unplaced(&Snapshot { pending, ..what_if.clone() }, &self.planner);
        let moved: FxHashSet<_> = what_if.pending.iter().map(|pod| &pod.uid).collect();
        let displaced = plan.unplaced.iter().find_map(|group| {
            let pod = group.pods.iter().find(|pod| moved.contains(&pod.uid))?;
            Some(KeepReason::NoPlace { pod: pod.id(), reason: group.reason.clone() })
        });
        displaced.map_or(Ok(()), Err)
    }

    /// Removes a node that has no pods to move.
    pub fn drop_empty(&mut self, index: usize, reason: DisruptionReason) -> CheckedCommand {
        let nodes = vec![self.snapshot.nodes[index].clone()];
        let bill_change = BillChange::of(&self.snapshot, &nodes, &[]);
        self.edit(index).stage = Stage::Leaving;
        let command =
            Command { reason, nodes, queued: 0, replacements: Vec::new(), moves: Vec::new(), bill_change };
        CheckedCommand::new(command, Vec::new())
    }
}

impl Trial {
    pub fn placing_all(self) -> Result<Self, KeepReason> {
        match self.plan.unplaced.iter().find_map(|group| Some((group.pods.first()?, &group.reason))) {
            Some((pod, reason)) => Err(KeepReason::NoPlace { pod: pod.id(), reason: reason.clone() }),
            None => Ok(self),
        }
    }
}
