//! The real kube-scheduler judges the planner: random workloads that can all be placed must all be bound.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};
use tenon_api::names::label::{ARCH, HOSTNAME, ZONE};

use crate::harness::{Cluster, node_name, objects::*, wait_for};

const SEEDS: u64 = 5;
const WORKLOADS: usize = 7;
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn term(key: &str, app: &str) -> Value {
    json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}})
}

fn spread(key: &str, app: &str, rng: &mut Rng) -> Value {
    let when = pick(rng, &["DoNotSchedule", "DoNotSchedule", "ScheduleAnyway"]);
    term(key, app).with("maxSkew", json!(rng.u8(1..3))).with("whenUnsatisfiable", json!(when))
}

/// Each seed has a pool of its own, whose label and taint keep the seeds apart. Every other pool also
/// allows regional nodes.
fn own_pool(seed: u64) -> Value {
    let mut requirements = vec![
        requirement("karpenter.sh/capacity-type", &["on-demand"]),
        requirement("karpenter.azure.com/sku-family", &["D", "E"]),
        requirement("seed", &[&seed.to_string()]),
        requirement("team", &["red", "blue"]),
    ];
    requirements
        .extend(seed.is_multiple_of(2).then(|| requirement(ZONE, &["eastus-1", "eastus-2", "eastus-3"])));
    pool(&format!("seed-{seed}"), &[])
        .with("spec.template.spec.requirements", json!(requirements))
        .with("spec.template.spec.taints", json!([{"key": "seed", "effect": "NoSchedule"}]))
        .with("spec.disruption.consolidateAfter", json!("Never"))
}

/// Workload 0 has no constraints, and is what others follow. Each of those draws one constraint on labels,
/// one on zones and one on hosts, and no three of them contradict each other.
fn workload(seed: u64, number: usize, rng: &mut Rng) -> Value {
    let name = |number: usize| format!("s{seed}-w{number}");
    let (own, anchor, earlier) = (name(number), name(0), name(rng.usize(..number.max(1))));
    let mut replicas = rng.usize(2..6);
    let mut selector = json!({"seed": seed.to_string()});
    let (mut spreads, mut near, mut apart, mut wishes) = (vec![], vec![], vec![], vec![]);
    let (mut node_affinity, mut ports) = (json!({}), vec![]);
    if number > 0 && rng.u8(..7) == 0 {
        near.push(term(HOSTNAME, &anchor));
    } else if number > 0 {
        let zone = json!({"matchExpressions": [requirement(ZONE, &[pick(rng, &["eastus-1", "eastus-3"])])]});
        let nowhere = json!({"matchExpressions": [requirement(ZONE, &["nowhere"])]});
        match rng.u8(..5) {
            0 => selector[ARCH] = json!("amd64"),
            1 => selector["team"] = json!(pick(rng, &["red", "blue"])),
            2 => node_affinity[PREFERRED] = json!([{"weight": 1, "preference": nowhere}]),
            _ => {}
        }
        match rng.u8(..8) {
            0 | 1 => spreads.push(spread(ZONE, &own, rng)),
            2 => near.push(term(ZONE, pick(rng, &[&own, &anchor]))),
            3 => {
                apart.push(term(ZONE, &own));
                replicas = replicas.min(3);
            }
            4 => node_affinity[REQUIRED] = json!({"nodeSelectorTerms": [nowhere, zone]}),
            5 => wishes.push(json!({"weight": 1, "podAffinityTerm": term(ZONE, &own)})),
            _ => {}
        }
        match rng.u8(..6) {
            0 => spreads.push(spread(HOSTNAME, &own, rng)),
            1 => spreads.push(spread(HOSTNAME, &earlier, rng)),
            2 => apart.push(term(HOSTNAME, &own)),
            3 => apart.push(term(HOSTNAME, &earlier)),
            4 => ports.push(json!({"containerPort": 80, "hostPort": rng.u16(8080..8082)})),
            _ => {}
        }
    }
    let resources = json!({"requests": {"cpu": pick(rng, &["50m", "300m"])}});
    let sidecar = json!({"name": "proxy", "image": "app", "restartPolicy": "Always", "ports": ports, "resources": resources});
    let affinity = json!({
        "nodeAffinity": node_affinity,
        "podAffinity": {REQUIRED: near},
        "podAntiAffinity": {REQUIRED: apart, PREFERRED: wishes},
    });
    deployment(&own, replicas, pick(rng, &["100m", "500m", "1500m"]), pick(rng, &["128Mi", "1Gi", "6Gi"]))
        .with_pod("nodeSelector", selector)
        .with_pod("tolerations", json!([{"key": "seed", "operator": "Exists"}]))
        .with_pod("initContainers", json!([sidecar]))
        .with_pod("topologySpreadConstraints", json!(spreads))
        .with_pod("affinity", affinity)
}

#[tokio::test]
async fn the_scheduler_binds_every_pod_of_random_workloads_within_three_rounds() {
    let cluster =
        Cluster::with(&["--boot-delay", "1s"], &["--batch-idle-duration=2s", "--reservation-timeout=20s"])
            .await;
    let workloads = (0..SEEDS).flat_map(|seed| {
        let mut rng = Rng::with_seed(seed);
        (0..WORKLOADS).map(move |number| workload(seed, number, &mut rng))
    });
    let workloads: Vec<_> = workloads.collect();
    let expected: u64 = workloads.iter().map(|workload| workload["spec"]["replicas"].as_u64().unwrap()).sum();
    let pods = async || cluster.list::<Pod>(&ListParams::default().labels("app,app!=agent")).await;
    cluster.create(&workloads);
    cluster.create(&[
        daemon_set("agent", "200m", "200Mi").with_pod("tolerations", json!([{"operator": "Exists"}]))
    ]);
    // The pools come last, so that each seed is planned as one batch.
    wait_for("the scheduler to refuse every pod", async || {
        let is_refused = |pod: &&Pod| pod.status.as_ref().is_some_and(|status| status.conditions.is_some());
        let refused = pods().await.iter().filter(is_refused).count() as u64;
        if refused == expected { Ok(()) } else { Err(refused) }
    })
    .await;
    cluster.create(&(0..SEEDS).map(own_pool).collect::<Vec<_>>());

    let mut claims_by_pod = BTreeMap::<String, BTreeSet<String>>::new();
    wait_for("every pod to be bound", async || {
        for claim in cluster.claims().await {
            for pod in claim.plan().pods {
                claims_by_pod.entry(pod).or_default().insert(claim.name_any());
            }
        }
        let waiting: Vec<_> =
            pods().await.iter().filter(|pod| node_name(pod).is_none()).map(Pod::name_any).collect();
        if waiting.is_empty() { Ok(()) } else { Err(waiting) }
    })
    .await;
    let rounds = claims_by_pod.values().map(BTreeSet::len).max();
    assert!(matches!(rounds, Some(1..=3)), "the most claims made for one pod: {rounds:?}");
    cluster.assert_no_errors_logged();
}
