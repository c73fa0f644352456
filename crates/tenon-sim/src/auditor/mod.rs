//! Holds Tenon to the eight promises of docs/promises.md, from outside: it sees the cluster's objects, the
//! controller's writes and the scenario's steps, and uses none of the controller's code.

mod disruption;
mod gangs;
mod losses;
mod purchases;
mod quiet;
mod reasons;
mod rest;
mod silence;
mod waiting;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::Serialize;
use tenon_runtime::now;
use tenon_sandbox::{LoggedRequest, Resources};

use crate::{
    kube::{Kind, Object, Objects},
    scenario::{Action, Fault, Setup, Target, manifests::THEIRS},
};

const POOL: &str = "karpenter.sh/nodepool";
const DISRUPTED: &str = "karpenter.sh/disrupted";
const RESERVED: &str = "tenon.dev/reserved";
const DISRUPTION: &str = "tenon.dev/disruption";

#[derive(Clone, Debug)]
pub struct Breach {
    pub promise: u8,
    pub message: String,
    /// The names of the objects that are involved.
    pub subjects: Vec<String>,
}

impl Breach {
    fn new(promise: u8, message: String, subjects: &[&str]) -> Self {
        // A node's name is its claim's with a prefix, so the claim's finds both.
        let subjects = subjects.iter().map(|name| name.trim_start_matches("tenon-").to_owned());
        Self { promise, message, subjects: subjects.collect() }
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "promise {} is broken: {}", self.promise, self.message)
    }
}

/// What a run came to.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub vms_bought: usize,
    pub evictions: usize,
    /// The longest time that a pod was not bound while it could have run, in seconds.
    pub longest_wait: u64,
    /// The VMs at the end, and their price in USD an hour.
    pub vms: usize,
    pub hourly_cost: f64,
}

pub struct Auditor {
    setup: Setup,
    objects: Objects,
    faults: Vec<Fault>,
    /// The nodes whose pods a user or the cloud has ended.
    destroyed: BTreeSet<String>,
    /// The nodes whose VM runs on with a fresh OS disk, and so will never report again.
    wiped: BTreeSet<String>,
    /// The nodes that the cloud has given a notice which Tenon may act on.
    noticed: BTreeSet<String>,
    /// The VMs that have booted.
    booted: BTreeSet<String>,
    /// The sizes that Azure has ever stopped selling.
    retired: BTreeSet<String>,
    /// Since when each node has run only small Jobs.
    idle: BTreeMap<String, Timestamp>,
    /// Since when each claim has been kept for a request that has no room.
    not_given_back: BTreeMap<String, Timestamp>,
    /// Whether a user has ever overwritten a claim's plan, and so perhaps a booking.
    has_damaged_plan: bool,
    disruption: disruption::Watch,
    waiting: waiting::Watch,
    reasons: reasons::Watch,
    activity: quiet::Activity,
    outcome: Outcome,
    /// The promises that are not checked.
    waived: BTreeSet<u8>,
    first_breach: Option<Breach>,
}

