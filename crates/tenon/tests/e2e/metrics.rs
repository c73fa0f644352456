//! The metrics, as a real Prometheus reads them with the shipped rules and dashboard. Needs prometheus.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::{Value, json};
use tenon_api::NodeClaim;
use tenon_sandbox::Fault;

use crate::harness::{
    Cluster,
    objects::*,
    tools::{Background, free_ports, get, read, root},
    wait_for, wait_until,
};

const SIZE: &str = "Standard_D2as_v5";
const ALERTS: &str = "config/chart/monitoring/alerts.yaml";

/// Karpenter's families that have samples after the test's story, each with some of its labels.
const KARPENTER: &[&str] = &[
    "karpenter_build_info version goarch",
    "karpenter_nodeclaims_created_total reason nodepool min_values_relaxed",
    "karpenter_nodeclaims_terminated_total nodepool capacity_type zone",
    "karpenter_nodeclaims_disrupted_total reason nodepool capacity_type",
    "karpenter_nodeclaims_termination_duration_seconds_bucket nodepool",
    "karpenter_nodeclaims_instance_termination_duration_seconds_bucket nodepool",
    "karpenter_nodes_termination_duration_seconds nodepool quantile",
    "karpenter_nodes_created_total nodepool zone",
    "karpenter_nodes_terminated_total nodepool zone",
    "karpenter_nodes_allocatable node_name resource_type managed nodepool instance_type arch sku_family",
    "karpenter_nodes_system_overhead node_name resource_type",
    "karpenter_nodes_total_pod_limits node_name resource_type",
    "karpenter_nodes_total_daemon_requests node_name resource_type",
    "karpenter_nodes_total_daemon_limits node_name resource_type",
    "karpenter_pods_state name namespace owner node scheduled nodepool zone arch capacity_type ready managed",
    "karpenter_cluster_state_synced",
    "karpenter_cluster_state_node_count",
    "karpenter_cluster_state_unsynced_time_seconds",
    "karpenter_voluntary_disruption_decisions_total decision reason consolidation_type",
    "karpenter_voluntary_disruption_consolidation_timeouts_total consolidation_type",
    "karpenter_voluntary_disruption_decision_evaluation_duration_seconds_bucket reason consolidation_type",
    "karpenter_scheduler_scheduling_duration_seconds_bucket controller",
    "karpenter_cloudprovider_duration_seconds_bucket controller method provider",
    "karpenter_cloudprovider_errors_total controller method provider error",
    "operator_node_status_condition_count name type status reason",
    "operator_node_termination_duration_seconds_bucket",
    "operator_nodeclaim_status_condition_current_status_seconds name type status reason",
    "operator_nodeclaim_status_condition_transition_seconds_bucket type status",
    "operator_nodepool_status_condition_transitions_total type status reason",
];

