//! Constraints between pods. Spread, affinity, anti-affinity and host ports all become a [`Rule`].

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tenon_api::{Labels, Operator, Requirement, Toleration, names::label};

use crate::{
    PodShape,
    pod::{AffinityTerm, HostPort, IndexedSelector, NodeTerm, Owner, Selector, SelectorIndex, Spread},
};

pub(super) type RuleId = usize;

/// A rule *counts* the pods of its subject in each topology domain. The pods that declare it *own* it, and
/// the counts limit where they may go.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Rule<'a> {
    pub kind: Kind<'a>,
    pub key: &'a str,
    pub required: bool,
    pub subject: Subject<'a>,
    /// The scheduler knows nothing of a CapacityBuffer's spare pods, so they meet no real pod's affinity.
    pub counts_spare_pods: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Kind<'a> {
    Spread { max_skew: u32, min_domains: usize, scope: Scope<'a> },
    Affinity,
    AntiAffinity,
}

/// The nodes that a spread looks at.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Scope<'a> {
    pub all: Vec<Requirement>,
    pub any: &'a [NodeTerm],
    pub tolerations: Option<&'a [Toleration]>,
}

impl Scope<'_> {
    /// Requirements that every node in the scope meets.
    pub fn certain(&self) -> impl Iterator<Item = &Requirement> {
        self.all.iter().chain(self.any.iter().filter(|_| self.any.len() == 1).flatten())
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Subject<'a> {
    /// The pods in every one of these sets.
    Pods(Vec<PodSet<'a>>),
    Workload(&'a str, &'a Owner),
    Port(&'a HostPort),
    Nothing,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PodSet<'a> {
    selector: &'a Selector,
    namespaces: &'a [String],
    namespace_selector: Option<&'a Selector>,
}

impl<'a> Rule<'a> {
    /// A pod is counted only if it matches all of `peers`, because the scheduler wants one pod to satisfy all
    /// of a pod's required affinity terms.
    pub fn affinity(kind: Kind<'a>, term: &'a AffinityTerm, peers: &[&'a AffinityTerm]) -> Self {
        let sets = peers.iter().map(|term| PodSet {
            selector: &term.selector,
            namespaces: &term.namespaces,
            namespace_selector: Some(&term.namespace_selector),
        });
        let subject = Subject::Pods(sets.collect());
        Self {
            kind,
            key: &term.topology_key,
            required: term.weight.is_none(),
            subject,
            counts_spare_pods: true,
        }
    }

    pub fn port(port: &'a HostPort) -> Self {
        Self {
            kind: Kind::AntiAffinity,
            key: label::HOSTNAME,
            required: true,
            subject: Subject::Port(port),
            counts_spare_pods: true,
        }
    }

    /// `spread` is one of `all`, the pod's spreads. `workload` is set if they are the scheduler's defaults,
    /// which count the pods of the same owner.
    pub fn spread(
        shape: &'a PodShape,
        spread: &'a Spread,
        all: &[Spread],
        workload: Option<&'a Owner>,
    ) -> Self {
        let mut scope = Scope::default();
        if spread.honors_affinity {
            (scope.all, scope.any) = (shape.node_selector.clone(), &shape.required_terms);
        }
        scope.tolerations = spread.honors_taints.then_some(&shape.tolerations);
        // The scheduler skips a node that lacks the key of any of the pod's spreads.
        let keys = all.iter().filter(|other| other.required).map(|other| other.topology_key.as_str());
        let keys = keys.filter(|key| *key != spread.topology_key && *key != label::HOSTNAME);
        scope.all.extend(keys.map(|key| Requirement::new::<String>(key, Operator::Exists, [])));
        let subject = match workload {
            Some(owner) => Subject::Workload(&shape.namespace, owner),
            None if spread.selector.0.as_ref().is_none_or(Vec::is_empty) => Subject::Nothing,
            None => Subject::Pods(vec![PodSet {
                selector: &spread.selector,
                namespaces: std::slice::from_ref(&shape.namespace),
                namespace_selector: None,
            }]),
        };
        let kind = Kind::Spread {
            max_skew: spread.max_skew.max(1).unsigned_abs(),
            min_domains: spread.min_domains.and_then(|least| least.try_into().ok()).unwrap_or(1),
            scope,
        };
        Self { kind, key: &spread.topology_key, required: spread.required, subject, counts_spare_pods: true }
    }

    pub fn is_per_host(&self) -> bool {
        self.key == label::HOSTNAME
    }

    pub fn scope(&self) -> Option<&Scope<'a>> {
        match &self.kind {
            Kind::Spread { scope, .. } => Some(scope),
            Kind::Affinity | Kind::AntiAffinity => None,
        }
    }

    pub fn counts(&self, shape: &PodShape, namespaces: &BTreeMap<String, Labels>) -> bool {
        match &self.subject {
            _ if !self.counts_spare_pods && shape.is_spare() => false,
            Subject::Pods(sets) => sets.iter().all(|set| {
                let chosen = |selector: &Selector| {
                    selector.matches(namespaces.get(&shape.namespace).unwrap_or(&Labels::new()))
                };
                set.selector.matches(&shape.labels)
                    && (set.namespaces.contains(&shape.namespace)
                        || set.namespace_selector.is_some_and(chosen))
            }),
            Subject::Workload(namespace, owner) => {
                shape.namespace == *namespace && shape.owner.as_ref() == Some(owner)
            }
            Subject::Port(port) => shape.host_ports.iter().any(|own| own.clashes_with(port)),
            Subject::Nothing => false,
        }
    }
}

/// Distinct rules, numbered in the order they were met.
#[derive(Default)]
pub(super) struct Rules<'a> {
    pub all: Vec<Rule<'a>>,
    ids: FxHashMap<Rule<'a>, RuleId>,
}

impl<'a> Rules<'a> {
    pub fn intern(&mut self, rule: Rule<'a>) -> RuleId {
        *self.ids.entry(rule).or_insert_with_key(|rule| {
            self.all.push(rule.clone());
            self.all.len() - 1
        })
    }

    /// The rules of a pod's required anti-affinity, which also restrict the pods that they select.
    pub fn repelling(&mut self, shape: &'a PodShape) -> Vec<RuleId> {
        let required = shape.anti_affinities.iter().filter(|term| term.weight.is_none());
        required.map(|term| self.intern(Rule::affinity(Kind::AntiAffinity, term, &[term]))).collect()
    }
}

/// Finds the rules that count a pod without trying them all.
pub(super) struct RuleIndex<'r, 'a> {
    rules: &'r [Rule<'a>],
    namespaces: &'a BTreeMap<String, Labels>,
    by_label: SelectorIndex<'a>,
    by_owner: FxHashMap<(&'a str, &'a Owner), Vec<RuleId>>,
    by_port: FxHashMap<i32, Vec<RuleId>>,
}

