//! The steps of docs/troubleshooting.md, for each section that an alert links to.

use serde_json::{Value, json};
use tenon_sandbox::{CatalogMode, Fault, Role};

use crate::{
    cli::assert_has,
    cli_live::ask,
    harness::{Cluster, TENON, node_name, objects::*, tools::read, wait_for, wait_until},
};

/// Waits until `tenon status` has a problem with all of these words, and returns it.
async fn problem(cluster: &Cluster, words: &[&str]) -> Value {
    wait_for(&format!("a problem with {words:?}"), async || {
        let problems = ask(cluster, "status -o json").await.json(0)["problems"].take();
        let is_it = |problem: &&Value| words.iter().all(|word| problem.to_string().contains(word));
        problems.as_array().unwrap().iter().find(is_it).cloned().ok_or(problems.to_string())
    })
    .await
}

async fn no_problem(cluster: &Cluster) {
    wait_for("no problem", async || {
        let problems = ask(cluster, "status -o json").await.json(0)["problems"].take();
        (problems == json!([])).then_some(()).ok_or(problems.to_string())
    })
    .await;
}

async fn why_pending(cluster: &Cluster) -> Value {
    let pods = cluster.pods("web").await;
    let name = pods.iter().find(|pod| node_name(pod).is_none()).unwrap().metadata.name.clone().unwrap();
    ask(cluster, &format!("explain pod {name} -o json")).await.json(0)["sections"][0].take()
}

#[test]
fn each_alert_links_to_a_section() {
    let (rules, guide) = (read("config/chart/monitoring/alerts.yaml"), read("docs/troubleshooting.md"));
    let anchors: Vec<_> = guide
        .lines()
        .filter_map(|it| Some(it.strip_prefix("## ")?.to_lowercase().replace(' ', "-")))
        .collect();
    for alert in rules.split("- alert: ").skip(1) {
        let link =
            alert.lines().find_map(|line| line.trim().strip_prefix("runbook: docs/troubleshooting.md#"));
        assert!(link.is_some_and(|link| anchors.iter().any(|it| it == link)), "{alert}");
    }
}

