//! Tells the provider, events and metrics of a node that the cloud takes away.

use std::sync::Arc;

use tenon_api::{Choice, NodeClaim, Notice, NoticeKind, names::label};

use crate::{cluster::Cluster, events::Recorder, metrics::Metrics};

/// In each method, `None` stands for a spot VM that went without a notice.
pub struct Interruptions {
    pub cluster: Arc<Cluster>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
}

fn reason(kind: Option<NoticeKind>) -> &'static str {
    match kind {
        None => "SpotEvicted",
        Some(NoticeKind::Preempt) => "SpotInterrupted",
        Some(_) => "MaintenanceScheduled",
    }
}

fn offering(claim: &NodeClaim) -> Choice {
    let [instance_type, zone, capacity_type] = [label::INSTANCE_TYPE, label::ZONE, label::CAPACITY_TYPE]
        .map(|key| claim.label(key).unwrap_or_default().to_owned());
    Choice { instance_type, zone, capacity_type }
}

impl Interruptions {
    /// Does nothing for maintenance. A second call for one eviction changes nothing.
    pub fn avoid_offering(&self, claim: &NodeClaim, kind: Option<NoticeKind>) {
        if kind.is_none_or(|kind| kind == NoticeKind::Preempt) {
            self.cluster.market.spot_evicted(&offering(claim));
        }
    }

    pub fn announce(&self, claim: &NodeClaim, notice: Option<Notice>) {
        let (kind, offering) = (notice.map(|notice| notice.kind), offering(claim));
        let message = notice.map_or(format!("Its VM, {offering}, went without a notice"), |notice| {
            format!("{notice} The pods move off its VM, {offering}")
        });
        self.events.warning(claim, reason(kind), &message);
        if let Some(node) = self.cluster.index().node_of(claim) {
            self.events.warning(node, reason(kind), &message);
        }
        self.metrics.interrupted(claim, &kind.map_or("NoNotice".to_owned(), |kind| kind.to_string()));
    }

    pub fn count_removal(&self, claim: &NodeClaim, kind: Option<NoticeKind>) {
        self.metrics.claim_disrupted(claim, reason(kind));
    }
}
