//! What a group insists on, after giving up some number of its preferences.

use std::{rc::Rc, slice};

use tenon_api::names::label;

use super::{
    context::Context,
    demand::{Group, Preference},
    rule::{Kind, Rule, RuleId},
    selection::{DomainOffers, Selection},
};
use crate::{Node, pack::TopologyRole};

pub(super) struct ActiveConstraints<'a> {
    pub group: &'a Group<'a>,
    level: usize,
    pub selection: Selection<'a>,
    /// Its roles in the rules whose domain is one node.
    pub host_roles: Vec<TopologyRole>,
    /// Its roles in the rules whose domains span nodes, such as zones.
    pub multi_node_roles: Vec<TopologyRole>,
    /// The offers that have room for one of its pods, split by domain. The subset with the best offer is
    /// first.
    pub domain_offers: Vec<DomainOffers>,
    /// The existing nodes that are worth a look, in order.
    pub hosts: Rc<[usize]>,
    /// The rules of each [`Preference::SpareLonePods`] that it keeps.
    pub spared: Vec<RuleId>,
}

impl<'a> ActiveConstraints<'a> {
    /// `level` counts how far the group has been relaxed. Each level tries the next required node term. After
    /// the last term, one preference is dropped and the terms start over.
    pub fn new(context: &Context<'a>, group: &'a Group<'a>, level: usize) -> Self {
        let (terms, traits, rules) = (&group.shape.required_terms, &group.traits, &context.demand.rules);
        let kept = traits.preferences.get(level / terms.len().max(1)..).unwrap_or_default();
        let has_given_up = |it| traits.preferences.contains(&it) && !kept.contains(&it);
        let is_beside_daemons =
            kept.contains(&Preference::BesideDaemons) || has_given_up(Preference::NearPresentPods);
        let (met_by_daemons, mut owned): (Vec<_>, Vec<_>) =
            traits.required.iter().partition(|id| is_beside_daemons && rules[**id].kind == Kind::Affinity);
        let (mut preferred, mut spared) = (None, Vec::new());
        for preference in kept {
            match preference {
                Preference::Rule(id) => owned.push(*id),
                Preference::Node(term) => preferred = preferred.or(Some(*term)),
                Preference::SpareLonePods(id) => spared.push(*id),
                Preference::AvoidSoftTaints
                | Preference::RespectOthersRules
                | Preference::BesideDaemons
                | Preference::NearPresentPods => {}
            }
        }
        let mut ids = [owned.as_slice(), &traits.counted_by].concat();
        ids.sort_unstable();
        ids.dedup();
        let roles = ids.into_iter().map(|id| {
            let (rule, counts) = (&rules[id], traits.counted_by.binary_search(&id).is_ok());
            let is_bound = rule.required && rule.kind == Kind::AntiAffinity;
            let gave_up = traits.preferences.contains(&Preference::Rule(id)) && !owned.contains(&id);
            let respects_owners =
                counts && (is_bound || (kept.contains(&Preference::RespectOthersRules) && !gave_up));
            let max_skew = if let Kind::Spread { max_skew, .. } = rule.kind { Some(max_skew) } else { None };
            TopologyRole { rule: id, max_skew, owns: owned.contains(&id), counts, respects_owners }
        });
        let (host_roles, multi_node_roles): (Vec<_>, Vec<_>) =
            roles.partition(|role| rules[role.rule].is_per_host());
        let selection = Selection {
            term: terms.get(level % terms.len().max(1)).map_or(&[], slice::from_ref),
            preferred,
            avoids_soft_taints: kept.contains(&Preference::AvoidSoftTaints),
            clashes: clashing_daemons(context, host_roles.iter().chain(&multi_node_roles)),
            beside: met_by_daemons.first().map_or(&[], |id: &usize| context.demand.daemons.counted_by(*id)),
            topology_keys: met_by_daemons.iter().map(|id| rules[*id].key).collect(),
            layouts: multi_node_roles.iter().map(|role| context.domain_index.layout(role.rule)).collect(),
        };
        let selected = selection.apply(context, group);
        let mut domain_offers = selected.domain_offers.clone();
        domain_offers.retain(|subset| context.fitting(subset.offers.iter(), &group.size).next().is_some());
        if domain_offers.len() > 1 {
            let best = |subset: &DomainOffers| context.best(&subset.offers, &group.size, |_| true, |_| true);
            domain_offers.sort_by_cached_key(|subset| best(subset).map(|at| context.market.offers[at].rank));
        }
        Self {
            group,
            level,
            selection,
            host_roles,
            multi_node_roles,
            domain_offers,
            hosts: Rc::clone(&selected.hosts),
            spared,
        }
    }

    pub fn relaxed(&self, context: &Context<'a>) -> Option<Self> {
        let terms = self.group.shape.required_terms.len().max(1);
        let levels = terms * (self.group.traits.preferences.len() + 1);
        (self.level + 1 < levels).then(|| Self::new(context, self.group, self.level + 1))
    }

    /// With the same preferences, and each of the required node terms up to the present one.
    pub fn with_each_term(&self, context: &Context<'a>) -> impl Iterator<Item = Self> {
        let first = self.level - self.level % self.group.shape.required_terms.len().max(1);
        (first..=self.level).map(|level| Self::new(context, self.group, level))
    }

    /// Its roles in the rules that bring pods together on one node.
    pub fn host_affinities(&self, context: &Context) -> impl Iterator<Item = &TopologyRole> {
        self.host_roles.iter().filter(|role| context.demand.rules[role.rule].kind == Kind::Affinity)
    }

    /// Whether its pods must share a node with others, or others with them.
    pub fn shares_hosts(&self, context: &Context) -> bool {
        self.host_affinities(context).next().is_some()
    }

    pub fn suits(&self, node: &Node) -> bool {
        self.selection.suits(self.group, node)
    }
}

/// The DaemonSets whose pod on a node would break an anti-affinity there, its own or the group's.
fn clashing_daemons<'r>(context: &Context, roles: impl Iterator<Item = &'r TopologyRole>) -> Vec<usize> {
    // A node that lacks a rule's key is outside the rule, and every new node has these.
    let repels = |rule: &Rule| {
        rule.kind == Kind::AntiAffinity && matches!(rule.key, label::HOSTNAME | label::ZONE | label::REGION)
    };
    let (daemons, mut clashes) = (&context.demand.daemons, Vec::new());
    for role in roles.filter(|role| repels(&context.demand.rules[role.rule])) {
        clashes.extend(daemons.counted_by(role.rule).iter().filter(|_| role.owns));
        clashes.extend(daemons.owning(role.rule).iter().filter(|_| role.counts));
    }
    clashes.sort_unstable();
    clashes.dedup();
    clashes
}
