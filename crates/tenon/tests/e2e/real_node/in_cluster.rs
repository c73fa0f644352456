//! Tenon's own image, installed from the chart on a real node.

use std::fs;

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::json;
use tenon_sandbox::Fault;

use super::{class_and_claim, in_guest, patiently};
use crate::harness::{Cluster, is_ready, node_name, tools::outcome};

const NAMESPACE: &str = "tenon-system";
/// The guests' second disk is Tenon's OCI archive.
const IMPORT: &str = "ctr --namespace k8s.io images import /dev/nvme0n2\n";

/// Tenon does not run on a pool's node.
pub fn request_node(cluster: &Cluster) {
    cluster.create(&class_and_claim("system", IMPORT));
}

/// Puts the chart in the place of the sandbox's controller and its roles, and waits until the pod leads.
pub async fn install(cluster: &Cluster) {
    patiently(cluster, "Tenon's node", async || {
        let ready =
            cluster.run("get nodeclaim/system -o jsonpath={.status.conditions[?(@.type==\"Ready\")].status}");
        if ready == "True" { Ok(()) } else { Err(ready) }
    })
    .await;
    cluster.fault(Fault::StopController).await;
    outcome(cluster.kubectl().args(["delete", "-f", "config/rbac.yaml"])).unwrap();
    cluster.run(&format!("create namespace {NAMESPACE}"));
    cluster.run(&format!("label namespace {NAMESPACE} pod-security.kubernetes.io/enforce=restricted"));

    let sandbox = &cluster.info().environment;
    let ca = json!({"ca.pem": fs::read_to_string(&sandbox["AZURE_CA_BUNDLE"]).unwrap()});
    let metadata = json!({"name": "emulator", "namespace": NAMESPACE});
    cluster.create(&[json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": ca})]);
    let variables = ["AZURE_AUTHORITY_HOST", "AZURE_RESOURCE_MANAGER_ENDPOINT", "AZURE_PRICES_ENDPOINT"]
        .map(|name| (name, sandbox[name].as_str()))
        .into_iter()
        // An emulated processor that is shared can stall for longer than the usual lease.
        .chain([("AZURE_CA_BUNDLE", "/emulator/ca.pem"), ("LEADER_ELECTION_LEASE_DURATION", "60s")]);
    let values = json!({
        "image": {"repository": "localhost/tenon"},
        "azure": {
            "subscriptionID": sandbox["AZURE_SUBSCRIPTION_ID"],
            "resourceGroup": sandbox["AZURE_RESOURCE_GROUP"],
            "location": sandbox["AZURE_LOCATION"],
            "tenantID": sandbox["AZURE_TENANT_ID"],
            "clientID": sandbox["AZURE_CLIENT_ID"],
        },
        "replicas": 1,
    "agent": {"metadataEndpoint": format!("{}/vms/$(NODE_NAME)", sandbox["AZURE_RESOURCE_MANAGER_ENDPOINT"])},
        "extraEnv": variables.map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>(),
        "extraVolumes": [{"name": "emulator", "configMap": {"name": "emulator"}}],
        "extraVolumeMounts": [{"name": "emulator", "mountPath": "/emulator"}],
    });
    let file = cluster.dir().join("values.json");
    fs::write(&file, values.to_string()).unwrap();
    cluster.helm(NAMESPACE, &format!("install tenon config/chart --values {}", file.display()));

    patiently(cluster, "Tenon's pod to lead", async || {
        let pod = pod(cluster).await.ok_or(json!("no pod"))?;
        let lease = Api::<Lease>::namespaced(cluster.client(), NAMESPACE).get("tenon-leader-election").await;
        let holder = lease.ok().and_then(|lease| lease.spec?.holder_identity);
        let leads = holder.is_some_and(|holder| holder.starts_with(&pod.name_any()));
        let status = json!(pod.status);
        assert!(status["containerStatuses"][0]["lastState"]["terminated"].is_null(), "{status:#}");
        if leads && is_ready(&pod) { Ok(()) } else { Err(status) }
    })
    .await;
}

/// Turns the chart's agent on, and waits for its first report from this node.
pub async fn add_agent(cluster: &Cluster, node: &str) {
    in_guest(cluster, node, IMPORT).await;
    cluster.helm(NAMESPACE, "upgrade tenon config/chart --reuse-values --set=agent.enabled=true");
    patiently(cluster, "the agent's first report", async || {
        let reasons = cluster.run(&format!("get node/{node} -o jsonpath={{.status.conditions[*].reason}}"));
        if reasons.contains("NoEvent") { Ok(()) } else { Err(reasons) }
    })
    .await;
}

async fn pod(cluster: &Cluster) -> Option<Pod> {
    cluster.list(&ListParams::default().labels("app.kubernetes.io/name=tenon")).await.pop()
}

/// It was never restarted, logged no error, and has none of root's powers.
pub async fn assert_healthy(cluster: &Cluster) {
    assert_eq!(cluster.controller().await.unwrap().pid, None, "the sandbox's controller did the work");
    let pod = pod(cluster).await.unwrap();
    assert!(is_ready(&pod) && json!(pod.status)["containerStatuses"][0]["restartCount"] == 0, "{pod:?}");
    let node = node_name(&pod).unwrap();

    let log = in_guest(cluster, node, &format!("cat /var/log/pods/{NAMESPACE}_*/tenon/0.log")).await;
    assert!(log.contains(r#""level":"INFO""#) && !log.contains(r#""level":"ERROR""#), "{log}");

    let process = in_guest(cluster, node, "cd /proc/$(busybox pidof tenon) && cat status mounts").await;
    for expected in
        ["Uid:\t65532\t", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2", " / overlay ro,"]
    {
        assert!(process.contains(expected), "no {expected:?} in {process}");
    }
}
