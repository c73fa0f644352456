//! One decision for the whole cluster: empty nodes first, then drifted ones, then consolidation.

use std::{cell::Cell, collections::BTreeMap};

use tenon_api::{
    DisruptionReason,
    DisruptionReason::{Drifted, Empty, Underutilized},
    text,
};

use super::{
    Candidates, CapReason, CheckedCommand, Command, KeepReason,
    candidates::{Candidate, disruption_cost},
    caps::DisruptionCaps,
    consolidate,
    projection::{Projection, Trial},
    replace,
};
use crate::{Effort, Snapshot};

/// The time of one plan grows with the cluster, so a decision gets this number divided by the cluster's size
/// in plans, within the bounds below. The size is the number of pods, and 10 for each node.
const WORK: usize = 8_000_000;
const FEWEST_PLANS: usize = 12;
pub(super) const MOST_PLANS: usize = 48;

#[derive(Clone, Debug, Default)]
pub struct Decision {
    /// They can all run at once, within every budget.
    pub commands: Vec<Command>,
    /// Why each other node of Tenon's stays, by its name.
    pub kept: BTreeMap<String, KeepReason>,
    /// How many successive rounds it takes to try every node.
    pub rounds: usize,
}

/// How many plans a decision may still make.
pub(super) struct Work {
    for_sets: Cell<usize>,
    for_each_reason: usize,
}

impl Work {
    fn new(snapshot: &Snapshot) -> Self {
        let size: usize = snapshot.nodes.iter().map(|node| 10 + node.pods.len()).sum();
        let plans = (WORK / size.max(1)).clamp(FEWEST_PLANS, MOST_PLANS);
        Self { for_sets: Cell::new(plans), for_each_reason: plans }
    }

    pub fn spend_on_sets(&self) -> bool {
        self.for_sets.replace(self.for_sets.get().saturating_sub(1)) > 0
    }
}

pub(super) struct Search<'a> {
    pub projection: Projection<'a>,
    pub caps: DisruptionCaps,
    pub work: Work,
    pub round: usize,
    pub decision: Decision,
}

