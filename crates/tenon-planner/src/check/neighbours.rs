//! Topology spread, pod affinity and anti-affinity. A plan does not say in which order pods bind, so a rule
//! passes if some order would satisfy it.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::{Effect, Labels, names::label};

use super::{
    Outcome,
    host::{Host, PossibleNode},
    violation,
};
use crate::{
    Options, Pod, PodShape, Snapshot,
    pod::{AffinityTerm, Spread},
};

/// The pods of one shape, each with its host.
struct ShapeGroup<'a> {
    shape: &'a PodShape,
    pods: Vec<(usize, &'a Pod)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Domain<'a> {
    Host(usize),
    Value(&'a str),
}

struct PodLocations<'a> {
    snapshot: &'a Snapshot,
    hosts: &'a [Host<'a>],
    added: Vec<ShapeGroup<'a>>,
    residents: Vec<ShapeGroup<'a>>,
}

/// The domains that each host could be in. `None` is outside all of them.
struct HostDomains<'a>(Vec<Vec<Option<Domain<'a>>>>);

pub(super) fn check<'a>(snapshot: &'a Snapshot, options: &'a Options, hosts: &'a [Host<'a>]) -> Outcome {
    let added = by_shape(hosts, |host| &host.added, |_| true);
    let has_rules = |shape: &PodShape| {
        !(shape.affinities.is_empty()
            && shape.anti_affinities.is_empty()
            && spreads(shape, options).is_empty())
    };
    let needs_all = added.iter().any(|group| has_rules(group.shape));
    let residents =
        by_shape(hosts, |host| host.residents, |shape| needs_all || !shape.anti_affinities.is_empty());
    let locations = PodLocations { snapshot, hosts, added, residents };
    let mut maps = FxHashMap::default();

    let repelling = locations
        .added
        .iter()
        .map(|group| (group, true))
        .chain(locations.residents.iter().map(|group| (group, false)));
    let terms =
        repelling.flat_map(|owner| required(&owner.0.shape.anti_affinities).map(move |term| (term, owner)));
    for (term, owners) in gather(terms) {
        let key = term.topology_key.as_str();
        locations.anti_affinity(
            term,
            &owners,
            maps.entry(key).or_insert_with(|| locations.map(key, |_| true)),
        )?;
    }
    locations.daemon_anti_affinity()?;
    for (terms, owners) in gather(
        locations.added.iter().map(|group| (required(&group.shape.affinities).collect::<Vec<_>>(), group)),
    ) {
        for key in terms.iter().map(|term| term.topology_key.as_str()) {
            locations.affinity(
                &terms,
                key,
                &owners,
                maps.entry(key).or_insert_with(|| locations.map(key, |_| true)),
            )?;
        }
    }
    let mut maps = FxHashMap::default();
    let constraints = locations.added.iter().flat_map(|group| {
        let (shape, hard) =
            (group.shape, || spreads(group.shape, options).iter().filter(|spread| spread.required));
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
            ((spread, &shape.namespace, workload, scope), group)
        })
    });
    for ((spread, namespace, workload, scope), owners) in gather(constraints) {
        let shape = owners[0].shape;
        let map = maps.entry(scope).or_insert_with_key(|(key, keys, ..)| {
            locations.map(key, |possible| {
                let mut taints =
                    possible.taints.iter().filter(|taint| taint.effect != Effect::PreferNoSchedule);
                keys.iter().all(|key| *key == label::HOSTNAME || possible.labels.contains_key(*key))
                    && (!spread.honors_affinity || shape.selects(&possible.labels))
                    && (!spread.honors_taints
                        || taints.all(|taint| taint.is_tolerated_by(&shape.tolerations)))
            })
        });
        let has_selector = spread.selector.0.as_ref().is_some_and(|all| !all.is_empty());
        let counts = |other: &PodShape| match workload {
            Some(owner) => other.owner.as_ref() == Some(owner) && other.namespace == *namespace,
            None => has_selector && spread.selector.matches(&other.labels) && other.namespace == *namespace,
        };
        locations.spread(spread, &owners, counts, map)?;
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
) -> Vec<ShapeGroup<'a>> {
    let all = hosts.iter().enumerate().flat_map(|(at, host)| pods(host).iter().map(move |pod| (at, &**pod)));
    let all =
        all.filter(|(_, pod)| matters(&pod.shape)).map(|(at, pod)| (Arc::as_ptr(&pod.shape), (at, pod)));
    gather(all).into_iter().map(|(_, pods)| ShapeGroup { shape: &pods[0].1.shape, pods }).collect()
}

