//! Pods that need a neighbour: a DaemonSet's pod, another workload's, or each other.

use super::*;

fn beside(key: &str, app: &str) -> Value {
    required("podAffinity", json!([term(key, app)]))
}

fn four_cpus() -> Scenario {
    let on_demand = is_in(label::CAPACITY_TYPE, &[names::ON_DEMAND]);
    Scenario::new([pool("default", requiring(json!([is_in("cpu", &["4"]), on_demand])))])
}

#[test]
fn affinity_to_a_daemon_set_is_met_on_the_new_nodes_that_will_run_it() {
    for key in [label::HOSTNAME, label::ZONE] {
        let scenario = |selector: Value| {
            let scenario = default_scenario().daemon_set("agent", 100, json!({"nodeSelector": selector}));
            scenario.pending("web", 2, 500, beside(key, "agent"))
        };
        assert_eq!(bought(&scenario(json!({})).plan()), ["f2"], "{key}");
        assert_eq!(bought(&scenario(json!({"family": "e"})).plan()), ["e2"], "{key}");
        assert_eq!(unplaced(&scenario(json!({"family": "none"})).plan()), 2, "{key}");
    }
}

#[test]
fn anti_affinity_to_a_daemon_set_rules_out_the_zones_that_will_run_it() {
    let scenario = default_scenario().daemon_set("agent", 100, json!({"nodeSelector": {label::ZONE: "a"}}));
    let plan = scenario
        .pending("web", 1, 500, required("podAntiAffinity", json!([term(label::ZONE, "agent")])))
        .plan();
    assert!(!allowed(&plan.new_nodes[0], label::ZONE).contains(&"a".to_owned()));
}

#[test]
fn the_checker_rejects_a_follower_whose_daemon_set_is_gone() {
    let mut scenario = default_scenario().daemon_set("agent", 100, json!({})).pending(
        "web",
        1,
        500,
        beside(label::HOSTNAME, "agent"),
    );
    let plan = scenario.plan();
    scenario.snapshot.daemon_sets.clear();
    assert!(check(&scenario.snapshot, &scenario.options, &plan).is_err());
}

#[test]
fn each_follower_has_room_beside_its_leader() {
    let pairs = ["a", "b", "c"].iter().fold(four_cpus(), |scenario, name| {
        let cache = format!("cache-{name}");
        let scenario = scenario.pending(&cache, 1, 1000, json!({}));
        scenario.pending(&format!("web-{name}"), 1, 1000, beside(label::HOSTNAME, &cache))
    });
    assert_eq!((pairs.plan().new_nodes.len(), unplaced(&pairs.plan())), (3, 0));

    let chain = four_cpus()
        .pending("db", 3, 1200, json!({}))
        .pending("api", 3, 1200, beside(label::HOSTNAME, "db"))
        .pending("web", 6, 600, beside(label::HOSTNAME, "api"));
    assert_eq!((chain.plan().new_nodes.len(), unplaced(&chain.plan())), (3, 0));
}

#[test]
fn leaders_and_followers_that_each_keep_apart_go_in_pairs() {
    let apart = |app| required("podAntiAffinity", json!([term(label::HOSTNAME, app)]));
    let mut web = apart("web");
    merge(&mut web, beside(label::HOSTNAME, "cache"));
    let plan =
        default_scenario().pending("cache", 3, 1500, apart("cache")).pending("web", 3, 1500, web).plan();
    assert_eq!((bought(&plan), unplaced(&plan)), (vec!["f4"; 3], 0));
}

#[test]
fn pods_that_need_each_other_pass_over_a_node_that_holds_only_some() {
    let group = |scenario: Scenario| scenario.pending("mpi", 5, 1500, beside(label::HOSTNAME, "mpi")).plan();
    let plan = group(default_scenario().node(node("old", "d2", "a", vec![])));
    assert_eq!((bought(&plan), plan.existing.len(), unplaced(&plan)), (vec!["f8"], 0, 0));
    assert_eq!(unplaced(&group(four_cpus())), 3, "as many as one node holds");
}

#[test]
fn a_pod_selects_nodes_by_name_and_by_operating_system() {
    let by_name = |operator: &str| {
        let field = json!({"key": "metadata.name", "operator": operator, "values": ["old"]});
        required("nodeAffinity", json!({"nodeSelectorTerms": [{"matchFields": [field]}]}))
    };
    let outcome = |millicores, spec| {
        let scenario = default_scenario().node(node("old", "d2", "a", vec![]));
        let plan = scenario.pending("web", 1, millicores, spec).plan();
        (plan.existing.len(), plan.new_nodes.len(), unplaced(&plan))
    };
    assert_eq!(outcome(100, by_name("In")), (1, 0, 0));
    assert_eq!(outcome(3000, by_name("In")), (0, 0, 1));
    assert_eq!(outcome(100, by_name("NotIn")), (0, 1, 0));
    assert_eq!(outcome(100, json!({"os": {"name": "linux"}})), (1, 0, 0));
    assert_eq!(outcome(100, json!({"os": {"name": "windows"}})), (0, 0, 1));
}

#[test]
fn a_daemon_pod_of_an_older_template_is_no_neighbour() {
    let mut old = pods("earlier", 1, 100, json!({}));
    let owner = Some(crate::pod::Owner { kind: "DaemonSet".into(), name: "agent".into() });
    Arc::make_mut(&mut Arc::make_mut(&mut old[0]).shape).owner = owner;
    let scenario = default_scenario().daemon_set("agent", 100, json!({})).node(node("old", "d8", "a", old));
    assert_eq!(bought(&scenario.pending("web", 1, 500, beside(label::HOSTNAME, "agent")).plan()), ["f2"]);
}

#[test]
fn any_node_will_do_in_a_zone_that_has_the_daemon_already() {
    let full = node("old", "e2", "b", pods("agent", 1, 1900, json!({})));
    let scenario =
        default_scenario().daemon_set("agent", 100, json!({"nodeSelector": {"family": "e"}})).node(full);
    let mut elsewhere = beside(label::ZONE, "agent");
    assert_eq!(bought(&scenario.clone().pending("web", 1, 500, elsewhere.clone()).plan()), ["f2"]);
    elsewhere["nodeSelector"] = json!({label::ZONE: "c"});
    assert_eq!(bought(&scenario.pending("web", 1, 500, elsewhere).plan()), ["e2"]);
}

#[test]
fn followers_that_cannot_share_a_node_get_a_leader_each() {
    let zoned =
        ["a", "b"].iter().fold(default_scenario().pending("cache", 2, 100, json!({})), |scenario, zone| {
            let mut spec = beside(label::HOSTNAME, "cache");
            spec["nodeSelector"] = json!({label::ZONE: zone});
            scenario.pending(zone, 2, 100, spec)
        });
    let many = (0..12).fold(four_cpus().pending("cache", 6, 100, json!({})), |scenario, number| {
        scenario.pending(&format!("web-{number}"), 1, 1000 + number, beside(label::HOSTNAME, "cache"))
    });
    assert_eq!([unplaced(&zoned.plan()), unplaced(&many.plan())], [0, 0]);
}