#[tokio::test]
async fn prometheus_finds_all_that_the_rules_and_the_dashboard_name() {
    let flags = ["--max-hourly-spend=50", "--batch-max-duration=2s", "--consolidation-validation=0"];
    let cluster = Cluster::with(&[], &flags).await;
    let claim = live_through_everything(&cluster).await;
    let price = claim.plan().price.unwrap();
    let prometheus = Prometheus::start(&cluster).await;

    for (query, expected) in [
        ("up", 1.0),
        ("tenon_leader", 1.0),
        (r#"tenon_paused{scope="disruption"}"#, 1.0),
        (r#"tenon_paused{scope="launches"}"#, 0.0),
        (r#"karpenter_nodeclaims_created_total{reason="provisioned", nodepool="default"}"#, 4.0),
        ("sum(karpenter_nodeclaims_terminated_total)", 2.0),
        ("sum(karpenter_nodes_created_total)", 3.0),
        ("sum(karpenter_nodes_terminated_total)", 1.0),
        (r#"karpenter_cloudprovider_errors_total{error="BootstrapFailedError"}"#, 1.0),
        (r#"karpenter_voluntary_disruption_decisions_total{decision="delete", reason="empty"}"#, 1.0),
        (r#"sum(karpenter_nodes_total_pod_requests{resource_type="cpu"})"#, 2.2),
        (r#"sum(karpenter_nodes_total_daemon_requests{resource_type="cpu"})"#, 0.2),
        (r#"karpenter_nodepools_limit{resource_type="cpu"}"#, 100.0),
        (r#"count(karpenter_pods_state{owner=~"ReplicaSet/web-.+", phase="Running", managed="true"})"#, 2.0),
        ("karpenter_pods_startup_duration_seconds_count", 6.0),
        (r#"tenon_drifted_nodeclaims{reason="NodePoolDrifted"}"#, 2.0),
        ("sum(tenon_instances)", 2.0),
        ("sum(tenon_hourly_cost_dollars)", 2.0 * price),
        (r#"tenon_consolidation_hourly_savings_dollars_total{reason="empty"}"#, price),
        ("process_cpu_seconds_total > bool 0", 1.0),
        ("process_resident_memory_bytes > bool 1e6", 1.0),
    ] {
        wait_for(&format!("{query} to be {expected}"), async || {
            let found = prometheus.query(query).await;
            let value =
                found.first().map(|sample| sample["value"][1].as_str().unwrap().parse::<f64>().unwrap());
            value.filter(|value| (value - expected).abs() < 1e-9).ok_or(found)
        })
        .await;
    }
    for family in KARPENTER {
        let mut words = family.split(' ');
        let name = words.next().unwrap();
        let labels: Vec<_> = words.map(|label| format!(r#"{label}!="""#)).collect();
        assert!(!prometheus.query(&format!("{name}{{{}}}", labels.join(","))).await.is_empty(), "{family}");
    }

    // The pause holds this deletion open.
    cluster.run(&format!("delete nodeclaim {} --wait=false", claim.name()));
    let dashboard: Value = serde_json::from_str(&read("config/chart/monitoring/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten() {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        let query = query.replace("$job", "tenon").replace("$nodepool", ".*");
        wait_until(&format!("data for {query}"), async || !prometheus.query(&query).await.is_empty()).await;
    }
    let shipped = dashboard.to_string() + &read(ALERTS);
    assert!(metric_names(&shipped).len() > 20);
    for name in metric_names(&shipped) {
        wait_until(&format!("{name} to be served"), async || !prometheus.query(name).await.is_empty()).await;
    }

    wait_for("every rule to be evaluated, and only the pause to alert", async || {
        let groups = prometheus.api("rules", &[]).await;
        let rules = groups["groups"][0]["rules"].as_array().unwrap();
        let alerting: Vec<_> = rules.iter().filter(|rule| rule["state"] != "inactive").collect();
        let is_right = rules.len() == read(ALERTS).matches("- alert:").count()
            && rules.iter().all(|rule| rule["health"] == "ok")
            && matches!(alerting[..], [only] if only["name"] == "TenonPaused");
        is_right.then_some(()).ok_or(json!(alerting).to_string())
    })
    .await;

    let (page, manual) =
        (get(&cluster.info().metrics_url, &[]).await.unwrap(), read("docs/observability.md"));
    for family in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        let kinds = ["operator_node_", "operator_nodeclaim_", "operator_nodepool_"];
        let name = kinds.iter().find_map(|kind| family.strip_prefix(kind)).unwrap_or(family);
        assert!(manual.contains(&format!("{name}`")), "docs/observability.md lacks {family}");
    }
}

/// A failed launch, three nodes, one of them emptied, and then drift under a pause. Gives a claim that is left.
async fn live_through_everything(cluster: &Cluster) -> NodeClaim {
    cluster.fault(Fault::FailCse { count: 1 }).await;
    let limited = |workload: Value| {
        let mut containers = workload["spec"]["template"]["spec"]["containers"].clone();
        containers[0]["resources"]["limits"] = json!({"memory": "1Gi"});
        workload.with_pod("containers", containers)
    };
    let pool = pool("default", &[SIZE]).with("spec.limits", json!({"cpu": 100}));
    cluster.create(&[pool, limited(daemon_set("agent", "100m", "64Mi")), deployment("web", 3, "1", "1Gi")]);
    cluster.wait_for_pods("web", 3).await;
    cluster.wait_for_pods("agent", 3).await;
    cluster.scale("web", 2);
    let mut claims = cluster.wait_for_claims(2).await;

    cluster.run("annotate namespace kube-system tenon.dev/pause=disruption");
    let is_paused = |page: String| page.contains(r#"tenon_paused{scope="disruption"} 1"#);
    wait_until("the pause", async || get(&cluster.info().metrics_url, &[]).await.is_ok_and(is_paused)).await;
    cluster.relabel("default", "a");
    claims.remove(0)
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let prefixes = ["karpenter_", "operator_", "tenon_", "process_"];
    words.filter(|word| prefixes.iter().any(|prefix| word.starts_with(prefix))).collect()
}

struct Prometheus {
    url: String,
    _process: Background,
}

impl Prometheus {
    /// It refuses to start on rules that `promtool check rules` would refuse.
    async fn start(cluster: &Cluster) -> Self {
        let target = cluster.info().metrics_url.split('/').nth(2).unwrap();
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [root().join(ALERTS)],
            "scrape_configs": [{"job_name": "tenon", "static_configs": [{"targets": [target]}]}],
        });
        fs::write(cluster.dir().join("prometheus.yml"), config.to_string()).unwrap();
        let ([port], log) = (free_ports(), cluster.dir().join("prometheus.log"));
        let mut command = Command::new("prometheus");
        command.arg(format!("--web.listen-address=127.0.0.1:{port}")).current_dir(cluster.dir());
        let (mut process, url) = (Background::start(&mut command, &log), format!("http://127.0.0.1:{port}"));
        wait_for("Prometheus", async || {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            get(&format!("{url}/-/ready"), &[]).await
        })
        .await;
        Self { url, _process: process }
    }

    async fn api(&self, path: &str, query: &[(&str, &str)]) -> Value {
        let reply = get(&format!("{}/api/v1/{path}", self.url), query).await;
        let reply = reply.unwrap_or_else(|error| panic!("{query:?}: {error}"));
        serde_json::from_str::<Value>(&reply).unwrap()["data"].take()
    }

    async fn query(&self, query: &str) -> Vec<Value> {
        self.api("query", &[("query", query)]).await["result"].as_array().unwrap().clone()
    }
}
