//! Each kind of write that the controller makes, under the shipped roles and CRDs and beside the real workload
//! controllers. The simulator's scripts have the cases that go wrong.

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::{ResourceExt, api::ListParams};
use serde_json::json;
use tenon_api::names::{annotation, condition, label};
use tenon_sandbox::{DetachMode, Fault};
use tenon_sim::{Kind, normal, warning};

use crate::harness::{Cluster, node_name, objects::*, wait_for, wait_until, witness::Witness};

#[tokio::test]
async fn nodes_come_step_by_step_and_go_past_budgets_volumes_and_single_replicas() {
    let cluster = Cluster::with(&[], &["--batch-max-duration=2s"]).await;
    pods_get_nodes_and_nothing_is_left_after_them(&cluster).await;
    tokio::join!(
        a_single_replica_has_a_ready_pod_throughout_its_move(&cluster),
        a_stateful_set_moves_once_its_disk_is_detached(&cluster),
        a_grace_period_ends_a_drain_that_a_budget_holds_up(&cluster),
    );
    cluster.run("delete deployments,statefulsets,nodepools --all");
    cluster.wait_until_empty().await;
    assert_eq!(cluster.vms_bought().await, 3 + 2 + 2 + 2);
    cluster.assert_no_errors_logged();
}

async fn pods_get_nodes_and_nothing_is_left_after_them(cluster: &Cluster) {
    cluster.create(&[
        pool("default", &[SMALL]),
        daemon_set("agent", "100m", "64Mi"),
        deployment("web", 3, "1", "1Gi"),
    ]);
    cluster.wait_for_pods("web", 3).await;
    cluster.wait_for_pods("agent", 3).await;
    let claims = cluster.wait_for_claims(3).await;
    let step = |reason| normal(reason).on(Kind::NodeClaim, claims[0].name());
    for reason in [condition::LAUNCHED, condition::REGISTERED, condition::INITIALIZED] {
        cluster.wait_for_match(step(reason).naming("True")).await;
    }
    let table = cluster.run("get nodeclaims -o wide");
    assert!(table.contains(SMALL) && table.contains("on-demand") && table.contains("azure:///"), "{table}");
    wait_until("the pool to count its nodes", async || {
        cluster.pool("default").await.status.unwrap().nodes == 3
    })
    .await;

    cluster.run("delete deployment web");
    cluster.wait_until_empty().await;
    for reason in [condition::DRAINED, condition::INSTANCE_TERMINATING, "Finalized"] {
        cluster.wait_for_match(step(reason)).await;
    }
    assert_eq!(cluster.vms_bought().await, 3);
}

async fn a_single_replica_has_a_ready_pod_throughout_its_move(cluster: &Cluster) {
    let app = |name| in_pool(deployment(name, 1, "100m", "64Mi"), "surging");
    let solo = annotated(app("solo"), "sandbox.tenon.dev/ready-after", "3s");
    let recreated = annotated(app("recreated"), annotation::SURGE, "true")
        .with("spec.strategy", json!({"type": "Recreate"}));
    let budget = json!({"selector": {"matchLabels": {"app": "solo"}}, "minAvailable": 1});
    cluster.create(&[
        solo,
        recreated,
        disruption_budget("solo", 0).with("spec", budget),
        pool("surging", &[SMALL]),
    ]);
    let before = cluster.wait_for_pods("solo", 1).await.remove(0);
    let (name, node) = (before.name_any(), node_name(&before).unwrap());
    cluster.wait_for_match(warning("SurgeUnsafe").naming("Recreate")).await;
    let witness = Witness::of(cluster, "solo").await;

    cluster.relabel("surging", "b");
    cluster.wait_for_match(normal("DisruptionBlocked").on(Kind::Node, node).naming("solo")).await;
    cluster.create(&[policy("all", json!({"surgeSingleReplicas": true}))]);
    cluster.wait_for_match(normal("Surging").on(Kind::Pod, &name)).await;
    cluster.fault(Fault::KillController).await;
    wait_until_gone(cluster, node).await;

    assert_ne!(cluster.wait_for_pods("solo", 1).await[0].uid(), before.uid());
    assert_eq!(witness.seen().fewest_ready, Some(1));
    assert_eq!(cluster.run("get deployment solo -o jsonpath={.metadata.generation}"), "1");
}

