//! What the scripts share.

pub use std::time::Duration;
use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
pub use serde_json::{Value, json};
pub use tenon_runtime::now;
pub use tenon_sandbox::Fault as Azure;
pub use tenon_sim::{
    Kind::*,
    Object, Simulation, event, names, normal,
    scenario::{Action, Fault, Pause, Setup, manifests::*},
    warning,
};

pub const POOL: &str = "karpenter.sh/nodepool";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const DISRUPTED: &str = "karpenter.sh/disrupted";
pub const DISRUPTION: &str = "tenon.dev/disruption";
pub const PLAN: &str = "tenon.dev/plan";
pub const RESERVED: &str = "tenon.dev/reserved";
/// The same shape as [`SMALL`], at a higher price.
pub const OTHER_SMALL: &str = "Standard_D2s_v5";
pub const MINUTE: Duration = Duration::from_mins(1);

/// `TENON_SEED` gives every script other timing, under which it must pass too.
pub fn seed() -> u64 {
    std::env::var("TENON_SEED").map_or(0, |text| text.parse().expect("TENON_SEED is a whole number"))
}

/// With these flags of `tenon run`.
pub fn setup(flags: &[&str]) -> Setup {
    Setup { seed: seed(), flags: flags.iter().map(|flag| (*flag).to_owned()).collect(), ..Setup::default() }
}

#[track_caller]
pub fn script(flags: &[&str], steps: impl FnOnce(&Simulation) + Send + 'static) {
    tenon_sim::script(setup(flags), steps);
}

#[track_caller]
pub fn assert_no_errors_logged(sim: &Simulation) {
    assert_eq!(sim.logged_errors(), [""; 0]);
}

pub fn with_budget(pool: Value, nodes: &str) -> Value {
    pool.with("spec.disruption.budgets", json!([{"nodes": nodes}]))
}

/// A claim with a pool's label, as if the pool had made it.
pub fn claim_in(pool: &Value, name: &str) -> Value {
    lone_claim(name)
        .with("metadata.labels", json!({POOL: pool["metadata"]["name"]}))
        .with("spec", pool["spec"]["template"]["spec"].clone())
}

/// A Ready node that Tenon did not make.
pub fn ready_foreign_node(name: &str, provider_id: &str, cpu: &str) -> Value {
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    foreign_node(name, provider_id, cpu).with("status.conditions", json!([ready]))
}

pub fn name_set(objects: &[Arc<Object>]) -> BTreeSet<String> {
    objects.iter().map(|object| object.name.clone()).collect()
}

pub fn claims_of(sim: &Simulation, pool: &str) -> Vec<Arc<Object>> {
    sim.all(NodeClaim).into_iter().filter(|claim| claim.label(POOL) == Some(pool)).collect()
}

pub fn node_of(object: &Object) -> &str {
    object.node_name().expect("it has a node")
}

pub fn message(condition: &Value) -> &str {
    condition["message"].as_str().unwrap_or_default()
}

/// Sets a Node's condition, as a problem detector does.
pub fn report(sim: &Simulation, node: &str, kind: &str, status: &str) {
    let mut conditions = sim.get(Node, node).unwrap().list("/status/conditions").to_vec();
    conditions.retain(|condition| condition["type"] != kind);
    conditions.push(json!({"type": kind, "status": status, "lastTransitionTime": "2020-01-01T00:00:00Z"}));
    sim.patch(Node, node, json!({"status": {"conditions": conditions}}));
}

/// Makes a Node advertise a resource, as a device plugin does.
pub fn advertise(sim: &Simulation, node: &str, resource: &str, amount: &str) {
    sim.patch(
        Node,
        node,
        json!({"status": {"capacity": {resource: amount}, "allocatable": {resource: amount}}}),
    );
}

/// Gives a workload's pods one of an extended resource.
pub fn needing(mut workload: Value, resource: &str) -> Value {
    let resources = &mut workload["spec"]["template"]["spec"]["containers"][0]["resources"];
    (resources["requests"][resource], resources["limits"][resource]) = ("1".into(), "1".into());
    workload
}

/// The evictions and deletions that the controller has sent to Kubernetes and to Azure.
pub fn removals(sim: &Simulation) -> Vec<String> {
    // A bootstrap token is deleted as soon as its node has joined.
    let writes = sim.writes().into_iter().filter(|write| !write.path.contains("/secrets/"));
    writes
        .filter(|write| write.method == "DELETE" || write.name() == "eviction")
        .map(|write| write.path)
        .collect()
}

/// The worst that a [`Witness`] has seen.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// The most nodes that were tainted or being deleted at once.
    pub most_disrupted: usize,
    /// The nodes that were, in order.
    pub disrupted: Vec<String>,
    /// The fewest Ready pods that the app had.
    pub fewest_ready: Option<usize>,
}

pub struct Witness(Arc<Mutex<Seen>>);

impl Witness {
    /// Watches every node, and the pods with the label `app=<app>`.
    pub fn of(sim: &Simulation, app: &'static str) -> Self {
        let shared = Arc::<Mutex<Seen>>::default();
        let witness = Self(shared.clone());
        sim.observe(move |objects| {
            let seen = &mut *shared.lock();
            let nodes =
                objects.all(Node).filter(|node| node.deleted_at.is_some() || node.has_taint(DISRUPTED));
            seen.most_disrupted = seen.most_disrupted.max(nodes.clone().count());
            for node in nodes {
                if !seen.disrupted.contains(&node.name) {
                    seen.disrupted.push(node.name.clone());
                }
            }
            let pods = objects.all(Pod).filter(|pod| pod.label("app") == Some(app));
            let ready = pods.filter(|pod| pod.is_ready && pod.deleted_at.is_none()).count();
            seen.fewest_ready = Some(seen.fewest_ready.map_or(ready, |fewest| fewest.min(ready)));
        });
        witness
    }

    pub fn seen(&self) -> Seen {
        self.0.lock().clone()
    }
}
