//! The two ways out.

use kube::ResourceExt;
use serde_json::json;
use tenon_api::names::annotation;
use tenon_sandbox::Fault;

use crate::{
    harness::{Cluster, objects::*, wait_until},
    safety::{create_orphan, fail, succeed},
};

async fn two_nodes() -> Cluster {
    let cluster = Cluster::start().await;
    cluster.create(&[pool("default", &[SMALL]), deployment("web", 2, "1200m", "1Gi")]);
    cluster.wait_for_pods("web", 2).await;
    cluster.wait_for_claims(2).await;
    cluster
}

/// Deleting the CRDs would wait for any object that is stuck.
fn assert_no_object_is_left(cluster: &Cluster) {
    assert_eq!(cluster.run("get nodepools,nodeclaims,azurenodeclasses -o name"), "");
    cluster.run("delete crd --all --timeout=120s");
}

#[tokio::test]
async fn uninstall_drains_and_deletes_everything_once_the_controller_is_gone() {
    let cluster = two_nodes().await;
    fail(&cluster, "uninstall --yes", "--delete-nodes").await;
    fail(&cluster, "uninstall --delete-nodes", "pass --yes").await;
    fail(&cluster, "uninstall --delete-nodes --yes", "the controller is still running").await;

    // The controller died holding its Lease.
    cluster.fault(Fault::StopController).await;
    let abandoned = json!({"spec": {"holderIdentity": "dead", "leaseDurationSeconds": 2}});
    cluster.run(&format!("-n tenon-system patch lease/tenon-leader-election -p {abandoned}"));
    fail(&cluster, "uninstall --delete-nodes --yes --azure-resource-group other", "Azure").await;
    assert!(succeed(&cluster, "pause --wait 1s").await.contains("no leader has acknowledged it"));
    fail(&cluster, "uninstall --delete-nodes --yes", "tenon resume").await;
    succeed(&cluster, "resume").await;
    cluster.wait_for_claims(2).await;

    let held = cluster.pods("web").await.remove(0).name_any();
    cluster.run(&format!("annotate pod {held} {}=true", annotation::DO_NOT_DISRUPT));
    create_orphan(&cluster).await;
    fail(&cluster, "uninstall --delete-nodes --yes --timeout 8s", "run the command again").await;
    assert!(
        cluster
            .pods("web")
            .await
            .iter()
            .any(|pod| pod.name_any() == held && pod.metadata.deletion_timestamp.is_none())
    );
    succeed(&cluster, "uninstall --delete-nodes --yes --force-after 0s").await;
    assert_eq!((cluster.resources().await.unwrap(), cluster.nodes().await), Default::default());
    assert_no_object_is_left(&cluster);
}

#[tokio::test]
async fn uninstall_can_leave_every_node_and_pod_running() {
    let cluster = two_nodes().await;
    let uids =
        async || cluster.wait_for_pods("web", 2).await.iter().map(ResourceExt::uid).collect::<Vec<_>>();
    let pods = uids().await;
    let (delay, jitter) = (std::time::Duration::from_secs(600), std::time::Duration::ZERO);
    cluster.fault(Fault::BootDelay { delay, jitter }).await;
    cluster.create(&[lone_claim("booting")]);
    wait_until("a third VM", async || cluster.resources().await.unwrap().vms.len() == 3).await;
    cluster.fault(Fault::StopController).await;
    cluster.run("delete -n tenon-system lease/tenon-leader-election clusterrolebinding/tenon");

    let report = succeed(&cluster, "uninstall --keep-nodes --yes").await;
    assert!(
        report.contains("leaves 2 nodes running, deletes 1 node") && report.contains("booting"),
        "{report}"
    );
    succeed(&cluster, "uninstall --keep-nodes --yes").await;
    assert_no_object_is_left(&cluster);

    let (nodes, resources) = (cluster.nodes().await, cluster.resources().await.unwrap());
    assert_eq!([nodes.len(), resources.vms.len(), resources.nics.len(), resources.disks.len()], [2; 4]);
    assert!(!json!(resources).to_string().contains("tenon.dev"), "{resources:?}");
    for node in nodes {
        let is_free = node.finalizers().is_empty() && node.owner_references().is_empty();
        assert!(is_free && node.metadata.deletion_timestamp.is_none(), "{:?}", node.metadata);
    }
    assert_eq!(uids().await, pods);
    assert!(!cluster.run("get namespace kube-system -o yaml").contains(annotation::PAUSE));
}
