//! The sizes of pods that do not exist yet.

use k8s_openapi::api::{apps::v1 as apps, core::v1 as core, node::v1::RuntimeClass};
use serde_json::{Value, json};

use crate::{
    Index,
    tests::{apply, pod},
};

fn workload(name: &str, pod_spec: Value) -> Value {
    json!({"metadata": {"name": name, "namespace": "default"}, "spec": {"selector": {}, "template": {"spec": pod_spec}}})
}

#[test]
fn a_daemon_set_takes_the_defaults_and_overhead_that_its_pods_will_get() {
    let mut index = Index::default();
    let spec = json!({"runtimeClassName": "kata", "containers": [{"name": "c"}]});
    apply::<apps::DaemonSet>(&mut index, workload("agent", spec));
    let limits = json!({"limits": [{"type": "Container", "defaultRequest": {"cpu": "300m"}}]});
    apply::<core::LimitRange>(
        &mut index,
        json!({"metadata": {"name": "all", "namespace": "default"}, "spec": limits}),
    );
    let overhead = json!({"podFixed": {"cpu": "50m"}});
    apply::<RuntimeClass>(
        &mut index,
        json!({"metadata": {"name": "kata"}, "handler": "kata", "overhead": overhead}),
    );
    let cpu = |index: &mut Index| {
        index.apply_templates();
        index.daemon_sets().next().unwrap().shape.requests.cpu
    };
    assert_eq!(cpu(&mut index), 350);
    index.remove::<core::LimitRange>("default/all");
    assert_eq!(cpu(&mut index), 50);
}

#[test]
fn a_pod_that_was_resized_before_it_was_first_seen_has_a_successor_of_its_templates_size() {
    let cases = [
        (json!({"generation": 2}), 6000),
        (json!({}), 6000),
        // A webhook made it smaller than its template, and will do the same for its successor.
        (json!({"generation": 1}), 1000),
        (json!({"generation": 2, "annotations": {"vpaUpdates": ""}}), 1000),
    ];
    for (metadata, millicores) in cases {
        let (mut index, mut resized) = (Index::default(), pod("db-0", Some("node")));
        resized["metadata"].as_object_mut().unwrap().extend(metadata.as_object().unwrap().clone());
        resized["metadata"]["ownerReferences"][0]["kind"] = "StatefulSet".into();
        apply::<core::Pod>(&mut index, resized);
        let container = json!({"name": "c", "resources": {"requests": {"cpu": "6"}}});
        apply::<apps::StatefulSet>(&mut index, workload("web", json!({"containers": [container]})));
        index.apply_templates();
        let pod = index.pods_on("node").next().unwrap();
        assert_eq!(
            [pod, &pod.as_successor()].map(|it| it.shape.requests.cpu),
            [1000, millicores],
            "{metadata}"
        );
    }
}
