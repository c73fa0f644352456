//! The emergency stop, the smoke test, and provisioning behind a hostile admission webhook.

mod webhook;

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use kube::ResourceExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tenon_api::names::taint;
use tenon_sandbox::{CONTROLLER_USER, Fault, ResourceKind};
use tenon_sim::{Kind, normal, warning};

use crate::{
    cli::Run,
    harness::{Cluster, TENON, objects::*, wait_until},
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

#[tokio::test]
async fn the_smoke_test_boots_a_node_and_removes_it_whatever_happens() {
    let cluster = Cluster::start().await;
    let report = succeed(&cluster, "doctor --launch").await;
    for step in
        ["Launched the VM", "Registered", "The node is Ready", "Pod default/smoke-test-", "Removed the node"]
    {
        assert!(report.contains(&format!("s  {step}")), "{step}: {report}");
    }
    let sizes: Vec<_> =
        cluster.requests().await.unwrap().into_iter().filter_map(|request| request.size).collect();
    let is_ordinary = |size: &String| !size.starts_with("Standard_B") && !size.contains('p');
    assert!(matches!(&sizes[..], [size] if is_ordinary(size)), "neither burstable nor Arm: {sizes:?}");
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
async fn a_pause_fails_while_the_leader_cannot_see_it_and_is_otherwise_obeyed() {
    let cluster = Cluster::with(&["--api-proxy"], &["--leader-election-lease-duration=30s"]).await;
    let rules = || {
        serde_json::from_str::<Value>(&cluster.run("get clusterrole tenon -o json")).unwrap()["rules"].clone()
    };
    let set_rules = |rules: &Value| cluster.patch("clusterrole/tenon", &json!({"rules": rules}));
    let is_healthy = async |value: u8| {
        let page = crate::harness::tools::get(&cluster.info().metrics_url, &[]).await.unwrap();
        page.contains(&format!("tenon_watch_healthy{{kind=\"Namespace\"}} {value}"))
    };
    cluster.create(&[pool("default", &[SMALL])]);
    let (whole, mut blind) = (rules(), rules());
    blind[0]["resources"].as_array_mut().unwrap().retain(|resource| resource != "namespaces");
    set_rules(&blind);
    wait_until("the watch to fail", async || {
        cluster.fault(Fault::ExpireWatches).await;
        cluster.log().contains("cannot watch") && is_healthy(0).await
    })
    .await;
    fail(&cluster, "pause --wait 5s", "no leader has acknowledged it").await;

    set_rules(&whole);
    wait_until("the watch to recover", async || is_healthy(1).await).await;
    assert!(succeed(&cluster, "pause").await.contains("Tenon is paused"));
    cluster.wait_for_match(warning("Paused").on(Kind::NodePool, "default")).await;

    succeed(&cluster, "pause --all").await;
    assert!(succeed(&cluster, "pause").await.contains("launches nothing"), "a second pause loosens nothing");
    assert!(succeed(&cluster, "status").await.to_lowercase().contains("paused"));
    succeed(&cluster, "resume").await;
    cluster.wait_for_match(normal("Resumed").on(Kind::NodePool, "default")).await;
}
