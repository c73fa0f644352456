//! How many pods each rule counts in each domain, and what that allows.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::names::{self, label};

use super::{
    context::Context,
    demand::Group,
    market::{Market, tolerates},
    offer_set::OfferSet,
    rule::{Kind, Rule, RuleId, RuleIndex, Scope},
    template::{admits, untolerated},
};
use crate::{
    Node, Snapshot, Stage,
    pack::{DomainCount, TopologyRole},
};

/// Identifies a topology domain: the host's number under a rule per host, else a number for the label's
/// value. `None` is a node that the rule does not cover.
pub(super) type Domain = Option<usize>;

/// The offers that one rule covers, and those split by their domain.
pub(super) struct Partition {
    pub covered: OfferSet,
    pub parts: Vec<(usize, OfferSet)>,
}

/// Which domain each node and offer is in. Rules with the same key and scope share the answers.
pub(super) struct DomainIndex<'a> {
    snapshot: &'a Snapshot,
    market: &'a Market<'a>,
    rules: &'a [Rule<'a>],
    /// For each rule, the first with its key and scope.
    layout: Vec<RuleId>,
    /// The nodes that are leaving.
    leaving: Vec<usize>,
    values: RefCell<FxHashMap<&'a str, usize>>,
    partitions: RefCell<FxHashMap<RuleId, Rc<Partition>>>,
}

impl<'a> DomainIndex<'a> {
    pub fn new(snapshot: &'a Snapshot, market: &'a Market<'a>, rules: &'a [Rule<'a>]) -> Self {
        let mut first = FxHashMap::default();
        let layout =
            rules.iter().enumerate().map(|(id, rule)| *first.entry((rule.key, rule.scope())).or_insert(id));
        let (values, partitions) = Default::default();
        let leaving =
            (0..snapshot.nodes.len()).filter(|at| snapshot.nodes[*at].stage == Stage::Leaving).collect();
        Self { snapshot, market, rules, layout: layout.collect(), leaving, values, partitions }
    }

    fn number(&self, value: &'a str) -> usize {
        let mut values = self.values.borrow_mut();
        let next = values.len();
        *values.entry(value).or_insert(next)
    }

    /// The same for all rules that have the same domains.
    pub fn layout(&self, rule: RuleId) -> RuleId {
        self.layout[rule]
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
            let everywhere = Scope::default();
            let Scope { all, any, tolerations } = rule.scope().unwrap_or(&everywhere);
            let in_scope =
                market.selecting(all, any, |pool| tolerations.is_none_or(|by| tolerates(by, pool)));
            let parts = market.by_value(rule.key, &in_scope).into_iter();
            let parts: Vec<_> = parts.map(|(value, offers)| (self.number(value), offers)).collect();
            Rc::new(Partition { covered: OfferSet::union(parts.iter().map(|(_, offers)| offers)), parts })
        };
        Rc::clone(self.partitions.borrow_mut().entry(self.layout[id]).or_insert_with(split))
    }
}

pub(super) fn covers(scope: &Scope, node: &Node) -> bool {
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
    pub fn new(context: &Context<'a>) -> Self {
        let (snapshot, demand, domain_index) = (context.snapshot, context.demand, &context.domain_index);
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
                _ => {
                    let hosts =
                        context.hosts.candidates(rules[id].scope().into_iter().flat_map(Scope::certain));
                    hosts.iter().filter_map(|at| domain_index.of_node(id, *at)).collect()
                }
            };
            topology.add_domains(id, domains);
        }
        for group in &demand.groups {
            for id in group.owned().filter(|id| is_multi_node_spread(&rules[*id])) {
                topology.add_domains(id, reachable_domains(context, group, id));
            }
        }
        topology
    }

    /// Adds the domains of these offers to each required spread that lacks them, and returns whether any did.
    pub fn add_unplanned_domains(&mut self, offers: &OfferSet, domain_index: &DomainIndex) -> bool {
        let mut has_added = false;
        for (id, partition, place) in self.unplanned_domains(domain_index) {
            let (domain, in_domain) = &partition.parts[place];
            if !in_domain.is_disjoint(offers) {
                self.add_domains(id, vec![*domain]);
                has_added = true;
            }
        }
        has_added
    }

    /// The offers in domains that a required spread is not measured over. A node there would add an empty domain,
    /// and so lower the minimum that the plan's skews were worked out from.
    pub fn offers_in_unplanned_domains(&self, domain_index: &DomainIndex) -> OfferSet {
        let (mut unplanned, mut seen) = (self.unplanned_domains(domain_index), FxHashSet::default());
        unplanned.retain(|(id, _, place)| seen.insert((domain_index.layout(*id), *place)));
        OfferSet::union(unplanned.iter().map(|(_, partition, place)| &partition.parts[*place].1))
    }

    /// Each required spread, with the place in its partition of each domain that it is not measured over.
    fn unplanned_domains(&self, domain_index: &DomainIndex) -> Vec<(RuleId, Rc<Partition>, usize)> {
        let mut found = Vec::new();
        for (id, _) in
            self.rules.iter().enumerate().filter(|(_, rule)| rule.required && is_multi_node_spread(rule))
        {
            let partition = domain_index.of_offers(id);
            let is_unplanned =
                |place: &usize| self.tallies[id].domains.binary_search(&partition.parts[*place].0).is_err();
            found.extend(
                (0..partition.parts.len())
                    .filter(is_unplanned)
                    .map(|place| (id, Rc::clone(&partition), place)),
            );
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

    /// The hosts that have a pod which a rule per host counts, in order.
    pub fn hosts_counted_by(&self, id: RuleId) -> Vec<usize> {
        let counts = self.tallies[id].counts.iter().filter(|(_, count)| count.matching > 0);
        let mut hosts: Vec<_> = counts.map(|(host, _)| *host).collect();
        hosts.sort_unstable();
        hosts
    }

    /// Whether the rule counts no pod anywhere.
    pub fn is_unused(&self, id: RuleId) -> bool {
        self.tallies[id].total == 0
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

/// The domains that a group's spread ranges over, beside those of the nodes that stay: where its pods could get a new
/// node. A preferred spread of pods that are only moving keeps to the domains that they are in.
fn reachable_domains(context: &Context, group: &Group, id: RuleId) -> Vec<usize> {
    let (market, domain_index, rule) = (context.market, &context.domain_index, &context.demand.rules[id]);
    if !rule.required && group.pods.iter().all(|pod| pod.node.is_some()) {
        return domain_index.leaving.iter().filter_map(|at| domain_index.of_node(id, *at)).collect();
    }
    let is_reachable = |part: &OfferSet| {
        let mut admitting =
            market.templates_in(part).filter(|at| admits(market.templates[*at].pool, group, false));
        admitting.any(|at| {
            context.fitting(part.within(market.of_template[at].clone()), &group.size).next().is_some()
        })
    };
    let partition = domain_index.of_offers(id);
    let mut domains: Vec<_> =
        partition.parts.iter().filter(|(_, part)| is_reachable(part)).map(|(domain, _)| *domain).collect();
    // The pseudo-zone of regional placement counts only if there is no real zone.
    if rule.key == label::ZONE && domains.len() > 1 {
        domains.retain(|domain| *domain != domain_index.number(names::NO_ZONE));
    }
    domains
}

fn is_multi_node_spread(rule: &Rule) -> bool {
    rule.scope().is_some() && !rule.is_per_host()
}