/// A write of the controller's that was carried out.
#[derive(Clone, Copy)]
enum Write<'a> {
    CreateClaim,
    CreateVm(&'a str),
    DeleteVm(&'a str),
    Evict(&'a str),
    Delete(Kind, &'a str),
}

impl<'a> Write<'a> {
    fn of(request: &'a LoggedRequest) -> Option<Self> {
        let is_vm = request.path.rsplit('/').nth(1) == Some("virtualMachines");
        match (request.method.as_str(), Kind::route(&request.path)) {
            _ if !(200..300).contains(&request.true_status()) => None,
            _ if request.bought_vm() => Some(Self::CreateVm(request.name())),
            ("DELETE", None) if is_vm => Some(Self::DeleteVm(request.name())),
            ("POST", Some((Kind::NodeClaim, ..))) => Some(Self::CreateClaim),
            ("POST", Some((Kind::Pod, name, "eviction"))) => Some(Self::Evict(name)),
            ("DELETE", Some((kind @ (Kind::Pod | Kind::Node | Kind::NodeClaim), name, _))) => {
                Some(Self::Delete(kind, name))
            }
            _ => None,
        }
    }
}

impl Auditor {
    pub fn new(setup: &Setup) -> Self {
        Self {
            setup: setup.clone(),
            objects: Objects::default(),
            faults: Vec::new(),
            destroyed: BTreeSet::new(),
            wiped: BTreeSet::new(),
            noticed: BTreeSet::new(),
            booted: BTreeSet::new(),
            retired: BTreeSet::new(),
            idle: BTreeMap::new(),
            not_given_back: BTreeMap::new(),
            has_damaged_plan: false,
            disruption: disruption::Watch::default(),
            waiting: waiting::Watch::default(),
            reasons: reasons::Watch::default(),
            activity: quiet::Activity::default(),
            outcome: Outcome::default(),
            waived: BTreeSet::new(),
            first_breach: None,
        }
    }

    /// Gives an action's target its name. False if there is no such object.
    pub fn resolve(&self, kind: Kind, target: &mut Target) -> bool {
        if let Target::Any(number) = *target {
            let ours: Vec<_> = self.ours(kind).collect();
            *target = ours
                .get(number % ours.len().max(1))
                .map_or(target.clone(), |it| Target::Named(it.name.clone()));
        }
        target.as_name().is_some_and(|name| self.objects.get(kind, name).is_some())
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// `None` says that the object is gone.
    pub fn saw_object(&mut self, kind: Kind, name: &str, new: Option<Arc<Object>>) {
        let old = self.objects.set(kind, name, new.clone());
        if !name.contains(THEIRS) {
            self.check_purchase(old.as_deref(), new.as_deref());
            self.check_disruption(old.as_deref(), new.as_deref());
            self.check_node_removal(old.as_deref(), new.as_deref());
            self.follow_wiped(old.as_deref(), new.as_deref());
            self.check_provisioned(old.as_deref(), new.as_deref());
        }
    }

    /// Any write of the controller's but events and Lease renewals, whether or not it was carried out.
    pub fn saw_write(&mut self, request: &LoggedRequest) {
        if request.path.contains(THEIRS) {
            self.breach(
                2,
                format!("{} {} touches what is not Tenon's", request.method, request.path),
                &[THEIRS],
            );
        }
        let write = Write::of(request);
        self.count(request, write);
        if let Some(write) = write {
            self.outcome.vms_bought += usize::from(matches!(write, Write::CreateVm(_)));
            self.outcome.evictions += usize::from(matches!(write, Write::Evict(_)));
            self.check_vm_purchase(write);
            self.check_permitted(write);
            self.check_losses(write);
        }
    }

    /// Call it before the action is carried out, with its target named.
    pub fn saw_action(&mut self, action: &Action) {
        self.excuse_losses(action);
        self.follow_holds(action);
        self.excuse_waiting(action);
        self.has_damaged_plan |=
            matches!(action, Action::Patch(Kind::NodeClaim, ..) | Action::Replace(Kind::NodeClaim, _));
    }

    pub(crate) fn saw_faults(&mut self, faults: Vec<Fault>) {
        self.retired.extend(
            faults
                .iter()
                .filter_map(|it| if let Fault::SizeRetired(size) = it { Some(size.clone()) } else { None }),
        );
        self.follow_grounds();
        self.faults = faults;
        self.follow_grounds();
        self.follow_faults();
    }

    pub(crate) fn saw_start(&mut self, flags: Vec<String>) {
        self.setup.flags = flags;
        self.saw_restart();
    }

    pub(crate) fn waive(&mut self, promise: u8) {
        self.waived.insert(promise);
    }

    pub(crate) fn breach(&mut self, promise: u8, message: String, subjects: &[&str]) {
        if !self.waived.contains(&promise) {
            self.first_breach.get_or_insert_with(|| Breach::new(promise, message, subjects));
        }
    }

    /// Looks at what depends on time, and fails if any promise has been broken so far. Call it every few seconds.
    pub fn check(&mut self) -> Result<(), Breach> {
        if self.setup.is_audited {
            self.follow_faults();
            self.check_waiting();
            self.check_launch_deadline();
            self.check_idle_nodes();
            self.check_given_back();
            self.check_reasons();
        }
        self.first_breach.clone().map_or(Ok(()), Err)
    }

    pub fn outcome(&self, resources: &Resources) -> Outcome {
        let ours = resources.vms.iter().filter(|vm| !vm.name.contains(THEIRS));
        let hourly_cost = ours.clone().filter_map(|vm| vm.price).fold(0.0, |sum, price| sum + price);
        Outcome { vms: ours.count(), hourly_cost, ..self.outcome.clone() }
    }

    fn ours(&self, kind: Kind) -> impl Iterator<Item = &Arc<Object>> + Clone {
        self.objects.all(kind).filter(|object| !object.name.contains(THEIRS))
    }

    fn claim_of(&self, node: &str) -> Option<&Arc<Object>> {
        self.objects.get(Kind::NodeClaim, node.strip_prefix("tenon-")?)
    }

    fn node_of(&self, claim: &Object) -> Option<&Arc<Object>> {
        self.objects.get(Kind::Node, &format!("tenon-{}", claim.name))
    }

    fn pool_of(&self, object: &Object) -> Option<&Arc<Object>> {
        self.objects.get(Kind::NodePool, object.label(POOL)?)
    }

    /// The pods that would be lost with a node.
    fn workloads_on(&self, node: &str) -> impl Iterator<Item = &Arc<Object>> {
        self.objects.pods_on(node).filter(|pod| !pod.pod().is_owned_by("DaemonSet"))
    }

    fn is_repairing(&self) -> bool {
        self.flag("--feature-gates").is_some_and(|gates| gates.contains("NodeRepair=true"))
    }

    fn local_volume_on(&self, node: &Object) -> Option<&Arc<Object>> {
        let is_here = |it: &&Arc<Object>| it.spec()["local"].is_object() && it.text().contains(&node.name);
        self.objects.all(Kind::PersistentVolume).find(is_here)
    }

    fn flag(&self, name: &str) -> Option<&str> {
        self.setup.flags.iter().find_map(|flag| flag.strip_prefix(name)?.strip_prefix('='))
    }
}

/// The time since `time`, or zero if that is yet to come.
fn since(time: Timestamp) -> Duration {
    now().duration_since(time).try_into().unwrap_or_default()
}

fn duration(value: &serde_json::Value) -> Option<Duration> {
    tenon_sandbox::parse_duration(value.as_str()?).ok()
}
