//! The emergency stop, the smoke test, and provisioning behind a hostile admission webhook.

mod webhook;

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use jiff::Timestamp;
use kube::ResourceExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tenon_api::names::{annotation, taint};
use tenon_sandbox::{CONTROLLER_USER, Fault, ResourceKind};

use crate::{
    capacity::{lone_claim, report, wait_until_gone},
    cli::Run,
    drift::set_team,
    harness::{Cluster, TENON, objects::*, wait_until, witness::Witness},
};
use webhook::{Answer, Webhook};

/// `tenon` with the sandbox's Azure settings and the administrator's kubeconfig.
pub fn command(cluster: &Cluster, arguments: &str) -> Command {
    let mut command = cluster.command(TENON);
    command
        .args(arguments.split(' '))
        .arg("--kubeconfig")
        .arg(&cluster.info().kubeconfig)
        .stdin(Stdio::null());
    command
}

/// Runs it off this thread, which the test's watches need.
pub async fn tenon(cluster: &Cluster, arguments: &str) -> Run {
    tokio::process::Command::from(command(cluster, arguments)).output().await.unwrap().into()
}

pub async fn succeed(cluster: &Cluster, arguments: &str) -> String {
    let Run { code, stdout, stderr } = tenon(cluster, arguments).await;
    assert_eq!(code, Some(0), "tenon {arguments}: {stdout}{stderr}");
    stdout
}

pub async fn fail(cluster: &Cluster, arguments: &str, cause: &str) {
    let Run { code, stdout, stderr } = tenon(cluster, arguments).await;
    assert!(code != Some(0) && stderr.contains(cause), "tenon {arguments}: {stdout}{stderr}");
}

/// A VM with this cluster's tags and no claim.
pub async fn create_orphan(cluster: &Cluster) {
    let uid = cluster.run("get namespace kube-system -o jsonpath={.metadata.uid}");
    let tags = vec![("tenon.dev_cluster".into(), uid), ("tenon.dev_nodeclaim".into(), "orphan".into())];
    let (name, age) = (tenon_azure::vm_name("orphan"), std::time::Duration::from_secs(3600));
    cluster.fault(Fault::CreateResource { kind: ResourceKind::Vm, name, tags, age }).await;
}

/// The evictions and deletions that the controller has sent to Kubernetes and to Azure.
async fn removals(cluster: &Cluster) -> Vec<String> {
    let writes = cluster.writes_by(CONTROLLER_USER).unwrap().into_iter();
    // A bootstrap token is deleted as soon as its node has joined.
    let writes =
        writes.filter(|w| w.subresource == "eviction" || (w.verb == "delete" && w.resource != "secrets"));
    let requests = cluster.requests().await.unwrap().into_iter().filter(|request| request.method == "DELETE");
    writes.map(|w| format!("{}/{}", w.resource, w.name)).chain(requests.map(|request| request.path)).collect()
}

#[tokio::test]
async fn a_pause_stops_a_rollout_and_all_other_removals_across_a_kill() {
    let flags = ["--feature-gates=NodeRepair=true", "--orphan-grace=1s", "--garbage-collection-interval=1s"];
    let cluster = Cluster::with(&["--audit-log"], &flags).await;
    let slow = pool("default", &[SMALL])
        .with("spec.disruption.budgets", json!([{"nodes": "1"}]))
        .with("spec.template.spec.terminationGracePeriod", json!("1h"));
    cluster.create(&[slow, deployment("web", 2, "1200m", "1Gi"), disruption_budget("web", 1)]);
    cluster.wait_for_pods("web", 2).await;
    let old = cluster.wait_for_claims(2).await;
    let witness = Witness::of(&cluster, "web").await;

    // The annotation holds the first drain open until the pause is in force.
    cluster.run(&format!("annotate pods --all {}=true", annotation::DO_NOT_DISRUPT));
    set_team(&cluster, "default", "a");
    cluster.wait_for_event("FailedDraining", annotation::DO_NOT_DISRUPT).await;
    succeed(&cluster, "pause").await;
    cluster.wait_for_event("Paused", "NodePool/default: Tenon is paused").await;
    let before = removals(&cluster).await;
    cluster.run(&format!("annotate pods --all {}-", annotation::DO_NOT_DISRUPT));
    create_orphan(&cluster).await;
    let taints = json!([{"key": "lone", "effect": "NoSchedule"}]);
    let lone = |name| lone_claim(name).with("spec.taints", taints.clone());
    cluster.create(&[lone("expired").with("spec.expireAfter", json!("10s")), lone("sick")]);
    let is_up =
        async |name| cluster.claims().await.iter().any(|c| c.name() == name && c.node_name().is_some());
    wait_until("a launch while paused", async || is_up("sick").await).await;
    report(&cluster, &tenon_azure::vm_name("sick"), "PreemptionScheduled", "True");

    succeed(&cluster, "pause --all").await;
    assert!(succeed(&cluster, "pause").await.contains("launches nothing"), "a second pause loosens nothing");
    cluster.wait_for_event("Paused", "launches nothing").await;
    let bought = cluster.vms_bought().await;
    cluster.create(&[lone("late")]);
    cluster.fault(Fault::KillController).await;
    wait_until("the new controller to lead", async || cluster.events("Paused").await.len() == 3).await;
    let expiry = cluster.claims().await.iter().find(|c| c.name() == "expired").unwrap().expires_at().unwrap();
    let overdue = expiry.max(Timestamp::now()) + std::time::Duration::from_secs(3);
    wait_until("every removal to be overdue", async || Timestamp::now() > overdue).await;
    assert_eq!((removals(&cluster).await, cluster.vms_bought().await), (before, bought));
    assert!(succeed(&cluster, "status").await.to_lowercase().contains("paused"));

    succeed(&cluster, "resume").await;
    cluster.wait_for_event("Resumed", "NodePool/default").await;
    for claim in old.iter().map(|claim| claim.name()).chain(["expired", "sick"]) {
        wait_until_gone(&cluster, claim).await;
    }
    cluster.wait_for_pods("web", 2).await;
    cluster.wait_for_claims(3).await;
    wait_until("the sweep", async || cluster.resources().await.unwrap().vms.len() == 3).await;
    assert_eq!(witness.seen().fewest_ready, Some(1));
}

