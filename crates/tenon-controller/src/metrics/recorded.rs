//! Counts and durations of what has happened, with one function for each kind of happening.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, histogram::Histogram},
    registry::Registry,
};
use tenon_api::{
    Conditions, NodeClaim, NodePool,
    names::{annotation, condition, label},
};
use tenon_cloud::CloudError;
use tenon_planner::disruption::Mark;
use tokio::time::Instant;

use super::{
    Page,
    conditions::State,
    families::{Builder, Labelled},
    page::seconds_since,
    summary::Summary,
};
use crate::{Context, index::NodeInfo};

pub struct Recorded {
    pub(super) disruption: super::disruption::Counts,
    claims_created: Labelled<Counter, 3>,
    claims_disrupted: Labelled<Counter, 3>,
    claims_terminated: Labelled<Counter, 3>,
    claim_termination: Labelled<Histogram, 1>,
    instance_termination: Labelled<Histogram, 1>,
    nodes_created: Labelled<Counter, 2>,
    nodes_terminated: Labelled<Counter, 2>,
    node_termination: Mutex<BTreeMap<String, Summary>>,
    pod_startup: Mutex<Summary>,
    scheduling: Labelled<Histogram, 1>,
    cloud_calls: Labelled<Histogram, 3>,
    cloud_errors: Labelled<Counter, 4>,
    reconcile_errors: Labelled<Counter, 1>,
    pools: Lives,
    claims: Lives,
    nodes: Lives,
    registry: Registry,
}

impl Recorded {
    pub fn new() -> Self {
        let mut add = Builder::default();
        Self {
            disruption: super::disruption::Counts::new(&mut add),
            claims_created: add.counter(
                "karpenter_nodeclaims_created",
                "Claims that Tenon created",
                ["reason", "nodepool", "min_values_relaxed"],
            ),
            claims_disrupted: add.counter(
                "karpenter_nodeclaims_disrupted",
                "Claims that Tenon chose to delete",
                ["reason", "nodepool", "capacity_type"],
            ),
            claims_terminated: add.counter(
                "karpenter_nodeclaims_terminated",
                "Claims that are gone with their VM",
                ["nodepool", "capacity_type", "zone"],
            ),
            claim_termination: add.histogram(
                "karpenter_nodeclaims_termination_duration_seconds",
                "From a claim's deletion until it is gone",
                ["nodepool"],
            ),
            instance_termination: add.histogram(
                "karpenter_nodeclaims_instance_termination_duration_seconds",
                "From a VM's deletion until it is gone",
                ["nodepool"],
            ),
            nodes_created: add.counter("karpenter_nodes_created", "Nodes that joined", ["nodepool", "zone"]),
            nodes_terminated: add.counter(
                "karpenter_nodes_terminated",
                "Nodes that were released",
                ["nodepool", "zone"],
            ),
            node_termination: Mutex::default(),
            pod_startup: Mutex::default(),
            scheduling: add.histogram(
                "karpenter_scheduler_scheduling_duration_seconds",
                "The time to plan for a batch of pods",
                ["controller"],
            ),
            cloud_calls: add.histogram(
                "karpenter_cloudprovider_duration_seconds",
                "The time of a call to the cloud provider",
                ["controller", "method", "provider"],
            ),
            cloud_errors: add.counter(
                "karpenter_cloudprovider_errors",
                "Calls to the cloud provider that failed",
                ["controller", "method", "provider", "error"],
            ),
            reconcile_errors: add.counter(
                "tenon_reconcile_errors",
                "Work that failed and is retried",
                ["controller"],
            ),
            pools: Lives::new(&mut add, "nodepool"),
            claims: Lives::new(&mut add, "nodeclaim"),
            nodes: Lives::new(&mut add, "node"),
            registry: add.0,
        }
    }
}

/// The changes that the objects of one kind go through.
struct Lives {
    transitions: Labelled<Counter, 3>,
    stays: Labelled<Histogram, 2>,
    termination: Labelled<Histogram, 0>,
}

impl Lives {
    fn new(add: &mut Builder, kind: &str) -> Self {
        let name = |suffix| format!("operator_{kind}_{suffix}");
        Self {
            transitions: add.counter(
                &name("status_condition_transitions"),
                "Changes to a status",
                ["type", "status", "reason"],
            ),
            stays: add.histogram(
                &name("status_condition_transition_seconds"),
                "How long a status lasted",
                ["type", "status"],
            ),
            termination: add.histogram(
                &name("termination_duration_seconds"),
                "From an object's deletion until it is gone",
                [],
            ),
        }
    }

    fn changed(&self, old: &[State], new: &[State]) {
        for now in new {
            let before = old.iter().find(|before| before.kind == now.kind);
            if before.is_some_and(|before| before.status == now.status) {
                continue;
            }
            self.transitions.with([now.kind, now.status, now.reason]).inc();
            if let Some(State { kind, status, since: Some(since), .. }) = before {
                self.stays.with([kind, status]).observe(seconds_since(*since));
            }
        }
    }
}

