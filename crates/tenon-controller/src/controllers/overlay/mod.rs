//! Says on each NodeOverlay whether it is in effect.

mod decision;

use std::sync::Arc;

use kube::Resource;
use tenon_api::NodeOverlay;
use tenon_planner::overlay::Overlaid;
use tenon_runtime::{ReconcileErrors, Result, now, reconcile_span};
use tenon_state::Change;
use tracing::Instrument;

use crate::{cluster::Cluster, events::Recorder, pacing::Passes, writer::Writer};

const NAME: &str = "overlay";

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
}

impl Controller {
    pub async fn run(self) {
        let mut passes = Passes::new(
            self.cluster.store.waker(|change| matches!(change, Change::Other | Change::PoolSpec(_))),
        );
        loop {
            let overlays: Vec<_> = self.cluster.index().overlays().cloned().collect();
            let overlaid = self.cluster.overlaid();
            for overlay in overlays {
                if let Err(error) =
                    self.reconcile(&overlay, &overlaid).instrument(reconcile_span(NAME, overlay.name())).await
                {
                    self.errors.report(NAME, Some(overlay.name()), &error);
                }
            }
            passes.rest().await;
        }
    }

    async fn reconcile(&self, overlay: &NodeOverlay, overlaid: &Overlaid) -> Result<()> {
        let old = overlay.status.clone().unwrap_or_default();
        let new = decision::next(overlay, overlaid.rejected.get(overlay.name()), now());
        if self.writer.write_status(overlay, &old, &new).await? {
            self.events.transitions(overlay.object_ref(&()), &old.conditions, &new.conditions);
        }
        Ok(())
    }
}
