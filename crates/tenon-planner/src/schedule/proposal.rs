//! Turns pods that need new nodes into packing problems, one tier of offers at a time. The packer knows
//! nothing of limits, quota or spend, so when one runs out the remaining pods are packed again without the
//! offers that it rules out.

use std::{collections::BTreeMap, rc::Rc};

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::{
    budget::PurchaseBudget,
    committed,
    constraints::ActiveConstraints,
    demand::{Amounts, fits, plus},
    market::Market,
    offer_set::OfferSet,
    placer::Placer,
};
use crate::{
    Effort,
    pack::{self, Bin, Item, Load, Problem},
};

/// The work that the packer may do, in items looked at, is this base and [`WORK_PER_POD`]. Like the constants
/// in `pack`, these trade time for price, and any value gives a valid plan.
const BASE_WORK: u64 = 32_000_000;
/// Past this many pods the base shrinks: with so many, the first pass already packs well, and the rest of
/// planning takes longer.
const LARGE_BATCH: u64 = 1_250;
const WORK_PER_POD: u64 = 2_000;
/// [`Effort::Quick`] gets this much less work.
const QUICK_DIVISOR: u64 = 64;
/// Once limits, quota or spend have cut this many searches short, the rest is packed in single passes.
const SEARCHES: u32 = 3;
/// Beyond this many undominated offers, near duplicates are left out of the search.
const MANY_OFFERS: usize = 384;

/// Pods that can use more templates than this are packed apart from those that can use fewer. Otherwise one such
/// pod would join every pool's pods into a single problem, whose cost grows with pools times pods.
const MANY_TEMPLATES: usize = 16;

/// Pods of one group that are to go on one `subset` of its `domain_offers`.
pub(super) struct PodBatch<'q, 'a> {
    pub constraints: &'q ActiveConstraints<'a>,
    pub subset: usize,
    pub pods: u32,
}

impl PodBatch<'_, '_> {
    fn offers(&self) -> &Rc<OfferSet> {
        &self.constraints.domain_offers[self.subset].offers
    }
}

pub(super) fn spans_many_templates(market: &Market, offers: &OfferSet) -> bool {
    market.templates_in(offers).nth(MANY_TEMPLATES).is_some()
}

/// An offer to buy, and how many pods of each batch it is for.
pub(super) type Proposal = (usize, Vec<(usize, u32)>);

pub(super) fn propose<'a>(placer: &Placer<'a>, batches: &[PodBatch<'_, 'a>]) -> Vec<Proposal> {
    let (market, options) = (placer.context.market, placer.context.options);
    let pods: u64 = batches.iter().map(|batch| u64::from(batch.pods)).sum();
    let base = BASE_WORK * LARGE_BATCH / pods.max(LARGE_BATCH);
    let work = (base + WORK_PER_POD * pods)
        / placer.searches
        / if options.effort == Effort::Quick { QUICK_DIVISOR } else { 1 };
    let left = batches.iter().map(|batch| batch.pods).collect();
    let mut packing = Packing { left, budget: placer.budget.clone(), proposals: Vec::new() };
    for (members, offers) in independent_parts(market, batches) {
        let own_pods: u64 = members.iter().map(|at| u64::from(batches[*at].pods)).sum();
        let work = (u128::from(work) * u128::from(own_pods) / u128::from(pods.max(1))) as u64;
        for offers in offers.chunk_by(|a, b| market.offers[*a].tier == market.offers[*b].tier) {
            let (tier, idle) = (Tier { placer, batches, members: &members, offers }, packing.budget.idle());
            if !idle.is_empty()
                && offers.iter().map(|at| &market.offers[*at]).any(|it| it.cost_beside(&idle, 0.0) < it.cost)
            {
                committed::pack(&tier, &mut packing, work);
            } else {
                tier.pack_at_list_prices(&mut packing, work, options.seed);
            }
        }
    }
    packing.proposals
}

/// The nodes that are proposed so far.
#[derive(Clone)]
pub(super) struct Packing<'a> {
    /// For each batch, the pods that have no node yet.
    pub left: Vec<u32>,
    pub budget: PurchaseBudget<'a>,
    pub proposals: Vec<Proposal>,
}

impl Packing<'_> {
    /// Returns false, and changes nothing, if the budget does not admit the node.
    pub fn add(&mut self, job: &mut Job, load: &Load) -> bool {
        let offer = job.offers[load.bin];
        let is_admitted = self.budget.admits(offer);
        if is_admitted {
            self.budget.charge(offer);
            self.proposals.push((offer, share_out(load, &mut job.members, &mut self.left)));
        }
        is_admitted
    }
}

/// Some batches, and the offers of one tier to pack them in.
pub(super) struct Tier<'t, 'a> {
    pub placer: &'t Placer<'a>,
    batches: &'t [PodBatch<'t, 'a>],
    members: &'t [usize],
    /// Best first.
    pub offers: &'t [usize],
}

