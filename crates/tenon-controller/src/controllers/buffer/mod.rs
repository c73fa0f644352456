//! Buys the room that CapacityBuffers ask for, and says on each whether it is there.

mod decision;
mod spare_pods;
mod templates;

use std::{sync::Arc, time::Duration};

use kube::Resource;
use tenon_planner::{CheckedPlan, Pod};
use tenon_runtime::{ReconcileErrors, Result, now, reconcile_span};
use tenon_state::{Buffer, SnapshotInputs};
use tracing::Instrument;

use self::decision::Shortfall;
pub use self::templates::Templates;
use crate::{
    cluster::Cluster,
    events::Recorder,
    pacing::Passes,
    planning::{Buyer, Planner, PodBackoff, Purpose, describe_pods},
    writer::Writer,
};

const NAME: &str = "buffer";

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub planner: Planner,
    pub buyer: Arc<Buyer>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub launch_backoff: Duration,
}

impl Controller {
    pub async fn run(self) {
        let (mut passes, mut backoff) =
            (Passes::new(self.cluster.store.waker(|_| true)), PodBackoff::new(self.launch_backoff));
        // Buffers that were full at one revision of the index stay so until the next.
        let mut full_at = None;
        loop {
            let revision = self.cluster.index().revision();
            if full_at != Some(revision) && self.cluster.index().buffers().next().is_some() {
                full_at =
                    self.fill(&mut backoff).instrument(reconcile_span(NAME, "")).await.then_some(revision);
            }
            passes.rest().await;
        }
    }

    /// Returns whether nothing is left to do.
    async fn fill(&self, backoff: &mut PodBackoff) -> bool {
        let planning = self.buyer.lock().await;
        let buffers: Vec<_> =
            self.cluster.index().buffers().map(|(key, buffer)| (key.clone(), buffer.clone())).collect();
        let mut snapshot = self.cluster.snapshot();
        snapshot.pending = snapshot.spare.clone();
        let (snapshot, plan) = match self.planner.plan(snapshot.clone()).await {
            Some(planned) => planned,
            None if snapshot.pending.iter().all(|pod| pod.shape.shuns_pools()) => {
                (snapshot, CheckedPlan::default())
            }
            None => return false,
        };
        let shortfall = decision::shortfall(&snapshot, &plan);
        backoff.update(&self.cluster.index(), shortfall.keys().copied());
        for node in planning.within_brakes(&snapshot, &plan.new_nodes) {
            let is_waiting = |pod: &Arc<Pod>| backoff.launches_if_waiting(pod, now()).is_some();
            if let Some(pool) = snapshot.pool(&node.pool).filter(|_| !node.pods.iter().all(is_waiting)) {
                let why = &format!("room for {} (CapacityBuffer)", describe_pods(&node.pods));
                match planning.create_claim(&pool.object, node, Purpose { why, ..Purpose::default() }).await {
                    Ok(claim) => backoff.count_launch(claim.name(), &node.pods, now()),
                    Err(error) => self.errors.report(NAME, Some(pool.name()), &error),
                }
            }
        }
        drop(planning);

        let mut is_done = shortfall.is_empty();
        for (key, buffer) in buffers.iter().filter(|(_, buffer)| self.is_in_scope(buffer)) {
            if let Err(error) = self.report(buffer, &shortfall).await {
                self.errors.report(NAME, Some(key), &error);
                is_done = false;
            }
        }
        is_done
    }

    /// A buffer whose pods are out of Tenon's scope is another provisioner's to report on.
    fn is_in_scope(&self, buffer: &Buffer) -> bool {
        buffer.pods().first().is_none_or(|pod| {
            let labels = self.cluster.index().namespace_labels(&pod.shape.namespace).cloned();
            self.cluster.is_in_scope(pod, &labels.unwrap_or_default())
        })
    }

    async fn report(&self, buffer: &Buffer, shortfall: &Shortfall<'_>) -> Result<()> {
        let Some(new) = decision::next(buffer, shortfall, now()) else { return Ok(()) };
        let old = buffer.object.status.clone().unwrap_or_default();
        if self.writer.write_status(&*buffer.object, &old, &new).await? {
            self.events.transitions(buffer.object.object_ref(&()), &old.conditions, &new.conditions);
        }
        Ok(())
    }
}
