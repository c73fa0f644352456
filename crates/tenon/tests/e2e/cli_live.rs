//! The read-only commands on a live cluster, along the handover of docs/migrate.md.

use std::{pin::pin, process::Stdio};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    runtime::{reflector, watcher},
};
use serde_json::{Value, json};
use tenon_sim::{Kind, normal, warning};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    cli::{Run, assert_has, each},
    harness::{Cluster, TENON, is_ready, node_name, objects::*, wait_until},
};

const SIZE: &str = "Standard_D4as_v5";
const GUIDE: &str = include_str!("../../../../docs/migrate.md");

fn tenon(cluster: &Cluster, arguments: &str) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(TENON);
    command.args(arguments.split(' ')).arg("--kubeconfig").arg(&cluster.info().kubeconfig);
    command.current_dir(cluster.dir()).kill_on_drop(true);
    command
}

pub async fn ask(cluster: &Cluster, arguments: &str) -> Run {
    tenon(cluster, arguments).output().await.unwrap().into()
}

/// Runs the guide's shell block that starts with this comment.
async fn follow_guide(cluster: &Cluster, comment: &str) {
    let block = GUIDE.split("```sh\n").find(|block| block.starts_with(comment)).unwrap();
    let script = format!("kubectl() {{ \"$KUBECTL\" \"$@\"; }}\n{}", block.split("```").next().unwrap());
    let mut shell = tokio::process::Command::new("bash");
    shell
        .args(["-euc", &script])
        .current_dir(cluster.dir())
        .env("pool", "old")
        .env("KUBECTL", &cluster.info().kubectl);
    shell.envs(cluster.kubectl().get_envs().filter_map(|(name, value)| Some((name, value?))));
    Run::from(shell.output().await.unwrap()).text(0);
}

/// Two nodes of a pool that is Karpenter's. Its controller has no part in the handover.
fn karpenter_fleet() -> Vec<Value> {
    let class = json!({"group": "karpenter.azure.com", "kind": "AKSNodeClass", "name": "default"});
    let old = pool("old", &[SIZE]).with("spec.template.spec.nodeClassRef", class);
    let mut objects = vec![old.clone()];
    for name in ["old-1", "old-2"] {
        let mut node = foreign_node(name, &format!("other://{name}"), "2");
        node["metadata"]["labels"]["karpenter.sh/nodepool"] = json!("old");
        let metadata = json!({"name": name, "labels": {"karpenter.sh/nodepool": "old"}});
        objects.push(node);
        objects.push(json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": old["spec"]["template"]["spec"]}));
    }
    objects
}

/// Never returns. Panics as soon as fewer than `least` pods of `web` are ready.
async fn guard(cluster: &Cluster, least: usize) {
    let (pods, writer) = reflector::store::<Pod>();
    let api = Api::<Pod>::default_namespaced(cluster.client());
    let mut events = pin!(reflector(writer, watcher(api, watcher::Config::default().labels("app=web"))));
    while let Some(event) = events.try_next().await.unwrap() {
        let ready = pods.state().iter().filter(|pod| is_ready(pod)).count();
        assert!(
            matches!(event, watcher::Event::Init | watcher::Event::InitApply(_)) || ready >= least,
            "{ready} ready"
        );
    }
    panic!("the watch ended");
}

#[tokio::test]
async fn a_fleet_is_handed_over_within_its_budget_and_then_explained() {
    let cluster = Cluster::with(&["--audit-log"], &[]).await;
    cluster.create(&karpenter_fleet());
    for name in ["old-1", "old-2"] {
        let status = json!({"status": {"nodeName": name, "providerID": format!("other://{name}")}});
        cluster.run(&format!("patch nodeclaim {name} --subresource=status --type=merge -p {status}"));
    }
    cluster.create(&[deployment("web", 4, "900m", "1Gi"), disruption_budget("web", 1)]);
    cluster.wait_for_pods("web", 4).await;

    let migration = ask(&cluster, "migrate").await;
    assert_has(&migration.stderr, "AKSNodeClass default is not in the input");
    std::fs::write(cluster.dir().join("tenon.yaml"), migration.text(0)).unwrap();
    tokio::select! {
        () = guard(&cluster, 3) => {}
        () = async {
            for step in ["# Switch", "# Move", "# Finish"] {
                follow_guide(&cluster, step).await;
            }
        } => {}
    }
    let pods = cluster.wait_for_pods("web", 4).await;
    assert_eq!(cluster.run("get nodepools -o name").trim(), "nodepool.karpenter.sh/old-tenon");
    let claim = cluster.wait_for_claims(1).await.remove(0);
    assert_eq!(node_name(&pods[0]), claim.node_name());

    cluster.run("delete node old-1 old-2");
    cluster.create(&[deployment("huge", 1, "130", "1Gi")]);
    let huge = cluster.wait_for_match(warning("FailedScheduling").naming("130")).await.name;
    let writes = || cluster.writes_by("admin").unwrap().len();
    let writes_before = writes();

    let status = ask(&cluster, "status -o json").await.json(0);
    assert_eq!((each(&status["nodes"], "instanceType"), &status["pendingPods"]), (json!([SIZE]), &json!(1)));
    assert_eq!(status["hourlyCost"], claim.plan().price.unwrap());
    let pod = ask(&cluster, &format!("explain pod {huge} -o json")).await.json(0);
    assert_has(&pod["sections"], "needs 130 CPU");
    assert_has(each(&pod["events"], "reason"), "FailedScheduling");
    let node = ask(&cluster, &format!("explain nodeclaim {}", claim.name())).await;
    for part in ["Chosen for", "default/web", "It stays", "Initialized"] {
        assert_has(node.text(0), part);
    }
    assert_has(ask(&cluster, "explain nodepool old-tenon").await.text(0), "Ready=True");
    assert_eq!(ask(&cluster, "plan --consolidate -o json").await.json(0)["hourlySavings"], 0.0);

    assert_has(ask(&cluster, "diff -f tenon.yaml").await.text(0), "No node would drift.");
    let class = cluster
        .run("get azurenodeclass default -o yaml")
        .replace("\nspec:\n", "\nspec:\n  osDiskSizeGB: 256\n");
    let ahead = class.replace("\nspec:\n", "\nspec:\n  kubernetesVersion: 1.99.0\n");
    std::fs::write(cluster.dir().join("ahead.yaml"), ahead).unwrap();
    let refused = ask(&cluster, "diff -f ahead.yaml").await;
    assert_eq!(refused.text(1), "");
    assert_has(refused.stderr, "AzureNodeClass default: kubernetesVersion 1.99.0");
    std::fs::write(cluster.dir().join("class.yaml"), class).unwrap();
    let foreseen = ask(&cluster, "diff -f class.yaml -o json").await.json(0)["drifted"][0]["message"].clone();
    assert!(writes_before > 0 && writes() == writes_before);

    let mut watch = tenon(&cluster, "status --watch").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().contains("NODEPOOL") {}
    cluster.run("annotate namespace kube-system tenon.dev/pause=all");
    cluster.patch("azurenodeclass/default", &json!({"spec": {"osDiskSizeGB": 256}}));
    let drift = cluster.wait_for_match(normal("Drifted").on(Kind::NodeClaim, claim.name())).await;
    assert_has(drift.message, foreseen.as_str().unwrap());
    let mut shown = String::new();
    wait_until("the watch to show the pause and the drift", async || {
        let line = tokio::time::timeout(std::time::Duration::from_secs(1), lines.next_line()).await;
        shown.extend(line.into_iter().flat_map(Result::unwrap));
        shown.contains("Paused:") && shown.contains("NodeClassDrift")
    })
    .await;
}
