//! What a pod needs of its own node, old or new.

use super::*;
use crate::{Observed, PreferencePolicy, Stage};

#[test]
fn pods_are_packed_by_price_rather_than_into_the_fewest_nodes() {
    let plan = default_scenario().pending("web", 17, 1000, json!({})).plan();
    assert_eq!(bought(&plan), ["f16", "f4"]);
}

#[test]
fn pods_of_opposite_shapes_share_a_node() {
    let hungry =
        json!({"containers": [{"name": "c", "resources": {"requests": {"cpu": "100m", "memory": "7Gi"}}}]});
    let plan = default_scenario().pending("cache", 1, 0, hungry).pending("web", 7, 1000, json!({})).plan();
    assert_eq!(bought(&plan), ["f8"]);
}

#[test]
fn running_nodes_are_used_before_booting_ones_and_leaving_ones_never() {
    let at = |name, stage| Node { stage, ..node(name, "d4", "a", pods("old", 1, 1000, json!({}))) };
    let scenario = default_scenario()
        .node(at("x", Stage::Leaving))
        .node(at("y", Stage::Booting))
        .node(at("z", Stage::Running));
    let plan = scenario.pending("web", 3, 1000, json!({})).plan();
    let placed: Vec<_> = plan.existing.iter().map(|on| (on.node, on.pods.len())).collect();
    assert_eq!((placed, bought(&plan)), (vec![(1, 1), (2, 2)], vec![]));
}

#[test]
fn an_existing_node_keeps_room_for_a_daemon_set_that_has_not_arrived() {
    let scenario = default_scenario().daemon_set("logs", 1000, json!({})).pending("web", 3, 1000, json!({}));
    let daemon = Pod { shape: Arc::clone(&scenario.snapshot.daemon_sets[0].shape), ..Pod::default() };
    for residents in [vec![], vec![Arc::new(daemon)]] {
        assert_eq!(scenario.clone().node(node("old", "d4", "a", residents)).plan().existing[0].pods.len(), 2);
    }
}

#[test]
fn each_fallback_has_its_own_daemon_overhead() {
    let scenario = default_scenario().daemon_set("tuner", 1000, json!({"nodeSelector": {"family": "f"}}));
    let plan = scenario.pending("web", 1, 3500, json!({})).plan();
    let node = &plan.new_nodes[0];
    assert_eq!(allowed(node, label::INSTANCE_TYPE)[..4], ["p4", "d4", "e4", "f8"]);
    assert_eq!((node.requests.cpu, node.daemon_overhead.cpu), (3500, 0));
}

#[test]
fn a_daemon_set_that_selects_a_late_label_is_sized_for() {
    let late =
        |key: &str| default_scenario().daemon_set("agent", 1000, json!({"nodeSelector": {key: "true"}}));
    let size = |scenario: Scenario| bought(&scenario.pending("web", 1, 1500, json!({})).plan()).concat();
    assert_eq!(size(late(label::INITIALIZED)), "f4");
    let mut scenario = late("example.com/set-by-an-operator");
    assert_eq!(size(scenario.clone()), "f2");
    let seen = Observed { daemon_sets: ["default/agent".to_owned()].into(), ..Observed::default() };
    scenario.snapshot.pools[0].observed =
        Arc::new(sizes().into_iter().map(|size| (size.name, seen.clone())).collect());
    assert_eq!(size(scenario), "f4");
}

#[test]
fn a_size_that_proved_smaller_than_predicted_is_not_bought_again() {
    let mut scenario = default_scenario().pending("web", 1, 1850, json!({}));
    assert_eq!(bought(&scenario.plan()), ["f2"]);
    let seen = Observed { allocatable: Resources::new(1800, 0, 0), ..Observed::default() };
    scenario.snapshot.pools[0].observed = Arc::new([("f2".to_owned(), seen)].into());
    let plan = scenario.plan();
    assert_eq!(allowed(&plan.new_nodes[0], label::INSTANCE_TYPE)[..2], ["p2", "d2"]);
}

#[test]
fn disks_limit_the_size_and_the_zone_of_a_new_node() {
    let with = |disks| default_scenario().pending("db", 1, 100, json!({})).with_disks(disks, &["b"]).plan();
    let plan = with(5);
    assert_eq!(
        (bought(&plan), allowed(&plan.new_nodes[0], label::ZONE)),
        (vec!["f8"], &["b".to_owned()][..])
    );
    let reason =
        "NodePool default: needs 33 volumes of disk.csi.azure.com; the largest allowed size attaches 32";
    assert_eq!(with(33).unplaced[0].reason, reason);
}

