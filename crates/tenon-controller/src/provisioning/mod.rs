//! Buys nodes for pods that have none.

mod batch;
mod claims;
mod decision;
mod pod_backoff;
mod stalled;

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};

use tenon_cloud::Write;
use tenon_planner::{NewNode, Placement, Plan, Pod, Snapshot, Stage};
use tokio::time::Instant;

pub(crate) use batch::Batches;
pub(crate) use claims::describe;
pub(crate) use decision::decide;
pub(crate) use pod_backoff::PodBackoff;

use crate::{Context, Error, Result, brake::Brake, clock, events::Event};

const WRITES_AT_ONCE: usize = 16;
const FAILURE_REPEAT: Duration = Duration::from_secs(300);
const SHORTEST_NOMINATION: Duration = Duration::from_secs(10);

pub async fn run(context: Arc<Context>) {
    let mut batches = Batches::new(&context);
    let mut backoff = PodBackoff::default();
    loop {
        let started = Instant::now();
        let mut leaving = leaving_with_pods(&context);
        let has_work = !leaving.is_empty() || has_unassigned_pods(&context);
        // Just after a start, a pass can buy nothing yet.
        leaving.retain(|name| context.claim(name).is_some_and(|claim| context.knows_class(claim.class())));
        if has_work {
            provision(&context, &mut backoff).await;
        }
        *context.provided_for.lock() = leaving;
        // An assignment lapses without any change in the cluster.
        let pods_may_wait = has_work || context.index().unbound_pods().any(|pod| pod.is_provisionable());
        batches.next(pods_may_wait, started.elapsed()).await;
    }
}

/// The leaving claims that have pods to move. This and the next are far cheaper than a snapshot.
fn leaving_with_pods(context: &Context) -> HashSet<String> {
    let index = context.index();
    let leaving = index.claims().filter(|claim| context.manages(claim.class()) && index.is_leaving(claim));
    leaving.filter(|claim| index.has_pods_to_move(claim)).map(|claim| claim.name().to_owned()).collect()
}

fn has_unassigned_pods(context: &Context) -> bool {
    let index = context.index();
    let assigned = index.assignments(tenon_runtime::now()).pods;
    index.unbound_pods().any(|pod| pod.is_provisionable() && !assigned.contains(&pod.uid))
}

async fn provision(context: &Arc<Context>, backoff: &mut PodBackoff) {
    if context.gate.check(Write::Claim).is_err() {
        return;
    }
    let _planning = context.planning.lock().await;
    let mut snapshot = context.snapshot();
    tenon_planner::disruption::forget_doomed_moves(&mut snapshot);
    backoff.hold_back(context, &mut snapshot.pending);
    let Some((snapshot, mut plan)) = decide(context, snapshot).await else { return };
    let stalled = stalled::take_stalled_pods(&snapshot, &mut plan, tenon_runtime::now());
    carry_out(context, &snapshot, &plan, backoff).await;
    if !stalled.is_empty()
        && let Some((snapshot, plan)) =
            decide(context, stalled::present_view(context.snapshot(), stalled)).await
    {
        carry_out(context, &snapshot, &plan, backoff).await;
    }
}

async fn carry_out(context: &Context, snapshot: &Snapshot, plan: &Plan, backoff: &mut PodBackoff) {
    let purchases = stream::iter(purchases(context, snapshot, &plan.new_nodes))
        .map(|node| buy_for_pods(context, snapshot, node));
    let bought: Vec<_> = purchases.boxed().buffer_unordered(WRITES_AT_ONCE).collect().await;
    for pods in bought.iter().flatten() {
        backoff.count_launch(pods);
    }
    let placements = stream::iter(&plan.existing).map(|placement| place(context, snapshot, placement));
    let placed: Vec<_> = placements.boxed().buffer_unordered(WRITES_AT_ONCE).collect().await;
    let errors =
        bought.iter().filter_map(|r| r.as_ref().err()).chain(placed.iter().filter_map(|r| r.as_ref().err()));
    if let Some(error) = errors.into_iter().find(|error| !matches!(error, Error::Blocked(_))) {
        context.report("provisioning", None, error);
    }
    for unplaced in &plan.unplaced {
        for pod in &unplaced.pods {
            context
                .events
                .publish(Event::warning(pod, "FailedScheduling", &unplaced.reason).every(FAILURE_REPEAT));
        }
    }
    for pool in snapshot.pools.iter().filter(|pool| pool.blocked.is_none() && !plan.unplaced.is_empty()) {
        if !tenon_planner::launch::has_offering(pool) {
            let event = Event::warning(
                &pool.object,
                "NoCompatibleInstanceTypes",
                "No available size meets the pool's requirements",
            );
            context.events.publish(event.every(Duration::from_secs(60)));
        }
    }
}

/// The planned nodes to buy now. A pool whose launches keep failing tries one of a size at a time.
pub(crate) fn purchases<'a>(
    context: &Context,
    snapshot: &Snapshot,
    planned: &'a [NewNode],
) -> Vec<&'a NewNode> {
    let on_probation = snapshot
        .pools
        .iter()
        .filter(|pool| Brake::of(context, &pool.object).is_on_probation(context.settings.launch_backoff));
    let on_probation: HashSet<&str> = on_probation.map(|pool| pool.name()).collect();
    let starting = snapshot.nodes.iter().filter(|node| node.stage < Stage::Running);
    let mut trials: HashSet<_> =
        starting.filter_map(|node| Some((node.pool()?, node.choice()?.instance_type))).collect();
    let may_buy = |node: &&'a NewNode| {
        !on_probation.contains(node.pool.as_str())
            || trials.insert((&node.pool, node.instance_type.name.clone()))
    };
    planned.iter().filter(may_buy).collect()
}

async fn buy_for_pods<'a>(
    context: &Context,
    snapshot: &Snapshot,
    node: &'a NewNode,
) -> Result<&'a [Arc<Pod>]> {
    let Some(pool) = snapshot.pool(&node.pool) else { return Ok(&[]) };
    let claim = context.create_claim(&pool.object, node, &[], &describe(&node.pods)).await?;
    announce(context, &node.pods, &format!("nodeclaim/{}", claim.name()));
    Ok(&node.pods)
}

/// Records that pods have room on a node that exists or is on its way.
async fn place(context: &Context, snapshot: &Snapshot, placement: &Placement) -> Result<()> {
    let Some(node) = snapshot.nodes.get(placement.node) else { return Ok(()) };
    match node.claim.as_ref().filter(|claim| node.stage < Stage::Running || claim.plan().reserved) {
        Some(claim) => {
            context
                .edit_plan(claim.name(), |record| claims::assign(&context.index(), record, &placement.pods))
                .await?;
            announce(context, &placement.pods, &format!("nodeclaim/{}", claim.name()));
        }
        None => {
            let window = context.settings.batch_max_duration.saturating_mul(2).max(SHORTEST_NOMINATION);
            context.update(|index| index.nominate(&node.name, clock::after(tenon_runtime::now(), window)));
            announce(context, &placement.pods, &format!("node/{}", node.name));
        }
    }
    Ok(())
}

fn announce(context: &Context, pods: &[Arc<Pod>], target: &str) {
    for pod in pods.iter().filter(|pod| pod.node.is_none()) {
        context.events.normal(pod, "Nominated", format!("Pod should schedule on: {target}"));
    }
}
