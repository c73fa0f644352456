//! Applies NodeOverlays to the catalogs of pools.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use tenon_api::{Labels, NodeOverlay, PriceChange, Requirement, validation::Problem};

use crate::{Catalog, InstanceType, Offering, Pool};

/// Why an overlay has no effect at all.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("{0}")]
    Invalid(Problem),
    #[error("NodeOverlay {other} has the same weight, and also sets the {what} of {size} in NodePool {pool}")]
    Conflict { other: String, what: String, size: String, pool: String },
}

#[derive(Debug, Default)]
pub struct Overlaid {
    /// By pool. A pool that no overlay touches is not listed.
    pub catalogs: BTreeMap<String, Arc<Catalog>>,
    /// By overlay.
    pub rejected: BTreeMap<String, Rejection>,
}

struct Layer<'a> {
    overlay: &'a NodeOverlay,
    price: Option<PriceChange>,
    requirements: Vec<Requirement>,
}

/// Of two overlays in conflict the older stays, so that a new one cannot displace one that is in use.
pub fn apply<'a>(overlays: impl IntoIterator<Item = &'a NodeOverlay>, pools: &[Pool]) -> Overlaid {
    let mut overlays: Vec<_> = overlays.into_iter().collect();
    overlays.sort_by_key(|o| (Reverse(o.spec.weight), o.metadata.creation_timestamp.clone(), o.name()));
    let (mut overlaid, mut layers) = (Overlaid::default(), Vec::<Layer>::new());
    for overlay in overlays {
        let requirements = overlay.spec.requirements.iter().map(|r| r.clone().canonical()).collect();
        let layer = overlay.validate().map_err(Rejection::Invalid).and_then(|price| {
            let layer = Layer { overlay, price, requirements };
            layers.iter().find_map(|earlier| layer.conflict(earlier, pools)).map_or(Ok(layer), Err)
        });
        match layer {
            Ok(layer) => layers.push(layer),
            Err(rejection) => drop(overlaid.rejected.insert(overlay.name().to_owned(), rejection)),
        }
    }
    for pool in pools {
        let (labels, mut is_touched) = (pool.object.node_labels(), false);
        let catalog = pool.catalog.map(|size| {
            let changed = cover(&layers, &labels, size).map(Arc::new);
            is_touched |= changed.is_some();
            changed.unwrap_or_else(|| size.clone())
        });
        overlaid.catalogs.extend(is_touched.then(|| (pool.name().to_owned(), Arc::new(catalog))));
    }
    overlaid
}

/// The size under `layers`, which are heaviest first. `None` if none selects it.
fn cover(layers: &[Layer], pool: &Labels, size: &InstanceType) -> Option<InstanceType> {
    let layers: Vec<_> = layers.iter().filter(|layer| layer.selects_size(pool, size)).collect();
    layers.first()?;
    let mut covered = size.clone();
    for offering in &mut covered.offerings {
        let change = layers.iter().find_map(|l| l.price.filter(|_| l.selects(pool, size, offering)));
        offering.price = change.map_or(offering.price, |change| change.apply(offering.price));
    }
    for (name, quantity) in layers.iter().rev().flat_map(|layer| &layer.overlay.spec.capacity) {
        covered.capacity.set(name, quantity.amount(name));
        covered.allocatable.set(name, quantity.amount(name));
    }
    // The kubelet takes huge pages out of the memory that it offers.
    let added = covered.allocatable.huge_pages().saturating_sub(size.allocatable.huge_pages());
    covered.allocatable.memory = covered.allocatable.memory.saturating_sub(added).max(0);
    Some(covered)
}

