//! Finds, releases and deletes this cluster's machines. Nothing here writes to a resource
//! before its tags and its name have both shown it to be ours.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use tenon_cloud::{Claimed, CloudError, Deletion, Instance, Write};
use tokio::time::Instant;
use tracing::warn;

use super::{
    resource::Resource,
    tags::{self, Owner, Tags},
    vm_name,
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

    /// The resource that has the claim's name, whoever owns it.
    pub(super) async fn find(&self, kind: Kind, claim: &str) -> Result<Option<Resource>, ArmError> {
        let expand = if kind == Kind::Vm { "?$expand=instanceView" } else { "" };
        self.arm.find(&format!("{}{expand}", self.arm.scope.id(kind, &vm_name(claim)))).await
    }

    pub(super) async fn find_ours(&self, kind: Kind, claim: &str) -> Result<Option<Resource>, ArmError> {
        Ok(self.find(kind, claim).await?.filter(|resource| self.claim_of(kind, resource) == Some(claim)))
    }

    fn claim_of<'a>(&self, kind: Kind, resource: &'a Resource) -> Option<&'a str> {
        self.owner.claim_of(resource).filter(|_| kind != Kind::Disk || resource.is_os_disk())
    }

    /// What `keep` makes of each of this cluster's resources, given its claim's name.
    pub(super) async fn ours<T: Send>(
        &self,
        kind: Kind,
        keep: impl Fn(&str, &Resource) -> Option<T> + Sync,
    ) -> Result<Vec<T>, ArmError> {
        let mut kept = Vec::new();
        self.arm
            .each(&self.arm.scope.collection(kind), &mut |item| {
                let resource = serde_json::from_str(item)?;
                kept.extend(self.claim_of(kind, &resource).and_then(|claim| keep(claim, &resource)));
                Ok(())
            })
            .await?;
        Ok(kept)
    }

    pub async fn get(&self, claim: &str) -> Result<Option<Instance>, CloudError> {
        let Some(vm) = self.find(Kind::Vm, claim).await? else {
            self.confirm_no_vm(claim).await?;
            return Ok(None);
        };
        Ok(is_claims_vm(&self.owner, &vm, claim)?.then(|| vm.instance(claim, &self.arm.scope)))
    }

    /// A read can miss a new VM, and a wrong "none" would cost a node. Its NIC is a second witness.
    /// Returns the NIC that has the claim's name, whoever owns it.
    pub(super) async fn confirm_no_vm(&self, claim: &str) -> Result<Option<Resource>, ArmError> {
        let nic = self.find(Kind::Nic, claim).await?;
        if nic.as_ref().is_some_and(|nic| self.is_on_claims_vm(nic, claim)) {
            return Err(ArmError::Unanswered("the VM was not found, yet its NIC is attached to it".into()));
        }
        Ok(nic)
    }

    fn is_on_claims_vm(&self, resource: &Resource, claim: &str) -> bool {
        let id = self.arm.scope.id(Kind::Vm, &vm_name(claim));
        resource.attached_to().is_some_and(|vm| vm.eq_ignore_ascii_case(&id))
    }

    pub async fn list(&self) -> Result<Vec<Instance>, ArmError> {
        self.ours(Kind::Vm, |claim, vm| Some(vm.instance(claim, &self.arm.scope))).await
    }

    pub(super) async fn start_deleting(
        &self,
        kind: Kind,
        name: &str,
        write: Write,
    ) -> Result<Operation, ArmError> {
        let force = if kind == Kind::Vm { "?forceDeletion=true" } else { "" };
        self.arm.delete(&format!("{}{force}", self.arm.scope.id(kind, name)), write).await
    }

    /// Takes the next step in deleting whatever was made for the claim.
    pub async fn delete(&self, claim: &str) -> Result<Deletion, ArmError> {
        let name = vm_name(claim);
        if let Some(vm) = self.find(Kind::Vm, claim).await? {
            if self.claim_of(Kind::Vm, &vm) != Some(claim) {
                warn!(
                    claim,
                    vm = vm.name,
                    "the VM lacks this cluster's tags for the claim, so it is left running and billing"
                );
                return Ok(Deletion::Gone);
            }
            if !vm.is("Deleting") {
                self.start_deleting(Kind::Vm, &name, Write::Removal).await?;
            }
            return Ok(Deletion::InProgress);
        }

        let mut deletion = Deletion::Gone;
        for kind in [Kind::Nic, Kind::Disk] {
            let Some(resource) = self.find_ours(kind, claim).await? else { continue };
            let started = match resource.attached_to() {
                _ if resource.is("Deleting") => Ok(()),
                None => self.start_deleting(kind, &name, Write::Removal).await.map(drop),
                // The VM exists, though the read above missed it. Its own tags must be seen first.
                Some(_) if self.is_on_claims_vm(&resource, claim) => Ok(()),
                // Someone has attached it to another VM, and so made it theirs.
                Some(_) => continue,
            };
            match started {
                Ok(()) => deletion = Deletion::InProgress,
                Err(ArmError::Refused(refusal)) if refusal.code == NIC_RESERVED => {
                    self.orphans.lock().insert((kind, name.clone()), Instant::now());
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
            let name = vm_name(claim);
            let named = claimed.names.contains(claim)
                || claimed.provider_ids.contains(&self.arm.scope.provider_id(&name).to_lowercase());
            (!named && is_loose(resource)).then(|| (name, claim.to_owned()))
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
        let Some(resource) = self.find_ours(kind, claim).await?.filter(is_loose) else { return Ok(false) };
        self.start_deleting(kind, &resource.name, Write::Removal).await.map(|_| true)
    }

    pub async fn release(&self, claim: &str) -> Result<(), ArmError> {
        for kind in KINDS {
            if let Some(resource) = self.find_ours(kind, claim).await? {
                let tags = tags::without_ownership(&resource.tags.unwrap_or_default());
                self.set_tags(kind, &resource.name, &tags).await?.finish(&self.arm).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn set_tags(&self, kind: Kind, name: &str, tags: &Tags) -> Result<Operation, ArmError> {
        self.arm.patch(&self.arm.scope.id(kind, name), &json!({"tags": tags})).await
    }
}

/// Judges the VM that has the claim's name. One that has lost its tags is neither ours nor absent.
fn is_claims_vm(owner: &Owner, vm: &Resource, claim: &str) -> Result<bool, CloudError> {
    let ours = owner.claim_of(vm) == Some(claim);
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

fn is_loose(resource: &Resource) -> bool {
    resource.attached_to().is_none() && !resource.is("Deleting")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_that_has_lost_its_tags_is_not_absent() {
        let judge = |tags| {
            let vm = serde_json::from_value(json!({"name": "tenon-a", "tags": tags})).unwrap();
            is_claims_vm(&Owner("us".into()), &vm, "a")
        };
        assert_eq!(judge(json!({tags::CLUSTER: "us", tags::CLAIM: "a"})), Ok(true));
        assert_eq!(judge(json!({tags::CLUSTER: "them", tags::CLAIM: "a"})), Ok(false));
        for left in [json!(null), json!({tags::CLUSTER: "us"}), json!({tags::CLAIM: "a"})] {
            assert!(judge(left).unwrap_err().to_string().contains("tenon-a exists but has lost its tags"));
        }
    }
}