impl Tier<'_, '_> {
    pub fn pack_at_list_prices(&self, packing: &mut Packing, work: u64, seed: u64) {
        let offers = &self.placer.context.market.offers;
        for round in 0.. {
            let Some(mut job) = Job::new(self, packing, self.offers, |at| offers[at].cost) else { break };
            let (problem, before, mut was_cut) = (Rc::clone(&job.problem), packing.proposals.len(), false);
            let mut accept = |load: &Load| {
                let is_added = packing.add(&mut job, load);
                was_cut |= !is_added;
                is_added
            };
            if round < SEARCHES {
                pack::pack(&problem, work >> (2 * round), seed).iter().for_each(|load| _ = accept(load));
            } else {
                pack::pack_while(&problem, seed, accept);
            }
            if !was_cut || packing.proposals.len() == before {
                break;
            }
        }
    }
}

/// Splits the batches into parts that are packed apart: those that share no template, and so no node, and one for the
/// pods that can use very many. Each comes with its offers, best first.
fn independent_parts(market: &Market, batches: &[PodBatch]) -> Vec<(Vec<usize>, Vec<usize>)> {
    // Union-find over the templates. One more element stands for the pods that can use many.
    let many = market.templates.len();
    let mut parents: Vec<_> = (0..=many).collect();
    let root = |parents: &mut [usize], mut at: usize| {
        while parents[at] != at {
            parents[at] = parents[parents[at]];
            at = parents[at];
        }
        at
    };
    let mut element_of = FxHashMap::default();
    for batch in batches {
        element_of.entry(Rc::as_ptr(batch.offers())).or_insert_with(|| {
            let templates: Vec<_> = market.templates_in(batch.offers()).take(MANY_TEMPLATES + 1).collect();
            let Some(&first) = templates.first().filter(|_| templates.len() <= MANY_TEMPLATES) else {
                return many;
            };
            for other in templates {
                let (first, other) = (root(&mut parents, first), root(&mut parents, other));
                parents[first.max(other)] = first.min(other);
            }
            first
        });
    }
    let mut parts = BTreeMap::<usize, Vec<usize>>::new();
    for (at, batch) in batches.iter().enumerate() {
        parts.entry(root(&mut parents, element_of[&Rc::as_ptr(batch.offers())])).or_default().push(at);
    }
    let with_offers = |members: Vec<usize>| {
        let distinct = members
            .iter()
            .map(|at| batches[*at].offers())
            .filter(|set| element_of.remove(&Rc::as_ptr(set)).is_some());
        let mut offers: Vec<_> = OfferSet::union(distinct.map(|set| &**set)).iter().collect();
        offers.sort_by_key(|at| market.offers[*at].rank);
        (members, offers)
    };
    parts.into_values().map(with_offers).collect()
}

pub(super) struct Job {
    pub problem: Rc<Problem>,
    /// The offer behind each bin.
    pub offers: Vec<usize>,
    /// The batches behind each item.
    members: Vec<Vec<usize>>,
}

impl Job {
    /// `offers` are sorted by `cost`. `None` if there is nothing to pack, or nothing to pack it in.
    pub fn new(
        tier: &Tier,
        packing: &Packing,
        offers: &[usize],
        cost: impl Fn(usize) -> f64 + Copy,
    ) -> Option<Self> {
        let (Tier { placer, batches, .. }, Packing { left, budget, .. }) = (tier, packing);
        let waiting = tier.members.iter().copied().filter(|at| left[*at] > 0);
        let market = placer.context.market;
        let (mut sets, mut set_ids) = (Vec::<&OfferSet>::new(), FxHashMap::default());
        let (mut members, mut item_ids) = (Vec::<(usize, Vec<usize>)>::new(), FxHashMap::default());
        let mut total = vec![0; placer.context.demand.axes.len()];
        for at in waiting {
            let (constraints, offers) = (batches[at].constraints, batches[at].offers());
            let set = *set_ids.entry(Rc::as_ptr(offers)).or_insert_with(|| {
                sets.push(offers);
                sets.len() - 1
            });
            let item = *item_ids
                .entry((set, &constraints.group.size, &constraints.host_roles))
                .or_insert_with(|| {
                    members.push((set, Vec::new()));
                    members.len() - 1
                });
            members[item].1.push(at);
            total = plus(&total, &constraints.group.size, left[at].into());
        }
        sets.first()?;
        let candidates =
            offers.iter().copied().filter(|at| market.available.contains(*at) && budget.admits(*at));
        let needs = members.iter().map(|(set, members)| (*set, &batches[members[0]].constraints.group.size));
        let kept = thin_out(undominated(placer, candidates, cost, &sets, &total), cost, needs);
        let bins: Vec<_> =
            kept.iter().map(|kept| Bin { room: kept.room.clone(), price: cost(kept.offer) }).collect();
        let items = members.iter().map(|(set, members)| {
            let constraints = batches[members[0]].constraints;
            let mut allowed = FixedBitSet::with_capacity(kept.len());
            allowed.extend((0..kept.len()).filter(|bin| kept[*bin].sets.contains(*set)));
            let count = members.iter().map(|batch| left[*batch]).sum();
            Item {
                size: constraints.group.size.clone(),
                count,
                bins: allowed,
                roles: constraints.host_roles.clone(),
            }
        });
        (!bins.is_empty()).then(|| Rc::new(Problem::new(&bins, items.collect()))).map(|problem| Self {
            problem,
            offers: kept.iter().map(|kept| kept.offer).collect(),
            members: members.into_iter().map(|(_, batches)| batches).collect(),
        })
    }
}

