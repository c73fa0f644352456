//! Counts and durations of what has happened, with one method for each.

use std::{collections::BTreeMap, fmt, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, histogram::Histogram},
    registry::Registry,
};
use tenon_api::{
    Conditions, DisruptionReason, NodeClaim, NodePool,
    names::{annotation, condition, label},
};
use tenon_state::NodeInfo;

use super::{
    condition::ConditionState,
    disruption::{DisruptionMetrics, reason_label},
    families::{Builder, Labelled},
    page::{Page, seconds_since},
    summary::Summary,
};

pub struct Metrics {
    pub disruption: DisruptionMetrics,
    claims_created: Labelled<Counter, 3>,
    claims_disrupted: Labelled<Counter, 3>,
    claims_terminated: Labelled<Counter, 3>,
    interruptions: Labelled<Counter, 4>,
    claim_termination: Labelled<Histogram, 1>,
    instance_termination: Labelled<Histogram, 1>,
    nodes_created: Labelled<Counter, 2>,
    nodes_terminated: Labelled<Counter, 2>,
    node_termination: Mutex<BTreeMap<String, Summary>>,
    pod_startup: Mutex<Summary>,
    scheduling: Labelled<Histogram, 1>,
    cloud_calls: Labelled<Histogram, 3>,
    cloud_errors: Labelled<Counter, 4>,

    pools: KindMetrics,
    claims: KindMetrics,
    nodes: KindMetrics,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> Self {
        let mut add = Builder::default();
        Self {
            disruption: DisruptionMetrics::new(&mut add),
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
            interruptions: add.counter(
                "tenon_interruptions",
                "Notices that Tenon acted on, and spot VMs that went without one",
                ["kind", "nodepool", "instance_type", "zone"],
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

            pools: KindMetrics::new(&mut add, "nodepool"),
            claims: KindMetrics::new(&mut add, "nodeclaim"),
            nodes: KindMetrics::new(&mut add, "node"),
            registry: add.0,
        }
    }
}

/// The changes that the objects of one kind go through.
struct KindMetrics {
    transitions: Labelled<Counter, 3>,
    durations: Labelled<Histogram, 2>,
    termination: Labelled<Histogram, 0>,
}

impl KindMetrics {
    fn new(add: &mut Builder, kind: &str) -> Self {
        let name = |suffix| format!("operator_{kind}_{suffix}");
        Self {
            transitions: add.counter(
                &name("status_condition_transitions"),
                "Changes to a status",
                ["type", "status", "reason"],
            ),
            durations: add.histogram(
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

    fn changed(&self, old: &[ConditionState], new: &[ConditionState]) {
        for now in new {
            let before = old.iter().find(|before| before.kind == now.kind);
            if before.is_some_and(|before| before.status == now.status) {
                continue;
            }
            self.transitions.with([now.kind, now.status, now.reason]).inc();
            if let Some(ConditionState { kind, status, since: Some(since), .. }) = before {
                self.durations.with([kind, status]).observe(seconds_since(*since));
            }
        }
    }
}

impl Metrics {
    pub fn write(&self, out: &mut impl fmt::Write) -> fmt::Result {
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

    pub fn planned(&self, took: Duration) {
        self.scheduling.with(["provisioner"]).observe(took.as_secs_f64());
    }

    pub fn cloud_called(
        &self,
        labels @ [controller, method, provider]: [&str; 3],
        took: Duration,
        error: Option<&str>,
    ) {
        self.cloud_calls.with(labels).observe(took.as_secs_f64());
        if let Some(error) = error {
            self.cloud_errors.with([controller, method, provider, error]).inc();
        }
    }

    /// `disruption` is set for the replacement of a disrupted node.
    pub fn claim_created(&self, claim: &NodeClaim, disruption: Option<DisruptionReason>) {
        let reason = disruption.map_or("provisioned", reason_label);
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

    pub fn interrupted(&self, claim: &NodeClaim, kind: &str) {
        let [pool, _, zone] = placement(claim);
        self.interruptions
            .with([kind, pool, claim.label(label::INSTANCE_TYPE).unwrap_or_default(), zone])
            .inc();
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
        self.claims.changed(&ConditionState::all(old), &ConditionState::all(new));
    }

    pub fn pool_changed(&self, old: &Conditions, new: &Conditions) {
        self.pools.changed(&ConditionState::all(old), &ConditionState::all(new));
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
        self.nodes.changed(&ConditionState::of_node(old), &ConditionState::of_node(new));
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

fn placement(claim: &NodeClaim) -> [&str; 3] {
    [label::NODE_POOL, label::CAPACITY_TYPE, label::ZONE].map(|key| claim.label(key).unwrap_or_default())
}
