//! Finds a place for each pending pod, and the cheapest nodes to buy for those that have none.
//!
//! [`plan`] first puts the snapshot in a form that is quick to search:
//!
//! | Module | Holds |
//! |---|---|
//! | `demand` | The pending pods, in *groups* that placement cannot tell apart, and the *axes* that their sizes are measured on |
//! | `rule` | Spread, affinity, anti-affinity and host ports, all as *rules* that count pods in topology domains |
//! | `template` | Each pool, once for each choice of the labels that it leaves open |
//! | `market` | Every *offer*: a template, size, zone and capacity type. Sets of offers are bitsets |
//! | `context` | All of the above |
//!
//! Then it places pods, which changes:
//!
//! | Module | Holds |
//! |---|---|
//! | `constraints` | What a group still insists on. A group that finds no place gives up its preferences one by one |
//! | `topology` | Each rule's count in each domain |
//! | `cluster` | The room left on existing nodes |
//! | `budget` | The limits, quota and spend that are left |
//! | `placer` | The *drafts* of new nodes. Every placement goes through it, and it enforces every constraint |
//!
//! Most pods are placed together: `search` decides which of them need new nodes, and `proposal` has
//! [`crate::pack`] choose the cheapest. The rest, and all that must share a node with another pod, are placed
//! one at a time, first fit.
//!
//! Last, `fallback` finds the other offers that would do for each draft, `claim` turns drafts into
//! [`crate::NewNode`]s, and `reason` explains each pod that is left.

mod budget;
mod claim;
mod cluster;
mod constraints;
mod context;
mod demand;
mod fallback;
mod market;
mod placer;
mod proposal;
mod reason;
mod rule;
mod search;
mod template;
#[cfg(test)]
mod tests;
mod topology;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::{
    constraints::ActiveConstraints,
    context::Context,
    demand::Demand,
    market::Market,
    placer::{Placer, Queue},
    rule::Kind,
    topology::{Topology, is_multi_node_spread},
};
use crate::{Options, Placement, Plan, Snapshot, Unplaced};

/// Places `snapshot.pending`. The same input always gives the same plan.
pub fn plan(snapshot: &Snapshot, options: &Options) -> Plan {
    if snapshot.pending.is_empty() {
        return Plan::default();
    }
    let demand = Demand::new(snapshot, options);
    let templates = market::templates(snapshot, &demand);
    let market = Market::new(snapshot, &demand, &templates);
    let context = Context::new(snapshot, options, &demand, &market);
    let mut topology = Topology::new(snapshot, &demand, &context.domain_index);
    add_spread_domains(&context, &mut topology);
    loop {
        let mut placer = Placer::new(&context, topology.clone());
        let left = place_all(&mut placer);
        let mut bought = market.none();
        bought.extend(placer.drafts.iter().filter(|draft| !draft.pods.is_empty()).map(|draft| draft.chosen));
        // A node in a domain that a spread was not measured over changes what that spread allows. If the plan
        // buys one, plan again with that domain included.
        if !topology.add_unplanned_domains(&bought, &context.domain_index) {
            return finish(&placer, &left);
        }
    }
}

/// Spreads range over the domains of existing nodes, and those where their pods could get a new one.
fn add_spread_domains<'a>(context: &Context<'a>, topology: &mut Topology) {
    let market = context.market;
    for group in &context.demand.groups {
        let mut spreads =
            group.owned().filter(|id| is_multi_node_spread(&context.demand.rules[*id])).peekable();
        if spreads.peek().is_some() {
            let mut offers = market.none();
            offers.extend(context.fitting(&market.admitting(group, false), &group.size));
            spreads.for_each(|id| topology.add_offered_domains(id, &offers, &context.domain_index));
        }
    }
}

