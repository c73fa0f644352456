//! Static pools, node repair, and claims without a pool.

use serde_json::{Value, json};
use tenon_api::{
    NodeClaim, Status,
    names::{annotation, condition, label},
};
use tenon_sandbox::{Fault, NodeHealth};

use crate::drift::set_team;
use crate::harness::{Cluster, node_name, objects::*, wait_for, wait_until};

/// A claim that no pool owns.
pub fn lone_claim(name: &str) -> Value {
    let spec = pool(name, &[SMALL])["spec"]["template"]["spec"].take();
    json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": name}, "spec": spec})
}

pub async fn restart_with(cluster: &Cluster, flags: &[&str]) {
    cluster.fault(Fault::StopController).await;
    cluster
        .fault(Fault::StartController { flags: Some(flags.iter().map(|&flag| flag.into()).collect()) })
        .await;
}

/// Sets a Node's condition, as a problem detector does.
pub fn report(cluster: &Cluster, node: &str, kind: &str, status: &str) {
    let condition = json!({"type": kind, "status": status, "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let patch = json!({"status": {"conditions": [condition]}});
    cluster.run(&format!("patch node/{node} --subresource=status -p {patch}"));
}

pub async fn wait_until_gone(cluster: &Cluster, claim: &str) {
    let is_gone = async || cluster.claims().await.iter().all(|other| other.name() != claim);
    wait_until(&format!("{claim} to go"), is_gone).await;
}

async fn wait_for_refusal(cluster: &Cluster, kind: &str, cause: &str) {
    wait_for(&format!("{kind} to name {cause:?}"), async || {
        let found = cluster.pool("fixed").await.conditions().get(kind).cloned();
        found.clone().filter(|c| c.status == Status::False && c.message.contains(cause)).ok_or(found)
    })
    .await;
}

fn fixed(replicas: usize) -> Value {
    pool("fixed", &[SMALL]).with("spec.replicas", json!(replicas))
}

#[tokio::test]
async fn a_static_pool_holds_its_replicas_through_scaling_and_drift() {
    let cluster = Cluster::start().await;
    cluster.create(&[fixed(2).with("spec.limits", json!({"nodes": 3}))]);
    wait_for_refusal(&cluster, condition::READY, "StaticCapacity=true").await;
    assert_eq!(cluster.vms_bought().await, 0);

    restart_with(&cluster, &["--feature-gates", "StaticCapacity=true"]).await;
    cluster.wait_for_claims(2).await;
    cluster.run("scale nodepool/fixed --replicas=5");
    wait_for_refusal(&cluster, condition::REPLICAS_LAUNCHED, "3 nodes of 5: limits.nodes is 3").await;
    cluster.wait_for_claims(3).await;

    let protected = deployment("kept", 1, "1200m", "1Gi")
        .with("spec.template.metadata.annotations", json!({annotation::DO_NOT_DISRUPT: "true"}));
    cluster.create(&[protected, deployment("web", 1, "1200m", "1Gi"), deployment("big", 1, "3", "1Gi")]);
    cluster.wait_for_event("FailedScheduling", "fixed number of nodes").await;
    let (kept, web) = (cluster.wait_for_pods("kept", 1).await, cluster.wait_for_pods("web", 1).await);
    for (replicas, hosts) in [(2, vec![&kept[0], &web[0]]), (1, vec![&kept[0]])] {
        cluster.run(&format!("scale nodepool/fixed --replicas={replicas}"));
        let claims = cluster.wait_for_claims(replicas).await;
        assert!(hosts.iter().all(|pod| claims.iter().any(|claim| claim.node_name() == node_name(pod))));
    }

    cluster.run("delete deployment kept web big");
    let old = cluster.claims().await.remove(0);
    set_team(&cluster, "fixed", "a");
    wait_until_gone(&cluster, old.name()).await;
    assert_eq!(cluster.wait_for_claims(1).await[0].label("team"), Some("a"));
    assert_eq!(cluster.vms_bought().await, 4, "the drifted node gets one replacement");
    cluster.run("scale nodepool/fixed --replicas=0");
    cluster.wait_until_empty().await;
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_static_pool_backs_off_and_obeys_the_spending_cap() {
    let flags = ["--feature-gates", "StaticCapacity=true", "--max-hourly-spend", "0.3"];
    let cluster = Cluster::with(&[], &[&flags[..], &["--launch-backoff", "1h"]].concat()).await;
    cluster.fault(Fault::FailCse { count: 2 }).await;
    cluster.create(&[fixed(1)]);
    wait_for_refusal(&cluster, condition::REPLICAS_LAUNCHED, "backing off").await;
    cluster.wait_until_empty().await;
    assert_eq!(cluster.vms_bought().await, 2);

    // A change to the pool ends its back-off.
    cluster.create(&[fixed(5)]);
    wait_for_refusal(&cluster, condition::REPLICAS_LAUNCHED, "2 nodes of 5").await;
    cluster.wait_for_claims(2).await;
    assert!(cluster.resources().await.unwrap().hourly_cost() <= 0.3);

    restart_with(&cluster, &flags[..2]).await;
    cluster.create(&[fixed(0)]);
    cluster.wait_until_empty().await;
    cluster.fault(Fault::fail_allocation(SMALL)).await;
    cluster.create(&[fixed(1)]);
    wait_for_refusal(&cluster, condition::REPLICAS_LAUNCHED, "0 nodes of 1").await;
    cluster.wait_until_empty().await;
}

#[tokio::test]
async fn an_unhealthy_node_is_replaced_unless_too_many_are() {
    let flags = ["--feature-gates", "NodeRepair=true", "--node-repair-toleration", "2s"];
    let cluster = Cluster::with(&[], &flags).await;
    let frozen = pool("default", &[SMALL]).with("spec.disruption.budgets", json!([{"nodes": "0"}]));
    let protected = deployment("web", 3, "1200m", "1Gi")
        .with("spec.template.metadata.annotations", json!({annotation::DO_NOT_DISRUPT: "true"}));
    cluster.create(&[frozen, protected, disruption_budget("web", 0)]);
    cluster.wait_for_pods("web", 3).await;
    let claims = cluster.wait_for_claims(3).await;
    let node = |claim: &NodeClaim| claim.node_name().unwrap().to_owned();

    cluster.fault(Fault::StopController).await;
    for claim in &claims[..2] {
        report(&cluster, &node(claim), "kubernetes.azure.com/NodeHealthy", "False");
    }
    cluster.fault(Fault::StartController { flags: None }).await;
    for claim in &claims[..2] {
        cluster.wait_for_event("NodeRepairBlocked", claim.name()).await;
    }
    assert!(cluster.claims().await.iter().all(|claim| claim.deleted_at().is_none()));

    report(&cluster, &node(&claims[1]), "kubernetes.azure.com/NodeHealthy", "True");
    wait_until_gone(&cluster, claims[0].name()).await;
    cluster.fault(Fault::NodeHealth { node: node(&claims[2]), health: NodeHealth::NotReady }).await;
    cluster.wait_for_event("NodeRepairing", "Ready=False for 2s").await;
    wait_until_gone(&cluster, claims[2].name()).await;
    cluster.wait_for_pods("web", 3).await;
    assert!(cluster.wait_for_claims(3).await.iter().any(|claim| claim.name() == claims[1].name()));
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_claim_without_a_pool_gets_a_node_that_only_its_deletion_removes() {
    let cluster = Cluster::start().await;
    let claim = lone_claim("lone")
        .with("spec.requirements", json!([requirement(label::INSTANCE_TYPE, &[SMALL, LARGE])]))
        .with("spec.resources.requests.cpu", json!("3"))
        .with("metadata.labels.team", json!("a"));
    let web = deployment("web", 1, "1", "1Gi").with_pod("nodeSelector", json!({"team": "a"}));
    cluster.create(&[claim, web]);
    cluster.wait_for_pods("web", 1).await;
    let claim = cluster.wait_for_claims(1).await.remove(0);
    assert_eq!((claim.pool(), claim.label(label::INSTANCE_TYPE)), (None, Some(LARGE)));

    // It stays while consolidation removes an empty node beside it, and repair is off by default.
    cluster.scale("web", 0);
    report(&cluster, claim.node_name().unwrap(), "PreemptionScheduled", "True");
    let pooled = deployment("pooled", 1, "1", "1Gi").with_pod("nodeSelector", json!({label::NODE_POOL: "p"}));
    cluster.create(&[pool("p", &[SMALL]), pooled]);
    cluster.wait_for_pods("pooled", 1).await;
    cluster.scale("pooled", 0);
    assert_eq!(cluster.wait_for_claims(1).await[0].name(), "lone");
    cluster.run("delete nodeclaim lone --wait=false");
    cluster.wait_until_empty().await;
    cluster.assert_no_errors_logged();
}
