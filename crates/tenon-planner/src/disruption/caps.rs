//! How many more nodes each pool may give up now, and what says so.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use rustc_hash::FxHashSet;
use tenon_api::{
    DisruptionPolicy, DisruptionReason,
    DisruptionReason::{Drifted, Empty, Underutilized},
    NodePool, Stored,
    names::{annotation, condition},
};

use super::{CapReason, DisruptionOptions, KeepReason, rollout};
use crate::{Node, Pool, Snapshot, Stage};

/// A machine that takes longer than this to be deleted stops holding up the others.
const LONGEST_DELETION: SignedDuration = SignedDuration::from_mins(5);
/// A drifted node that takes longer than this to drain stops holding up its pool's consolidation.
const LONGEST_DRAIN: SignedDuration = SignedDuration::from_mins(10);

/// The most nodes that are repacked together under a budget too small to disrupt them all at once.
pub(super) const LONGEST_QUEUE: usize = 4;

#[derive(Clone, Debug, PartialEq)]
struct Cap {
    /// `None` is the whole cluster.
    pool: Option<String>,
    reasons: Vec<DisruptionReason>,
    left: usize,
    limit: CapReason,
    /// Removing a node that needs no replacement and moves no pod risks nothing that this cap is for.
    spares_empty: bool,
}

/// Every cap in force. The most telling comes first.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct DisruptionCaps(Vec<Cap>);

pub(super) fn policies<'a>(
    snapshot: &'a Snapshot,
    pool: &'a NodePool,
) -> impl Iterator<Item = &'a Arc<DisruptionPolicy>> {
    snapshot.policies.iter().filter(move |policy| policy.spec.node_pools.selects(pool))
}

/// The snapshot's holds on a pool, and a rollout record that cannot be read: that may have had a halt.
pub(super) fn holds(pool: &Pool) -> impl Iterator<Item = CapReason> {
    let damaged = match pool.object.rollout() {
        Stored::Absent | Stored::Valid(_) => None,
        Stored::Unreadable(error) => Some(CapReason::Unreadable {
            object: format!("the annotation {} of NodePool {}", annotation::ROLLOUT, pool.name()),
            problem: format!("{error}; remove it to go on"),
        }),
    };
    damaged.into_iter().chain(pool.disruption_blocks.iter().cloned())
}

pub(super) fn name_of(policy: &DisruptionPolicy) -> String {
    policy.metadata.name.clone().unwrap_or_default()
}

impl Cap {
    fn binds(&self, node: &Node, reason: DisruptionReason) -> bool {
        self.reasons.contains(&reason)
            && self.pool.as_deref().is_none_or(|pool| node.pool() == Some(pool))
            && !(self.spares_empty && node.movable_pods().next().is_none())
    }
}

impl DisruptionCaps {
    pub fn new(snapshot: &Snapshot, rules: &DisruptionOptions, now: Timestamp) -> Self {
        let mut caps = Self::default();
        if rules.ignore_delays {
            return caps;
        }
        let is_gone = |node: &Node| {
            let since =
                node.claim.as_ref().and_then(|c| c.conditions().true_since(condition::INSTANCE_TERMINATING));
            since.is_some_and(|since| now.duration_since(since) > LONGEST_DELETION)
        };
        let mut by_pool = BTreeMap::<&str, Vec<&Node>>::new();
        for node in snapshot.nodes.iter().filter(|node| !node.stage.is_starting() && !is_gone(node)) {
            let never_ran = node.stage == Stage::Leaving
                && !node
                    .claim
                    .as_ref()
                    .is_some_and(|claim| claim.conditions().is_true(condition::INITIALIZED));
            if let Some(pool) = node.pool().filter(|_| !never_ran) {
                by_pool.entry(pool).or_default().push(node);
            }
        }
        for pool in &snapshot.pools {
            let nodes = by_pool.get(pool.name()).map_or(&[][..], Vec::as_slice);
            caps.add_holds(pool);
            caps.add_pool(snapshot, &pool.object, nodes, now);
        }
        if let Some(most) = rules.max_disrupted_nodes {
            let leaving = by_pool.values().flatten().filter(|node| node.stage == Stage::Leaving).count();
            let (reasons, left) = (vec![Empty, Drifted, Underutilized], most.saturating_sub(leaving));
            caps.0.push(Cap {
                pool: None,
                reasons,
                left,
                limit: CapReason::Cluster(most),
                spares_empty: false,
            });
        }
        caps
    }

