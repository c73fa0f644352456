//! Topology spread, pod affinity and anti-affinity. A plan does not say in which order pods bind, so a rule
//! passes if some order would satisfy it.

use std::{
    cell::{OnceCell, RefCell},
    rc::Rc,
};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::{Operator, Requirement, names::label};

use super::{
    Outcome, Violation,
    host::{Host, PossibleNode},
    lookup::{ShapeGroup, Shapes, gather},
    violation,
};
use crate::{
    Options, Pod, PodShape, Snapshot,
    pod::{AffinityTerm, Selector, Spread},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Domain<'a> {
    Host(usize),
    Value(&'a str),
}

struct PodLocations<'a> {
    snapshot: &'a Snapshot,
    hosts: &'a [Host<'a>],
    shapes: Shapes<'a>,
    held: OnceCell<Vec<(usize, &'a Pod)>>,
    /// For each label that was asked about, the hosts that can have each value.
    by_label: RefCell<FxHashMap<&'a str, FxHashMap<&'a str, Vec<usize>>>>,
}

/// The domains that each host could be in, under one key. `None` is outside all of them.
struct HostDomains<'a> {
    hosts: &'a [Host<'a>],
    key: &'a str,
    /// For a spread: whose it is, and the keys of all of that pod's spreads.
    scope: Option<(&'a Spread, &'a PodShape, Vec<&'a str>)>,
    /// By the identity of a host.
    known: RefCell<FxHashMap<usize, Rc<[Option<Domain<'a>>]>>>,
    /// Every domain that some host could be in.
    all: OnceCell<FxHashSet<Domain<'a>>>,
}

pub(super) fn check<'a>(snapshot: &'a Snapshot, options: &'a Options, hosts: &'a [Host<'a>]) -> Outcome {
    let has_rules = |shape: &PodShape| {
        !(shape.affinities.is_empty()
            && shape.anti_affinities.is_empty()
            && spreads(shape, options).is_empty())
    };
    let needs_all = hosts.iter().flat_map(|host| host.added.iter()).any(|pod| has_rules(&pod.shape));
    let shapes = Shapes::new(hosts, |shape| needs_all || !shape.anti_affinities.is_empty());
    let locations =
        PodLocations { snapshot, hosts, shapes, held: OnceCell::new(), by_label: RefCell::default() };
    let (shapes, mut maps) = (&locations.shapes, FxHashMap::default());

    let terms = shapes
        .groups
        .iter()
        .flat_map(|group| required(&group.shape.anti_affinities).map(move |term| (term, group)));
    for (term, owners) in gather(terms) {
        let key = term.topology_key.as_str();
        locations.anti_affinity(
            term,
            &owners,
            maps.entry(key).or_insert_with(|| HostDomains::new(hosts, key, None)),
        )?;
    }
    locations.daemon_anti_affinity()?;
    for (terms, owners) in
        gather(shapes.added().map(|group| (required(&group.shape.affinities).collect::<Vec<_>>(), group)))
    {
        for key in terms.iter().map(|term| term.topology_key.as_str()) {
            locations.affinity(
                &terms,
                &owners,
                maps.entry(key).or_insert_with(|| HostDomains::new(hosts, key, None)),
            )?;
        }
    }
    let mut maps = FxHashMap::default();
    let constraints = shapes.added().flat_map(|group| {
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
        let map = maps.entry(scope).or_insert_with_key(|(key, keys, ..)| {
            HostDomains::new(hosts, key, Some((spread, owners[0].shape, keys.clone())))
        });
        let has_selector = spread.selector.0.as_ref().is_some_and(|all| !all.is_empty());
        let counts = |other: &PodShape| match workload {
            Some(owner) => other.owner.as_ref() == Some(owner) && other.namespace == *namespace,
            None => has_selector && spread.selector.matches(&other.labels) && other.namespace == *namespace,
        };
        let any = Selector(Some(Vec::new()));
        let mut counted = shapes.candidates(
            if workload.is_some() { &any } else { &spread.selector },
            Some(std::slice::from_ref(namespace)),
        );
        counted.retain(|group| counts(group.shape));
        locations.spread(spread, &owners, &counted, map)?;
    }
    Ok(())
}

fn spreads<'a>(shape: &'a PodShape, options: &'a Options) -> &'a [Spread] {
    if shape.takes_default_spreads() { &options.default_spreads } else { &shape.spreads }
}

fn required(terms: &[AffinityTerm]) -> impl Iterator<Item = &AffinityTerm> {
    terms.iter().filter(|term| term.weight.is_none())
}

impl<'a> HostDomains<'a> {
    fn new(
        hosts: &'a [Host<'a>],
        key: &'a str,
        scope: Option<(&'a Spread, &'a PodShape, Vec<&'a str>)>,
    ) -> Self {
        Self { hosts, key, scope, known: RefCell::default(), all: OnceCell::new() }
    }

    fn covers(&self, possible: &PossibleNode) -> bool {
        self.scope.as_ref().is_none_or(|(spread, shape, keys)| {
            keys.iter().all(|key| *key == label::HOSTNAME || possible.label(key).is_some())
                && (!spread.honors_affinity || possible.is_selected_by(shape))
                && (!spread.honors_taints || possible.untolerated_taint(shape).is_none())
        })
    }

    fn possible(&self, at: usize) -> Rc<[Option<Domain<'a>>]> {
        if self.key == label::HOSTNAME {
            return [Some(Domain::Host(at))].into();
        }
        let distinct = || {
            let nodes = self.hosts[at].possible_nodes.iter();
            let mut values: Vec<_> =
                nodes.map(|it| it.label(self.key).filter(|_| self.covers(it)).map(Domain::Value)).collect();
            values.sort_unstable();
            values.dedup();
            values.into()
        };
        Rc::clone(self.known.borrow_mut().entry(self.hosts[at].identity()).or_insert_with(distinct))
    }

    /// The domain of a pod's host, which must not depend on the fallback that is launched.
    fn of(&self, (host, pod): (usize, &Pod)) -> Result<Option<Domain<'a>>, Violation> {
        match *self.possible(host) {
            [only] => Ok(only),
            _ => Err(violation(pod.id(), "its topology domain depends on which fallback is launched")),
        }
    }
}

impl<'a> PodLocations<'a> {
    fn selects(&self, term: &AffinityTerm, shape: &PodShape) -> bool {
        term.selects(shape, &self.snapshot.namespaces)
    }

    fn selected(&self, term: &AffinityTerm) -> impl Iterator<Item = &ShapeGroup<'a>> {
        let namespaces = term.namespace_selector.0.is_none().then_some(&term.namespaces[..]);
        self.shapes
            .candidates(&term.selector, namespaces)
            .into_iter()
            .filter(move |group| self.selects(term, group.shape))
    }

    /// All the hosts that can meet an `In` requirement.
    fn hosts_meeting(&self, listing: &'a Requirement) -> Vec<usize> {
        let (key, mut by_label) = (listing.key.as_str(), self.by_label.borrow_mut());
        let by_value = by_label.entry(key).or_insert_with(|| {
            let values = |(at, host): (usize, &'a Host<'a>)| {
                host.showing(key).iter().filter_map(move |it| Some((it.label(key)?, at)))
            };
            let mut pairs: Vec<_> = self.hosts.iter().enumerate().flat_map(values).collect();
            pairs.dedup();
            gather(pairs.into_iter()).into_iter().collect()
        });
        listing.values.iter().filter_map(|value| by_value.get(value.as_str())).flatten().copied().collect()
    }

    fn anti_affinity(
        &self,
        term: &AffinityTerm,
        owners: &[&ShapeGroup<'a>],
        map: &HostDomains<'a>,
    ) -> Outcome {
        let adds_owner = owners.iter().any(|group| group.is_added);
        let mut selected = FxHashMap::<_, Vec<_>>::default();
        for group in self.selected(term).filter(|group| adds_owner || group.is_added) {
            for (host, pod) in &group.pods {
                map.possible(*host)
                    .iter()
                    .flatten()
                    .for_each(|at| selected.entry(*at).or_default().push((*pod, group.is_added)));
            }
        }
        for group in owners.iter().filter(|_| !selected.is_empty()) {
            for (host, pod) in &group.pods {
                let domains = map.possible(*host);
                let mut others = domains.iter().flatten().filter_map(|at| selected.get(at)).flatten();
                if let Some((other, _)) =
                    others.find(|(other, added)| (group.is_added || *added) && !std::ptr::eq(*other, *pod))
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
            let is_on_every_node = |key: &str| matches!(key, label::HOSTNAME | label::ZONE | label::REGION);
            required(&a.anti_affinities)
                .any(|term| is_on_every_node(&term.topology_key) && self.selects(term, b))
        };
        for set in &self.snapshot.daemon_sets {
            let clashing = self
                .shapes
                .added()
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
        owners: &[&ShapeGroup<'a>],
        map: &HostDomains<'a>,
    ) -> Outcome {
        let counts_spare_pods = owners.iter().any(|owner| owner.shape.is_spare());
        let matches = |shape: &PodShape| {
            (counts_spare_pods || !shape.is_spare()) && terms.iter().all(|term| self.selects(term, shape))
        };
        let settled = |group: &ShapeGroup<'a>| -> Vec<_> {
            group.pods.iter().filter_map(|pod| map.of(*pod).ok()?).collect()
        };
        let (added, residents): (Vec<_>, Vec<_>) =
            self.selected(terms[0]).filter(|group| matches(group.shape)).partition(|group| group.is_added);
        let mut anchored: FxHashSet<_> = residents.into_iter().flat_map(settled).collect();
        for (at, pod) in
            self.held.get_or_init(|| self.snapshot.held_pods()).iter().filter(|_| map.key != label::HOSTNAME)
        {
            let domain = self.snapshot.nodes[*at].label(map.key).map(Domain::Value);
            anchored.extend(domain.filter(|_| matches(&pod.shape)));
        }
        let may_seed = anchored.is_empty();
        let owning: FxHashSet<_> = owners.iter().map(|owner| std::ptr::from_ref(*owner)).collect();
        let (seeds, others): (Vec<_>, Vec<_>) =
            added.into_iter().partition(|group| owning.contains(&std::ptr::from_ref(*group)));
        anchored.extend(others.into_iter().flat_map(settled));
        // The first pod of a set that selects itself may go anywhere, and the others follow it.
        let seed = seeds
            .into_iter()
            .filter(|_| may_seed)
            .flat_map(settled)
            .find(|domain| !anchored.contains(domain));
        anchored.extend(seed);
        // A DaemonSet's pod is a neighbour in whichever domain its node turns out to be.
        let has_daemon = |host: usize| {
            let has_own =
                |daemon: &std::sync::Arc<Pod>| daemon.shape.belongs_to_node() && matches(&daemon.shape);
            let mut nodes = self.hosts[host].possible_nodes.iter();
            nodes.all(|it| {
                it.label(map.key).is_some()
                    && (it.daemons.iter().any(|shape| matches(shape))
                        || self.hosts[host].residents.iter().any(has_own))
            })
        };
        for pod in owners.iter().flat_map(|group| &group.pods) {
            let domain = map.of(*pod);
            if !domain.as_ref().is_ok_and(|domain| domain.is_some_and(|it| anchored.contains(&it)))
                && !has_daemon(pod.0)
            {
                domain?;
                return Err(violation(pod.1.id(), "is not near a pod that its affinity selects"));
            }
        }
        Ok(())
    }

    fn spread(
        &self,
        spread: &'a Spread,
        owners: &[&ShapeGroup<'a>],
        counted: &[&ShapeGroup<'a>],
        map: &HostDomains<'a>,
    ) -> Outcome {
        // For each domain: the fewest counted pods it can have when its last owner binds, and how many it has
        // in the end.
        let (mut least, mut last) = (FxHashMap::<_, i64>::default(), FxHashMap::<_, i64>::default());
        let owning: FxHashSet<_> = owners.iter().map(|owner| std::ptr::from_ref(*owner)).collect();
        for group in counted {
            let binds_first = !group.is_added || owning.contains(&std::ptr::from_ref(*group));
            for pod in &group.pods {
                let Some(domain) = map.of(*pod)?.filter(|_| group.is_added || pod.1.deleted_at.is_none())
                else {
                    continue;
                };
                *least.entry(domain).or_default() += i64::from(binds_first);
                *last.entry(domain).or_default() += 1;
            }
        }
        let domains = map.all.get_or_init(|| {
            let shape = owners[0].shape;
            let only_term = shape.required_terms.iter().filter(|_| shape.required_terms.len() == 1).flatten();
            let listings = shape
                .node_selector
                .iter()
                .chain(only_term)
                .filter(|it| spread.honors_affinity && it.operator == Operator::In);
            let hosts = listings.map(|it| self.hosts_meeting(it)).min_by_key(Vec::len);
            // An empty node can join at any time, so the emptiest host counts as zero.
            let hosts = hosts
                .unwrap_or_else(|| (0..self.hosts.len()).collect())
                .into_iter()
                .filter(|_| map.key != label::HOSTNAME);
            hosts.flat_map(|at| map.possible(at).to_vec()).flatten().collect()
        });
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
