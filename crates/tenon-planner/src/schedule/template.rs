//! The labels that a pool's node can be given, beyond those that the cloud decides.

use std::collections::BTreeSet;

use tenon_api::{
    Labels, Requirement,
    names::{self, label},
};

use super::demand::{Demand, Preference};
use crate::Pool;

/// A pool, with a value chosen for each label that it leaves open.
pub(super) struct Template<'a> {
    pub pool: &'a Pool,
    /// The pool's place in the snapshot.
    pub pool_index: usize,
    pub labels: Labels,
    /// The pool's, with canonical keys.
    pub requirements: Vec<Requirement>,
}

/// Spreading over open labels multiplies templates; this bounds the product for one kind of pod.
const MOST_SPREAD_VARIANTS: usize = 64;

impl<'a> Template<'a> {
    /// One for each set of open labels that some pod asks for, the default first.
    pub fn all(pool: &'a Pool, pool_index: usize, demand: &Demand) -> Vec<Self> {
        let template = &pool.object.spec.template;
        let requirements: Vec<_> = template.spec.requirements.iter().map(|r| r.clone().canonical()).collect();
        let fixed = pool.object.node_labels();

        let custom =
            requirements.iter().map(|r| &r.key).filter(|key| !pool.catalog.label_keys.contains(*key));
        let open =
            pool.catalog.selectable_labels.keys().chain(custom).filter(|key| !fixed.contains_key(*key));
        let open: BTreeSet<&str> = open.map(String::as_str).collect();

        let mut label_sets = Vec::new();
        for (wanted, spread_keys) in label_demands(demand, &open) {
            let mut variants = vec![fixed.clone()];
            for key in &open {
                let all = requirements.iter().chain(wanted.iter().copied()).filter(|r| r.key == *key);
                let mut values = values(&all.collect::<Vec<_>>(), pool.catalog.selectable_labels.get(*key));
                values.truncate(if spread_keys.contains(key) { values.len() } else { 1 });
                let with = |labels: &Labels, value: &Option<String>| {
                    let mut labels = labels.clone();
                    labels.extend(value.clone().map(|value| ((*key).to_owned(), value)));
                    labels
                };
                let product = variants.iter().flat_map(|labels| values.iter().map(move |v| with(labels, v)));
                variants = product.take(MOST_SPREAD_VARIANTS).collect();
            }
            for labels in variants {
                if !label_sets.contains(&labels) {
                    label_sets.push(labels);
                }
            }
        }
        let template = |labels| Self { pool, pool_index, labels, requirements: requirements.clone() };
        label_sets.into_iter().map(template).collect()
    }

    /// The value of a label that the cloud does not set, once the node is initialized.
    pub fn label(&self, key: &str) -> Option<&str> {
        match key {
            label::REGISTERED | label::INITIALIZED => Some("true"),
            // No label can have this value, so no pod can ask for it.
            label::HOSTNAME => Some("<new>"),
            _ => self.labels.get(key).map(String::as_str),
        }
    }

    /// The requirements whose `minValues` the choice of sizes must meet.
    pub fn min_values(&self) -> impl Iterator<Item = (&Requirement, usize)> {
        let sold = self.requirements.iter().filter(|r| self.pool.catalog.label_keys.contains(&r.key));
        sold.filter_map(|requirement| Some((requirement, requirement.min_values?.try_into().ok()?)))
    }
}

type LabelDemand<'d> = (Vec<&'d Requirement>, Vec<&'d str>);

/// What pods require of open labels, each with the open labels that they spread over.
fn label_demands<'d>(demand: &'d Demand, open: &BTreeSet<&str>) -> BTreeSet<LabelDemand<'d>> {
    let mut label_demands = BTreeSet::from([LabelDemand::default()]);
    for group in demand.groups.iter().filter(|_| !open.is_empty()) {
        let preferred = group.traits.preferences.iter().filter_map(|preference| match preference {
            Preference::Node(term) => Some(Some(*term)),
            _ => None,
        });
        let preferred: Vec<_> = preferred.chain([None]).collect();
        let keys: Vec<_> =
            group.owned().map(|id| demand.rules[id].key).filter(|k| open.contains(k)).collect();
        let terms = &group.shape.required_terms;
        for term in 0..terms.len().max(1) {
            for preferred in &preferred {
                let all = [Some(&group.shape.node_selector), terms.get(term), *preferred];
                let wanted = all.into_iter().flatten().flatten().filter(|r| open.contains(r.key.as_str()));
                label_demands.insert((wanted.collect(), keys.clone()));
            }
        }
    }
    label_demands
}

/// Values that meet all the requirements on one label, the most natural first. `None` is no label.
fn values(requirements: &[&Requirement], selectable: Option<&Vec<String>>) -> Vec<Option<String>> {
    let allowed = |value: &Option<String>| requirements.iter().all(|r| r.allows(value.as_deref()));
    if let Some(values) = selectable {
        return values.iter().cloned().map(Some).filter(allowed).collect();
    }
    let named = requirements.iter().flat_map(|r| &r.values).cloned().map(Some);
    let found: Vec<_> = [None].into_iter().chain(named).filter(allowed).collect();
    if !found.is_empty() {
        return found;
    }
    // No listed value will do, so only Gt, Lt, NotIn and Exists are left. Try the numbers next to each bound:
    // among more of them than there are listed values, one is not excluded.
    let reach = requirements.iter().map(|r| r.values.len()).sum::<usize>();
    let steps = || (0..).take(reach + 2);
    let bounds = requirements.iter().filter(|r| r.operator.is_comparison());
    let bounds = bounds.filter_map(|r| r.values.first()?.parse::<i64>().ok()).chain([0]);
    let numbers =
        bounds.flat_map(|at| steps().flat_map(move |n| [at.saturating_add(n), at.saturating_sub(n)]));
    let numbers = numbers.filter(|number| *number >= 0).map(|number| number.to_string());
    [names::MANAGER.to_owned()].into_iter().chain(numbers).map(Some).find(allowed).into_iter().collect()
}
