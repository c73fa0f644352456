//! The least that any new nodes could cost for given requests. It ranks nodes by what they waste,
//! and spares the planner those that waste nothing.

use std::collections::BTreeMap;

use tenon_api::{Requirement, Resources};

use crate::{InstanceType, Pool};

/// How many millicores a GiB of memory is taken to be worth. Each gives a bound; the highest holds.
const MEMORY_WORTHS: [f64; 10] = [0.0, 30.0, 60.0, 90.0, 125.0, 175.0, 250.0, 500.0, 1000.0, 1e6];

pub(super) struct Floor {
    /// For each worth, the lowest price of a millicore's worth.
    rates: [f64; MEMORY_WORTHS.len()],
    /// The lowest price of one unit of each extended resource.
    extended: BTreeMap<String, f64>,
}

fn worth(resources: &Resources, memory_worth: f64) -> f64 {
    resources.cpu as f64 + memory_worth * resources.memory as f64 / f64::from(1 << 30)
}

impl Floor {
    pub fn new<'a>(pools: impl IntoIterator<Item = &'a Pool>) -> Self {
        let mut floor = Self { rates: [f64::INFINITY; MEMORY_WORTHS.len()], extended: BTreeMap::new() };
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
                    floor.add(size, price);
                }
            }
        }
        floor
    }

    fn add(&mut self, size: &InstanceType, price: f64) {
        for (rate, memory_worth) in self.rates.iter_mut().zip(MEMORY_WORTHS) {
            *rate = rate.min(price / worth(&size.allocatable, memory_worth));
        }
        for (name, amount) in size.allocatable.extended() {
            let rate = self.extended.entry(name.to_owned()).or_insert(f64::INFINITY);
            *rate = rate.min(price / amount as f64);
        }
    }

    /// USD an hour. Zero where nothing is sold, which leaves the planner to say why.
    pub fn of(&self, requests: &Resources) -> f64 {
        let standard = self.rates.iter().zip(MEMORY_WORTHS).map(|(rate, each)| rate * worth(requests, each));
        let extended =
            requests.extended().filter_map(|(name, amount)| Some(self.extended.get(name)? * amount as f64));
        standard.chain(extended).filter(|bound| bound.is_finite()).fold(0.0, f64::max)
    }
}
