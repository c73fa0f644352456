//! Packing for the least bill while a commitment is idle.
//!
//! The packer needs a fixed price for each offer, but a covered offer is free only until its commitment is used up. So
//! pods are packed at the prices of the moment, nodes are taken for as long as those prices hold, and the rest is packed
//! again. That is greedy, so a large neighbourhood search follows: it packs a few nodes again at a time, and keeps what
//! lowers the true bill.

use std::rc::Rc;

use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::proposal::{Job, Packing, Tier};
use crate::{
    Effort,
    pack::{self, Load},
};

/// The share of its list price that a covered offer still counts for, so that no commitment is wasted.
pub(super) const TIE_BREAK: f64 = 1e-3;
/// The values for that share that the search tries. A commitment that ends up used in full was worth more than nothing.
const SHARES: [f64; 4] = [TIE_BREAK, 0.2, 0.6, 0.95];
/// The most steps of the neighbourhood search, and those at quick effort.
const STEPS: (usize, usize) = (300, 3);
const MOST_NODES_A_STEP: usize = 5;
/// The packer's work in one step.
const STEP_WORK: u64 = 40_000;
/// After this many changes of price, the rest is packed in single passes.
const SEARCHES: usize = 4;
/// Bills that differ by less are equal.
const EPSILON: f64 = 1e-9;

pub(super) fn pack(tier: &Tier, packing: &mut Packing, work: u64) {
    let (options, offers) = (tier.placer.context.options, &tier.placer.context.market.offers);
    let (first, mut rng) = (packing.proposals.len(), Rng::with_seed(options.seed));
    // More pods placed, then a lower bill, then a lower list price, which leaves more of the commitments for later.
    let score = |packing: &Packing| {
        let price: f64 = packing.proposals.iter().map(|(offer, _)| offers[*offer].cost).sum();
        (packing.left.iter().map(|pods| u64::from(*pods)).sum::<u64>(), packing.budget.bill() + 1e-6 * price)
    };
    let mut best = packing.clone();
    tier.pack_at_list_prices(&mut best, work, options.seed);
    let is_better = |packing: &Packing, best: &Packing| {
        let ((left, bill), (least_left, least_bill)) = (score(packing), score(best));
        (left, bill + EPSILON) < (least_left, least_bill)
    };
    let mut covered = packing.clone();
    fill(tier, &mut covered, TIE_BREAK, work, options.seed);
    if is_better(&covered, &best) {
        best = covered;
    }

    let steps = match options.effort {
        _ if best.proposals.len() == first => 0,
        Effort::Full => ((work / STEP_WORK) as usize).clamp(STEPS.1, STEPS.0),
        Effort::Quick => STEPS.1,
    };
    for _ in 0..steps {
        let (mut next, mut held_back) = (best.clone(), Vec::new());
        let is_forced = rng.bool();
        for _ in 0..rng.usize(2..=MOST_NODES_A_STEP).min(next.proposals.len() - first) {
            let (offer, contents) = next.proposals.remove(rng.usize(first..next.proposals.len()));
            next.budget.refund(offer);
            for (batch, pods) in contents {
                let held = if is_forced { rng.u32(..=pods) * rng.u32(..2) } else { 0 };
                next.left[batch] += pods - held;
                held_back.push((batch, held));
            }
        }
        if is_forced {
            add_any_covered_node(tier, &mut next, &mut rng);
        }
        held_back.into_iter().for_each(|(batch, pods)| next.left[batch] += pods);
        fill(tier, &mut next, SHARES[rng.usize(..SHARES.len())], STEP_WORK, rng.u64(..));
        if is_better(&next, &best) {
            best = next;
        }
    }
    *packing = best;
}

/// Fills one node of a random covered size. That gets the search away from what the packer would always choose.
fn add_any_covered_node(tier: &Tier, packing: &mut Packing, rng: &mut Rng) {
    let (all, idle) = (&tier.placer.context.market.offers, packing.budget.idle());
    let mut offers = tier.offers.to_vec();
    offers.retain(|at| all[*at].cost_beside(&idle, 0.0) < all[*at].cost);
    // Of a few sizes, the one that comes nearest to using up what is idle and no more.
    let fit = |at: &usize| (all[*at].cost - all[*at].cost_beside(&idle, 0.0)).powi(2) / all[*at].cost;
    let few = (0..rng.u8(1..=6)).filter_map(|_| rng.choice(&offers).copied());
    let Some(listing) = few.max_by(|a, b| fit(a).total_cmp(&fit(b))).map(|at| all[at].listing) else {
        return;
    };
    offers.retain(|at| all[*at].listing == listing);
    if let Some(mut job) = Job::new(tier, packing, &offers, |at| all[at].cost) {
        let mut is_first = true;
        pack::pack_while(&Rc::clone(&job.problem), rng.u64(..), |load| {
            std::mem::take(&mut is_first) && packing.add(&mut job, load)
        });
    }
}

/// `share` is one of [`SHARES`].
fn fill(tier: &Tier, packing: &mut Packing, share: f64, work: u64, seed: u64) {
    let all = &tier.placer.context.market.offers;
    for round in 0.. {
        let idle = packing.budget.idle();
        let discounted = tier.offers.iter().map(|at| (*at, all[*at].cost_beside(&idle, share)));
        let costs: FxHashMap<_, _> = discounted.filter(|(at, cost)| *cost < all[*at].cost).collect();
        if costs.is_empty() {
            return tier.pack_at_list_prices(packing, work, seed);
        }
        let cost = |at: usize| costs.get(&at).copied().unwrap_or(all[at].cost);
        let mut offers = tier.offers.to_vec();
        offers.sort_by_cached_key(|at| cost(*at).to_bits());
        let Some(mut job) = Job::new(tier, packing, &offers, cost) else { return };
        let (problem, bins, before) = (Rc::clone(&job.problem), job.offers.clone(), packing.proposals.len());
        let mut was_cut = false;
        let mut accept = |load: &Load| {
            let offer = bins[load.bin];
            // Pods whose covered node was refused may share the uncovered ones, so those wait for the next round.
            let is_priced_right = match costs.get(&offer) {
                Some(assumed) => all[offer].cost_beside(&packing.budget.idle(), share) <= assumed + EPSILON,
                None => !was_cut,
            };
            let is_added = is_priced_right && packing.add(&mut job, load);
            was_cut |= !is_added;
            is_added
        };
        if round < SEARCHES {
            let mut loads = pack::pack(&problem, work / 4, seed);
            loads.sort_by_key(|load| !costs.contains_key(&bins[load.bin]));
            loads.iter().for_each(|load| _ = accept(load));
        } else {
            pack::pack_while(&problem, seed, accept);
        }
        if !was_cut || packing.proposals.len() == before {
            return;
        }
    }
}
