//! Topology spread, pod affinity and anti-affinity. A plan has no order, so each rule is judged by the
//! order of binding that suits it best.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::{Effect, Labels, names::label};

use super::{
    Verdict,
    host::{Form, Host},
    violation,
};
use crate::{
    Options, Pod, PodShape, Snapshot,
    pod::{AffinityTerm, Spread},
};

/// The pods of one shape, each with its host.
struct Kin<'a> {
    shape: &'a PodShape,
    pods: Vec<(usize, &'a Pod)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Domain<'a> {
    Host(usize),
    Value(&'a str),
}

struct Census<'a> {
    snapshot: &'a Snapshot,
    hosts: &'a [Host<'a>],
    added: Vec<Kin<'a>>,
    residents: Vec<Kin<'a>>,
}

/// The domains that each host could be in. `None` is outside all of them.
struct Map<'a>(Vec<Vec<Option<Domain<'a>>>>);

pub(super) fn check<'a>(snapshot: &'a Snapshot, options: &'a Options, hosts: &'a [Host<'a>]) -> Verdict {
    let added = by_shape(hosts, |host| &host.added, |_| true);
    let has_rules = |shape: &PodShape| {
        !(shape.affinities.is_empty()
            && shape.anti_affinities.is_empty()
            && spreads(shape, options).is_empty())
    };
    let needs_all = added.iter().any(|kin| has_rules(kin.shape));
    let residents =
        by_shape(hosts, |host| host.residents, |shape| needs_all || !shape.anti_affinities.is_empty());
    let census = Census { snapshot, hosts, added, residents };
    let mut maps = FxHashMap::default();

    let repelling =
        census.added.iter().map(|kin| (kin, true)).chain(census.residents.iter().map(|kin| (kin, false)));
    let terms =
        repelling.flat_map(|owner| required(&owner.0.shape.anti_affinities).map(move |term| (term, owner)));
    for (term, owners) in gather(terms) {
        let key = term.topology_key.as_str();
        census.apart(term, &owners, maps.entry(key).or_insert_with(|| census.map(key, |_| true)))?;
    }
    census.apart_from_daemons()?;
    for (terms, owners) in
        gather(census.added.iter().map(|kin| (required(&kin.shape.affinities).collect::<Vec<_>>(), kin)))
    {
        for key in terms.iter().map(|term| term.topology_key.as_str()) {
            census.near(&terms, &owners, maps.entry(key).or_insert_with(|| census.map(key, |_| true)))?;
        }
    }
    let mut maps = FxHashMap::default();
    let constraints = census.added.iter().flat_map(|kin| {
        let (shape, hard) =
            (kin.shape, || spreads(kin.shape, options).iter().filter(|spread| spread.required));
        let keys: Vec<_> = hard().map(|spread| spread.topology_key.as_str()).collect();
        let workload = shape.owner.as_ref().filter(|_| shape.spreads.is_empty());
        hard().map(move |spread| {
            let affinity = spread.honors_affinity.then_some((&shape.node_selector, &shape.required_terms));
            let scope = (
                &spread.topology_key,
                keys.clone(),
                affinity,
                spread.honors_taints.then_some(&shape.tolerations),
            );
            ((spread, &shape.namespace, workload, scope), kin)
        })
    });
    for ((spread, namespace, workload, scope), owners) in gather(constraints) {
        let shape = owners[0].shape;
        let map = maps.entry(scope).or_insert_with_key(|(key, keys, ..)| {
            census.map(key, |form| {
                let mut taints = form.taints.iter().filter(|taint| taint.effect != Effect::PreferNoSchedule);
                keys.iter().all(|key| *key == label::HOSTNAME || form.labels.contains_key(*key))
                    && (!spread.honors_affinity || shape.selects(&form.labels))
                    && (!spread.honors_taints
                        || taints.all(|taint| taint.is_tolerated_by(&shape.tolerations)))
            })
        });
        let has_selector = spread.selector.0.as_ref().is_some_and(|all| !all.is_empty());
        let counts = |other: &PodShape| match workload {
            Some(owner) => other.owner.as_ref() == Some(owner) && other.namespace == *namespace,
            None => has_selector && spread.selector.matches(&other.labels) && other.namespace == *namespace,
        };
        census.spread(spread, &owners, counts, map)?;
    }
    Ok(())
}

