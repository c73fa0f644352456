//! Deletes claims whose VM or Node is gone, and the Nodes and cloud resources that no claim names.

mod decision;

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use parking_lot::Mutex;
use tenon_api::{
    NodeClaim,
    names::{SPOT, label},
};
use tenon_cloud::{CloudError, InstanceState, MachineRef};
use tenon_runtime::{ReconcileErrors, Requeue, Result, Write, now, reconcile_span};
use tenon_state::NodeInfo;
use tokio::time::Instant;
use tracing::Instrument;

use self::decision::{Finding, Step, View};
use crate::{
    brake::Loss,
    brake_writer::BrakeWriter,
    cluster::Cluster,
    events::Recorder,
    interruptions::Interruptions,
    machines::{MeteredMachines, claimed},
    metrics::Metrics,
    reader::Reader,
    writer::Writer,
};

const NAME: &str = "garbage-collection";
const AT_ONCE: usize = 8;
const GATE_POLL: Duration = Duration::from_secs(1);

/// By claim: when the cloud was last asked about its VM.
type LastChecks = Mutex<HashMap<String, Timestamp>>;

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub reader: Arc<Reader>,
    pub writer: Arc<Writer>,
    pub machines: Arc<MeteredMachines>,
    pub brakes: Arc<BrakeWriter>,
    pub interruptions: Arc<Interruptions>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    pub errors: ReconcileErrors,
    pub interval: Duration,
}

impl Controller {
    pub async fn run(self) {
        let (queue, last_checks) = (self.cluster.store.claim_queue(), LastChecks::default());
        tokio::join!(
            queue.run(&self.errors, NAME, AT_ONCE, |name| self.reconcile(name, &last_checks)),
            self.sweep().instrument(reconcile_span(NAME, "")),
        );
    }

    async fn reconcile(&self, name: String, last_checks: &LastChecks) -> Result<Requeue> {
        let (last_check, interval) = (last_checks.lock().get(&name).copied(), self.interval);
        let decided = self.cluster.claim(&name).map(|claim| {
            (
                decision::next(
                    &View { index: &self.cluster.index(), claim: &claim, last_check, interval },
                    now(),
                ),
                claim,
            )
        });
        match decided {
            None | Some((Step::Idle, _)) => {
                last_checks.lock().remove(&name);
                Ok(None)
            }
            Some((Step::Wait(wait), _)) => Ok(Some(wait)),
            Some((Step::CheckVm { has_node }, claim)) => {
                self.check_vm(&claim, has_node).await?;
                last_checks.lock().insert(name, now());
                Ok(Some(interval))
            }
        }
    }

    async fn check_vm(&self, claim: &NodeClaim, has_node: bool) -> Result<()> {
        self.writer.gate().check(Write::Removal)?;
        let vm = self.machines.get("garbage", claim).await?;
        let state = vm.map(|vm| vm.state);
        let cause = match decision::after_check(state, has_node) {
            Finding::Keep => return Ok(()),
            Finding::DeleteClaim(cause) => cause,
            Finding::ConfirmNodeGone => {
                if self.reader.exists::<Node>(claim.node_name().unwrap_or_default()).await? {
                    return Ok(());
                }
                "The Node no longer exists"
            }
        };
        self.events.warning(claim, "InstanceGone", format!("{cause}, so the claim is released"));
        self.brakes.record_loss(claim, Loss::Other, now(), cause).await?;
        // The cloud does not say whether it or a person took a spot VM away.
        let was_evicted =
            state != Some(InstanceState::Alive) && claim.label(label::CAPACITY_TYPE) == Some(SPOT);
        if was_evicted {
            self.interruptions.avoid_offering(claim, None);
        }
        self.writer.delete_claim(claim, cause).await?;
        if was_evicted {
            self.interruptions.announce(claim, None);
            self.interruptions.count_removal(claim, None);
        } else {
            self.metrics.claim_disrupted(claim, "GarbageCollected");
        }
        Ok(())
    }

    async fn sweep(&self) {
        // By the Node's UID.
        let mut orphaned_since = HashMap::<String, Instant>::new();
        loop {
            while self.writer.gate().check(Write::Removal).is_err() {
                tokio::time::sleep(GATE_POLL).await;
            }
            let mut claimed = claimed(&self.cluster.index());
            let orphans = decision::orphaned_nodes(
                &self.cluster.index(),
                &self.cluster.ownership,
                |provider_id| self.machines.claim_name(provider_id),
                |claim| self.machines.node_name(MachineRef { claim, provider_id: None }),
            );
            let since = |node: &NodeInfo| orphaned_since.get(&node.uid).copied().unwrap_or_else(Instant::now);
            orphaned_since = orphans.iter().map(|(node, _)| (node.uid.clone(), since(node))).collect();
            for (node, claim) in &orphans {
                // A Ready Node may run pods, so its VM stays until it has been drained.
                claimed
                    .provider_ids
                    .extend(node.provider_id.iter().filter(|_| node.is_ready()).map(|id| id.to_lowercase()));
                if orphaned_since[&node.uid].elapsed() >= self.machines.orphan_grace()
                    && let Err(error) = self.delete_orphaned_node(node, claim).await
                {
                    self.errors.report(NAME, Some(&node.name), &error);
                }
            }
            match self.machines.sweep(&claimed).await {
                Ok(deleted) => {
                    deleted.iter().for_each(|resource| tracing::info!(resource, "swept an orphan"))
                }
                Err(CloudError::Blocked(_)) => {}
                Err(error) => tracing::warn!(%error, "cannot sweep orphans"),
            }
            tokio::time::sleep(self.interval).await;
        }
    }

    /// The termination controller then drains the Node.
    async fn delete_orphaned_node(&self, node: &NodeInfo, claim: &str) -> Result<()> {
        if node.deleted_at.is_none() && !self.reader.refresh::<NodeClaim>(claim).await? {
            self.events.warning(node, "Orphaned", "No NodeClaim has this Node, so it is drained and removed");
            self.writer.taint_and_delete_node(node).await?;
        }
        Ok(())
    }
}
