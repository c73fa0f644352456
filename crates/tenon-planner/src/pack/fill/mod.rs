//! Fills one bin with as much value as it can hold: a multidimensional knapsack problem. It is solved
//! greedily, by value for a weighted size, and improved by local search.

mod exact;

use fastrand::Rng;

use super::{DomainCount, Load, Problem, TopologyRole};

/// The most items that one fill chooses from, which bounds its work whatever the size of the problem.
const WINDOW: usize = 192;
/// What a scan costs before it has looked at any item, in items.
const SCAN_OVERHEAD: usize = 24;

pub(super) struct Filler<'a> {
    problem: &'a Problem,
    /// Items looked at so far.
    pub work: u64,
    /// For each bin, a weight for each axis. It is higher for the axes that its earlier fills have used up.
    scarcity: Vec<f32>,
    roles: Vec<DomainCount>,
    bin: usize,
    free: Vec<f32>,
    candidates: Vec<Candidate>,
    /// The candidates in the bin.
    taken: Vec<usize>,
    /// By axis, then by candidate.
    sizes: Vec<f32>,
    /// One over each candidate's value, or infinity while no more of it can be taken.
    inverse_value: Vec<f32>,
    scores: Vec<f32>,
}

struct Candidate {
    item: usize,
    value: f64,
    left: u32,
    taken: u32,
}

