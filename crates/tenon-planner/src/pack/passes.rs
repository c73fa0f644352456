//! Sequential value correction. A *pass* builds a whole packing, always adding the most efficient load. Items
//! that end up in wasteful loads get a higher value, so the next pass places them sooner.

use std::collections::BinaryHeap;

use fastrand::Rng;

use super::{
    Load, NEAR_ENOUGH, Problem,
    fill::Filler,
    problem::{Counts, total_value},
};

/// Corrections add up from pass to pass. After this many the values start over, with new noise, to leave a
/// local optimum.
const PASSES_PER_START: u32 = 16;
/// The most by which a restart perturbs values, as a share of each.
const VALUE_NOISE: f64 = 0.1;
/// The most noise that a pass adds to a bin's price, in prices of the cheapest bin.
const PRICE_NOISE: f64 = 0.5;
/// The share of the way that a value moves in one correction. Going part of the way damps oscillation.
const CORRECTION_STEP: f64 = 0.5;

pub(super) struct Packer<'a> {
    pub problem: &'a Problem,
    pub filler: Filler<'a>,
    pub rng: Rng,
    /// The value that each bin last held, with the whole demand to choose from.
    last_value: Vec<f64>,
    /// By item. Zero between passes.
    left: Vec<u32>,
}

/// Bins by the efficiency that they last reached. The bits of a positive float sort as it does.
type BinQueue = BinaryHeap<(u64, usize)>;

/// What a pass has yet to pack.
struct Remaining<'p> {
    live: &'p [usize],
    value: &'p [f64],
    /// The value of it all.
    unpacked: f64,
    prices: &'p [f64],
}

impl<'a> Packer<'a> {
    pub fn new(problem: &'a Problem, seed: u64) -> Self {
        Self {
            problem,
            filler: Filler::new(problem),
            rng: Rng::with_seed(seed),
            last_value: vec![f64::MAX; problem.prices.len()],
            left: vec![0; problem.items.len()],
        }
    }

    /// The cheapest of the passes that `work` pays for. It stops early near `bound`, or once passes stop helping.
    pub fn search(&mut self, demand: &[(usize, u32)], start: &[f64], work: u64, bound: f64) -> Vec<Load> {
        let (problem, deadline) = (self.problem, self.filler.work + work);
        let pods: u64 = demand.iter().map(|(_, count)| u64::from(*count)).sum();
        let mut value = start.to_vec();
        let mut best = (f64::INFINITY, Vec::new());
        let mut fruitless = 0;
        for round in 0.. {
            let chance = if round == 0 { 0.0 } else { self.rng.f64() };
            if round % PASSES_PER_START == 0 {
                self.perturb(demand, start, chance * VALUE_NOISE, &mut value);
            }
            let loads = self.pass(demand, &value, chance.powi(3) * PRICE_NOISE * problem.prices[0], |_| true);
            self.correct(demand, &loads, &mut value);
            fruitless += 1;
            if problem.cost(&loads) < best.0 {
                (best, fruitless) = ((problem.cost(&loads), loads), 0);
            }
            if self.filler.work >= deadline
                || best.0 <= bound * NEAR_ENOUGH
                || fruitless >= pods * pods.min(32)
            {
                break;
            }
        }
        best.1
    }

    /// Adds noise to the values, and a small boost for what is hard to place late: large items, and numerous
    /// ones that cannot share a bin.
    fn perturb(&mut self, demand: &[(usize, u32)], start: &[f64], noise: f64, value: &mut [f64]) {
        let mean =
            total_value(demand, start) / demand.iter().map(|(_, count)| f64::from(*count)).sum::<f64>();
        for &(item, count) in demand {
            let constrained = if self.problem.items[item].roles.is_empty() { 0.0 } else { f64::from(count) };
            let boost = (1.0 + 0.1 * constrained / (constrained + 50.0)) * (start[item] / mean).powf(0.01);
            value[item] = start[item] * boost * (1.0 + noise * (self.rng.f64() - 0.5));
        }
    }

    /// Moves each item's value towards its share of the price of the bins that it was in.
    fn correct(&mut self, demand: &[(usize, u32)], loads: &[Load], value: &mut [f64]) {
        let mut paid = vec![0.0; value.len()];
        for load in loads {
            let markup = 1.0 / self.problem.efficiency(load, value);
            load.items.iter().for_each(|(item, count)| paid[*item] += markup * f64::from(*count));
        }
        let overall = self.problem.cost(loads) / total_value(demand, value);
        for (item, count) in demand {
            value[*item] *=
                1.0 + CORRECTION_STEP * ((paid[*item] / f64::from(*count) / overall).min(2.0) - 1.0);
        }
    }

