//! Finds a place for each pending pod, and the cheapest nodes to buy for those that have none.
//!
//! [`plan`] first puts the snapshot in a form that is quick to search:
//!
//! | Module | Holds |
//! |---|---|
//! | `demand` | The pending pods, in *groups* that placement cannot tell apart, and the *axes* that their sizes are measured on |
//! | `rule` | Spread, affinity, anti-affinity and host ports, all as *rules* that count pods in topology domains |
//! | `template` | Each pool, once for each choice of the labels that it leaves open |
//! | `market` | Every *offer*: a template, size, zone and capacity type. `offer_set` has sets of them |
//! | `devices` | The devices that each offer has for ResourceClaims |
//! | `hosts` | The existing nodes that take pods, by label |
//! | `selection` | The offers and nodes that a group's demands on its own node leave |
//! | `context` | All of the above |
//!
//! Then it places pods, which changes:
//!
//! | Module | Holds |
//! |---|---|
//! | `constraints` | What a group still insists on. A group that finds no place gives up its preferences one by one. `unmet` drops those that a moving pod does not meet on its present node |
//! | `topology` | Each rule's count in each domain |
//! | `cluster` | The room left on existing nodes |
//! | `budget` | The limits, quota and spend that are left |
//! | `placer` | The *drafts* of new nodes. Every placement goes through it, and it enforces every constraint |
//!
//! Most pods are placed together: `search` decides which of them need new nodes, and `proposal` has
//! [`crate::pack`] choose the cheapest, or `committed` those that add least to the bill. Pods that must share a node are placed first fit, in the bundles of
//! `together`, and what is left after that one at a time.
//!
//! Last, `fallback` finds the other offers that would do for each draft, `claim` turns drafts into
//! [`crate::NewNode`]s, and `reason` explains each pod that is left.

mod budget;
mod claim;
mod cluster;
mod committed;
mod constraints;
mod context;
mod demand;
mod devices;
mod fallback;
mod hosts;
mod market;
mod offer_set;
mod placer;
mod proposal;
mod reason;
mod rule;
mod search;
mod selection;
mod shortage;
mod template;
#[cfg(test)]
mod tests;
mod together;
mod topology;
mod unmet;

use std::{cmp::Reverse, sync::Arc};

use rustc_hash::FxHashMap;

use self::{
    cluster::{Cluster, Scan},
    constraints::ActiveConstraints,
    context::Context,
    demand::{Demand, Group},
    market::Market,
    placer::{Placer, Queue},
    rule::Kind,
    template::PoolLabels,
    topology::Topology,
};
use crate::{Options, Placement, Plan, Pod, Snapshot, Unplaced};

/// Places `snapshot.pending`. The same input always gives the same plan.
pub fn plan(snapshot: &Snapshot, options: &Options) -> Plan {
    if snapshot.pending.is_empty() {
        return Plan::default();
    }
    let demand = Demand::new(snapshot, options);
    let pools: Vec<_> = snapshot.pools.iter().map(PoolLabels::new).collect();
    let templates = template::all(&pools, &demand);
    let market = Market::new(snapshot, &demand, &templates);
    let context = Context::new(snapshot, options, &demand, &pools, &market);
    let mut topology = Topology::new(&context);
    loop {
        let mut placer = Placer::new(&context, topology.clone());
        let mut left = place_all(&mut placer, demand.groups.iter().map(|group| (group, &group.pods[..])));
        if lost_to_lower_priority(&placer, &left, &topology) {
            let mut in_order = Placer::new(&context, topology.clone());
            let still_left = place_by_priority(&mut in_order);
            if shortfall(&still_left) < shortfall(&left) {
                (placer, left) = (in_order, still_left);
            }
        }
        let bought =
            placer.drafts.iter().filter(|draft| !draft.pods.is_empty()).map(|draft| draft.chosen).collect();
        // A node in a domain that a spread was not measured over changes what that spread allows. If the plan
        // buys one, plan again with that domain included.
        if !topology.add_unplanned_domains(&bought, &context.domain_index) {
            return finish(&placer, &left);
        }
    }
}

