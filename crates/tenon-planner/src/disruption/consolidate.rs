//! The search for sets of nodes whose pods can run for less.
//!
//! It only proposes sets. The planner repacks each one's pods into the room on other nodes and any
//! number of new ones, so deleting, replacing, merging and splitting are all the same move.

use std::{collections::BTreeMap, sync::Arc};

use tenon_api::{DisruptionReason::Underutilized, Resources, text};

use super::{
    KeepReason,
    candidates::{Candidate, disruption_cost},
    caps::LONGEST_QUEUE,
    decide::{MOST_PLANS, Search},
    hazards,
    lower_bound::LowerBound,
    price::{self, is_spot},
    projection::{Projection, Trial},
};
use crate::Node;

/// Bounds a set, because its nodes drain one at a time while all of its replacements are already paid for.
const LARGEST_SET: usize = 32;
/// Pairs are drawn from this many of the most wasteful nodes.
const MIXED_AMONG: usize = 6;
/// A queued node still takes pods, which then move twice. So a set with queued nodes must exceed the least
/// saving by this share of it.
const QUEUE_PREMIUM: f64 = 0.5;

struct Ranked<'a> {
    candidate: &'a Candidate<'a>,
    /// How far its price exceeds the lower bound for its pods, for each unit of disruption cost.
    waste: f64,
}

/// Plans for the pods of a set of nodes. The number is how far the saving exceeds the minimum saving, in USD an
/// hour.
pub(super) fn evaluate(projection: &Projection, set: &[usize]) -> Result<(f64, Trial), KeepReason> {
    let mut trial = projection.attempt(set, Underutilized).placing_all()?;
    let surplus = price::judge(projection, &mut trial.command)?;
    hazards::check_disks(&projection.snapshot, set)?;
    Ok((surplus, trial))
}

fn better(best: (f64, Trial), next: (f64, Trial)) -> (f64, Trial) {
    if next.0 > best.0 + price::PRICE_EPSILON { next } else { best }
}

/// The set less each node that would be replaced by one of its own size, if there is any.
fn without_same_size(trial: &Trial) -> Option<Vec<usize>> {
    let (mut set, mut nodes) = (trial.removed.clone(), trial.command.nodes.clone());
    for choice in trial.command.replacements.iter().map(|new| new.choice()) {
        let is_same_size = |node: &Arc<Node>| {
            node.choice().is_some_and(|old| {
                old.instance_type == choice.instance_type && old.capacity_type == choice.capacity_type
            })
        };
        if let Some(place) = nodes.iter().rposition(is_same_size) {
            nodes.remove(place);
            set.remove(place);
        }
    }
    (!set.is_empty() && set != trial.removed).then_some(set)
}

impl<'a> Search<'a> {
    pub(super) fn consolidate(&mut self, candidates: Vec<&'a Candidate<'a>>) {
        let mut ranked = self.rank(candidates);
        // Sets come first, for as long as one of them saves enough: a set can save more than any single node.
        loop {
            ranked.retain(|entry| self.admits(entry.candidate, Underutilized));
            let sets = self.sets(&ranked);
            let leading =
                ranked.first().filter(|_| !sets.is_empty()).map(|entry| vec![entry.candidate.index]);
            let tried = leading.into_iter().chain(sets).filter(|_| self.work.spend_on_sets());
            let tried: Vec<_> = tried.collect();
            let found = tried.iter().filter_map(|set| evaluate(&self.projection, set).ok());
            let Some(best) = found.reduce(better) else { break };
            let trimmed = without_same_size(&best.1).and_then(|set| evaluate(&self.projection, &set).ok());
            if !self.accept(trimmed.into_iter().fold(best, better).1) {
                break;
            }
        }

        let all: Vec<_> = ranked.iter().map(|entry| entry.candidate).collect();
        let rooms = self.rooms();
        ranked.retain(|entry| {
            self.admits(entry.candidate, Underutilized) && {
                let verdict = self.could_save(entry.candidate, &rooms);
                verdict.map_err(|kept| self.keep(entry.candidate, kept)).is_ok()
            }
        });
        self.one_by_one(ranked.iter().map(|entry| entry.candidate).collect(), Underutilized);
        if self.decision.commands.is_empty() {
            self.queue_up(&all);
        }
    }

    /// When the budget is too small for any set that saves enough, a few nodes are still repacked together,
    /// and disrupted one after another.
    fn queue_up(&mut self, ranked: &[&Candidate]) {
        let mut by_pool = BTreeMap::<_, Vec<&Candidate>>::new();
        for candidate in ranked {
            by_pool.entry((candidate.pool.name(), is_spot(candidate.node))).or_default().push(candidate);
        }
        let mut found = Vec::new();
        for few in by_pool.values().map(|group| &group[..group.len().min(LONGEST_QUEUE + 1)]) {
            // Each bit of a mask picks one of the few.
            for mask in 3_usize..1 << few.len() {
                let set: Vec<_> =
                    (0..few.len()).filter(|bit| (mask >> bit) & 1 == 1).map(|bit| few[bit]).collect();
                let queued =
                    self.caps.clone().take_all(set.iter().map(|candidate| candidate.node), Underutilized);
                if let Ok(queued @ 1..) = queued
                    && self.work.spend_on_sets()
                {
                    let indices: Vec<_> = set.iter().map(|candidate| candidate.index).collect();
                    if let Ok((surplus, mut trial)) = evaluate(&self.projection, &indices) {
                        trial.command.queued = queued;
                        let least = trial.command.savings() - surplus;
                        found.push((surplus - QUEUE_PREMIUM * least, trial));
                    }
                }
            }
        }
        if let Some((_, best)) = found.into_iter().filter(|(surplus, _)| *surplus >= 0.0).reduce(better) {
            self.accept(best);
        }
    }

