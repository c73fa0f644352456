//! The real kube-scheduler judges plans for device claims: it allocates what Tenon plans, and nothing that it refuses.

use fastrand::Rng;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};
use tenon_sandbox::kubelet_rules::GPU_DRIVER;

use crate::{
    differential::is_refused,
    harness::{Cluster, node_name, objects::*, wait_for},
};

const SEEDS: u64 = 4;
const WORKLOADS: usize = 5;
/// With one, four, one, two and four GPUs.
const SIZES: [&str; 5] =
    [ONE_GPU, FOUR_GPUS, "Standard_NC24ads_A100_v4", "Standard_NC48ads_A100_v4", "Standard_NC96ads_A100_v4"];
/// Each holds for the T4, the A100, or both.
const SELECTORS: [&str; 6] = [
    "true",
    "device.attributes['gpu.nvidia.com'].architecture == 'Turing'",
    "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('40Gi'))",
    "device.attributes['gpu.nvidia.com'].productName.lowerAscii().matches('^.*a100.*$')",
    "cel.bind(gpu, device.attributes['gpu.nvidia.com'], gpu.cudaComputeCapability.isLessThan(semver('8.0.0')))",
    "!has(device.attributes['other.example.com'].model)",
];

fn gpus(count: usize, selector: &str) -> Value {
    json!({"deviceClassName": GPU_DRIVER, "count": count, "selectors": [{"cel": {"expression": selector}}]})
}

fn one_request(exactly: Value) -> Value {
    json!({"requests": [{"name": "gpus", "exactly": exactly}]})
}

fn with_claim(workload: Value, field: &str, name: &str) -> Value {
    workload.with_pod("resourceClaims", json!([{"name": "gpus", field: name}]))
}

