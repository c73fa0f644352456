//! Topology spread, pod affinity and anti-affinity.

use super::*;
use crate::{Stage, pod::Spread};

fn spreading(key: &str, app: &str, patch: Value) -> Value {
    let mut constraint = spread(key, app);
    merge(&mut constraint, patch);
    json!({"topologySpreadConstraints": [constraint]})
}

fn web(count: usize, patch: Value) -> Scenario {
    default_scenario().pending("web", count, 1000, patch)
}

fn full_node(zone: &str, web_pods: usize) -> Node {
    Node {
        allocatable: Resources::default(),
        ..node(zone, "d8", zone, pods("web", web_pods, 100, json!({})))
    }
}

#[test]
fn a_spread_evens_out_the_pods_that_are_staying() {
    let scenario = web(5, spreading(label::ZONE, "web", json!({}))).node(full_node("a", 4));
    let plan = scenario.node(Node { stage: Stage::Leaving, ..full_node("b", 9) }).plan();
    assert_eq!(per_zone(&plan, "web"), [0, 3, 2]);
    assert!(plan.new_nodes.iter().all(|node| allowed(node, label::ZONE).len() == 1));
}

#[test]
fn a_spread_goes_back_to_an_existing_node_once_other_zones_catch_up() {
    let plan = web(9, spreading(label::ZONE, "web", json!({}))).node(node("old", "d8", "a", vec![])).plan();
    assert_eq!((plan.existing[0].pods.len(), per_zone(&plan, "web")), (3, [0, 3, 3]));
}

#[test]
fn a_zone_that_only_an_existing_node_has_limits_the_others() {
    let plan = web(6, spreading(label::ZONE, "web", json!({}))).node(full_node("far", 0)).plan();
    assert_eq!((per_zone(&plan, "web"), unplaced(&plan)), ([1, 1, 1], 3));
    assert!(plan.unplaced[0].reason.ends_with("keeps its topology spread within a skew of 1"));
    let soft = spreading(label::ZONE, "web", json!({"whenUnsatisfiable": "ScheduleAnyway"}));
    assert_eq!(unplaced(&web(6, soft).node(full_node("far", 0)).plan()), 0);
}

#[test]
fn too_few_domains_count_as_an_empty_one() {
    assert_eq!(unplaced(&web(5, spreading(label::ZONE, "web", json!({"minDomains": 4}))).plan()), 2);
}

#[test]
fn node_affinity_narrows_the_domains_unless_it_is_ignored() {
    let left = |policy| {
        let mut spec = spreading(label::ZONE, "web", json!({"nodeAffinityPolicy": policy}));
        spec["nodeSelector"] = json!({label::ZONE: "a"});
        unplaced(&web(3, spec).node(full_node("b", 0)).plan())
    };
    assert_eq!(["Honor", "Ignore"].map(left), [0, 2]);
}

#[test]
fn regional_placement_is_a_domain_only_once_a_node_is_in_it() {
    let scenario = web(4, spreading(label::ZONE, "web", json!({}))).selling(|size| {
        size.offerings.push(Offering::new(names::NO_ZONE, names::ON_DEMAND, size.offerings[0].price));
    });
    assert_eq!(per_zone(&scenario.plan(), "web"), [2, 1, 1]);
    let plan =
        scenario.pending("other", 1, 100, json!({"nodeSelector": {label::ZONE: names::NO_ZONE}})).plan();
    assert_eq!((per_zone(&plan, "web"), unplaced(&plan)), ([1, 1, 1], 0));
}

#[test]
fn a_spread_can_be_over_hosts_capacity_types_or_a_label_of_the_pool() {
    let plan = web(5, spreading(label::HOSTNAME, "web", json!({"maxSkew": 2}))).plan();
    assert_eq!(homes(&plan, "web").iter().map(|(_, pods)| *pods).max(), Some(2));
    for key in [label::CAPACITY_TYPE, "team"] {
        let scenario = Scenario::new([pool("default", requiring(json!([is_in("team", &["red", "blue"])])))]);
        let plan = scenario.pending("web", 6, 100, spreading(key, "web", json!({}))).plan();
        assert_eq!(homes(&plan, "web").iter().map(|(_, pods)| *pods).collect::<Vec<_>>(), [3, 3]);
    }
}

