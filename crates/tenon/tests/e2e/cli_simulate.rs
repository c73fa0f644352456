//! `tenon simulate`.

use serde_json::json;

use crate::{
    cli::{Folder, assert_has, workload},
    harness::objects::{SMALL, pool},
};

/// Each pod needs a node of its own.
fn folder(load: &str) -> Folder {
    let (web, pool) = (workload("Deployment", "web", "replicas: 2", "1500m"), pool("main", &[SMALL]));
    Folder::with(&[("in/web.yaml", &web), ("in/pool.json", &pool.to_string()), ("load.csv", load)])
}

#[test]
fn a_load_costs_its_node_hours_and_less_with_a_reservation() {
    let folder = folder("time,workload,replicas\n10m,web,4\n20m,web,1\n30m,web,1\n");
    let spec = json!({"reservedInstances": {"size": SMALL, "count": 2}});
    let reserved = json!({"apiVersion": "tenon.dev/v1alpha1", "kind": "Commitment", "metadata": {"name": "two"}, "spec": spec});
    folder.write("reserved.json", reserved.to_string());
    let node = folder.tenon("plan -f in -o json").json(0)["nodeClaims"][0]["price"].as_f64().unwrap();

    let report = folder.tenon("simulate -f in --load load.csv --compare reserved.json -o json").json(0);
    let number = |pointer: &str| report.pointer(pointer).unwrap().as_f64().unwrap();
    let least = node * (2.0 + 4.0 + 1.0) / 6.0;
    assert!((number("/freshPlanCost") - least).abs() < 1e-6, "{report}");
    assert!((least..1.1 * least).contains(&number("/cost")), "{report}");
    assert_eq!((&report["vmsBought"], &report["peakPods"]), (&json!(2), &json!(4)));
    // Two pods wait for the default 15 s and 35 s, and a little more.
    assert!((100.0..140.0).contains(&number("/pendingPodSeconds")), "{report}");
    assert!(number("/compared/cost") < 0.5 * number("/cost"), "{report}");
    assert!((83.0..90.0).contains(&number("/compared/commitments/0/usedPercent")), "{report}");
}

#[test]
fn an_unknown_workload_is_an_error_with_its_line() {
    let run = folder("time,workload,replicas\n0,web,1\n1h,wed,2\n").tenon("simulate -f in --load load.csv");
    assert_has(run.error(), "load.csv:3: the manifests have no workload default/wed");
}
