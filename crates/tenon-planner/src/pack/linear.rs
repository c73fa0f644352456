//! Column generation on the Gilmore-Gomory linear program: the cheapest mix of loads if fractions of a bin
//! could be bought. The simplex method prices the items, and `fill` looks for new loads whose items are
//! priced above their bin.

use super::{
    Load, Problem,
    passes::Packer,
    problem::{Counts, total_value},
};

/// The basis is dense, so each step costs the square of this.
const MOST_ITEMS: usize = 160;
/// The work of branch and bound on one bin, when greedy fills have found no new load. It quadruples with each
/// round that finds none.
const EXACT_WORK: u64 = 2_000;
/// Smaller numbers are taken for rounding errors.
const TOLERANCE: f64 = 1e-7;

/// A packing made of the whole bins of that mix and a search for the rest, and each item's dual price.
/// `known` is a packing to start from. `None` where there are too many items or too few bins for it to help.
pub(super) fn solve(packer: &mut Packer, known: &[Load], work: u64) -> Option<(Vec<Load>, Vec<f64>)> {
    let problem = packer.problem;
    let demand = problem.demand();
    if problem.items.len() > MOST_ITEMS || known.len() < demand.len() / 2 {
        return None;
    }
    let deadline = packer.filler.work + work * 3 / 4;
    let mut left = vec![0; problem.items.len()];
    demand.iter().for_each(|(item, count)| left[*item] = *count);
    let live: Vec<_> = demand.iter().map(|(item, _)| *item).collect();
    let mut basis = Basis::new(problem, &left);
    let mut columns = known.to_vec();
    columns.dedup();
    let mut fruitless = 0;
    while fruitless < 4 {
        basis.optimize(&columns, &mut packer.filler.work, deadline);
        if packer.filler.work >= deadline {
            break;
        }
        let before = columns.len();
        for (bin, price) in problem.prices.iter().enumerate() {
            let Packer { filler, rng, .. } = packer;
            // A load must beat its price by 0.05% to be added. The costlier searches are tried only where the
            // greedy fill came close.
            let (filled, enough) = (filler.fill(bin, &live, &left, &basis.duals, rng), price * 1.0005);
            if filled > price * 0.9 && filler.improve_by_swaps(rng) > enough {
                columns.push(filler.load());
            } else if fruitless > 0 && filled > price * 0.75 {
                columns.extend(filler.branch_and_bound(enough, EXACT_WORK << (2 * fruitless)));
            }
        }
        fruitless = if columns.len() > before { fruitless.min(1) } else { fruitless + 1 };
    }
    let mut loads = Vec::new();
    for (load, amount) in basis.loads.iter().zip(&basis.amounts) {
        let Some(load) = load else { continue };
        let copies =
            load.items.iter().map(|(item, count)| left[*item] / count).fold((amount + 1e-6) as u32, u32::min);
        load.items.iter().for_each(|(item, count)| left[*item] -= count * copies);
        loads.extend((0..copies).map(|_| load.clone()));
    }
    // An item whose dual price is zero must still be packed, and `fill` skips those of no value.
    let least = total_value(&demand, &basis.duals) * 1e-9;
    let value: Vec<_> = basis.duals.iter().map(|dual| dual.max(least).max(1e-12)).collect();
    let rest: Counts = live.iter().map(|item| (*item, left[*item])).filter(|(_, count)| *count > 0).collect();
    loads.extend(packer.search(&rest, &value, work / 4, total_value(&rest, &value)));
    Some((loads, value))
}

/// The revised simplex method for covering the demand, with one row for each item.
struct Basis<'a> {
    problem: &'a Problem,
    /// The basic variables. `None` is the surplus variable of an item.
    loads: Vec<Option<Load>>,
    amounts: Vec<f64>,
    /// By row.
    inverse: Vec<Vec<f64>>,
    duals: Vec<f64>,
}

impl<'a> Basis<'a> {
    /// Each item alone in a bin.
    fn new(problem: &'a Problem, demand: &[u32]) -> Self {
        let rows = 0..demand.len();
        let alone = |item| problem.cheapest(&[(item, 1)]).map(|bin| Load { bin, items: vec![(item, 1)] });
        let loads: Vec<_> = rows.clone().map(alone).collect();
        Self {
            problem,
            // Perturbation: a slightly different amount in each row avoids ties in the ratio test, on which
            // the simplex method can cycle.
            amounts: rows
                .clone()
                .map(|item| f64::from(demand[item]) + 1e-6 * (item as f64 + 2.0).ln())
                .collect(),
            inverse: rows
                .clone()
                .map(|row| rows.clone().map(|item| f64::from(item == row)).collect())
                .collect(),
            duals: loads
                .iter()
                .map(|load| load.as_ref().map_or(0.0, |load| problem.prices[load.bin]))
                .collect(),
            loads,
        }
    }

    fn optimize(&mut self, columns: &[Load], work: &mut u64, deadline: u64) {
        let entries: usize = columns.iter().map(|load| load.items.len() + 2).sum();
        while *work < deadline {
            *work += (entries + self.duals.len().pow(2) / 4) as u64;
            let improved = if let Some(item) = self.duals.iter().position(|dual| *dual < -TOLERANCE) {
                self.pivot(None, &[(item, -1.0)], self.duals[item])
            } else {
                let efficiencies =
                    columns.iter().map(|load| (self.problem.efficiency(load, &self.duals), load));
                let best = efficiencies
                    .max_by(|a, b| a.0.total_cmp(&b.0))
                    .filter(|(efficiency, _)| *efficiency > 1.0 + TOLERANCE);
                best.is_some_and(|(efficiency, load)| {
                    let entries: Vec<_> = load.items.iter().map(|(item, n)| (*item, f64::from(*n))).collect();
                    self.pivot(
                        Some(load.clone()),
                        &entries,
                        self.problem.prices[load.bin] * (1.0 - efficiency),
                    )
                })
            };
            if !improved {
                return;
            }
        }
    }

    /// Brings a column into the basis. Returns `false` if rounding has left no row that could go.
    fn pivot(&mut self, load: Option<Load>, entries: &[(usize, f64)], reduced_cost: f64) -> bool {
        let dot = |row: &Vec<f64>| entries.iter().map(|(item, entry)| row[*item] * entry).sum::<f64>();
        let direction: Vec<_> = self.inverse.iter().map(dot).collect();
        let ratios = (0..direction.len()).filter(|row| direction[*row] > TOLERANCE);
        let ratios = ratios.map(|row| (self.amounts[row].max(0.0) / direction[row], row));
        let Some((step, leaving)) = ratios.min_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        let pivot: Vec<_> = self.inverse[leaving].iter().map(|entry| entry / direction[leaving]).collect();
        for ((row, amount), factor) in self.inverse.iter_mut().zip(&mut self.amounts).zip(&direction) {
            if factor.abs() > 1e-12 {
                row.iter_mut().zip(&pivot).for_each(|(entry, pivot)| *entry -= factor * pivot);
                *amount -= factor * step;
            }
        }
        self.duals.iter_mut().zip(&pivot).for_each(|(dual, pivot)| *dual += reduced_cost * pivot);
        (self.inverse[leaving], self.amounts[leaving], self.loads[leaving]) = (pivot, step, load);
        true
    }
}