impl<'a> HostDomains<'a> {
    /// The domain of a pod's host, which must not depend on the fallback that is launched.
    fn of(&self, (host, pod): (usize, &Pod)) -> Result<Option<Domain<'a>>, super::Violation> {
        match self.0[host].as_slice() {
            [only] => Ok(*only),
            _ => Err(violation(pod.id(), "its topology domain depends on which fallback is launched")),
        }
    }
}

impl<'a> PodLocations<'a> {
    fn map(&self, key: &str, covers: impl Fn(&PossibleNode) -> bool) -> HostDomains<'a> {
        let mut known = FxHashMap::default();
        let domains = self.hosts.iter().enumerate().map(|(at, host)| {
            if key == label::HOSTNAME {
                return vec![Some(Domain::Host(at))];
            }
            let values = || {
                let values = host
                    .possible_nodes
                    .iter()
                    .map(|possible| possible.labels.get(key).filter(|_| covers(possible)));
                let distinct: BTreeMap<_, _> =
                    values.map(|value| (value, value.map(|v| Domain::Value(v)))).collect();
                distinct.into_values().collect::<Vec<_>>()
            };
            known.entry(host.identity()).or_insert_with(values).clone()
        });
        HostDomains(domains.collect())
    }

    fn selects(&self, term: &AffinityTerm, shape: &PodShape) -> bool {
        let no_labels = Labels::new();
        let labels = || self.snapshot.namespaces.get(&shape.namespace).unwrap_or(&no_labels);
        term.selector.matches(&shape.labels)
            && (term.namespaces.contains(&shape.namespace) || term.namespace_selector.matches(labels()))
    }

    /// Each owner comes with whether the plan adds it.
    fn anti_affinity(
        &self,
        term: &AffinityTerm,
        owners: &[(&ShapeGroup<'a>, bool)],
        map: &HostDomains<'a>,
    ) -> Outcome {
        let adds_owner = owners.iter().any(|(_, is_added)| *is_added);
        let residents = self.residents.iter().filter(|_| adds_owner).map(|group| (group, false));
        let all = self.added.iter().map(|group| (group, true)).chain(residents);
        let mut selected = FxHashMap::<_, Vec<_>>::default();
        for (group, is_added) in all.filter(|(group, _)| self.selects(term, group.shape)) {
            for (host, pod) in &group.pods {
                map.0[*host]
                    .iter()
                    .flatten()
                    .for_each(|at| selected.entry(at).or_default().push((*pod, is_added)));
            }
        }
        for (group, is_added) in owners.iter().filter(|_| !selected.is_empty()) {
            for (host, pod) in &group.pods {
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

    fn daemon_anti_affinity(&self) -> Outcome {
        let repels = |a: &PodShape, b: &PodShape| {
            required(&a.anti_affinities)
                .any(|term| term.topology_key == label::HOSTNAME && self.selects(term, b))
        };
        for set in &self.snapshot.daemon_sets {
            let clashing = self
                .added
                .iter()
                .filter(|group| repels(group.shape, &set.shape) || repels(&set.shape, group.shape));
            for (host, pod) in clashing.flat_map(|group| &group.pods) {
                if self.hosts[*host]
                    .possible_nodes
                    .iter()
                    .any(|possible| possible.daemons.contains(&&*set.shape))
                {
                    return Err(violation(
                        pod.id(),
                        format!("must not share a node with DaemonSet {}", set.id),
                    ));
                }
            }
        }
        Ok(())
    }

    fn affinity(
        &self,
        terms: &[&AffinityTerm],
        key: &str,
        owners: &[&ShapeGroup<'a>],
        map: &HostDomains<'a>,
    ) -> Outcome {
        let matches = |group: &ShapeGroup| terms.iter().all(|term| self.selects(term, group.shape));
        let settled = |group: &ShapeGroup<'a>| -> Vec<_> {
            group.pods.iter().filter_map(|pod| map.of(*pod).ok()?).collect()
        };
        let mut anchored: FxHashSet<_> =
            self.residents.iter().filter(|group| matches(group)).flat_map(settled).collect();
        for (at, pod) in self.snapshot.held_pods().filter(|_| key != label::HOSTNAME) {
            let domain = self.snapshot.nodes[at].label(key).map(Domain::Value);
            anchored.extend(domain.filter(|_| terms.iter().all(|term| self.selects(term, &pod.shape))));
        }
        let may_seed = anchored.is_empty();
        let others =
            self.added.iter().filter(|group| !owners.iter().any(|owner| std::ptr::eq(*owner, *group)));
        anchored.extend(others.filter(|group| matches(group)).flat_map(settled));
        // The first pod of a set that selects itself may go anywhere, and the others follow it.
        let seeds = owners.iter().filter(|group| may_seed && matches(group)).flat_map(|group| settled(group));
        let seed = seeds.into_iter().find(|domain| !anchored.contains(domain));
        anchored.extend(seed);
        for pod in owners.iter().flat_map(|group| &group.pods) {
            if !map.of(*pod)?.is_some_and(|domain| anchored.contains(&domain)) {
                return Err(violation(pod.1.id(), "is not near a pod that its affinity selects"));
            }
        }
        Ok(())
    }

    fn spread(
        &self,
        spread: &Spread,
        owners: &[&ShapeGroup<'a>],
        counts: impl Fn(&PodShape) -> bool,
        map: &HostDomains<'a>,
    ) -> Outcome {
        // For each domain: the fewest counted pods it can have when its last owner binds, and how many it has
        // in the end.
        let (mut least, mut last) = (FxHashMap::<_, i64>::default(), FxHashMap::<_, i64>::default());
        for pod in self.residents.iter().filter(|group| counts(group.shape)).flat_map(|group| &group.pods) {
            let Some(domain) = map.of(*pod)?.filter(|_| pod.1.deleted_at.is_none()) else { continue };
            *least.entry(domain).or_default() += 1;
            *last.entry(domain).or_default() += 1;
        }
        for (groups, tally) in [(&self.added.iter().collect::<Vec<_>>()[..], &mut last), (owners, &mut least)]
        {
            for pod in groups.iter().filter(|group| counts(group.shape)).flat_map(|group| &group.pods) {
                map.of(*pod)?.into_iter().for_each(|domain| *tally.entry(domain).or_default() += 1);
            }
        }
        // An empty node can join at any time, so the emptiest host counts as zero.
        let per_host = spread.topology_key == label::HOSTNAME;
        let domains: FxHashSet<_> = map.0.iter().filter(|_| !per_host).flatten().flatten().collect();
        let enough = domains.len() >= spread.min_domains.and_then(|least| least.try_into().ok()).unwrap_or(1);
        let min_count =
            domains.iter().map(|domain| last.get(domain).map_or(0, |n| *n)).min().filter(|_| enough);
        for pod in owners.iter().flat_map(|group| &group.pods) {
            let skew =
                map.of(*pod)?.map(|domain| least.get(&domain).map_or(0, |n| *n) - min_count.unwrap_or(0));
            if skew.is_none_or(|skew| skew > spread.max_skew.max(1).into()) {
                return Err(violation(pod.1.id(), format!("breaks its spread over {}", spread.topology_key)));
            }
        }
        Ok(())
    }
}
