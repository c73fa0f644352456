//! What a group insists on, after giving up some number of its preferences.

use std::slice;

use super::{
    context::Context,
    demand::{Group, Preference},
    market::{OfferSet, untolerated},
    rule::Kind,
    topology::Domain,
};
use crate::{Node, pack::TopologyRole, pod::NodeTerm};

pub(super) struct ActiveConstraints<'a> {
    pub group: &'a Group<'a>,
    level: usize,
    /// The required node term being tried, if the pod has any.
    term: &'a [NodeTerm],
    preferred: Option<&'a NodeTerm>,
    avoids_soft_taints: bool,
    /// Its roles in the rules whose domain is one node.
    pub host_roles: Vec<TopologyRole>,
    /// Its roles in the rules whose domains span nodes, such as zones.
    pub multi_node_roles: Vec<TopologyRole>,
    /// The DaemonSets that it cannot share a node with.
    pub clashes: Vec<usize>,
    /// The offers that have room for one of its pods, split by domain. The subset with the best offer is
    /// first.
    pub domain_offers: Vec<DomainOffers>,
}

/// Offers that the group may use, and that lie in the same domain under each of its multi-node rules.
pub(super) struct DomainOffers {
    pub domains: Vec<Domain>,
    pub offers: OfferSet,
}

impl<'a> ActiveConstraints<'a> {
    /// `level` counts how far the group has been relaxed. Each level tries the next required node term. After
    /// the last term, one preference is dropped and the terms start over.
    pub fn new(context: &Context<'a>, group: &'a Group<'a>, level: usize) -> Self {
        let (terms, traits) = (&group.shape.required_terms, &group.traits);
        let kept = traits.preferences.get(level / terms.len().max(1)..).unwrap_or_default();
        let mut owned = traits.required.clone();
        let mut preferred = None;
        for preference in kept {
            match preference {
                Preference::Rule(id) => owned.push(*id),
                Preference::Node(term) => preferred = preferred.or(Some(*term)),
                Preference::AvoidSoftTaints | Preference::RespectOthersRules => {}
            }
        }
        let mut ids = [owned.as_slice(), &traits.counted_by].concat();
        ids.sort_unstable();
        ids.dedup();
        let rules = &context.demand.rules;
        let roles = ids.into_iter().map(|id| {
            let (rule, counts) = (&rules[id], traits.counted_by.contains(&id));
            let is_bound = rule.required && rule.kind == Kind::AntiAffinity;
            let gave_up = traits.preferences.contains(&Preference::Rule(id)) && !owned.contains(&id);
            let respects_owners =
                counts && (is_bound || (kept.contains(&Preference::RespectOthersRules) && !gave_up));
            let max_skew = if let Kind::Spread { max_skew, .. } = rule.kind { Some(max_skew) } else { None };
            TopologyRole { rule: id, max_skew, owns: owned.contains(&id), counts, respects_owners }
        });
        let (host_roles, multi_node_roles): (Vec<_>, Vec<_>) =
            roles.partition(|role| rules[role.rule].is_per_host());
        let daemons = context.demand.daemons.iter().enumerate();
        let clashing = daemons.filter(|(_, daemon)| {
            host_roles.iter().filter(|role| rules[role.rule].kind == Kind::AntiAffinity).any(|role| {
                (role.owns && daemon.counted_by.contains(&role.rule))
                    || (role.counts && daemon.repels.contains(&role.rule))
            })
        });
        let mut constraints = Self {
            group,
            level,
            term: terms.get(level % terms.len().max(1)).map_or(&[], slice::from_ref),
            preferred,
            avoids_soft_taints: kept.contains(&Preference::AvoidSoftTaints),
            clashes: clashing.map(|(at, _)| at).collect(),
            host_roles,
            multi_node_roles,
            domain_offers: Vec::new(),
        };
        constraints.domain_offers = constraints.split_by_domain(context);
        constraints
    }

    pub fn relaxed(&self, context: &Context<'a>) -> Option<Self> {
        let terms = self.group.shape.required_terms.len().max(1);
        let levels = terms * (self.group.traits.preferences.len() + 1);
        (self.level + 1 < levels).then(|| Self::new(context, self.group, self.level + 1))
    }

    fn split_by_domain(&self, context: &Context) -> Vec<DomainOffers> {
        let (market, shape) = (context.market, self.group.shape);
        let mut offers = market.selecting(&shape.node_selector, self.term);
        self.preferred.into_iter().flatten().for_each(|requirement| market.narrow(&mut offers, requirement));
        offers.intersect_with(&market.admitting(self.group, self.avoids_soft_taints));
        for terms in &self.group.traits.volumes.topologies {
            offers.intersect_with(&market.selecting(&[], terms));
        }
        self.clashes.iter().for_each(|daemon| offers.difference_with(&market.daemons[*daemon]));

        let mut domain_offers = vec![DomainOffers { domains: Vec::new(), offers }];
        for role in &self.multi_node_roles {
            let parts = context.domain_index.of_offers(role.rule);
            let split = domain_offers.iter().flat_map(|subset| {
                parts.iter().filter(|(_, part)| !part.is_disjoint(&subset.offers)).map(|(domain, part)| {
                    DomainOffers {
                        domains: [subset.domains.as_slice(), &[*domain]].concat(),
                        offers: &subset.offers & part,
                    }
                })
            });
            domain_offers = split.collect();
        }
        let best = |subset: &DomainOffers| context.fitting(&subset.offers, &self.group.size).next();
        let mut ranked: Vec<_> =
            domain_offers.into_iter().filter_map(|subset| Some((best(&subset)?, subset))).collect();
        ranked.sort_by_key(|(best, _)| *best);
        ranked.into_iter().map(|(_, subset)| subset).collect()
    }

    /// Whether its pods must share a node with others, or others with them.
    pub fn shares_hosts(&self, context: &Context) -> bool {
        self.host_roles.iter().any(|role| context.demand.rules[role.rule].kind == Kind::Affinity)
    }

    /// Whether the labels, taints and features of an existing node suit the group.
    pub fn suits(&self, node: &Node) -> bool {
        let shape = self.group.shape;
        let matches = |term: &NodeTerm| term.iter().all(|requirement| requirement.matches(&node.labels));
        untolerated(&node.taints, &shape.tolerations, self.avoids_soft_taints).is_none()
            && shape.selects(&node.labels)
            && shape.node_features.missing_from(node.features).is_none()
            && self.preferred.is_none_or(matches)
            && self.group.traits.volumes.topologies.iter().all(|terms| terms.iter().any(matches))
    }
}
