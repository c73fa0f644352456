//! Everything that can be made to go wrong. The doc comments are the help of `tenon sandbox inject`.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::support::parse_duration;

/// A change to the sandbox. It lasts until another one undoes it, unless it says otherwise.
#[derive(Clone, Debug, Serialize, Deserialize, Subcommand)]
pub enum Fault {
    /// Remove a size from the catalog and refuse new VMs of it
    RetireSize { size: String },
    /// Undo retire-size and restrict-size
    RestoreSize { size: String },
    /// List a size as not available to the subscription, and refuse new VMs of it
    RestrictSize {
        size: String,
        /// Only in this zone (1, 2 or 3)
        #[arg(long, value_parser = ["1", "2", "3"])]
        zone: Option<String>,
    },
    /// Leave a size out of the next listings only
    OmitSize {
        size: String,
        #[arg(long, default_value_t = 1)]
        listings: u32,
    },
    /// Choose how the size catalog answers
    Catalog { mode: CatalogMode },
    /// Make the price API answer (on) or fail (off)
    Prices { state: Switch },
    /// Set a size's list price in USD an hour, or remove it
    SetPrice { size: String, price: Option<f64> },
    /// Set a vCPU quota: a family such as standardDASv5Family, `cores` or `lowPriorityCores`
    SetQuota { name: String, limit: u32 },
    /// Fail the allocation of new VMs of a size (`*` for every size)
    FailAllocation {
        size: String,
        /// Only in this zone (1, 2 or 3)
        #[arg(long, value_parser = ["1", "2", "3"])]
        zone: Option<String>,
        #[arg(long, value_enum, default_value_t)]
        error: AllocationError,
    },
    /// Fail the allocation of a size while COUNT VMs of it exist
    LimitCapacity { size: String, count: u32 },
    /// Undo every fail-allocation and limit-capacity
    ResetAllocation,
    /// Set the quantity of a size in the capacity reservation group `reserved`
    ReserveCapacity {
        size: String,
        count: u16,
        /// In this zone (1, 2 or 3), and not for VMs without one
        #[arg(long, value_parser = ["1", "2", "3"])]
        zone: Option<String>,
    },
    /// Fail the next COUNT bootstrap scripts
    FailCse { count: u32 },
    /// Fail the bootstrap script of every VM with this image version
    BreakImage { version: String },
    /// Undo break-image
    RepairImage { version: String },
    /// Add a version, newer than all others, to every image
    PublishImage { version: String },
    /// Evict a spot VM
    EvictSpot {
        vm: String,
        /// In place of the VM's own eviction policy
        #[arg(long)]
        policy: Option<Eviction>,
    },
    /// Give VMs notice through Scheduled Events, and carry the event out when that is over
    ScheduleEvent {
        kind: EventKind,
        #[arg(required = true)]
        vms: Vec<String>,
        #[arg(long, default_value = "30s", value_parser = parse_duration)]
        notice: Duration,
    },
    /// Call off a VM's scheduled events
    CancelEvents { vm: String },
    /// Publish a size's spot eviction rate, as a band such as 5-10 or 20+
    EvictionRate { size: String, band: String },
    /// Delete a VM, as a person in the portal would
    DeleteVm { vm: String },
    /// Move a VM with an ephemeral OS disk to another host, where it boots afresh with its first payload
    ReprovisionVm { vm: String },
    /// Mark a running VM as Failed, as a failed later update does
    FailVmUpdate { vm: String },
    /// Create a resource that Tenon did not create. A VM gets a NIC and a disk of the same name
    CreateResource {
        kind: ResourceKind,
        name: String,
        #[arg(long = "tag", value_name = "KEY=VALUE", value_parser = parse_tag)]
        tags: Vec<(String, String)>,
        /// How long ago it was created
        #[arg(long, default_value = "0", value_parser = parse_duration)]
        age: Duration,
    },
    /// Force tags on every write that has tags, as an Azure Policy that modifies does; with none, stop
    TagPolicy {
        #[arg(value_name = "KEY=VALUE", value_parser = parse_tag)]
        tags: Vec<(String, String)>,
    },
    /// Refuse new VMs of any other size, as an Azure Policy that denies does; with none, stop
    SizePolicy { sizes: Vec<String> },
    /// Delete a backend pool from the load balancers
    DeleteLbPool { pool: String },
    /// Set how long a NIC stays reserved after its VM was refused or deleted
    NicReservation {
        #[arg(value_parser = parse_duration)]
        time: Duration,
    },
    /// Disturb a share of Azure's answers; with no flags, stop doing so
    ArmChaos(Chaos),
    /// Expire every Azure access token issued so far
    ExpireTokens,
    /// Set the role of the controller's Azure identity
    AzureRole { role: Role },
    /// Take actions out of that role, as if it had been granted on too few scopes; with none, put them back
    Withhold { actions: Vec<Action> },
    /// Deny every write to the resource group, as AKS's lockdown does
    LockGroup { state: Switch },
    /// Set the time from a VM's start to its bootstrap script
    BootDelay {
        #[arg(value_parser = parse_duration)]
        delay: Duration,
        /// The most that is added at random
        #[arg(long, default_value = "0", value_parser = parse_duration)]
        jitter: Duration,
    },
    /// Set how long it takes from now on to create, update or delete a VM; a long time makes those operations hang
    OperationTime {
        #[arg(value_parser = parse_duration)]
        time: Duration,
    },
    /// Set the health of a simulated node
    NodeHealth { node: String, health: NodeHealth },
    /// Choose whether new nodes advertise their GPUs
    Gpus { state: Switch },
    /// Set the share of a new VM's memory that its kubelet does not see (5 at first)
    MemoryOverhead {
        #[arg(value_parser = clap::value_parser!(u8).range(..100))]
        percent: u8,
    },
    /// Choose how data disks detach
    Detach {
        mode: DetachMode,
        /// How long a slow detach takes
        #[arg(long, default_value = "10s", value_parser = parse_duration)]
        time: Duration,
    },
    /// Kill the API server and start it again
    RestartApiServer,
    /// End the controller's watches with 410 Gone, so that it lists again. Needs `up --api-proxy`
    ExpireWatches,
    /// Fail a share of the controller's writes to the API server; with no flags, stop doing so. Needs `up --api-proxy`
    ApiChaos {
        /// The same seed fails the same writes of a sequence
        #[arg(long, default_value_t)]
        seed: u64,
        /// Share that fails with 503; half of those take effect all the same
        #[arg(long, default_value_t, value_parser = parse_share)]
        error: f64,
    },
    /// Kill the controller with SIGKILL; it is started again
    KillController,
    /// Kill the controller at its Nth write from now, once. Writes to Azure count, and with `up --api-proxy`
    /// those to the API server other than events and Leases
    KillAtWrite {
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        nth: u32,
        /// Let the write take effect, and lose only its reply
        #[arg(long)]
        after: bool,
    },
    /// Undo a kill-at-write that has not happened yet
    CancelKill,
    /// Stop the controller with SIGTERM, and leave it stopped
    StopController,
    /// Start a stopped controller, and wait until it is ready
    StartController {
        /// Flags for `tenon run`, in place of the earlier ones
        #[arg(last = true)]
        flags: Option<Vec<String>>,
    },
}

