//! Removing nodes: by hand, by age, and past whatever holds their pods and volumes.

use std::time::Duration;

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};
use tenon_api::names::{annotation, condition, label, taint};
use tenon_sandbox::{DetachMode, Fault, Switch};

use crate::harness::{Cluster, is_ready, node_name, objects::*, wait_for, wait_until, witness::Witness};

/// Only what the test deletes is removed.
fn calm_pool(name: &str, size: &str) -> Value {
    pool(name, &[size]).with("spec.disruption.budgets", json!([{"nodes": "0"}]))
}

fn protected(workload: Value) -> Value {
    workload.with("spec.template.metadata.annotations", json!({annotation::DO_NOT_DISRUPT: "true"}))
}

async fn wait_until_gone(cluster: &Cluster, node: &str) {
    wait_until(&format!("node {node} to go"), async || {
        cluster.nodes().await.iter().all(|known| known.name_any() != node)
    })
    .await;
}

#[tokio::test]
async fn a_deleted_node_drains_in_tiers_under_budgets_and_a_deleted_pool_takes_its_nodes() {
    let cluster = Cluster::start().await;
    cluster.create(&[
        calm_pool("default", SMALL),
        daemon_set("agent", "10m", "10Mi"),
        deployment("web", 1, "100m", "64Mi"),
        disruption_budget("web", 0),
    ]);
    let web = cluster.wait_for_pods("web", 1).await.remove(0);
    let agent = cluster.wait_for_pods("agent", 1).await.remove(0);
    let node = node_name(&web).unwrap();

    cluster.run(&format!("delete node {node} --wait=false"));
    cluster.wait_for_event("FailedDraining", "PodDisruptionBudget web holds pod default/web-").await;
    let draining = cluster.nodes().await.remove(0);
    assert_eq!(draining.labels()[label::EXCLUDE_FROM_LOAD_BALANCERS], "karpenter");
    assert!(draining.spec.unwrap().taints.unwrap().iter().any(|known| known.key == taint::DISRUPTED));
    for (app, before) in [("web", &web), ("agent", &agent)] {
        assert!(
            cluster.pods(app).await.iter().any(|pod| pod.uid() == before.uid() && is_ready(pod)),
            "{app} was evicted"
        );
    }

    cluster.create(&[disruption_budget("web", 1)]);
    wait_until_gone(&cluster, node).await;
    cluster.wait_for_pods("web", 1).await;
    cluster.wait_for_claims(1).await;
    assert_eq!(cluster.vms_bought().await, 2);

    cluster.run("delete nodepool default");
    cluster.wait_until_empty().await;
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn expiry_waits_for_a_protected_job_unless_a_grace_period_says_otherwise() {
    let cluster = Cluster::start().await;
    let expiring = |name| calm_pool(name, SMALL).with("spec.template.spec.expireAfter", json!("20s"));
    let mut job = protected(in_pool(deployment("job", 1, "100m", "64Mi"), "patient"))
        .with_pod("restartPolicy", json!("Never"));
    job["spec"]["template"]["metadata"]["annotations"]["sandbox.tenon.dev/run-for"] = json!("35s");
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": job["metadata"], "spec": {"template": job["spec"]["template"]}});
    let stubborn = protected(in_pool(deployment("stubborn", 1, "100m", "64Mi"), "strict"));
    cluster.create(&[
        expiring("patient"),
        expiring("strict").with("spec.template.spec.terminationGracePeriod", json!("5s")),
        job,
        stubborn.with_pod("terminationGracePeriodSeconds", json!(2)),
        disruption_budget("stubborn", 0),
    ]);
    let worker = cluster.wait_for_pods("job", 1).await.remove(0);
    let stubborn = cluster.wait_for_pods("stubborn", 1).await.remove(0);

    cluster.wait_for_event("Disrupted", &stubborn.name_any()).await;
    wait_until_gone(&cluster, node_name(&stubborn).unwrap()).await;
    cluster
        .wait_for_event("FailedDraining", &format!("{} has karpenter.sh/do-not-disrupt", worker.name_any()))
        .await;
    wait_until_gone(&cluster, node_name(&worker).unwrap()).await;
    wait_until("the Job to succeed", async || {
        cluster.run("get job job -o jsonpath={.status.succeeded}") == "1"
    })
    .await;
    assert_eq!(cluster.run("get job job -o jsonpath={.status.failed}"), "");
    assert!(cluster.events("Evicted").await.iter().all(|event| !event.contains("Pod/job-")));
}

#[tokio::test]
async fn a_stateful_set_moves_with_slow_and_with_stuck_detachment() {
    let cluster = Cluster::with(&[], &["--volume-detach-timeout=12s"]).await;
    let class = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "disk"},
        "provisioner": "disk.csi.azure.com", "volumeBindingMode": "WaitForFirstConsumer",
    });
    let volume = json!({"storageClassName": "disk", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let database = deployment("db", 1, "100m", "64Mi")
        .with("kind", json!("StatefulSet"))
        .with("spec.volumeClaimTemplates", json!([{"metadata": {"name": "data"}, "spec": volume}]));
    cluster.create(&[class, calm_pool("default", SMALL), database]);
    cluster.wait_for_pods("db", 1).await;
    let zone = cluster.wait_for_claims(1).await[0].label(label::ZONE).unwrap().to_owned();

    for (mode, outcome) in
        [(DetachMode::Slow, "is True"), (DetachMode::Stuck, "is False (DetachTimeoutElapsed)")]
    {
        cluster.fault(Fault::Detach { mode, time: Duration::from_secs(4) }).await;
        let old = cluster.wait_for_claims(1).await.remove(0);
        cluster.run(&format!("delete nodeclaim {} --wait=false", old.name()));
        cluster.wait_for_event("AwaitingVolumeDetachment", old.node_name().unwrap()).await;
        cluster
            .wait_for_event(
                condition::VOLUMES_DETACHED,
                &format!("{}: VolumesDetached {outcome}", old.name()),
            )
            .await;
        wait_until_gone(&cluster, old.node_name().unwrap()).await;

        let pod = cluster.wait_for_pods("db", 1).await.remove(0);
        assert_eq!(cluster.wait_for_claims(1).await[0].label(label::ZONE), Some(zone.as_str()));
        let attachments: Vec<VolumeAttachment> = cluster.list(&ListParams::default()).await;
        assert!(
            attachments.iter().any(|attachment| Some(attachment.spec.node_name.as_str()) == node_name(&pod))
        );
    }
    assert_eq!(cluster.vms_bought().await, 3);
}

#[tokio::test]
async fn a_node_that_never_advertises_its_gpu_is_replaced_at_a_slowing_pace() {
    let cluster = Cluster::with(&[], &["--initialization-timeout=4s", "--launch-backoff=3s"]).await;
    cluster.fault(Fault::Gpus { state: Switch::Off }).await;
    let container = json!({"name": "main", "image": "app", "resources": {"limits": {"nvidia.com/gpu": 1}}});
    let trainer = deployment("train", 1, "0", "0").with_pod("containers", json!([container]));
    cluster.create(&[calm_pool("default", "Standard_NC4as_T4_v3"), trainer]);
    cluster.wait_for_event("InitializationFailed", "does not advertise nvidia.com/gpu").await;
    cluster.wait_for_event("FailedScheduling", "backing off").await;

    cluster.fault(Fault::Gpus { state: Switch::On }).await;
    cluster.wait_for_pods("train", 1).await;
    wait_for("the failed VMs to go", async || {
        let vms = cluster.resources().await.unwrap().vms.len();
        if vms == 1 { Ok(()) } else { Err(vms) }
    })
    .await;
    assert!(cluster.vms_bought().await <= 5);
}

#[tokio::test]
async fn a_single_replica_has_a_ready_pod_throughout_its_move() {
    let cluster = Cluster::start().await;
    let slow = json!({"sandbox.tenon.dev/ready-after": "3s"});
    let solo = deployment("solo", 1, "100m", "64Mi").with("spec.template.metadata.annotations", slow);
    let recreated = deployment("recreated", 1, "100m", "64Mi")
        .with("spec.strategy", json!({"type": "Recreate"}))
        .with("spec.template.metadata.annotations", json!({annotation::SURGE: "true"}));
    let budget = json!({"selector": {"matchLabels": {"app": "solo"}}, "minAvailable": 1});
    let pool = pool("default", &[SMALL]);
    cluster.create(&[solo, recreated, disruption_budget("solo", 0).with("spec", budget), pool.clone()]);
    let before = cluster.wait_for_pods("solo", 1).await.remove(0);
    cluster.wait_for_event("SurgeUnsafe", "the Recreate strategy").await;
    let witness = Witness::of(&cluster, "solo").await;

    cluster.create(&[pool.with("spec.template.metadata.labels", json!({"team": "b"}))]);
    cluster.wait_for_event("DisruptionBlocked", "solo").await;
    let spec = json!({"surgeSingleReplicas": true});
    cluster.create(&[json!({"apiVersion": "tenon.dev/v1alpha1", "kind": "DisruptionPolicy", "metadata": {"name": "all"}, "spec": spec})]);
    cluster.wait_for_event("Surging", &before.name_any()).await;
    cluster.fault(Fault::KillController).await;
    wait_until_gone(&cluster, node_name(&before).unwrap()).await;

    assert_ne!(cluster.wait_for_pods("solo", 1).await[0].uid(), before.uid());
    assert_eq!(witness.seen().fewest_ready, Some(1));
    assert_eq!(cluster.run("get deployment solo -o jsonpath={.metadata.generation}"), "1");
    assert_eq!(cluster.vms_bought().await, 2);
}
