//! What a group insists on, after giving up some number of its preferences.

use std::slice;

use super::{
    context::Context,
    demand::{Group, Preference},
    market::{OfferSet, untolerated},
    rule::Kind,
    topology::Domain,
};
use crate::{Node, pack::Tie, pod::NodeTerm};

pub(super) struct Stance<'a> {
    pub group: &'a Group<'a>,
    level: usize,
    /// The required node term being tried, if the pod has any.
    term: &'a [NodeTerm],
    preferred: Option<&'a NodeTerm>,
    avoids_soft_taints: bool,
    /// Rules whose domain is one node.
    pub host_ties: Vec<Tie>,
    /// Rules whose domains span nodes.
    pub wide_ties: Vec<Tie>,
    /// The DaemonSets that it cannot share a node with.
    pub clashes: Vec<usize>,
    /// Where a new node could hold one pod, the best first.
    pub cells: Vec<Cell>,
}

/// Offers that the group may use, and that lie in the same domain of each of its wide ties.
pub(super) struct Cell {
    pub domains: Vec<Domain>,
    pub offers: OfferSet,
}

impl<'a> Stance<'a> {
    /// Each level tries the next required node term; after the last, one preference goes and they start over.
    pub fn new(context: &Context<'a>, group: &'a Group<'a>, level: usize) -> Self {
        let (terms, traits) = (&group.shape.required_terms, &group.traits);
        let kept = traits.preferences.get(level / terms.len().max(1)..).unwrap_or_default();
        let mut owned = traits.required.clone();
        let mut preferred = None;
        for preference in kept {
            match preference {
                Preference::Rule(id) => owned.push(*id),
                Preference::Node(term) => preferred = preferred.or(Some(*term)),
                Preference::AvoidSoftTaints | Preference::Courtesy => {}
            }
        }
        let mut ids = [owned.as_slice(), &traits.counted_by].concat();
        ids.sort_unstable();
        ids.dedup();
        let rules = &context.demand.rules;
        let ties = ids.into_iter().map(|id| {
            let (rule, counts) = (&rules[id], traits.counted_by.contains(&id));
            let is_bound = rule.required && rule.kind == Kind::Apart;
            let gave_up = traits.preferences.contains(&Preference::Rule(id)) && !owned.contains(&id);
            let yields = counts && (is_bound || (kept.contains(&Preference::Courtesy) && !gave_up));
            let max_skew = if let Kind::Spread { max_skew, .. } = rule.kind { Some(max_skew) } else { None };
            Tie { rule: id, max_skew, owns: owned.contains(&id), counts, yields }
        });
        let (host_ties, wide_ties): (Vec<_>, Vec<_>) = ties.partition(|tie| rules[tie.rule].is_per_host());
        let daemons = context.demand.daemons.iter().enumerate();
        let clashing = daemons.filter(|(_, daemon)| {
            host_ties.iter().filter(|tie| rules[tie.rule].kind == Kind::Apart).any(|tie| {
                (tie.owns && daemon.counted_by.contains(&tie.rule))
                    || (tie.counts && daemon.repels.contains(&tie.rule))
            })
        });
        let mut stance = Self {
            group,
            level,
            term: terms.get(level % terms.len().max(1)).map_or(&[], slice::from_ref),
            preferred,
            avoids_soft_taints: kept.contains(&Preference::AvoidSoftTaints),
            clashes: clashing.map(|(at, _)| at).collect(),
            host_ties,
            wide_ties,
            cells: Vec::new(),
        };
        stance.cells = stance.find_cells(context);
        stance
    }

    pub fn relaxed(&self, context: &Context<'a>) -> Option<Self> {
        let terms = self.group.shape.required_terms.len().max(1);
        let levels = terms * (self.group.traits.preferences.len() + 1);
        (self.level + 1 < levels).then(|| Self::new(context, self.group, self.level + 1))
    }

    fn find_cells(&self, context: &Context) -> Vec<Cell> {
        let (market, shape) = (context.market, self.group.shape);
        let mut offers = market.selecting(&shape.node_selector, self.term);
        self.preferred.into_iter().flatten().for_each(|requirement| market.narrow(&mut offers, requirement));
        offers.intersect_with(&market.tolerating(&shape.tolerations, self.avoids_soft_taints));
        for terms in &self.group.traits.volumes.topologies {
            offers.intersect_with(&market.selecting(&[], terms));
        }
        self.clashes.iter().for_each(|daemon| offers.difference_with(&market.daemons[*daemon]));

        let mut cells = vec![Cell { domains: Vec::new(), offers }];
        for tie in &self.wide_ties {
            let parts = context.atlas.of_offers(tie.rule);
            let split = cells.iter().flat_map(|cell| {
                parts.iter().filter(|(_, part)| !part.is_disjoint(&cell.offers)).map(|(domain, part)| Cell {
                    domains: [cell.domains.as_slice(), &[*domain]].concat(),
                    offers: &cell.offers & part,
                })
            });
            cells = split.collect();
        }
        let best = |cell: &Cell| context.holding(&cell.offers, &self.group.size).next();
        let mut ranked: Vec<_> = cells.into_iter().filter_map(|cell| Some((best(&cell)?, cell))).collect();
        ranked.sort_by_key(|(best, _)| *best);
        ranked.into_iter().map(|(_, cell)| cell).collect()
    }

    /// Whether its pods must share a node with others, or others with them.
    pub fn shares_hosts(&self, context: &Context) -> bool {
        self.host_ties.iter().any(|tie| context.demand.rules[tie.rule].kind == Kind::Near)
    }

    /// Whether the labels and taints of an existing node suit the group.
    pub fn suits(&self, node: &Node) -> bool {
        let shape = self.group.shape;
        let holds = |term: &NodeTerm| term.iter().all(|requirement| requirement.matches(&node.labels));
        untolerated(&node.taints, &shape.tolerations, self.avoids_soft_taints).is_none()
            && shape.selects(&node.labels)
            && self.preferred.is_none_or(holds)
            && self.group.traits.volumes.topologies.iter().all(|terms| terms.iter().any(holds))
    }
}
