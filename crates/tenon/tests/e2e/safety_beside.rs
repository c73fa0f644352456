//! Beside Karpenter: observing it, and sharing a cluster with it.

use std::time::Duration;

use serde_json::{Value, json};
use tenon_api::names::{self, label};
use tenon_sandbox::{CONTROLLER_USER, Fault, ResourceKind, Role};

use crate::{
    harness::{Cluster, node_name, objects::*, tools::get, wait_for, wait_until},
    safety::{create_orphan, succeed},
};

/// Each object and Azure resource of Karpenter's has this in its name.
pub const THEIRS: &str = "theirs";

/// Karpenter's pool and Lease, and a node of `LARGE` with its claim and VM, which runs one small pod.
pub async fn add_karpenter(cluster: &Cluster) {
    let class = json!({"group": "karpenter.azure.com", "kind": "AKSNodeClass", "name": "default"});
    let pool = pool(THEIRS, &[SMALL, LARGE]).with("spec.template.spec.nodeClassRef", class);
    let vm = format!("aks-{THEIRS}");
    let id = format!(
        "azure:///subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox/providers/Microsoft.Compute/virtualMachines/{vm}"
    );
    let labels = json!({
        label::NODE_POOL: THEIRS, label::INSTANCE_TYPE: LARGE, label::ZONE: "eastus-1",
        label::CAPACITY_TYPE: "on-demand", "karpenter.azure.com/aksnodeclass": "default",
    });
    let metadata = json!({"name": THEIRS, "labels": labels, "finalizers": [names::FINALIZER]});
    let spec = &pool["spec"]["template"]["spec"];
    let claim =
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": spec});
    let node = foreign_node(THEIRS, &id, "4")
        .with("metadata.labels", labels)
        .with("metadata.finalizers", json!([names::FINALIZER]));
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": {"holderIdentity": THEIRS},
        "metadata": {"name": "karpenter-leader-election", "namespace": "tenon-system"},
    });
    cluster.create(&[pool, claim, node, lease, deployment(THEIRS, 1, "1", "1Gi")]);
    let met = |kind| json!({"type": kind, "status": "True", "reason": kind, "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let conditions = ["Launched", "Registered", "Initialized", "Ready"].map(met);
    let status = json!({"status": {"providerID": id, "nodeName": THEIRS, "conditions": conditions}});
    cluster.run(&format!("patch nodeclaim/{THEIRS} --subresource=status --type=merge -p {status}"));
    // The second has no claim, which makes it Karpenter's to collect.
    for name in [vm.clone(), format!("{vm}-leaked")] {
        let (tags, age) = (vec![("karpenter.sh_nodepool".into(), THEIRS.into())], Duration::from_secs(3600));
        cluster.fault(Fault::CreateResource { kind: ResourceKind::Vm, name, tags, age }).await;
    }
    cluster.wait_for_pods(THEIRS, 1).await;
}

/// Leaves the controller's ServiceAccount only the rules of its ClusterRole that read.
fn make_read_only(cluster: &Cluster) {
    let mut role: Value = serde_json::from_str(&cluster.run("get clusterrole tenon -o json")).unwrap();
    let rules = role["rules"].as_array_mut().unwrap();
    for verbs in rules.iter_mut().filter_map(|rule| rule["verbs"].as_array_mut()) {
        verbs.retain(|verb| ["get", "list", "watch"].contains(&verb.as_str().unwrap()));
    }
    rules.retain(|rule| rule["verbs"] != json!([]));
    cluster.patch("clusterrole/tenon", &json!({"rules": rules}));
    cluster.run("delete -n tenon-system rolebinding/tenon");
    cluster.run("delete -n kube-system rolebinding/tenon-bootstrap-tokens");
}

async fn wait_for_metric(cluster: &Cluster, series: &str, holds: fn(f64) -> bool) {
    wait_for(series, async || {
        let text = get(&cluster.info().metrics_url, &[]).await?;
        let lines: Vec<_> = text.lines().filter(|line| line.starts_with("tenon_observe")).collect();
        let value = lines.iter().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
        value.filter(|value| holds(*value)).ok_or(lines.join("\n"))
    })
    .await;
}

#[tokio::test]
async fn an_observer_publishes_its_decisions_and_writes_nothing() {
    let cluster = Cluster::with(&["--audit-log", "--no-controller"], &[]).await;
    add_karpenter(&cluster).await;
    create_orphan(&cluster).await;
    make_read_only(&cluster);
    cluster.fault(Fault::AzureRole { role: Role::Reader }).await;
    let gates = "--feature-gates=StaticCapacity=true,NodeRepair=true,NodeOverlay=true,CapacityBuffer=true";
    let flags = ["--observe", gates, "--orphan-grace=1s", "--garbage-collection-interval=1s"];
    cluster.fault(Fault::StartController { flags: Some(flags.map(String::from).into()) }).await;

    wait_for_metric(&cluster, "tenon_observe_hourly_savings", |saving| (0.08..0.09).contains(&saving)).await;
    wait_for_metric(&cluster, r#"tenon_observe_consolidation_removed_nodes{nodepool="theirs"}"#, |n| {
        n == 1.0
    })
    .await;

    cluster.create(&[
        pool("ours", &[SMALL]),
        pool("fixed", &[SMALL]).with("spec.replicas", json!(3)),
        in_pool(deployment("new", 2, "1200m", "1Gi"), "ours"),
        in_pool(deployment("more", 1, "3200m", "1Gi"), THEIRS),
        deployment("vast", 1, "900", "1Gi"),
    ]);
    for (pool, size, holds) in [
        ("ours", SMALL, (|n| n == 2.0) as fn(f64) -> bool),
        ("fixed", SMALL, |n| n == 3.0),
        (THEIRS, LARGE, |n| n == 1.0),
    ] {
        let labels = format!(r#"nodepool="{pool}",instance_type="{size}",capacity_type="on-demand""#);
        wait_for_metric(&cluster, &format!("tenon_observe_launch_nodes{{{labels}}}"), holds).await;
    }
    wait_for_metric(&cluster, "tenon_observe_unschedulable_pods", |n| n == 1.0).await;
    let only_small = json!([requirement(label::INSTANCE_TYPE, &[SMALL])]);
    cluster.patch("nodepool/theirs", &json!({}).with("spec.template.spec.requirements", only_small));
    let drifted = r#"tenon_observe_drifted_nodes{nodepool="theirs",reason="RequirementsDrifted"}"#;
    wait_for_metric(&cluster, drifted, |n| n == 1.0).await;

    cluster.fault(Fault::StopController).await;
    for line in ["in NodePool ours for 1 pod of default/new", "would replace theirs: ", "would save $0.08"] {
        assert!(cluster.log().contains(line), "{line}");
    }
    // The audit log has refused attempts too.
    let writes = cluster.writes_by(CONTROLLER_USER).unwrap();
    assert!(writes.is_empty(), "{writes:?}");
    let requests = cluster.requests().await.unwrap();
    assert!(!requests.is_empty() && !requests.iter().any(|request| request.is_write()), "{requests:?}");
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_full_cycle_changes_nothing_of_karpenters_and_buys_only_for_pods_in_scope() {
    let scope = "--pod-namespace-selector=provisioner=tenon";
    let flags = [
        scope,
        "--batch-max-duration=2s",
        "--feature-gates=NodeRepair=true",
        "--orphan-grace=1s",
        "--garbage-collection-interval=1s",
    ];
    let cluster = Cluster::with(&["--audit-log"], &flags).await;
    add_karpenter(&cluster).await;
    let sick = json!({"type": "PreemptionScheduled", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let unhealthy =
        sick.clone().with("type", json!("kubernetes.azure.com/NodeHealthy")).with("status", json!("False"));
    cluster.run(&format!(
        "patch node/{THEIRS} --subresource=status -p {}",
        json!({"status": {"conditions": [sick, unhealthy]}})
    ));
    let theirs = cluster.resources().await.unwrap();
    create_orphan(&cluster).await;

    let labels = json!({"provisioner": "tenon"});
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "moved", "labels": labels}});
    let web = deployment("web", 1, "3200m", "1Gi").with("metadata.namespace", json!("moved"));
    let unscoped =
        deployment("unscoped", 1, "1", "1Gi").with_pod("nodeSelector", json!({label::NODE_POOL: "idle"}));
    let web = web.with_pod("nodeSelector", json!({label::NODE_POOL: "ours"}));
    cluster.create(&[pool("ours", &[LARGE]), pool("idle", &[SMALL]), unscoped, namespace, web]);
    let first = cluster.wait_for_pods("web", 1).await.remove(0);
    cluster.relabel("ours", "a");
    wait_until("the rollout", async || {
        node_name(&cluster.wait_for_pods("web", 1).await[0]) != node_name(&first)
    })
    .await;
    cluster.run("delete -n moved deployment/web");
    assert_eq!(cluster.wait_for_claims(1).await[0].name(), THEIRS);
    wait_until("the sweep", async || cluster.resources().await.unwrap() == theirs).await;
    assert_eq!(cluster.vms_bought().await, 2, "no node is bought for the pod that is out of scope");

    cluster.fault(Fault::StopController).await;
    let versions = || {
        cluster.run("get nodepool/theirs nodeclaim/theirs -o jsonpath={.items[*].metadata.resourceVersion}")
    };
    let before = versions();
    succeed(&cluster, "uninstall --delete-nodes --yes").await;
    assert_eq!((versions(), cluster.resources().await.unwrap()), (before, theirs));
    assert_eq!(cluster.nodes().await[0].metadata.deletion_timestamp, None);

    let writes = cluster.writes_by(CONTROLLER_USER).unwrap();
    let is_theirs = |name: &str| [THEIRS, "karpenter", "unscoped-"].iter().any(|part| name.contains(part));
    let trespasses: Vec<_> = writes.iter().filter(|write| is_theirs(&write.name)).collect();
    assert!(!writes.is_empty() && trespasses.is_empty(), "{trespasses:?}");
    assert!(
        !cluster
            .requests()
            .await
            .unwrap()
            .iter()
            .any(|request| request.is_write() && is_theirs(&request.path))
    );
}
