//! The caps on one pool, with one function for each policy.

use jiff::{SignedDuration, Timestamp};
use rustc_hash::FxHashSet;
use tenon_api::{
    DisruptionPolicy, DisruptionReason,
    DisruptionReason::{Drifted, Empty, Underutilized},
    RolloutRecord,
};

use super::{Cap, disruption_blocks, name_of, policies};
use crate::{
    Node, Pool, Snapshot, Stage,
    disruption::{CapReason, rollout},
};

/// A pod can block a drain for ever, so consolidation stops waiting for a drifted node after this long.
const LONGEST_DRAIN: SignedDuration = SignedDuration::from_mins(10);
const ALL: [DisruptionReason; 3] = [Empty, Drifted, Underutilized];

/// The order matters: a kept node is explained by the first cap that is used up. `nodes` are those that count
/// towards the pool's budgets.
pub(super) fn caps(snapshot: &Snapshot, pool: &Pool, nodes: &[&Node], now: Timestamp) -> Vec<Cap> {
    let record = pool.object.rollout().or_default();
    let mut builder = Builder { pool, nodes, record: &record, now, caps: Vec::new() };
    builder.blocks();
    builder.halt();
    for policy in policies(snapshot, &pool.object) {
        builder.pause(policy);
        builder.windows(policy);
        builder.hourly_rate(policy);
        builder.canary(policy);
    }
    builder.budgets();
    builder.slow_start();
    builder.drift_before_consolidation(snapshot);
    builder.consolidation_backoff();
    builder.caps
}

struct Builder<'a> {
    pool: &'a Pool,
    nodes: &'a [&'a Node],
    record: &'a RolloutRecord,
    now: Timestamp,
    caps: Vec<Cap>,
}

impl<'a> Builder<'a> {
    fn add(&mut self, reasons: &[DisruptionReason], left: usize, limit: CapReason) {
        // These protect pods from bad replacements and from churn. An empty node has no pods, and gets a
        // replacement only in a static pool.
        let exempts_empty = !self.pool.object.is_static()
            && matches!(
                limit,
                CapReason::SlowStart | CapReason::Hourly { .. } | CapReason::BackingOff { .. }
            );
        let pool = Some(self.pool.name().to_owned());
        self.caps.push(Cap { pool, reasons: reasons.to_vec(), left, limit, exempts_empty });
    }

    fn leaving(&self) -> impl Iterator<Item = &'a Node> + use<'a> {
        self.nodes.iter().copied().filter(|node| node.stage == Stage::Leaving)
    }

    /// The claims that a command has chosen for `reason`, and that the rollout record does not have yet.
    fn unrecorded(&self, reason: DisruptionReason) -> impl Iterator<Item = &'a str> + use<'a> {
        let record = self.record;
        let chosen =
            self.leaving().filter(move |node| node.disruption().is_some_and(|it| it.reason == reason));
        chosen.map(Node::claim_name).filter(move |claim| !rollout::has_recorded(record, claim))
    }

    /// The drifted claims that have been chosen, and whose pods are not Ready again yet.
    fn in_flight(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.record.moves.keys().map(String::as_str).chain(self.unrecorded(Drifted))
    }

    /// How many of a policy's canaries have not been replaced yet.
    fn canaries_left(&self, policy: &DisruptionPolicy) -> usize {
        let canaries = policy.spec.canary.as_ref().and_then(|canary| usize::try_from(canary.nodes).ok());
        canaries.unwrap_or(0).saturating_sub(self.record.proven())
    }

    fn blocks(&mut self) {
        let guessed = self.pool.catalog.prices_are_guessed.then_some(CapReason::GuessedPrices);
        for limit in disruption_blocks(self.pool).chain(guessed) {
            let reasons: &[_] = match limit {
                CapReason::GuessedPrices => &[Underutilized],
                CapReason::BackingOff { .. } => &[Drifted, Underutilized],
                _ => &ALL,
            };
            self.add(reasons, 0, limit);
        }
    }

    fn halt(&mut self) {
        if let Some(halt) = self.record.halt(self.now) {
            let limit = CapReason::Halted { cause: halt.message.clone(), until: halt.until };
            self.add(&[Drifted, Underutilized], 0, limit);
        }
    }

    fn pause(&mut self, policy: &DisruptionPolicy) {
        if policy.spec.paused {
            self.add(&ALL, 0, CapReason::Paused(name_of(policy)));
        }
    }

