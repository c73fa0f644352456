//! Pods with ResourceClaims.

use super::*;
use crate::devices::{Attribute, Device, Inventory};

const DRIVER: &str = "gpu.example.com";

/// Sizes of the family `e` have a GPU for each two CPUs. Each two of those share a link.
fn with_gpus() -> Scenario {
    let mut scenario = default_scenario().selling(|size| {
        let gpu = |number| Arc::new(Device::new(DRIVER, [("link", Attribute::Int(number / 2))], []));
        size.devices =
            (0..size.quota_units / 2).filter(|_| size.name.starts_with('e')).map(gpu).collect::<Inventory>();
    });
    let class =
        json!({"spec": {"selectors": [{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]}});
    Arc::make_mut(&mut scenario.snapshot.devices)
        .set_class("gpu", Some(&serde_json::from_value(class).unwrap()));
    scenario
}

fn gpus(count: usize) -> Value {
    json!({"requests": [{"name": "gpus", "exactly": {"deviceClassName": "gpu", "count": count}}]})
}

/// `field` names a template or a claim, and both are made.
fn claiming(mut scenario: Scenario, app: &str, count: usize, field: &str, devices: Value) -> Scenario {
    let (store, id, spec) = (
        Arc::make_mut(&mut scenario.snapshot.devices),
        format!("default/{app}"),
        json!({"spec": {"devices": devices}}),
    );
    store.set_template(&id, Some(&serde_json::from_value(json!({"spec": spec})).unwrap()));
    store.set_claim(&id, Some(&serde_json::from_value(spec).unwrap()));
    scenario.pending(app, count, 100, json!({"resourceClaims": [{"name": "gpus", field: app}]}))
}

fn plan_for(pods: usize, devices: Value) -> Plan {
    claiming(with_gpus(), "train", pods, "resourceClaimTemplateName", devices).plan()
}

fn gpus_bought(plan: &Plan) -> usize {
    plan.new_nodes.iter().map(|node| node.instance_type.devices.len()).sum()
}

#[test]
fn each_pod_gets_devices_of_its_own_and_its_node_waits_for_their_driver() {
    let plan = plan_for(3, gpus(2));
    assert_eq!((gpus_bought(&plan), unplaced(&plan)), (6, 0));
    assert!(plan.new_nodes.iter().all(|node| node.drivers.iter().eq([DRIVER])));
}

#[test]
fn pods_that_share_a_claim_share_its_devices_and_a_node() {
    let plan = claiming(with_gpus(), "serve", 5, "resourceClaimName", gpus(2)).plan();
    assert_eq!((bought(&plan), unplaced(&plan)), (vec!["e4"], 0));
}

#[test]
fn a_claim_for_all_devices_has_a_node_to_itself() {
    let all = json!({"requests": [{"name": "gpus", "exactly": {"deviceClassName": "gpu", "allocationMode": "All"}}]});
    assert_eq!(bought(&plan_for(3, all)), ["e2"; 3]);
}

#[test]
fn an_alternative_serves_where_the_first_choice_cannot() {
    let choice = |name: &str, count: usize| json!({"name": name, "deviceClassName": "gpu", "count": count});
    let plan = plan_for(
        1,
        json!({"requests": [{"name": "gpus", "firstAvailable": [choice("many", 17), choice("few", 4)]}]}),
    );
    assert_eq!(bought(&plan), ["e8"]);
}

#[test]
fn a_constraint_decides_which_devices_go_together() {
    let constrained = |count, kind: &str| {
        let mut devices = gpus(count);
        devices["constraints"] = json!([{kind: format!("{DRIVER}/link")}]);
        plan_for(1, devices)
    };
    assert_eq!(bought(&constrained(2, "matchAttribute")), ["e4"]);
    assert_eq!(bought(&constrained(2, "distinctAttribute")), ["e8"]);
    let refused = constrained(3, "matchAttribute");
    assert!(
        refused.new_nodes.is_empty() && refused.unplaced[0].reason.contains("gpu.example.com/link"),
        "{refused:?}"
    );
}

#[test]
fn partitionable_devices_are_named_and_not_bought() {
    let mut scenario = claiming(with_gpus(), "train", 1, "resourceClaimTemplateName", gpus(1));
    let device = json!({"name": "mig-0", "consumesCounters": [{"counterSet": "gpu-0", "counters": {}}]});
    let pool = json!({"name": "a", "generation": 1, "resourceSliceCount": 1});
    let slice = json!({"spec": {"driver": DRIVER, "nodeName": "a", "pool": pool, "devices": [device]}});
    let store = Arc::make_mut(&mut scenario.snapshot.devices);
    store.set_slice("a", Some(&serde_json::from_value(slice).unwrap()));
    let published = store.on_node("a");
    let plan = scenario.selling(|size| size.devices = published.clone()).plan();
    assert!(
        plan.new_nodes.is_empty() && plan.unplaced[0].reason.contains("partitionable devices"),
        "{plan:?}"
    );
}
