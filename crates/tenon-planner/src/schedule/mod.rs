//! Finds a place for each pending pod, and the cheapest nodes to buy for those that have none.

mod budget;
mod claim;
mod cluster;
mod context;
mod demand;
mod fallback;
mod market;
mod placer;
mod proposal;
mod reason;
mod rule;
mod search;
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
    loop {
        // A preference that no node, old or new, can meet goes at once, so that one search packs all pods.
        for queue in &mut queues {
            while queue.stance.cells.is_empty() && !placer.has_node_for(queue) && queue.relax(context) {}
        }
        // Pods that follow others go last, and those with few domains to choose from go first.
        queues.sort_by_cached_key(|Queue { stance, .. }| {
            let follows = stance.group.owned().any(|id| context.demand.rules[id].kind == Kind::Near);
            let spreads = stance.wide_ties.iter().any(|tie| tie.owns && tie.max_skew.is_some());
            (follows, if stance.wide_ties.is_empty() { usize::MAX } else { stance.cells.len() }, spreads)
        });
        // The packer knows how to keep pods apart, but not how to keep them together.
        let (together, mut packable): (Vec<_>, Vec<_>) =
            queues.iter_mut().partition(|queue| queue.stance.shares_hosts(context));
        take_turns(placer, together);
        search::place(placer, &mut packable);
        take_turns(placer, queues.iter_mut().collect());
        queues.retain(|queue| !queue.waiting.is_empty());
        if queues.iter_mut().filter_map(|queue| queue.relax(context).then_some(())).count() == 0 {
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
            } else if queue.stance.shares_hosts(placer.context) && !queue.stance.cells.is_empty() {
                followers.push(queue);
            } else if queue.stance.shares_hosts(placer.context) || !queue.stance.wide_ties.is_empty() {
                stuck.push(queue);
            }
        }
        may_be_freed |= moved;
        if moved { &mut queues } else { &mut stuck }.extend(followers);
        // Other pods can change what a rule allows. Waiting for them all keeps the retries few.
        if !moved && std::mem::take(&mut may_be_freed) {
            queues = std::mem::take(&mut stuck);
        }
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
