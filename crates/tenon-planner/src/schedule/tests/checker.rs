//! The checker must reject a plan once the plan or the cluster changes for the worse.

use super::*;
use crate::{Observed, Stage};

#[track_caller]
fn rejects(scenario: &Scenario, change: impl FnOnce(&mut Snapshot, &mut Plan), problem: &str) {
    let (mut snapshot, mut plan) = (scenario.snapshot.clone(), scenario.plan());
    change(&mut snapshot, &mut plan);
    let violation = check(&snapshot, &scenario.options, &plan).unwrap_err().to_string();
    assert!(violation.contains(problem), "{violation}");
}

fn also_allowing(key: &str, value: &str) -> impl FnOnce(&mut Snapshot, &mut Plan) {
    move |_, plan| {
        let mut requirements = plan.new_nodes[0].requirements.iter_mut();
        requirements.find(|requirement| requirement.key == key).unwrap().values.push(value.to_owned());
    }
}

fn merge_last_nodes(_: &mut Snapshot, plan: &mut Plan) {
    let pods = plan.new_nodes.pop().unwrap().pods;
    plan.new_nodes.last_mut().unwrap().pods.extend(pods);
}

#[test]
fn every_fallback_must_hold_and_suit_the_pods() {
    let scenario = default_scenario().daemon_set("tuner", 1000, json!({"nodeSelector": {"family": "f"}}));
    let scenario = scenario
        .pending("web", 1, 3500, json!({"nodeSelector": {label::ARCH: "amd64"}}))
        .with_disks(3, &["a"]);
    rejects(&scenario, also_allowing(label::INSTANCE_TYPE, "f4"), "as on-demand f4 in a: has too little cpu");
    rejects(&scenario, also_allowing(label::INSTANCE_TYPE, "p8"), "does not select it");
    rejects(&scenario, also_allowing(label::ZONE, "b"), "out of reach of a volume");
    rejects(
        &scenario,
        also_allowing(label::CAPACITY_TYPE, names::SPOT),
        "would break the pool's requirement",
    );
    let scenario = default_scenario().pending("db", 1, 100, json!({})).with_disks(3, &ZONES);
    rejects(&scenario, also_allowing(label::INSTANCE_TYPE, "f2"), "cannot attach 3 volumes");
}

#[test]
fn the_pool_must_be_able_to_launch_the_plan() {
    let scenario = default_scenario().pending("web", 2, 1500, host_port(80));
    let with_pool = |spec| |snapshot: &mut Snapshot, _: &mut Plan| snapshot.pools[0] = pool("default", spec);
    rejects(&scenario, with_pool(json!({"limits": {"cpu": "3"}})), "exceeds its limit on cpu");
    rejects(&scenario, with_pool(json!({"limits": {"cpu": "4"}})), "alone exceeds a limit");
    rejects(&scenario, with_pool(json!({"limits": {"nodes": "1"}})), "exceeds its limit on nodes");
    rejects(&scenario, with_pool(json!({"replicas": 1})), "may not launch");
    let taints = json!({"template": {"spec": {"taints": [{"key": "k", "effect": "NoExecute"}]}}});
    rejects(&scenario, with_pool(taints), "does not tolerate k:NoExecute");
    let diverse = requiring(json!([{"key": "family", "operator": "Exists", "minValues": 5}]));
    rejects(&scenario, with_pool(diverse), "fewer than 5 values of family");
    rejects(&scenario, |snapshot, _| snapshot.quota = [("f".to_owned(), 3)].into(), "quota f: is exceeded");
    rejects(&scenario, |snapshot, _| snapshot.spend_left = Some(0.1), "exceeds the cap on spending");
    rejects(
        &scenario,
        |_, plan| plan.new_nodes[0].offering.price = Some(0.0),
        "not one that its requirements admit",
    );
    let small = Observed { allocatable: Resources::new(1000, 0, 0), ..Observed::default() };
    let observed = Arc::new([("e2".to_owned(), small)].into());
    rejects(&scenario, |snapshot, _| snapshot.pools[0].observed = observed, "has too little cpu");
}