    /// Packs `demand`, or stops at the first bin that `accept` refuses. Each bin's price is raised by up to
    /// `price_noise` dollars, which varies the choice most among small bins.
    pub fn pass(
        &mut self,
        demand: &[(usize, u32)],
        value: &[f64],
        price_noise: f64,
        mut accept: impl FnMut(&Load) -> bool,
    ) -> Vec<Load> {
        let problem = self.problem;
        demand.iter().for_each(|(item, count)| self.left[*item] = *count);
        let mut live: Vec<_> = demand.iter().map(|(item, _)| *item).collect();
        self.rng.shuffle(&mut live);
        let mut unpacked = total_value(demand, value);
        let prices: Vec<_> =
            problem.prices.iter().map(|price| price + price_noise * self.rng.f64()).collect();
        let expected = |bin: usize| (self.last_value[bin] * 1.01).min(unpacked) / prices[bin];
        let mut queue: BinQueue = (0..prices.len()).map(|bin| (expected(bin).to_bits(), bin)).collect();
        let mut loads = Vec::new();
        let mut spent = 0.0;
        // The cheapest way seen to put all that was left in one last bin.
        let mut ending: Option<(f64, usize, Load)> = None;
        let dearest = prices.iter().copied().fold(0.0, f64::max);
        while !live.is_empty() {
            if unpacked <= dearest * 1.5
                && let Some(last) = self.all_in_one(&live)
                && ending.as_ref().is_none_or(|(cost, ..)| spent + problem.prices[last.bin] < *cost)
            {
                ending = Some((spent + problem.prices[last.bin], loads.len(), last));
            }
            let is_first = loads.is_empty() && demand.len() * 2 > problem.items.len();
            let remaining = Remaining { live: &live, value, unpacked, prices: &prices };
            let Some(load) = self.best_load(&remaining, &mut queue, is_first) else { break };
            // Half of the copies that the demand allows, as what is best may change while it runs out.
            let copies = load.items.iter().map(|(item, count)| self.left[*item] / count).min().unwrap_or(0);
            for _ in 0..copies.div_ceil(2) {
                if !accept(&load) {
                    live.clear();
                    break;
                }
                load.items.iter().for_each(|(item, count)| self.left[*item] -= count);
                unpacked -= total_value(&load.items, value);
                spent += problem.prices[load.bin];
                loads.push(load.clone());
            }
            live.retain(|item| self.left[*item] > 0);
            self.filler.work += (live.len() + prices.len()) as u64;
        }
        if let Some((_, kept, last)) = ending.filter(|(cost, ..)| *cost < spent) {
            loads.truncate(kept);
            loads.push(last);
        }
        loads
    }

    /// Lazy greedy evaluation: a bin's efficiency only falls as items run out, so it is filled again only
    /// when its old efficiency could beat the best so far.
    fn best_load(
        &mut self,
        remaining: &Remaining,
        queue: &mut BinQueue,
        sets_last_values: bool,
    ) -> Option<Load> {
        let (mut best, mut to_beat) = (None, 0.0);
        let mut tried = Vec::new();
        let top = |queue: &BinQueue| queue.peek().map_or(0.0, |(expected, _)| f64::from_bits(*expected));
        while top(queue) > to_beat * NEAR_ENOUGH
            && let Some((_, bin)) = queue.pop()
        {
            let price = remaining.prices[bin];
            let mut efficiency = remaining.unpacked.max(f64::MIN_POSITIVE) / price;
            if best.is_none() || efficiency > to_beat {
                efficiency =
                    self.filler.fill(bin, remaining.live, &self.left, remaining.value, &mut self.rng) / price;
                // Local search gains little, so it is spent only on a fill within 3% of the best.
                if efficiency > to_beat.max(top(queue).min(1.0)) * 0.97 {
                    efficiency = self.filler.improve_by_swaps(&mut self.rng) / price;
                }
                if sets_last_values {
                    self.last_value[bin] = efficiency.max(0.01) * price;
                }
            }
            if efficiency > to_beat {
                (best, to_beat) = (Some(self.filler.load()), efficiency);
            }
            tried.extend((efficiency > 0.0).then_some((efficiency.to_bits(), bin)));
        }
        queue.extend(tried);
        best
    }

    fn all_in_one(&mut self, live: &[usize]) -> Option<Load> {
        self.filler.work += (live.len() + self.last_value.len()) as u64 * 4;
        let items: Counts = live.iter().map(|item| (*item, self.left[*item])).collect();
        self.filler.may_share(&items).then_some(())?;
        Some(Load { bin: self.problem.cheapest(&items)?, items })
    }
}