/// A Deployment, after the claim or template that it names. The kinds of claim take turns.
fn workload(name: &str, turn: usize, rng: &mut Rng) -> Vec<Value> {
    let (selector, count) = (SELECTORS[rng.usize(..SELECTORS.len())], rng.usize(1..=3));
    let mut workload = deployment(name, rng.usize(1..=3), "500m", "1Gi");
    let devices = match turn % 7 {
        0 => one_request(gpus(count, selector)),
        1 => one_request(gpus(0, selector).with("count", Value::Null).with("allocationMode", json!("All"))),
        2 => {
            let alternatives =
                [(5, "true"), (count, selector), (1, "true")].into_iter().zip(["many", "some", "any"]);
            let alternatives: Vec<_> =
                alternatives.map(|((count, it), name)| gpus(count, it).with("name", json!(name))).collect();
            json!({"requests": [{"name": "gpus", "firstAvailable": alternatives}]})
        }
        3 => json!({
            "requests": [{"name": "a", "exactly": gpus(1, selector)}, {"name": "b", "exactly": gpus(count, "true")}],
            "constraints": [{"matchAttribute": "gpu.nvidia.com/productName"}],
        }),
        4 => {
            let template = claim_template(name, one_request(gpus(count, selector)));
            let claim = template
                .clone()
                .with("kind", json!("ResourceClaim"))
                .with("spec", template["spec"]["spec"].clone());
            return vec![claim, with_claim(workload, "resourceClaimName", name)];
        }
        5 => {
            workload["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] =
                json!({"example.com/gpu": count});
            return vec![workload];
        }
        _ => one_request(gpus(1, selector)),
    };
    vec![claim_template(name, devices), with_claim(workload, "resourceClaimTemplateName", name)]
}

fn driver() -> Value {
    gpu_driver().remove(0).with("spec.extendedResourceName", json!("example.com/gpu"))
}

fn lasting_pool(name: &str, sizes: &[&str]) -> Value {
    pool(name, sizes).with("spec.disruption.consolidateAfter", json!("Never"))
}

#[tokio::test]
async fn the_scheduler_allocates_every_generated_claim_on_the_nodes_of_one_plan() {
    // In Kubernetes 1.34 this gate also makes the scheduler overlook any resource that a node lacks, so no other test has it.
    let cluster = Cluster::with(
        &["--boot-delay", "1s", "--kubernetes-feature-gates=DRAExtendedResource=true"],
        &["--batch-idle-duration=2s"],
    )
    .await;
    let mut objects = vec![driver()];
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        for number in 0..WORKLOADS {
            let mut own = workload(&format!("s{seed}-w{number}"), seed as usize * WORKLOADS + number, rng);
            let deployment = own.pop().unwrap();
            objects.extend(own.into_iter().chain([in_pool(deployment, &format!("seed-{seed}"))]));
        }
    }
    let expected: u64 = objects.iter().filter_map(|object| object["spec"]["replicas"].as_u64()).sum();
    let pods = async || cluster.list::<Pod>(&ListParams::default().labels("app")).await;
    cluster.create(&objects);
    wait_for("the scheduler to refuse every pod", async || {
        let refused = pods().await.into_iter().filter(is_refused).count() as u64;
        if refused == expected { Ok(()) } else { Err(refused) }
    })
    .await;

    cluster.create(&(0..SEEDS).map(|seed| lasting_pool(&format!("seed-{seed}"), &SIZES)).collect::<Vec<_>>());
    wait_for("every pod to be bound", async || {
        let waiting: Vec<_> =
            pods().await.iter().filter(|pod| node_name(pod).is_none()).map(Pod::name_any).collect();
        if waiting.is_empty() { Ok(()) } else { Err(waiting) }
    })
    .await;
    let (claims, pods) = (cluster.claims().await, pods().await);
    for pod in &pods {
        let planned_for = json!(pod.spec)["tolerations"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["key"] == "tenon.dev/reserved")
            .count();
        assert_eq!(planned_for, 1, "{} was planned for {planned_for} nodes", pod.name_any());
    }
    assert!(
        claims.iter().all(|claim| pods.iter().any(|pod| node_name(pod) == claim.node_name())),
        "a node is empty"
    );
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn the_scheduler_allocates_no_claim_that_tenon_refuses_even_beside_free_devices() {
    let cluster = Cluster::start().await;
    cluster.create(&[driver(), lasting_pool("default", &[FOUR_GPUS]), deployment("keeper", 1, "1", "1Gi")]);
    cluster.wait_for_pods("keeper", 1).await;
    wait_for("the slice", async || {
        cluster.run("get resourceslices -o name").lines().next().map(drop).ok_or("none")
    })
    .await;
    let matching = |count, attribute: &str| {
        one_request(gpus(count, "true")).with("constraints", json!([{"matchAttribute": attribute}]))
    };
    let impossible = [
        ("too-many", one_request(gpus(5, "true"))),
        ("other-model", one_request(gpus(1, SELECTORS[2]))),
        ("unknown-field", one_request(gpus(1, "device.attributes['gpu.nvidia.com'].absent == 1"))),
        ("one-root", matching(3, "resource.kubernetes.io/pcieRoot")),
        ("no-attribute", matching(1, "example.com/absent")),
    ];
    for (name, devices) in
        impossible.iter().cloned().chain([("possible", matching(2, "resource.kubernetes.io/pcieRoot"))])
    {
        let workload = with_claim(deployment(name, 1, "1", "1Gi"), "resourceClaimTemplateName", name);
        cluster.create(&[claim_template(name, devices), workload]);
    }
    cluster.wait_for_pods("possible", 1).await;
    for (name, _) in impossible {
        wait_for(&format!("both to refuse {name}"), async || {
            let pods = cluster.pods(name).await;
            assert!(pods.iter().all(|pod| node_name(pod).is_none()), "the scheduler bound {name}");
            let conditions = json!(pods.first().map(|pod| &pod.status))["conditions"].to_string();
            // A selector that fails is the scheduler's error, and Tenon plans only for pods that it calls unschedulable.
            let by_tenon = conditions.contains("SchedulerError")
                || cluster
                    .events("FailedScheduling")
                    .await
                    .iter()
                    .any(|event| event.starts_with(&format!("Pod/{name}-")));
            if by_tenon && conditions.contains("PodScheduled") { Ok(()) } else { Err(conditions) }
        })
        .await;
    }
    // What the first node has published now describes its size, so more pairs get another node.
    cluster.scale("possible", 3);
    cluster.wait_for_pods("possible", 3).await;
    assert_eq!(cluster.vms_bought().await, 2);
    cluster.assert_no_errors_logged();
}
