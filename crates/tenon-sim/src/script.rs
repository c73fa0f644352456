//! Tests written as scripts: act, wait, and read what came of it. The auditor checks the promises meanwhile.
//!
//! A broken promise, a wait that does not end and an action without its object all panic.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use tenon_runtime::now;
use tenon_sandbox::{LoggedRequest, Resources};

use crate::{
    Breach, Event, EventFilter, Kind, Object, Objects, Outcome,
    scenario::{Action, Fault, Setup, manifests::THEIRS},
    simulation::{Simulation, simulate},
};

/// The virtual time after which a wait fails.
const PATIENCE: Duration = Duration::from_mins(45);
const POLL: Duration = Duration::from_millis(500);
/// How many lines of the trace a script that fails prints.
const LAST_LINES: usize = 60;

/// Runs `steps` in a world of their own.
#[track_caller]
pub fn script<T: Send + 'static>(setup: Setup, steps: impl FnOnce(&Simulation) -> T + Send + 'static) -> T {
    let outcome = simulate(setup, |simulation| {
        let _trace = TraceOnPanic(simulation);
        let result = steps(simulation);
        simulation.wait(POLL);
        result
    });
    match outcome {
        Ok(result) => result,
        Err(error) => panic!("{error:#}"),
    }
}

struct TraceOnPanic<'a>(&'a Simulation);

impl Drop for TraceOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0.world.with(|world| world.trace.tail(LAST_LINES)));
        }
    }
}

/// Acting.
impl Simulation {
    #[track_caller]
    pub fn act(&self, mut action: Action) {
        if let Some((kind, target)) = action.target() {
            assert!(
                self.world.with(|world| world.auditor.resolve(kind, target)),
                "no {kind:?} is {target:?}"
            );
        }
        self.user.act(&action);
    }

    /// Creates each object, or replaces its spec.
    pub fn apply(&self, objects: impl IntoIterator<Item = Value>) {
        objects.into_iter().for_each(|object| self.act(Action::Apply(object)));
    }

    /// A merge patch, which may also change the status.
    #[track_caller]
    pub fn patch(&self, kind: Kind, name: &str, patch: Value) {
        self.act(Action::Patch(kind, name.into(), patch));
    }

    #[track_caller]
    pub fn delete(&self, kind: Kind, name: &str) {
        self.act(Action::Delete(kind, name.into()));
    }

    #[track_caller]
    pub fn scale(&self, deployment: &str, replicas: usize) {
        self.patch(Kind::Deployment, deployment, json!({"spec": {"replicas": replicas}}));
    }

    /// Changes the Azure emulator. The auditor makes no allowance for this, as it does after [`Self::begin`].
    pub fn inject(&self, fault: tenon_sandbox::Fault) {
        self.act(Action::Azure(fault));
    }

    /// Begins a fault that lasts until [`Self::heal`].
    pub fn begin(&self, fault: Fault) {
        self.user.begin(&fault, Timestamp::MAX);
    }

    pub fn heal(&self) {
        self.user.end_faults(Timestamp::MAX);
    }

    /// Starts a new process with these flags of `tenon run`, in place of any that runs.
    #[track_caller]
    pub fn start_controller(&self, flags: &[&str]) {
        self.stop_controller();
        let flags: Vec<_> = flags.iter().map(|flag| (*flag).to_owned()).collect();
        self.start_replicas(&flags).expect("the flags are those of `tenon run`");
        self.world.with(|world| world.auditor.saw_start(flags));
    }

    /// Stops the auditor from checking a promise, for a script that does what the auditor does not know of.
    pub fn waive_promise(&self, promise: u8) {
        self.world.with(|world| world.auditor.waive(promise));
    }

    /// Calls `observer` now, and after each change to any object.
    pub fn observe(&self, mut observer: impl FnMut(&Objects) + Send + 'static) {
        self.world.with(|world| {
            observer(world.auditor.objects());
            world.observers.push(Box::new(observer));
        });
    }
}

/// Waiting.
impl Simulation {
    #[track_caller]
    fn expect_no_breach(&self, audited: Result<(), Breach>) {
        if let Err(breach) = audited {
            panic!("{breach}\n{}", self.world.with(|world| world.trace.timeline(&breach.subjects)));
        }
    }

    #[track_caller]
    pub fn wait(&self, time: Duration) {
        self.expect_no_breach(self.advance(time));
    }

