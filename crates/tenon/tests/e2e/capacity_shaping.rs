//! NodeOverlays and CapacityBuffers.

use serde_json::{Value, json};
use tenon_api::names::{annotation, label};

use crate::{
    capacity::restart_with,
    harness::{Cluster, objects::*, wait_for},
};

const GATES: [&str; 4] =
    ["--feature-gates", "NodeOverlay=true,CapacityBuffer=true", "--buffer-refresh", "1s"];

fn overlay(name: &str, size: &str, spec: Value) -> Value {
    let spec = spec.with("requirements", json!([requirement(label::INSTANCE_TYPE, &[size])]));
    json!({"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": name}, "spec": spec})
}

fn buffer(name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "default"});
    json!({"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer", "metadata": metadata, "spec": spec})
}

/// Waits until the object's reasons, and then its replicas if it has any, read as `wanted`.
async fn wait_for_status(cluster: &Cluster, object: &str, wanted: &str) {
    wait_for(&format!("{object} to be {wanted}"), async || {
        let status = cluster
            .run(&format!("get {object} -o jsonpath={{.status.conditions[*].reason}}/{{.status.replicas}}"));
        if status.trim_end_matches('/') == wanted { Ok(()) } else { Err(status) }
    })
    .await;
}

fn assert_refused(cluster: &Cluster, object: Value, cause: &str) {
    let error = String::from_utf8(cluster.try_create(&[object]).stderr).unwrap();
    assert!(error.contains(cause), "{cause}: {error}");
}

#[tokio::test]
async fn overlays_change_what_is_bought_and_a_missing_crd_stops_nothing() {
    let cluster = Cluster::start().await;
    let refused = [
        (json!({"price": "1", "priceAdjustment": "+1"}), "cannot set both"),
        (json!({"priceAdjustment": "-101%"}), "spec.priceAdjustment"),
        (json!({"priceAdjustment": "10%"}), "spec.priceAdjustment"),
        (json!({"capacity": {"cpu": "1"}}), "cannot set cpu"),
        (json!({"weight": 10001}), "spec.weight"),
    ];
    refused
        .into_iter()
        .for_each(|(spec, cause)| assert_refused(&cluster, overlay("bad", LARGE, spec), cause));

    let discount =
        overlay("discount", LARGE, json!({"priceAdjustment": "-90%", "capacity": {"x.io/key": 2}}));
    cluster.create(&[discount, pool("default", &[SMALL, LARGE]), deployment("web", 1, "1", "1Gi")]);
    cluster.wait_for_pods("web", 1).await;
    assert_eq!(cluster.claims().await[0].label(label::INSTANCE_TYPE), Some(SMALL), "the gate is off");

    cluster.run("delete crd capacitybuffers.autoscaling.x-k8s.io");
    restart_with(&cluster, &GATES).await;
    cluster.create(&[overlay("rival", LARGE, json!({"price": "99"}))]);
    wait_for_status(&cluster, "overlays/discount", "ValidationSucceeded Ready").await;
    wait_for_status(&cluster, "overlays/rival", "Conflict UnhealthyDependents").await;
    cluster.wait_for_event("ConsolidationApproved", LARGE).await;
    let claim = cluster.wait_for_claims(1).await.remove(0);
    assert_eq!(claim.label(label::INSTANCE_TYPE), Some(LARGE));
    assert_eq!(claim.annotation(annotation::PRICE_OVERLAY_APPLIED), Some("true"));

    // The node does not initialize until something advertises the resource, and none is bought meanwhile.
    let mut keyed = deployment("keyed", 1, "1", "1Gi");
    keyed["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] = json!({"x.io/key": 1});
    cluster.create(&[keyed]);
    let node = wait_for("a second node", async || {
        let other = cluster.claims().await.into_iter().find(|other| other.name() != claim.name());
        let other = other.filter(|other| other.annotation(annotation::CAPACITY_OVERLAY_APPLIED).is_some());
        other.and_then(|other| other.node_name().map(str::to_owned)).ok_or("none")
    })
    .await;
    let advertised = json!({"status": {"capacity": {"x.io/key": "2"}, "allocatable": {"x.io/key": "2"}}});
    cluster.run(&format!("patch node/{node} --subresource=status -p {advertised}"));
    cluster.wait_for_pods("keyed", 1).await;
    assert_eq!(cluster.vms_bought().await, 3);
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_buffer_keeps_room_ahead_of_its_workload_and_gives_it_back() {
    let cluster = Cluster::with(&[], &GATES).await;
    let (of_web, of_template) = (json!({"kind": "Deployment", "name": "web"}), json!({"name": "shape"}));
    assert_refused(&cluster, buffer("bad", json!({"podTemplateRef": of_template})), "needs 'replicas'");
    let both = json!({"podTemplateRef": of_template, "scalableRef": of_web, "replicas": 1});
    assert_refused(&cluster, buffer("bad", both), "cannot set both");

    let web = deployment("web", 0, "1200m", "1Gi");
    cluster.create(&[
        pool("default", &[SMALL]),
        buffer("ahead", json!({"scalableRef": of_web, "replicas": 1, "percentage": 100})),
        buffer("shaped", json!({"podTemplateRef": of_template, "limits": {"cpu": "2"}})),
        buffer("huge", json!({"scalableRef": of_web, "replicas": 2_000_000_000})),
        buffer("path", json!({"scalableRef": {"kind": "Deployment", "name": "web/scale"}, "replicas": 1})),
    ]);
    wait_for_status(&cluster, "cb/ahead", "ScalableRefNotFound NotReadyForProvisioning").await;
    wait_for_status(&cluster, "cb/shaped", "PodTemplateNotFound NotReadyForProvisioning").await;
    cluster.create(std::slice::from_ref(&web));
    wait_for_status(&cluster, "cb/ahead", "Resolved FitsExistingCapacity/1").await;
    for unusable in ["cb/huge", "cb/path"] {
        wait_for_status(&cluster, unusable, "ResolutionFailed NotReadyForProvisioning").await;
    }
    cluster.wait_for_event("Unconsolidatable", "CapacityBuffer default/ahead").await;

    restart_with(&cluster, &GATES).await;
    cluster.scale("web", 2);
    wait_for_status(&cluster, "cb/ahead", "Resolved FitsExistingCapacity/2").await;
    cluster.wait_for_pods("web", 2).await;
    cluster.wait_for_claims(4).await;
    assert_eq!(cluster.vms_bought().await, 4, "the first node outlived the restart");

    let metadata = json!({"name": "shape", "namespace": "default"});
    let template = web["spec"]["template"].clone();
    cluster.create(&[
        json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": template}),
    ]);
    cluster.run("delete cb/ahead deployment/web");
    wait_for_status(&cluster, "cb/shaped", "Resolved FitsExistingCapacity/1").await;
    cluster.wait_for_claims(1).await;
    cluster.run("delete cb/shaped");
    cluster.wait_until_empty().await;
    cluster.assert_no_errors_logged();
}
