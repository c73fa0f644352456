//! Which nodes go first, and what keeps a node.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::{Value, json};
use tenon_api::names::{annotation, label};

use crate::harness::{Cluster, node_name, objects::*, wait_for, wait_until, witness::Witness};

const SIZE: &str = "Standard_D4as_v5";

fn set_budget(cluster: &Cluster, nodes: &str) {
    cluster.patch("nodepool/default", &json!({}).with("spec.disruption.budgets", json!([{"nodes": nodes}])));
}

fn bound_pod(name: &str, node: &str) -> Value {
    let spec =
        deployment(name, 1, "500m", "64Mi")["spec"]["template"]["spec"].clone().with("nodeName", json!(node));
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "default", "labels": {"app": "bare"}}, "spec": spec})
}

#[tokio::test]
async fn the_emptiest_node_goes_first_whatever_it_is_called() {
    let cluster = Cluster::start().await;
    cluster.create(&[pool("default", &[SIZE])]);
    set_budget(&cluster, "0");
    let spec = pool("default", &[SIZE])["spec"]["template"]["spec"].clone();
    let loads = [("default-9", 3), ("default-23", 1), ("0-odd", 0)];
    cluster.create(&loads.map(|(name, _)| {
        let metadata = json!({"name": name, "labels": {label::NODE_POOL: "default"}});
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": spec})
    }));
    let claims = cluster.wait_for_claims(3).await;
    let node =
        |claim: &str| claims.iter().find(|c| c.name() == claim).unwrap().node_name().unwrap().to_owned();
    let pods = loads.iter().flat_map(|(claim, pods)| {
        (0..*pods).map(move |n| bound_pod(&format!("on-{claim}-{n}"), &node(claim)))
    });
    cluster.create(&pods.collect::<Vec<_>>());
    cluster.wait_for_pods("bare", 4).await;
    cluster
        .wait_for_event("DisruptionBlocked", "spec.disruption.budgets[0] of NodePool default (nodes: 0)")
        .await;

    let witness = Witness::of(&cluster, "bare").await;
    set_budget(&cluster, "1");
    assert_eq!(cluster.wait_for_claims(1).await[0].name(), "default-9");
    let seen = witness.seen();
    assert_eq!((seen.disrupted, seen.most_disrupted), (vec![node("0-odd"), node("default-23")], 1));
    cluster.wait_for_event("Unconsolidatable", "NodeClaim/default-9: The node is kept: it costs $").await;
}

#[tokio::test]
async fn a_protected_job_that_lands_just_before_removal_keeps_the_node_until_it_is_done() {
    let cluster = Cluster::with(&[], &["--disruption-settle", "8s"]).await;
    let policy = json!({"apiVersion": "tenon.dev/v1alpha1", "kind": "DisruptionPolicy", "metadata": {"name": "hold"}, "spec": {"paused": true}});
    cluster.create(&[policy, pool("default", &[SIZE]), deployment("web", 1, "1", "1Gi")]);
    let node = node_name(&cluster.wait_for_pods("web", 1).await[0]).unwrap().to_owned();
    cluster.scale("web", 0);
    cluster
        .wait_for_event(
            "DisruptionBlocked",
            "DisruptionPolicy hold is paused, so no node is disrupted as Empty",
        )
        .await;

    let witness = Witness::of(&cluster, "bare").await;
    cluster.run("delete disruptionpolicy hold");
    wait_until("the empty node to be tainted", async || witness.seen().most_disrupted == 1).await;
    let job =
        bound_pod("job", &node).with("metadata.annotations", json!({annotation::DO_NOT_DISRUPT: "true"}));
    let pods = Api::<Pod>::default_namespaced(cluster.client());
    let job = pods.create(&PostParams::default(), &serde_json::from_value(job).unwrap()).await.unwrap();
    cluster.wait_for_event("DisruptionCalledOff", &node).await;
    cluster
        .wait_for_event("DisruptionBlocked", "pod default/job has the annotation karpenter.sh/do-not-disrupt")
        .await;
    wait_for("the taint to go", async || {
        let taints = cluster.nodes().await.remove(0).spec.unwrap().taints;
        taints.map_or(Ok(()), Err)
    })
    .await;

    cluster.patch("nodepool/default", &json!({}).with("spec.template.metadata.labels.team", json!("b")));
    cluster.wait_for_event("DisruptionBlocked", "The drifted node is kept: pod default/job").await;
    assert_eq!(cluster.wait_for_pods("bare", 1).await[0].uid(), job.uid());
    cluster.run(r#"patch pod/job --subresource=status --type=merge -p {"status":{"phase":"Succeeded"}}"#);
    cluster.wait_until_empty().await;
    assert_eq!((cluster.events("Evicted").await.len(), cluster.vms_bought().await), (0, 1));
}
