//! The real kube-scheduler judges the planner: what Tenon buys nodes for is bound, and what it refuses is not.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};
use tenon_api::names::label::{ARCH, HOSTNAME, ZONE};
use tenon_azure::labels::{PREMIUM_STORAGE, SKU_FAMILY};

use crate::harness::{Cluster, node_name, objects::*, wait_for, wait_until};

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

fn by_name(operator: &str) -> Value {
    json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": operator, "values": ["gone"]}]}]})
}

fn in_seed(workload: Value, seed: u64) -> Value {
    workload
        .with_pod("nodeSelector.seed", json!(seed.to_string()))
        .with_pod("tolerations", json!([{"key": "seed", "operator": "Exists"}]))
}

fn with_affinity(workload: Value, kind: &str, rule: Value) -> Value {
    workload.with_pod(&format!("affinity.{kind}.{REQUIRED}"), rule)
}

fn with_disk(workload: Value, class: &str) -> Value {
    let claim = stateful_set("any", 1, "1", "1", class)["spec"]["volumeClaimTemplates"][0]["spec"].take();
    workload
        .with_pod("volumes", json!([{"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}]))
}

/// The classes, defaults and DaemonSets that the workloads rely on.
fn surroundings() -> Vec<Value> {
    let elsewhere = json!([{"matchLabelExpressions": [{"key": ZONE, "values": ["nowhere"]}]}]);
    vec![
        runtime_class("sandboxed", "250m", json!({SKU_FAMILY: "E"})),
        runtime_class("heavy", "900", json!({})),
        runtime_class("elsewhere", "0", json!({"runtime": "elsewhere"})),
        limit_range("150m"),
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"},
            "value": 1000, "preemptionPolicy": "Never"}),
        storage_class(PREMIUM_CLASS),
        storage_class(DISK_CLASS)
            .with("metadata.name", json!("elsewhere"))
            .with("allowedTopologies", elsewhere),
        tolerating_all(daemon_set("agent", "200m", "200Mi")),
        tolerating_all(without_requests(daemon_set("defaulted", "0", "0"))),
        tolerating_all(daemon_set("absent", "0", "0"))
            .with_pod("nodeSelector", json!({"runtime": "elsewhere"})),
    ]
}

/// The traits that every workload but the first of a seed takes turns to have. None contradicts its constraints.
fn with_trait(workload: Value, turn: usize) -> Value {
    let affinity = &workload["spec"]["template"]["spec"]["affinity"];
    let follows = affinity["podAffinity"][REQUIRED] != json!([]);
    let has_terms = !affinity["nodeAffinity"][REQUIRED].is_null();
    match turn % 8 {
        // A follower could not share a node with the pod that it needs if it asked for much, or for another size.
        _ if follows => workload,
        0 => with_affinity(workload, "podAffinity", json!([term(HOSTNAME, "agent")])),
        1 if !has_terms => with_affinity(workload, "nodeAffinity", by_name("NotIn")),
        2 => workload.with_pod("runtimeClassName", json!("sandboxed")),
        3 => workload.with_pod("resources", json!({"requests": {"cpu": "3", "memory": "7Gi"}})),
        4 => without_requests(workload),
        5 => with_disk(workload, PREMIUM_CLASS),
        6 => workload.with_pod("priorityClassName", json!("high")),
        _ => {
            let mut workload = workload.with_pod("os.name", json!("linux"));
            workload["spec"]["template"]["spec"]["nodeSelector"]["beta.kubernetes.io/arch"] = json!("amd64");
            workload
        }
    }
}

/// Pods that must share a host. Each group has a pool of its own, since kube-scheduler would bind a group's first pod
/// to any spare room.
fn groups() -> [Value; 3] {
    let beside = |name: &str, replicas, other: &str| {
        with_affinity(
            deployment(name, replicas, "1200m", "1Gi"),
            "podAffinity",
            json!([term(HOSTNAME, other)]),
        )
    };
    [
        in_seed(beside("flock", 5, "flock"), SEEDS),
        in_seed(deployment("cache", 1, "1500m", "1Gi"), SEEDS + 1),
        in_seed(beside("client", 3, "cache"), SEEDS + 1),
    ]
}

/// One workload for each kind of constraint that no node of the pool can meet.
fn impossible_workloads() -> Vec<Value> {
    let plain = |name: &str| in_seed(deployment(name, 1, "100m", "128Mi"), 0);
    let selecting = |name: &str, key: &str, value: &str| {
        let mut workload = plain(name);
        workload["spec"]["template"]["spec"]["nodeSelector"][key] = json!(value);
        workload
    };
    let pages = json!({"cpu": "100m", "hugepages-2Mi": "1Gi"});
    vec![
        with_affinity(plain("no-daemon"), "podAffinity", json!([term(HOSTNAME, "absent")])),
        with_affinity(plain("no-escape"), "podAntiAffinity", json!([term(HOSTNAME, "agent")])),
        with_affinity(plain("no-zone-free"), "podAntiAffinity", json!([term(ZONE, "agent")])),
        with_affinity(plain("no-leader"), "podAffinity", json!([term(HOSTNAME, "nobody")])),
        with_affinity(plain("no-name"), "nodeAffinity", by_name("In")),
        selecting("no-windows", "kubernetes.io/os", "windows").with_pod("os.name", json!("windows")),
        selecting("no-bare-zone", ZONE, "1"),
        plain("no-runtime").with_pod("runtimeClassName", json!("elsewhere")),
        plain("no-overhead").with_pod("runtimeClassName", json!("heavy")),
        plain("no-pod-level").with_pod("resources.requests.cpu", json!("900")),
        plain("no-pages").with_pod(
            "containers",
            json!([{"name": "main", "image": "app", "resources": {"limits": pages}}]),
        ),
        with_disk(plain("no-disk-zone"), "elsewhere"),
        plain("no-local")
            .with_pod("volumes", json!([{"name": "data", "persistentVolumeClaim": {"claimName": "local"}}])),
        without_requests(plain("no-default")),
    ]
}

/// A volume on a node that is gone, and its claim.
fn lost_volume() -> [Value; 2] {
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let host = json!({"nodeSelectorTerms": [{"matchExpressions": [requirement(HOSTNAME, &["gone"])]}]});
    let volume = json!({"accessModes": modes, "capacity": size, "local": {"path": "/mnt"}, "nodeAffinity": {"required": host}});
    let claim = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": "local", "storageClassName": ""});
    [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)].map(
        |(kind, spec)| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "local"}, "spec": spec}),
    )
}

