use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};
use tenon_api::{DisruptionPolicy, NodeClaim, NodeClassRef, NodePool, Pause, Resources, names::annotation};
use tenon_planner::{Catalog, InstanceType, Offering, Pod, Snapshot, Stage};

use crate::{Assignments, Index, Indexed, SnapshotInputs};

struct OneCatalog(Arc<Catalog>);

impl SnapshotInputs for OneCatalog {
    fn catalog(&self, _: &NodeClassRef) -> Option<Arc<Catalog>> {
        Some(self.0.clone())
    }
}

pub(crate) fn apply<K: Indexed>(index: &mut Index, object: Value) {
    index.apply(serde_json::from_value::<K>(object).unwrap()).unwrap();
}

/// So many seconds after the pods were created and the claims initialized.
pub(crate) fn at(seconds: u8) -> jiff::Timestamp {
    format!("2026-01-01T00:00:{seconds:02}Z").parse().unwrap()
}

pub(crate) fn snapshot(index: &Index) -> Snapshot {
    let size = InstanceType {
        name: "small".into(),
        labels: [(tenon_api::names::label::INSTANCE_TYPE.into(), "small".into())].into(),
        allocatable: Resources::new(2000, 0, 10),
        offerings: vec![Offering::new("a", "spot", Some(1.0))],
        ..InstanceType::default()
    };
    crate::snapshot(index, &OneCatalog(Arc::new(Catalog::new([size]))), at(1))
}