    /// Waits until all work is done, nothing is left over, and the controller has written nothing for `quiet`.
    #[track_caller]
    pub fn settle(&self, quiet: Duration) {
        self.expect_no_breach(self.advance_to_rest(quiet));
    }

    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let end = now() + PATIENCE;
        loop {
            if let Some(found) = probe() {
                return found;
            }
            assert!(now() < end, "gave up waiting for {what}");
            self.wait(POLL);
        }
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        self.wait_for(what, || holds().then_some(()));
    }

    /// Returns the first such event, which may have come before this call.
    #[track_caller]
    pub fn wait_for_event(&self, filter: EventFilter) -> Event {
        self.wait_for(&format!("{filter:?}"), || self.events(&filter).into_iter().next())
    }

    /// Waits until a condition of an object has this status and reason, and returns the condition.
    #[track_caller]
    pub fn wait_for_condition(&self, kind: Kind, name: &str, wanted: (&str, &str, &str)) -> Value {
        let (condition, status, reason) = wanted;
        self.wait_for(&format!("{wanted:?} on {name}"), || {
            let found = self.get(kind, name)?.condition(condition).cloned();
            found.filter(|it| it["status"] == status && it["reason"] == reason)
        })
    }

    /// Waits until an app has exactly `count` pods, all Ready and none being deleted.
    #[track_caller]
    pub fn wait_for_pods(&self, app: &str, count: usize) -> Vec<Arc<Object>> {
        self.wait_for(&format!("{count} ready pods of {app}"), || all_ready(self.pods(app), count))
    }

    /// Waits until there are exactly `count` claims, all Ready and none being deleted.
    #[track_caller]
    pub fn wait_for_claims(&self, count: usize) -> Vec<Arc<Object>> {
        self.wait_for(&format!("{count} ready claims"), || all_ready(self.all(Kind::NodeClaim), count))
    }

    #[track_caller]
    pub fn wait_until_gone(&self, kind: Kind, name: &str) {
        self.wait_until(&format!("{kind:?} {name} to go"), || self.get(kind, name).is_none());
    }

    /// Waits until no claim, Node, VM, NIC or disk of Tenon's is left.
    #[track_caller]
    pub fn wait_until_empty(&self) {
        self.wait_until("everything to be removed", || {
            self.all(Kind::NodeClaim).is_empty()
                && self.all(Kind::Node).is_empty()
                && self.resources().is_empty()
        });
    }
}

fn all_ready(objects: Vec<Arc<Object>>, count: usize) -> Option<Vec<Arc<Object>>> {
    let is_ready = objects.len() == count && objects.iter().all(|it| it.is_ready && it.deleted_at.is_none());
    is_ready.then_some(objects)
}

/// Reading. Lists leave out what every simulated cluster has that is not Tenon's.
impl Simulation {
    pub fn get(&self, kind: Kind, name: &str) -> Option<Arc<Object>> {
        self.world.with(|world| world.store.get(kind, name).cloned())
    }

    pub fn all(&self, kind: Kind) -> Vec<Arc<Object>> {
        self.world
            .with(|world| world.store.all(kind).filter(|it| !it.name.contains(THEIRS)).cloned().collect())
    }

    /// The pods with the label `app=<app>`.
    pub fn pods(&self, app: &str) -> Vec<Arc<Object>> {
        let is_for_their_node = |pod: &Object| pod.annotation("node") == Some(THEIRS);
        let pods = self.all(Kind::Pod).into_iter();
        pods.filter(|pod| pod.label("app") == Some(app) && !is_for_their_node(pod)).collect()
    }

    /// Oldest first.
    pub fn events(&self, filter: &EventFilter) -> Vec<Event> {
        self.world.with(|world| world.trace.events.iter().filter(|it| filter.matches(it)).cloned().collect())
    }

    /// The controller's writes to Kubernetes and Azure, other than events and Leases, oldest first.
    pub fn writes(&self) -> Vec<LoggedRequest> {
        self.world.with(|world| world.trace.writes.clone())
    }

    /// Reads included.
    pub fn azure_requests(&self) -> Vec<LoggedRequest> {
        self.azure.emulator.requests()
    }

    /// The lines that the controller has logged as errors.
    pub fn logged_errors(&self) -> Vec<String> {
        self.world.with(|world| world.trace.errors.clone())
    }

    /// Whether the run has been in one of the states that `hack/sim --coverage` lists.
    pub fn has_reached(&self, state: &str) -> bool {
        self.world.with(|world| world.trace.reached.contains(state))
    }

    pub fn resources(&self) -> Resources {
        let mut resources = self.azure.emulator.resources();
        resources.vms.retain(|vm| !vm.name.contains(THEIRS));
        resources.nics.retain(|nic| !nic.name.contains(THEIRS));
        resources.disks.retain(|disk| !disk.name.contains(THEIRS));
        resources
    }

    pub fn outcome(&self) -> Outcome {
        let resources = self.azure.emulator.resources();
        self.world.with(|world| world.auditor.outcome(&resources))
    }

    pub fn vms_bought(&self) -> usize {
        self.outcome().vms_bought
    }
}
