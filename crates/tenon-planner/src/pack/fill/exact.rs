//! Branch and bound over the candidates of a fill, for when a greedy one is not good enough.

use super::Filler;
use crate::pack::Load;

/// What one branch costs, in items looked at.
const BRANCH_WORK: u64 = 12;

struct Tree {
    /// Candidates, the most value for their size first.
    order: Vec<usize>,
    /// Ways to weigh the axes into one size. Each is a surrogate relaxation, and so bounds the value that
    /// still fits.
    weightings: Vec<Vec<f64>>,
    /// For each place in `order` and weighting, the most value for a unit of size from there on.
    densities: Vec<Vec<f64>>,
    to_beat: f64,
    best: Option<Load>,
    deadline: u64,
}

impl Filler<'_> {
    /// The load of most value above `to_beat` that `work` finds for the bin that was last filled.
    pub fn branch_and_bound(&mut self, to_beat: f64, work: u64) -> Option<Load> {
        while let Some(at) = self.taken.last() {
            self.put_back(*at);
        }
        let (problem, axes) = (self.problem, self.problem.axes);
        let per_room = |share: &dyn Fn(usize) -> f32| -> Vec<_> {
            (0..axes).map(|axis| f64::from(share(axis) / self.free[axis].max(1.0))).collect()
        };
        let mut weightings = vec![per_room(&|axis| self.scarcity[self.bin * axes + axis])];
        weightings.extend((0..axes).map(|only| per_room(&|axis| f32::from(axis == only))));
        let density = |at: usize, weights: &[f64]| {
            self.candidates[at].value / weigh(problem.size(self.candidates[at].item), weights).max(1e-12)
        };
        let mut order: Vec<_> = (0..self.candidates.len()).collect();
        order.sort_by_cached_key(|at| std::cmp::Reverse(density(*at, &weightings[0]).to_bits()));
        let mut densities = vec![vec![0.0; weightings.len()]; order.len() + 1];
        for (place, at) in order.iter().enumerate().rev() {
            let later = weightings.iter().zip(&densities[place + 1]);
            densities[place] = later.map(|(weights, later)| density(*at, weights).max(*later)).collect();
        }
        self.work += order.len() as u64 * BRANCH_WORK * 4;
        let mut tree = Tree { order, weightings, densities, to_beat, best: None, deadline: self.work + work };
        self.branch(&mut tree, 0, 0.0);
        tree.best
    }

    fn branch(&mut self, tree: &mut Tree, first: usize, value: f64) {
        if value > tree.to_beat {
            (tree.to_beat, tree.best) = (value, Some(self.load()));
        }
        for place in first..tree.order.len() {
            self.work += BRANCH_WORK;
            let mut bounds = tree.weightings.iter().zip(&tree.densities[place]);
            let cannot_improve =
                bounds.any(|(weights, density)| value + density * weigh(&self.free, weights) <= tree.to_beat);
            if cannot_improve || self.work > tree.deadline {
                return;
            }
            let at = tree.order[place];
            let most = self.space(at).min(self.allowed(at));
            if most > 0 {
                self.take(at, most);
            }
            for count in (1..=most).rev() {
                self.branch(tree, place + 1, value + self.candidates[at].value * f64::from(count));
                self.put_back(at);
            }
        }
    }
}

fn weigh(amounts: &[f32], weights: &[f64]) -> f64 {
    amounts.iter().zip(weights).map(|(amount, weight)| f64::from(*amount) * weight).sum()
}
