//! Variable-sized vector bin packing at the least price, on bare numbers. An *item* is a kind of pod, a *bin*
//! is an offer, and a *load* is one bin with its contents. An item's *value* is an estimate of the dollars
//! that it adds to the bill, and a load's *efficiency* is its value for each dollar of its price.
//!
//! [`pack`] runs these in order, and stops once a packing is near the lower bound:
//!
//! | Module | Method | Helps with |
//! |---|---|---|
//! | `estimate` | Multiplicative updates of a price for each bin's resources | The first values, and the lower bound |
//! | `passes` | Sequential value correction: greedy packings, each of which corrects the values for the next | Every problem |
//! | `linear` | Column generation on the Gilmore-Gomory linear program, rounded down | Few kinds of item, in many bins |
//! | `bin_sets` | Enumeration of the cheaper sets of bins | A few bins |
//! | `repack` | Large neighbourhood search: empty a few bins, and pack them again | What is left to gain |
//!
//! All of them fill a bin with `fill`, a heuristic for the multidimensional knapsack problem, backed by
//! branch and bound. `problem` has the input, and `role` the limits on what may share a bin.
//!
//! The constants here are tuning, and are not derived from theory. Any value gives a valid packing, so judge
//! a change by the price and the time of plans. Work is counted in items looked at, not in time, so that a
//! plan depends only on its input and seed.

mod bin_sets;
mod estimate;
mod fill;
mod linear;
mod passes;
mod problem;
mod repack;
mod role;
#[cfg(test)]
mod tests;

pub(crate) use problem::{Bin, Item, Load, Problem};
pub(crate) use role::{DomainCount, TopologyRole};

use self::passes::Packer;

/// A packing within 0.2% of the lower bound ends the search, since no more than that is left to save.
const NEAR_ENOUGH: f64 = 1.002;

/// Packs every item that some bin can hold. `work` bounds the search, in items looked at; one pass is
/// always finished. The bins that give most for their price come first.
pub(crate) fn pack(problem: &Problem, work: u64, seed: u64) -> Vec<Load> {
    let demand = problem.demand();
    let (mut value, bound) = estimate::item_values(problem, &demand);
    let mut packer = Packer::new(problem, seed);
    let is_done = |cost: f64| cost <= bound * NEAR_ENOUGH;
    let mut best = packer.search(&demand, &value, work / 3, bound);
    if !is_done(problem.cost(&best))
        && let Some((rounded, duals)) = linear::solve(&mut packer, &best, work / 3)
        && problem.cost(&rounded) < problem.cost(&best)
    {
        (best, value) = (rounded, duals);
    }
    if !is_done(problem.cost(&best)) {
        bin_sets::improve(&mut packer, &mut best, work / 3);
        repack::improve(&mut packer, &mut best, &value, work);
    }
    best.sort_by(|a, b| problem.efficiency(b, &value).total_cmp(&problem.efficiency(a, &value)));
    best
}

/// Makes one pass, and stops at the first bin that `accept` refuses.
pub(crate) fn pack_while(problem: &Problem, seed: u64, accept: impl FnMut(&Load) -> bool) {
    let demand = problem.demand();
    let (value, _) = estimate::item_values(problem, &demand);
    Packer::new(problem, seed).pass(&demand, &value, 0.0, accept);
}