#[tokio::test]
async fn a_pod_that_waits_for_a_class_a_limit_quota_capacity_or_a_bootstrap_is_freed_by_the_guide() {
    let cluster = Cluster::with(&[], &["--quota-refresh=1h", "--launch-backoff=1h"]).await;
    let wrong = pool("default", &[LARGE]).with("spec.template.spec.nodeClassRef.name", json!("typo"));
    cluster.create(&[wrong, deployment("web", 1, "3", "1Gi")]);
    problem(&cluster, &["No node for", "typo"]).await;
    cluster.create(&[pool("default", &[LARGE]).with("spec.limits", json!({"cpu": "4"}))]);
    cluster.wait_for_pods("web", 1).await;

    cluster.scale("web", 2);
    problem(&cluster, &["limit on cpu", "spec.limits"]).await;
    assert_has(ask(&cluster, "explain nodepool default").await.text(0), "cpu: 4 of 4");
    let quota = |limit| Fault::SetQuota { name: "standardDASv5Family".into(), limit };
    cluster.fault(quota(4)).await;
    cluster.create(&[pool("default", &[LARGE])]);
    problem(&cluster, &["standardDASv5Family", "4 of 4"]).await;
    problem(&cluster, &["No node for", "standardDASv5Family"]).await;
    assert_has(why_pending(&cluster).await, "standardDASv5Family");
    std::fs::write(cluster.dir().join("pool.yaml"), pool("default", &[LARGE]).to_string()).unwrap();
    assert_has(ask(&cluster, "diff -f pool.yaml").await.text(0), "a leader keeps it current");

    cluster.fault(quota(100)).await;
    cluster.fault(Fault::fail_allocation(LARGE)).await;
    ask(&cluster, "retry").await.text(0);
    problem(&cluster, &["No node for", "AllocationFailed"]).await;
    problem(&cluster, &["Tenon avoids", "AllocationFailed", "until"]).await;

    cluster.fault(Fault::ResetAllocation).await;
    cluster.fault(Fault::FailCse { count: 100 }).await;
    ask(&cluster, "retry").await.text(0);
    problem(&cluster, &["No node for", "backing off", "exit code 50"]).await;
    assert_has(why_pending(&cluster).await, "exit code 50");
    cluster.fault(Fault::FailCse { count: 0 }).await;
    ask(&cluster, "retry").await.text(0);
    cluster.wait_for_pods("web", 2).await;
    no_problem(&cluster).await;
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_pod_that_waits_for_the_spend_cap_is_freed_by_the_guide() {
    let cluster = Cluster::with(&[], &["--max-hourly-spend=0.25"]).await;
    cluster.create(&[pool("default", &[LARGE]), deployment("web", 2, "3", "1Gi")]);
    problem(&cluster, &["No node for", "--max-hourly-spend"]).await;
    assert!(ask(&cluster, "status -o json").await.json(0)["hourlyCost"].as_f64().unwrap() > 0.125);
    cluster.fault(Fault::StopController).await;
    cluster.fault(Fault::StartController { flags: Some(vec!["--max-hourly-spend=1".into()]) }).await;
    cluster.wait_for_pods("web", 2).await;
    no_problem(&cluster).await;
}

#[tokio::test]
async fn an_image_a_rollout_and_a_drain_that_fail_are_mended_by_the_guide() {
    let cluster = Cluster::with(&[], &["--node-class-refresh=2s", "--disruption-backoff=1h"]).await;
    cluster.patch("azurenodeclass/default", &json!({"spec": {"imagePolicy": {"soak": "1s"}}}));
    cluster.create(&[pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
    cluster.wait_for_pods("web", 1).await;
    let first = cluster.wait_for_claims(1).await.remove(0);
    let publish_broken = async |version: &str| {
        cluster.fault(Fault::BreakImage { version: version.into() }).await;
        cluster.fault(Fault::PublishImage { version: version.into() }).await;
        problem(&cluster, &[version, "set aside", "exit code 34"]).await;
    };
    publish_broken("1.2.0").await;
    cluster.patch("azurenodeclass/default", &json!({"spec": {"imagePolicy": {"reject": ["1.2.0"]}}}));
    no_problem(&cluster).await;
    publish_broken("1.3.0").await;
    cluster.fault(Fault::RepairImage { version: "1.3.0".into() }).await;
    ask(&cluster, "retry --images").await.text(0);
    cluster.wait_for_event("ImagePromoted", "1.3.0").await;
    let second = cluster.wait_for_claims(1).await.remove(0);
    let gone = ask(&cluster, &format!("explain node {}", first.node_name().unwrap())).await;
    assert_has(gone.text(0), "Tenon removes the node: Drifted (ImageCanary");

    cluster.fault(Fault::FailCse { count: 1 }).await;
    cluster.relabel("default", "a");
    assert_has(problem(&cluster, &["halted", "exit code 50"]).await, "tenon resume --rollout default");
    assert_has(ask(&cluster, "resume --rollout default").await.text(0), "goes on");
    wait_until("the rollout", async || cluster.claims().await.iter().all(|it| it.name() != second.name()))
        .await;
    let third = cluster.wait_for_claims(1).await.remove(0);

    cluster.wait_for_pods("web", 1).await;
    cluster.create(&[disruption_budget("web", 0)]);
    cluster.run("wait pdb/web --for=jsonpath={.status.expectedPods}=1");
    cluster.run(&format!("delete nodeclaim {} --wait=false", third.name()));
    let explain = format!("explain nodeclaim {}", third.name());
    let says = async |words: &str| {
        wait_until(words, async || ask(&cluster, &explain).await.text(0).contains(words)).await
    };
    says("PodDisruptionBudget web allows no eviction").await;
    cluster.run("delete pdb web");
    says("Someone deleted its NodeClaim").await;
    no_problem(&cluster).await;
}

#[tokio::test]
async fn a_pause_a_lost_leader_and_failing_reads_and_writes_are_found_by_the_guide() {
    let cluster = Cluster::with(&[], &["--catalog-refresh=1s"]).await;
    cluster.create(&[pool("default", &[SMALL])]);
    ask(&cluster, "pause --reason=incident\u{1b}[2J").await.text(0);
    ask(&cluster, "pause").await.text(0);
    problem(&cluster, &["Paused by admin at 2", "incident"]).await;
    assert_has(ask(&cluster, "status").await.text(0), "incident\\u{1b}[2J");
    ask(&cluster, "resume").await.text(0);

    cluster.fault(Fault::Catalog { mode: CatalogMode::Error }).await;
    problem(&cluster, &["sizes cannot be read"]).await;
    cluster.fault(Fault::Catalog { mode: CatalogMode::Ok }).await;
    cluster.fault(Fault::AzureRole { role: Role::Reader }).await;
    let report = cluster.command(TENON).arg("doctor").output().unwrap();
    assert_has(String::from_utf8_lossy(&report.stdout), "Virtual Machine Contributor");
    cluster.fault(Fault::AzureRole { role: Role::Contributor }).await;

    let role: Value = serde_json::from_str(&cluster.run("get clusterrole tenon -o json")).unwrap();
    let without = |resource: &str| {
        let mut rules = role["rules"].as_array().unwrap().clone();
        rules.retain(|rule| !rule["resources"].as_array().unwrap().contains(&json!(resource)));
        cluster.patch("clusterrole/tenon", &json!({"rules": rules}));
    };
    without("nodepools/status");
    cluster.create(&[pool("second", &[SMALL])]);
    let is_failure =
        |line: &str| ["reconcile failed", "second", "forbidden"].iter().all(|word| line.contains(word));
    wait_until("the failure in the log", async || cluster.log().lines().any(is_failure)).await;
    without("poddisruptionbudgets");
    problem(&cluster, &["cannot watch PodDisruptionBudget"]).await;
    assert_has(cluster.log(), "cannot watch");
    without("nothing");
    cluster.run("wait nodepool/second --for=condition=Ready --timeout=180s");
    no_problem(&cluster).await;

    cluster.fault(Fault::StopController).await;
    assert_eq!(problem(&cluster, &["No replica"]).await["severity"], "critical");
    assert_has(ask(&cluster, "retry --wait 1s").await.stderr, "no leader has carried it out");
    cluster.fault(Fault::StartController { flags: None }).await;
    no_problem(&cluster).await;
}
