//! From drafts to the new nodes of a plan.

use std::sync::Arc;

use tenon_api::{
    Operator, Requirement, Resources,
    names::{self, label},
};

use super::{
    context::Context,
    fallback::Fallbacks,
    market::Column,
    placer::{Draft, Placer},
};
use crate::NewNode;

pub(super) fn new_nodes(placer: &Placer) -> Vec<NewNode> {
    let context = placer.context;
    let mut nodes_in_zone = vec![0_usize; context.zones.values.len()];
    let drafts = placer.drafts.iter().filter(|draft| !draft.pods.is_empty());
    drafts
        .map(|draft| {
            let mut suitable = placer.in_planned_domains(&draft.suitable);
            if context.demand.axes.has_devices {
                // The node will wait for the same drivers whichever size it gets.
                let drivers = |at: usize| context.market.inventories.drivers(&draft.devices, at);
                let wanted = drivers(draft.chosen);
                suitable = suitable.iter().filter(|at| drivers(*at) == wanted).collect();
            }
            let fallbacks = Fallbacks::new(context, &suitable, draft.chosen, &draft.used);
            let zone = |at: &usize| context.zones.of[*at];
            let equals = equal_offers(context, draft.chosen).filter(|at| fallbacks.zones.contains(&zone(at)));
            let chosen = equals.min_by_key(|at| nodes_in_zone[zone(at)]).unwrap_or(draft.chosen);
            nodes_in_zone[zone(&chosen)] += 1;
            new_node(context, draft, chosen, &fallbacks)
        })
        .collect()
}

/// The offers that differ from the chosen one only in their zone. New nodes that could be in any zone are
/// spread over them.
fn equal_offers(context: &Context, chosen: usize) -> impl Iterator<Item = usize> {
    let (market, kinds) = (context.market, &context.capacity_types.of);
    let planned = market.offers[chosen].offering;
    market.listing(market.offers[chosen].listing).iter().copied().filter(move |at| {
        let other = market.offers[*at].offering;
        (other.price, &other.quotas, kinds[*at]) == (planned.price, &planned.quotas, kinds[chosen])
            && other.reservation == planned.reservation
            && other.available
            && other.zone() != names::NO_ZONE
    })
}

fn new_node(context: &Context, draft: &Draft, chosen: usize, fallbacks: &Fallbacks) -> NewNode {
    let market = context.market;
    let (offer, template) = (&market.offers[chosen], market.template(chosen));
    let overhead = |at: usize| -> Resources {
        let sets = context.snapshot.daemon_sets.iter().zip(&market.daemons);
        sets.filter(|(_, runs)| runs.contains(at)).map(|(set, _)| &set.shape.requests).sum()
    };
    // The claim requests room only for the DaemonSets that run on every fallback.
    let mut requests: Resources = draft.pods.iter().map(|pod| &pod.shape.requests).sum();
    let all = || fallbacks.sizes.iter().flat_map(|at| market.listing(market.offers[*at].listing));
    for (set, runs) in context.snapshot.daemon_sets.iter().zip(&market.daemons) {
        let is_named = |at: &&usize| fallbacks.names(context, **at);
        if all().filter(|at| !runs.contains(**at)).find(is_named).is_none() {
            requests += &set.shape.requests;
        }
    }
    let (requirements, min_values_relaxed) = requirements(context, chosen, fallbacks);
    NewNode {
        pool: template.pool.name().to_owned(),
        instance_type: Arc::clone(offer.size),
        offering: offer.offering.clone(),
        labels: template.labels.clone(),
        requirements,
        requests,
        daemon_overhead: overhead(chosen),
        pods: draft.pods.iter().copied().cloned().collect(),
        min_values_relaxed,
        drivers: claimed_drivers(context, draft, chosen),
    }
}

/// For an extended resource alone no driver is awaited, since a device plugin may be what serves it.
fn claimed_drivers(context: &Context, draft: &Draft, chosen: usize) -> Vec<String> {
    let has_claims = draft.pods.iter().any(|pod| !pod.shape.resource_claims.is_empty());
    context
        .market
        .inventories
        .drivers(&draft.devices, chosen)
        .into_iter()
        .filter(|_| has_claims)
        .map(str::to_owned)
        .collect()
}

/// The pool's requirements, narrowed to the fallbacks and the chosen labels, and whether a `minValues` had to
/// be lowered.
fn requirements(context: &Context, chosen: usize, fallbacks: &Fallbacks) -> (Vec<Requirement>, bool) {
    let (market, template) = (context.market, context.market.template(chosen));
    let sizes = fallbacks.sizes.iter().map(|at| &market.offers[*at].size.name);
    let mut narrowed = vec![Requirement::new(label::INSTANCE_TYPE, Operator::In, sizes)];
    let one_of = |key, column: &Column, ids: &[usize]| {
        let values: Option<Vec<_>> = ids.iter().map(|id| column.values[*id]).collect();
        values.map(|values| Requirement::new(key, Operator::In, values))
    };
    narrowed.extend(one_of(label::ZONE, &context.zones, &fallbacks.zones));
    narrowed.extend(one_of(label::CAPACITY_TYPE, &context.capacity_types, &fallbacks.capacity_types));
    for requirement in template.requirements {
        let key = &requirement.key;
        let own = template.labels.get(key).filter(|_| !template.pool.catalog.label_keys.contains(key));
        let own = own.map(|value| Requirement::equals(key, value));
        let is_replaced = [label::INSTANCE_TYPE, label::ZONE, label::CAPACITY_TYPE].contains(&key.as_str());
        let kept = own.unwrap_or_else(|| Requirement { min_values: None, ..requirement.clone() });
        if !is_replaced && !narrowed.contains(&kept) {
            narrowed.push(kept);
        }
    }
    let mut relaxed = false;
    for ((wanted, least), found) in template.min_values().zip(fallbacks.counts()) {
        relaxed |= found < least;
        if let Some(kept) = narrowed.iter_mut().find(|kept| kept.key == wanted.key) {
            // The API refuses a minimum above the number of values listed.
            let listed = if kept.operator == Operator::In { kept.values.len() } else { least };
            let least = i32::try_from(least.min(found).min(listed)).ok().filter(|least| *least > 0);
            kept.min_values = kept.min_values.max(least);
        }
    }
    (narrowed, relaxed)
}
