//! `tenon catalog`.

use serde_json::json;

use crate::cli::{Folder, assert_has, each, workload};

#[test]
fn filters_narrow_the_sizes_and_their_offerings() {
    let pool = "{apiVersion: karpenter.sh/v1, kind: NodePool, metadata: {name: p}, spec: {template: {spec: {
        nodeClassRef: {group: g, kind: K, name: c},
        requirements: [{key: topology.kubernetes.io/zone, operator: In, values: [eastus-2]}]}}}}";
    let folder = Folder::with(&[("pool.yaml", pool)]);
    let found = folder.tenon("catalog --catalog catalog.json --min-memory 9Gi -f pool.yaml -o json").json(0);
    assert_eq!(each(&found["instanceTypes"], "name"), json!(["large"]));
    assert_eq!(each(&found["instanceTypes"][0]["offerings"], "zone"), json!(["eastus-2"]));

    let listed = folder.tenon("catalog d4as_v5 --family d --arch amd64");
    assert_has(listed.text(0), "Standard_D4as_v5  amd64");
    assert_has(listed.text(0), "\n1 size.");
}

#[test]
fn an_export_plans_as_the_built_in_table_does() {
    let folder = Folder::with(&[("web.yaml", &workload("Deployment", "web", "replicas: 7", "1500m"))]);
    folder.write("export.json", folder.tenon("catalog --family D,E,F -o json").text(0));
    let [built_in, exported] = ["", " --catalog export.json"]
        .map(|flag| folder.tenon(&format!("plan -f web.yaml -o json{flag}")).json(0));
    assert_eq!(built_in["nodeClaims"], exported["nodeClaims"]);
    assert!(exported["hourlyCost"].as_f64().unwrap() > 0.0);
}

#[test]
fn an_empty_zone_is_no_zone() {
    let offering = json!({"zone": "", "capacityType": "spot"});
    let size = json!({"name": "s", "capacity": {}, "allocatable": {}, "offerings": [offering]});
    let folder = Folder::with(&[("own.json", &json!({"instanceTypes": [size]}).to_string())]);
    let found = folder.tenon("catalog --catalog own.json -o json").json(0);
    assert_eq!(found["instanceTypes"][0]["offerings"][0]["zone"], "0");
}
