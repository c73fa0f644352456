//! Follows a VM's join, so that a failure costs seconds and not the registration timeout.

use std::{sync::Arc, time::Duration};

use tenon_api::{ClaimPhase, NodeClaim};
use tenon_cloud::ClassState;
use tenon_runtime::{Requeue, Result};

use super::decision;
use crate::{brake_writer::BrakeWriter, cluster::Cluster, machines::MeteredMachines};

const INDEX_POLL: Duration = Duration::from_millis(500);

pub struct Bootstraps<'a> {
    pub cluster: &'a Cluster,
    pub machines: &'a MeteredMachines,
    pub brakes: &'a BrakeWriter,
}

impl Bootstraps<'_> {
    pub async fn reconcile(&self, name: String) -> Result<Requeue> {
        let Some(claim) = self.without_node(&name) else { return Ok(None) };
        // After a restart the class has not been checked yet, and the bootstrap needs it.
        if self.cluster.classes.state(claim.class()) == ClassState::Unknown {
            return Ok(Some(INDEX_POLL));
        }
        let outcome = tokio::select! {
            outcome = self.machines.bootstrap(&claim) => outcome,
            () = self.until_joined_or_abandoned(&name) => return Ok(None),
        };
        match outcome {
            Ok(()) => self.until_joined_or_abandoned(&name).await,
            // Once a Node has joined, no failure of the VM's provisioning is a reason to delete it.
            Err(_) if self.without_node(&name).is_none() => {}
            Err(error) => match decision::bootstrap_failure(&error) {
                Some((reason, message)) => self.brakes.fail_claim(&claim, reason, &message).await?,
                None => return Err(error.into()),
            },
        }
        Ok(None)
    }

    /// The claim, while it has a VM and no Node.
    fn without_node(&self, name: &str) -> Option<Arc<NodeClaim>> {
        let index = self.cluster.index();
        self.cluster
            .claim(name)
            .filter(|claim| index.phase(claim) == ClaimPhase::Joining && index.node_of(claim).is_none())
    }

    async fn until_joined_or_abandoned(&self, name: &str) {
        while self.without_node(name).is_some() {
            tokio::time::sleep(INDEX_POLL).await;
        }
    }
}