async fn a_stateful_set_moves_once_its_disk_is_detached(cluster: &Cluster) {
    let database = in_pool(stateful_set("db", 1, "100m", "64Mi", DISK_CLASS), "stateful");
    cluster.create(&[storage_class(DISK_CLASS), pool("stateful", &[SMALL]), database]);
    let before = cluster.wait_for_pods("db", 1).await.remove(0);
    let node = node_name(&before).unwrap();

    cluster.fault(Fault::Detach { mode: DetachMode::Slow, time: std::time::Duration::from_secs(4) }).await;
    cluster.run(&format!("delete node {node} --wait=false"));
    // The attachment's own state shows the wait: the kill beside this test can take an event with it.
    let attachments = async || cluster.list::<VolumeAttachment>(&ListParams::default()).await;
    wait_until("the disk to be detached", async || {
        let has_vm = cluster.vm(node).await.unwrap().is_some();
        let is_attached = attachments().await.iter().any(|attachment| attachment.spec.node_name == node);
        assert!(has_vm || !is_attached, "the VM was deleted with its disk attached");
        !is_attached
    })
    .await;
    wait_until_gone(cluster, node).await;
    let pod = cluster.wait_for_pods("db", 1).await.remove(0);
    assert!(attachments().await.iter().any(|it| Some(it.spec.node_name.as_str()) == node_name(&pod)));
}

async fn a_grace_period_ends_a_drain_that_a_budget_holds_up(cluster: &Cluster) {
    let strict = pool("strict", &[SMALL]).with("spec.template.spec.terminationGracePeriod", json!("8s"));
    let stubborn = in_pool(deployment("stubborn", 1, "100m", "64Mi"), "strict");
    cluster.create(&[
        strict,
        stubborn.with_pod("terminationGracePeriodSeconds", json!(2)),
        disruption_budget("stubborn", 0),
    ]);
    let before = cluster.wait_for_pods("stubborn", 1).await.remove(0);
    let node = node_name(&before).unwrap();
    cluster.run(&format!("delete node {node} --wait=false"));
    wait_until_gone(cluster, node).await;
    assert_ne!(cluster.wait_for_pods("stubborn", 1).await[0].uid(), before.uid());
}

#[tokio::test]
async fn the_gated_features_work_and_a_missing_crd_stops_nothing() {
    let gates = "--feature-gates=StaticCapacity=true,NodeOverlay=true,CapacityBuffer=true";
    let cluster = Cluster::with(&[], &[gates, "--buffer-refresh=1s"]).await;
    let web = deployment("web", 0, "1200m", "1Gi");
    cluster.create(&[
        overlay("discount", LARGE, json!({"priceAdjustment": "-90%"})),
        pool("fixed", &[SMALL]).with("spec.replicas", json!(0)),
        pod_template("shape", &web),
        web,
        buffer("web", 1),
        buffer_with("shaped", json!({"podTemplateRef": {"name": "shape"}, "limits": {"cpu": "2"}})),
    ]);
    cluster.run("scale nodepool/fixed --replicas=2");
    cluster.wait_for_claims(2).await;
    wait_for_status(&cluster, "overlays/discount", "ValidationSucceeded Ready").await;
    for buffer in ["cb/web", "cb/shaped"] {
        wait_for_status(&cluster, buffer, "Resolved FitsExistingCapacity/1").await;
    }

    cluster.fault(Fault::StopController).await;
    cluster.run("delete crd capacitybuffers.autoscaling.x-k8s.io");
    cluster.fault(Fault::StartController { flags: None }).await;
    cluster.create(&[pool("default", &[SMALL, LARGE]), in_pool(deployment("new", 1, "1", "1Gi"), "default")]);
    cluster.wait_for_pods("new", 1).await;
    let claim = cluster.claims().await.into_iter().find(|claim| claim.pool() == Some("default")).unwrap();
    assert_eq!(claim.label(label::INSTANCE_TYPE), Some(LARGE));
    cluster.assert_no_errors_logged();
}

async fn wait_until_gone(cluster: &Cluster, node: &str) {
    wait_until(&format!("node {node} to go"), async || {
        cluster.nodes().await.iter().all(|known| known.name_any() != node)
    })
    .await;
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
