//! [`Machines`] for Azure.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tenon_api::{Choice, NodeClaim, NodeClassRef};
use tenon_cloud::{Claimed, ClassState, CloudError, Deletion, Instance, MachineRef, Machines, RepairPolicy};
use tenon_runtime::Write;

use crate::{
    class::{ClassCache, Resolved},
    instance::{Address, Launcher, claim_name, is_in_scope},
};

pub(super) struct AzureMachines {
    pub classes: Arc<ClassCache>,
    pub launcher: Launcher,
}

impl AzureMachines {
    /// The class as it last passed its checks, which is enough to adopt a VM or to bootstrap one. The error beside
    /// it, if there is one, is why the class may not launch a new VM now.
    fn class(&self, class: &NodeClassRef) -> Result<(Arc<Resolved>, Option<CloudError>), CloudError> {
        let NodeClassRef { kind, name, .. } = class;
        let (state, resolved) = self.classes.get(class);
        let unchecked = || CloudError::retry(format!("{kind} {name} has not been checked yet"));
        let launch_error = match state {
            ClassState::Unknown => Some(unchecked()),
            _ => state.problem().map(|why| CloudError::Invalid(format!("{kind} {name} {why}"))),
        };
        match resolved {
            Some(resolved) => Ok((resolved, launch_error)),
            None => Err(launch_error.unwrap_or_else(unchecked)),
        }
    }

    fn address<'a>(&'a self, machine: MachineRef<'a>) -> Result<Address<'a>, CloudError> {
        Address::of(&self.launcher.arm.scope, machine)
    }
}

#[async_trait]
impl Machines for AzureMachines {
    async fn create(&self, claim: &NodeClaim, choice: &Choice) -> Result<Instance, CloudError> {
        let (class, launch_error) = self.class(claim.class())?;
        let blocked = || self.launcher.client.gate().check(Write::Launch).err().map(CloudError::from);
        self.launcher.create(claim, choice, &class, launch_error.or_else(blocked)).await
    }

    async fn bootstrap(&self, claim: &NodeClaim) -> Result<(), CloudError> {
        self.launcher.bootstrap(claim, &self.address(claim.into())?, &self.class(claim.class())?.0).await
    }

    async fn registered(&self, claim: &NodeClaim) -> Result<(), CloudError> {
        self.launcher.add_billing_extension(claim);
        self.launcher.tokens.revoke(claim.name()).await
    }

    async fn get(&self, machine: MachineRef<'_>) -> Result<Option<Instance>, CloudError> {
        self.launcher.inventory.get(&self.address(machine)?).await
    }

    async fn list(&self) -> Result<Vec<Instance>, CloudError> {
        Ok(self.launcher.inventory.list().await?)
    }

    async fn delete(&self, machine: MachineRef<'_>) -> Result<Deletion, CloudError> {
        let deletion = self.launcher.inventory.delete(&self.address(machine)?).await?;
        if deletion != Deletion::InProgress {
            self.launcher.catalog.free_quota(machine.claim);
            self.launcher.tokens.revoke(machine.claim).await?;
        }
        Ok(deletion)
    }

    async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError> {
        self.launcher.inventory.sweep(claimed).await
    }

    async fn release(&self, machine: MachineRef<'_>) -> Result<(), CloudError> {
        Ok(self.launcher.inventory.release(&self.address(machine)?).await?)
    }

    fn is_in_scope(&self, provider_id: &str) -> bool {
        is_in_scope(&self.launcher.arm.scope, provider_id)
    }

    fn claim_name(&self, provider_id: &str) -> Option<String> {
        claim_name(&self.launcher.arm.scope, provider_id)
    }

    fn node_name(&self, machine: MachineRef<'_>) -> Option<String> {
        Some(self.address(machine).ok()?.node_name())
    }

    fn orphan_grace(&self) -> Duration {
        self.launcher.options.orphan_grace
    }

    fn repair_policies(&self) -> Vec<RepairPolicy> {
        let not_ready = self.launcher.options.node_repair_toleration;
        let policies = [
            ("Ready", "False", not_ready),
            ("Ready", "Unknown", not_ready),
            ("kubernetes.azure.com/NodeHealthy", "False", Duration::ZERO),
        ];
        policies.map(|(condition, status, toleration)| RepairPolicy { condition, status, toleration }).into()
    }
}
