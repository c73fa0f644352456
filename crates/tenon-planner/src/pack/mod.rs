//! Bin packing by price, on bare numbers.
//!
//! Each item gets a worth in dollars. A pass builds one bin at a time, always the one with the most worth
//! for its price; items that end up in wasteful bins are worth more in the next pass. A linear program
//! takes over where items are few and large, and a listing of cheaper sets of bins where bins are few. The
//! best packing is then improved a few bins at a time.

mod fill;
mod linear;
mod passes;
mod problem;
mod repack;
#[cfg(test)]
mod tests;
mod tie;
mod undercut;
mod worth;

pub(crate) use problem::{Bin, Item, Load, Problem};
pub(crate) use tie::{Count, Tie};

use self::passes::Packer;

/// A packing this close to the lower bound ends the search.
const NEAR_ENOUGH: f64 = 1.002;

/// Packs every item that some bin can hold. `work` bounds the search, in items looked at; one pass is
/// always finished. The bins that give most for their price come first.
pub(crate) fn pack(problem: &Problem, work: u64, seed: u64) -> Vec<Load> {
    let demand = problem.demand();
    let (mut worth, bound) = worth::estimate(problem, &demand);
    let mut packer = Packer::new(problem, seed);
    let is_done = |cost: f64| cost <= bound * NEAR_ENOUGH;
    let mut best = packer.search(&demand, &worth, work / 3, bound);
    if !is_done(problem.cost(&best))
        && let Some((rounded, duals)) = linear::solve(&mut packer, &best, work / 3)
        && problem.cost(&rounded) < problem.cost(&best)
    {
        (best, worth) = (rounded, duals);
    }
    if !is_done(problem.cost(&best)) {
        undercut::improve(&mut packer, &mut best, work / 3);
        repack::improve(&mut packer, &mut best, &worth, work);
    }
    best.sort_by(|a, b| problem.value(b, &worth).total_cmp(&problem.value(a, &worth)));
    best
}

/// Makes one pass, and stops at the first bin that `accept` refuses.
pub(crate) fn pack_while(problem: &Problem, seed: u64, accept: impl FnMut(&Load) -> bool) {
    let demand = problem.demand();
    let (worth, _) = worth::estimate(problem, &demand);
    Packer::new(problem, seed).pass(&demand, &worth, 0.0, accept);
}
