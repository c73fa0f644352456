//! Nodes that no longer match their pool say why, and are replaced without harm.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde_json::{Value, json};
use tenon_api::{
    Condition, NodeClaim,
    names::{annotation, condition, label},
};
use tenon_sandbox::{CatalogMode, Fault};

use crate::harness::{Cluster, objects::*, wait_for, wait_until, witness::Witness};

const OTHER: &str = "Standard_D2s_v5";

/// Nodes leave it only through drift, or when they are empty.
fn pool_with_budget(name: &str, sizes: &[&str], nodes: &str) -> Value {
    pool(name, sizes)
        .with("spec.disruption", json!({"consolidationPolicy": "WhenEmpty", "budgets": [{"nodes": nodes}]}))
}

pub fn set_team(cluster: &Cluster, pool: &str, team: &str) {
    cluster.patch(
        &format!("nodepool/{pool}"),
        &json!({}).with("spec.template.metadata.labels.team", json!(team)),
    );
}

fn names(claims: &[NodeClaim]) -> BTreeSet<String> {
    claims.iter().map(NodeClaim::name_any).collect()
}

async fn claims_of(cluster: &Cluster, pool: &str) -> Vec<NodeClaim> {
    cluster.claims().await.into_iter().filter(|claim| claim.pool() == Some(pool)).collect()
}

async fn wait_for_drift(cluster: &Cluster, count: usize) -> Vec<Condition> {
    wait_for(&format!("{count} drifted claims"), async || {
        let claims = cluster.claims().await;
        let drifts: Vec<_> =
            claims.iter().filter_map(|c| c.conditions().get(condition::DRIFTED).cloned()).collect();
        if drifts.len() == count { Ok(drifts) } else { Err(drifts) }
    })
    .await
}

async fn wait_until_replaced(cluster: &Cluster, old: &BTreeSet<String>) {
    wait_for("the old claims to go", async || {
        let left = &names(&cluster.claims().await) & old;
        if left.is_empty() { Ok(()) } else { Err(left) }
    })
    .await;
}

async fn wait_for_halt(cluster: &Cluster, pool: &str) -> Condition {
    wait_for("the rollout to halt", async || {
        let conditions = cluster.pool(pool).await.conditions().clone();
        conditions.holding(condition::ROLLOUT_HALTED).cloned().ok_or(conditions)
    })
    .await
}

async fn wait_until_unmarked(cluster: &Cluster) {
    wait_until("every node to be given back", async || {
        let is_marked = |claim: &NodeClaim| {
            claim.annotation(annotation::DISRUPTION).is_some()
                || claim.conditions().is_true(condition::DISRUPTION_REASON)
        };
        !cluster.claims().await.iter().any(is_marked)
            && !cluster.run("get nodes -o json").contains("karpenter.sh/disrupted")
    })
    .await;
}

