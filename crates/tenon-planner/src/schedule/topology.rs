//! How many pods each rule counts in each domain, and what that allows.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use rustc_hash::FxHashMap;
use tenon_api::names::{self, label};

use super::{
    demand::Demand,
    market::{Market, OfferSet, untolerated},
    rule::{Kind, Rule, RuleId, RuleIndex, Scope},
};
use crate::{
    Node, Snapshot, Stage,
    pack::{DomainCount, TopologyRole},
};

/// Identifies a topology domain: the host's number under a rule per host, else a number for the label's
/// value. `None` is a node that the rule does not cover.
pub(super) type Domain = Option<usize>;

/// All offers, split by their domain under one rule.
pub(super) type Partition = Vec<(Domain, OfferSet)>;

/// Which domain each node and offer is in. Rules with the same key and scope share the answers.
pub(super) struct DomainIndex<'a> {
    snapshot: &'a Snapshot,
    market: &'a Market<'a>,
    rules: &'a [Rule<'a>],
    /// For each rule, the first with its key and scope.
    layout: Vec<RuleId>,
    values: RefCell<FxHashMap<&'a str, usize>>,
    partitions: RefCell<FxHashMap<RuleId, Rc<Partition>>>,
}

impl<'a> DomainIndex<'a> {
    pub fn new(snapshot: &'a Snapshot, market: &'a Market<'a>, rules: &'a [Rule<'a>]) -> Self {
        let mut first = FxHashMap::default();
        let layout =
            rules.iter().enumerate().map(|(id, rule)| *first.entry((rule.key, rule.scope())).or_insert(id));
        let (values, partitions) = Default::default();
        Self { snapshot, market, rules, layout: layout.collect(), values, partitions }
    }

    fn number(&self, value: &'a str) -> usize {
        let mut values = self.values.borrow_mut();
        let next = values.len();
        *values.entry(value).or_insert(next)
    }

    pub fn of_node(&self, rule: RuleId, at: usize) -> Domain {
        let (rule, node) = (&self.rules[rule], &self.snapshot.nodes[at]);
        if rule.is_per_host() {
            return Some(at);
        }
        let value = node.label(rule.key).filter(|_| rule.scope().is_none_or(|scope| covers(scope, node)))?;
        Some(self.number(value))
    }

    pub fn of_offers(&self, id: RuleId) -> Rc<Partition> {
        let (rule, market) = (&self.rules[id], self.market);
        let split = || {
            let mut covered =
                rule.scope().map_or_else(|| market.selecting(&[], &[]), |s| market.selecting(&s.all, s.any));
            if let Some(tolerations) = rule.scope().and_then(|scope| scope.tolerations) {
                covered.intersect_with(&market.tolerating(tolerations, false));
            }
            let column = market.column(rule.key);
            let domains = column.values.iter().map(|value| value.map(|value| self.number(value)));
            let mut parts: Partition = domains.chain([None]).map(|domain| (domain, market.none())).collect();
            for (at, value) in column.of.iter().enumerate() {
                let is_inside = covered.contains(at) && parts[*value].0.is_some();
                parts[if is_inside { *value } else { column.values.len() }].1.insert(at);
            }
            parts.retain(|(_, offers)| !offers.is_clear());
            Rc::new(parts)
        };
        Rc::clone(self.partitions.borrow_mut().entry(self.layout[id]).or_insert_with(split))
    }
}

fn covers(scope: &Scope, node: &Node) -> bool {
    let matches = |term: &Vec<tenon_api::Requirement>| term.iter().all(|r| r.matches(&node.labels));
    matches(&scope.all)
        && (scope.any.is_empty() || scope.any.iter().any(matches))
        && scope.tolerations.is_none_or(|tolerations| untolerated(&node.taints, tolerations, false).is_none())
}

#[derive(Clone, Default)]
struct Tally {
    counts: FxHashMap<usize, DomainCount>,
    total: u32,
    /// The domains that a spread is measured over. Sorted.
    domains: Vec<usize>,
    /// The count of the emptiest domain, which skew is measured from.
    min_count: u32,
}

#[derive(Clone)]
pub(super) struct Topology<'a> {
    rules: &'a [Rule<'a>],
    tallies: Vec<Tally>,
}