#[test]
fn a_node_must_declare_the_pods_features_and_have_their_drivers() {
    const FEATURE: &str = "UserNamespacesHostNetworkSupport";
    let (features, isolated) =
        (crate::NodeFeatures::named(&[FEATURE.into()]), json!({"hostNetwork": true, "hostUsers": false}));
    let able = Pool { node_features: features, ..pool("able", json!({})) };
    let scenario = Scenario::new([able, pool("preferred", json!({"weight": 9}))]);
    let scenario = scenario.pending("db", 1, 100, isolated).with_disks(1, &ZONES);
    rejects(&scenario, |snapshot, _| snapshot.pools[0].node_features = Default::default(), FEATURE);
    rejects(&scenario, |snapshot, _| snapshot.pools[0].missing_drivers = [DISKS.into()].into(), DISKS);
    let scenario = scenario.node(Node { features, ..node("old", "d4", "a", vec![]) });
    rejects(
        &scenario,
        |snapshot, _| Arc::make_mut(&mut snapshot.nodes[0]).features = Default::default(),
        FEATURE,
    );
}

#[test]
fn an_existing_node_must_stay_and_have_room() {
    let scenario = default_scenario().node(node("old", "d4", "a", vec![])).pending("web", 1, 3000, json!({}));
    rejects(
        &scenario,
        |snapshot, _| Arc::make_mut(&mut snapshot.nodes[0]).stage = Stage::Leaving,
        "is leaving",
    );
    let with_resident =
        |pods| |snapshot: &mut Snapshot, _: &mut Plan| Arc::make_mut(&mut snapshot.nodes[0]).pods = pods;
    rejects(&scenario, with_resident(pods("old", 1, 1000, json!({}))), "old: has too little cpu");
    let loner = pods("old", 1, 1, required("podAntiAffinity", json!([term(label::HOSTNAME, "web")])));
    rejects(&scenario, with_resident(loner), "must not share");
}

#[test]
fn pods_must_keep_their_distance() {
    let scenario = |spec| default_scenario().pending("web", 3, 100, spec);
    let spreading = |key| json!({"topologySpreadConstraints": [spread(key, "web")]});
    rejects(&scenario(host_port(80)), merge_last_nodes, "host port 80 taken twice");
    for key in [label::HOSTNAME, label::ZONE] {
        rejects(
            &scenario(required("podAntiAffinity", json!([term(key, "web")]))),
            merge_last_nodes,
            "must not share",
        );
    }
    rejects(&scenario(spreading(label::HOSTNAME)), merge_last_nodes, "breaks its spread");
    let in_each_zone = ZONES.iter().fold(scenario(spreading(label::ZONE)), |scenario, zone| {
        scenario.node(Node { allocatable: Resources::default(), ..node(zone, "d2", zone, vec![]) })
    });
    rejects(&in_each_zone, merge_last_nodes, "breaks its spread");
    let anywhere =
        |_: &mut Snapshot, plan: &mut Plan| plan.new_nodes[0].requirements.retain(|r| r.key != label::ZONE);
    rejects(&in_each_zone, anywhere, "depends on which fallback is launched");
}

#[test]
fn pods_that_follow_each_other_cannot_start_in_two_zones() {
    let scenario = default_scenario().pending(
        "web",
        4,
        15_000,
        required("podAffinity", json!([term(label::ZONE, "web")])),
    );
    let elsewhere = |snapshot: &mut Snapshot, plan: &mut Plan| {
        snapshot.nodes.push(Arc::new(node("old", "d32", "c", vec![])));
        plan.existing.push(crate::Placement { node: 0, pods: plan.new_nodes.pop().unwrap().pods });
    };
    rejects(&scenario, elsewhere, "is not near a pod that its affinity selects");
}