impl<'r, 'a> RuleIndex<'r, 'a> {
    pub fn new(rules: &'r [Rule<'a>], namespaces: &'a BTreeMap<String, Labels>) -> Self {
        let (mut selectors, mut by_owner, mut by_port) =
            (Vec::new(), FxHashMap::<_, Vec<_>>::default(), FxHashMap::<_, Vec<_>>::default());
        for (id, rule) in rules.iter().enumerate() {
            match &rule.subject {
                Subject::Workload(namespace, owner) => {
                    by_owner.entry((*namespace, *owner)).or_default().push(id)
                }
                Subject::Port(port) => by_port.entry(port.port).or_default().push(id),
                // A pod must be in every set, so the first will do.
                Subject::Pods(sets) => selectors.extend(sets.first().and_then(|set| {
                    let is_by_name = set.namespace_selector.is_none_or(|selector| selector.0.is_none());
                    let namespaces = is_by_name.then_some(set.namespaces);
                    Some(IndexedSelector { id, namespaces, requirements: set.selector.0.as_ref()? })
                })),
                Subject::Nothing => {}
            }
        }
        Self { rules, namespaces, by_label: SelectorIndex::new(&selectors), by_owner, by_port }
    }

    /// The rules that count a pod of this shape, sorted.
    pub fn counting(&self, shape: &PodShape) -> Vec<RuleId> {
        let owned =
            shape.owner.as_ref().and_then(|owner| self.by_owner.get(&(shape.namespace.as_str(), owner)));
        let ports = shape.host_ports.iter().filter_map(|port| self.by_port.get(&port.port));
        let candidates =
            self.by_label.candidates(shape).into_iter().chain(ports.chain(owned).flatten().copied());
        let mut ids: Vec<_> =
            candidates.filter(|id| self.rules[*id].counts(shape, self.namespaces)).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