impl Layer<'_> {
    fn selects(&self, pool: &Labels, size: &InstanceType, offering: &Offering) -> bool {
        let label = |key| [&*offering.labels, &size.labels, pool].into_iter().find_map(|all| all.get(key));
        self.requirements.iter().all(|r| r.allows(label(&r.key).map(String::as_str)))
    }

    fn selects_size(&self, pool: &Labels, size: &InstanceType) -> bool {
        size.offerings.iter().any(|offering| self.selects(pool, size, offering))
    }

    fn conflict(&self, other: &Self, pools: &[Pool]) -> Option<Rejection> {
        let (spec, others) = (&self.overlay.spec, &other.overlay.spec);
        let both_price = self.price.is_some() && other.price.is_some();
        let resource = spec.capacity.keys().find(|name| others.capacity.contains_key(*name));
        if spec.weight != others.weight || (!both_price && resource.is_none()) {
            return None;
        }
        pools.iter().find_map(|pool| {
            let labels = pool.object.node_labels();
            let (size, what) = pool.catalog.instance_types().iter().find_map(|size| {
                let shared = |o| self.selects(&labels, size, o) && other.selects(&labels, size, o);
                if both_price && size.offerings.iter().any(shared) {
                    return Some((size.name.clone(), "price".to_owned()));
                }
                let what =
                    resource.filter(|_| [self, other].iter().all(|l| l.selects_size(&labels, size)))?;
                Some((size.name.clone(), what.clone()))
            })?;
            let (other, pool) = (other.overlay.name().to_owned(), pool.name().to_owned());
            Some(Rejection::Conflict { other, what, size, pool })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tenon_api::{NodeClassRef, NodePool, NodeSpec, names::label};

    use super::*;

    fn overlaid(specs: &[(&str, Value)]) -> Overlaid {
        let offerings = ["spot", "on-demand"].map(|kind| Offering::new("a", kind, Some(1.0))).into();
        let [capacity, allocatable] = [10, 9].map(|memory| tenon_api::Resources::new(1, memory, 1));
        let size =
            InstanceType { name: "D2".into(), offerings, capacity, allocatable, ..InstanceType::default() };
        let catalog = Arc::new(Catalog::new([size]));
        let spec = || NodeSpec::new(NodeClassRef::new("g", "K", "n"), Vec::new());
        let pools = ["p", "q"]
            .map(|name| Pool::new(Arc::new(NodePool::with_defaults(name, spec())), catalog.clone()));
        let parse = |(name, spec): &(&str, Value)| {
            NodeOverlay::new(name, serde_json::from_value(spec.clone()).unwrap())
        };
        apply(&specs.iter().map(parse).collect::<Vec<_>>(), &pools)
    }

    fn on(key: &str, value: &str) -> Value {
        json!([Requirement::equals(key, value)])
    }

    fn prices(overlaid: &Overlaid, pool: &str) -> Vec<f64> {
        overlaid.catalogs[pool].instance_types()[0].offerings.iter().filter_map(|o| o.price).collect()
    }

    #[test]
    fn the_heaviest_price_wins_and_resources_add_up() {
        let spot = on(label::CAPACITY_TYPE, "spot");
        let found = overlaid(&[
            ("all", json!({"requirements": [], "priceAdjustment": "-50%", "capacity": {"x/a": 1, "x/b": 1}})),
            ("spot", json!({"requirements": spot, "priceAdjustment": "+1", "weight": 2})),
            ("q", json!({"requirements": on(label::NODE_POOL, "q"), "capacity": {"x/a": 8}, "weight": 1})),
        ]);
        assert_eq!(found.rejected, BTreeMap::new());
        assert_eq!(prices(&found, "p"), [2.0, 0.5]);
        let room =
            |pool: &str| ["x/a", "x/b"].map(|r| found.catalogs[pool].instance_types()[0].allocatable.get(r));
        assert_eq!([room("p"), room("q")], [[1, 1], [8, 1]]);
    }

    #[test]
    fn huge_pages_of_every_size_come_out_of_allocatable_memory() {
        let spec =
            json!({"requirements": [], "capacity": {"hugepages-2Mi": 4, "hugepages-1Gi": 2, "x/a": 1}});
        let found = overlaid(&[("huge", spec)]);
        let size = &found.catalogs["p"].instance_types()[0];
        assert_eq!((size.capacity.memory, size.allocatable.memory), (10, 3));
    }

    #[test]
    fn an_overlay_in_conflict_has_no_effect_at_all() {
        let found = overlaid(&[
            ("a", json!({"requirements": on(label::CAPACITY_TYPE, "spot"), "price": "3"})),
            ("b", json!({"requirements": [], "price": "5", "capacity": {"x/a": 1}})),
            ("c", json!({"requirements": on(label::CAPACITY_TYPE, "on-demand"), "price": "7"})),
            ("d", json!({"requirements": [], "capacity": {"cpu": 1}})),
        ]);
        assert_eq!(found.rejected.keys().collect::<Vec<_>>(), ["b", "d"]);
        assert_eq!(prices(&found, "p"), [3.0, 7.0]);
        assert_eq!(found.catalogs["p"].instance_types()[0].capacity.get("x/a"), 0);
    }
}
