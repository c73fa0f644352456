//! The fields of Kubernetes 1.35 to 1.37 that change where a pod can go, from the objects to a checked plan.

use k8s_openapi::api::{core::v1 as core, storage::v1 as storage};
use serde_json::{Value, json};
use tenon_api::NodePool;
use tenon_planner::{Options, checked_plan};

use crate::{
    Index,
    tests::{apply, at, claim, pod, run, snapshot},
};

const RESTART_ALL: &str = "RestartAllContainersOnContainerExits";

fn with_pool(taints: Value) -> Index {
    let (mut index, mut spec) = (Index::default(), claim("", json!({}))["spec"].take());
    spec["taints"] = taints;
    apply::<NodePool>(
        &mut index,
        json!({"metadata": {"name": "pool"}, "spec": {"template": {"spec": spec}}}),
    );
    index
}

/// A Node that no claim made, with room for two pods.
fn add_foreign(index: &mut Index, name: &str, features: &[&str]) {
    let status = json!({"allocatable": {"cpu": "2", "pods": "10"}, "declaredFeatures": features});
    apply::<core::Node>(index, json!({"metadata": {"name": name}, "status": status}));
}

fn add_pending(index: &mut Index, fields: &Value) {
    let mut pod = pod("pending", None);
    pod["spec"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    apply::<core::Pod>(index, pod);
}

/// What becomes of the one pending pod: its node's name, `bought`, or the reason that it has no place.
fn fate(index: &Index) -> String {
    let snapshot = snapshot(index);
    let plan = checked_plan(&snapshot, &Options::default()).unwrap();
    let existing = plan.existing.iter().map(|placement| snapshot.nodes[placement.node].name.clone());
    let new = plan.new_nodes.iter().map(|_| "bought".to_owned());
    existing.chain(new).chain(plan.unplaced.iter().map(|unplaced| unplaced.reason.clone())).collect()
}

#[test]
fn gt_and_lt_tolerations_compare_the_taints_value_with_their_own() {
    for (taint, operator, value, is_tolerated) in [
        ("950", "Gt", "900", true),
        ("900", "Gt", "900", false),
        ("99", "Gt", "900", false),
        ("99", "Lt", "900", true),
        ("900", "Lt", "900", false),
        ("0", "Gt", "-1", true),
        ("0950", "Gt", "900", false),
        ("950", "Gt", "+900", false),
        ("high", "Gt", "900", false),
        ("9223372036854775808", "Gt", "900", false),
        ("900", "Novel", "900", false),
    ] {
        let mut index = with_pool(json!([{"key": "sla", "value": taint, "effect": "NoSchedule"}]));
        add_pending(
            &mut index,
            &json!({"tolerations": [{"key": "sla", "operator": operator, "value": value}]}),
        );
        assert_eq!(fate(&index) == "bought", is_tolerated, "{taint} {operator} {value}");
    }
}

#[test]
fn a_pod_goes_only_where_the_features_that_it_uses_are_declared() {
    let container = |field: &str, value: Value| json!({"initContainers": [{"name": "i", field: value}]});
    let mount = json!([{"name": "v", "mountPath": "/v", "bindMountOptions": ["noexec"]}]);
    for (feature, fields) in [
        (RESTART_ALL, container("restartPolicyRules", json!([{"action": "RestartAllContainers"}]))),
        ("UserNamespacesHostNetworkSupport", json!({"hostNetwork": true, "hostUsers": false})),
        ("VolumeBindMountOptions", container("volumeMounts", mount)),
    ] {
        let mut index = with_pool(json!([]));
        add_pending(&mut index, &fields);
        add_foreign(&mut index, "old", &["Novel"]);
        assert!(fate(&index).contains(feature), "{feature}: {}", fate(&index));
        add_foreign(&mut index, "recent", &["Novel", feature]);
        assert_eq!(fate(&index), "recent");
        index.remove::<core::Node>("recent");

        // A full node of the pool shows what the next one will declare.
        run(&mut index, claim("own", json!({})), "2");
        let status = json!({"allocatable": {"cpu": "2", "pods": "10"}, "declaredFeatures": [feature]});
        let node =
            json!({"metadata": {"name": "own"}, "spec": {"providerID": "cloud://own"}, "status": status});
        apply::<core::Node>(&mut index, node);
        ["a", "b"].into_iter().for_each(|name| apply::<core::Pod>(&mut index, pod(name, Some("own"))));
        assert_eq!(fate(&index), "bought");

        let mut drifted = json!(index.claim("own").unwrap());
        let conditions = drifted["status"]["conditions"].as_array_mut().unwrap();
        conditions.push(json!({"type": "Drifted", "status": "True", "reason": "ImageDrift", "message": "", "lastTransitionTime": at(0)}));
        drifted["metadata"]["resourceVersion"] = "6".into();
        apply::<tenon_api::NodeClaim>(&mut index, drifted);
        assert_eq!(fate(&index), "bought", "a rollout needs a replacement for such pods");
    }
}

#[test]
fn a_resize_that_is_infeasible_takes_no_room_now_or_for_the_successor() {
    let resized = |reason: Option<&str>| {
        let mut pod = pod("resized", Some("node"));
        pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "64".into();
        let condition =
            reason.map(|reason| json!({"type": "PodResizePending", "status": "True", "reason": reason}));
        let held =
            json!({"name": "c", "allocatedResources": {"cpu": "1"}, "resources": {"requests": {"cpu": "1"}}});
        pod["status"] = json!({"conditions": condition.as_slice(), "containerStatuses": [held]});
        pod
    };
    for (reason, millicores) in [("Deferred", 64_000), ("Infeasible", 1000)] {
        let mut index = Index::default();
        // The kubelet gives its verdict a moment after the spec has changed.
        [None, Some(reason), Some(reason)]
            .into_iter()
            .for_each(|it| apply::<core::Pod>(&mut index, resized(it)));
        let pod = index.pods_on("node").next().unwrap();
        assert_eq!([pod, &pod.as_successor()].map(|pod| pod.shape.requests.cpu), [millicores; 2], "{reason}");
    }
}

#[test]
fn a_pod_level_resize_counts_at_the_largest_of_spec_allocated_and_actuated() {
    for (spec, allocated, actuated, reason, millicores) in [
        ("2", "2", "4", "", 4000),
        ("2", "3", "2", "", 3000),
        ("8", "2", "2", "Deferred", 8250),
        ("64", "2", "2", "Infeasible", 2000),
    ] {
        let (mut index, mut pod) = (Index::default(), pod("resized", Some("node")));
        pod["spec"]["resources"] = json!({"requests": {"cpu": spec}});
        // The status includes it, and the spec does not.
        pod["spec"]["overhead"] = json!({"cpu": "250m"});
        pod["status"] = json!({
            "allocatedResources": {"cpu": allocated},
            "resources": {"requests": {"cpu": actuated}},
            "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
        });
        apply::<core::Pod>(&mut index, pod);
        assert_eq!(index.pods_on("node").next().unwrap().shape.requests.cpu, millicores, "{spec} {reason}");
    }
}

#[test]
fn a_pod_that_is_being_bound_holds_its_room_and_keeps_its_node() {
    let mut index = with_pool(json!([]));
    add_foreign(&mut index, "node", &[]);
    for name in ["a", "b"] {
        let mut binding = pod(name, None);
        binding["status"] = json!({"nominatedNodeName": "node"});
        apply::<core::Pod>(&mut index, binding);
    }
    add_pending(&mut index, &json!({}));
    assert_eq!((fate(&index).as_str(), snapshot(&index).nodes[0].nominated), ("bought", true));
}

/// A pending pod with one volume of the driver `csi`.
fn with_volume() -> Index {
    let mut index = with_pool(json!([]));
    let class =
        json!({"metadata": {"name": "s"}, "provisioner": "csi", "volumeBindingMode": "WaitForFirstConsumer"});
    apply::<storage::StorageClass>(&mut index, class);
    let claim =
        json!({"metadata": {"name": "data", "namespace": "default"}, "spec": {"storageClassName": "s"}});
    apply::<core::PersistentVolumeClaim>(&mut index, claim);
    add_pending(
        &mut index,
        &json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}),
    );
    index
}