    fn windows(&mut self, policy: &DisruptionPolicy) {
        for reason in ALL {
            let windows = policy.spec.windows.iter().filter(|window| window.applies_to(reason));
            match windows.clone().map(|window| window.is_open(self.now)).collect::<Result<Vec<_>, _>>() {
                Ok(open) if open.is_empty() || open.contains(&true) => {}
                Ok(_) => {
                    let opens = windows.filter_map(|window| window.next_opening(self.now)).min();
                    self.add(&[reason], 0, CapReason::Window { policy: name_of(policy), opens });
                }
                Err(problem) => {
                    let object = format!("a window of DisruptionPolicy {}", name_of(policy));
                    self.add(&[reason], 0, CapReason::Unreadable { object, problem });
                }
            }
        }
    }

    fn hourly_rate(&mut self, policy: &DisruptionPolicy) {
        let Some(most) = policy.spec.max_nodes_per_hour else { return };
        let most = usize::try_from(most).unwrap_or(0);
        let chosen = self.unrecorded(Drifted).chain(self.unrecorded(Underutilized)).count();
        let used = rollout::drained_in_last_hour(self.record, self.now) + chosen;
        let limit = CapReason::Hourly { policy: name_of(policy), most };
        self.add(&[Drifted, Underutilized], most.saturating_sub(used), limit);
    }

    fn canary(&mut self, policy: &DisruptionPolicy) {
        let Some(canary) = &policy.spec.canary else { return };
        let (canaries, left) = (usize::try_from(canary.nodes).unwrap_or(0), self.canaries_left(policy));
        if left > 0 {
            self.add(
                &[Drifted],
                left.saturating_sub(self.in_flight().count()),
                CapReason::Canary(name_of(policy)),
            );
        } else if let Some(until) =
            rollout::soaks_until(self.record, canaries, canary.soak.duration(), self.now)
        {
            self.add(&[Drifted, Underutilized], 0, CapReason::Soak { policy: name_of(policy), until });
        }
    }

    /// The pool's `spec.disruption.budgets`.
    fn budgets(&mut self) {
        let (pool, outgoing) = (self.pool, self.leaving().map(Node::claim_name).collect::<FxHashSet<_>>());
        // A percentage is of the pool's nodes, in which a node and its replacement count as one.
        let is_extra = |node: &Node| {
            let replaces = || node.claim.iter().flat_map(|claim| claim.plan().replaces);
            !outgoing.is_empty() && replaces().any(|old| outgoing.contains(old.as_str()))
        };
        let total = self.nodes.iter().filter(|node| !is_extra(node)).count();
        let down = self.nodes.iter().filter(|node| node.stage == Stage::Leaving || !node.ready).count();
        // A drifted node that is gone still uses the budget for drift until its pods are Ready again.
        let recovering = self.record.moves.keys().filter(|claim| !outgoing.contains(claim.as_str())).count();

        for (index, budget) in pool.object.spec.disruption.budgets.iter().enumerate() {
            match budget.is_active(self.now).and_then(|active| Ok(active.then_some(budget.allowance(total)?)))
            {
                Ok(None) => {}
                Ok(Some(most)) => {
                    let reasons: Vec<_> =
                        ALL.into_iter().filter(|reason| budget.applies_to(*reason)).collect();
                    let limit = CapReason::Budget {
                        pool: pool.name().to_owned(),
                        index,
                        nodes: budget.nodes.clone(),
                    };
                    self.add(&reasons, most.saturating_sub(down), limit.clone());
                    if recovering > 0 && budget.applies_to(Drifted) {
                        self.add(&[Drifted], most.saturating_sub(down + recovering), limit);
                    }
                }
                Err(error) => {
                    let object = format!("spec.disruption.budgets[{index}] of NodePool {}", pool.name());
                    self.add(&ALL, 0, CapReason::Unreadable { object, problem: error.to_string() });
                }
            }
        }
    }

    fn slow_start(&mut self) {
        let left = rollout::max_in_flight(self.record).saturating_sub(self.in_flight().count());
        self.add(&[Drifted], left, CapReason::SlowStart);
    }

    /// Consolidation waits for a rollout, but not for a stalled drain. While there are canaries it waits even for
    /// that, because it would launch nodes of the revision that they are still testing.
    fn drift_before_consolidation(&mut self, snapshot: &Snapshot) {
        let awaits_canaries =
            policies(snapshot, &self.pool.object).any(|policy| self.canaries_left(policy) > 0);
        let is_stalled = |node: &&Node| {
            let since = node.claim.as_ref().and_then(|claim| claim.deleted_at());
            !awaits_canaries && since.is_some_and(|since| self.now.duration_since(since) > LONGEST_DRAIN)
        };
        let stalled: FxHashSet<_> = self.leaving().filter(is_stalled).map(Node::claim_name).collect();
        if self.in_flight().any(|claim| !stalled.contains(claim)) {
            self.add(&[Underutilized], 0, CapReason::RollingOut);
        }
    }

    fn consolidation_backoff(&mut self) {
        if let Some(limit) = rollout::consolidation_cap(self.record, self.now) {
            self.add(&[Underutilized], 0, limit);
        }
    }
}
