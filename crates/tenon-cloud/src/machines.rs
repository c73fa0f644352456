//! The machines that back claims, from creation to deletion.

use std::{collections::BTreeSet, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use tenon_api::{Choice, Labels, NodeClaim, Resources};

use crate::CloudError;

/// Every call may be repeated after a crash.
///
/// `create` and `bootstrap` need the claim's class, and so a running [`Cloud`](crate::Cloud). The rest work at once.
#[async_trait]
pub trait Machines: Send + Sync {
    /// Creates the claim's machine and returns once the cloud has allocated it. If the claim has a
    /// machine already, whatever its size, that one is adopted.
    ///
    /// The node is to boot with the claim's labels, both its taint lists and the unregistered taint.
    async fn create(&self, claim: &NodeClaim, choice: &Choice) -> Result<Instance, CloudError>;

    /// Starts the join of a launched claim's machine, unless it has started, and waits for its end.
    /// Dropping the future leaves the join running.
    async fn bootstrap(&self, claim: &NodeClaim) -> Result<(), CloudError>;

    /// The claim's node has joined: removes what only the join needed.
    async fn registered(&self, claim: &NodeClaim) -> Result<(), CloudError>;

    /// Asks about one machine, power state included. `None` means that the cloud says there is none.
    async fn get(&self, machine: MachineRef<'_>) -> Result<Option<Instance>, CloudError>;

    /// This cluster's machines. A listing may lag, so confirm an absence with `get`.
    async fn list(&self) -> Result<Vec<Instance>, CloudError>;

    /// Deletes whatever was made for the claim. Repeat it while the answer is `InProgress`.
    async fn delete(&self, machine: MachineRef<'_>) -> Result<Deletion, CloudError>;

    /// Deletes this cluster's resources that have had no claim for `orphan_grace`. Returns what it deleted.
    async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError>;

    /// Gives up ownership of the machine and leaves it running, so that no sweep ever touches it.
    async fn release(&self, machine: MachineRef<'_>) -> Result<(), CloudError>;

    /// Whether `list` and `sweep` would see a machine of this cluster that has this ID.
    fn is_in_scope(&self, provider_id: &str) -> bool;

    /// The claim whose machine has this provider ID, if the ID is of the form that this provider gives.
    fn claim_name(&self, _provider_id: &str) -> Option<String> {
        None
    }

    /// The name that the machine's Node has, or would have, if the provider can tell.
    fn node_name(&self, _machine: MachineRef<'_>) -> Option<String> {
        None
    }

    /// How long a machine or a Node may go without a claim before it is removed.
    fn orphan_grace(&self) -> Duration {
        Duration::ZERO
    }

    /// The Node conditions that call for node repair.
    fn repair_policies(&self) -> Vec<RepairPolicy> {
        Vec::new()
    }
}

/// Identifies a claim's machine. The recorded provider ID wins over the name that is derived from the claim.
///
/// An ID that the provider cannot parse or reach is an error. It never counts as a machine that is gone, since the
/// claim would then be removed while its machine bills on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MachineRef<'a> {
    pub claim: &'a str,
    /// `None` until the launch has been recorded.
    pub provider_id: Option<&'a str>,
}

impl<'a> MachineRef<'a> {
    /// The machine of a claim whose provider ID is not known.
    pub fn named(claim: &'a str) -> Self {
        Self { claim, provider_id: None }
    }
}

impl<'a> From<&'a NodeClaim> for MachineRef<'a> {
    fn from(claim: &'a NodeClaim) -> Self {
        Self { claim: claim.name(), provider_id: claim.provider_id() }
    }
}

impl<'a> From<&'a Instance> for MachineRef<'a> {
    fn from(instance: &'a Instance) -> Self {
        Self { claim: &instance.claim, provider_id: Some(&instance.provider_id) }
    }
}

/// A node is unhealthy while `condition` has `status`, and is repaired once that has lasted `toleration`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepairPolicy {
    pub condition: &'static str,
    pub status: &'static str,
    pub toleration: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    pub claim: String,
    pub provider_id: String,
    pub choice: Choice,
    pub state: InstanceState,
    pub created_at: Option<Timestamp>,
    pub image_id: Option<String>,
    /// The cloud says that the machine is running, on an OS disk that is wiped when it moves to another host. Only
    /// `get` must fill this field.
    pub runs_on_ephemeral_disk: bool,
    /// For the claim and its node. Only `create` must fill this field and those below.
    pub labels: Labels,
    /// For the claim, such as its class's hash.
    pub annotations: Labels,
    pub capacity: Resources,
    pub allocatable: Resources,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InstanceState {
    /// Starting or running, or not known to be otherwise. A failed update does not change this.
    #[default]
    Alive,
    /// Deallocated, as after a spot eviction.
    Stopped,
    Deleting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    InProgress,
    Gone,
    /// The machine is no longer marked as this cluster's, and is left running.
    Disowned,
}

/// The names and provider IDs of all claims in the cluster, whoever manages them. A sweep spares their machines.
#[derive(Clone, Debug, Default)]
pub struct Claimed {
    pub names: BTreeSet<String>,
    /// In lower case.
    pub provider_ids: BTreeSet<String>,
}
