//! Finds, releases and deletes this cluster's machines. Nothing here writes to a resource
//! before its tags and its name have both shown it to be ours.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use tenon_cloud::{Claimed, CloudError, Deletion, Instance};
use tenon_runtime::Write;
use tokio::time::Instant;
use tracing::warn;

use super::{
    Address,
    resource::Resource,
    tags::{self, Owner, Tags},
};
use crate::arm::{Arm, ArmError, Kind, Operation};

pub(super) const KINDS: [Kind; 3] = [Kind::Vm, Kind::Nic, Kind::Disk];
/// Azure holds a NIC for some minutes after a request for a VM named it, even a refused request.
const NIC_RESERVED: &str = "NicReservedForAnotherVm";

pub(crate) struct Inventory {
    arm: Arc<Arm>,
    pub(super) owner: Owner,
    grace: Duration,
    /// When each resource that has no claim may be deleted. A restart only makes that later.
    orphans: Mutex<HashMap<(Kind, String), Instant>>,
}

impl Inventory {
    pub fn new(arm: Arc<Arm>, owner: Owner, grace: Duration) -> Self {
        Self { arm, owner, grace, orphans: Mutex::default() }
    }

    pub(super) fn derived_address<'a>(&'a self, claim: &'a str) -> Address<'a> {
        Address::derived(&self.arm.scope, claim)
    }

    /// The resource at the address, whoever owns it.
    pub(super) async fn find(&self, kind: Kind, address: &Address<'_>) -> Result<Option<Resource>, ArmError> {
        let expand = if kind == Kind::Vm { "?$expand=instanceView" } else { "" };
        self.arm.find(&format!("{}{expand}", address.id(kind))).await
    }

    pub(super) async fn find_ours(
        &self,
        kind: Kind,
        address: &Address<'_>,
    ) -> Result<Option<Resource>, ArmError> {
        let found = self.find(kind, address).await?;
        Ok(found.filter(|resource| self.owner.owns(resource, address) && !is_data_disk(kind, resource)))
    }

    /// Lists this cluster's resources of one kind, and filter-maps them. `keep` also gets each one's claim name.
    pub(super) async fn ours<T: Send>(
        &self,
        kind: Kind,
        keep: impl Fn(&str, &Resource) -> Option<T> + Sync,
    ) -> Result<Vec<T>, ArmError> {
        let mut kept = Vec::new();
        self.arm
            .each(&self.arm.scope.collection(kind), &mut |item| {
                let resource = serde_json::from_str(item)?;
                let claim = self.owner.claim_of(&resource).filter(|_| !is_data_disk(kind, &resource));
                kept.extend(claim.and_then(|claim| keep(claim, &resource)));
                Ok(())
            })
            .await?;
        Ok(kept)
    }

    pub async fn get(&self, address: &Address<'_>) -> Result<Option<Instance>, CloudError> {
        let Some(vm) = self.find(Kind::Vm, address).await? else {
            self.confirm_no_vm(address).await?;
            return Ok(None);
        };
        let instance =
            Instance { runs_on_ephemeral_disk: vm.runs_on_ephemeral_disk(), ..vm.instance(address) };
        Ok(is_claims_vm(&self.owner, &vm, address)?.then_some(instance))
    }

    /// Azure can answer 404 for a VM that was only just created, and believing that would cost a node. So this fails
    /// if the NIC is still attached to that VM. Otherwise it returns the NIC at the address, whoever owns it.
    pub(super) async fn confirm_no_vm(&self, address: &Address<'_>) -> Result<Option<Resource>, ArmError> {
        let nic = self.find(Kind::Nic, address).await?;
        if nic.as_ref().is_some_and(|nic| is_attached_to_vm_at(nic, address)) {
            return Err(ArmError::Unanswered("the VM was not found, yet its NIC is attached to it".into()));
        }
        Ok(nic)
    }

