//! A first estimate of what each item is worth, from prices on each bin's resources.

use super::{Problem, problem::total_worth};

/// How sharply an item prefers its cheapest bin doubles this many times.
const STAGES: i32 = 7;
const STEPS_PER_STAGE: usize = 8;
/// With more items than this, a sample sets the prices.
const SAMPLE: usize = 256;

/// Splits each bin's price among its axes, moving it towards those that the items drawn to the bin would
/// use up first. An item is worth the least that any bin then charges for it. No bin can hold more worth
/// than its price, so the total, which is also returned, is a lower bound on the cost.
pub(super) fn estimate(problem: &Problem, demand: &[(usize, u32)]) -> (Vec<f64>, f64) {
    let (axes, bins) = (problem.axes, problem.prices.len());
    let mut shares = vec![1.0 / axes as f32; bins * axes];
    let sample = sample(demand);
    let (mut rates, mut charges) = (vec![0.0; axes * bins], vec![0.0; bins]);
    let barred: Vec<_> = sample.iter().map(|(item, _)| barred_bins(problem, *item)).collect();
    for step in 0..STAGES as usize * STEPS_PER_STAGE {
        let stage = (step / STEPS_PER_STAGE) as i32;
        set_rates(problem, &shares, &mut rates);
        let mut loads = vec![0.0_f32; axes * bins];
        for ((item, weight), barred) in sample.iter().zip(&barred) {
            let least = charge(problem, *item, &rates, barred, &mut charges);
            charges.iter_mut().for_each(|charge| *charge = least / *charge);
            // The floor keeps the numbers out of the slow, subnormal range, and unused bins adjusting.
            (0..=stage).for_each(|_| charges.iter_mut().for_each(|pull| *pull = (*pull * *pull).max(1e-15)));
            let scale = weight / charges.iter().sum::<f32>();
            for (loads, size) in loads.chunks_mut(bins).zip(problem.size(*item)) {
                loads.iter_mut().zip(&charges).for_each(|(load, pull)| *load += pull * scale * size);
            }
        }
        let pace = 1.0_f32.min(3.0 / 2.0_f32.powi(stage));
        for (bin, shares) in shares.chunks_mut(axes).enumerate() {
            let fullness = |axis: usize| loads[axis * bins + bin] / problem.room(bin)[axis].max(1.0);
            let mean: f32 = shares.iter().enumerate().map(|(axis, share)| share * fullness(axis)).sum();
            for (axis, share) in shares.iter_mut().enumerate().filter(|_| mean > 0.0) {
                *share = (*share * (1.0 + pace * ((fullness(axis) / mean).min(3.0) - 1.0))).max(1e-3);
            }
            let total: f32 = shares.iter().sum();
            shares.iter_mut().for_each(|share| *share /= total);
        }
    }
    set_rates(problem, &shares, &mut rates);
    let mut worth = vec![0.0; problem.items.len()];
    for (item, _) in demand {
        worth[*item] = charge(problem, *item, &rates, &barred_bins(problem, *item), &mut charges).into();
    }
    let bound = total_worth(demand, &worth);
    (worth, bound)
}

/// Items at even steps through the demand, so that numerous ones are always in, each with the number it stands for.
fn sample(demand: &[(usize, u32)]) -> Vec<(usize, f32)> {
    if demand.len() <= SAMPLE {
        return demand.iter().map(|(item, count)| (*item, *count as f32)).collect();
    }
    let stride = demand.iter().map(|(_, count)| u64::from(*count)).sum::<u64>() / SAMPLE as u64;
    let mut passed = 0;
    let hits = demand.iter().map(|(item, count)| {
        let before = passed / stride;
        passed += u64::from(*count);
        (*item, (passed / stride - before) as f32)
    });
    hits.filter(|(_, weight)| *weight > 0.0).collect()
}

/// A charge for each bin that is next to nothing if the item may go there, and endless if not.
fn barred_bins(problem: &Problem, item: usize) -> Vec<f32> {
    let charge = |bin| if problem.items[item].bins.contains(bin) { 1e-12 } else { f32::INFINITY };
    (0..problem.prices.len()).map(charge).collect()
}

/// The price of one unit, by axis and then by bin.
fn set_rates(problem: &Problem, shares: &[f32], rates: &mut [f32]) {
    for (bin, price) in problem.prices.iter().enumerate() {
        for (axis, room) in problem.room(bin).iter().enumerate() {
            rates[axis * problem.prices.len() + bin] =
                *price as f32 * shares[bin * problem.axes + axis] / room.max(1.0);
        }
    }
}

/// Sets what each bin charges for the item, and returns the least.
fn charge(problem: &Problem, item: usize, rates: &[f32], barred: &[f32], charges: &mut [f32]) -> f32 {
    charges.copy_from_slice(barred);
    for (rates, size) in rates.chunks(barred.len()).zip(problem.size(item)) {
        charges.iter_mut().zip(rates).for_each(|(charge, rate)| *charge += rate * size);
    }
    super::fill::least(charges)
}
