//! Objects for the decisions' table tests. All were created at `at(0)`, and belong to the pool `pool`.

use std::sync::Arc;

use clap::{Args, FromArgMatches};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::{core::v1 as core, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::apis::meta::v1::Time,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tenon_api::{
    Condition, NodeClaim, NodeClassRef, NodePool, Resources,
    names::{FINALIZER, ON_DEMAND, condition, label},
};
use tenon_cloud::ClassKind;
use tenon_planner::{Catalog, CheckedPlan, InstanceType, Offering, Options, Snapshot};
use tenon_state::{Index, Indexed, SnapshotInputs};

use crate::{ownership::Ownership, settings::Settings};

pub fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000).unwrap() + SignedDuration::from_secs(seconds)
}

fn object<K: DeserializeOwned>(name: &str, mut value: Value) -> K {
    for (field, text) in [("name", name), ("uid", name), ("creationTimestamp", &at(0).to_string())] {
        value["metadata"][field] = text.into();
    }
    serde_json::from_value(value).unwrap()
}

fn node_spec() -> Value {
    json!({"requirements": [], "nodeClassRef": {"group": "test", "kind": "Class", "name": "default"}})
}

pub fn pool() -> NodePool {
    object("pool", json!({"spec": {"template": {"spec": node_spec()}}}))
}

/// A claim that has no VM yet.
pub fn claim(name: &str) -> NodeClaim {
    object(
        name,
        json!({"metadata": {"labels": {label::NODE_POOL: "pool"}, "finalizers": [FINALIZER]}, "spec": node_spec()}),
    )
}

/// A claim that has a VM, and on which these conditions have been true since `at(0)`.
pub fn claim_with(name: &str, conditions: &[&str]) -> NodeClaim {
    let mut claim = claim(name);
    let status = claim.status.get_or_insert_default();
    status.provider_id = Some(format!("test://{name}"));
    status.node_name = conditions.contains(&condition::REGISTERED).then(|| name.to_owned());
    conditions.iter().for_each(|kind| status.conditions.set(Condition::met(kind, ""), None, at(0)));
    claim
}

pub fn running_claim(name: &str) -> NodeClaim {
    claim_with(name, &[condition::LAUNCHED, condition::REGISTERED, condition::INITIALIZED])
}

/// The Node, of two CPUs, of the claim of this name. It has been Ready, or not, since `at(0)`.
pub fn node(name: &str, is_ready: bool) -> core::Node {
    let resources = json!({"cpu": "2", "memory": "8Gi", "pods": "10"});
    let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": at(0)});
    object(
        name,
        json!({
            "metadata": {"labels": {"test/class": "default"}, "finalizers": [FINALIZER]},
            "spec": {"providerID": format!("test://{name}")},
            "status": {"capacity": resources, "allocatable": resources, "conditions": [ready]},
        }),
    )
}

/// A ReplicaSet's pod that is Ready on `node`, or else unschedulable.
pub fn pod(name: &str, millicores: u32, node: Option<&str>) -> core::Pod {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web"});
    let status = match node {
        Some(_) => json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}),
        None => {
            json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]})
        }
    };
    let container = json!({"name": "main", "resources": {"requests": {"cpu": format!("{millicores}m")}}});
    object(
        name,
        json!({
            "metadata": {"namespace": "default", "ownerReferences": [owner]},
            "spec": {"nodeName": node, "containers": [container]},
            "status": status,
        }),
    )
}

/// A satisfied PodDisruptionBudget that selects every pod.
pub fn budget(name: &str, allowed: i32) -> PodDisruptionBudget {
    let status =
        json!({"disruptionsAllowed": allowed, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1});
    object(name, json!({"metadata": {"namespace": "default"}, "spec": {"selector": {}}, "status": status}))
}

pub fn deleted<K: kube::Resource>(mut object: K) -> K {
    object.meta_mut().deletion_timestamp = Some(Time(at(0)));
    object
}

pub fn annotated<K: kube::Resource>(mut object: K, key: &str, value: &str) -> K {
    object.meta_mut().annotations.get_or_insert_default().insert(key.to_owned(), value.to_owned());
    object
}

/// One size, `small`, with two CPUs, in the zones `a` and `b`.
pub fn catalog() -> Catalog {
    let resources = Resources::new(2000, 8 << 30, 10);
    Catalog::new([InstanceType {
        name: "small".into(),
        labels: [(label::INSTANCE_TYPE.into(), "small".into())].into(),
        capacity: resources.clone(),
        allocatable: resources,
        offerings: ["a", "b"].map(|zone| Offering::new(zone, ON_DEMAND, Some(1.0))).into(),
        ..InstanceType::default()
    }])
}

/// An index with the pool in it, and the default settings.
pub struct World {
    pub index: Index,
    pub settings: Settings,
    pub ownership: Ownership,
}

impl World {
    pub fn new() -> Self {
        let command = Settings::augment_args(clap::Command::new("run")).mut_args(|arg| arg.env(None));
        let settings = Settings::from_arg_matches(&command.get_matches_from(["run"])).unwrap();
        let ownership = Ownership::new(&[ClassKind { group: "test", kind: "Class" }], &[]);
        Self { index: Index::default(), settings, ownership }.with(pool())
    }

    /// With the running claim `a` and its Ready Node.
    pub fn running() -> Self {
        Self::new().with(running_claim("a")).with(node("a", true))
    }

    /// Adds an object, or replaces the one of its name.
    pub fn with<K: Indexed>(mut self, object: K) -> Self {
        self.index.apply(object).unwrap();
        self
    }

    pub fn claim(&self) -> &Arc<NodeClaim> {
        self.index.claim("a").unwrap()
    }

    pub fn snapshot(&self) -> Snapshot {
        tenon_state::snapshot(&self.index, self, at(1))
    }

    pub fn plan(&self) -> (Snapshot, CheckedPlan) {
        let snapshot = self.snapshot();
        let plan = tenon_planner::checked_plan(&snapshot, &Options::default()).unwrap();
        (snapshot, plan)
    }
}

impl SnapshotInputs for World {
    fn catalog(&self, _: &NodeClassRef) -> Option<Arc<Catalog>> {
        Some(Arc::new(catalog()))
    }
}