    fn add_holds(&mut self, pool: &Pool) {
        for limit in holds(pool).chain(pool.catalog.prices_are_guessed.then_some(CapReason::GuessedPrices)) {
            let reasons = match limit {
                CapReason::GuessedPrices => vec![Underutilized],
                CapReason::BackingOff { .. } => vec![Drifted, Underutilized],
                _ => vec![Empty, Drifted, Underutilized],
            };
            let spares_empty = matches!(limit, CapReason::BackingOff { .. }) && !pool.object.is_static();
            self.0.push(Cap { pool: Some(pool.name().to_owned()), reasons, left: 0, limit, spares_empty });
        }
    }

    fn add_pool(&mut self, snapshot: &Snapshot, pool: &NodePool, nodes: &[&Node], now: Timestamp) {
        let mut add = |reasons: &[DisruptionReason], left: usize, limit: CapReason| {
            let spares_empty =
                matches!(limit, CapReason::SlowStart | CapReason::Hourly { .. }) && !pool.is_static();
            self.0.push(Cap {
                pool: Some(pool.name().to_owned()),
                reasons: reasons.to_vec(),
                left,
                limit,
                spares_empty,
            });
        };
        let those = |applies: &dyn Fn(DisruptionReason) -> bool| -> Vec<_> {
            [Empty, Drifted, Underutilized].into_iter().filter(|reason| applies(*reason)).collect()
        };
        let all = those(&|_| true);
        let rollout = pool.rollout().or_default();
        let leaving = || nodes.iter().filter(|node| node.stage == Stage::Leaving);
        let marked = |reason| {
            leaving().filter(move |node| node.disruption().is_some_and(|mark| mark.reason == reason))
        };
        let unrecorded = |reason| {
            marked(reason)
                .map(|node| node.claim_name())
                .filter(|claim| !rollout::has_recorded(&rollout, claim))
        };
        let rolling: Vec<_> = rollout.moves.keys().map(String::as_str).chain(unrecorded(Drifted)).collect();
        let mut awaits_canaries = false;

        if let Some(halt) = rollout.halt(now) {
            add(
                &[Drifted, Underutilized],
                0,
                CapReason::Halted { cause: halt.message.clone(), until: halt.until },
            );
        }
        for policy in policies(snapshot, pool) {
            let (spec, name) = (&policy.spec, || name_of(policy));
            if spec.paused {
                add(&all, 0, CapReason::Paused(name()));
            }
            for reason in &all {
                let windows = spec.windows.iter().filter(|window| window.applies_to(*reason));
                match windows.map(|window| window.is_open(now)).collect::<Result<Vec<_>, _>>() {
                    Ok(open) if open.is_empty() || open.contains(&true) => {}
                    Ok(_) => add(&[*reason], 0, CapReason::Window(name())),
                    Err(problem) => {
                        let object = format!("a window of DisruptionPolicy {}", name());
                        add(&[*reason], 0, CapReason::Unreadable { object, problem });
                    }
                }
            }
            if let Some(most) = spec.max_nodes_per_hour.map(|most| usize::try_from(most).unwrap_or(0)) {
                let marked = unrecorded(Drifted).chain(unrecorded(Underutilized)).count();
                let used = rollout::drained_in_last_hour(&rollout, now) + marked;
                add(
                    &[Drifted, Underutilized],
                    most.saturating_sub(used),
                    CapReason::Hourly { policy: name(), most },
                );
            }
            if let Some(canary) = &spec.canary {
                let first = usize::try_from(canary.nodes).unwrap_or(0);
                if rollout.replaced < first {
                    awaits_canaries = true;
                    add(
                        &[Drifted],
                        (first - rollout.replaced).saturating_sub(rolling.len()),
                        CapReason::Canary(name()),
                    );
                } else if let Some(until) = rollout::soaks_until(&rollout, first, canary.soak.duration(), now)
                {
                    add(&[Drifted, Underutilized], 0, CapReason::Soak { policy: name(), until });
                }
            }
        }

        // A replacement must not raise the budget while the node that it replaces still counts.
        let outgoing: FxHashSet<&str> = leaving().map(|node| node.claim_name()).collect();
        let is_extra = |node: &Node| {
            let replaces = || node.claim.iter().flat_map(|claim| claim.plan().replaces);
            !outgoing.is_empty() && replaces().any(|old| outgoing.contains(old.as_str()))
        };
        let total = nodes.iter().filter(|node| !is_extra(node)).count();
        let down = nodes.iter().filter(|node| node.stage == Stage::Leaving || !node.ready).count();
        // A node that is gone uses the budget until its pods are Ready again.
        let recovering = rollout.moves.keys().filter(|claim| !outgoing.contains(claim.as_str())).count();
        for (index, budget) in pool.spec.disruption.budgets.iter().enumerate() {
            let reasons = those(&|reason| budget.applies_to(reason));
            match budget.is_active(now).and_then(|active| Ok(active.then_some(budget.allowance(total)?))) {
                Ok(None) => {}
                Ok(Some(most)) => {
                    let limit = CapReason::Budget {
                        pool: pool.name().to_owned(),
                        index,
                        nodes: budget.nodes.clone(),
                    };
                    add(&reasons, most.saturating_sub(down), limit.clone());
                    if recovering > 0 && budget.applies_to(Drifted) {
                        add(&[Drifted], most.saturating_sub(down + recovering), limit);
                    }
                }
                Err(error) => {
                    let object = format!("spec.disruption.budgets[{index}] of NodePool {}", pool.name());
                    add(&all, 0, CapReason::Unreadable { object, problem: error.to_string() });
                }
            }
        }

        add(&[Drifted], rollout::max_in_flight(&rollout).saturating_sub(rolling.len()), CapReason::SlowStart);
        // A pod can hold a drain for ever. Consolidation would launch what the canaries have yet to prove.
        let is_stalled = |node: &Node| {
            let since = node.claim.as_ref().and_then(|claim| claim.deleted_at());
            !awaits_canaries && since.is_some_and(|since| now.duration_since(since) > LONGEST_DRAIN)
        };
        let stalled: FxHashSet<_> =
            leaving().filter(|node| is_stalled(node)).map(|node| node.claim_name()).collect();
        if rolling.iter().any(|claim| !stalled.contains(claim)) {
            add(&[Underutilized], 0, CapReason::RollingOut);
        }
        if let Some(limit) = rollout::consolidation_cap(&rollout, now) {
            add(&[Underutilized], 0, limit);
        }
    }

