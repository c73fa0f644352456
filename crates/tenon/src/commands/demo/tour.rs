//! The tour itself.

use anyhow::Context;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, api::ListParams};
use tenon_api::{
    NodeClaim,
    names::{condition, label},
};
use tenon_report::output::{DIM, GOOD};
use tenon_sandbox::Handle;

use super::narrator::{Narrator, say};

const NODE_POOL: &str = include_str!("nodepool.yaml");
const SHOP: &str = include_str!("shop.yaml");

pub async fn run(narrator: &mut Narrator<'_>) -> anyhow::Result<()> {
    narrator.write_file("nodepool.yaml", NODE_POOL)?;
    narrator.write_file("shop.yaml", SHOP)?;

    let story = "A NodePool says what Tenon may buy. It is Karpenter's API, and it names no VM size.";
    narrator.chapter("1/5  Say what may be bought", story).await?;
    say(DIM, &format!("\n{}", NODE_POOL.trim_end()))?;
    narrator.run("kubectl apply -f nodepool.yaml").await?;

    let story = "The shop has nine web pods, spread over three zones, and two caches that need much memory.\n\
                 `tenon plan` finds the cheapest nodes for them. It needs no cluster and no cloud.";
    narrator.chapter("2/5  Ask what it will cost", story).await?;
    narrator.run("tenon plan -f nodepool.yaml -f shop.yaml").await?;

    let story =
        "The scheduler finds no node, so Tenon buys them, and keeps each for the pods it was bought for.";
    narrator.chapter("3/5  Deploy, and nodes arrive", story).await?;
    narrator.run("kubectl apply -f shop.yaml").await?;
    narrator.watch("the pods to run", async |sandbox| is_settled(sandbox, None).await).await?;
    narrator.run("tenon status").await?;

    let size = rarest_size(narrator.sandbox).await?;
    let story = format!(
        "Azure stops listing {size}. One odd listing could be an outage; three in a row are drift.\n\
         Tenon boots a replacement first, and then drains the old node within the PodDisruptionBudget."
    );
    narrator.chapter("4/5  Azure retires a size", &story).await?;
    narrator.run(&format!("tenon sandbox inject --dir . retire-size {size}")).await?;
    narrator.watch("the replacement", async |sandbox| is_settled(sandbox, Some(&size)).await).await?;
    narrator.run("kubectl get nodeclaims").await?;

    narrator
        .chapter(
            "5/5  Scale to zero",
            "Empty nodes go, and with them their VMs, network interfaces and disks.",
        )
        .await?;
    narrator.run("kubectl scale deployment web cache --replicas=0").await?;
    narrator.watch("the nodes to go", is_empty).await?;
    narrator.run("tenon status").await?;
    Ok(say(GOOD, "\nAzure holds no VM, network interface or disk.")?)
}

async fn claims(sandbox: &Handle) -> anyhow::Result<Vec<NodeClaim>> {
    Ok(Api::all(sandbox.client()).list(&ListParams::default()).await?.items)
}

/// Every pod is ready, on initialized nodes of which none has the `retired` size.
async fn is_settled(sandbox: &Handle, retired: Option<&str>) -> anyhow::Result<bool> {
    let is_fine = |claim: &NodeClaim| {
        claim.conditions().is_true(condition::INITIALIZED) && claim.label(label::INSTANCE_TYPE) != retired
    };
    let is_ready = |deployment: &Deployment| {
        Some(deployment.spec.replicas) == deployment.status.as_ref().map(|status| status.ready_replicas)
    };
    let deployments = Api::<Deployment>::default_namespaced(sandbox.client());
    Ok(claims(sandbox).await?.iter().all(is_fine)
        && deployments.list(&ListParams::default()).await?.iter().all(is_ready))
}

async fn is_empty(sandbox: &Handle) -> anyhow::Result<bool> {
    let azure = sandbox.resources().await?;
    Ok(claims(sandbox).await?.is_empty()
        && azure.vms.is_empty()
        && azure.nics.is_empty()
        && azure.disks.is_empty())
}

/// The size with the fewest VMs. Retiring it gives the shortest rollout.
async fn rarest_size(sandbox: &Handle) -> anyhow::Result<String> {
    let sizes: Vec<_> = sandbox.resources().await?.vms.into_iter().map(|vm| vm.size).collect();
    let rarest = sizes.iter().min_by_key(|size| sizes.iter().filter(|other| other == size).count());
    rarest.cloned().context("the sandbox has no VM")
}
