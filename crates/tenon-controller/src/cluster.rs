//! What controllers read: the index, together with what the cloud provider knows. Nothing here sends a request.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use parking_lot::{Mutex, RecursiveRwLockReadGuard};
use tenon_api::{
    Choice, CloudStatus, Labels, LaunchHistory, NodeClaim, NodeClassRef, NodePool, Record,
    validation::Problem,
};
use tenon_cloud::{ClassState, Classes, Cloud, Market};
use tenon_planner::{
    Catalog, Pod, Quota, Snapshot,
    disruption::{DemandHistory, Trend},
    overlay::Overlaid,
};
use tenon_state::{Index, SnapshotInputs};
use tokio::sync::watch;

use crate::{brake::Brake, findings::Findings, ownership::Ownership, settings::Settings, store::Store};

pub struct Cluster {
    pub store: Arc<Store>,
    pub ownership: Ownership,
    pub classes: Arc<dyn Classes>,
    pub market: Arc<dyn Market>,
    pub findings: Findings,
    cloud_changes: watch::Receiver<()>,
    settings: Arc<Settings>,
    /// By pool: the launch histories that the API server has refused to store.
    unstored_histories: Mutex<HashMap<String, LaunchHistory>>,
    demand: Mutex<DemandHistory>,
}

impl Cluster {
    pub fn new(store: Arc<Store>, ownership: Ownership, cloud: &Cloud, settings: Arc<Settings>) -> Self {
        Self {
            store,
            ownership,
            classes: cloud.classes.clone(),
            market: cloud.market.clone(),
            findings: Findings::default(),
            cloud_changes: cloud.changes.clone(),
            settings,
            unstored_histories: Mutex::default(),
            demand: Mutex::default(),
        }
    }

    pub fn index(&self) -> RecursiveRwLockReadGuard<'_, Index> {
        self.store.index()
    }

    /// Fires when a class, a catalog or a quota may have changed since this call.
    pub fn cloud_changes(&self) -> watch::Receiver<()> {
        let mut changes = self.cloud_changes.clone();
        changes.mark_unchanged();
        changes
    }

    /// The claim, if it exists and is Tenon's.
    pub fn claim(&self, name: &str) -> Option<Arc<NodeClaim>> {
        self.index().claim(name).filter(|claim| self.manages(claim.class())).cloned()
    }

    /// The pool, if it exists and is Tenon's.
    pub fn pool(&self, name: &str) -> Option<Arc<NodePool>> {
        self.index().pool(name).filter(|pool| self.manages(pool.class())).cloned()
    }

    pub fn pool_of(&self, claim: &NodeClaim) -> Option<Arc<NodePool>> {
        self.pool(claim.pool()?)
    }

    pub fn snapshot(&self) -> Snapshot {
        tenon_state::snapshot(&self.index(), self, tenon_runtime::now())
    }

    /// Adds to the history that later snapshots take their pools' trends from.
    pub fn observe_demand(&self, snapshot: &Snapshot) {
        self.demand.lock().observe(snapshot, tenon_runtime::now());
    }

    /// Whether the class has been checked and its sizes are known.
    pub fn knows_class(&self, class: &NodeClassRef) -> bool {
        self.classes.state(class) != ClassState::Unknown && self.market.catalog(class).is_some()
    }

    pub fn overlaid(&self) -> Arc<Overlaid> {
        tenon_state::overlaid(&self.index(), self)
    }

    /// The catalog of the claim's class, under the overlays of its pool.
    pub fn overlaid_catalog(&self, claim: &NodeClaim) -> Option<Arc<Catalog>> {
        let pool = self.pool_of(claim).filter(|pool| pool.class() == claim.class());
        let overlaid = pool.and_then(|pool| self.overlaid().catalogs.get(pool.name()).cloned());
        overlaid.or_else(|| self.market.catalog(claim.class()))
    }

    /// What the offering costs in this pool. A snapshot's catalogs add the risk of eviction to that.
    pub fn price(&self, pool: &NodePool, choice: &Choice) -> Option<f64> {
        let catalog = self
            .overlaid()
            .catalogs
            .get(pool.name())
            .cloned()
            .or_else(|| self.market.catalog(pool.class()))?;
        catalog.find(choice)?.1.price
    }

    /// What the cloud, or a feature gate, refuses in a pool.
    pub fn pool_problems(&self, pool: &NodePool) -> Vec<Problem> {
        let mut problems = self.classes.pool_problems(pool);
        if pool.is_static() && !self.settings.feature_gates.static_capacity {
            problems.push(Problem::new("spec.replicas", "needs --feature-gates StaticCapacity=true"));
        }
        problems
    }

    pub fn brake(&self, pool: &NodePool, now: Timestamp) -> Brake {
        let unstored = self.unstored_histories.lock().get(pool.name()).cloned();
        // An unreadable history counts as none. It only slows launches, and the next failure starts a new one.
        let history = unstored.or_else(|| LaunchHistory::read(&pool.metadata).valid());
        Brake::new(history, pool, &self.classes.state(pool.class()), self.settings.launch_backoff, now)
    }

    /// Keeps a history in memory in place of the pool's annotation or, with `None`, stops doing so.
    pub fn set_unstored_history(&self, pool: &str, history: Option<LaunchHistory>) {
        let mut histories = self.unstored_histories.lock();
        match history {
            Some(history) => histories.insert(pool.to_owned(), history),
            None => histories.remove(pool),
        };
    }
}

impl SnapshotInputs for Cluster {
    fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>> {
        self.market.catalog(class)
    }

    fn manages(&self, class: &NodeClassRef) -> bool {
        self.ownership.manages(class)
    }

    fn is_in_scope(&self, pod: &Pod, namespace_labels: &Labels) -> bool {
        self.settings.pod_selector.matches(&pod.shape.labels)
            && self.settings.pod_namespace_selector.matches(namespace_labels)
    }

    fn why_not_ready(&self, pool: &NodePool) -> Option<String> {
        let class = pool.class();
        if self.ownership.only_observes(class) {
            return tenon_state::why_not_ready(pool);
        }
        let of_class = self.classes.state(class).problem().map(|it| format!("its class {} {it}", class.name));
        of_class
            .or_else(|| self.pool_problems(pool).first().map(|problem| format!("it is not valid: {problem}")))
    }

    fn why_backing_off(&self, pool: &NodePool, now: Timestamp) -> Option<String> {
        self.brake(pool, now).why_backing_off(now)
    }

    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota {
        self.market.quota(unlaunched)
    }

    fn cloud_status(&self) -> Arc<CloudStatus> {
        self.market.status()
    }

    fn trend(&self, pool: &str, now: Timestamp) -> Option<Trend> {
        self.demand.lock().trend(pool, now)
    }

    fn spend_cap(&self) -> Option<f64> {
        self.settings.max_hourly_spend
    }
}
