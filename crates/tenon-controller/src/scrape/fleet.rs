//! Totals by pool: cost, drift, limits and what holds Tenon back.

use std::{collections::BTreeMap, fmt};

use tenon_api::{
    Choice, NodeClaim, Pause,
    names::{self, condition},
};

use tenon_planner::{Node, Snapshot};

use crate::{cluster::Cluster, metrics::Page};

pub fn write(page: &mut Page, cluster: &Cluster, snapshot: &Snapshot, spend_cap: Option<f64>) -> fmt::Result {
    let pause = cluster.index().pause();
    page.gauge("tenon_paused", "Whether the emergency stop holds back disruption, and launches")?;
    page.sample(&[("scope", "disruption")], (pause != Pause::Off).into())?;
    page.sample(&[("scope", "launches")], (pause == Pause::All).into())?;

    let nodes = snapshot.nodes.len() as f64;
    page.single("karpenter_cluster_state_node_count", "Nodes, and claims that have none yet", nodes)?;
    page.gauge("karpenter_scheduler_queue_depth", "Pods that need a node and have none on its way")?;
    let waiting = snapshot.pending.iter().filter(|pod| !pod.shape.shuns_pools()).count();
    page.sample(&[("controller", "provisioner"), ("scheduling_id", "")], waiting as f64)?;

    cost(page, cluster, snapshot, spend_cap)?;
    drift(page, snapshot)?;
    pools(page, snapshot)
}

fn claimed(snapshot: &Snapshot) -> impl Iterator<Item = (&Node, &NodeClaim)> {
    snapshot.nodes.iter().filter_map(|node| Some((&**node, node.claim.as_deref()?)))
}

#[derive(Default)]
struct Bill {
    nodes: f64,
    dollars: f64,
    spot_savings: f64,
}

/// A VM is paid for from its launch until it is gone, so draining nodes count.
fn cost(page: &mut Page, cluster: &Cluster, snapshot: &Snapshot, spend_cap: Option<f64>) -> fmt::Result {
    let mut bills = BTreeMap::<_, Bill>::new();
    for (node, claim) in claimed(snapshot).filter(|(_, claim)| claim.provider_id().is_some()) {
        let choice = node.choice().unwrap_or_default();
        let spot_savings = || {
            let on_demand = Choice { capacity_type: names::ON_DEMAND.to_owned(), ..choice.clone() };
            Some(cluster.market.catalog(claim.class())?.find(&on_demand)?.1.price? - node.price?)
        };
        let spot_savings = (choice.capacity_type == names::SPOT).then(spot_savings).flatten();
        let key = (claim.pool().unwrap_or_default(), choice.capacity_type, choice.instance_type);
        let bill = bills.entry(key).or_default();
        bill.nodes += 1.0;
        bill.dollars += node.price.unwrap_or_default();
        bill.spot_savings += spot_savings.unwrap_or_default();
    }
    let mut gauge = |name, help, value: fn(&Bill) -> f64| {
        page.gauge(name, help)?;
        bills.iter().try_for_each(|((pool, capacity_type, size), bill)| {
            let labels = [("nodepool", *pool), ("capacity_type", capacity_type), ("instance_type", size)];
            page.sample(&labels, value(bill))
        })
    };
    gauge("tenon_instances", "VMs that Tenon has launched and not yet removed", |bill| bill.nodes)?;
    gauge(
        "tenon_hourly_cost_dollars",
        "USD an hour for them and their OS disks, after NodeOverlays and before commitments",
        |bill| bill.dollars,
    )?;
    gauge("tenon_spot_hourly_savings_dollars", "How much more they would cost on demand", |bill| {
        bill.spot_savings
    })?;
    spend_cap.map_or(Ok(()), |cap| {
        page.single("tenon_hourly_cost_limit_dollars", "The value of --max-hourly-spend", cap)
    })
}

fn drift(page: &mut Page, snapshot: &Snapshot) -> fmt::Result {
    let mut counts = BTreeMap::<_, f64>::new();
    for (_, claim) in claimed(snapshot) {
        if let Some(drifted) = claim.conditions().holding(condition::DRIFTED) {
            *counts.entry((claim.pool().unwrap_or_default(), drifted.reason.as_str())).or_default() += 1.0;
        }
    }
    page.gauge("tenon_drifted_nodeclaims", "Claims that no longer match what was declared")?;
    counts
        .into_iter()
        .try_for_each(|((pool, reason), count)| page.sample(&[("nodepool", pool), ("reason", reason)], count))
}

fn pools(page: &mut Page, snapshot: &Snapshot) -> fmt::Result {
    let pools = || snapshot.pools.iter().map(|pool| (&pool.object, [("nodepool", pool.name())]));
    for (kind, name, help) in [
        (condition::READY, "tenon_nodepool_ready", "Whether the pool is valid and its class ready"),
        (condition::ROLLOUT_HALTED, "tenon_rollout_halted", "Whether the pool's drift rollout has halted"),
    ] {
        page.gauge(name, help)?;
        pools()
            .try_for_each(|(pool, labels)| page.sample(&labels, pool.conditions().is_true(kind).into()))?;
    }
    page.gauge("karpenter_nodepools_usage", "The capacity of the pool's nodes")?;
    for (pool, labels) in pools() {
        let mut used = pool.status.iter().flat_map(|status| &status.resources);
        used.try_for_each(|(name, quantity)| page.resource(&labels, name, quantity.amount(name)))?;
    }
    page.gauge("karpenter_nodepools_limit", "The pool's limits")?;
    for (pool, labels) in pools() {
        let mut limits = pool.spec.limits.iter();
        limits.try_for_each(|(name, quantity)| page.resource(&labels, name, quantity.amount(name)))?;
    }
    Ok(())
}
