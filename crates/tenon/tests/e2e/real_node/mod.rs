//! Real kubelets in QEMU guests, which `hack/real-node` runs. A boot is costly, so one scenario has all the
//! checks, on four guests.

mod comparison;
mod in_cluster;
mod shop;

use std::{
    env,
    fmt::Debug,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};
use tenon_api::NodeClaim;
use tenon_sandbox::kubelet_rules::millis;
use tenon_sim::{Kind, warning};

use self::comparison::Behaviour;
use crate::harness::{Cluster, objects::*, tools::read, wait_within};

/// The least memory of the sizes that Tenon buys, which is the quickest to boot.
const SIZE: &str = "Standard_F2s_v2";
/// The claim, and the class, whose preJoin fails.
const BROKEN: &str = "broken";
/// Under emulation on a busy machine, a node takes minutes to join.
const PATIENCE: Duration = Duration::from_secs(600);

#[tokio::test]
#[ignore = "hack/real-node runs it"]
async fn real_nodes_join_run_pods_and_are_replaced() {
    let started = Instant::now();
    let done = |step: &str| println!("{:>5} s  {step}", started.elapsed().as_secs());
    let simulated = on_simulated_nodes().await;
    done("ran the shop on simulated nodes");

    let (image, tenon_image) = (setting("TENON_GUEST_IMAGE"), setting("TENON_IMAGE"));
    let mut flags = vec!["--guest-image", &image, "--guest-data", &tenon_image];
    flags.extend((setting("TENON_KVM") == "true").then_some("--guest-kvm"));
    let cluster = Cluster::with(&flags, &[]).await;
    println!("The guests' consoles are in {}/guests", cluster.dir().display());
    shop::open(&cluster);
    in_cluster::request_node(&cluster);
    let prediction = shop::prediction(&cluster).await;
    a_failing_pre_join_is_reported(&cluster).await;
    done("a failing preJoin was reported");

    let mut real = Behaviour::default();
    let node = shop::run(&cluster, &mut real).await;
    assert_eq!(in_guest(&cluster, &node.name_any(), "ip route show default").await, "");
    the_prediction_holds(&prediction, &node);
    done("a pod runs on a node that is as declared");

    cluster.assert_no_errors_logged();
    in_cluster::install(&cluster).await;
    done("Tenon runs in a pod, from its chart");

    let drained = shop::replace_node(&cluster, &node, &mut real).await;
    let end = &drained["status"]["containerStatuses"][0]["state"]["terminated"];
    assert_eq!(end["message"], shop::LAST_WORDS, "{drained}");
    assert!(cluster.run_in_guest(&node.name_any(), "true").await.is_err(), "the old guest still runs");
    in_cluster::assert_healthy(&cluster).await;
    done("that pod replaced the node, and the drained container saw SIGTERM");

    let (evicted, notice_end) =
        shop::preempt(&cluster, async |node| in_cluster::add_agent(&cluster, node).await).await;
    let end = &evicted["status"]["containerStatuses"][0]["state"]["terminated"];
    assert_eq!(end["message"], shop::LAST_WORDS, "{evicted}");
    let early = notice_end.duration_since(end["finishedAt"].as_str().unwrap().parse().unwrap());
    assert!(early.is_positive(), "{evicted}");
    done(&format!(
        "the agent reported a Preempt, and the container saw SIGTERM {} s before its end",
        early.as_secs()
    ));

    real.assert_same_as(&simulated);
    done("the simulated kubelet behaved as the real one");
}

async fn on_simulated_nodes() -> Behaviour {
    let (cluster, mut behaviour) = (Cluster::start().await, Behaviour::default());
    shop::open(&cluster);
    let node = shop::run(&cluster, &mut behaviour).await;
    println!("Simulated capacity: {}", json!(node)["status"]["capacity"]);
    println!("Simulated allocatable: {}", json!(node)["status"]["allocatable"]);
    shop::replace_node(&cluster, &node, &mut behaviour).await;
    behaviour
}

async fn a_failing_pre_join_is_reported(cluster: &Cluster) {
    // Only a shell that runs can make these words.
    let pre_join = "echo starting\necho \"no-mirror-for-$(uname -s)\" >&2\nexit $((6 * 7))\n";
    cluster.create(&class_and_claim(BROKEN, pre_join));
    patiently(cluster, "a failure", async || cluster.events("BootstrapFailed").await.pop().ok_or(())).await;
    let failure = warning("BootstrapFailed").on(Kind::NodeClaim, BROKEN);
    cluster.wait_for_match(failure.naming("no-mirror-for-Linux").naming("42")).await;
    patiently(cluster, "its VM to go", async || {
        let vms = cluster.resources().await.unwrap().vms;
        vms.into_iter().find(|vm| vm.name.contains(BROKEN)).map_or(Ok(()), |vm| Err(vm.name))
    })
    .await;
}

/// Tenon must never expect more room than a node has, and should waste little.
fn the_prediction_holds(claim: &NodeClaim, node: &Node) {
    let (predicted, real) = (&json!(claim)["status"], &json!(node)["status"]);
    for (resource, most_percent) in [("cpu", 100), ("pods", 100), ("memory", 110), ("ephemeral-storage", 110)]
    {
        for field in ["capacity", "allocatable"] {
            let (predicted, real) = (&predicted[field][resource], &real[field][resource]);
            println!("{field} of {resource}: predicted {predicted}, real {real}");
            let least = amount(predicted);
            assert!((least..=least * most_percent / 100).contains(&amount(real)));
        }
    }
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run hack/real-node"))
}

/// In thousandths.
fn amount(quantity: &Value) -> i128 {
    quantity.as_str().and_then(millis).unwrap_or_else(|| panic!("{quantity} is not a quantity"))
}

fn class(name: &str) -> Value {
    let class: Value = serde_saphyr::from_str(&read("config/examples/sandbox-class.yaml")).unwrap();
    class.with("metadata.name", json!(name)).with("spec.osDiskSizeGB", json!(30))
}

/// A node outside any pool.
fn class_and_claim(name: &str, pre_join: &str) -> [Value; 2] {
    let claim = lone_claim(name)
        .with("spec.nodeClassRef.name", json!(name))
        .with("spec.requirements", pool(name, &[SIZE])["spec"]["template"]["spec"]["requirements"].take());
    [class(name).with("spec.bootstrap.kubeadm.preJoin", json!(pre_join)), claim]
}

/// Waits for a guest's work, but not once a bootstrap that should work has failed.
async fn patiently<T, E: Debug>(
    cluster: &Cluster,
    what: &str,
    mut probe: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    wait_within(PATIENCE, what, async || {
        let mut failures = cluster.events("BootstrapFailed").await;
        failures.retain(|event| !event.starts_with(&format!("NodeClaim/{BROKEN}:")));
        assert!(failures.is_empty(), "{failures:#?}");
        probe().await
    })
    .await
}

/// The output of a script that must succeed.
async fn in_guest(cluster: &Cluster, node: &str, script: &str) -> String {
    let output = cluster.run_in_guest(node, script).await.unwrap();
    assert_eq!(output.exit_code, 0, "{script}: {output:?}");
    output.stdout
}