impl Candidates<'_> {
    /// Searches for commands for some `reasons`. The work is bounded, so on a large cluster each
    /// `round` tries different nodes.
    pub fn decide(&self, reasons: &[DisruptionReason], round: usize) -> Decision {
        let mut search = self.search(Effort::Quick, round);
        let qualifying = |reason| {
            let wanted = self.candidates.iter().filter(move |_| reasons.contains(&reason));
            wanted.filter(move |candidate| candidate.qualifies(reason).is_ok())
        };
        let by_name = |a: &Candidate, b: &Candidate| text::natural_order(&a.node.name, &b.node.name);

        // A drifted node that is empty goes as drifted only if it cannot go as empty.
        let mut empty: Vec<_> = qualifying(Empty).collect();
        let price = |candidate: &Candidate| candidate.node.price.unwrap_or(f64::INFINITY);
        empty.sort_by(|a, b| price(b).total_cmp(&price(a)).then_with(|| by_name(a, b)));
        let mut drifted: Vec<_> = qualifying(Drifted).collect();
        drifted.sort_by(|a, b| {
            let cost = || disruption_cost(a.node).total_cmp(&disruption_cost(b.node));
            a.drifted_since.cmp(&b.drifted_since).then_with(cost).then_with(|| by_name(a, b))
        });
        for (candidates, reason) in [(empty, Empty), (drifted, Drifted)] {
            let (bare, loaded): (Vec<_>, Vec<_>) =
                candidates.into_iter().partition(|candidate| candidate.needs_no_plan());
            for candidate in bare {
                if search.admits(candidate, reason) {
                    let command = search.projection.drop_empty(candidate.index, reason);
                    search.record(command);
                }
            }
            search.one_by_one(loaded, reason);
        }
        search.consolidate(qualifying(Underutilized).collect());

        let mut decision = search.decision;
        for candidate in &self.candidates {
            let kept = candidate.consolidation.clone().err().filter(|_| candidate.drifted_since.is_none());
            decision.kept.entry(candidate.node.name.clone()).or_insert(kept.unwrap_or(KeepReason::NotTried));
        }
        decision.kept.extend(self.guarded.iter().map(|(node, kept)| (node.name.clone(), kept.clone())));
        for node in decision.commands.iter().flat_map(|command| &command.nodes) {
            decision.kept.remove(&node.name);
        }
        decision
    }

    /// What a search would make of one node alone: the command that removes it, or why it stays.
    pub fn explain(&self, node: &str) -> Result<Command, KeepReason> {
        let candidate = self.candidate(node)?;
        let reason = match candidate.consolidation.clone() {
            Ok(Empty) => Empty,
            _ if candidate.drifted_since.is_some() => Drifted,
            other => other?,
        };
        self.search(Effort::Quick, 0).examine(&[candidate], reason).map(CheckedCommand::into_command)
    }

    /// Works out again the commands of an earlier decision. Their replacements may come out differently.
    pub fn validate(&self, commands: &[Command]) -> Vec<Result<CheckedCommand, KeepReason>> {
        let mut search = self.search(Effort::Full, 0);
        commands.iter().map(|command| search.examine(&self.candidates_of(command)?, command.reason)).collect()
    }

    /// Checks, without planning, that the nodes of each command may still go, have gained no pod, and fit in
    /// what the commands before it leave of the caps.
    pub fn confirm(&self, commands: &[CheckedCommand]) -> Vec<Result<(), KeepReason>> {
        // A consolidation that was validated together with these may have started already, and must not block
        // them.
        let mut left = self.caps.without(|limit| *limit == CapReason::Consolidating);
        let confirm =
            |command: &CheckedCommand| self.confirm_within(left.clone(), command).map(|after| left = after);
        commands.iter().map(confirm).collect()
    }

    fn confirm_within(
        &self,
        mut left: DisruptionCaps,
        command: &Command,
    ) -> Result<DisruptionCaps, KeepReason> {
        for (candidate, was) in self.candidates_of(command)?.into_iter().zip(&command.nodes) {
            candidate.qualifies(command.reason)?;
            if candidate.node.movable_pods().any(|pod| was.pods.iter().all(|known| known.uid != pod.uid)) {
                return Err(KeepReason::Nominated);
            }
        }
        let at_once = &command.nodes[..command.nodes.len() - command.queued];
        at_once.iter().try_for_each(|node| left.take(node, command.reason))?;
        Ok(left)
    }

    fn candidates_of(&self, command: &Command) -> Result<Vec<&Candidate<'_>>, KeepReason> {
        command.nodes.iter().map(|node| self.candidate(&node.name)).collect()
    }

    fn search(&self, effort: Effort, round: usize) -> Search<'_> {
        Search {
            projection: Projection::new(self.snapshot, self.options, effort, self.now),
            caps: self.caps.clone(),
            work: Work::new(self.snapshot),
            round,
            decision: Decision { rounds: 1, ..Decision::default() },
        }
    }

    fn candidate(&self, node: &str) -> Result<&Candidate<'_>, KeepReason> {
        self.candidates.iter().find(|candidate| candidate.node.name == node).ok_or_else(|| {
            let guarded = self.guarded.iter().find(|(guarded, _)| guarded.name == node);
            let is_foreign = self.snapshot.nodes.iter().any(|other| other.name == node);
            guarded.map_or(if is_foreign { KeepReason::NoPool } else { KeepReason::Leaving }, |(_, kept)| {
                kept.clone()
            })
        })
    }
}

impl<'a> Search<'a> {
    /// A node keeps the first reason that it is given, since the most pressing kind of disruption is tried
    /// first.
    pub fn keep(&mut self, candidate: &Candidate, kept: KeepReason) {
        self.decision.kept.entry(candidate.node.name.clone()).or_insert(kept);
    }

