//! Larger nodes for a pool whose demand is growing.
//!
//! Pods that come a few at a time would each time get a small node. Those cost more for what they hold, since every
//! node has its disk, its DaemonSets and its reserved resources, and the next pods would wait for a boot again.

use std::sync::Arc;

use tenon_api::{Requirement, Resources, Toleration, names::label};

use crate::{
    CheckedPlan, NewNode, Options, Plan, Pod, PodShape, Pool, Snapshot, Stage, bulk, check::approve,
    disruption::trend,
};

/// The plan, with one new node of each growing pool made large enough for the pods that are likely to come next.
pub fn with_room_to_grow(snapshot: &Snapshot, options: &Options, mut plan: CheckedPlan) -> CheckedPlan {
    // A pod that has no place may be at a limit or a quota, and none of that is to go on a guess.
    if !plan.unplaced.is_empty() {
        return plan;
    }
    for pool in snapshot.pools.iter().filter(|pool| pool.trend.is_some()) {
        let (own, others): (Vec<&NewNode>, Vec<&NewNode>) =
            plan.new_nodes.iter().map(|node| &**node).partition(|node| node.pool == pool.name());
        let Some(expected) = expected_requests(snapshot, pool, &own) else { continue };
        // The pods of all new nodes can often share the larger one. The checker says whether they may.
        let largest = own.iter().map(|node| bulk(&node.requests)).fold(0.0, f64::max);
        let first = own.iter().position(|node| bulk(&node.requests) == largest).unwrap_or(0);
        let may_merge =
            own.len() > 1 && own.iter().flat_map(|node| &node.pods).all(|pod| is_plain(&pod.shape));
        let enlarged =
            may_merge.then_some(0..own.len()).into_iter().chain(std::iter::once(first..first + 1)).find_map(
                |merged| {
                    let larger = larger_node(snapshot, options, pool, &own[merged.clone()], &expected)?;
                    let kept = own[..merged.start].iter().chain(&own[merged.end..]).chain(&others);
                    let new_nodes = kept.map(|node| NewNode::clone(node)).chain([larger]).collect();
                    approve(
                        snapshot,
                        options,
                        Plan { new_nodes, existing: plan.existing.clone(), unplaced: Vec::new() },
                    )
                    .ok()
                },
            );
        plan = enlarged.unwrap_or(plan);
    }
    plan
}

/// Whether a pod has no wish about its node's neighbours, which the checker would not hold a plan to.
fn is_plain(shape: &PodShape) -> bool {
    shape.preferred_terms.is_empty()
        && shape.affinities.is_empty()
        && shape.anti_affinities.is_empty()
        && shape.spreads.is_empty()
}

/// What the pods of the `new` nodes lack of the trend's `least_load`, in the proportions of the pool's present pods.
fn expected_requests(snapshot: &Snapshot, pool: &Pool, new: &[&NewNode]) -> Option<Resources> {
    let least = trend::heeded(snapshot, pool).filter(|_| !new.is_empty())?.0.least_load;
    let pods = || new.iter().flat_map(|node| &node.pods);
    let missing = f64::from(least) - pods().map(|pod| bulk(&pod.shape.requests)).sum::<f64>();
    let nodes = || snapshot.nodes.iter().filter(|node| node.pool() == Some(pool.name()));
    // Pods that move off a leaving node are no growth, and a device costs too much to be bought on a guess.
    let is_unsuited = |pod: &Arc<Pod>| {
        pod.node.is_some()
            || pod.shape.requests.extended().next().is_some()
            || !pod.shape.resource_claims.is_empty()
    };
    if missing <= 0.0
        || pods().any(is_unsuited)
        || nodes().any(|node| node.stage == Stage::Leaving && node.movable_pods().next().is_some())
    {
        return None;
    }
    let present: Resources =
        nodes().flat_map(|node| node.movable_pods()).map(|pod| &pod.shape.requests).sum();
    let share = missing / bulk(&present).max(missing);
    let scaled = |amount: i64| (amount as f64 * share) as i64;
    Some(Resources::new(scaled(present.cpu), scaled(present.memory), scaled(present.pods)))
}

/// One node for the pods of `nodes`, with `expected` to spare. It is planned for a single pod that asks for all of that.
fn larger_node(
    snapshot: &Snapshot,
    options: &Options,
    pool: &Pool,
    nodes: &[&NewNode],
    expected: &Resources,
) -> Option<NewNode> {
    let pods: Vec<_> = nodes.iter().flat_map(|node| &node.pods).cloned().collect();
    let is_kept = |it: &&Requirement| it.key != label::INSTANCE_TYPE;
    let of_pods = pods.iter().flat_map(|pod| &pod.shape.node_selector);
    let mut node_selector: Vec<_> =
        nodes.first()?.requirements.iter().filter(is_kept).chain(of_pods).cloned().collect();
    node_selector.dedup();
    let first = &pods.first()?.shape;
    let shape = PodShape {
        requests: pods.iter().map(|pod| &pod.shape.requests).chain([expected]).sum(),
        node_selector,
        required_terms: first.required_terms.clone(),
        preferred_terms: first.preferred_terms.clone(),
        tolerations: vec![Toleration::default()],
        ..PodShape::default()
    };
    let pending = vec![Arc::new(Pod { shape: Arc::new(shape), ..Pod::default() })];
    let mut what_if = Snapshot { pending, pools: vec![pool.clone()], ..snapshot.clone() };
    what_if.hide_staying_nodes();
    Some(NewNode { pods, ..crate::plan(&what_if, options).new_nodes.pop()? })
}
