//! Finds the classes and pools that a change would leave not Ready.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use tenon_api::{NodeClassRef, NodePool, text};

use crate::{
    OfflineCloud,
    cluster::{ClassObject, Cluster},
};

/// What the cluster says before the change. A status in the changed files does not count: it is as old as their
/// export, and applying them ignores it.
pub struct Baseline {
    classes: BTreeMap<NodeClassRef, ClassObject>,
    /// A dump may leave classes out. One that a working pool names exists all the same.
    classes_in_use: BTreeSet<NodeClassRef>,
    control_plane: Option<String>,
}

impl Baseline {
    pub fn of<C: OfflineCloud>(cluster: &Cluster<C>) -> Self {
        let working = cluster.index.pools().filter(|pool| tenon_state::why_not_ready(pool).is_none());
        let from_status = || cluster.classes.values().find_map(C::control_plane_version).map(str::to_owned);
        Self {
            classes: cluster.class_objects.clone(),
            classes_in_use: working.map(|pool| pool.class().clone()).collect(),
            control_plane: cluster.control_plane_version.clone().or_else(from_status),
        }
    }

    /// Judges the objects in `applied`, by kind and name, and the pools of its classes. Any other object is no worse
    /// for the change.
    pub fn check<C: OfflineCloud>(
        &self,
        cluster: &mut Cluster<C>,
        applied: &BTreeSet<(String, String)>,
    ) -> anyhow::Result<()> {
        let is_applied = |kind: &str, name: &str| applied.contains(&(kind.to_owned(), name.to_owned()));
        let mut lines = Vec::new();
        let mut report = |kind: &str, name: &str, problem: Option<String>| {
            lines.extend(problem.map(|problem| text::printable(&format!("  {kind} {name}: {problem}"))));
        };
        let classes = cluster.classes.keys().filter(|class| is_applied(&class.kind, &class.name));
        for class in classes.clone() {
            report(&class.kind, &class.name, self.class_problem(cluster, class));
        }
        for pool in cluster.index.pools() {
            let class = pool.class();
            let of_class = || {
                let problem = self.class_problem(cluster, class)?;
                Some(format!("its class is {} {}: {problem}", class.kind, class.name))
            };
            if is_applied("NodePool", pool.name()) {
                report("NodePool", pool.name(), own_problem::<C>(pool).or_else(of_class));
            } else if is_applied(&class.kind, &class.name) {
                report("NodePool", pool.name(), of_class());
            }
        }
        ensure!(lines.is_empty(), "after this change, these would not be Ready:\n{}", lines.join("\n"));

        let changed = classes.filter(|class| self.unchanged(cluster, class).is_none());
        let names = text::list(changed.map(|class| format!("{} {}", class.kind, class.name)), 3);
        if !names.is_empty() {
            cluster.note(format!("Whether the cloud has what {names} would use was not checked."));
        }
        Ok(())
    }

    fn class_problem<C: OfflineCloud>(&self, cluster: &Cluster<C>, name: &NodeClassRef) -> Option<String> {
        let Some(class) = cluster.classes.get(name) else {
            let is_read = C::OTHER_CLASSES.iter().chain([&C::OWN_CLASS]).any(|api| api.kind == name.kind);
            let is_missing = is_read && !self.classes_in_use.contains(name);
            return is_missing.then(|| "it is in neither the cluster nor the files".to_owned());
        };
        if self.classes.get(name).is_some_and(|old| old.is_deleted) {
            return Some("it is being deleted".to_owned());
        }
        C::class_problem(class, self.control_plane.as_deref())
            .or_else(|| self.unchanged(cluster, name)?.why_not_ready.clone())
    }

    /// The class as it was, if its spec is still the same.
    fn unchanged<C: OfflineCloud>(&self, cluster: &Cluster<C>, name: &NodeClassRef) -> Option<&ClassObject> {
        let new = cluster.class_objects.get(name)?;
        self.classes.get(name).filter(|old| old.spec == new.spec)
    }
}

fn own_problem<C: OfflineCloud>(pool: &NodePool) -> Option<String> {
    let problems = [pool.problems(), C::pool_problems(pool)].concat();
    (!problems.is_empty()).then(|| text::list(problems, 5))
}
