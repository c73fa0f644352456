//! The real scheduler ends where the plan said.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde_json::json;
use tenon_api::names::label;

use crate::harness::{Cluster, node_name, objects::*, wait_until};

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
    wait_until("the scheduler to refuse every pod", async || {
        cluster
            .run("get pods -o jsonpath={.items[*].status.conditions[*].reason}")
            .matches("Unschedulable")
            .count()
            == 63
    })
    .await;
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
