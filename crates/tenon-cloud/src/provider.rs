//! The `CloudProvider` trait.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use tenon_api::{Choice, Labels, NodeClaim, NodeClassRef, NodePool, Resources, validation::Problem};
use tenon_planner::{Catalog, Quota};
use tokio::sync::watch;

use crate::CloudError;

/// A cloud, with its node classes. The methods that are not async answer from memory.
///
/// A machine is known by the name of its claim, and every call may be repeated after a crash.
#[async_trait]
pub trait CloudProvider: Send + Sync {
    /// For metrics: `azure`.
    fn name(&self) -> &'static str;

    fn class_kind(&self) -> ClassKind;

    /// Keeps classes, sizes, prices and quota fresh, for ever. It runs on a standby too, where the
    /// write gate is shut, and catches up on its writes within seconds of the gate opening.
    async fn run(self: Arc<Self>);

    /// Fires when an answer about a class, catalog, size or drift may have changed.
    fn changes(&self) -> watch::Receiver<()>;

    fn class_state(&self, class: &str) -> ClassState;

    /// What this cloud refuses in a pool, such as labels that it restricts.
    fn pool_problems(&self, pool: &NodePool) -> Vec<Problem>;

    /// `None` until the class and the sizes are known. The same `Arc` until something changes.
    fn catalog(&self, class: &str) -> Option<Arc<Catalog>>;

    /// For observe mode: what another provisioner's class for this cloud would sell, as near as can be told.
    fn foreign_catalog(&self, _class: &NodeClassRef) -> Option<Arc<Catalog>> {
        None
    }

    /// Whether `foreign_catalog` knows this kind of class.
    fn observes(&self, _class: &NodeClassRef) -> bool {
        false
    }

    /// The conditions that mean a node is beyond use.
    fn repair_policies(&self) -> Vec<RepairPolicy> {
        Vec::new()
    }

    /// The provider ID that the claim's machine has, or would have, in any case of letters.
    fn provider_id(&self, claim: &str) -> String;

    /// The claim whose machine has this provider ID, if the ID is of the form that this provider gives.
    fn claim_name(&self, _provider_id: &str) -> Option<String> {
        None
    }

    /// The name that the claim's Node has, or would have, if the provider can tell.
    fn node_name(&self, _claim: &str) -> Option<String> {
        None
    }

    /// How long a machine or a Node may go without a claim before it is removed.
    fn orphan_grace(&self) -> Duration {
        Duration::ZERO
    }

    /// What is left once every launch under way, and each of these claims, has its machine.
    /// A claim that is both is counted once.
    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota;

    fn size_presence(&self, instance_type: &str) -> Presence;

    /// Whether a launched claim still matches its class.
    fn drift(&self, claim: &NodeClaim) -> Drift;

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
    async fn get(&self, claim: &str) -> Result<Option<Instance>, CloudError>;

    /// This cluster's machines. A listing may lag, so confirm an absence with `get`.
    async fn list(&self) -> Result<Vec<Instance>, CloudError>;

    /// Deletes whatever was made for the claim. Repeat it until the answer is `Gone`.
    async fn delete(&self, claim: &str) -> Result<Deletion, CloudError>;

    /// Deletes this cluster's resources that no claim has named for a while. Returns what it deleted.
    async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError>;

    /// Lets the claim's machine go on without Tenon, so that no sweep ever touches it.
    async fn release(&self, claim: &str) -> Result<(), CloudError>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassKind {
    pub group: &'static str,
    pub kind: &'static str,
}

impl ClassKind {
    pub fn matches(&self, class: &NodeClassRef) -> bool {
        self.group == class.group && self.kind == class.kind
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClassState {
    /// The provider has not read or checked the class yet.
    Unknown,
    NotFound,
    Terminating,
    NotReady {
        reason: String,
        message: String,
    },
    /// `revision` changes whenever new nodes would differ: the spec, the image, the version.
    Ready {
        generation: i64,
        revision: String,
    },
}

impl ClassState {
    /// What keeps the class from launching, to follow its name: `does not exist`.
    pub fn problem(&self) -> Option<String> {
        match self {
            Self::Ready { .. } => None,
            Self::Unknown => Some("has not been checked yet".to_owned()),
            Self::NotFound => Some("does not exist".to_owned()),
            Self::Terminating => Some("is being deleted".to_owned()),
            Self::NotReady { message, .. } => Some(format!("is not ready: {message}")),
        }
    }
}

/// A node is unhealthy while `condition` has `status`, and is repaired once that has lasted `toleration`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepairPolicy {
    pub condition: &'static str,
    pub status: &'static str,
    pub toleration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Listed,
    /// Not in the last listing, or nothing is listed yet: neither drift nor a reason to clear it.
    Unknown,
    /// Missing from three complete listings in a row.
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Drift {
    /// The provider cannot tell now, so the claim's condition stays as it is.
    Unknown,
    None,
    /// The message says what changed, from what to what.
    Drifted {
        reason: String,
        message: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    pub claim: String,
    pub provider_id: String,
    pub choice: Choice,
    pub state: InstanceState,
    pub created_at: Option<Timestamp>,
    pub image_id: Option<String>,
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
}

/// What the claims of a cluster name, whoever manages them.
#[derive(Clone, Debug, Default)]
pub struct Claimed {
    pub names: BTreeSet<String>,
    /// In lower case.
    pub provider_ids: BTreeSet<String>,
}