struct UsefulOffer {
    offer: usize,
    /// Capped at what all the pods together need, since more room is of no use.
    room: Amounts,
    /// The sets of offers that it is in.
    sets: FixedBitSet,
}

/// Drops each dominated offer: one for which another that costs no more has as much room and suits the same pods.
/// A node ends up with the smallest offer of one price all the same, when it shrinks to fit its pods.
fn undominated(
    placer: &Placer,
    offers: impl Iterator<Item = usize>,
    cost: impl Fn(usize) -> f64,
    sets: &[&OfferSet],
    total: &[i64],
) -> Vec<UsefulOffer> {
    let (all, mut kept) = (&placer.context.market.offers, Vec::<UsefulOffer>::new());
    let (mut room, mut within) = (Amounts::new(), FixedBitSet::with_capacity(sets.len()));
    for offer in offers {
        room.clear();
        room.extend(
            placer.context.market.room(offer).iter().zip(total).map(|(room, total)| *room.min(total)),
        );
        sets.iter().enumerate().for_each(|(at, set)| within.set(at, set.contains(offer)));
        let is_dominated =
            || kept.iter().rev().any(|other| fits(&room, &other.room) && within.is_subset(&other.sets));
        let is_diverse = |set: usize| placer.keeps_min_values(sets[set], offer, &room);
        if !within.is_clear() && !is_dominated() && within.ones().any(is_diverse) {
            let is_outgrown = |last: &mut UsefulOffer| {
                (cost(last.offer), all[last.offer].template) == (cost(offer), all[offer].template)
                    && fits(&last.room, &room)
                    && last.sets.is_subset(&within)
            };
            while kept.pop_if(is_outgrown).is_some() {}
            kept.push(UsefulOffer { offer, room: room.clone(), sets: within.clone() });
        }
    }
    kept
}

/// Drops each offer that is a little larger than an earlier one, and hardly better value on any axis.
/// A node can still end up with it, when it shrinks to the cheapest offer that holds its pods.
/// `needs` has the set of offers and the size of each kind of pod.
fn thin_out<'a>(
    offers: Vec<UsefulOffer>,
    cost: impl Fn(usize) -> f64,
    needs: impl Iterator<Item = (usize, &'a Amounts)>,
) -> Vec<UsefulOffer> {
    if offers.len() <= MANY_OFFERS {
        return offers;
    }
    let mut kept = FixedBitSet::with_capacity(offers.len());
    for (at, offer) in offers.iter().enumerate() {
        let is_alike = |other: &UsefulOffer| {
            // An offer is a near duplicate if it has at most 0.5% more room for its price, and at most 30%
            // more room.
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
        let takes_pod = |offer: &UsefulOffer| offer.sets.contains(set) && fits(size, &offer.room);
        if !kept.ones().any(|at| takes_pod(&offers[at])) {
            kept.extend(offers.iter().position(takes_pod));
        }
    }
    offers.into_iter().enumerate().filter(|(at, _)| kept.contains(*at)).map(|(_, offer)| offer).collect()
}

/// Takes a load's pods from the batches behind its items. Taking from each in turn keeps the replicas of a
/// workload from crowding on one node.
fn share_out(load: &Load, members: &mut [Vec<usize>], left: &mut [u32]) -> Vec<(usize, u32)> {
    let mut contents = Vec::new();
    for &(item, mut wanted) in &load.items {
        let batches = &mut members[item];
        while wanted > 0 && !batches.is_empty() {
            let each = wanted.div_ceil(batches.len().try_into().unwrap_or(u32::MAX));
            let mut visited = 0;
            while let Some(&batch) = batches.get(visited).filter(|_| wanted > 0) {
                let pods = each.min(wanted).min(left[batch]);
                (wanted, left[batch], visited) = (wanted - pods, left[batch] - pods, visited + 1);
                contents.push((batch, pods));
            }
            let served: Vec<_> = batches.drain(..visited).filter(|batch| left[*batch] > 0).collect();
            batches.extend(served);
        }
    }
    contents
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offer `n` has `1000 + n` of room, at the same price for each unit, and is in set 0.
    fn thinned(count: usize, change: impl FnOnce(&mut [UsefulOffer]), needs: &[Amounts]) -> Vec<usize> {
        let offer = |offer| {
            let mut sets = FixedBitSet::with_capacity(2);
            sets.insert(0);
            UsefulOffer { offer, room: vec![1000 + offer as i64], sets }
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
