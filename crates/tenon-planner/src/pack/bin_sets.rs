//! For a batch of a few bins: lists the cheaper sets of bins that have enough room between them, and
//! tries to fit the items into each.

use super::{Load, Problem, passes::Packer, problem::Counts};

/// The number of sets grows exponentially with this.
const MOST_BINS: usize = 6;
/// How many sets are tried: half with the most room to spare, and half with the lowest price.
const MOST_SETS: usize = 96;
/// Each try has another order of bins, and other noise in the values.
const TRIES_PER_SET: usize = 100;

struct Set {
    bins: Vec<usize>,
    price: f64,
    /// By axis, as a share of what the items need.
    spare: Vec<f64>,
}

/// Replaces `best` with anything cheaper that `work` finds.
pub(super) fn improve(packer: &mut Packer, best: &mut Vec<Load>, work: u64) {
    let (problem, deadline) = (packer.problem, packer.filler.work + work);
    if best.len() > MOST_BINS {
        return;
    }
    let demand = problem.demand();
    let total = |axis| {
        demand.iter().map(|(item, n)| f64::from(problem.size(*item)[axis]) * f64::from(*n)).sum::<f64>()
    };
    let need: Vec<_> = (0..problem.axes).map(total).collect();
    let mut sets = Vec::new();
    let mut empty = Set {
        bins: Vec::new(),
        price: 0.0,
        spare: need.iter().map(|n| if *n > 0.0 { -1.0 } else { 1.0 }).collect(),
    };
    let mut steps = work / 100;
    list(problem, &need, problem.cost(best) - 1e-9, &mut empty, &mut steps, &mut sets);
    packer.filler.work += (work / 100 - steps) * 20;
    sets.retain(|set| {
        demand.iter().all(|(item, _)| set.bins.iter().any(|bin| problem.items[*item].bins.contains(*bin)))
    });
    let tightest = |set: &Set| set.spare.iter().copied().fold(f64::INFINITY, f64::min);
    // The roomiest sets are the likeliest to fit, but may save next to nothing, so they alternate with the
    // cheapest.
    let mut cheapest: Vec<_> = sets.iter().collect();
    let mut roomiest = cheapest.clone();
    cheapest.sort_by(|a, b| a.price.total_cmp(&b.price));
    roomiest.sort_by(|a, b| tightest(b).total_cmp(&tightest(a)));
    let chosen: Vec<_> =
        roomiest.into_iter().zip(cheapest).flat_map(<[_; 2]>::from).take(MOST_SETS).collect();
    for set in (0..TRIES_PER_SET).flat_map(|_| &chosen) {
        if packer.filler.work >= deadline {
            return;
        } else if set.price < problem.cost(best) - 1e-9
            && let Some(loads) = fit(packer, &demand, &need, set)
        {
            *best = loads;
        }
    }
}

/// Extends `set` with bins no dearer than its last, for as long as it costs less than `limit`.
fn list(problem: &Problem, need: &[f64], limit: f64, set: &mut Set, steps: &mut u64, found: &mut Vec<Set>) {
    if set.spare.iter().all(|spare| *spare >= -1e-9) {
        return found.push(Set { bins: set.bins.clone(), price: set.price, spare: set.spare.clone() });
    }
    let dearest = set.bins.last().map_or(problem.prices.len(), |last| last + 1);
    let shift = |set: &mut Set, bin: usize, sign: f64| {
        set.price += sign * problem.prices[bin];
        for ((spare, room), need) in set.spare.iter_mut().zip(problem.room(bin)).zip(need) {
            *spare += sign * f64::from(*room) / need.max(1.0);
        }
    };
    for bin in (0..dearest).rev() {
        let places = (MOST_BINS - set.bins.len()) as f64;
        // A set that cannot come near the limit is far too cheap to hold the items.
        if *steps == 0 || set.price + places * problem.prices[bin] < limit * 0.9 || places == 0.0 {
            return;
        } else if set.price + problem.prices[bin] < limit {
            *steps -= 1;
            set.bins.push(bin);
            shift(set, bin, 1.0);
            list(problem, need, limit, set, steps, found);
            shift(set, bin, -1.0);
            set.bins.pop();
        }
    }
}

/// Fills the bins in some order, valuing most the axes with least to spare.
fn fit(packer: &mut Packer, demand: &Counts, need: &[f64], set: &Set) -> Option<Vec<Load>> {
    let Packer { problem, filler, rng, .. } = packer;
    let (mut left, mut value) = (vec![0; problem.items.len()], vec![0.0; problem.items.len()]);
    let noise = rng.f64().powi(2) * 0.2;
    for (item, count) in demand {
        let shares =
            problem.size(*item).iter().zip(need).map(|(size, need)| f64::from(*size) / need.max(1.0));
        let weight: f64 = shares.zip(&set.spare).map(|(share, spare)| share / (spare + 0.01)).sum();
        // An item that few of the bins accept, or that must be spread over them, cannot wait for the last.
        let allowed_bins = set.bins.iter().filter(|bin| problem.items[*item].bins.contains(**bin)).count();
        let is_constrained = allowed_bins < set.bins.len() || !problem.items[*item].roles.is_empty();
        let boost = if is_constrained { 2.0 } else { 1.0 };
        (left[*item], value[*item]) = (*count, weight.max(1e-9) * boost * (1.0 + noise * rng.f64()));
    }
    let mut bins = set.bins.clone();
    rng.shuffle(&mut bins);
    let mut live: Vec<_> = demand.iter().map(|(item, _)| *item).collect();
    let mut loads = Vec::new();
    for bin in bins {
        filler.fill(bin, &live, &left, &value, rng);
        let filled = filler.improve_by_swaps(rng);
        let greedy = filler.load();
        let load = filler.branch_and_bound(filled + 1e-9, 1500).unwrap_or(greedy);
        load.items.iter().for_each(|(item, count)| left[*item] -= count);
        live.retain(|item| left[*item] > 0);
        loads.extend((!load.items.is_empty()).then_some(load));
    }
    live.is_empty().then_some(loads)
}