#[test]
fn the_default_spread_applies_to_each_workload_that_has_none() {
    let mut scenario = web(3, json!({})).pending("api", 3, 100, json!({}));
    scenario.options.default_spreads =
        vec![Spread { topology_key: label::ZONE.into(), max_skew: 1, required: true, ..Spread::default() }];
    let plan = scenario.plan();
    assert_eq!((per_zone(&plan, "web"), per_zone(&plan, "api")), ([1, 1, 1], [1, 1, 1]));
}

#[test]
fn pods_with_a_shape_each_still_spread_as_one() {
    let mut scenario = web(6, spreading(label::ZONE, "web", json!({})));
    for pod in scenario.snapshot.pending.iter_mut().map(Arc::make_mut) {
        Arc::make_mut(&mut pod.shape)
            .labels
            .insert("statefulset.kubernetes.io/pod-name".into(), pod.name.clone());
    }
    assert_eq!(per_zone(&scenario.plan(), "web"), [2, 2, 2]);
}

#[test]
fn anti_affinity_allows_one_pod_in_a_domain() {
    assert_eq!(
        bought(&web(3, required("podAntiAffinity", json!([term(label::HOSTNAME, "web")]))).plan()),
        ["f2"; 3]
    );
    let plan = web(4, required("podAntiAffinity", json!([term(label::ZONE, "web")]))).plan();
    assert_eq!((per_zone(&plan, "web"), unplaced(&plan)), ([1, 1, 1], 1));
    let wish = json!([{"weight": 1, "podAffinityTerm": term(label::ZONE, "web")}]);
    let plan = web(4, preferred("podAntiAffinity", wish)).plan();
    assert!(unplaced(&plan) == 0 && !per_zone(&plan, "web").contains(&0));
}

#[test]
fn the_anti_affinity_of_a_running_pod_repels_newcomers_from_the_namespaces_it_names() {
    let on_old_node = |namespace_selector: Value| {
        let mut rule = term(label::ZONE, "web");
        rule["namespaceSelector"] = namespace_selector;
        let loner = pods("loner", 1, 100, required("podAntiAffinity", json!([rule])));
        web(1, json!({})).node(node("old", "d8", "a", loner)).plan().existing.len()
    };
    assert_eq!([Value::Null, json!({}), json!({"matchLabels": {"x": "y"}})].map(on_old_node), [0, 0, 1]);
}

#[test]
fn affinity_follows_a_matching_pod_or_starts_a_domain_of_its_own() {
    let near = |app| required("podAffinity", json!([term(label::ZONE, app)]));
    assert_eq!(per_zone(&web(80, near("web")).plan(), "web"), [80, 0, 0]);
    assert_eq!(per_zone(&web(2, near("web")).node(full_node("c", 1)).plan(), "web"), [0, 0, 2]);
    assert_eq!(unplaced(&web(2, near("db")).plan()), 2);
    let plan = web(2, near("db")).pending("db", 1, 100, json!({"nodeSelector": {label::ZONE: "b"}})).plan();
    assert_eq!(per_zone(&plan, "web"), [0, 2, 0]);
}

#[test]
fn room_is_kept_beside_a_pod_for_those_that_must_share_its_node() {
    let scenario = web(40, required("podAffinity", json!([term(label::HOSTNAME, "cache")])));
    assert_eq!(unplaced(&scenario.pending("cache", 40, 1000, json!({})).plan()), 0);
}

#[test]
fn pods_that_a_spread_counts_do_not_crowd_out_its_owners() {
    let plan =
        web(6, json!({})).pending("probe", 1, 100, spreading(label::HOSTNAME, "web", json!({}))).plan();
    assert!(homes(&plan, "probe")[0].0.pods.len() <= 2);
}

#[test]
fn a_buffers_spare_pod_does_not_satisfy_the_affinity_of_a_real_one() {
    let mut spare = pods("db", 1, 100, json!({}));
    let owner = crate::pod::Owner { kind: crate::pod::SPARE_OWNER.into(), name: "room".into() };
    Arc::make_mut(&mut Arc::make_mut(&mut spare[0]).shape).owner = Some(owner);
    let near = required("podAffinity", json!([term(label::ZONE, "db")]));
    assert_eq!(unplaced(&web(1, near).node(node("old", "d8", "a", spare)).plan()), 1);
}
