//! Holds each static pool at its `replicas`.

use std::sync::Arc;

use tenon_api::{Condition, NodePool, Status, names::condition::REPLICAS_LAUNCHED, text};
use tenon_cloud::Write;
use tenon_planner::replicas::{self, Scaling};
use tenon_runtime::compute;

use super::Passes;
use crate::{Context, Result, api::set_condition, brake, index::Change, provisioning};

pub async fn run(context: Arc<Context>) {
    let mut passes = Passes::new(&context, "static", |change| matches!(change, Change::Pool(_)));
    loop {
        let is_served = |pool: &&Arc<NodePool>| {
            pool.is_static() && pool.metadata.deletion_timestamp.is_none() && context.manages(pool.class())
        };
        let pools: Vec<_> = context.index().pools().filter(is_served).cloned().collect();
        for pool in pools {
            passes.note(pool.name(), hold(&context, &pool).await);
        }
        passes.rest().await;
    }
}

/// Far cheaper than a snapshot.
fn is_at_rest(context: &Context, pool: &NodePool) -> bool {
    let index = context.index();
    let mut members = index.claims().filter(|claim| claim.pool() == Some(pool.name()));
    let counted = members.try_fold(0, |count, claim| (!index.is_leaving(claim)).then_some(count + 1));
    counted == pool.spec.replicas && pool.conditions().is_true(REPLICAS_LAUNCHED)
}

async fn hold(context: &Arc<Context>, pool: &NodePool) -> Result<()> {
    // The last readable `replicas` may not be what is wanted now.
    if is_at_rest(context, pool) || context.index().why_unreadable::<NodePool>(pool.name()).is_some() {
        return Ok(());
    }
    let _planning = context.planning.lock().await;
    let (shared, name) = (context.clone(), pool.name().to_owned());
    let (snapshot, scaling) = compute(move || {
        let (snapshot, now) = (shared.snapshot(), tenon_runtime::now());
        let scaling = snapshot.pool(&name).map(|pool| replicas::scale(&snapshot, &shared.planner, pool, now));
        (snapshot, scaling.unwrap_or_default())
    })
    .await?;
    let Some(pool) = snapshot.pool(pool.name()).map(|pool| &*pool.object) else { return Ok(()) };
    let replicas = pool.spec.replicas.unwrap_or_default();

    let condition = condition(context, pool, &scaling);
    let report = |status: &mut tenon_api::NodePoolStatus| {
        condition.iter().for_each(|condition| set_condition(&mut status.conditions, pool, condition.clone()));
    };
    context.edit_pool_status(pool.name(), report).await?;
    for claim in scaling.remove.iter().filter_map(|node| node.claim.as_ref()) {
        if brake::remove(context, claim, "ScaledDown").await?.is_some() {
            continue;
        }
        let message = format!("Removing the node, because NodePool {} has replicas: {replicas}", pool.name());
        context.events.normal(claim, "ScaledDown", message);
    }
    for node in provisioning::purchases(context, &snapshot, &scaling.launch) {
        let why = format!("replicas: {replicas} of NodePool {}", pool.name());
        context.create_claim(pool, node, &[], &why).await?;
    }
    Ok(())
}

/// `None` while claims are being made, which says nothing about whether they will launch.
fn condition(context: &Context, pool: &NodePool, scaling: &Scaling) -> Option<Condition> {
    let paused = context.gate.check(Write::Claim).err().filter(|_| !scaling.launch.is_empty());
    let Some(obstacle) = paused.map(|blocked| blocked.to_string()).or(scaling.obstacle.clone()) else {
        let index = context.index();
        let mut members = index.claims().filter(|claim| claim.pool() == Some(pool.name()));
        let is_launched = scaling.launch.is_empty() && members.all(|claim| claim.provider_id().is_some());
        return is_launched.then(|| Condition::met(REPLICAS_LAUNCHED, ""));
    };
    let (has, wanted) = (text::count(scaling.nodes, "node"), pool.spec.replicas.unwrap_or_default());
    let message = format!("the pool has {has} of {wanted}: {obstacle}");
    Some(Condition::new(REPLICAS_LAUNCHED, Status::False, "LaunchBlocked", message))
}