fn spreads<'a>(shape: &'a PodShape, options: &'a Options) -> &'a [Spread] {
    if shape.takes_default_spreads() { &options.default_spreads } else { &shape.spreads }
}

fn required(terms: &[AffinityTerm]) -> impl Iterator<Item = &AffinityTerm> {
    terms.iter().filter(|term| term.weight.is_none())
}

/// Groups values by key, in the order that the keys first appear.
fn gather<K: Clone + Eq + std::hash::Hash, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut groups, mut known) = (Vec::<(K, Vec<V>)>::new(), FxHashMap::default());
    for (key, value) in pairs {
        let at = *known.entry(key).or_insert_with_key(|key: &K| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[at].1.push(value);
    }
    groups
}

fn by_shape<'a>(
    hosts: &'a [Host<'a>],
    pods: impl Fn(&'a Host) -> &'a [Arc<Pod>],
    matters: impl Fn(&PodShape) -> bool,
) -> Vec<Kin<'a>> {
    let all = hosts.iter().enumerate().flat_map(|(at, host)| pods(host).iter().map(move |pod| (at, &**pod)));
    let all =
        all.filter(|(_, pod)| matters(&pod.shape)).map(|(at, pod)| (Arc::as_ptr(&pod.shape), (at, pod)));
    gather(all).into_iter().map(|(_, pods)| Kin { shape: &pods[0].1.shape, pods }).collect()
}

impl<'a> Map<'a> {
    /// The domain of a pod's host, which must not depend on the fallback that is launched.
    fn of(&self, (host, pod): (usize, &Pod)) -> Result<Option<Domain<'a>>, super::Violation> {
        match self.0[host].as_slice() {
            [only] => Ok(*only),
            _ => Err(violation(pod.id(), "its topology domain depends on which fallback is launched")),
        }
    }
}