/// Whether a pod is left that would have had a place by itself, while one of lower priority has a place.
fn lost_to_lower_priority<'a>(placer: &Placer<'a>, left: &[Queue<'a>], topology: &Topology<'a>) -> bool {
    let placed = placer.drafts.iter().flat_map(|draft| &draft.pods).chain(placer.existing.values().flatten());
    let Some(lowest) = placed.take_while(|_| !left.is_empty()).map(|pod| pod.shape.priority).min() else {
        return false;
    };
    let mut untouched = None;
    let higher = left.iter().map(|queue| &queue.constraints).filter(|it| it.group.shape.priority > lowest);
    higher.flat_map(|it| it.with_each_term(placer.context)).any(|constraints| {
        let cluster = untouched.get_or_insert_with(|| Cluster::new(placer.context, topology.clone()));
        !constraints.domain_offers.is_empty() || cluster.find(&constraints, &mut Scan::default()).is_some()
    })
}

/// The priority of each pod that is left, highest first. Of two such lists, the one that sorts first is the better.
fn shortfall(left: &[Queue]) -> Vec<i32> {
    let mut priorities: Vec<_> =
        left.iter().flat_map(|queue| queue.waiting).map(|pod| pod.shape.priority).collect();
    priorities.sort_unstable_by_key(|priority| Reverse(*priority));
    priorities
}

/// Serves each priority before the next. That packs less well, so it is done only when not all pods can be placed.
fn place_by_priority<'a>(placer: &mut Placer<'a>) -> Vec<Queue<'a>> {
    let mut groups: Vec<_> = placer.context.demand.groups.iter().collect();
    groups.sort_by_key(|group| Reverse(group.shape.priority));
    let levels: Vec<_> = groups.chunk_by(|a, b| a.shape.priority == b.shape.priority).collect();
    placer.searches = levels.len() as u64;
    let (mut left, mut retried) = (Vec::new(), Vec::<Queue>::new());
    for level in levels {
        let again = retried.iter().map(|queue| (queue.constraints.group, queue.waiting));
        let unplaced = place_all(placer, again.chain(level.iter().map(|group| (*group, &group.pods[..]))));
        // A pod with an affinity may need one of lower priority.
        let (followers, others): (Vec<_>, Vec<_>) = unplaced
            .into_iter()
            .partition(|queue| queue.constraints.group.shape.required_affinities().next().is_some());
        retried = followers;
        left.extend(others);
    }
    left.extend(retried);
    left
}

/// Places these pods of each group, and returns the queues that still have some.
fn place_all<'a>(
    placer: &mut Placer<'a>,
    pods: impl Iterator<Item = (&'a Group<'a>, &'a [&'a Arc<Pod>])>,
) -> Vec<Queue<'a>> {
    let context = placer.context;
    let mut queues: Vec<_> =
        pods.map(|(group, pods)| Queue::new(ActiveConstraints::new(context, group, 0), pods)).collect();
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
        let (mut sharing, packable): (Vec<_>, Vec<_>) =
            queues.iter_mut().partition(|queue| queue.constraints.shares_hosts(context));
        together::place(placer, &mut sharing);
        take_turns(placer, sharing);
        search::place(placer, packable);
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
    let refused = placer
        .context
        .demand
        .refused
        .iter()
        .map(|(pod, why)| (std::slice::from_ref(pod), shortage::Why::from(why.clone())));
    let mut explainer = reason::Explainer::new(placer);
    let left = left.iter().map(|queue| (queue.waiting, explainer.explain(&queue.constraints)));
    let mut unplaced = Vec::<Unplaced>::new();
    let mut known = FxHashMap::default();
    for (pods, reason) in refused.chain(left) {
        let at = *known.entry(reason).or_insert_with_key(|why| {
            unplaced.push(Unplaced { pods: Vec::new(), cause: why.cause, reason: why.text.clone() });
            unplaced.len() - 1
        });
        unplaced[at].pods.extend(pods.iter().copied().map(Arc::clone));
    }
    let existing = placer.existing.iter();
    let existing =
        existing.map(|(node, pods)| Placement { node: *node, pods: pods.iter().copied().cloned().collect() });
    Plan { new_nodes: claim::new_nodes(placer), existing: existing.collect(), unplaced }
}