fn register(index: &mut Index, node: &str, count: Option<u32>) {
    let drivers = json!([{"name": "csi", "nodeID": node, "allocatable": {"count": count}}]);
    apply::<storage::CSINode>(index, json!({"metadata": {"name": node}, "spec": {"drivers": drivers}}));
}

#[test]
fn an_attach_limit_is_followed_as_it_changes() {
    let mut index = with_volume();
    add_foreign(&mut index, "node", &[]);
    for (count, expected) in [(Some(1), "node"), (Some(0), "bought"), (None, "node")] {
        register(&mut index, "node", count);
        assert_eq!(fate(&index), expected);
    }
}

#[test]
fn a_driver_that_keeps_pods_off_nodes_without_it_stops_purchases_where_it_never_registers() {
    let require = |index: &mut Index, is_required: bool| {
        let spec = json!({"preventPodSchedulingIfMissing": is_required});
        apply::<storage::CSIDriver>(index, json!({"metadata": {"name": "csi"}, "spec": spec}));
    };
    let own_node = |metadata: Value| json!({"metadata": metadata, "spec": {"providerID": "cloud://own"}, "status": {"allocatable": {"cpu": "2", "pods": "10"}}});
    let mut index = with_volume();
    add_foreign(&mut index, "foreign", &[]);
    require(&mut index, false);
    assert_eq!(fate(&index), "foreign");
    require(&mut index, true);
    assert_eq!(fate(&index), "bought");

    run(&mut index, claim("own", json!({})), "2");
    apply::<core::Node>(&mut index, own_node(json!({"name": "own", "creationTimestamp": at(0)})));
    assert_eq!(fate(&index), "own", "the driver has had no time to register");
    let old = json!({"name": "own", "creationTimestamp": "2025-01-01T00:00:00Z", "deletionTimestamp": at(0)});
    apply::<core::Node>(&mut index, own_node(old));
    assert!(fate(&index).contains("CSI driver csi"), "{}", fate(&index));
    index.remove::<core::Node>("own");
    index.remove::<tenon_api::NodeClaim>("own");
    assert!(fate(&index).contains("CSI driver csi"), "the node is remembered: {}", fate(&index));

    let set =
        json!({"metadata": {"name": "csi", "namespace": "n"}, "spec": {"selector": {}, "template": {}}});
    apply::<k8s_openapi::api::apps::v1::DaemonSet>(&mut index, set);
    assert_eq!(fate(&index), "bought");
    register(&mut index, "foreign", None);
    assert_eq!(fate(&index), "foreign");
}

#[test]
fn a_driver_that_leaves_with_the_pools_last_node_is_expected_on_the_next() {
    let mut index = with_volume();
    let required = json!({"metadata": {"name": "csi"}, "spec": {"preventPodSchedulingIfMissing": true}});
    apply::<storage::CSIDriver>(&mut index, required);
    run(&mut index, claim("own", json!({})), "2");
    register(&mut index, "own", None);
    let metadata = json!({"name": "own", "deletionTimestamp": at(0)});
    apply::<core::Node>(&mut index, json!({"metadata": metadata, "spec": {"providerID": "cloud://own"}}));
    index.remove::<storage::CSINode>("own");
    index.remove::<core::Node>("own");
    index.remove::<tenon_api::NodeClaim>("own");
    assert_eq!(fate(&index), "bought");
}