impl<'a> Census<'a> {
    fn map(&self, key: &str, covers: impl Fn(&Form) -> bool) -> Map<'a> {
        let mut known = FxHashMap::default();
        let domains = self.hosts.iter().enumerate().map(|(at, host)| {
            if key == label::HOSTNAME {
                return vec![Some(Domain::Host(at))];
            }
            let values = || {
                let values = host.forms.iter().map(|form| form.labels.get(key).filter(|_| covers(form)));
                let distinct: BTreeMap<_, _> =
                    values.map(|value| (value, value.map(|v| Domain::Value(v)))).collect();
                distinct.into_values().collect::<Vec<_>>()
            };
            known.entry(host.identity()).or_insert_with(values).clone()
        });
        Map(domains.collect())
    }

    fn selects(&self, term: &AffinityTerm, shape: &PodShape) -> bool {
        let no_labels = Labels::new();
        let labels = || self.snapshot.namespaces.get(&shape.namespace).unwrap_or(&no_labels);
        term.selector.matches(&shape.labels)
            && (term.namespaces.contains(&shape.namespace) || term.namespace_selector.matches(labels()))
    }

    /// Each owner comes with whether the plan adds it.
    fn apart(&self, term: &AffinityTerm, owners: &[(&Kin<'a>, bool)], map: &Map<'a>) -> Verdict {
        let adds_owner = owners.iter().any(|(_, is_added)| *is_added);
        let residents = self.residents.iter().filter(|_| adds_owner).map(|kin| (kin, false));
        let all = self.added.iter().map(|kin| (kin, true)).chain(residents);
        let mut selected = FxHashMap::<_, Vec<_>>::default();
        for (kin, is_added) in all.filter(|(kin, _)| self.selects(term, kin.shape)) {
            for (host, pod) in &kin.pods {
                map.0[*host]
                    .iter()
                    .flatten()
                    .for_each(|at| selected.entry(at).or_default().push((*pod, is_added)));
            }
        }
        for (kin, is_added) in owners.iter().filter(|_| !selected.is_empty()) {
            for (host, pod) in &kin.pods {
                let mut others = map.0[*host].iter().flatten().filter_map(|at| selected.get(at)).flatten();
                if let Some((other, _)) =
                    others.find(|(other, added)| (*is_added || *added) && !std::ptr::eq(*other, *pod))
                {
                    return Err(violation(
                        pod.id(),
                        format!("must not share a {} with {}", term.topology_key, other.id()),
                    ));
                }
            }
        }
        Ok(())
    }

    fn apart_from_daemons(&self) -> Verdict {
        let repels = |a: &PodShape, b: &PodShape| {
            required(&a.anti_affinities)
                .any(|term| term.topology_key == label::HOSTNAME && self.selects(term, b))
        };
        for set in &self.snapshot.daemon_sets {
            let clashing = self
                .added
                .iter()
                .filter(|kin| repels(kin.shape, &set.shape) || repels(&set.shape, kin.shape));
            for (host, pod) in clashing.flat_map(|kin| &kin.pods) {
                if self.hosts[*host].forms.iter().any(|form| form.daemons.contains(&&*set.shape)) {
                    return Err(violation(
                        pod.id(),
                        format!("must not share a node with DaemonSet {}", set.id),
                    ));
                }
            }
        }
        Ok(())
    }

    fn near(&self, terms: &[&AffinityTerm], owners: &[&Kin<'a>], map: &Map<'a>) -> Verdict {
        let matches = |kin: &Kin| terms.iter().all(|term| self.selects(term, kin.shape));
        let settled =
            |kin: &Kin<'a>| -> Vec<_> { kin.pods.iter().filter_map(|pod| map.of(*pod).ok()?).collect() };
        let mut anchored: FxHashSet<_> =
            self.residents.iter().filter(|kin| matches(kin)).flat_map(settled).collect();
        let may_seed = anchored.is_empty();
        let others = self.added.iter().filter(|kin| !owners.iter().any(|owner| std::ptr::eq(*owner, *kin)));
        anchored.extend(others.filter(|kin| matches(kin)).flat_map(settled));
        // The first pod of a set that selects itself may go anywhere, and the others follow it.
        let seeds = owners.iter().filter(|kin| may_seed && matches(kin)).flat_map(|kin| settled(kin));
        let seed = seeds.into_iter().find(|domain| !anchored.contains(domain));
        anchored.extend(seed);
        for pod in owners.iter().flat_map(|kin| &kin.pods) {
            if !map.of(*pod)?.is_some_and(|domain| anchored.contains(&domain)) {
                return Err(violation(pod.1.id(), "is not near a pod that its affinity selects"));
            }
        }
        Ok(())
    }

    fn spread(
        &self,
        spread: &Spread,
        owners: &[&Kin<'a>],
        counts: impl Fn(&PodShape) -> bool,
        map: &Map<'a>,
    ) -> Verdict {
        // What a domain must hold when its last owner binds, and what it holds in the end.
        let (mut least, mut last) = (FxHashMap::<_, i64>::default(), FxHashMap::<_, i64>::default());
        for pod in self.residents.iter().filter(|kin| counts(kin.shape)).flat_map(|kin| &kin.pods) {
            let Some(domain) = map.of(*pod)?.filter(|_| pod.1.deleted_at.is_none()) else { continue };
            *least.entry(domain).or_default() += 1;
            *last.entry(domain).or_default() += 1;
        }
        for (kins, tally) in [(&self.added.iter().collect::<Vec<_>>()[..], &mut last), (owners, &mut least)] {
            for pod in kins.iter().filter(|kin| counts(kin.shape)).flat_map(|kin| &kin.pods) {
                map.of(*pod)?.into_iter().for_each(|domain| *tally.entry(domain).or_default() += 1);
            }
        }
        // An empty node can join at any time, so the emptiest host counts as zero.
        let per_host = spread.topology_key == label::HOSTNAME;
        let domains: FxHashSet<_> = map.0.iter().filter(|_| !per_host).flatten().flatten().collect();
        let enough = domains.len() >= spread.min_domains.and_then(|least| least.try_into().ok()).unwrap_or(1);
        let floor = domains.iter().map(|domain| last.get(domain).map_or(0, |n| *n)).min().filter(|_| enough);
        for pod in owners.iter().flat_map(|kin| &kin.pods) {
            let skew = map.of(*pod)?.map(|domain| least.get(&domain).map_or(0, |n| *n) - floor.unwrap_or(0));
            if skew.is_none_or(|skew| skew > spread.max_skew.max(1).into()) {
                return Err(violation(pod.1.id(), format!("breaks its spread over {}", spread.topology_key)));
            }
        }
        Ok(())
    }
}
