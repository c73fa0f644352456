//! Pending pods get nodes, and only the pods that should.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tenon_api::names::{condition, label, taint};
use tenon_sandbox::{Chaos, Fault};

use crate::harness::{Cluster, node_name, objects::*, wait_for, wait_until};

#[tokio::test]
async fn pods_get_nodes_step_by_step_and_nothing_is_left_after_them() {
    let cluster = Cluster::start().await;
    cluster.create(&[
        pool("default", &[SMALL]),
        daemon_set("agent", "100m", "64Mi"),
        deployment("web", 3, "1", "1Gi"),
    ]);
    cluster.wait_for_pods("web", 3).await;
    cluster.wait_for_pods("agent", 3).await;
    let claims = cluster.wait_for_claims(3).await;
    for step in [condition::LAUNCHED, condition::REGISTERED, condition::INITIALIZED] {
        cluster.wait_for_event(step, &format!("NodeClaim/{}: {step} is True", claims[0].name())).await;
    }
    let table = cluster.run("get nodeclaims -o wide");
    assert!(table.contains(SMALL) && table.contains("on-demand") && table.contains("azure:///"), "{table}");
    wait_until("the pool to count its nodes", async || {
        cluster.pool("default").await.status.unwrap().nodes == 3
    })
    .await;

    cluster.run("delete deployment web");
    cluster.wait_until_empty().await;
    for step in [condition::DRAINED, condition::INSTANCE_TERMINATING, "Finalized"] {
        cluster.wait_for_event(step, &format!("NodeClaim/{}", claims[0].name())).await;
    }
    assert_eq!(cluster.vms_bought().await, 3);
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_failed_bootstrap_deletes_the_vm_at_once_and_repeats_back_off() {
    let cluster = Cluster::with(&[], &["--launch-backoff=3s"]).await;
    cluster.fault(Fault::FailCse { count: 3 }).await;
    cluster.create(&[pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
    // The registration timeout is 15 minutes, far past this test's patience.
    cluster.wait_for_event("BootstrapFailed", "exit code").await;
    cluster.wait_for_event("FailedScheduling", "backing off").await;
    cluster.wait_for_event(condition::NODE_REGISTRATION_HEALTHY, "False (BootstrapFailed)").await;
    cluster.wait_for_pods("web", 1).await;
    let claim = cluster.wait_for_claims(1).await.remove(0);
    let resources = cluster.resources().await.unwrap();
    assert_eq!((cluster.vms_bought().await, resources.vms.len(), resources.nics.len()), (4, 1, 1));

    // A restart reads every VM's state afresh, and the second pod shows that it has come round.
    cluster.fault(Fault::FailVmUpdate { vm: resources.vms[0].name.clone() }).await;
    cluster.fault(Fault::KillController).await;
    cluster.scale("web", 2);
    cluster.wait_for_pods("web", 2).await;
    assert!(cluster.wait_for_claims(2).await.iter().any(|kept| kept.uid() == claim.uid()));
}

#[tokio::test]
async fn a_deadline_counts_from_the_start_of_its_step_and_not_the_wait_before_it() {
    let cluster = Cluster::with(&[], &["--launch-timeout=15s", "--registration-timeout=10s"]).await;
    cluster.create(&[pool("default", &[SMALL])]);
    let claim = |name: &str| {
        let metadata = json!({"name": name, "labels": {label::NODE_POOL: "default"}});
        let spec = &pool("default", &[SMALL])["spec"]["template"]["spec"];
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": spec})
    };
    cluster.fault(Fault::BootDelay { delay: Duration::from_secs(3600), jitter: Duration::ZERO }).await;
    cluster.fault(Fault::StopController).await;
    cluster.create(&[claim("waited")]);
    let overdue = cluster.claims().await[0].created_at().unwrap() + Duration::from_secs(16);
    wait_until("the claim to outlive both timeouts", async || Timestamp::now() > overdue).await;
    cluster.fault(Fault::StartController { flags: None }).await;
    cluster.wait_for_event("RegistrationFailed", "NodeClaim/waited: Gave up after 10s").await;
    let seen = Timestamp::now();
    let launch =
        cluster.requests().await.unwrap().into_iter().find(|request| request.method == "PUT").unwrap();
    assert!(seen > launch.time + Duration::from_secs(9), "given up at {seen} after {launch:?}");
    cluster.wait_until_empty().await;

    cluster.fault(Fault::ArmChaos(Chaos { error: 1.0, ..Chaos::default() })).await;
    cluster.create(&[claim("refused")]);
    cluster.wait_for_event("LaunchFailed", "NodeClaim/refused: Gave up after 15s").await;
    cluster.fault(Fault::ArmChaos(Chaos::default())).await;
    cluster.wait_until_empty().await;
    assert_eq!(cluster.vms_bought().await, 1);
}

#[tokio::test]
async fn foreign_nodes_are_capacity_and_are_never_changed() {
    let cluster = Cluster::with(&["--audit-log"], &[]).await;
    let group = "azure:///subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox";
    let member =
        format!("{group}/providers/Microsoft.Compute/virtualMachineScaleSets/system/virtualMachines/0");
    let foreign =
        [("on-premises", ""), ("kind", "kind://docker/a/b"), ("odd", "azure://odd"), ("member", &member)];
    cluster.create(&foreign.map(|(name, id)| foreign_node(name, id, "1")));
    cluster.create(&[deployment("web", 4, "1", "1Gi")]);
    cluster.wait_for_pods("web", 4).await;
    cluster.fault(Fault::KillController).await;

    cluster.create(&[pool("default", &[SMALL]), deployment("web", 5, "1", "1Gi")]);
    cluster.wait_for_pods("web", 5).await;
    cluster.scale("web", 0);
    cluster.wait_until_empty().await;

    assert_eq!((cluster.vms_bought().await, cluster.nodes().await.len()), (1, 4));
    let writes = cluster.writes_by(tenon_sandbox::CONTROLLER_USER).unwrap();
    let touched: BTreeSet<_> =
        writes.iter().filter(|write| write.resource == "nodes").map(|write| &write.name).collect();
    assert!(
        touched.len() == 1 && foreign.iter().all(|(name, _)| !touched.contains(&name.to_string())),
        "{touched:?}"
    );
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn only_pods_that_the_scheduler_refused_and_that_have_no_room_buy_nodes() {
    let cluster = Cluster::start().await;
    let elsewhere = |name| deployment(name, 1, "1", "1Gi").with_pod("schedulerName", json!("absent"));
    cluster.create(&[
        pool("default", &[SMALL]),
        foreign_node("roomy", "", "1"),
        deployment("gated", 1, "1500m", "1Gi")
            .with_pod("schedulingGates", json!([{"name": "example.com/hold"}])),
        elsewhere("untried"),
        elsewhere("stale"),
    ]);
    let stale = wait_for("the pod", async || cluster.pods("stale").await.pop().ok_or("none")).await;
    wait_until("the foreign node to open", async || {
        cluster.nodes().await[0].spec.as_ref().unwrap().taints.is_none()
    })
    .await;
    let mark = json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}});
    let pods = Api::<Pod>::default_namespaced(cluster.client());
    pods.patch_status(&stale.name_any(), &PatchParams::default(), &Patch::Merge(mark)).await.unwrap();
    cluster.wait_for_event("Nominated", "node/roomy").await;

    // The pass that buys for this pod has seen all the others.
    cluster.create(&[deployment("refused", 1, "1500m", "1Gi")]);
    cluster.wait_for_pods("refused", 1).await;
    assert_eq!((cluster.claims().await.len(), cluster.vms_bought().await), (1, 1));
}

#[tokio::test]
async fn slow_boots_and_a_controller_kill_buy_no_extra_vm() {
    let cluster = Cluster::with(&["--boot-delay", "60s"], &[]).await;
    let sizes = [("big", 5, "3100m"), ("medium", 7, "1700m"), ("small", 11, "450m")];
    cluster.create(&sizes.map(|(name, replicas, cpu)| deployment(name, replicas, cpu, "1Gi")));
    cluster.wait_for_event("FailedScheduling", "Pod/small").await;
    cluster.create(&[pool("default", &["Standard_D4as_v5", "Standard_D8as_v5"])]);
    let planned = wait_for("every pod to have a launched claim", async || {
        let claims = cluster.claims().await;
        let launched = claims.iter().filter(|claim| claim.conditions().is_true(condition::LAUNCHED));
        let assigned: usize = launched.map(|claim| claim.plan().pods.len()).sum();
        if assigned == 23 { Ok(claims) } else { Err(assigned) }
    })
    .await;
    cluster.fault(Fault::KillController).await;

    for (name, replicas, _) in sizes {
        for pod in cluster.wait_for_pods(name, replicas).await {
            let claim = planned.iter().find(|claim| claim.plan().pods.contains(&pod.uid().unwrap())).unwrap();
            assert!(
                node_name(&pod).unwrap().ends_with(claim.name()),
                "{} left its planned node",
                pod.name_any()
            );
        }
    }
    assert_eq!(cluster.vms_bought().await, planned.len());
    wait_until("the reservations to be lifted", async || {
        let nodes = cluster.nodes().await;
        nodes
            .into_iter()
            .flat_map(|node| node.spec?.taints)
            .flatten()
            .all(|known| known.key != taint::RESERVED)
    })
    .await;
}

#[tokio::test]
async fn a_claim_that_fails_under_a_pause_frees_its_pods_and_waits_for_the_resume() {
    let cluster = Cluster::start().await;
    cluster.run("annotate namespace kube-system tenon.dev/pause=disruption");
    cluster.fault(Fault::FailCse { count: 1 }).await;
    cluster.create(&[pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
    cluster.wait_for_pods("web", 1).await;
    assert_eq!(cluster.resources().await.unwrap().vms.len(), 2);

    cluster.run("annotate namespace kube-system tenon.dev/pause-");
    let claim = cluster.wait_for_claims(1).await.remove(0);

    // A Node whose finalizer someone removed is still drained, so its budget still holds.
    cluster.create(&[disruption_budget("web", 0)]);
    cluster
        .patch(&format!("node/{}", claim.node_name().unwrap()), &json!({"metadata": {"finalizers": null}}));
    cluster.run(&format!("delete nodeclaim {} --wait=false", claim.name()));
    cluster.wait_for_event("FailedDraining", "PodDisruptionBudget web").await;
}
