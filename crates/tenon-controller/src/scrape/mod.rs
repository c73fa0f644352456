//! The reply to `/metrics`. All that describes the cluster as it is now is worked out from the index for each
//! scrape, and costs no memory in between.

mod cloud;
mod conditions;
mod fleet;
mod nodes;
mod process;

use std::{
    fmt::{self, Write},
    sync::Arc,
};

use jiff::Timestamp;
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use tenon_api::DisruptionReason::{Drifted, Empty, Underutilized};
use tenon_planner::{
    Snapshot,
    disruption::{Candidates, DisruptionOptions},
};
use tenon_runtime::WriteGate;

use crate::{
    cluster::Cluster,
    metrics::{Metrics, Page, reason_label},
    settings::Settings,
};

pub struct Scraper {
    pub cluster: Arc<Cluster>,
    pub metrics: Arc<Metrics>,
    /// The metrics of other crates.
    pub registry: Registry,
    pub gate: WriteGate,
    pub settings: Arc<Settings>,
    pub disruption: DisruptionOptions,
    pub started_at: Timestamp,
}

impl Scraper {
    /// Writes every metric in Prometheus's text format.
    pub fn write(&self, out: &mut impl Write) -> fmt::Result {
        prometheus_text::encode(out, &self.registry)?;
        self.metrics.write(out)?;
        let (page, is_synced) = (&mut Page::new(out), self.cluster.index().is_synced());
        process::write(page, &self.gate, is_synced, self.started_at)?;
        // A standby knows the cluster too, but a sum over the replicas would then count all twice.
        if !self.gate.is_leading() {
            return Ok(());
        }
        let snapshot = self.cluster.snapshot();
        self.write_eligible_nodes(page, &snapshot)?;
        fleet::write(page, &self.cluster, &snapshot, self.settings.max_hourly_spend)?;
        cloud::write(page, &self.cluster)?;
        if !self.settings.disable_cluster_state_observability {
            nodes::write(page, &self.cluster, &snapshot)?;
            conditions::write(page, &self.cluster, &snapshot)?;
        }
        Ok(())
    }

    fn write_eligible_nodes(&self, page: &mut Page, snapshot: &Snapshot) -> fmt::Result {
        let candidates = Candidates::new(snapshot, &self.disruption, tenon_runtime::now());
        page.gauge(
            "karpenter_voluntary_disruption_eligible_nodes",
            "Nodes that may be disrupted, budgets aside",
        )?;
        [Empty, Drifted, Underutilized].into_iter().try_for_each(|reason| {
            page.sample(&[("reason", reason_label(reason))], candidates.eligible(reason) as f64)
        })
    }
}