/// Workload 0 has no constraints, and is what others follow. Each of those draws one constraint on labels,
/// one on zones and one on hosts, and no three of them contradict each other.
fn workload(seed: u64, number: usize, rng: &mut Rng) -> Value {
    let name = |number: usize| format!("s{seed}-w{number}");
    let (own, anchor, earlier) = (name(number), name(0), name(rng.usize(..number.max(1))));
    let mut replicas = rng.usize(2..6);
    let mut selector = json!({});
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
    let workload = deployment(
        &own,
        replicas,
        pick(rng, &["100m", "500m", "1500m"]),
        pick(rng, &["128Mi", "1Gi", "6Gi"]),
    );
    let workload = in_seed(workload.with_pod("nodeSelector", selector), seed)
        .with_pod("initContainers", json!([sidecar]))
        .with_pod("topologySpreadConstraints", json!(spreads))
        .with_pod("affinity", affinity);
    if number == 0 { workload } else { with_trait(workload, seed as usize * WORKLOADS + number) }
}

pub fn is_refused(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.reason.as_deref() == Some("Unschedulable"))
}

#[tokio::test]
async fn the_scheduler_binds_no_pod_that_tenon_refuses_even_beside_empty_nodes() {
    let cluster = Cluster::with(&["--boot-delay", "1s"], &[]).await;
    cluster.create(&surroundings());
    cluster.create(&lost_volume());
    // A large node in each zone, so that lack of room is never why the scheduler refuses a pod.
    let keeper = in_seed(deployment("keeper", 3, "100m", "128Mi"), 0);
    let keeper = with_affinity(keeper, "podAntiAffinity", json!([term(ZONE, "keeper")]));
    let mut pool = own_pool(0);
    let requirements = pool["spec"]["template"]["spec"]["requirements"].as_array_mut().unwrap();
    requirements.push(requirement("karpenter.azure.com/sku-cpu", &["16"]));
    cluster.create(&[pool, keeper]);
    cluster.wait_for_pods("keeper", 3).await;
    cluster.wait_for_pods("agent", 3).await;
    cluster.wait_for_pods("defaulted", 3).await;

    let workloads = impossible_workloads();
    cluster.create(&[limit_range("900"), in_seed(deployment("possible", 1, "100m", "128Mi"), 0)]);
    // The API server's admission learns of the new default a moment later.
    wait_until("the new default", async || {
        let dry_run =
            "run probe --image=app --dry-run=server -o jsonpath={.spec.containers[0].resources.requests.cpu}";
        cluster.run(dry_run) == "900"
    })
    .await;
    cluster.create(&workloads);
    cluster.wait_for_pods("possible", 1).await;
    for name in workloads.iter().map(|workload| workload["metadata"]["name"].as_str().unwrap()) {
        wait_for(&format!("both to refuse {name}"), async || {
            let (pods, told) = (cluster.pods(name).await, cluster.events("FailedScheduling").await);
            assert!(pods.iter().all(|pod| node_name(pod).is_none()), "the scheduler bound {name}");
            let by_tenon = told.iter().any(|event| event.starts_with(&format!("Pod/{name}-")));
            if by_tenon && pods.iter().any(is_refused) { Ok(()) } else { Err(by_tenon) }
        })
        .await;
    }
    assert_eq!(cluster.vms_bought().await, 3);
    cluster.assert_no_errors_logged();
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
    let workloads: Vec<_> = workloads.chain(groups()).collect();
    let text = json!(workloads).to_string();
    for drawn in
        ["agent", "matchFields", "sandboxed", "7Gi", "\"resources\":{}", PREMIUM_CLASS, "high", "linux"]
    {
        assert!(text.contains(drawn), "no workload has {drawn}");
    }
    let expected: u64 = workloads.iter().map(|workload| workload["spec"]["replicas"].as_u64().unwrap()).sum();
    let pods =
        async || cluster.list::<Pod>(&ListParams::default().labels("app,app notin (agent,defaulted)")).await;
    cluster.create(&surroundings());
    cluster.create(&workloads);
    // The pools come last, so that each seed is planned as one batch.
    wait_for("the scheduler to refuse every pod", async || {
        let refused = pods().await.into_iter().filter(is_refused).count() as u64;
        if refused == expected { Ok(()) } else { Err(refused) }
    })
    .await;
    cluster.create(&(0..SEEDS + 2).map(own_pool).collect::<Vec<_>>());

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

    // kube-scheduler does not know which sizes attach a Premium disk.
    let has_disk = |pod: &Pod| json!(pod.spec).to_string().contains(PREMIUM_CLASS);
    let with_disks = pods().await.into_iter().filter(has_disk);
    let for_disks: BTreeSet<_> =
        with_disks.filter_map(|pod| claims_by_pod.get(&pod.uid()?)).flatten().collect();
    assert!(!for_disks.is_empty());
    for claim in cluster.claims().await.iter().filter(|claim| for_disks.contains(&claim.name_any())) {
        assert_ne!(
            claim.labels().get(PREMIUM_STORAGE).map(String::as_str),
            Some("false"),
            "{}",
            claim.name_any()
        );
    }
    cluster.wait_for_pods("defaulted", cluster.nodes().await.len()).await;
    cluster.assert_no_errors_logged();
}
