//! Finds a place for each pending pod, and the cheapest nodes to buy for those that have none.

mod allowance;
mod claim;
mod cluster;
mod context;
mod demand;
mod fallback;
mod market;
mod placer;
mod reason;
mod rule;
mod stance;
mod template;
#[cfg(test)]
mod tests;
mod topology;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::{
    context::Context,
    demand::Demand,
    market::Market,
    placer::{Placer, Queue},
    rule::Kind,
    stance::Stance,
    topology::{Topology, is_wide_spread},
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
    let mut topology = Topology::new(snapshot, &demand, &context.atlas);
    reach_domains(&context, &mut topology);
    loop {
        let mut placer = Placer::new(&context, topology.clone());
        let left = place_all(&mut placer);
        let mut bought = market.none();
        bought.extend(placer.drafts.iter().filter(|draft| !draft.pods.is_empty()).map(|draft| draft.chosen));
        // A node in a domain that a spread did not expect changes what that spread allows.
        if !topology.learn(&bought, &context.atlas) {
            return finish(&placer, &left);
        }
    }
}

/// Spreads range over the domains of existing nodes, and those where their pods could get a new one.
fn reach_domains<'a>(context: &Context<'a>, topology: &mut Topology) {
    let market = context.market;
    for group in &context.demand.groups {
        let mut spreads = group.owned().filter(|id| is_wide_spread(&context.demand.rules[*id])).peekable();
        if spreads.peek().is_some() {
            let mut offers = market.none();
            offers.extend(context.holding(&market.tolerating(&group.shape.tolerations, false), &group.size));
            spreads.for_each(|id| topology.reach(id, &offers, &context.atlas));
        }
    }
}

/// Returns the queues that still have pods.
fn place_all<'a>(placer: &mut Placer<'a>) -> Vec<Queue<'a>> {
    let context = placer.context;
    let queue = |group| Queue::new(Stance::new(context, group, 0), &group.pods);
    let mut queues: Vec<_> = context.demand.groups.iter().map(queue).collect();
    // Pods that follow others go last, and those with few domains to choose from go first.
    queues.sort_by_key(|Queue { stance, .. }| {
        let follows = stance.group.owned().any(|id| context.demand.rules[id].kind == Kind::Near);
        let spreads = stance.wide_ties.iter().any(|tie| tie.owns && tie.max_skew.is_some());
        (follows, if stance.wide_ties.is_empty() { usize::MAX } else { stance.cells.len() }, spreads)
    });
    loop {
        take_turns(placer, queues.iter_mut().collect());
        queues.retain(|queue| !queue.waiting.is_empty());
        if queues.iter_mut().filter_map(|queue| queue.relax(context).then_some(())).count() == 0 {
            placer.shrink(0);
            return queues;
        }
    }
}

/// Places pods one at a time, a group after another, until none can move. Taking turns keeps room
/// beside a pod for those that must share its node.
fn take_turns<'a>(placer: &mut Placer<'a>, mut queues: Vec<&mut Queue<'a>>) {
    let mut moved = true;
    while std::mem::take(&mut moved) {
        queues.retain_mut(|queue| {
            let placed = placer.place(queue);
            moved |= placed;
            // Only a rule can turn a refusal into a place.
            let is_tied = !queue.stance.host_ties.is_empty() || !queue.stance.wide_ties.is_empty();
            !queue.waiting.is_empty() && (placed || is_tied)
        });
    }
}

fn finish(placer: &Placer, left: &[Queue]) -> Plan {
    let refused =
        placer.context.demand.refused.iter().map(|(pod, why)| (std::slice::from_ref(pod), why.clone()));
    let left = left.iter().map(|queue| (queue.waiting, reason::explain(placer, &queue.stance)));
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