impl<'a> Filler<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let rules = problem.items.iter().flat_map(|item| &item.roles).map(|role| role.rule + 1).max();
        Self {
            problem,
            work: 0,
            scarcity: vec![1.0 / problem.axes as f32; problem.prices.len() * problem.axes],
            roles: vec![DomainCount::default(); rules.unwrap_or(0)],
            bin: 0,
            free: Vec::new(),
            candidates: Vec::new(),
            taken: Vec::new(),
            sizes: Vec::new(),
            inverse_value: Vec::new(),
            scores: Vec::new(),
        }
    }

    /// Fills `bin` from empty, and returns the value that went in. `live` lists the items to choose from, and
    /// `left` has the number of each.
    pub fn fill(&mut self, bin: usize, live: &[usize], left: &[u32], value: &[f64], rng: &mut Rng) -> f64 {
        self.reset(bin, live, left, value, rng);
        let axes = self.problem.axes;
        while let Some(at) = self.choose(true) {
            // A third of what fits, so that later choices can even out the axes.
            let count = (self.space(at) / 3).clamp(1, self.allowed(at));
            self.take(at, count);
        }
        // An axis with room left over loses up to 30% of its weight. It keeps a little, so that it can
        // recover.
        let (scarcity, room) = (&mut self.scarcity[bin * axes..][..axes], self.problem.room(bin));
        for ((scarcity, free), room) in scarcity.iter_mut().zip(&self.free).zip(room) {
            *scarcity = (*scarcity * (1.0 - (free / room.max(1.0)).min(0.3))).max(0.02);
        }
        let total: f32 = scarcity.iter().sum();
        scarcity.iter_mut().for_each(|scarcity| *scarcity /= total);
        self.value()
    }

    /// Local search: takes out one or two items and refills the bin, keeping each swap that adds value. Gives
    /// up after at most 12 that do not, and returns the new total.
    pub fn improve_by_swaps(&mut self, rng: &mut Rng) -> f64 {
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        let mut failures = 0;
        while failures < (self.taken.len() * 2).min(12) {
            removed.clear();
            added.clear();
            for _ in 0..=failures % 2 {
                if let Some(at) = rng.choice(&self.taken).copied() {
                    self.put_back(at);
                    removed.push(at);
                }
            }
            removed.iter().for_each(|at| self.inverse_value[*at] = f32::INFINITY);
            let mut gain = -removed.iter().map(|at| self.candidates[*at].value).sum::<f64>();
            while let Some(at) = self.choose(false) {
                let count = self.space(at).min(self.allowed(at));
                self.take(at, count);
                gain += self.candidates[at].value * f64::from(count);
                added.push((at, count));
            }
            if gain <= 1e-9 {
                failures += 1;
                added.iter().for_each(|(at, count)| (0..*count).for_each(|_| self.put_back(*at)));
                removed.iter().for_each(|at| self.take(*at, 1));
            }
            removed.iter().for_each(|at| self.refresh(*at));
        }
        self.value()
    }

    /// What is in the bin, moved to the cheapest bin that holds it.
    pub fn load(&self) -> Load {
        let items: Vec<_> =
            self.taken.iter().map(|at| (self.candidates[*at].item, self.candidates[*at].taken)).collect();
        Load { bin: self.problem.cheapest(&items).unwrap_or(self.bin), items }
    }

    /// Whether their topology roles let the items share a bin.
    pub fn may_share(&mut self, items: &[(usize, u32)]) -> bool {
        self.empty();
        let problem = self.problem;
        let roles = || {
            items
                .iter()
                .flat_map(|(item, count)| problem.items[*item].roles.iter().map(move |role| (role, *count)))
        };
        let allowed = roles().all(|(role, count)| {
            let has_room = count <= role.room(self.roles[role.rule], 0);
            self.roles[role.rule].add(role, count);
            has_room
        });
        roles().for_each(|(role, _)| self.roles[role.rule] = DomainCount::default());
        allowed
    }

    fn empty(&mut self) {
        for at in self.taken.drain(..) {
            let roles = &self.problem.items[self.candidates[at].item].roles;
            roles.iter().for_each(|role| self.roles[role.rule] = DomainCount::default());
        }
    }

    fn reset(&mut self, bin: usize, live: &[usize], left: &[u32], value: &[f64], rng: &mut Rng) {
        let problem = self.problem;
        self.empty();
        self.bin = bin;
        self.free.clear();
        self.free.extend(problem.room(bin));
        let (before, after) = live.split_at(rng.usize(..=live.len()));
        let allowed = after
            .iter()
            .chain(before)
            .inspect(|_| self.work += 4)
            .filter(|item| problem.items[**item].bins.contains(bin));
        self.candidates.clear();
        let candidate = |&item: &usize| Candidate { item, value: value[item], left: left[item], taken: 0 };
        self.candidates.extend(allowed.map(candidate).filter(|candidate| candidate.value > 0.0).take(WINDOW));
        self.sizes.clear();
        for axis in 0..problem.axes {
            self.sizes.extend(self.candidates.iter().map(|candidate| problem.size(candidate.item)[axis]));
        }
        self.inverse_value.clear();
        self.inverse_value.extend(self.candidates.iter().map(|candidate| 1.0 / candidate.value as f32));
        self.work += (self.candidates.len() * 4 + SCAN_OVERHEAD) as u64;
    }

    /// The candidate that fits and has the most value, or the most value `for_its_size`. In a size, an axis
    /// weighs more the scarcer it is and the less of it is free.
    fn choose(&mut self, for_its_size: bool) -> Option<usize> {
        let (count, axes) = (self.candidates.len(), self.problem.axes);
        loop {
            self.work += (count + SCAN_OVERHEAD) as u64;
            self.scores.clear();
            self.scores.resize(count, if for_its_size { 1e-12 } else { 1.0 });
            for (axis, &free) in self.free.iter().enumerate() {
                let weight =
                    if for_its_size { self.scarcity[self.bin * axes + axis] / free.max(1.0) } else { 0.0 };
                for (score, &size) in self.scores.iter_mut().zip(&self.sizes[axis * count..]) {
                    *score += if size <= free { size * weight } else { f32::INFINITY };
                }
            }
            self.scores
                .iter_mut()
                .zip(&self.inverse_value)
                .for_each(|(score, inverse_value)| *score *= inverse_value);
            let best = least(&self.scores);
            let at = self.scores.iter().position(|score| *score == best).filter(|_| best.is_finite())?;
            if self.allowed(at) > 0 {
                return Some(at);
            }
            // A rule that stops one candidate tends to stop many, so all are checked again.
            self.work += count as u64 * 4;
            (0..count).for_each(|at| self.refresh(at));
        }
    }

    /// How many of a candidate would fit in what is free.
    fn space(&self, at: usize) -> u32 {
        let axes = self.problem.size(self.candidates[at].item).iter().zip(&self.free);
        axes.filter(|(size, _)| **size > 0.0)
            .map(|(size, free)| *free as u32 / *size as u32)
            .min()
            .unwrap_or(u32::MAX)
    }

    /// How many of a candidate are left, and allowed by its topology roles.
    fn allowed(&self, at: usize) -> u32 {
        let Candidate { item, left, taken, .. } = self.candidates[at];
        let room = |role: &TopologyRole| role.room(self.roles[role.rule], 0);
        self.problem.items[item].roles.iter().map(room).fold(left - taken, u32::min)
    }

    fn refresh(&mut self, at: usize) {
        self.inverse_value[at] =
            if self.allowed(at) > 0 { 1.0 / self.candidates[at].value as f32 } else { f32::INFINITY };
    }

    fn take(&mut self, at: usize, count: u32) {
        let candidate = &mut self.candidates[at];
        if candidate.taken == 0 {
            self.taken.push(at);
        }
        candidate.taken += count;
        self.free
            .iter_mut()
            .zip(self.problem.size(candidate.item))
            .for_each(|(free, size)| *free -= size * count as f32);
        self.problem.items[candidate.item]
            .roles
            .iter()
            .for_each(|role| self.roles[role.rule].add(role, count));
        self.refresh(at);
    }

    fn put_back(&mut self, at: usize) {
        let candidate = &mut self.candidates[at];
        candidate.taken -= 1;
        if candidate.taken == 0 {
            self.taken.retain(|other| *other != at);
        }
        self.free.iter_mut().zip(self.problem.size(candidate.item)).for_each(|(free, size)| *free += size);
        self.problem.items[candidate.item].roles.iter().for_each(|role| self.roles[role.rule].remove(role));
        self.refresh(at);
    }

    fn value(&self) -> f64 {
        self.taken.iter().map(|at| self.candidates[*at].value * f64::from(self.candidates[*at].taken)).sum()
    }
}

/// The minimum, found in lanes so that it compiles to vector instructions.
pub(super) fn least(numbers: &[f32]) -> f32 {
    let lower = |a: f32, b: f32| if b < a { b } else { a };
    let (chunks, rest) = numbers.as_chunks::<8>();
    let mut lanes = [f32::INFINITY; 8];
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, number)| *lane = lower(*lane, *number));
    }
    lanes.iter().chain(rest).copied().fold(f32::INFINITY, lower)
}
