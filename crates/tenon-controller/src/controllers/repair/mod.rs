//! Removes nodes that stay unhealthy.

mod decision;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tenon_api::NodeClaim;
use tenon_cloud::RepairPolicy;
use tenon_runtime::{ReconcileErrors, Requeue, Result, Write, now};
use tenon_state::NodeInfo;

use self::decision::{Step, View};
use crate::{
    brake::Loss,
    brake_writer::BrakeWriter,
    cluster::Cluster,
    events::{Event, Recorder, Subject},
    reader::Reader,
    writer::Writer,
};

const AT_ONCE: usize = 8;
const BLOCKED_RECHECK: Duration = Duration::from_secs(10);
const EVENT_REPEAT: Duration = Duration::from_mins(15);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub reader: Arc<Reader>,
    pub writer: Arc<Writer>,
    pub brakes: Arc<BrakeWriter>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub policies: Vec<RepairPolicy>,
}

impl Controller {
    pub async fn run(self) {
        self.cluster
            .store
            .claim_queue()
            .run(&self.errors, "repair", AT_ONCE, |name| self.reconcile(name))
            .await;
    }

    async fn reconcile(&self, name: String) -> Result<Requeue> {
        let Some(claim) = &self.cluster.claim(&name) else { return Ok(None) };
        let step =
            decision::next(&View { index: &self.cluster.index(), claim, policies: &self.policies }, now());
        match step {
            Step::Wait(wait) => Ok(wait),
            Step::Blocked { node, cause } => {
                self.warn(claim, &node, "NodeRepairBlocked", &format!("The node is not repaired: {cause}"));
                Ok(Some(BLOCKED_RECHECK))
            }
            Step::Repair { node, policy, failed_at } => self.repair(claim, &node, policy, failed_at).await,
        }
    }

    async fn repair(
        &self,
        claim: &NodeClaim,
        node: &NodeInfo,
        policy: RepairPolicy,
        failed_at: Timestamp,
    ) -> Result<Requeue> {
        self.writer.gate().check(Write::Removal)?;
        // The claim is deleted before it gets a deadline. On a node that then recovered, a deadline would cut a
        // later drain short.
        if claim.deleted_at().is_none() {
            // A watch that lags may not have shown the node recover.
            self.reader.refresh::<Node>(&node.name).await?;
            if self.cluster.index().node(&node.name).is_none_or(|latest| latest.conditions != node.conditions)
            {
                return Ok(Some(Duration::ZERO));
            }
            let message = format!("Node {} had {}={}", node.name, policy.condition, policy.status);
            self.brakes.record_loss(claim, Loss::of(node), failed_at, &message).await?;
            if let Some(delay) = self.brakes.remove(claim, "Unhealthy").await? {
                return Ok(Some(delay));
            }
        }
        self.writer.end_drain_by(claim.name(), now()).await?;
        self.warn(claim, node, "NodeRepairing", &decision::describe(claim, &policy, failed_at));
        Ok(None)
    }

    fn warn(&self, claim: &NodeClaim, node: &NodeInfo, reason: &str, message: &str) {
        for subject in [node.reference(), claim.reference()] {
            self.events.publish(Event::warning(&subject, reason, message).repeat_after(EVENT_REPEAT));
        }
    }
}
