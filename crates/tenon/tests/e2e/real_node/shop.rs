//! A pool with one pod, which is run first on simulated nodes and then on real ones.

use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tenon_api::{NodeClaim, names::condition};
use tenon_sandbox::{EventKind, Fault};

use super::{Behaviour, PATIENCE, SIZE, amount, class, patiently};
use crate::harness::{Cluster, is_ready, node_name, objects::*};

const SHOP: &str = "shop";
/// What the container writes when it gets SIGTERM.
pub const LAST_WORDS: &str = "got-SIGTERM";
/// The guest image holds it.
const IMAGE: &str = "localhost/busybox:1";

fn taint() -> Value {
    json!({"key": "dedicated", "value": SHOP, "effect": "NoSchedule"})
}

pub fn open(cluster: &Cluster) {
    // A real kubelet refuses to start with a flag that it does not know.
    let kubelet = json!({
        "kubeReserved": {"cpu": "150m", "memory": "300Mi", "ephemeral-storage": "1Gi"},
        "systemReserved": {"cpu": "50m", "memory": "100Mi"},
        "allowedUnsafeSysctls": ["net.core.somaxconn"],
        "containerLogMaxFiles": 3,
        "containerLogMaxSize": "20Mi",
        "cpuCFSQuota": true,
        "cpuCFSQuotaPeriod": "50ms",
        "cpuManagerPolicy": "none",
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 90,
        "imageGCLowThresholdPercent": 70,
        "podPidsLimit": 500,
        "topologyManagerPolicy": "best-effort",
    });
    let class = class(SHOP).with("spec.maxPods", json!(17)).with("spec.kubelet", kubelet);
    let mut pool = with_capacity_types(pool(SHOP, &[SIZE]), &["spot"])
        .with(
            "spec.template.metadata.labels",
            json!({"team": "first", "node-role.kubernetes.io/shop": "true"}),
        )
        .with("spec.template.spec.nodeClassRef.name", json!(SHOP))
        .with("spec.template.spec.taints", json!([taint()]));
    let requirements = pool["spec"]["template"]["spec"]["requirements"].as_array_mut().unwrap();
    requirements.push(requirement(ZONE, &["eastus-1"]));
    let script = format!("trap 'printf {LAST_WORDS} >/dev/termination-log; exit 143' TERM; sleep inf & wait");
    let workload = deployment(SHOP, 1, "0", "0")
        .with_pod("containers", container(&script, "100m"))
        .with_pod("tolerations", json!([taint()]));
    cluster.create(&[class, pool, in_pool(workload, SHOP)]);
}