    /// Whether one more node may go.
    pub fn admits(&self, node: &Node, reason: DisruptionReason) -> Result<(), KeepReason> {
        match self.0.iter().find(|cap| cap.left == 0 && cap.binds(node, reason)) {
            Some(cap) => Err(KeepReason::Limited { reason, limit: cap.limit.clone() }),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, node: &Node, reason: DisruptionReason) -> Result<(), KeepReason> {
        self.admits(node, reason)?;
        self.spend(node, reason);
        Ok(())
    }

    pub fn spend(&mut self, node: &Node, reason: DisruptionReason) {
        for cap in self.0.iter_mut().filter(|cap| cap.pool.as_deref().is_none_or(|p| node.pool() == Some(p)))
        {
            // A leaving node counts against each budget, whichever reasons that budget is about.
            if cap.binds(node, reason) || matches!(cap.limit, CapReason::Budget { .. }) {
                cap.left = cap.left.saturating_sub(1);
            }
        }
        if reason == Drifted {
            let pool = node.pool().map(str::to_owned);
            let cap = Cap {
                pool,
                reasons: vec![Underutilized],
                left: 0,
                limit: CapReason::RollingOut,
                spares_empty: false,
            };
            if !self.0.contains(&cap) {
                self.0.push(cap);
            }
        }
    }

    /// Takes a command's nodes, and returns how many of them must queue for a pool's budget.
    pub fn take_all<'a>(
        &mut self,
        nodes: impl ExactSizeIterator<Item = &'a Arc<Node>>,
        reason: DisruptionReason,
    ) -> Result<usize, KeepReason> {
        let may_queue = reason == Underutilized && nodes.len() <= LONGEST_QUEUE;
        let (mut left, mut queued) = (self.clone(), 0);
        let mut unbudgeted = self.without(|limit| matches!(limit, CapReason::Budget { .. }));
        for node in nodes {
            self.admits(node, reason)?;
            unbudgeted.take(node, reason)?;
            match left.admits(node, reason) {
                Err(kept) if !may_queue => return Err(kept),
                Ok(()) if queued == 0 => {}
                _ => queued += 1,
            }
            left.spend(node, reason);
        }
        *self = left;
        Ok(queued)
    }

    pub fn without(&self, is_dropped: impl Fn(&CapReason) -> bool) -> Self {
        Self(self.0.iter().filter(|cap| !is_dropped(&cap.limit)).cloned().collect())
    }
}
