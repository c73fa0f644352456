//! A lower bound on the price of new nodes for given requests. Consolidation uses it to rank nodes by what
//! they waste, and to skip planning for those that waste nothing.

use std::collections::BTreeMap;

use tenon_api::{Requirement, Resources};

use crate::{InstanceType, Pool};

/// Rates at which to convert memory to CPU, from CPU alone to nearly memory alone. Any rate gives a valid
/// bound, and the highest bound is used.
const MILLICORES_PER_GIB: [f64; 10] = [0.0, 30.0, 60.0, 90.0, 125.0, 175.0, 250.0, 500.0, 1000.0, 1e6];

pub(super) struct LowerBound {
    /// For each of those rates, the lowest price of one millicore of [`cpu_equivalent`].
    rates: [f64; MILLICORES_PER_GIB.len()],
    /// The lowest price of one unit of each extended resource.
    extended: BTreeMap<String, f64>,
}

fn cpu_equivalent(resources: &Resources, millicores_per_gib: f64) -> f64 {
    resources.cpu as f64 + millicores_per_gib * resources.memory as f64 / f64::from(1 << 30)
}

impl LowerBound {
    pub fn new<'a>(pools: impl IntoIterator<Item = &'a Pool>) -> Self {
        let mut bound = Self { rates: [f64::INFINITY; MILLICORES_PER_GIB.len()], extended: BTreeMap::new() };
        for pool in pools {
            let written = pool.object.spec.template.spec.requirements.iter().cloned();
            let requirements: Vec<_> = written
                .map(Requirement::canonical)
                .filter(|r| pool.catalog.label_keys.contains(&r.key))
                .collect();
            for size in pool.catalog.instance_types() {
                let sold = size.offerings.iter().filter(|offering| offering.available);
                let allowed = sold.filter(|offering| {
                    let value = |key: &str| offering.labels.get(key).or(size.labels.get(key));
                    requirements.iter().all(|r| r.allows(value(&r.key).map(String::as_str)))
                });
                if let Some(price) = allowed.filter_map(|offering| offering.price).min_by(f64::total_cmp) {
                    bound.add(size, price);
                }
            }
        }
        bound
    }

    fn add(&mut self, size: &InstanceType, price: f64) {
        for (rate, millicores_per_gib) in self.rates.iter_mut().zip(MILLICORES_PER_GIB) {
            *rate = rate.min(price / cpu_equivalent(&size.allocatable, millicores_per_gib));
        }
        for (name, amount) in size.allocatable.extended() {
            let rate = self.extended.entry(name.to_owned()).or_insert(f64::INFINITY);
            *rate = rate.min(price / amount as f64);
        }
    }

    /// USD an hour. Zero where nothing is sold, which leaves the planner to say why.
    pub fn of(&self, requests: &Resources) -> f64 {
        let standard = self
            .rates
            .iter()
            .zip(MILLICORES_PER_GIB)
            .map(|(rate, each)| rate * cpu_equivalent(requests, each));
        let extended =
            requests.extended().filter_map(|(name, amount)| Some(self.extended.get(name)? * amount as f64));
        standard.chain(extended).filter(|bound| bound.is_finite()).fold(0.0, f64::max)
    }
}
