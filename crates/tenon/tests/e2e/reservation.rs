//! The real scheduler ends where the plan said, and a wrong prediction is not bought twice.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde_json::json;
use tenon_api::{Resources, names::label};
use tenon_sandbox::Fault;

use crate::harness::{Cluster, node_name, objects::*, wait_for};

#[tokio::test]
async fn with_staggered_boots_every_pod_lands_on_its_planned_node() {
    let cluster = Cluster::with(&["--boot-delay", "2s", "--boot-jitter", "6s"], &[]).await;
    let apps = [
        ("huge", 4, "5", "8Gi"),
        ("wide", 9, "700m", "9Gi"),
        ("plain", 14, "1300m", "2Gi"),
        ("tiny", 30, "150m", "256Mi"),
    ];
    let spread = json!([{
        "maxSkew": 1, "topologyKey": label::ZONE, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "spread"}},
    }]);
    cluster.create(&apps.map(|(name, replicas, cpu, memory)| deployment(name, replicas, cpu, memory)));
    cluster.create(&[
        daemon_set("agent", "200m", "256Mi"),
        deployment("spread", 6, "900m", "1Gi").with_pod("topologySpreadConstraints", spread),
    ]);
    cluster.wait_for_event("FailedScheduling", "Pod/spread").await;
    cluster.create(&[pool("default", &["Standard_D8as_v5", "Standard_E8as_v5"])
        .with("spec.disruption.consolidateAfter", json!("Never"))]);

    let mut pods = cluster.wait_for_pods("spread", 6).await;
    for (name, replicas, ..) in apps {
        pods.extend(cluster.wait_for_pods(name, replicas).await);
    }
    let claims = cluster.wait_for_claims(cluster.vms_bought().await).await;
    cluster.wait_for_pods("agent", claims.len()).await;
    for pod in &pods {
        let claim = claims.iter().find(|claim| claim.node_name() == node_name(pod)).unwrap();
        let mut tolerations = pod.spec.iter().flat_map(|spec| spec.tolerations.iter().flatten());
        assert!(
            tolerations.any(|known| known.value.as_deref() == Some(claim.uid())),
            "{} was not planned there",
            pod.name_any()
        );
    }
    assert_eq!(pods.iter().map(node_name).collect::<BTreeSet<_>>().len(), claims.len());
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_pod_that_takes_a_daemon_sets_room_is_evicted() {
    daemon_set_gets_its_room_back(json!([])).await;
}

#[tokio::test]
async fn a_daemon_set_that_tolerates_the_reservation_can_be_late_too() {
    daemon_set_gets_its_room_back(json!([{"operator": "Exists"}])).await;
}

async fn daemon_set_gets_its_room_back(tolerations: serde_json::Value) {
    let cluster = Cluster::start().await;
    // The scheduling gate stands in for a DaemonSet's pod that loses the race after the lift.
    let agent = daemon_set("agent", "500m", "64Mi")
        .with_pod("tolerations", tolerations)
        .with_pod("schedulingGates", json!([{"name": "example.com/late"}]));
    cluster.create(&[
        pool("default", &["Standard_D2as_v5"]),
        agent,
        deployment("planned", 1, "1200m", "64Mi"),
    ]);
    let planned = cluster.wait_for_pods("planned", 1).await.remove(0);
    let late =
        wait_for("the DaemonSet's pod", async || cluster.pods("agent").await.pop().ok_or("none")).await;
    cluster.create(&[deployment("intruder", 1, "600m", "64Mi")]);
    let intruder = cluster.wait_for_pods("intruder", 1).await.remove(0);
    assert_eq!(node_name(&intruder), node_name(&planned));

    cluster.patch(&format!("pod/{}", late.name_any()), &json!({"spec": {"schedulingGates": null}}));
    cluster
        .wait_for_event("Evicted", &format!("{}: Evicted pod: it took the room", intruder.name_any()))
        .await;
    wait_for("the DaemonSet's pod to bind", async || {
        let pods = cluster.pods("agent").await;
        pods.iter().any(|pod| node_name(pod) == node_name(&planned)).then_some(()).ok_or(pods.len())
    })
    .await;
    assert_eq!(cluster.pods("planned").await[0].uid(), planned.uid());
}

#[tokio::test]
async fn a_pod_that_a_size_only_seemed_to_hold_gets_a_larger_one() {
    let cluster = Cluster::start().await;
    cluster.fault(Fault::MemoryOverhead { percent: 30 }).await;
    cluster.create(&[
        pool("default", &["Standard_D2as_v5", "Standard_E2as_v5"]),
        deployment("borderline", 1, "100m", "5Gi"),
    ]);
    cluster.wait_for_pods("borderline", 1).await;
    let kept = cluster.wait_for_claims(1).await.remove(0);
    assert_eq!((kept.label(label::INSTANCE_TYPE), cluster.vms_bought().await), (Some("Standard_E2as_v5"), 2));
    assert!(Resources::from(&kept.status.unwrap().allocatable).memory > 5 << 30);
    cluster.wait_for_event("FailedConsistencyCheck", "of memory").await;

    // The small node is gone by now, and its lesson is not.
    cluster.scale("borderline", 2);
    cluster.wait_for_pods("borderline", 2).await;
    assert_eq!(cluster.vms_bought().await, 3);
}
