//! Turns pods that need new nodes into packing problems, tier by tier and within the budget.

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::{
    budget::PurchaseBudget,
    demand::{Amounts, fits, plus},
    market::OfferSet,
    placer::Placer,
    stance::Stance,
};
use crate::{
    Effort,
    pack::{self, Bin, Item, Load, Problem},
};

/// The search's budget, in items looked at: a base, and more for each pod.
const BASE_WORK: u64 = 32_000_000;
/// Past this many pods the base shrinks: a large batch packs well at once, and has more else to pay for.
const LARGE_BATCH: u64 = 1_250;
const WORK_PER_POD: u64 = 2_000;
const QUICK_DIVISOR: u64 = 64;
/// Once the budget has cut this many searches short, the rest is packed in single passes.
const SEARCHES: u32 = 3;
/// Beyond this many offers worth buying, near duplicates are left out of the search.
const MANY_OFFERS: usize = 384;

/// Pods of one group that are to go in one of its cells.
pub(super) struct Lot<'q, 'a> {
    pub stance: &'q Stance<'a>,
    pub cell: usize,
    pub pods: u32,
}

/// An offer to buy, and how many pods of each lot it is for.
pub(super) type Proposal = (usize, Vec<(usize, u32)>);

pub(super) fn propose(placer: &Placer, lots: &[Lot]) -> Vec<Proposal> {
    let (market, options) = (placer.context.market, placer.context.options);
    let pods: u64 = lots.iter().map(|lot| u64::from(lot.pods)).sum();
    let base = BASE_WORK * LARGE_BATCH / pods.max(LARGE_BATCH);
    let work = (base + WORK_PER_POD * pods) / if options.effort == Effort::Quick { QUICK_DIVISOR } else { 1 };
    let mut left: Vec<_> = lots.iter().map(|lot| lot.pods).collect();
    let mut budget = placer.budget.clone();
    let mut proposals = Vec::new();
    let mut start = 0;
    for tier in market.offers.chunk_by(|a, b| a.tier == b.tier) {
        let offers = start..start + tier.len();
        start = offers.end;
        for round in 0.. {
            let Some(mut job) = Job::new(placer, lots, &left, offers.clone(), &budget) else { break };
            let (before, mut was_cut) = (proposals.len(), false);
            let mut accept = |load: &Load| {
                let offer = job.offers[load.bin];
                if !budget.admits(offer) {
                    was_cut = true;
                    return false;
                }
                budget.charge(offer);
                proposals.push((offer, share_out(load, &mut job.members, &mut left)));
                true
            };
            if round < SEARCHES {
                pack::pack(&job.problem, work >> (2 * round), options.seed)
                    .iter()
                    .for_each(|load| _ = accept(load));
            } else {
                pack::pack_while(&job.problem, options.seed, accept);
            }
            if !was_cut || proposals.len() == before {
                break;
            }
        }
    }
    proposals
}

struct Job {
    problem: Problem,
    /// The offer behind each bin.
    offers: Vec<usize>,
    /// The lots behind each item.
    members: Vec<Vec<usize>>,
}

impl Job {
    /// `None` if there is nothing to pack, or nothing to pack it in.
    fn new(
        placer: &Placer,
        lots: &[Lot],
        left: &[u32],
        tier: std::ops::Range<usize>,
        budget: &PurchaseBudget,
    ) -> Option<Self> {
        let market = placer.context.market;
        let (mut sets, mut set_ids) = (Vec::<&OfferSet>::new(), FxHashMap::default());
        let (mut members, mut item_ids) = (Vec::<(usize, Vec<usize>)>::new(), FxHashMap::default());
        let mut total = vec![0; placer.context.demand.axes.len()];
        for (at, Lot { stance, cell, .. }) in lots.iter().enumerate().filter(|(at, _)| left[*at] > 0) {
            let offers = &stance.cells[*cell].offers;
            let set = *set_ids.entry(offers.as_slice()).or_insert_with(|| {
                sets.push(offers);
                sets.len() - 1
            });
            let item = *item_ids.entry((set, &stance.group.size, &stance.host_ties)).or_insert_with(|| {
                members.push((set, Vec::new()));
                members.len() - 1
            });
            members[item].1.push(at);
            total = plus(&total, &stance.group.size, left[at].into());
        }
        let candidates =
            tier.filter(|at| !sets.is_empty() && market.available.contains(*at) && budget.admits(*at));
        let needs = members.iter().map(|(set, members)| (*set, &lots[members[0]].stance.group.size));
        let cost = |offer: usize| market.offers[offer].cost;
        let kept = thin_out(worth_buying(placer, candidates, &sets, &total), cost, needs);
        let bins: Vec<_> = kept
            .iter()
            .map(|kept| Bin { room: kept.room.clone(), price: market.offers[kept.offer].cost })
            .collect();
        let items = members.iter().map(|(set, members)| {
            let stance = lots[members[0]].stance;
            let mut allowed = FixedBitSet::with_capacity(kept.len());
            allowed.extend((0..kept.len()).filter(|bin| kept[*bin].sets.contains(*set)));
            let count = members.iter().map(|lot| left[*lot]).sum();
            Item { size: stance.group.size.clone(), count, bins: allowed, ties: stance.host_ties.clone() }
        });
        (!bins.is_empty()).then(|| Problem::new(&bins, items.collect())).map(|problem| Self {
            problem,
            offers: kept.iter().map(|kept| kept.offer).collect(),
            members: members.into_iter().map(|(_, lots)| lots).collect(),
        })
    }
}

