//! NodeOverlays, and the pools' catalogs with the overlays applied.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tenon_api::NodeOverlay;
use tenon_planner::{
    Pool,
    overlay::{self, Overlaid},
};

#[derive(Debug, Default)]
pub(crate) struct Overlays {
    objects: BTreeMap<String, Arc<NodeOverlay>>,
    /// The last result, and the pools that it was worked out for.
    cache: Mutex<Option<(Vec<Pool>, Arc<Overlaid>)>>,
}

impl Overlays {
    pub fn objects(&self) -> impl Iterator<Item = &Arc<NodeOverlay>> {
        self.objects.values()
    }

    pub fn set(&mut self, name: &str, overlay: Option<NodeOverlay>) {
        if overlay.as_ref().map(|new| &new.spec) != self.objects.get(name).map(|old| &old.spec) {
            self.cache.get_mut().take();
        }
        match overlay {
            Some(overlay) => self.objects.insert(name.to_owned(), Arc::new(overlay)),
            None => self.objects.remove(name),
        };
    }

    /// The result is worked out again only after an overlay, a pool's template or a catalog has changed.
    pub fn apply_to(&self, pools: impl Iterator<Item = Pool>) -> Arc<Overlaid> {
        if self.objects.is_empty() {
            return Arc::default();
        }
        let pools: Vec<_> = pools.collect();
        let is_same = |(a, b): (&Pool, &Pool)| {
            (a.name(), &a.object.spec.template) == (b.name(), &b.object.spec.template)
                && Arc::ptr_eq(&a.catalog, &b.catalog)
        };
        let mut cache = self.cache.lock();
        cache.take_if(|(known, _)| known.len() != pools.len() || !known.iter().zip(&pools).all(is_same));
        let (_, overlaid) = cache.get_or_insert_with(|| {
            let overlaid = overlay::apply(self.objects().map(Arc::as_ref), &pools);
            (pools, Arc::new(overlaid))
        });
        overlaid.clone()
    }
}
