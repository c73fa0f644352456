//! What a run consists of: a cluster's settings, and what its users and its faults then do.

pub mod batch;
pub mod constraints;
mod demand;
mod faults;
mod generate;
pub mod manifests;
pub mod named;

use std::{fmt, sync::LazyLock, time::Duration};

use jiff::Timestamp;
use serde_json::Value;
pub use tenon_api::Pause;
use tenon_sandbox::{CatalogMode, EventKind, NodeHealth, Size};

use crate::{Kind, Outcome};

#[derive(Clone, Debug)]
pub struct Scenario {
    pub setup: Setup,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub struct Setup {
    /// Decides every delay, order and name.
    pub seed: u64,
    pub start: Timestamp,
    pub kubernetes_version: String,
    /// For `tenon run`.
    pub flags: Vec<String>,
    pub replicas: usize,
    /// What Azure sells, at which prices.
    pub sizes: Vec<Size>,
    /// How long it takes to create or delete a VM.
    pub operation_time: Duration,
    pub boot_delay: Duration,
    pub boot_jitter: Duration,
    /// The longest time from a node's registration until it is Ready.
    pub node_startup: Duration,
    /// The share of a VM's memory that its kubelet does not see.
    pub memory_overhead_percent: u8,
    pub watch_lag: Duration,
    /// The longest time that one plan or search takes.
    pub longest_computation: Duration,
    /// Without the auditor and the trace, memory does not grow with the length of a run.
    pub is_audited: bool,
}

#[derive(Clone, Debug)]
pub enum Step {
    Do(Action),
    /// Begins a fault that lasts this long, or until [`Step::Heal`].
    Break(Fault, Duration),
    Heal,
    Wait(Duration),
    /// Changes nothing for a long time, at whose end activity must have died away.
    HoldStill,
    /// Waits for the cluster to come to rest, which it must.
    Settle,
    /// Something more that a named scenario holds to so far, and the promise that it is a case of.
    Expect(u8, &'static str, fn(&Outcome) -> bool),
}

#[derive(Clone, Debug)]
pub enum Target {
    Named(String),
    /// One of the objects that exist at the time, chosen by this number.
    Any(usize),
}

#[derive(Clone, Debug)]
pub enum Action {
    Apply(Value),
    Patch(Kind, Target, Value),
    /// `kubectl replace` with the same spec, which drops every annotation.
    Replace(Kind, Target),
    Delete(Kind, Target),
    /// Strips the finalizers first.
    ForceDelete(Kind, Target),
    /// Deletes a pool without its claims, and creates it again from its spec, as a restore from Git does.
    RestorePool(Target),
    /// `tenon pause` or `tenon resume`.
    Pause(Pause),
    Azure(tenon_sandbox::Fault),
    /// Deletes a node's VM in the portal.
    DeleteVm(Target),
    EvictSpot(Target),
    /// Azure moves a node's VM to another host, which wipes an ephemeral OS disk.
    Reprovision(Target),
    /// Azure gives a node notice of an event, which its agent reports.
    Notice(Target, EventKind, Duration),
    CancelNotice(Target),
    /// Azure takes back every spot VM that has this node's size and zone, after this much notice or without any.
    EvictOffering(Target, Option<Duration>),
    Crash,
    CrashAtWrite {
        after: u32,
        takes_effect: bool,
    },
    ExpireWatches,
}

#[derive(Clone, Debug)]
pub enum Fault {
    ApiServerDown,
    /// One write in ten fails, and half of those take effect.
    ApiChaos,
    /// Listing and watching a kind is forbidden.
    WatchFails(Kind),
    WatchLags(Kind, Duration),
    /// The connection delivers nothing, and no error.
    WatchSilent(Kind),
    /// Admission answers such writes with `code`: 403 for a denial, 500 or 504 for a webhook that is down or hangs.
    Admission {
        kind: Kind,
        method: http::Method,
        code: u16,
    },
    /// The leader reaches Azure, but not the API server.
    LeaderCutOff,
    Node(Target, NodeHealth),
    /// Nodes that join turn NotReady soon after they were Ready.
    NewNodesFail,
    DetachStuck,
    /// One call to Azure in five panics.
    Panics,
    ArmChaos,
    DeadZone(u8),
    NoCapacity(String),
    SizeRetired(String),
    Catalog(CatalogMode),
    PricesDown,
    ScriptsFail,
    /// No VM with this image version becomes a node.
    BrokenImage(String),
    /// The cluster has the CRDs of the first release.
    OldCrds,
    HungOperations,
    /// The regional vCPU quota.
    Quota(u32),
    /// The controller's Azure identity may only read.
    ReaderRole,
}

/// Sizes of 2 to 16 vCPUs of a dozen families. The whole catalog would only make each seed slower.
static SIZES: LazyLock<Vec<Size>> = LazyLock::new(|| {
    let series = [
        "Das_v5", "Ds_v5", "Dds_v5", "Dads_v5", "Dls_v5", "Ds_v4", "Das_v4", "Eas_v5", "Es_v5", "Eds_v5",
        "Fs_v2", "Ds_v3",
    ];
    let names: Vec<_> = series
        .iter()
        .flat_map(|it| [2, 4, 8, 16].map(|cpus| format!("Standard_{}{cpus}{}", &it[..1], &it[1..])))
        .collect();
    all_sizes().into_iter().filter(|size| names.contains(&size.name)).collect()
});

pub fn all_sizes() -> Vec<Size> {
    let table = serde_json::to_value(tenon_azure::sizes::builtin());
    table.and_then(serde_json::from_value).expect("the emulator reads the built-in table")
}

impl Default for Setup {
    /// Default flags, and times like Azure's.
    fn default() -> Self {
        Self {
            seed: 0,
            // A Monday, 00:00 UTC.
            start: Timestamp::constant(1_799_020_800, 0),
            kubernetes_version: "v1.34.1".to_owned(),
            flags: Vec::new(),
            replicas: 1,
            sizes: SIZES.clone(),
            operation_time: Duration::from_secs(15),
            boot_delay: Duration::from_secs(30),
            boot_jitter: Duration::from_secs(10),
            node_startup: Duration::from_secs(5),
            memory_overhead_percent: 5,
            watch_lag: Duration::from_millis(5),
            longest_computation: Duration::from_millis(20),
            is_audited: true,
        }
    }
}

impl Target {
    pub fn as_name(&self) -> Option<&str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }
}

impl From<&str> for Target {
    fn from(name: &str) -> Self {
        Self::Named(name.to_owned())
    }
}

impl Action {
    pub fn target(&mut self) -> Option<(Kind, &mut Target)> {
        match self {
            Self::Patch(kind, target, _)
            | Self::Replace(kind, target)
            | Self::Delete(kind, target)
            | Self::ForceDelete(kind, target) => Some((*kind, target)),
            Self::RestorePool(target) => Some((Kind::NodePool, target)),
            Self::DeleteVm(target)
            | Self::EvictSpot(target)
            | Self::Reprovision(target)
            | Self::Notice(target, ..)
            | Self::CancelNotice(target)
            | Self::EvictOffering(target, _) => Some((Kind::Node, target)),
            _ => None,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Apply(object) => {
                write!(f, "Apply {} {} {}", object["kind"], object["metadata"]["name"], object["spec"])
            }
            Self::Patch(kind, target, patch) => write!(f, "Patch {kind:?} {target:?} {patch}"),
            other => write!(f, "{other:?}"),
        }
    }
}
