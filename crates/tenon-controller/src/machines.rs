//! The provider's machines, with each call timed and counted, and with a lock for each claim's VM.

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tenon_api::{Choice, NodeClaim};
use tenon_cloud::{Claimed, CloudError, Deletion, Instance, MachineRef, Machines, RepairPolicy};
use tenon_state::Index;
use tokio::time::Instant;

use crate::metrics::Metrics;

pub struct MeteredMachines {
    /// Private, so that a VM is created or deleted only through a [`MachineLock`].
    provider: Arc<dyn Machines>,
    provider_name: &'static str,
    metrics: Arc<Metrics>,
    /// By claim.
    locked: Mutex<HashSet<String>>,
}

/// The right to create or delete one claim's VM. A deletion that overlapped the creation could miss the VM.
pub struct MachineLock<'a> {
    machines: &'a MeteredMachines,
    claim: &'a str,
}

/// What a sweep must leave alone.
pub fn claimed(index: &Index) -> Claimed {
    Claimed { names: index.claim_names(), provider_ids: index.claimed_provider_ids() }
}

impl MeteredMachines {
    pub fn new(provider: Arc<dyn Machines>, provider_name: &'static str, metrics: Arc<Metrics>) -> Self {
        Self { provider, provider_name, metrics, locked: Mutex::default() }
    }

    pub fn try_lock<'a>(&'a self, claim: &'a str) -> Option<MachineLock<'a>> {
        let is_free = self.locked.lock().insert(claim.to_owned());
        is_free.then(|| MachineLock { machines: self, claim })
    }

    /// `controller` is the label of the call's metrics.
    pub async fn get(&self, controller: &str, claim: &NodeClaim) -> Result<Option<Instance>, CloudError> {
        self.metered(controller, "Get", self.provider.get(MachineRef::from(claim))).await
    }

    pub async fn bootstrap(&self, claim: &NodeClaim) -> Result<(), CloudError> {
        self.metered("lifecycle", "Bootstrap", self.provider.bootstrap(claim)).await
    }

    pub async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError> {
        self.metered("garbage", "Sweep", self.provider.sweep(claimed)).await
    }

    pub async fn registered(&self, claim: &NodeClaim) -> Result<(), CloudError> {
        self.provider.registered(claim).await
    }

    pub async fn list(&self) -> Result<Vec<Instance>, CloudError> {
        self.provider.list().await
    }

    pub async fn release(&self, machine: MachineRef<'_>) -> Result<(), CloudError> {
        self.provider.release(machine).await
    }

    pub fn claim_name(&self, provider_id: &str) -> Option<String> {
        self.provider.claim_name(provider_id)
    }

    pub fn node_name(&self, machine: MachineRef<'_>) -> Option<String> {
        self.provider.node_name(machine)
    }

    pub fn orphan_grace(&self) -> Duration {
        self.provider.orphan_grace()
    }

    pub fn repair_policies(&self) -> Vec<RepairPolicy> {
        self.provider.repair_policies()
    }

    async fn metered<T>(
        &self,
        controller: &str,
        method: &str,
        call: impl Future<Output = Result<T, CloudError>>,
    ) -> Result<T, CloudError> {
        let started = Instant::now();
        let outcome = call.await;
        if !matches!(outcome, Err(CloudError::Blocked(_))) {
            let error = outcome.as_ref().err().map(CloudError::kind);
            self.metrics.cloud_called([controller, method, self.provider_name], started.elapsed(), error);
        }
        outcome
    }
}

impl MachineLock<'_> {
    pub async fn create(&self, claim: &NodeClaim, choice: &Choice) -> Result<Instance, CloudError> {
        self.machines.metered("lifecycle", "Create", self.machines.provider.create(claim, choice)).await
    }

    pub async fn delete(&self, claim: &NodeClaim) -> Result<Deletion, CloudError> {
        self.machines
            .metered("termination", "Delete", self.machines.provider.delete(MachineRef::from(claim)))
            .await
    }
}

impl Drop for MachineLock<'_> {
    fn drop(&mut self) {
        self.machines.locked.lock().remove(self.claim);
    }
}
