//! The labels that a pool's node can be given, beyond those that the cloud decides.

use std::{cmp::Reverse, collections::BTreeSet};

use rustc_hash::FxHashSet;
use tenon_api::{
    Effect, Labels, Operator, Requirement, Taint, Toleration,
    names::{self, label},
};

use super::demand::{Demand, Group, Preference};
use crate::{PodShape, Pool, pod::NodeTerm};

/// What a pool's own spec says about its nodes. That is enough to rule out most pools for most pods.
pub(super) struct PoolLabels<'a> {
    pub pool: &'a Pool,
    fixed: Labels,
    /// The pool's, with canonical keys.
    requirements: Vec<Requirement>,
    /// The keys whose value is chosen for each node.
    open: BTreeSet<String>,
}

/// A pool, with a value chosen for each label that it leaves open.
pub(super) struct Template<'a> {
    pub pool: &'a Pool,
    /// The pool's place in the snapshot.
    pub pool_index: usize,
    pub labels: Labels,
    /// The pool's, with canonical keys.
    pub requirements: &'a [Requirement],
}

/// Spreading over open labels multiplies templates; this bounds the product for one kind of pod.
const MOST_SPREAD_VARIANTS: usize = 64;

pub(super) fn untolerated<'t>(taints: &'t [Taint], by: &[Toleration], soft_too: bool) -> Option<&'t Taint> {
    taints
        .iter()
        .find(|taint| (soft_too || taint.effect != Effect::PreferNoSchedule) && !taint.is_tolerated_by(by))
}

/// A CSI driver that the group's pods need, and the pool's nodes lack.
pub(super) fn missing_driver<'g>(pool: &Pool, group: &'g Group) -> Option<&'g String> {
    group.traits.volumes.by_driver.keys().find(|driver| pool.missing_drivers.contains(*driver))
}

/// Whether the group tolerates the pool's taints, and its nodes lack no feature or driver that the group needs.
pub(super) fn admits(pool: &Pool, group: &Group, soft_too: bool) -> bool {
    untolerated(pool.object.spec.template.spec.taints(), &group.shape.tolerations, soft_too).is_none()
        && group.shape.node_features.missing_from(pool.node_features).is_none()
        && missing_driver(pool, group).is_none()
}

/// The labels that a node gets once it has joined, whatever its pool.
fn late_label(key: &str) -> Option<&'static str> {
    match key {
        label::REGISTERED | label::INITIALIZED => Some("true"),
        // No label can have this value, so no pod can ask for it.
        label::HOSTNAME | label::NODE_NAME => Some("<new>"),
        _ => None,
    }
}

/// The templates of the pools that some pending pod could use, in the order that breaks ties in price.
pub(super) fn all<'a>(pools: &'a [PoolLabels<'a>], demand: &Demand) -> Vec<Template<'a>> {
    let mut seen = FxHashSet::default();
    let distinct: Vec<_> = (demand.groups.iter())
        .filter(|Group { shape, traits, .. }| {
            let drivers = Vec::from_iter(traits.volumes.by_driver.keys());
            seen.insert((
                &shape.node_selector,
                &shape.required_terms,
                &shape.tolerations,
                shape.node_features,
                drivers,
            ))
        })
        .collect();
    let is_usable = |own: &PoolLabels| {
        let is_wanted = |group: &&Group| own.may_suit(group.shape) && admits(own.pool, group, false);
        own.pool.blocked.is_none() && !own.pool.object.is_static() && distinct.iter().any(is_wanted)
    };
    let mut usable: Vec<_> = pools.iter().enumerate().filter(|(_, own)| is_usable(own)).collect();
    usable.sort_by_key(|(_, own)| Reverse(own.pool.name()));
    let open = usable.iter().flat_map(|(_, own)| &own.open).map(String::as_str).collect();
    let demands = label_demands(demand, &open);
    usable.into_iter().flat_map(|(index, own)| own.templates(index, &demands)).collect()
}

impl<'a> PoolLabels<'a> {
    pub fn new(pool: &'a Pool) -> Self {
        let written = &pool.object.spec.template.spec.requirements;
        let requirements: Vec<_> = written.iter().map(|r| r.clone().canonical()).collect();
        let fixed = pool.object.node_labels();
        let custom =
            requirements.iter().map(|r| &r.key).filter(|key| !pool.catalog.label_keys.contains(*key));
        let open =
            pool.catalog.selectable_labels.keys().chain(custom).filter(|key| !fixed.contains_key(*key));
        let open = open.cloned().collect();
        Self { pool, fixed, requirements, open }
    }

    /// Whether no node of the pool meets the requirement, whatever its size.
    pub fn rules_out(&self, wanted: &Requirement) -> bool {
        let key = wanted.key.as_str();
        if let Some(value) = self.fixed.get(key).map(String::as_str).or(late_label(key)) {
            !wanted.allows(Some(value))
        } else if self.open.contains(key) {
            let is_allowed =
                |value: &String| self.requirements.iter().all(|r| r.key != key || r.allows(Some(value)));
            wanted.operator == Operator::In && !wanted.values.iter().any(is_allowed)
        } else {
            !wanted.allows(None) && !self.pool.catalog.label_keys.contains(key)
        }
    }

    pub fn may_suit(&self, shape: &PodShape) -> bool {
        let is_open = |term: &NodeTerm| !term.iter().any(|wanted| self.rules_out(wanted));
        is_open(&shape.node_selector)
            && (shape.required_terms.is_empty() || shape.required_terms.iter().any(is_open))
    }

    /// The values that the pool's spec gives or lists for a label.
    pub fn values(&self, key: &str) -> Vec<&str> {
        let listing = self.requirements.iter().filter(|r| r.key == key && r.operator == Operator::In);
        self.fixed.get(key).into_iter().chain(listing.flat_map(|r| &r.values)).map(String::as_str).collect()
    }

    /// One for each set of open labels that some pod asks for, the default first.
    fn templates(&'a self, pool_index: usize, demands: &BTreeSet<LabelDemand>) -> Vec<Template<'a>> {
        let (pool, requirements) = (self.pool, self.requirements.as_slice());
        let mut label_sets = Vec::new();
        for (wanted, spread_keys) in
            demands.iter().filter(|(wanted, _)| !wanted.iter().any(|r| self.rules_out(r)))
        {
            let mut variants = vec![self.fixed.clone()];
            for key in &self.open {
                let all = requirements.iter().chain(wanted.iter().copied()).filter(|r| r.key == *key);
                let mut values = values(&all.collect::<Vec<_>>(), pool.catalog.selectable_labels.get(key));
                values.truncate(if spread_keys.contains(&key.as_str()) { values.len() } else { 1 });
                let with = |labels: &Labels, value: &Option<String>| {
                    let mut labels = labels.clone();
                    labels.extend(value.clone().map(|value| (key.clone(), value)));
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
        label_sets.into_iter().map(|labels| Template { pool, pool_index, labels, requirements }).collect()
    }
}

impl Template<'_> {
    /// The value of a label that the cloud does not set, once the node is initialized.
    pub fn label(&self, key: &str) -> Option<&str> {
        late_label(key).or_else(|| self.labels.get(key).map(String::as_str))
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
