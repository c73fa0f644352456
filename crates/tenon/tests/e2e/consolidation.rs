//! A steady workload reaches a cheap and steady cluster, with the real scheduler. The simulator has the same test.

use std::process::Command;

use kube::api::ListParams;
use serde_json::{Value, json};
use tenon_api::NodeClaim;
use tenon_sandbox::CONTROLLER_USER;

use crate::harness::{Cluster, TENON, is_ready, objects::*, wait_for, wait_until, witness::Witness};

async fn has_pods_of(cluster: &Cluster, manifests: &[Value]) -> Result<(), String> {
    let wanted: u64 = manifests.iter().filter_map(|object| object["spec"]["replicas"].as_u64()).sum();
    let pods = cluster.list(&ListParams::default().labels("app,app!=agent")).await;
    let ready = pods.iter().filter(|pod| is_ready(pod)).count();
    if ready == pods.len() && ready as u64 == wanted {
        Ok(())
    } else {
        Err(format!("{ready} of {wanted} pods"))
    }
}

fn fresh_cost(cluster: &Cluster, manifests: &[Value]) -> f64 {
    let file = cluster.dir().join("fresh.json");
    std::fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": manifests}).to_string())
        .unwrap();
    let output = Command::new(TENON).args(["plan", "-o", "json", "-f"]).arg(file).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["hourlyCost"].as_f64().unwrap()
}

#[tokio::test]
#[ignore = "hack/soak runs it"]
async fn a_thinned_out_workload_settles_near_the_cost_of_a_fresh_plan_and_stays_there() {
    // Nominations last twice the longest batch, and hold up each round.
    // kube-scheduler may miss a tight fit, and the back-off after that must not pass for the end.
    let cluster =
        Cluster::with(&["--audit-log"], &["--batch-max-duration=5s", "--disruption-backoff=2s"]).await;
    let (full, thinned) = (mixed_services(false), mixed_services(true));
    cluster.create(&full[1..]);
    // Pods that trickle in get many small nodes, which take long to remove one at a time.
    wait_until("every pod to exist", async || cluster.run("get pods -o name").lines().count() == 200).await;
    cluster.create(&[full[0].clone().with("spec.disruption.consolidateAfter", json!("Never"))]);
    wait_for("every pod to run", async || has_pods_of(&cluster, &full).await).await;
    cluster.create(&thinned[1..]);
    wait_for("the scale-down", async || has_pods_of(&cluster, &thinned).await).await;
    let witness = Witness::of(&cluster, "agent").await;
    cluster.create(&thinned[..1]);

    // Longer than a nomination and ten searches, so that nothing can still be on its way.
    let quiet = jiff::SignedDuration::from_secs(20);
    let began = jiff::Timestamp::now();
    wait_for("the controller to write nothing but its lease", async || {
        let writes = cluster.writes_by(CONTROLLER_USER).unwrap();
        let last = writes.into_iter().rfind(|write| write.resource != "leases").unwrap();
        if jiff::Timestamp::now().duration_since(last.time.max(began)) > quiet { Ok(()) } else { Err(last) }
    })
    .await;
    has_pods_of(&cluster, &thinned).await.unwrap();
    let cost: f64 = cluster.claims().await.iter().map(|claim: &NodeClaim| claim.plan().price.unwrap()).sum();
    let fresh = fresh_cost(&cluster, &thinned);
    assert!(
        cost <= 1.10 * fresh,
        "{cost} against {fresh}: {:#?}",
        cluster.events("ConsolidationApproved").await
    );
    assert_eq!(witness.seen().most_disrupted, 1);
}