impl<'a> Topology<'a> {
    /// Counts the pods that have a node, for the rules that concern a pending pod.
    pub fn new(snapshot: &'a Snapshot, demand: &'a Demand<'a>, domain_index: &DomainIndex) -> Self {
        let rules = demand.rules.as_slice();
        let mut tallies = vec![Tally::default(); rules.len()];
        let mut in_play = vec![false; rules.len()];
        demand.groups.iter().flat_map(|group| &group.traits.counted_by).for_each(|id| in_play[*id] = true);
        for (node, id) in demand.repelling.iter().filter(|(_, id)| in_play[*id]) {
            if let Some(domain) = domain_index.of_node(*id, *node) {
                tallies[*id].counts.entry(domain).or_default().owners += 1;
            }
        }
        let owned = &rules[..demand.owned_rules];
        let staying = || snapshot.nodes.iter().enumerate().filter(|(_, node)| node.stage != Stage::Leaving);
        let index = RuleIndex::new(owned, &snapshot.namespaces);
        let mut known = FxHashMap::default();
        for (at, node) in staying().filter(|_| !owned.is_empty()) {
            for pod in &node.pods {
                for id in &*known.entry(Arc::as_ptr(&pod.shape)).or_insert_with(|| index.counting(&pod.shape))
                {
                    let is_counted = pod.deleted_at.is_none() || rules[*id].scope().is_none();
                    if let Some(domain) = domain_index.of_node(*id, at).filter(|_| is_counted) {
                        tallies[*id].counts.entry(domain).or_default().matching += 1;
                        tallies[*id].total += 1;
                    }
                }
            }
        }
        let reaches_beyond_host = |rule: &Rule| rule.kind == Kind::Affinity && !rule.is_per_host();
        if owned.iter().any(reaches_beyond_host) {
            for (at, pod) in snapshot.held_pods() {
                for id in index.counting(&pod.shape).into_iter().filter(|id| reaches_beyond_host(&rules[*id]))
                {
                    if let Some(domain) = domain_index.of_node(id, at) {
                        tallies[id].counts.entry(domain).or_default().matching += 1;
                        tallies[id].total += 1;
                    }
                }
            }
        }
        let mut topology = Self { rules, tallies };
        for id in (0..owned.len()).filter(|id| is_multi_node_spread(&rules[*id])) {
            let domains = match domain_index.layout[id] {
                first if first < id => topology.tallies[first].domains.clone(),
                _ => staying().filter_map(|(at, _)| domain_index.of_node(id, at)).collect(),
            };
            topology.add_domains(id, domains);
        }
        topology
    }

    /// Adds the domains of these offers to a spread. The pseudo-zone of regional placement counts only if
    /// there is no real zone.
    pub fn add_offered_domains(&mut self, id: RuleId, offers: &OfferSet, domain_index: &DomainIndex) {
        let parts = domain_index.of_offers(id);
        let reached = parts.iter().filter(|(_, part)| !part.is_disjoint(offers));
        let mut domains: Vec<_> = reached.filter_map(|(domain, _)| *domain).collect();
        if self.rules[id].key == label::ZONE && domains.len() > 1 {
            domains.retain(|domain| *domain != domain_index.number(names::NO_ZONE));
        }
        self.add_domains(id, domains);
    }

    /// Adds the domains of these offers to each required spread that lacks them, and returns whether any did.
    pub fn add_unplanned_domains(&mut self, offers: &OfferSet, domain_index: &DomainIndex) -> bool {
        let mut added = self.unplanned_domains(domain_index);
        added.retain(|(_, _, in_domain)| !in_domain.is_disjoint(offers));
        added.iter().for_each(|(id, domain, _)| self.add_domains(*id, vec![*domain]));
        !added.is_empty()
    }

