//! What a volume asks of its pod's node.

use tenon_api::{Operator, Requirement};

use super::*;
use crate::DiskType;

/// The cheapest family cannot attach a `Fast` disk.
fn with_fast_disk(scenario: Scenario) -> Scenario {
    let mut scenario = scenario.pending("db", 1, 100, json!({})).with_disks_of("fast", 1, &ZONES);
    let need = (Requirement::new("family", Operator::NotIn, ["f"]), "another family");
    scenario.snapshot.disk_types = [DiskType { name: "Fast", needs: vec![need] }].into();
    scenario
}

/// One pending pod, whose claim is bound to this volume.
fn with_volume(scenario: Scenario, volume: Value) -> Scenario {
    let mut scenario = scenario.pending("db", 1, 100, json!({})).with_disks(1, &ZONES);
    let storage = Arc::make_mut(&mut scenario.snapshot.storage);
    storage.set_volume("pv", Some(&serde_json::from_value(volume).unwrap()));
    let claim = serde_json::from_value(json!({"spec": {"volumeName": "pv"}})).unwrap();
    storage.set_claim(&scenario.snapshot.pending[0].claim_ids().next().unwrap(), Some(&claim));
    scenario
}

#[test]
fn a_disks_type_rules_out_sizes_fallbacks_and_nodes() {
    let scenario = with_fast_disk(default_scenario().node(node("old", "f8", "a", vec![])));
    let mut plan = scenario.plan();
    assert_eq!(bought(&plan), ["p2"]);
    assert!(allowed(&plan.new_nodes[0], label::INSTANCE_TYPE).iter().all(|size| !size.starts_with('f')));
    plan.new_nodes[0].requirements[0].values.push("f4".into());
    assert!(check(&scenario.snapshot, &scenario.options, &plan).is_err());

    let narrow = Scenario::new([pool("narrow", requiring(json!([is_in("family", &["f"])])))]);
    assert_eq!(
        with_fast_disk(narrow).plan().unplaced[0].reason,
        "NodePool narrow: its Fast disk needs another family"
    );
}

#[test]
fn a_bound_volume_has_the_type_of_its_attributes_or_else_of_its_class() {
    let disk = |driver: &str, attributes: Value| json!({"csi": {"driver": driver, "volumeHandle": "h", "volumeAttributes": attributes}, "storageClassName": "disks"});
    for (spec, expected) in
        [(disk(DISKS, json!({"storageaccounttype": "Own"})), "Own"), (disk(DISKS, json!({})), "Standard_LRS")]
    {
        let snapshot = with_volume(default_scenario(), json!({"spec": spec})).snapshot;
        assert_eq!(snapshot.storage.resolve(&snapshot.pending[0]).unwrap().disk_types, [expected]);
    }
}

#[test]
fn a_local_volume_takes_its_pod_to_its_node_or_nowhere() {
    let term = json!({"matchExpressions": [is_in(label::HOSTNAME, &["home"])]});
    let local = json!({"spec": {"local": {"path": "/mnt"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}});
    let elsewhere = || default_scenario().node(node("away", "d8", "a", vec![]));
    assert_eq!(unplaced(&with_volume(elsewhere(), local.clone()).plan()), 1);
    let plan = with_volume(elsewhere().node(node("home", "d2", "a", vec![])), local).plan();
    assert_eq!(plan.existing[0].node, 1);
}

#[test]
fn a_volumes_zone_labels_count_like_its_affinity() {
    let volume =
        json!({"metadata": {"labels": {"failure-domain.beta.kubernetes.io/zone": "b__c"}}, "spec": {}});
    assert_eq!(
        allowed(&with_volume(default_scenario(), volume).plan().new_nodes[0], label::ZONE),
        ["b", "c"]
    );
}