struct Kept {
    offer: usize,
    /// No more than all the pods together need.
    room: Amounts,
    /// The sets of offers that it is in.
    sets: FixedBitSet,
}

/// Drops each offer for which an earlier one has as much room and suits the same pods.
fn worth_buying(
    placer: &Placer,
    offers: impl Iterator<Item = usize>,
    sets: &[&OfferSet],
    total: &[i64],
) -> Vec<Kept> {
    let mut kept = Vec::<Kept>::new();
    let (mut room, mut within) = (Amounts::new(), FixedBitSet::with_capacity(sets.len()));
    for offer in offers {
        room.clear();
        room.extend(
            placer.context.market.room(offer).iter().zip(total).map(|(room, total)| *room.min(total)),
        );
        sets.iter().enumerate().for_each(|(at, set)| within.set(at, set.contains(offer)));
        let is_outdone =
            || kept.iter().rev().any(|other| fits(&room, &other.room) && within.is_subset(&other.sets));
        let is_diverse = |set: usize| placer.keeps_min_values(sets[set], offer, &room);
        if !within.is_clear() && !is_outdone() && within.ones().any(is_diverse) {
            kept.push(Kept { offer, room: room.clone(), sets: within.clone() });
        }
    }
    kept
}

/// Drops each offer that is a little larger than an earlier one, and hardly better value on any axis.
/// A node can still end up with it, when it shrinks to the cheapest offer that holds its pods.
/// `needs` has the set of offers and the size of each kind of pod.
fn thin_out<'a>(
    offers: Vec<Kept>,
    cost: impl Fn(usize) -> f64,
    needs: impl Iterator<Item = (usize, &'a Amounts)>,
) -> Vec<Kept> {
    if offers.len() <= MANY_OFFERS {
        return offers;
    }
    let mut kept = FixedBitSet::with_capacity(offers.len());
    for (at, offer) in offers.iter().enumerate() {
        let is_alike = |other: &Kept| {
            let scale = (1.005 * cost(offer.offer) / cost(other.offer)).min(1.3);
            let mut rooms = offer.room.iter().zip(&other.room);
            rooms.all(|(own, other)| *own as f64 <= *other as f64 * scale)
                && offer.sets.is_subset(&other.sets)
        };
        if !kept.ones().any(|other| is_alike(&offers[other])) {
            kept.insert(at);
        }
    }
    // A pod that only a dropped offer holds would otherwise go to a pool of lower weight.
    for (set, size) in needs {
        let holds = |offer: &Kept| offer.sets.contains(set) && fits(size, &offer.room);
        if !kept.ones().any(|at| holds(&offers[at])) {
            kept.extend(offers.iter().position(holds));
        }
    }
    offers.into_iter().enumerate().filter(|(at, _)| kept.contains(*at)).map(|(_, offer)| offer).collect()
}

/// Draws a load's items from the lots behind them. Taking from each in turn keeps the replicas of a
/// workload from crowding on one node.
fn share_out(load: &Load, members: &mut [Vec<usize>], left: &mut [u32]) -> Vec<(usize, u32)> {
    let mut contents = Vec::new();
    for &(item, mut wanted) in &load.items {
        let lots = &mut members[item];
        while wanted > 0 && !lots.is_empty() {
            let each = wanted.div_ceil(lots.len().try_into().unwrap_or(u32::MAX));
            let mut visited = 0;
            while let Some(&lot) = lots.get(visited).filter(|_| wanted > 0) {
                let pods = each.min(wanted).min(left[lot]);
                (wanted, left[lot], visited) = (wanted - pods, left[lot] - pods, visited + 1);
                contents.push((lot, pods));
            }
            let served: Vec<_> = lots.drain(..visited).filter(|lot| left[*lot] > 0).collect();
            lots.extend(served);
        }
    }
    contents
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offer `n` has `1000 + n` of room, at the same price for each unit, and is in set 0.
    fn thinned(count: usize, change: impl FnOnce(&mut [Kept]), needs: &[Amounts]) -> Vec<usize> {
        let offer = |offer| {
            let mut sets = FixedBitSet::with_capacity(2);
            sets.insert(0);
            Kept { offer, room: vec![1000 + offer as i64], sets }
        };
        let mut offers: Vec<_> = (0..count).map(offer).collect();
        change(&mut offers);
        let kept = thin_out(offers, |offer| 1000.0 + offer as f64, needs.iter().map(|size| (0, size)));
        kept.iter().map(|kept| kept.offer).collect()
    }

    #[test]
    fn of_many_offers_only_those_that_add_something_are_searched() {
        assert_eq!(thinned(MANY_OFFERS, |_| {}, &[]).len(), MANY_OFFERS);
        assert_eq!(thinned(400, |_| {}, &[]), [0, 301], "much larger");
        assert_eq!(thinned(400, |offers| offers[9].room[0] += 10, &[]), [0, 9, 325], "better value");
        assert_eq!(thinned(400, |offers| offers[0].sets.clear(), &[]), [0, 1, 302], "suits other pods");
        assert_eq!(thinned(400, |_| {}, &[vec![1200], vec![1350]]), [0, 301, 350], "alone holds a pod");
    }
}
