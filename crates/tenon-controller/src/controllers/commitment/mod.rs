//! Says on each Commitment how much of it is in use.

mod decision;

use std::{sync::Arc, time::Duration};

use kube::Resource;
use tenon_api::Commitment;
use tenon_planner::bill::{Bill, Settlement};
use tenon_runtime::{ReconcileErrors, Result, now, reconcile_span};
use tracing::Instrument;

use crate::{cluster::Cluster, events::Recorder, writer::Writer};

const NAME: &str = "commitment";
/// No decision waits for the status, so it follows a changing fleet only this often.
const INTERVAL: Duration = Duration::from_secs(15);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
}

impl Controller {
    pub async fn run(self) {
        loop {
            let commitments: Vec<_> = self.cluster.index().commitments().cloned().collect();
            let snapshot = (!commitments.is_empty()).then(|| self.cluster.snapshot());
            // Until the sizes are known, every reservation would seem to be for a size that does not exist.
            let has_sizes = |it: &tenon_planner::Snapshot| {
                it.pools.iter().any(|pool| !pool.catalog.instance_types().is_empty())
            };
            if let Some(bill) = snapshot.filter(has_sizes).map(|snapshot| Bill::of(&snapshot)) {
                let settlement = bill.settle();
                for commitment in commitments {
                    let work = self.reconcile(&commitment, &settlement);
                    if let Err(error) = work.instrument(reconcile_span(NAME, commitment.name())).await {
                        self.errors.report(NAME, Some(commitment.name()), &error);
                    }
                }
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn reconcile(&self, commitment: &Commitment, settlement: &Settlement<'_>) -> Result<()> {
        let usage = settlement.usage().find(|(cover, _)| cover.name == commitment.name());
        let old = commitment.status.clone().unwrap_or_default();
        let new = decision::next(commitment, usage.map(|(cover, used)| (used, cover.gap.as_ref())), now());
        if self.writer.write_status(commitment, &old, &new).await? {
            self.events.transitions(commitment.object_ref(&()), &old.conditions, &new.conditions);
        }
        Ok(())
    }
}
