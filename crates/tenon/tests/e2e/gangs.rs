//! ProvisioningRequests, with the real API server and scheduler.

use std::process::Command;

use serde_json::{Value, json};
use tenon_sandbox::Fault;

use crate::{
    cli::{Run, assert_has},
    cli_live::ask,
    harness::{Cluster, TENON, node_name, objects::*, wait_for, wait_until},
};

impl Cluster {
    pub fn install_request_crd(&self) {
        let crd =
            crate::harness::tools::outcome(Command::new(TENON).args(["crds", "--provisioning-request"]))
                .unwrap();
        self.create(&[serde_saphyr::from_str(&crd).unwrap()]);
        self.run("wait crd/provisioningrequests.autoscaling.x-k8s.io --for=condition=Established");
    }
}

/// The CRD comes after the controller has started, as it may in a real cluster.
async fn serving_requests() -> Cluster {
    let cluster =
        Cluster::with(&[], &["--feature-gates=ProvisioningRequest=true", "--quota-refresh=1s"]).await;
    cluster.install_request_crd();
    cluster.create(&gpu_driver());
    cluster.create(&[pool("default", &[ONE_GPU]).with("spec.disruption.consolidateAfter", json!("Never"))]);
    cluster
}

fn workers(name: &str) -> Value {
    claiming(deployment(name, 8, "1", "1Gi"), 1)
}

fn request(name: &str) -> [Value; 2] {
    [pod_template(name, &workers(name)), provisioning_request(name, &[(name, 8)])]
}

/// Waits until the condition `Provisioned` has this reason, and returns its message.
async fn wait_for_reason(cluster: &Cluster, name: &str, reason: &str) -> String {
    wait_for(reason, async || {
        let field = "{.status.conditions[?(@.type=='Provisioned')]['reason','message']}";
        let condition = cluster.run(&format!("get provisioningrequest {name} -o jsonpath={field}"));
        condition.strip_prefix(reason).map(str::to_owned).ok_or(condition)
    })
    .await
}

#[tokio::test]
async fn with_quota_or_capacity_for_seven_of_eight_nodes_none_remains() {
    let cluster = serving_requests().await;
    cluster.fault(Fault::SetQuota { name: "cores".into(), limit: 28 }).await;
    wait_until("the quota to be read", async || {
        cluster.run("get controllerstatus -o json").contains("\"limit\": 28")
    })
    .await;
    cluster.create(&request("train"));
    assert_has(wait_for_reason(&cluster, "train", "CapacityIsNotFound").await, "quota cores");
    assert_has(
        ask(&cluster, "explain provisioningrequest train").await.text(0),
        "No room for 1 of its 8 pods",
    );
    let kinds = "nodepools,azurenodeclasses,controllerstatuses,provisioningrequests,podtemplates,resourceclaimtemplates,deviceclasses";
    let dump = cluster.dir().join("dump.json");
    std::fs::write(&dump, cluster.run(&format!("get {kinds} -o json"))).unwrap();
    let plan = Run::from(Command::new(TENON).args(["plan", "-f"]).arg(dump).output().unwrap());
    assert_has(plan.text(3), "ProvisioningRequest default/train gets nothing");
    assert_eq!(cluster.vms_bought().await, 0);

    cluster.fault(Fault::LimitCapacity { size: ONE_GPU.into(), count: 7 }).await;
    cluster.fault(Fault::SetQuota { name: "cores".into(), limit: 100 }).await;
    cluster.wait_for_event("CapacityIsNotFound", "AllocationFailed").await;
    cluster.wait_until_empty().await;
    assert!(cluster.vms_bought().await >= 7);
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn eight_pods_all_run_while_others_compete_for_their_room() {
    let cluster = serving_requests().await;
    cluster.patch("nodepool/default", &json!({"spec": {"limits": {"cpu": "32"}}}));
    cluster.create(&request("train"));
    wait_until("the claims", async || cluster.claims().await.len() == 8).await;
    cluster.create(&[workers("rival")]);
    wait_for_reason(&cluster, "train", "CapacityIsProvisioned").await;
    let explained = ask(&cluster, "explain provisioningrequest train").await;
    assert_has(explained.text(0), "its room is booked");
    assert_eq!(explained.stderr, "");

    cluster.create(&[consuming(workers("train"), "train")]);
    cluster.wait_for_pods("train", 8).await;
    assert!(cluster.pods("rival").await.iter().all(|pod| node_name(pod).is_none()));
    cluster.run("delete deployment train");
    cluster.wait_for_pods("rival", 8).await;
    assert_eq!(cluster.vms_bought().await, 8);
    cluster.assert_no_errors_logged();
}
