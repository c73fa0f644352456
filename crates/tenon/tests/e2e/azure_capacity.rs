//! The whole controller, when Azure is short of quota, capacity or data.

use serde_json::{Value, json};
use tenon_api::names::{condition, label};
use tenon_azure::vm_name;
use tenon_sandbox::{Eviction, Fault, LoggedRequest, azure::VmInfo};

use crate::harness::{Cluster, objects::*, wait_until};

const CHEAP: &str = "Standard_D2as_v5";
const DEARER: &str = "Standard_D2s_v5";

async fn vm_requests(cluster: &Cluster) -> Vec<LoggedRequest> {
    cluster.requests().await.unwrap().into_iter().filter(LoggedRequest::is_vm_put).collect()
}

async fn count(cluster: &Cluster, matching: impl Fn(&VmInfo) -> bool) -> usize {
    cluster.resources().await.unwrap().vms.into_iter().filter(matching).count()
}

/// Returns once the controller has read a listing that began after this call.
async fn next_listing(cluster: &Cluster, suffix: &str) {
    let listings =
        async || cluster.requests().await.unwrap().iter().filter(|r| r.path.ends_with(suffix)).count();
    let before = listings().await;
    wait_until("two more listings", async || listings().await >= before + 2).await;
}

/// A pool and a Deployment with one pod for each of its nodes.
fn workload(name: &str, replicas: usize, sizes: &[&str], capacity_types: &[&str]) -> [Value; 2] {
    let requirements =
        [requirement(label::INSTANCE_TYPE, sizes), requirement(label::CAPACITY_TYPE, capacity_types)];
    let pool = pool(name, &[]).with("spec.template.spec.requirements", json!(requirements));
    let pods =
        deployment(name, replicas, "1200m", "1Gi").with_pod("nodeSelector", json!({label::NODE_POOL: name}));
    [pool.with("spec.disruption.consolidationPolicy", json!("WhenEmpty")), pods]
}

async fn clear(cluster: &Cluster, name: &str) {
    cluster.run(&format!("delete deployment,nodepool {name}"));
    cluster.wait_until_empty().await;
}

#[tokio::test]
#[ignore = "hack/soak runs it"]
async fn a_burst_twice_the_size_of_a_familys_quota_is_never_refused() {
    let cluster = Cluster::with(&[], &["--quota-refresh=2s"]).await;
    cluster.fault(Fault::SetQuota { name: "standardDASv5Family".into(), limit: 200 }).await;
    next_listing(&cluster, "/usages").await;
    cluster.create(&workload("burst", 200, &[CHEAP, DEARER], &["on-demand"]));
    cluster.wait_for_pods("burst", 200).await;

    let refused: Vec<_> =
        vm_requests(&cluster).await.into_iter().filter(|request| request.status != 201).collect();
    assert!(refused.is_empty(), "{refused:?}");
    assert!(
        cluster.requests().await.unwrap().iter().all(|request| request.status != 429),
        "Azure's rate limits hold"
    );
    let cheap = count(&cluster, |vm| vm.size == CHEAP).await;
    assert!((90..=100).contains(&cheap) && count(&cluster, |_| true).await == 200, "{cheap}");
}

#[tokio::test]
async fn the_next_offering_is_taken_when_one_is_not_to_be_had() {
    let flags = [
        "--quota-refresh=1s",
        "--catalog-refresh=2s",
        "--price-refresh=2s",
        "--garbage-collection-interval=2s",
    ];
    let cluster = Cluster::with(&[], &flags).await;
    spot_quota_covers_three_of_four_nodes(&cluster).await;
    a_size_without_a_price_is_bought_last(&cluster).await;
    a_failed_allocation_moves_the_same_claim_to_the_next_size(&cluster).await;
    cluster.assert_no_errors_logged();
}

async fn spot_quota_covers_three_of_four_nodes(cluster: &Cluster) {
    cluster.fault(Fault::SetQuota { name: "lowPriorityCores".into(), limit: 6 }).await;
    next_listing(cluster, "/usages").await;
    cluster.create(&workload("mixed", 4, &[CHEAP], &["spot", "on-demand"]));
    cluster.wait_for_pods("mixed", 4).await;
    assert_eq!((count(cluster, |vm| vm.priority == "Spot").await, vm_requests(cluster).await.len()), (3, 4));

    // One listing omits the size in use.
    cluster.fault(Fault::OmitSize { size: CHEAP.into(), listings: 1 }).await;
    for _ in 0..4 {
        next_listing(cluster, "/skus").await;
    }
    assert_eq!(cluster.events(condition::DRIFTED).await, [""; 0]);

    // Two spot VMs are taken away before any drain.
    let mut spot = cluster.wait_for_claims(4).await;
    spot.retain(|claim| claim.label(label::CAPACITY_TYPE) == Some("spot"));
    for (claim, policy) in spot.iter().zip([Eviction::Delete, Eviction::Deallocate]) {
        cluster.fault(Fault::EvictSpot { vm: vm_name(claim.name()), policy: Some(policy) }).await;
    }
    wait_until("the evicted claims, nodes and VMs to be released", async || {
        let names = cluster.run("get nodeclaims,nodes -o name")
            + &format!("{:?}", cluster.resources().await.unwrap());
        spot[..2].iter().all(|claim| !names.contains(claim.name()))
    })
    .await;
    cluster.wait_for_pods("mixed", 4).await;
    clear(cluster, "mixed").await;
}

async fn a_size_without_a_price_is_bought_last(cluster: &Cluster) {
    const UNPRICED: &str = "Standard_D2als_v6";
    const PRICED: &str = "Standard_E2s_v5";
    cluster.fault(Fault::SetPrice { size: UNPRICED.into(), price: None }).await;
    cluster.fault(Fault::SetQuota { name: "standardESv5Family".into(), limit: 4 }).await;
    for suffix in ["/prices", "/prices", "/usages"] {
        next_listing(cluster, suffix).await;
    }
    cluster.create(&workload("unpriced", 3, &[UNPRICED, PRICED], &["on-demand"]));
    cluster.wait_for_pods("unpriced", 3).await;
    assert_eq!(
        (count(cluster, |vm| vm.size == PRICED).await, count(cluster, |vm| vm.size == UNPRICED).await),
        (2, 1)
    );
    clear(cluster, "unpriced").await;
}

async fn a_failed_allocation_moves_the_same_claim_to_the_next_size(cluster: &Cluster) {
    cluster.fault(Fault::fail_allocation(CHEAP)).await;
    let earlier = vm_requests(cluster).await.len();
    let [pool, pods] = workload("fallback", 1, &[CHEAP, DEARER], &["on-demand"]);
    cluster.create(&[pool, pods]);
    cluster.wait_for_pods("fallback", 1).await;
    cluster.wait_for_event("InsufficientCapacityError", "AllocationFailed").await;

    let requests = vm_requests(cluster).await.split_off(earlier);
    let (first, last) = (&requests[0], &requests[requests.len() - 1]);
    println!("{} requests; {DEARER} came {:#} after {CHEAP}", requests.len(), last.time - first.time);
    assert_eq!((first.size.as_deref(), last.size.as_deref()), (Some(CHEAP), Some(DEARER)));
    // One try in a zone, and one regional try, which that failure does not rule out.
    assert!(requests.len() <= 3 && first.path == last.path, "{requests:?}");
    clear(cluster, "fallback").await;
}