    pub fn admits(&mut self, candidate: &Candidate, reason: DisruptionReason) -> bool {
        let verdict =
            self.projection.is_free(candidate.index).and_then(|()| self.caps.admits(candidate.node, reason));
        let verdict = verdict.and_then(|()| self.check_buffers(candidate, reason));
        verdict.map_err(|kept| self.keep(candidate, kept)).is_ok()
    }

    /// A node that a CapacityBuffer needs is not empty.
    fn check_buffers(&mut self, candidate: &Candidate, reason: DisruptionReason) -> Result<(), KeepReason> {
        if reason == Empty { self.projection.move_spare_pods_off(candidate.index) } else { Ok(()) }
    }

    fn record(&mut self, command: CheckedCommand) {
        command.nodes.iter().for_each(|node| self.caps.spend(node, command.reason));
        self.decision.commands.push(command.into_command());
    }

    pub fn accept(&mut self, trial: Trial) -> bool {
        let names: Vec<_> = trial.command.nodes.iter().map(|node| node.name.clone()).collect();
        match self.projection.commit(trial) {
            Ok(command) => self.record(command),
            Err(kept) => {
                self.decision.kept.extend(names.into_iter().map(|name| (name, kept.clone())));
                return false;
            }
        }
        true
    }

    fn try_set(&self, set: &[&Candidate], reason: DisruptionReason) -> Result<Trial, KeepReason> {
        let indices: Vec<_> = set.iter().map(|candidate| candidate.index).collect();
        match (reason, set) {
            (Drifted, [only]) => replace::drifted(&self.projection, only.index, only.pool),
            (Drifted, _) => self.projection.attempt(&indices, Drifted).placing_all(),
            (Underutilized, _) => consolidate::evaluate(&self.projection, &indices).map(|(_, trial)| trial),
            // An "empty" node may have pods whose disruption cost is zero. If they fit on no other node,
            // provisioning would buy one for them, so it stays.
            (Empty, _) => {
                let trial = self.projection.attempt(&indices, Empty);
                match trial.plan.new_nodes.iter().find_map(|new| new.pods.first()) {
                    Some(pod) => {
                        Err(KeepReason::NoPlace { pod: pod.id(), reason: "no other node has room".into() })
                    }
                    None => Ok(trial),
                }
            }
        }
    }

    fn examine(
        &mut self,
        set: &[&Candidate],
        reason: DisruptionReason,
    ) -> Result<CheckedCommand, KeepReason> {
        for candidate in set {
            candidate.qualifies(reason)?;
            self.projection.is_free(candidate.index)?;
            self.check_buffers(candidate, reason)?;
        }
        let mut left = self.caps.clone();
        let queued = left.take_all(set.iter().map(|candidate| candidate.node), reason)?;
        let command = match set {
            [only] if only.needs_no_plan() && reason != Underutilized => {
                self.projection.drop_empty(only.index, reason)
            }
            _ => self.projection.commit(self.try_set(set, reason)?)?,
        };
        self.caps = left;
        Ok(command.with_queued(queued))
    }

    /// Tries this round's share of the candidates, each alone.
    pub fn one_by_one(&mut self, mut candidates: Vec<&Candidate>, reason: DisruptionReason) {
        candidates.retain(|candidate| self.admits(candidate, reason));
        let share = self.work.for_each_reason;
        let rounds = candidates.len().div_ceil(share).max(1);
        self.decision.rounds = self.decision.rounds.max(rounds);
        for candidate in candidates.iter().skip(self.round % rounds * share).take(share) {
            if self.admits(candidate, reason) {
                match self.try_set(&[candidate], reason) {
                    Ok(trial) => drop(self.accept(trial)),
                    Err(kept) => self.keep(candidate, kept),
                }
            }
        }
        // If a cap has run out meanwhile, that is a better reason for the untried nodes than `NotTried`.
        candidates.iter().for_each(|candidate| _ = self.admits(candidate, reason));
    }
}
