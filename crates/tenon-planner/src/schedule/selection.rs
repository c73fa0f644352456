//! The offers and the existing nodes that a pod's demands on its own node leave. Many groups have the same demands,
//! and share the answer.

use std::{cell::RefCell, rc::Rc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::{Operator, Requirement, Toleration};

use super::{
    context::Context,
    demand::{Group, Volumes},
    devices::DraftDevices,
    offer_set::OfferSet,
    rule::RuleId,
    template::{admits, untolerated},
    topology::Domain,
};
use crate::{Node, NodeFeatures, devices::DeviceNeeds, pod::NodeTerm};

/// What a group asks of a node, beyond what its shape and its volumes always ask.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Selection<'a> {
    /// The required node term being tried, if the pod has any.
    pub term: &'a [NodeTerm],
    pub preferred: Option<&'a NodeTerm>,
    pub avoids_soft_taints: bool,
    /// The DaemonSets that it cannot share a node with.
    pub clashes: Vec<usize>,
    /// If there are any, the node must run one of these DaemonSets.
    pub beside: &'a [usize],
    /// The labels that the node must have, with any value.
    pub topology_keys: Vec<&'a str>,
    /// For each of its multi-node rules, the first rule that has the same key and scope, and so the same domains.
    pub layouts: Vec<RuleId>,
}

/// Offers that a group may use, and that lie in the same domain under each of its multi-node rules.
#[derive(Clone)]
pub(super) struct DomainOffers {
    pub domains: Vec<Domain>,
    /// Equal sets share one address.
    pub offers: Rc<OfferSet>,
}

pub(super) struct Selected {
    pub domain_offers: Vec<DomainOffers>,
    /// The existing nodes that are worth a look, in order.
    pub hosts: Rc<[usize]>,
}

type Key<'a> = (
    &'a NodeTerm,
    &'a [NodeTerm],
    &'a [Toleration],
    NodeFeatures,
    &'a Volumes<'a>,
    Option<&'a DeviceNeeds>,
    Selection<'a>,
);

#[derive(Default)]
pub(super) struct Selections<'a> {
    known: RefCell<FxHashMap<Key<'a>, Rc<Selected>>>,
    sets: RefCell<FxHashSet<Rc<OfferSet>>>,
}

impl<'a> Selection<'a> {
    pub fn apply(&self, context: &Context<'a>, group: &'a Group<'a>) -> Rc<Selected> {
        let (shape, volumes) = (group.shape, &group.traits.volumes);
        let key: Key = (
            &shape.node_selector,
            &shape.required_terms,
            &shape.tolerations,
            shape.node_features,
            volumes,
            group.traits.devices.as_deref(),
            self.clone(),
        );
        let select = || {
            let only_terms =
                volumes.topologies.iter().chain([&shape.required_terms]).filter(|terms| terms.len() == 1);
            let certain = only_terms.flatten().chain(self.preferred).chain([&shape.node_selector]).flatten();
            let domain_offers = self.split_by_domain(context, self.offers(context, group));
            Rc::new(Selected { domain_offers, hosts: context.hosts.candidates(certain) })
        };
        Rc::clone(context.selections.known.borrow_mut().entry(key).or_insert_with(select))
    }

    fn offers(&self, context: &Context, group: &Group) -> OfferSet {
        let (market, volumes) = (context.market, &group.traits.volumes);
        let mut offers = market.selecting(&group.shape.node_selector, self.term, |pool| {
            admits(pool, group, self.avoids_soft_taints)
        });
        let has_keys: Vec<_> = self
            .topology_keys
            .iter()
            .map(|key| Requirement::new::<String>(key, Operator::Exists, []))
            .collect();
        let of_disks = volumes.disk_types.iter().flat_map(|disk| &disk.needs).map(|(need, _)| need);
        for requirement in self.preferred.into_iter().flatten().chain(of_disks).chain(&has_keys) {
            offers = market.narrow(&offers, requirement);
        }
        offers = volumes.topologies.iter().fold(offers, |left, terms| market.narrow_to_any(left, terms));
        if let Some(needs) = &group.traits.devices {
            offers =
                needs.allocated.iter().fold(offers, |left, (_, reach)| market.narrow_to_any(left, reach));
            offers = market.inventories.narrow(&offers, &DraftDevices::default(), needs, 1).0;
        }
        if !self.beside.is_empty() {
            offers = OfferSet::union(
                &self.beside.iter().map(|daemon| &offers & &market.daemons[*daemon]).collect::<Vec<_>>(),
            );
        }
        self.clashes.iter().fold(offers, |left, daemon| &left - &market.daemons[*daemon])
    }

    fn split_by_domain(&self, context: &Context, offers: OfferSet) -> Vec<DomainOffers> {
        let mut subsets = vec![(Vec::new(), offers)];
        for rule in &self.layouts {
            let partition = context.domain_index.of_offers(*rule);
            let split = subsets.iter().flat_map(|(domains, offers)| {
                let inside = partition.parts.iter().map(move |(domain, part)| (Some(*domain), offers & part));
                let parts =
                    inside.chain([(None, offers - &partition.covered)]).filter(|(_, part)| !part.is_empty());
                parts.map(move |(domain, part)| ([domains.as_slice(), &[domain]].concat(), part))
            });
            subsets = split.collect();
        }
        let mut sets = context.selections.sets.borrow_mut();
        let mut intern = |offers: OfferSet| {
            let shared = sets.get(&offers).cloned().unwrap_or_else(|| Rc::new(offers));
            sets.insert(Rc::clone(&shared));
            shared
        };
        subsets
            .into_iter()
            .map(|(domains, offers)| DomainOffers { domains, offers: intern(offers) })
            .collect()
    }

    /// Whether the labels, taints and features of an existing node suit the group.
    pub fn suits(&self, group: &Group, node: &Node) -> bool {
        let (shape, volumes) = (group.shape, &group.traits.volumes);
        let matches = |term: &NodeTerm| term.iter().all(|requirement| requirement.matches(&node.labels));
        untolerated(&node.taints, &shape.tolerations, self.avoids_soft_taints).is_none()
            && shape.selects(&node.labels)
            && shape.node_features.missing_from(node.features).is_none()
            && self.preferred.is_none_or(matches)
            && volumes.topologies.iter().all(|terms| terms.iter().any(matches))
            && group
                .traits
                .devices
                .iter()
                .flat_map(|it| &it.allocated)
                .all(|(_, reach)| reach.is_empty() || reach.iter().any(matches))
            && volumes.disk_types.iter().all(|disk| node.attaches(disk))
            && self.topology_keys.iter().all(|key| node.label(key).is_some())
    }
}