#[tokio::test]
async fn a_size_that_leaves_the_catalog_is_drift_and_an_outage_is_not() {
    let cluster = Cluster::with(&[], &["--catalog-refresh", "1s"]).await;
    cluster.create(&[pool_with_budget("default", &[SMALL], "1"), deployment("web", 2, "1", "1Gi")]);
    cluster.wait_for_pods("web", 2).await;
    let old = names(&cluster.wait_for_claims(2).await);
    let witness = Witness::of(&cluster, "web").await;

    let listings =
        async || cluster.requests().await.unwrap().iter().filter(|r| r.path.ends_with("/skus")).count();
    for mode in [CatalogMode::Empty, CatalogMode::Error] {
        cluster.fault(Fault::Catalog { mode }).await;
        let before = listings().await;
        wait_until("four bad listings", async || listings().await > before + 4).await;
    }
    // A new process has no earlier listing to hold a partial one against.
    cluster.fault(Fault::StopController).await;
    cluster.fault(Fault::Catalog { mode: CatalogMode::Partial }).await;
    cluster.fault(Fault::StartController { flags: None }).await;
    let before = listings().await;
    wait_until("five listings of three pages", async || listings().await > before + 15).await;
    cluster.fault(Fault::Catalog { mode: CatalogMode::Ok }).await;
    assert_eq!(cluster.events(condition::DRIFTED).await, [""; 0]);

    cluster.fault(Fault::RetireSize { size: SMALL.into() }).await;
    let drifts = wait_for_drift(&cluster, 2).await;
    assert!(drifts.iter().all(|drift| drift.reason == "InstanceTypeNotFound"), "{drifts:?}");
    cluster.wait_for_event("InstanceTypeNotFound", SMALL).await;
    cluster.wait_for_event("DisruptionBlocked", "nothing can replace it: pod default/web-").await;
    assert_eq!((witness.seen().most_disrupted, cluster.vms_bought().await), (0, 2));

    cluster.fault(Fault::RestoreSize { size: SMALL.into() }).await;
    wait_for_drift(&cluster, 0).await;

    cluster.create(&[pool_with_budget("default", &[SMALL, OTHER], "1")]);
    cluster.fault(Fault::RetireSize { size: SMALL.into() }).await;
    wait_until_replaced(&cluster, &old).await;
    cluster.wait_for_pods("web", 2).await;
    assert!(
        cluster.wait_for_claims(2).await.iter().all(|claim| claim.label(label::INSTANCE_TYPE) == Some(OTHER))
    );
    let seen = witness.seen();
    assert_eq!((seen.most_disrupted, seen.fewest_ready, cluster.vms_bought().await), (1, Some(1), 4));
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_change_says_what_changed_and_reverting_it_calls_the_work_off() {
    let cluster = Cluster::start().await;
    let original =
        pool_with_budget("default", &[SMALL], "1").with("spec.template.metadata.labels.team", json!("a"));
    cluster.create(&[original, deployment("web", 1, "1", "1Gi")]);
    let pod = cluster.wait_for_pods("web", 1).await.remove(0);
    let old = cluster.wait_for_claims(1).await.remove(0);

    // Nothing removes the startup taint, so the replacement is never ready.
    let never_ready = |taints| json!({}).with("spec.template.spec.startupTaints", taints);
    let change = never_ready(json!([{"key": "wait", "effect": "NoSchedule"}]));
    cluster.patch("nodepool/default", &change.with("spec.template.metadata.labels.team", json!("b")));
    let drift = wait_for_drift(&cluster, 1).await.remove(0);
    assert_eq!(drift.reason, "NodePoolDrifted");
    assert!(drift.message.starts_with("spec.template.metadata.labels.team: a → b"), "{drift:?}");
    cluster.wait_for_event(condition::DRIFTED, "labels.team: a → b").await;
    cluster.wait_for_event("DisruptionWaitingReadiness", old.node_name().unwrap()).await;

    cluster.patch(
        "nodepool/default",
        &never_ready(Value::Null).with("spec.template.metadata.labels.team", json!("a")),
    );
    cluster.wait_for_event("DisruptionCalledOff", old.name()).await;
    wait_until_unmarked(&cluster).await;
    wait_until("the condition to clear", async || {
        cluster
            .claims()
            .await
            .iter()
            .any(|c| c.name() == old.name() && !c.conditions().is_true(condition::DRIFTED))
    })
    .await;
    assert_eq!(cluster.wait_for_pods("web", 1).await[0].uid(), pod.uid());
    assert_eq!(cluster.events(condition::ROLLOUT_HALTED).await, [""; 0]);
}

#[tokio::test]
async fn a_grown_daemon_set_and_old_age_replace_nodes_first() {
    let cluster = Cluster::start().await;
    cluster.create(&[
        pool_with_budget("default", &[SMALL, LARGE], "1"),
        in_pool(daemon_set("agent", "100m", "64Mi"), "default"),
        in_pool(deployment("web", 1, "1500m", "1Gi"), "default"),
        pool_with_budget("brief", &[SMALL], "1").with("spec.template.spec.expireAfter", json!("80s")),
        in_pool(deployment("aging", 1, "1", "1Gi"), "brief"),
    ]);
    cluster.wait_for_pods("web", 1).await;
    cluster.wait_for_pods("agent", 1).await;
    let (old, aging) =
        (names(&claims_of(&cluster, "default").await), claims_of(&cluster, "brief").await.remove(0));

    cluster.create(&[in_pool(daemon_set("agent", "1", "64Mi"), "default")]);
    cluster
        .wait_for_event(condition::DRIFTED, "(DaemonSetDoesNotFit): DaemonSet default/agent needs 1 of cpu")
        .await;
    wait_until_replaced(&cluster, &old).await;
    cluster.wait_for_pods("web", 1).await;
    cluster.wait_for_pods("agent", 1).await;
    let sizes: Vec<_> = claims_of(&cluster, "default")
        .await
        .iter()
        .map(|c| c.labels()[label::INSTANCE_TYPE].clone())
        .collect();
    assert_eq!(sizes, [LARGE]);

    cluster
        .wait_for_event(condition::DRIFTED, &format!("{}: Drifted is True (Expiring)", aging.name()))
        .await;
    cluster.wait_for_event("DisruptionLaunching", aging.node_name().unwrap()).await;
}

#[tokio::test]
async fn a_broken_image_halts_the_rollout_and_a_fixed_one_completes_it() {
    let cluster = Cluster::with(&[], &["--node-class-refresh", "1s", "--disruption-backoff", "1h"]).await;
    cluster.create(&[
        pool_with_budget("default", &[SMALL], "30%"),
        deployment("web", 50, "1", "1Gi"),
        disruption_budget("web", 10),
    ]);
    cluster.wait_for_pods("web", 50).await;
    let old = names(&cluster.wait_for_claims(50).await);
    let witness = Witness::of(&cluster, "web").await;

    cluster.fault(Fault::BreakImage { version: "1.2.0".into() }).await;
    cluster.fault(Fault::PublishImage { version: "1.2.0".into() }).await;
    let halt = wait_for_halt(&cluster, "default").await;
    assert!(halt.reason == "ReplacementFailed" && halt.message.contains("exit code 34"), "{halt:?}");
    let warnings = "get events --field-selector type=Warning,involvedObject.kind=NodePool";
    wait_until("the pool's warning", async || cluster.run(warnings).contains("RolloutHalted")).await;
    cluster.fault(Fault::KillController).await;
    // Only the new process says this for a node again, so it has read the halt.
    let told = async || {
        cluster.events("DisruptionBlocked").await.iter().filter(|e| e.contains("rollout is halted")).count()
    };
    let before = told().await;
    wait_until("the restarted controller to decide", async || told().await >= before + 90).await;
    wait_until_unmarked(&cluster).await;
    assert_eq!(names(&cluster.wait_for_claims(50).await), old);
    assert_eq!((witness.seen().fewest_ready, cluster.vms_bought().await), (Some(50), 53));

    cluster.fault(Fault::PublishImage { version: "1.3.0".into() }).await;
    wait_until_replaced(&cluster, &old).await;
    cluster.wait_for_pods("web", 50).await;
    let images: Vec<_> =
        cluster.wait_for_claims(50).await.into_iter().filter_map(|c| c.status?.image_id).collect();
    assert!(images.len() == 50 && images.iter().all(|image| image.ends_with("/1.3.0")), "{images:?}");
    let seen = witness.seen();
    assert!(seen.most_disrupted <= 15 && seen.fewest_ready >= Some(40), "{seen:?}");
    assert!(cluster.pool("default").await.conditions().get(condition::ROLLOUT_HALTED).is_none());
}

#[tokio::test]
async fn replacements_that_are_born_drifted_or_break_pods_halt_the_rollout() {
    let flags = ["--disruption-backoff", "1h", "--rollout-ready-timeout", "5s", "--disruption-settle", "5s"];
    let cluster = Cluster::with(&[], &flags).await;
    // A ReplicaSet leaves its running pods alone when its template changes.
    let web = deployment("web", 2, "1", "1Gi").with("kind", json!("ReplicaSet"));
    let never_empty =
        pool_with_budget("default", &[SMALL], "1").with("spec.disruption.consolidateAfter", json!("Never"));
    cluster.create(&[never_empty, web]);
    cluster.wait_for_pods("web", 2).await;
    let old = names(&cluster.wait_for_claims(2).await);

    // As another controller might, something rewrites the new claim so that it never matches.
    set_team(&cluster, "default", "a");
    let new =
        wait_for("a replacement", async || (&names(&cluster.claims().await) - &old).pop_first().ok_or(()))
            .await;
    cluster.run(&format!("annotate --overwrite nodeclaim/{new} {}=1", annotation::POOL_HASH));
    let halt = wait_for_halt(&cluster, "default").await;
    assert!(halt.reason == "ReplacementDrifted" && halt.message.contains(&new), "{halt:?}");
    wait_until_unmarked(&cluster).await;
    assert!(names(&cluster.wait_for_claims(3).await).is_superset(&old));

    let unhealthy =
        json!({"spec": {"template": {"metadata": {"labels": {"kwok.x-k8s.io/stage": "unhealthy"}}}}});
    cluster.patch("replicaset/web", &unhealthy);
    set_team(&cluster, "default", "b");
    cluster.wait_for_event(condition::ROLLOUT_HALTED, "(PodsNotReady): pod default/web-").await;
    let staying = cluster.claims().await.into_iter().filter(|claim| claim.deleted_at().is_none());
    assert_eq!(staying.filter(|claim| old.contains(claim.name())).count(), 1);
}
