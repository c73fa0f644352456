//! Large neighbourhood search: improves a packing by emptying a few of its bins and packing their items
//! again.

use std::collections::BTreeMap;

use super::{
    Load,
    passes::Packer,
    problem::{Counts, total_value},
};

/// Small subproblems are solved well with little work, so many can be tried.
const MOST_EMPTIED: usize = 6;
const WORK_PER_TRY: u64 = 100_000;

/// Goes on until the packer has done `deadline` work in all, or stops finding anything.
pub(super) fn improve(packer: &mut Packer, loads: &mut Vec<Load>, value: &[f64], deadline: u64) {
    let problem = packer.problem;
    let waste = |load: &Load| problem.prices[load.bin] - total_value(&load.items, value);
    let mut fruitless = 0;
    while packer.filler.work < deadline && loads.len() > 2 && fruitless < loads.len() * 50 {
        let mut emptied = Vec::new();
        for draw in 0..packer.rng.usize(2..=MOST_EMPTIED).min(loads.len() - 1) {
            // Half of the bins are each the most wasteful of a random sample. The others are random, and
            // bring items to swap with.
            let sample_size = if draw % 2 == 0 { loads.len().isqrt().min(16) } else { 1 };
            let drawn = (0..sample_size).map(|_| packer.rng.usize(..loads.len()));
            let at = drawn.max_by(|a, b| waste(&loads[*a]).total_cmp(&waste(&loads[*b])));
            emptied.extend(at.map(|at| loads.swap_remove(at)));
        }
        let mut counts = BTreeMap::new();
        emptied
            .iter()
            .flat_map(|load| &load.items)
            .for_each(|(item, n)| *counts.entry(*item).or_insert(0) += n);
        let demand: Counts = counts.into_iter().collect();
        let repacked = packer.search(&demand, value, WORK_PER_TRY, total_value(&demand, value));
        let saving = problem.cost(&emptied) - problem.cost(&repacked);
        fruitless = if saving > 1e-9 { 0 } else { fruitless + 1 };
        loads.extend(if saving > -1e-9 { repacked } else { emptied });
    }
}
