//! Runs the planner off the controllers' thread.

use std::sync::Arc;

use tenon_planner::{CheckedPlan, Options, Snapshot};
use tenon_runtime::{ReconcileErrors, compute};
use tokio::time::Instant;

use super::plan::plan;
use crate::metrics::Metrics;

#[derive(Clone)]
pub struct Planner {
    pub options: Options,
    pub metrics: Arc<Metrics>,
    pub errors: ReconcileErrors,
}

impl Planner {
    /// The plan, with the snapshot that it refers to. `None` if there is nothing to plan for.
    pub async fn plan(&self, mut snapshot: Snapshot) -> Option<(Snapshot, CheckedPlan)> {
        snapshot.pending.retain(|pod| !pod.shape.shuns_pools());
        if snapshot.pending.is_empty() {
            return None;
        }
        let Self { options, metrics, errors } = self.clone();
        let planning = compute(move || {
            let started = Instant::now();
            let plan = plan(&mut snapshot, &options, |fault| {
                tracing::error!(fault, "the checker rejected a plan, or the planner panicked");
                errors.counter("provisioning").inc();
            });
            metrics.planned(started.elapsed());
            (snapshot, plan)
        });
        planning.await.inspect_err(|error| tracing::error!(%error, "the planner failed")).ok()
    }
}