fn container(script: &str, cpu: &str) -> Value {
    let resources = json!({"requests": {"cpu": cpu}});
    json!([{"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "resources": resources}])
}

async fn claims(cluster: &Cluster) -> Vec<NodeClaim> {
    cluster.list(&kube::api::ListParams::default().labels(&format!("karpenter.sh/nodepool={SHOP}"))).await
}

/// The claim as it is before its node has joined.
pub async fn prediction(cluster: &Cluster) -> NodeClaim {
    let claim = patiently(cluster, "a launch", async || {
        claims(cluster).await.pop().filter(|claim| claim.conditions().is_true(condition::LAUNCHED)).ok_or(())
    })
    .await;
    assert!(!claim.conditions().is_true(condition::REGISTERED));
    claim
}

/// Waits for the pod to run, checks its node, and sees how two more pods end there.
pub async fn run(cluster: &Cluster, behaviour: &mut Behaviour) -> Node {
    let (pod, node) = running(cluster, "first").await;
    let name = node.name_any();
    let lease = Api::<Lease>::namespaced(cluster.client(), "kube-node-lease").get(&name).await.unwrap();
    behaviour.note_node(&node, &lease);
    behaviour.note_pod("running pod", &pod);

    for (task, cpu) in [("finished", "100m"), ("too-large", "1900m")] {
        let metadata = json!({"name": task, "annotations": {"sandbox.tenon.dev/run-for": "200ms"}});
        let spec =
            json!({"nodeName": name, "restartPolicy": "Never", "containers": container("exit 0", cpu)});
        cluster.create(&[json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})]);
        let pod = patiently(cluster, "a pod to end", async || {
            let pod = Api::<Pod>::default_namespaced(cluster.client()).get(task).await.unwrap();
            let status = json!(pod.status);
            // A real kubelet reports the end before it has removed the pod's sandbox.
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            let has_sandbox =
                conditions.any(|it| it["type"] == "PodReadyToStartContainers" && it["status"] == "True");
            let has_ended = status["phase"] == "Succeeded" || status["phase"] == "Failed";
            if has_ended && !has_sandbox { Ok(pod) } else { Err(status) }
        })
        .await;
        behaviour.note_pod(&format!("{task} pod"), &pod);
    }
    node
}

/// Starts to watch. The future gives the last state of the next pod that is deleted.
async fn next_deletion(cluster: &Cluster) -> impl Future<Output = Pod> {
    let own = watcher::Config::default().labels(&format!("app={SHOP}"));
    let mut events = watcher(Api::<Pod>::all(cluster.client()), own).default_backoff().boxed();
    while !matches!(events.next().await, Some(Ok(watcher::Event::InitDone))) {}
    async move {
        loop {
            if let Some(Ok(watcher::Event::Delete(pod))) = events.next().await {
                return pod;
            }
        }
    }
}

/// Gives notice for the VM of the pod's node, once `prepare` has run for that node. Returns the pod's last state, and
/// the end of the notice.
pub async fn preempt(cluster: &Cluster, prepare: impl AsyncFnOnce(&str)) -> (Value, Timestamp) {
    let node = running(cluster, "second").await.1.name_any();
    prepare(&node).await;
    let deleted = next_deletion(cluster).await;
    let notice = Duration::from_secs(30);
    let end = Timestamp::now() + notice;
    cluster.fault(Fault::ScheduleEvent { kind: EventKind::Preempt, vms: vec![node], notice }).await;
    (json!(tokio::time::timeout(PATIENCE, deleted).await.expect("the pod was not evicted")), end)
}

/// Drifts the node and waits until its VM is gone. Returns the last state of the pod that was drained.
pub async fn replace_node(cluster: &Cluster, old: &Node, behaviour: &mut Behaviour) -> Value {
    let deleted = next_deletion(cluster).await;
    cluster.relabel(SHOP, "second");
    let (drained, (_, new)) =
        tokio::join!(tokio::time::timeout(PATIENCE * 2, deleted), running(cluster, "second"));
    let drained = drained.expect("the pod was not drained");
    behaviour.note_pod("drained pod", &drained);

    assert_ne!(new.name_any(), old.name_any());
    patiently(cluster, "the old node and its VM to go", async || {
        let nodes = cluster.nodes().await.into_iter().map(|node| node.name_any());
        let vms = cluster.resources().await.unwrap().vms.into_iter().map(|vm| vm.name);
        nodes.chain(vms).find(|name| *name == old.name_any()).map_or(Ok(()), Err)
    })
    .await;
    patiently(cluster, "the old claim to go", async || {
        Some(claims(cluster).await.len()).filter(|count| *count != 1).map_or(Ok(()), Err)
    })
    .await;
    json!(drained)
}

/// Waits until the pod is Ready on a node of this team, with only the declared taint, and checks that node.
async fn running(cluster: &Cluster, team: &str) -> (Pod, Node) {
    let (pod, node) = patiently(cluster, &format!("the pod to run on the {team} node"), async || {
        let nodes = cluster.nodes().await;
        let node = nodes.into_iter().find(|node| node.labels().get("team").is_some_and(|it| it == team));
        let node = node.ok_or(json!("no node"))?;
        let pods = cluster.pods(SHOP).await;
        let pod = pods.into_iter().find(|pod| node_name(pod) == Some(&node.name_any()));
        let taints = json!(node.spec)["taints"].take();
        let is_initialized = node.labels().contains_key("karpenter.sh/initialized");
        match pod {
            Some(pod) if is_ready(&pod) && is_initialized && taints == json!([taint()]) => Ok((pod, node)),
            pod => Err(json!({"taints": taints, "pod": pod.map(|pod| pod.status)})),
        }
    })
    .await;

    for (label, value) in [
        ("node-role.kubernetes.io/shop", "true"),
        ("node.kubernetes.io/instance-type", SIZE),
        ("karpenter.sh/capacity-type", "spot"),
        (ZONE, "eastus-1"),
    ] {
        assert_eq!(node.labels()[label], value);
    }
    let status = json!(node.status);
    let kept =
        |resource: &str| amount(&status["capacity"][resource]) - amount(&status["allocatable"][resource]);
    assert_eq!(status["allocatable"]["pods"], "17");
    assert_eq!(kept("cpu"), amount(&json!("200m")));
    // The kubelet also keeps what it evicts at: 100Mi of memory, and a tenth of the disk.
    assert_eq!(kept("memory"), amount(&json!("500Mi")));
    let disk = amount(&json!("1Gi")) + amount(&status["capacity"]["ephemeral-storage"]) / 10;
    assert!((kept("ephemeral-storage") - disk).abs() < amount(&json!("1Mi")), "{status}");
    (pod, node)
}