impl Fault {
    /// Fails the allocation of a size in every zone.
    pub fn fail_allocation(size: &str) -> Self {
        Self::FailAllocation { size: size.to_owned(), zone: None, error: AllocationError::default() }
    }
}

/// Shares of requests, each from 0 to 1.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, Args)]
pub struct Chaos {
    /// The same seed disturbs the same requests of a sequence
    #[arg(long, default_value_t)]
    pub seed: u64,
    /// Share that is refused with 429
    #[arg(long, default_value_t, value_parser = parse_share)]
    pub throttle: f64,
    /// Share that fails with 5xx; half of such writes take effect all the same
    #[arg(long, default_value_t, value_parser = parse_share)]
    pub error: f64,
    /// Share that gets no answer
    #[arg(long, default_value_t, value_parser = parse_share)]
    pub hang: f64,
    /// Share of reads that miss new resources
    #[arg(long, default_value_t, value_parser = parse_share)]
    pub stale: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum CatalogMode {
    #[default]
    Ok,
    /// Every request fails with 500
    Error,
    /// The listing succeeds and holds nothing
    Empty,
    /// The listing succeeds and holds one size in four
    Partial,
    /// The first page succeeds and the second fails
    Broken,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum AllocationError {
    /// ZonalAllocationFailed with --zone, else AllocationFailed
    #[default]
    Capacity,
    /// OverconstrainedZonalAllocationRequest with --zone, else OverconstrainedAllocationRequest
    Overconstrained,
    /// SkuNotAvailable, at once
    SkuNotAvailable,
    /// SkuNotAvailable, at once, for spot VMs only
    NoSpot,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum EventKind {
    /// Evicts a spot VM
    Preempt,
    /// Deletes the VM
    Terminate,
    /// Wipes an ephemeral OS disk
    Redeploy,
    /// Has no effect here
    Reboot,
    /// Has no effect here
    Freeze,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Eviction {
    Delete,
    Deallocate,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum ResourceKind {
    Vm,
    Nic,
    /// A detached data disk
    Disk,
    /// A detached OS disk
    OsDisk,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Role {
    #[default]
    Contributor,
    Reader,
    None,
}

/// What a role on the resource group alone does not allow, where the resource is in another group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Action {
    ReadVnet,
    JoinSubnet,
    AssignIdentity,
    ReadReservationGroup,
    ReadReservations,
    DeployToReservation,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum NodeHealth {
    Ready,
    /// The kubelet reports Ready=False, and still ends deleted pods
    NotReady,
    /// The kubelet falls silent, and the node turns Ready=Unknown
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum DetachMode {
    Ok,
    Slow,
    /// Until the mode changes or the node is gone
    Stuck,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

fn parse_tag(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("a tag is KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn parse_share(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("a share is from 0 to 1".to_owned())
}