    /// The offers in domains that a required spread is not measured over. A node there would add an empty domain,
    /// and so lower the minimum that the plan's skews were worked out from.
    pub fn offers_in_unplanned_domains(&self, domain_index: &DomainIndex) -> OfferSet {
        let mut offers = domain_index.market.none();
        self.unplanned_domains(domain_index)
            .iter()
            .for_each(|(_, _, in_domain)| offers.union_with(in_domain));
        offers
    }

    /// Each required spread, with each domain that it is not measured over, and the offers in that domain.
    fn unplanned_domains(&self, domain_index: &DomainIndex) -> Vec<(RuleId, usize, OfferSet)> {
        let mut found = Vec::new();
        for (id, _) in
            self.rules.iter().enumerate().filter(|(_, rule)| rule.required && is_multi_node_spread(rule))
        {
            for (domain, offers) in domain_index.of_offers(id).iter() {
                let unplanned = domain.filter(|domain| !self.tallies[id].domains.contains(domain));
                found.extend(unplanned.map(|domain| (id, domain, offers.clone())));
            }
        }
        found
    }

    fn add_domains(&mut self, id: RuleId, domains: Vec<usize>) {
        let known = &mut self.tallies[id].domains;
        known.extend(domains);
        known.sort_unstable();
        known.dedup();
        self.update_min_count(id);
    }

    fn update_min_count(&mut self, id: RuleId) {
        let Kind::Spread { min_domains, .. } = self.rules[id].kind else { return };
        let counts = self.tallies[id].domains.iter().map(|domain| self.count(id, *domain).matching);
        let least = counts.min().filter(|_| self.tallies[id].domains.len() >= min_domains);
        self.tallies[id].min_count = least.unwrap_or(0);
    }

    /// How far a domain is above the emptiest. One that the spread is not measured over sorts after all
    /// others.
    pub fn skew(&self, id: RuleId, domain: Domain) -> u64 {
        let tally = &self.tallies[id];
        let Some(domain) = domain else { return 0 };
        let is_known = tally.domains.binary_search(&domain).is_ok();
        u64::from(if is_known { self.count(id, domain).matching - tally.min_count } else { u32::MAX })
    }

    fn count(&self, id: RuleId, domain: usize) -> DomainCount {
        self.tallies[id].counts.get(&domain).copied().unwrap_or_default()
    }

    /// How many more pods with this role the domain takes.
    pub fn room(&self, role: &TopologyRole, domain: Domain) -> u32 {
        let (rule, tally) = (&self.rules[role.rule], &self.tallies[role.rule]);
        let unlimited_if = |allowed| if allowed { u32::MAX } else { 0 };
        let Some(domain) = domain else { return unlimited_if(!role.owns || rule.kind == Kind::AntiAffinity) };
        let count = self.count(role.rule, domain);
        match rule.kind {
            Kind::Affinity => {
                unlimited_if(!role.owns || count.matching > 0 || (role.counts && tally.total == 0))
            }
            Kind::Spread { .. } if !rule.is_per_host() && tally.domains.binary_search(&domain).is_err() => {
                unlimited_if(!role.owns)
            }
            Kind::Spread { .. } | Kind::AntiAffinity => role.room(count, tally.min_count),
        }
    }

    pub fn record(&mut self, role: &TopologyRole, domain: Domain, pods: u32) {
        let Some(domain) = domain else { return };
        let tally = &mut self.tallies[role.rule];
        tally.counts.entry(domain).or_default().add(role, pods);
        tally.total += if role.counts { pods } else { 0 };
        self.update_min_count(role.rule);
    }
}

pub(super) fn is_multi_node_spread(rule: &Rule) -> bool {
    rule.scope().is_some() && !rule.is_per_host()
}
