//! What the controllers share.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use parking_lot::{Mutex, RecursiveRwLock, RecursiveRwLockReadGuard, RwLock};
use tenon_api::{
    NodeClaim, NodeClassRef, NodePool, Status,
    names::{
        annotation,
        condition::{INSTANCE_TERMINATING, READY},
    },
    validation::Problem,
};
use tenon_cloud::{ClassState, CloudProvider, WriteGate};
use tenon_planner::{Catalog, Options, Pod, Snapshot, Stage, disruption::Limit, launch::Headroom};
use tokio::sync::Notify;

use crate::{
    Error, Settings,
    api::{Client, HELD_BACK},
    brake::Brake,
    events::Recorder,
    index::{Change, Index, Transition, View},
    metrics::Recorded,
};

type Subscriber = Box<dyn Fn(&Change) + Send + Sync>;

pub struct Context {
    pub settings: Settings,
    pub planner: Options,
    pub cloud: Arc<dyn CloudProvider>,
    pub gate: WriteGate,
    pub client: Client,
    pub events: Recorder,
    pub(crate) metrics: Recorded,
    pub(crate) started_at: Timestamp,
    /// Held from taking a snapshot to writing the claims planned on it, so that no room is spent twice.
    pub planning: tokio::sync::Mutex<()>,
    /// Claims whose machine is being created. Deleting one now could miss it.
    pub(crate) launching: Mutex<HashSet<String>>,
    /// The leaving claims whose pods provisioning's last pass has found room for, or tried to.
    pub(crate) provided_for: Mutex<HashSet<String>>,
    /// Makes the pools' brakes take turns, or a burst would spend its time on conflicts.
    pub(crate) recording: tokio::sync::Mutex<()>,
    /// The brakes that the API server has refused to store, by pool.
    pub(crate) unstored_brakes: Mutex<HashMap<String, Brake>>,
    index: RecursiveRwLock<Index>,
    subscribers: RwLock<Vec<Subscriber>>,
}

impl Context {
    /// `client` must not retry by itself: it would sit on a refused eviction for minutes.
    pub fn new(
        settings: Settings,
        planner: Options,
        client: kube::Client,
        cloud: Arc<dyn CloudProvider>,
        gate: WriteGate,
    ) -> Arc<Self> {
        Arc::new(Self {
            client: Client::new(client, gate.clone(), &settings),
            settings,
            planner,
            cloud,
            gate,
            events: Recorder::default(),
            metrics: Recorded::new(),
            started_at: tenon_runtime::now(),
            planning: tokio::sync::Mutex::default(),
            launching: Mutex::default(),
            provided_for: Mutex::default(),
            recording: tokio::sync::Mutex::default(),
            unstored_brakes: Mutex::default(),
            index: RecursiveRwLock::default(),
            subscribers: RwLock::default(),
        })
    }

