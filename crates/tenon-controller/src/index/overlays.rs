//! NodeOverlays, and the catalogs that they make of the pools' own.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tenon_api::{NodeOverlay, QuantityError, names::condition};
use tenon_planner::{
    Catalog, Pool, Snapshot,
    overlay::{self, Overlaid},
};

use super::{Change, Index, Indexed, View};

#[derive(Debug, Default)]
pub(super) struct Overlays {
    objects: BTreeMap<String, Arc<NodeOverlay>>,
    /// The last result, with the pools that it holds for.
    applied: Mutex<Option<(Vec<Pool>, Arc<Overlaid>)>>,
}

impl Indexed for NodeOverlay {
    fn store(index: &mut Index, key: &str, overlay: Option<Self>) -> Result<(), QuantityError> {
        let overlays = &mut index.overlays;
        if overlay.as_ref().map(|new| &new.spec) != overlays.objects.get(key).map(|old| &old.spec) {
            overlays.applied.get_mut().take();
        }
        super::apply::put(&mut overlays.objects, key, overlay.map(Arc::new));
        index.note(Change::Other);
        Ok(())
    }
}

impl Index {
    pub fn overlays(&self) -> impl Iterator<Item = &Arc<NodeOverlay>> {
        self.overlays.objects.values()
    }

    /// What the overlays come to. It is worked out again only after they, a pool or a catalog changed.
    pub fn overlaid(&self, view: &View) -> Arc<Overlaid> {
        if self.overlays.objects.is_empty() {
            return Arc::default();
        }
        let pools = self.pools().filter(|pool| (view.manages)(pool.class()));
        let pools: Vec<_> =
            pools.filter_map(|pool| Some(Pool::new(pool.clone(), (view.catalog)(pool.class())?))).collect();
        let same = |(a, b): (&Pool, &Pool)| {
            (a.name(), &a.object.spec.template) == (b.name(), &b.object.spec.template)
                && Arc::ptr_eq(&a.catalog, &b.catalog)
        };
        let mut applied = self.overlays.applied.lock();
        applied.take_if(|(known, _)| known.len() != pools.len() || !known.iter().zip(&pools).all(same));
        let (_, overlaid) = applied.get_or_insert_with(|| {
            let overlaid = overlay::apply(self.overlays().map(Arc::as_ref), &pools);
            (pools, Arc::new(overlaid))
        });
        overlaid.clone()
    }

    /// Gives pools their overlaid catalogs, and their nodes the prices and resources in those.
    pub(super) fn apply_overlays(&self, view: &View, snapshot: &mut Snapshot) {
        let overlaid = self.overlaid(view);
        for pool in &mut snapshot.pools {
            pool.catalog = overlaid.catalogs.get(pool.name()).unwrap_or(&pool.catalog).clone();
        }
        for node in &mut snapshot.nodes {
            let catalog: Option<&Arc<Catalog>> = node.pool().and_then(|pool| overlaid.catalogs.get(pool));
            let Some((size, offering)) = catalog.and_then(|catalog| catalog.find(&node.choice()?)) else {
                continue;
            };
            let node = Arc::make_mut(node);
            node.price = offering.price.or(node.price);
            if node.claim.as_ref().is_some_and(|claim| !claim.conditions().is_true(condition::INITIALIZED)) {
                for (name, amount) in size.allocatable.extended() {
                    node.capacity.set(name, node.capacity.get(name).max(amount));
                    node.allocatable.set(name, node.allocatable.get(name).max(amount));
                }
            }
        }
    }
}