#[tokio::test]
async fn the_smoke_test_boots_a_node_and_removes_it_whatever_happens() {
    let cluster = Cluster::start().await;
    let report = succeed(&cluster, "doctor --launch").await;
    for step in
        ["Launched the VM", "Registered", "The node is Ready", "Pod default/smoke-test-", "Removed the node"]
    {
        assert!(report.contains(&format!("s  {step}")), "{step}: {report}");
    }
    assert!(cluster.resources().await.unwrap().is_empty());
    wait_until("the pod to go", async || cluster.run("get pods -o name").is_empty()).await;

    fail(&cluster, "doctor --launch --launch-class absent", "AzureNodeClass absent does not exist").await;
    cluster.fault(Fault::FailCse { count: 1 }).await;
    fail(&cluster, "doctor --launch", "exit code").await;
    cluster.wait_until_empty().await;

    let (delay, jitter) = (std::time::Duration::from_secs(600), std::time::Duration::ZERO);
    cluster.fault(Fault::BootDelay { delay, jitter }).await;
    let mut doctor =
        command(&cluster, "doctor --launch").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(doctor.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("Created NodeClaim")));
    wait_until("the VM", async || !cluster.resources().await.unwrap().vms.is_empty()).await;
    kill(Pid::from_raw(doctor.id().cast_signed()), Signal::SIGINT).unwrap();
    assert!(lines.any(|line| line.contains("Removed the node")));
    assert_eq!(doctor.wait().unwrap().code(), Some(1));
    assert!(cluster.resources().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_pod_webhook_that_denies_or_hangs_does_not_stop_provisioning() {
    let cluster = Cluster::start().await;
    cluster.create(&[pool("default", &[SMALL])]);
    for (app, answer) in [("denied", Answer::Deny), ("hung", Answer::Hang)] {
        let webhook = Webhook::start(answer).await;
        let probe = deployment(app, 0, "1", "1Gi")["spec"]["template"].take();
        let probe = probe.with("spec.schedulerName", json!("none")).with("metadata", json!({"name": app}));
        cluster.create(&[
            webhook.configuration(),
            probe.with("apiVersion", json!("v1")).with("kind", json!("Pod")),
        ]);
        wait_until("the webhook to be in force", async || {
            let mut label = tokio::process::Command::from(cluster.kubectl());
            label
                .args(["label", "pod", app, "a=b", "--dry-run=server", "--request-timeout=2s"])
                .output()
                .await
                .unwrap();
            !webhook.callers().is_empty()
        })
        .await;

        cluster.create(&[deployment(app, 2, "1200m", "1Gi")]);
        let pods = cluster.wait_for_pods(app, 2).await;
        assert!(webhook.callers().contains(CONTROLLER_USER), "{:?}", webhook.callers());
        for pod in pods {
            assert!(!json!(pod.spec).to_string().contains(taint::RESERVED), "{} was patched", pod.name_any());
        }
    }
    assert_eq!(cluster.vms_bought().await, 4);
}

#[tokio::test]
async fn a_failing_watch_shows_in_a_metric_and_a_pause_that_the_leader_cannot_see_fails() {
    let cluster = Cluster::with(&["--api-proxy"], &["--leader-election-lease-duration=30s"]).await;
    let rules = || {
        serde_json::from_str::<Value>(&cluster.run("get clusterrole tenon -o json")).unwrap()["rules"].clone()
    };
    let set_rules = |rules: &Value| cluster.patch("clusterrole/tenon", &json!({"rules": rules}));
    let is_healthy = async |value: u8| {
        let page = crate::harness::tools::get(&cluster.info().metrics_url, &[]).await.unwrap();
        page.contains(&format!("tenon_watch_healthy{{kind=\"Namespace\"}} {value}"))
    };
    let (whole, mut blind) = (rules(), rules());
    blind[0]["resources"].as_array_mut().unwrap().retain(|resource| resource != "namespaces");
    set_rules(&blind);
    wait_until("the watch to fail", async || {
        cluster.fault(Fault::ExpireWatches).await;
        cluster.log().contains("cannot watch") && is_healthy(0).await
    })
    .await;
    fail(&cluster, "pause --wait 10s", "no leader has acknowledged it").await;

    set_rules(&whole);
    wait_until("the watch to recover", async || is_healthy(1).await).await;
    assert!(succeed(&cluster, "pause").await.contains("Tenon is paused"));
}