impl Recorded {
    pub(super) fn write(&self, out: &mut impl fmt::Write) -> fmt::Result {
        prometheus_text::encode(out, &self.registry)?;
        let page = &mut Page::new(out);
        let (startup, termination) = (self.pod_startup.lock().clone(), self.node_termination.lock().clone());
        page.family(
            "summary",
            "karpenter_pods_startup_duration_seconds",
            "From a pod's creation until it runs",
        )?;
        startup.write(page, &[])?;
        page.family(
            "summary",
            "karpenter_nodes_termination_duration_seconds",
            "From a Node's deletion until it is gone",
        )?;
        termination.iter().try_for_each(|(pool, summary)| summary.write(page, &[("nodepool", pool)]))
    }

    /// Serves a zero, without which Prometheus would miss the first error.
    pub fn controller_started(&self, controller: &str) {
        self.reconcile_errors.with([controller]);
    }

    pub fn reconcile_failed(&self, controller: &str) {
        self.reconcile_errors.with([controller]).inc();
    }

    pub fn planned(&self, started: Instant) {
        self.scheduling.with(["provisioner"]).observe(started.elapsed().as_secs_f64());
    }

    pub fn claim_created(&self, context: &Context, claim: &NodeClaim) {
        let mark = claim.plan().replaces.iter().find_map(|name| Mark::on(&*context.claim(name)?));
        // Past its replacements, a disruption only leaves pods that are provisioned for like any others.
        let cause = mark.filter(|mark| mark.replacements.is_none());
        let reason = cause.map_or("provisioned", |mark| super::disruption::reason_label(mark.reason));
        let relaxed = claim.annotation(annotation::MIN_VALUES_RELAXED).unwrap_or("false");
        self.claims_created.with([reason, claim.pool().unwrap_or_default(), relaxed]).inc();
    }

    /// `reason` is in CamelCase, as in events.
    pub fn claim_disrupted(&self, claim: &NodeClaim, reason: &str) {
        let [pool, capacity_type, _] = placement(claim);
        let mut snake_case = String::new();
        for letter in reason.chars() {
            snake_case.extend((letter.is_ascii_uppercase() && !snake_case.is_empty()).then_some('_'));
            snake_case.push(letter.to_ascii_lowercase());
        }
        self.claims_disrupted.with([&snake_case, pool, capacity_type]).inc();
    }

    pub fn claim_terminated(&self, claim: &NodeClaim) {
        let labels @ [pool, ..] = placement(claim);
        self.claims_terminated.with(labels).inc();
        let took = claim.deleted_at().map_or(0.0, seconds_since);
        self.claim_termination.with([pool]).observe(took);
        self.claims.termination.with([]).observe(took);
        let deleting = claim.conditions().true_since(condition::INSTANCE_TERMINATING);
        self.instance_termination.with([pool]).observe(deleting.map_or(0.0, seconds_since));
    }

    pub fn claim_changed(&self, old: &Conditions, new: &Conditions) {
        self.claims.changed(&State::all(old), &State::all(new));
    }

    pub fn pool_changed(&self, old: &Conditions, new: &Conditions) {
        self.pools.changed(&State::all(old), &State::all(new));
    }

    /// Only a deletion in the foreground takes any time.
    pub fn pool_removed(&self, pool: &NodePool) {
        let took = pool.metadata.deletion_timestamp.as_ref().map_or(0.0, |time| seconds_since(time.0));
        self.pools.termination.with([]).observe(took);
    }

    pub fn node_created(&self, claim: &NodeClaim) {
        let [pool, _, zone] = placement(claim);
        self.nodes_created.with([pool, zone]).inc();
    }

    pub fn node_changed(&self, old: &NodeInfo, new: &NodeInfo) {
        self.nodes.changed(&State::of_node(old), &State::of_node(new));
    }

    pub fn node_terminated(&self, node: &NodeInfo) {
        let labels @ [pool, _] =
            [label::NODE_POOL, label::ZONE].map(|key| node.label(key).unwrap_or_default());
        self.nodes_terminated.with(labels).inc();
        let took = node.deleted_at.map_or(0.0, seconds_since);
        self.node_termination.lock().entry(pool.to_owned()).or_default().observe(took);
        self.nodes.termination.with([]).observe(took);
    }

    pub fn pod_started(&self, created_at: Timestamp) {
        self.pod_startup.lock().observe(seconds_since(created_at));
    }
}

impl Context {
    /// Times a call to the cloud provider, and counts its failure.
    pub(crate) async fn metered<T>(
        &self,
        controller: &str,
        method: &str,
        call: impl Future<Output = Result<T, CloudError>>,
    ) -> Result<T, CloudError> {
        let (started, provider) = (Instant::now(), self.cloud.name());
        let outcome = call.await;
        if !matches!(outcome, Err(CloudError::Blocked(_))) {
            self.metrics
                .cloud_calls
                .with([controller, method, provider])
                .observe(started.elapsed().as_secs_f64());
            if let Err(error) = &outcome {
                self.metrics.cloud_errors.with([controller, method, provider, error.kind()]).inc();
            }
        }
        outcome
    }
}

fn placement(claim: &NodeClaim) -> [&str; 3] {
    [label::NODE_POOL, label::CAPACITY_TYPE, label::ZONE].map(|key| claim.label(key).unwrap_or_default())
}
