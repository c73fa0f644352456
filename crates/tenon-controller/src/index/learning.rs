//! What real nodes teach about the catalog's predictions, so that a wrong one is not bought twice.

use std::collections::BTreeMap;

use tenon_api::{
    NodeClaim, Resources,
    names::{condition, label},
};
use tenon_planner::{Catalog, Observed, PodShape};

use super::{Index, NodeInfo};

/// The lessons of nodes that are gone, by pool and instance type.
#[derive(Debug, Default)]
pub(super) struct Lessons(BTreeMap<(String, String), Lesson>);

#[derive(Clone, Debug)]
struct Lesson {
    /// A lesson holds only while the catalog still makes the prediction that it corrects.
    predicted: Resources,
    observed: Observed,
}

impl Lessons {
    pub fn forget_pool(&mut self, pool: &str) {
        self.0.retain(|(of, _), _| of != pool);
    }

    pub fn forget_daemon_set(&mut self, id: &str) {
        for lesson in self.0.values_mut() {
            lesson.observed.daemon_sets.remove(id);
        }
    }
}

impl Index {
    pub(super) fn remember_lessons_of(&mut self, node: &NodeInfo) {
        let Some(claim) = self.claim_of(node) else { return };
        if let (Some(pool), Some((size, lesson))) = (claim.pool(), self.lesson(claim, node)) {
            let key = (pool.to_owned(), size.to_owned());
            self.lessons.0.insert(key, lesson);
        }
    }

    /// The corrections for one pool, by instance type. A live node overrules one that is gone.
    pub(super) fn observed(&self, pool: &str, catalog: &Catalog) -> BTreeMap<String, Observed> {
        let past = self.lessons.0.iter().filter(|((of, _), _)| of == pool);
        let claims = self.claims().filter(|claim| claim.pool() == Some(pool));
        let live = claims.filter_map(|claim| self.lesson(claim, self.node_of(claim)?));

        let mut observed = BTreeMap::<String, Observed>::new();
        for (size, lesson) in past.map(|((_, size), lesson)| (size.as_str(), lesson.clone())).chain(live) {
            if catalog.get(size).is_some_and(|size| size.allocatable == lesson.predicted) {
                let entry = observed.entry(size.to_owned()).or_default();
                entry.allocatable = lesson.observed.allocatable;
                entry.daemon_sets.extend(lesson.observed.daemon_sets);
            }
        }
        observed
    }

    fn lesson<'a>(&self, claim: &'a NodeClaim, node: &NodeInfo) -> Option<(&'a str, Lesson)> {
        let status =
            claim.status.as_ref().filter(|status| status.conditions.is_true(condition::INITIALIZED))?;
        let foreseen = claim.metadata.labels.as_ref()?;
        let unforeseen = |shape: &PodShape| {
            let mut requirements = shape.node_selector.iter().chain(shape.required_terms.iter().flatten());
            !shape.selects(foreseen) && requirements.all(|requirement| requirement.key != label::HOSTNAME)
        };
        let late = self.daemon_sets().filter(|set| set.shape.selects(&node.labels) && unforeseen(&set.shape));
        let daemon_sets = late.map(|set| set.id.clone()).collect();
        let observed = Observed { allocatable: node.allocatable.clone(), daemon_sets };
        Some((
            claim.label(label::INSTANCE_TYPE)?,
            Lesson { predicted: (&status.allocatable).into(), observed },
        ))
    }
}
