//! Builds whole packings, a bin at a time, and learns from each what the items are worth.

use std::collections::BinaryHeap;

use fastrand::Rng;

use super::{
    Load, NEAR_ENOUGH, Problem,
    fill::Filler,
    problem::{Counts, total_worth},
};

/// Worths drift from pass to pass. After this many they start over, with other noise.
const PASSES_PER_START: u32 = 16;
/// The most by which a start scatters worths, as a share of each.
const NOISE: f64 = 0.1;
/// The most by which a pass misjudges a bin's price, in prices of the cheapest bin.
const WHIM: f64 = 0.5;
/// The share of the way that a worth moves in one correction.
const PACE: f64 = 0.5;

pub(super) struct Packer<'a> {
    pub problem: &'a Problem,
    pub filler: Filler<'a>,
    pub rng: Rng,
    /// The worth that each bin last held, with the whole demand to choose from.
    promise: Vec<f64>,
    /// By item. Zero between passes.
    left: Vec<u32>,
}

/// Bins by the worth for each dollar that they last reached. The bits of a positive number sort as it does.
type Hopes = BinaryHeap<(u64, usize)>;

/// What a pass has yet to pack.
struct Stock<'p> {
    live: &'p [usize],
    worth: &'p [f64],
    /// The worth of it all.
    unpacked: f64,
    prices: &'p [f64],
}

impl<'a> Packer<'a> {
    pub fn new(problem: &'a Problem, seed: u64) -> Self {
        Self {
            problem,
            filler: Filler::new(problem),
            rng: Rng::with_seed(seed),
            promise: vec![f64::MAX; problem.prices.len()],
            left: vec![0; problem.items.len()],
        }
    }

    /// The cheapest of the passes that `work` pays for. It stops early near `bound`, or once passes stop helping.
    pub fn search(&mut self, demand: &[(usize, u32)], start: &[f64], work: u64, bound: f64) -> Vec<Load> {
        let (problem, deadline) = (self.problem, self.filler.work + work);
        let pods: u64 = demand.iter().map(|(_, count)| u64::from(*count)).sum();
        let mut worth = start.to_vec();
        let mut best = (f64::INFINITY, Vec::new());
        let mut idle = 0;
        for round in 0.. {
            let chance = if round == 0 { 0.0 } else { self.rng.f64() };
            if round % PASSES_PER_START == 0 {
                self.scatter(demand, start, chance * NOISE, &mut worth);
            }
            let loads = self.pass(demand, &worth, chance.powi(3) * WHIM * problem.prices[0], |_| true);
            self.correct(demand, &loads, &mut worth);
            idle += 1;
            if problem.cost(&loads) < best.0 {
                (best, idle) = ((problem.cost(&loads), loads), 0);
            }
            if self.filler.work >= deadline || best.0 <= bound * NEAR_ENOUGH || idle >= pods * pods.min(32) {
                break;
            }
        }
        best.1
    }

    /// Favours what is hard to place late: large items, and numerous ones that cannot share a bin.
    fn scatter(&mut self, demand: &[(usize, u32)], start: &[f64], noise: f64, worth: &mut [f64]) {
        let mean =
            total_worth(demand, start) / demand.iter().map(|(_, count)| f64::from(*count)).sum::<f64>();
        for &(item, count) in demand {
            let tied = if self.problem.items[item].ties.is_empty() { 0.0 } else { f64::from(count) };
            let favour = (1.0 + 0.1 * tied / (tied + 50.0)) * (start[item] / mean).powf(0.01);
            worth[item] = start[item] * favour * (1.0 + noise * (self.rng.f64() - 0.5));
        }
    }

    /// Moves each item's worth towards its share of the price of the bins that it was in.
    fn correct(&mut self, demand: &[(usize, u32)], loads: &[Load], worth: &mut [f64]) {
        let mut paid = vec![0.0; worth.len()];
        for load in loads {
            let markup = 1.0 / self.problem.value(load, worth);
            load.items.iter().for_each(|(item, count)| paid[*item] += markup * f64::from(*count));
        }
        let overall = self.problem.cost(loads) / total_worth(demand, worth);
        for (item, count) in demand {
            worth[*item] *= 1.0 + PACE * ((paid[*item] / f64::from(*count) / overall).min(2.0) - 1.0);
        }
    }

    /// Packs `demand`, or stops at the first bin that `accept` refuses. Each bin's price is off by up to
    /// `whim` dollars, which varies the choice most among small bins.
    pub fn pass(
        &mut self,
        demand: &[(usize, u32)],
        worth: &[f64],
        whim: f64,
        mut accept: impl FnMut(&Load) -> bool,
    ) -> Vec<Load> {
        let problem = self.problem;
        demand.iter().for_each(|(item, count)| self.left[*item] = *count);
        let mut live: Vec<_> = demand.iter().map(|(item, _)| *item).collect();
        self.rng.shuffle(&mut live);
        let mut unpacked = total_worth(demand, worth);
        let prices: Vec<_> = problem.prices.iter().map(|price| price + whim * self.rng.f64()).collect();
        let hope = |bin: usize| (self.promise[bin] * 1.01).min(unpacked) / prices[bin];
        let mut hopes: Hopes = (0..prices.len()).map(|bin| (hope(bin).to_bits(), bin)).collect();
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
            let stock = Stock { live: &live, worth, unpacked, prices: &prices };
            let Some(load) = self.best_load(&stock, &mut hopes, is_first) else { break };
            // Half of the copies that the demand allows, as what is best may change while it runs out.
            let copies = load.items.iter().map(|(item, count)| self.left[*item] / count).min().unwrap_or(0);
            for _ in 0..copies.div_ceil(2) {
                if !accept(&load) {
                    live.clear();
                    break;
                }
                load.items.iter().for_each(|(item, count)| self.left[*item] -= count);
                unpacked -= total_worth(&load.items, worth);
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

    /// A bin's value only falls as items run out, so it is filled again only when its old value is the best.
    fn best_load(&mut self, stock: &Stock, hopes: &mut Hopes, sets_promises: bool) -> Option<Load> {
        let (mut best, mut to_beat) = (None, 0.0);
        let mut tried = Vec::new();
        let top = |hopes: &Hopes| hopes.peek().map_or(0.0, |(hope, _)| f64::from_bits(*hope));
        while top(hopes) > to_beat * NEAR_ENOUGH
            && let Some((_, bin)) = hopes.pop()
        {
            let price = stock.prices[bin];
            let mut value = stock.unpacked.max(f64::MIN_POSITIVE) / price;
            if best.is_none() || value > to_beat {
                value = self.filler.fill(bin, stock.live, &self.left, stock.worth, &mut self.rng) / price;
                if value > to_beat.max(top(hopes).min(1.0)) * 0.97 {
                    value = self.filler.polish(&mut self.rng) / price;
                }
                if sets_promises {
                    self.promise[bin] = value.max(0.01) * price;
                }
            }
            if value > to_beat {
                (best, to_beat) = (Some(self.filler.load()), value);
            }
            tried.extend((value > 0.0).then_some((value.to_bits(), bin)));
        }
        hopes.extend(tried);
        best
    }

    fn all_in_one(&mut self, live: &[usize]) -> Option<Load> {
        self.filler.work += (live.len() + self.promise.len()) as u64 * 4;
        let items: Counts = live.iter().map(|item| (*item, self.left[*item])).collect();
        self.filler.may_share(&items).then_some(())?;
        Some(Load { bin: self.problem.cheapest(&items)?, items })
    }
}