    /// The emptiest, least disruptive node comes first. Names only break ties.
    fn rank(&mut self, mut candidates: Vec<&'a Candidate<'a>>) -> Vec<Ranked<'a>> {
        candidates.retain(|candidate| self.admits(candidate, Underutilized));
        let mut bounds = BTreeMap::new();
        let mut ranked = Vec::new();
        for candidate in candidates {
            let Some(price) = candidate.node.price else {
                let size =
                    candidate.node.choice().map_or_else(|| "its size".into(), |choice| choice.to_string());
                self.keep(candidate, KeepReason::NoPrice(size));
                continue;
            };
            let bound =
                bounds.entry(candidate.pool.name()).or_insert_with(|| LowerBound::new([candidate.pool]));
            let waste = (price - bound.of(&candidate.node.load())) / disruption_cost(candidate.node);
            ranked.push(Ranked { candidate, waste });
        }
        ranked.sort_by(|a, b| {
            b.waste
                .total_cmp(&a.waste)
                .then_with(|| text::natural_order(&a.candidate.node.name, &b.candidate.node.name))
        });
        ranked
    }

    /// Sets of two or more nodes that the budgets allow together, the most promising first.
    fn sets(&self, ranked: &[Ranked]) -> Vec<Vec<usize>> {
        // One pool's nodes repack well together, and spot nodes may not be replaceable at all.
        let mut groups = BTreeMap::<_, Vec<&Candidate>>::new();
        for entry in ranked {
            let group = (entry.candidate.pool.name(), is_spot(entry.candidate.node));
            groups.entry(group).or_default().push(entry.candidate);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        if groups.len() > 1 {
            groups.insert(0, ranked.iter().map(|entry| entry.candidate).collect());
        }
        let turn = self.round % groups.len().max(1);
        groups.rotate_left(turn);
        groups.retain(|group| group.len() > 1);
        // No search gets to more groups than this. The rotation gives the others their turn.
        groups.truncate(MOST_PLANS);

        let (mut prefixes, mut mixed) = (Vec::new(), Vec::new());
        for group in &groups {
            let mut left = self.caps.clone();
            let allowed = group.iter().filter(|candidate| left.take(candidate.node, Underutilized).is_ok());
            let longest: Vec<_> = allowed.take(LARGEST_SET).map(|candidate| candidate.index).collect();
            let lengths = std::iter::successors(Some(longest.len()), |length| Some(length * 2 / 3));
            prefixes
                .extend(lengths.take_while(|length| *length >= 2).map(|length| longest[..length].to_vec()));

            let few = &group[..group.len().min(MIXED_AMONG)];
            for (second, b) in few.iter().enumerate().skip(2) {
                for a in &few[..second] {
                    let mut left = self.caps.clone();
                    if [a, b].iter().all(|candidate| left.take(candidate.node, Underutilized).is_ok()) {
                        mixed.push(vec![a.index, b.index]);
                    }
                }
            }
        }
        let mut sets: Vec<Vec<usize>> = Vec::new();
        for set in prefixes.into_iter().chain(mixed) {
            if !sets.contains(&set) {
                sets.push(set);
            }
        }
        sets
    }

    /// The free room of the nodes that could take pods. A room that fits inside two others is left out, as it
    /// adds nothing. One other would not do, because it may be the room of the node that is to go.
    fn rooms(&self) -> Vec<(usize, Resources)> {
        let open = self.projection.snapshot.nodes.iter().enumerate();
        let open = open.filter(|(_, node)| self.projection.receives(node, Underutilized, true));
        let free = |node: &Node| node.room().resources().clone();
        let mut all: Vec<_> =
            open.map(|(index, node)| (index, free(node))).filter(|(_, free)| free.pods > 0).collect();
        all.sort_by_key(|(_, free)| std::cmp::Reverse((free.cpu, free.memory)));
        let mut best: Vec<(usize, Resources)> = Vec::new();
        for (index, mut free) in all {
            // Any node with a free slot might take one pod, so slots do not tell rooms apart.
            free.pods = i64::MAX;
            if best.iter().filter(|(_, other)| free.fits_in(other)).nth(1).is_none() {
                best.push((index, free));
            }
        }
        best
    }

    /// Rules out, without planning, a node whose pods cannot run for less.
    fn could_save(&self, candidate: &Candidate, rooms: &[(usize, Resources)]) -> Result<(), KeepReason> {
        // The bound is on list prices, and an idle commitment can make a replacement free.
        if self.projection.snapshot.commitments.has_any() {
            return Ok(());
        }
        let others = || rooms.iter().filter(|(index, _)| *index != candidate.index);
        let requests = candidate.node.movable_pods().map(|pod| &pod.shape.requests);
        let need_new_nodes: Resources =
            requests.filter(|asked| !others().any(|(_, free)| asked.fits_in(free))).sum();
        let (price, least) =
            (candidate.node.price.unwrap_or(0.0), self.projection.lower_bound().of(&need_new_nodes));
        let least_saving =
            price::least_saving(&self.projection.snapshot, std::slice::from_ref(candidate.node));
        if least > 0.0 && price - least + price::PRICE_EPSILON < least_saving {
            Err(KeepReason::WellUsed { price, least })
        } else {
            Ok(())
        }
    }
}