    pub async fn list(&self) -> Result<Vec<Instance>, ArmError> {
        self.ours(Kind::Vm, |claim, vm| Some(vm.instance(&self.derived_address(claim)))).await
    }

    pub(super) async fn start_deleting(
        &self,
        kind: Kind,
        address: &Address<'_>,
        write: Write,
    ) -> Result<Operation, ArmError> {
        let force = if kind == Kind::Vm { "?forceDeletion=true" } else { "" };
        self.arm.delete(&format!("{}{force}", address.id(kind)), write).await
    }

    /// Takes the next step in deleting whatever was made for the claim.
    pub async fn delete(&self, address: &Address<'_>) -> Result<Deletion, ArmError> {
        if let Some(vm) = self.find(Kind::Vm, address).await? {
            if !self.owner.owns(&vm, address) {
                warn!(
                    claim = address.claim,
                    vm = vm.name,
                    "the VM lacks this cluster's tags for the claim, so it is left running and billing"
                );
                return Ok(Deletion::Disowned);
            }
            if !vm.is("Deleting") {
                self.start_deleting(Kind::Vm, address, Write::Removal).await?;
            }
            return Ok(Deletion::InProgress);
        }

        let mut deletion = Deletion::Gone;
        for kind in [Kind::Nic, Kind::Disk] {
            let Some(resource) = self.find_ours(kind, address).await? else { continue };
            let started = match resource.attached_to() {
                _ if resource.is("Deleting") => Ok(()),
                None => self.start_deleting(kind, address, Write::Removal).await.map(drop),
                // The VM exists, though the read above missed it. A later call checks its tags and deletes it.
                Some(_) if is_attached_to_vm_at(&resource, address) => Ok(()),
                // Someone has attached it to another VM, and so made it theirs.
                Some(_) => continue,
            };
            match started {
                Ok(()) => deletion = Deletion::InProgress,
                Err(ArmError::Refused(refusal)) if refusal.code == NIC_RESERVED => {
                    if address.is_derived {
                        // The claim need not wait: the sweep deletes the NIC as soon as Azure allows it.
                        self.orphans.lock().insert((kind, address.name.clone()), Instant::now());
                    } else {
                        deletion = Deletion::InProgress;
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(deletion)
    }

    /// One kind that cannot be listed, or one resource that cannot be deleted, stops no other.
    pub async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError> {
        let (mut deleted, mut failure) = (Vec::new(), None);
        for kind in KINDS {
            let due = self.due_orphans(kind, claimed).await.unwrap_or_else(|error| {
                failure = Some(error);
                Vec::new()
            });
            for (name, claim) in due {
                match self.delete_orphan(kind, &claim).await {
                    Ok(true) => deleted.push(format!("{kind} {name}")),
                    Ok(false) => {}
                    Err(ArmError::Refused(refusal)) if refusal.code == NIC_RESERVED => {}
                    Err(ArmError::Blocked(blocked)) if deleted.is_empty() => return Err(blocked.into()),
                    Err(error) => failure = Some(error),
                }
            }
        }
        match failure {
            Some(error) if deleted.is_empty() => return Err(error.into()),
            Some(error) => warn!(%error, "the sweep was incomplete"),
            None => {}
        }
        Ok(deleted)
    }

    /// The name and claim of each resource that has been without a claim for the whole grace period.
    async fn due_orphans(&self, kind: Kind, claimed: &Claimed) -> Result<Vec<(String, String)>, ArmError> {
        let orphan = |claim: &str, resource: &Resource| {
            let address = self.derived_address(claim);
            let is_claimed = claimed.names.contains(claim)
                || claimed.provider_ids.contains(&address.provider_id().to_lowercase());
            (!is_claimed && is_sweepable(resource)).then(|| (address.name, claim.to_owned()))
        };
        let mut found = self.ours(kind, orphan).await?;
        let now = Instant::now();
        let mut orphans = self.orphans.lock();
        orphans.retain(|(other, name), _| *other != kind || found.iter().any(|(found, _)| found == name));
        found.retain(|(name, _)| *orphans.entry((kind, name.clone())).or_insert(now + self.grace) <= now);
        Ok(found)
    }

    /// A listing may be stale, so the resource is read again: it may have been released since.
    async fn delete_orphan(&self, kind: Kind, claim: &str) -> Result<bool, ArmError> {
        let address = self.derived_address(claim);
        if !self.find_ours(kind, &address).await?.as_ref().is_some_and(is_sweepable) {
            return Ok(false);
        }
        self.start_deleting(kind, &address, Write::Removal).await.map(|_| true)
    }

    pub async fn release(&self, address: &Address<'_>) -> Result<(), ArmError> {
        for kind in KINDS {
            if let Some(resource) = self.find_ours(kind, address).await? {
                let tags = tags::without_ownership(&resource.tags.unwrap_or_default());
                self.set_tags(kind, address, &tags).await?.finish(&self.arm).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn set_tags(
        &self,
        kind: Kind,
        address: &Address<'_>,
        tags: &Tags,
    ) -> Result<Operation, ArmError> {
        self.arm.patch(&address.id(kind), &json!({"tags": tags})).await
    }
}

/// Whether the VM at the address is the claim's, or another cluster's. Any other VM is an error: it may be the
/// claim's with its tags lost, so it must not count as absent.
fn is_claims_vm(owner: &Owner, vm: &Resource, address: &Address<'_>) -> Result<bool, CloudError> {
    let (ours, claim) = (owner.owns(vm, address), address.claim);
    if ours || owner.is_another_clusters(vm) {
        return Ok(ours);
    }
    Err(CloudError::retry(format!(
        "the VM {} exists but has lost its tags: restore {}={} and {}={claim}, or delete the VM",
        vm.name,
        tags::CLUSTER,
        owner.0,
        tags::CLAIM
    )))
}

fn is_attached_to_vm_at(resource: &Resource, address: &Address<'_>) -> bool {
    resource.attached_to().is_some_and(|vm| vm.eq_ignore_ascii_case(&address.id(Kind::Vm)))
}

fn is_data_disk(kind: Kind, resource: &Resource) -> bool {
    kind == Kind::Disk && !resource.is_os_disk()
}

/// Neither attached to a VM nor already being deleted.
fn is_sweepable(resource: &Resource) -> bool {
    resource.attached_to().is_none() && !resource.is("Deleting")
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use tenon_cloud::MachineRef;

    use super::*;
    use crate::arm::Scope;

    #[test]
    fn a_vm_is_the_claims_only_by_its_tags_and_is_not_absent_without_them() {
        let scope = Scope { subscription: "s".into(), resource_group: "g".into(), location: "eastus".into() };
        for name in ["tenon-a", "aks-a"] {
            let id = scope.provider_id(name);
            let address = Address::of(&scope, MachineRef { claim: "a", provider_id: Some(&id) }).unwrap();
            let judge = |tags: Value| {
                let vm = serde_json::from_value(json!({"name": name, "tags": tags})).unwrap();
                is_claims_vm(&Owner("us".into()), &vm, &address)
            };
            assert_eq!(judge(json!({tags::CLUSTER: "us", tags::CLAIM: "a"})), Ok(true));
            assert_eq!(judge(json!({tags::CLUSTER: "them", tags::CLAIM: "a"})), Ok(false));
            for left in [
                json!(null),
                json!({tags::CLUSTER: "us"}),
                json!({tags::CLAIM: "a"}),
                json!({tags::CLUSTER: "us", tags::CLAIM: "b"}),
            ] {
                assert!(
                    judge(left)
                        .unwrap_err()
                        .to_string()
                        .contains(&format!("{name} exists but has lost its tags"))
                );
            }
        }
    }
}