#[test]
fn disks_limit_an_existing_node() {
    let mut scenario = default_scenario().pending("db", 4, 100, json!({})).with_disks(1, &ZONES);
    let resident = scenario.snapshot.pending.split_off(3);
    assert_eq!(scenario.node(node("old", "d2", "a", resident)).plan().existing[0].pods.len(), 1);
}

#[test]
fn an_extended_resource_picks_the_sizes_that_have_it() {
    let gpu = json!({"containers": [{"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]});
    let scenario = default_scenario()
        .selling(|size| size.allocatable.set("nvidia.com/gpu", if size.name == "e8" { 2 } else { 0 }));
    assert_eq!(bought(&scenario.pending("train", 3, 0, gpu).plan()), ["e8", "e8"]);
}

#[test]
fn a_host_port_is_taken_once_on_a_node() {
    let scenario = default_scenario().node(node("old", "d8", "a", pods("old", 1, 100, host_port(80))));
    let plan = scenario.pending("a", 2, 100, host_port(80)).pending("b", 1, 100, host_port(81)).plan();
    assert_eq!((bought(&plan), plan.existing[0].pods.len()), (vec!["f2", "f2"], 1));
    let plan =
        default_scenario().daemon_set("proxy", 100, host_port(80)).pending("a", 1, 100, host_port(80)).plan();
    assert!(plan.unplaced[0].reason.ends_with("DaemonSet default/proxy"));
}

#[test]
fn required_terms_are_tried_in_order_and_the_heaviest_preference_goes_first() {
    let zone = |zone| json!({"matchExpressions": [is_in(label::ZONE, &[zone])]});
    let terms = required("nodeAffinity", json!({"nodeSelectorTerms": [zone("x"), zone("c"), zone("a")]}));
    assert_eq!(per_zone(&default_scenario().pending("web", 1, 100, terms).plan(), "web"), [0, 0, 1]);
    let wishes = [(1, "c"), (9, "x"), (5, "b")]
        .map(|(weight, name)| json!({"weight": weight, "preference": zone(name)}));
    let mut scenario = default_scenario().pending("web", 1, 100, preferred("nodeAffinity", json!(wishes)));
    assert_eq!(allowed(&scenario.plan().new_nodes[0], label::ZONE), ["b"]);
    scenario.options.preference_policy = PreferencePolicy::Ignore;
    assert_eq!(allowed(&scenario.plan().new_nodes[0], label::ZONE), ZONES);
}

#[test]
fn thousands_of_pods_that_fit_nowhere_do_not_hold_back_the_rest() {
    let huge =
        (0..2000).fold(default_scenario(), |scenario, n| scenario.pending("huge", 2, 130_000 + n, json!({})));
    let plan = huge.pending("small", 3, 500, json!({})).plan();
    assert_eq!((bought(&plan), unplaced(&plan)), (vec!["f2"], 4000));
    let reason = "NodePool default: needs 130 CPU; the largest allowed size offers 31.9";
    assert_eq!(plan.unplaced.last().unwrap().reason, reason);
}

#[test]
fn pods_that_cannot_be_planned_for_say_why() {
    let mut scenario = default_scenario().pending(
        "dra",
        1,
        100,
        json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gone"}]}),
    );
    let volume = json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "gone"}}]});
    scenario = scenario.pending("db", 1, 100, volume);
    let reasons: Vec<_> = scenario.plan().unplaced.into_iter().map(|unplaced| unplaced.reason).collect();
    assert_eq!(reasons[0], "ResourceClaim gone does not exist");
    assert_eq!(reasons[1], "PersistentVolumeClaim default/gone does not exist");
}

#[test]
fn a_pod_shuns_pools_only_if_each_of_its_terms_does() {
    let absent = json!({"matchExpressions": [{"key": label::NODE_POOL, "operator": "DoesNotExist"}]});
    let other = json!({"matchExpressions": [is_in(label::ZONE, &["a"])]});
    let shuns = |terms| {
        pods("p", 1, 1, required("nodeAffinity", json!({"nodeSelectorTerms": terms})))[0].shape.shuns_pools()
    };
    assert_eq!([json!([absent]), json!([absent, other]), json!([])].map(shuns), [true, false, false]);
}
