//! Keeps each static pool at its `replicas`.

mod decision;

use std::sync::Arc;

use tenon_api::{NodePool, NodePoolStatus};
use tenon_planner::{Options, replicas};
use tenon_runtime::{ReconcileErrors, Result, Write, compute, now, reconcile_span};
use tenon_state::Change;
use tracing::Instrument;

use crate::{
    brake_writer::BrakeWriter,
    cluster::Cluster,
    events::Recorder,
    pacing::Passes,
    planning::{Buyer, Purpose},
    writer::{Writer, set_condition},
};

const NAME: &str = "static";

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub buyer: Arc<Buyer>,
    pub brakes: Arc<BrakeWriter>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub options: Options,
}

impl Controller {
    pub async fn run(self) {
        let mut passes = Passes::new(self.cluster.store.waker(|change| matches!(change, Change::Pool(_))));
        loop {
            let is_served =
                |pool: &&Arc<NodePool>| pool.is_static() && pool.metadata.deletion_timestamp.is_none();
            let pools: Vec<_> =
                self.cluster.ownership.pools(&self.cluster.index()).filter(is_served).cloned().collect();
            for pool in pools {
                if let Err(error) = self.reconcile(&pool).instrument(reconcile_span(NAME, pool.name())).await
                {
                    self.errors.report(NAME, Some(pool.name()), &error);
                }
            }
            passes.rest().await;
        }
    }

    async fn reconcile(&self, pool: &NodePool) -> Result<()> {
        if !decision::needs_plan(&self.cluster.index(), pool) {
            return Ok(());
        }
        let planning = self.buyer.lock().await;
        let (cluster, options, name) = (self.cluster.clone(), self.options.clone(), pool.name().to_owned());
        let (snapshot, scaling) = compute(move || {
            let snapshot = cluster.snapshot();
            let scaling = snapshot.pool(&name).map(|pool| replicas::scale(&snapshot, &options, pool, now()));
            (snapshot, scaling.unwrap_or_default())
        })
        .await?;
        let Some(pool) = snapshot.pool(pool.name()).map(|pool| &*pool.object) else { return Ok(()) };
        let (name, replicas) = (pool.name(), pool.spec.replicas.unwrap_or_default());

        let condition = decision::condition(
            &self.cluster.index(),
            pool,
            &scaling,
            self.writer.gate().check(Write::Claim),
        );
        if let Some(condition) = condition {
            let set =
                |status: &mut NodePoolStatus| set_condition(&mut status.conditions, pool, condition.clone());
            self.writer.edit_pool_status(name, set).await?;
        }
        for claim in scaling.remove.iter().filter_map(|node| node.claim.as_ref()) {
            if self.brakes.remove(claim, "ScaledDown").await?.is_none() {
                self.events.normal(
                    claim,
                    "ScaledDown",
                    format!("Removing the node, because NodePool {name} has replicas: {replicas}"),
                );
            }
        }
        let why = &format!("replicas: {replicas} of NodePool {name}");
        for node in planning.within_brakes(&snapshot, &scaling.launch) {
            planning.create_claim(pool, node, Purpose { why, ..Purpose::default() }).await?;
        }
        Ok(())
    }
}