    /// Take what is needed and let go: the watches wait for this guard.
    pub fn index(&self) -> RecursiveRwLockReadGuard<'_, Index> {
        self.index.read()
    }

    /// Changes the index, and tells the subscribers.
    pub fn update<T>(&self, change: impl FnOnce(&mut Index) -> T) -> T {
        let (result, changes, transitions) = {
            let mut index = self.index.write();
            let result = change(&mut index);
            self.gate.set_pause(index.pause());
            (result, index.take_changes(), index.take_transitions())
        };
        // A standby's watches see the same transitions, and must not count them.
        for transition in transitions.into_iter().filter(|_| self.gate.is_leading()) {
            match transition {
                Transition::PoolRemoved(pool) if self.manages(pool.class()) => {
                    self.metrics.pool_removed(&pool)
                }
                Transition::PoolRemoved(_) => {}
                Transition::NodeConditions { old, new } => self.metrics.node_changed(&old, &new),
                Transition::PodStarted { created_at } => self.metrics.pod_started(created_at),
            }
        }
        for subscriber in self.subscribers.read().iter() {
            changes.iter().for_each(subscriber);
        }
        result
    }

    /// Logs and counts a failure of `controller`, on the object `name` if there is one.
    pub(crate) fn report(&self, controller: &str, name: Option<&str>, error: &Error) {
        if !matches!(error, Error::Blocked(_)) && error.code() != Some(HELD_BACK) {
            tracing::error!(controller, name, %error, "reconcile failed");
            self.metrics.reconcile_failed(controller);
        }
    }

    /// `subscriber` runs on the watch's task, so it should only wake something.
    pub fn subscribe(&self, subscriber: impl Fn(&Change) + Send + Sync + 'static) {
        self.subscribers.write().push(Box::new(subscriber));
    }

    /// Notified of each change that `matters`.
    pub(crate) fn waker(&self, matters: fn(&Change) -> bool) -> Arc<Notify> {
        let waker = Arc::new(Notify::new());
        let subscriber = waker.clone();
        self.subscribe(move |change| {
            if matters(change) {
                subscriber.notify_one();
            }
        });
        waker
    }

    /// The label that marks a Node as Tenon's.
    pub(crate) fn node_marker(&self) -> String {
        let class = self.cloud.class_kind();
        NodeClassRef::new(class.group, class.kind, "").label_key()
    }

    /// An observer writes nothing, so it may treat another provisioner's pools as its own.
    pub fn manages(&self, class: &NodeClassRef) -> bool {
        self.cloud.class_kind().matches(class) || self.only_observes(class)
    }

    pub(crate) fn only_observes(&self, class: &NodeClassRef) -> bool {
        self.settings.observe && self.cloud.observes(class)
    }

    /// The claim, if it exists and is Tenon's.
    pub fn claim(&self, name: &str) -> Option<Arc<NodeClaim>> {
        self.index().claim(name).filter(|claim| self.manages(claim.class())).cloned()
    }

    /// The pool, if it exists and is Tenon's.
    pub fn pool(&self, name: &str) -> Option<Arc<NodePool>> {
        self.index().pool(name).filter(|pool| self.manages(pool.class())).cloned()
    }

    pub fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>> {
        if self.only_observes(class) {
            self.cloud.foreign_catalog(class)
        } else {
            self.cloud.catalog(&class.name)
        }
    }

    /// Whether the class has been checked and its sizes are known.
    pub(crate) fn knows_class(&self, class: &NodeClassRef) -> bool {
        self.cloud.class_state(&class.name) != ClassState::Unknown && self.catalog(class).is_some()
    }

    /// Whether it is for Tenon to buy a node for this pod.
    pub fn is_in_scope(&self, index: &Index, pod: &Pod) -> bool {
        let namespace = index.namespace_labels(&pod.shape.namespace);
        self.settings.pod_selector.matches(&pod.shape.labels)
            && self.settings.pod_namespace_selector.matches(namespace.unwrap_or(&Default::default()))
    }

    /// The cluster now, with the cloud's quota, the spending cap, and each pool's reason not to launch.
    pub fn snapshot(&self) -> Snapshot {
        let (manages, catalog) = (|class: &_| self.manages(class), |class: &_| self.catalog(class));
        let mut snapshot = {
            let index = self.index();
            let mut snapshot =
                index.snapshot(&View { manages: &manages, catalog: &catalog, now: tenon_runtime::now() });
            snapshot.pending.retain(|pod| self.is_in_scope(&index, pod));
            snapshot.spare.retain(|pod| self.is_in_scope(&index, pod));
            snapshot
        };
        for pool in &mut snapshot.pools {
            let backing_off = Brake::of(self, &pool.object).why_waiting(self.settings.launch_backoff);
            pool.blocked = self.why_blocked(&pool.object).or(backing_off.clone()).or(pool.blocked.take());
            pool.holds.extend(
                backing_off.map(|cause| Limit::BackingOff { pool: pool.object.name().to_owned(), cause }),
            );
        }
        self.add_allowances(&mut snapshot);
        snapshot
    }

    /// What one more node of a pool may take beside the snapshot's nodes.
    pub(crate) fn headroom(&self, snapshot: &mut Snapshot, pool: Option<&str>) -> Headroom {
        self.add_allowances(snapshot);
        let pool = pool.and_then(|name| snapshot.pool(name));
        let limits = pool.map(|pool| Headroom::under_limits(&pool.object, &snapshot.usage(pool.name())));
        Headroom {
            limits: limits.unwrap_or_default(),
            quota: snapshot.quota.clone(),
            spend: snapshot.spend_left,
        }
    }

    /// Sets the quota and spend that are left beside the snapshot's nodes.
    pub fn add_allowances(&self, snapshot: &mut Snapshot) {
        let unlaunched = snapshot.nodes.iter().filter(|node| node.stage == Stage::Planned);
        let choices: Vec<_> =
            unlaunched.filter_map(|node| Some((node.name.as_str(), node.choice()?))).collect();
        snapshot.quota =
            self.cloud.quota(&choices.iter().map(|(name, choice)| (*name, choice)).collect::<Vec<_>>());
        // A drain can last for ever, and is billed. Only a node that is being replaced lends its price.
        let is_billed = |claim: &NodeClaim| {
            claim.annotation(annotation::DISRUPTION).is_none()
                && !claim.conditions().is_true(INSTANCE_TERMINATING)
        };
        let billed = snapshot.nodes.iter().filter(|node| node.claim.as_deref().is_some_and(is_billed));
        let spent: f64 = billed.filter_map(|node| node.price).sum();
        snapshot.spend_left = self.settings.max_hourly_spend.map(|cap| (cap - spent).max(0.0));
    }

    /// What the cloud, or a feature gate, refuses in a pool.
    pub(crate) fn pool_problems(&self, pool: &NodePool) -> Vec<Problem> {
        let mut problems = self.cloud.pool_problems(pool);
        if pool.is_static() && !self.settings.feature_gates.static_capacity {
            problems.push(Problem::new("spec.replicas", "needs --feature-gates StaticCapacity=true"));
        }
        problems
    }

    fn why_blocked(&self, pool: &NodePool) -> Option<String> {
        if self.only_observes(pool.class()) {
            let unready = pool.conditions().get(READY).filter(|ready| ready.status == Status::False);
            return unready.map(|ready| format!("it is not ready: {}", ready.message));
        }
        let class = &pool.class().name;
        let of_class = self.cloud.class_state(class).problem().map(|it| format!("its class {class} {it}"));
        of_class
            .or_else(|| self.pool_problems(pool).first().map(|problem| format!("it is not valid: {problem}")))
    }
}
