//! A first estimate of each item's value, from prices on each bin's resources.

use super::{Problem, problem::total_value};

/// Each item is shared among the bins in proportion to (least charge / the bin's charge) to a power. The
/// power doubles at each stage, from 2 to 128, so the prices settle roughly before each item commits to its
/// cheapest bin.
const STAGES: i32 = 7;
const STEPS_PER_STAGE: usize = 8;
/// With more items than this, a sample sets the prices, which bounds the work.
const SAMPLE: usize = 256;

/// Returns each item's value, and a lower bound on the cost of any packing.
///
/// Each bin's price is split among its axes, and the split is moved, by multiplicative updates, towards the
/// axes that the items which prefer that bin would use up first. An item's value is the least that any bin
/// then charges for it. No load can have more value than its price, so the values are a feasible solution of
/// the dual linear program, and their total is the bound.
pub(super) fn item_values(problem: &Problem, demand: &[(usize, u32)]) -> (Vec<f64>, f64) {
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
            // The minimum avoids subnormal numbers, which are slow, and leaves a bin that no item prefers
            // some load to adjust to.
            (0..=stage).for_each(|_| {
                charges.iter_mut().for_each(|preference| *preference = (*preference * *preference).max(1e-15))
            });
            let scale = weight / charges.iter().sum::<f32>();
            for (loads, size) in loads.chunks_mut(bins).zip(problem.size(*item)) {
                loads
                    .iter_mut()
                    .zip(&charges)
                    .for_each(|(load, preference)| *load += preference * scale * size);
            }
        }
        // Steps shrink in the later stages, so that the shares converge. Below, a share at most triples in a
        // step, and never reaches zero, from which it could not grow again.
        let step_size = 1.0_f32.min(3.0 / 2.0_f32.powi(stage));
        for (bin, shares) in shares.chunks_mut(axes).enumerate() {
            let fullness = |axis: usize| loads[axis * bins + bin] / problem.room(bin)[axis].max(1.0);
            let mean: f32 = shares.iter().enumerate().map(|(axis, share)| share * fullness(axis)).sum();
            for (axis, share) in shares.iter_mut().enumerate().filter(|_| mean > 0.0) {
                *share = (*share * (1.0 + step_size * ((fullness(axis) / mean).min(3.0) - 1.0))).max(1e-3);
            }
            let total: f32 = shares.iter().sum();
            shares.iter_mut().for_each(|share| *share /= total);
        }
    }
    set_rates(problem, &shares, &mut rates);
    let mut value = vec![0.0; problem.items.len()];
    for (item, _) in demand {
        value[*item] = charge(problem, *item, &rates, &barred_bins(problem, *item), &mut charges).into();
    }
    let bound = total_value(demand, &value);
    (value, bound)
}

/// Systematic sampling: items at even steps through the demand, so that numerous ones are always in. Each
/// comes with a weight in proportion to the number that it stands for.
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

/// The base of each bin's charge: infinite if the item may not go there, and otherwise just above zero, since
/// charges are divided by.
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