/// Returns the queues that still have pods.
fn place_all<'a>(placer: &mut Placer<'a>) -> Vec<Queue<'a>> {
    let context = placer.context;
    let queue = |group| Queue::new(ActiveConstraints::new(context, group, 0), &group.pods);
    let mut queues: Vec<_> = context.demand.groups.iter().map(queue).collect();
    loop {
        // A preference that no node, old or new, can meet is dropped at once, so that one search packs all
        // pods.
        for queue in &mut queues {
            while queue.constraints.domain_offers.is_empty()
                && !placer.has_node_for(queue)
                && queue.relax(context)
            {}
        }
        // Pods with affinity go last, after the pods that they need. Before them, those with the fewest
        // domains to choose from go first.
        queues.sort_by_cached_key(|Queue { constraints, .. }| {
            let follows = constraints.group.owned().any(|id| context.demand.rules[id].kind == Kind::Affinity);
            let spreads =
                constraints.multi_node_roles.iter().any(|role| role.owns && role.max_skew.is_some());
            (
                follows,
                if constraints.multi_node_roles.is_empty() {
                    usize::MAX
                } else {
                    constraints.domain_offers.len()
                },
                spreads,
            )
        });
        // The packer knows how to keep pods apart, but not how to keep them together.
        let (together, mut packable): (Vec<_>, Vec<_>) =
            queues.iter_mut().partition(|queue| queue.constraints.shares_hosts(context));
        take_turns(placer, together);
        search::place(placer, &mut packable);
        take_turns(placer, queues.iter_mut().collect());
        queues.retain(|queue| !queue.waiting.is_empty());
        let mut has_relaxed = false;
        for queue in &mut queues {
            has_relaxed |= queue.relax(context);
        }
        if !has_relaxed {
            return queues;
        }
    }
}

/// Places pods one at a time, a group after another, until none can move. Taking turns keeps room
/// beside a pod for those that must share its node.
fn take_turns<'a>(placer: &mut Placer<'a>, mut queues: Vec<&mut Queue<'a>>) {
    let (mut stuck, mut may_be_freed) = (Vec::new(), false);
    while !queues.is_empty() {
        let (mut moved, mut followers) = (false, Vec::new());
        for queue in std::mem::take(&mut queues) {
            if placer.place(queue) {
                moved = true;
                queues.push(queue);
            } else if queue.waiting.is_empty() {
                continue;
            } else if queue.constraints.shares_hosts(placer.context)
                && !queue.constraints.domain_offers.is_empty()
            {
                followers.push(queue);
            } else if queue.constraints.shares_hosts(placer.context)
                || !queue.constraints.multi_node_roles.is_empty()
            {
                stuck.push(queue);
            }
        }
        may_be_freed |= moved;
        if moved {
            queues.extend(followers);
        } else {
            stuck.extend(followers);
        }
        // A stuck group may fit once other pods have changed the rules' counts. It is retried only when
        // nothing else can move, which keeps the retries few.
        if !moved && std::mem::take(&mut may_be_freed) {
            queues = std::mem::take(&mut stuck);
        }
    }
}

fn finish(placer: &Placer, left: &[Queue]) -> Plan {
    let refused =
        placer.context.demand.refused.iter().map(|(pod, why)| (std::slice::from_ref(pod), why.clone()));
    let left = left.iter().map(|queue| (queue.waiting, reason::explain(placer, &queue.constraints)));
    let mut unplaced = Vec::<Unplaced>::new();
    let mut known = FxHashMap::default();
    for (pods, reason) in refused.chain(left) {
        let at = *known.entry(reason).or_insert_with_key(|reason| {
            unplaced.push(Unplaced { pods: Vec::new(), reason: reason.clone() });
            unplaced.len() - 1
        });
        unplaced[at].pods.extend(pods.iter().copied().map(Arc::clone));
    }
    let existing = placer.existing.iter();
    let existing =
        existing.map(|(node, pods)| Placement { node: *node, pods: pods.iter().copied().cloned().collect() });
    Plan { new_nodes: claim::new_nodes(placer), existing: existing.collect(), unplaced }
}