pub(crate) fn pod(name: &str, node: Option<&str>) -> Value {
    json!({
        "metadata": {"name": name, "namespace": "default", "uid": name,
            "creationTimestamp": "2026-01-01T00:00:00Z", "ownerReferences": [
            {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web"},
        ]},
        "spec": {"nodeName": node, "containers": [{"name": "c", "resources": {"requests": {"cpu": "1"}}}]},
        "status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]},
    })
}

pub(crate) fn claim(name: &str, plan: Value) -> Value {
    json!({
        "metadata": {"name": name, "uid": name, "resourceVersion": "5",
            "labels": {"karpenter.sh/nodepool": "pool", "node.kubernetes.io/instance-type": "small"},
            "annotations": {annotation::PLAN: plan.to_string()}},
        "spec": {"requirements": [], "nodeClassRef": {"group": "ours", "kind": "K", "name": "n"}},
    })
}

/// Adds an initialized claim, predicted to have 2 CPUs, and its Node.
pub(crate) fn run(index: &mut Index, mut claim: Value, real_cpu: &str) {
    let name = claim["metadata"]["name"].as_str().unwrap().to_owned();
    claim["status"] = json!({
        "providerID": format!("cloud://{name}"), "allocatable": {"cpu": "2", "pods": "10"},
        "conditions": [{"type": "Initialized", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}],
    });
    apply::<NodeClaim>(index, claim);
    let status = json!({"allocatable": {"cpu": real_cpu, "pods": "10"}});
    let spec = json!({"providerID": format!("CLOUD://{name}")});
    apply::<core::Node>(index, json!({"metadata": {"name": name}, "spec": spec, "status": status}));
}

fn names(pods: &[Arc<Pod>]) -> Vec<&str> {
    pods.iter().map(|pod| pod.name.as_str()).collect()
}

#[test]
fn an_unlaunched_claim_is_capacity_and_keeps_its_pods() {
    let mut index = Index::default();
    let choice = json!({"instanceType": "small", "zone": "a", "capacityType": "spot"});
    apply::<NodeClaim>(&mut index, claim("c", json!({"choice": choice, "pods": ["planned"]})));
    apply::<core::Pod>(&mut index, pod("planned", None));
    apply::<core::Pod>(&mut index, pod("other", None));

    let snapshot = snapshot(&index);
    let node = &snapshot.nodes[0];
    assert_eq!(
        (node.stage, node.allocatable.cpu, names(&node.pods)),
        (Stage::Planned, 2000, vec!["planned"])
    );
    assert_eq!(names(&snapshot.pending), ["other"]);
}

#[test]
fn a_replacement_holds_room_for_a_pod_and_then_for_its_successor() {
    let mut index = Index::default();
    let mut old = claim("old", json!({}));
    let mark = json!({"command": "c", "reason": "Drifted", "since": at(0), "place": 0});
    old["metadata"]["annotations"][annotation::DISRUPTION] = mark.to_string().into();
    run(&mut index, old, "2");
    run(
        &mut index,
        claim("new", json!({"replaces": ["old"], "expects": {"default/ReplicaSet/web": 1}})),
        "2",
    );

    apply::<core::Pod>(&mut index, pod("first", Some("old")));
    assert_eq!(names(&Assignments::of(&index, at(1)).by_claim["new"]), ["first"]);
    assert!(snapshot(&index).pending.is_empty());

    index.remove::<core::Pod>("default/first");
    apply::<core::Pod>(&mut index, pod("second", None));
    assert_eq!(names(&Assignments::of(&index, at(1)).by_claim["new"]), ["second"]);
    assert!(Assignments::of(&index, at(15)).pods.is_empty(), "the scheduler has had its time");

    apply::<core::Pod>(&mut index, pod("second", Some("new")));
    apply::<core::Pod>(&mut index, pod("third", None));
    assert_eq!(names(&snapshot(&index).pending), ["third"]);
}

#[test]
fn a_node_smaller_than_predicted_frees_its_pod_and_is_remembered() {
    let mut index = Index::default();
    let class = json!({"group": "ours", "kind": "K", "name": "n"});
    let template = json!({"spec": {"requirements": [], "nodeClassRef": class}});
    apply::<NodePool>(&mut index, json!({"metadata": {"name": "pool"}, "spec": {"template": template}}));
    run(&mut index, claim("c", json!({"pods": ["borderline"]})), "900m");
    apply::<core::Pod>(&mut index, pod("borderline", None));
    assert_eq!(names(&snapshot(&index).pending), ["borderline"]);

    index.remove::<core::Node>("c");
    index.remove::<NodeClaim>("c");
    assert_eq!(snapshot(&index).pools[0].observed["small"].allocatable.cpu, 900);
}

#[test]
fn a_late_watch_event_does_not_undo_a_newer_write() {
    let mut index = Index::default();
    apply::<NodeClaim>(&mut index, claim("c", json!({"why": "newer"})));
    let mut late = claim("c", json!({"why": "older"}));
    late["metadata"]["resourceVersion"] = "4".into();
    apply::<NodeClaim>(&mut index, late);
    assert_eq!(index.claim("c").unwrap().plan().why, "newer");
}

#[test]
fn a_claim_that_cannot_be_read_still_protects_its_machine() {
    let mut index = Index::default();
    index.set_unreadable::<NodeClaim>("odd", "unknown operator".into());
    assert!(index.claim_names().contains("odd"));
}

#[test]
fn a_policy_that_cannot_be_read_holds_only_the_pools_that_it_selects() {
    let mut index = Index::default();
    for name in ["a", "b"] {
        let spec = json!({"template": {"spec": claim("", json!({}))["spec"]}});
        apply::<NodePool>(&mut index, json!({"metadata": {"name": name}, "spec": spec}));
    }
    let held = |index: &Index| {
        snapshot(index).pools.iter().map(|pool| pool.disruption_blocks.len()).collect::<Vec<_>>()
    };
    for (selector, expected) in [(json!({"names": ["b"]}), [0, 1]), (json!({"names": 7}), [1, 1])] {
        DisruptionPolicy::salvage(
            &mut index,
            "freeze",
            &json!({"spec": {"nodePools": selector}}).to_string(),
        );
        index.set_unreadable::<DisruptionPolicy>("freeze", "no".into());
        assert_eq!(held(&index), expected);
    }
    index.remove::<DisruptionPolicy>("freeze");
    assert_eq!(held(&index), [0, 0]);
}

#[test]
fn an_older_version_of_the_namespace_does_not_lift_a_pause() {
    let mut index = Index::default();
    for (version, annotations) in [("9", json!({annotation::PAUSE: "all"})), ("8", json!({}))] {
        let metadata = json!({"name": "kube-system", "uid": "u", "resourceVersion": version, "annotations": annotations});
        apply::<core::Namespace>(&mut index, json!({"metadata": metadata}));
    }
    assert_eq!(index.pause(), Pause::All);
}
