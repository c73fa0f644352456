//! Which spot offerings a pool may buy, how much of each, and what their evictions add to their price.
//!
//! A policy's shares are put to the planner as quotas, which it and the checker already hold every plan to.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use rustc_hash::FxHashSet;
use tenon_api::{
    Resources, SpotPolicy,
    names::{ON_DEMAND, SPOT, label},
};

use crate::{InstanceType, Node, Offering, Pod, PodShape, Pool, Snapshot, Stage, launch};

/// What each round of evictions adds to an offering's price, as a share of it.
const COST_OF_A_ROUND: f64 = 0.25;
/// The start of the name of each quota that stands for a share.
pub(crate) const SHARE: &str = "the spot policy's share ";

/// All the policies that select a pool, as one.
fn policy(snapshot: &Snapshot, pool: &Pool) -> Option<SpotPolicy> {
    let own = snapshot.policies.iter().filter(|policy| policy.spec.node_pools.selects(&pool.object));
    own.filter_map(|policy| policy.spec.spot).reduce(SpotPolicy::and)
}

fn all_spot(pool: &str) -> String {
    format!("{SHARE}of NodePool {pool} on spot")
}

fn one_offering(pool: &str, size: &str, zone: &str) -> String {
    format!("{SHARE}of NodePool {pool} on spot {size} in zone {zone}")
}

/// Applies evictions and policies to the pools' catalogs. Nodes keep the prices that are paid for them.
pub fn shape_catalogs(snapshot: &mut Snapshot, now: Timestamp) {
    let cloud = snapshot.cloud.clone();
    let evictions: Vec<_> = cloud.spot_evictions.iter().filter(|it| !it.is_forgotten(now)).collect();
    for at in 0..snapshot.pools.len() {
        let (pool, policy) = (&snapshot.pools[at], policy(snapshot, &snapshot.pools[at]));
        if policy.is_none() && evictions.is_empty() {
            continue;
        }
        let allowed =
            policy.iter().flat_map(|_| launch::offerings(pool)).filter(|it| it.capacity_type == SPOT);
        let mut sizes: FxHashSet<_> = allowed.map(|choice| choice.instance_type).collect();
        sizes.extend(evictions.iter().map(|it| it.size.clone()));
        let shape = |size: &InstanceType, offering: &Offering| {
            let own = evictions.iter().filter(|it| it.size == size.name && it.zone == offering.zone());
            let published = policy.and(pool.catalog.spot_eviction_rates.get(&size.name.to_lowercase()));
            let risk =
                own.map(|it| f64::from(it.rounds) * COST_OF_A_ROUND).sum::<f64>() + published.unwrap_or(&0.0);
            let limited = under_policy(pool.name(), size, offering, policy.unwrap_or_default());
            Offering { price: offering.price.map(|price| price * (1.0 + risk)), ..limited }
        };
        let catalog = pool.catalog.map(|size| {
            if !sizes.contains(&size.name) {
                return size.clone();
            }
            let offerings = size
                .offerings
                .iter()
                .map(|it| if it.capacity_type() == SPOT { shape(size, it) } else { it.clone() });
            Arc::new(InstanceType { offerings: offerings.collect(), ..InstanceType::clone(size) })
        });
        snapshot.pools[at].catalog = Arc::new(catalog);
    }
}

fn under_policy(pool: &str, size: &InstanceType, offering: &Offering, policy: SpotPolicy) -> Offering {
    let on_demand = size.offerings.iter().find(|it| it.capacity_type() == ON_DEMAND).and_then(|it| it.price);
    // A price that is not known may be above the cap.
    let is_cheap = |percent| {
        offering.price.zip(on_demand).is_some_and(|(spot, full)| spot * 100.0 <= full * f64::from(percent))
    };
    let shares = policy.min_on_demand_percent.map(|_| all_spot(pool)).into_iter();
    let shares =
        shares.chain(policy.max_offering_percent.map(|_| one_offering(pool, &size.name, offering.zone())));
    Offering {
        available: offering.available && policy.max_price_percent.is_none_or(is_cheap),
        quotas: offering.quotas.iter().cloned().chain(shares).collect(),
        ..offering.clone()
    }
}

fn vcpus(node: &Node) -> i64 {
    node.size.as_ref().map_or(node.capacity.cpu / 1000, |size| size.quota_units)
}

fn is_spot(node: &Node) -> bool {
    node.label(label::CAPACITY_TYPE) == Some(SPOT)
}

fn staying<'a>(snapshot: &'a Snapshot, pool: &'a Pool) -> impl Iterator<Item = &'a Arc<Node>> + Clone {
    snapshot.nodes.iter().filter(|node| node.pool() == Some(pool.name()) && node.stage != Stage::Leaving)
}

/// Adds to the snapshot's quota the vCPUs that each share has left, in a pool that also holds its pending pods.
pub fn set_shares(snapshot: &mut Snapshot) {
    let mut left = BTreeMap::new();
    for (pool, policy) in snapshot.pools.iter().filter_map(|pool| Some((pool, policy(snapshot, pool)?))) {
        let (labels, taints) = (pool.object.node_labels(), pool.object.spec.template.spec.taints());
        let may_come = |pod: &&Arc<Pod>| {
            taints.iter().all(|taint| taint.is_tolerated_by(&pod.shape.tolerations))
                && pod
                    .shape
                    .node_selector
                    .iter()
                    .all(|it| labels.get(&it.key).is_none_or(|value| it.allows(Some(value))))
        };
        let pending = || snapshot.pending.iter().filter(may_come);
        let total = staying(snapshot, pool).map(|node| vcpus(node)).sum::<i64>()
            + pending().map(|pod| pod.shape.requests.cpu).fold(0, i64::saturating_add) / 1000;
        let share = |percent: i32| total.saturating_mul(percent.into()) / 100;
        let spot = || staying(snapshot, pool).filter(|node| is_spot(node));
        if let Some(percent) = policy.min_on_demand_percent {
            let used: i64 = spot().map(|node| vcpus(node)).sum();
            left.insert(all_spot(pool.name()), share(100_i32.saturating_sub(percent)) - used);
        }
        let Some(percent) = policy.max_offering_percent else { continue };
        // A small pool could otherwise buy no spot node at all, nor replace one.
        let pods = pending().chain(staying(snapshot, pool).flat_map(|node| node.movable_pods()));
        let most = share(percent).max(vcpus_of_one_node(snapshot, pool, pods));
        let offerings = pool.catalog.instance_types().iter().flat_map(|size| &size.offerings);
        let names =
            offerings.filter_map(|offering| offering.quotas.last()).filter(|name| name.starts_with(SHARE));
        left.extend(names.map(|name| (name.clone(), most)));
        for (node, choice) in spot().filter_map(|node| Some((node, node.choice()?))) {
            let name = one_offering(pool.name(), &choice.instance_type, &choice.zone);
            left.entry(name).and_modify(|left| *left -= vcpus(node));
        }
    }
    snapshot.quota.append(&mut left);
}

/// The vCPUs of the smallest size on which any one of these pods could run.
fn vcpus_of_one_node<'a>(snapshot: &Snapshot, pool: &Pool, pods: impl Iterator<Item = &'a Arc<Pod>>) -> i64 {
    let allowed: FxHashSet<_> = launch::offerings(pool)
        .into_iter()
        .filter(|it| it.capacity_type == SPOT)
        .map(|it| it.instance_type)
        .collect();
    let mut sizes: Vec<_> = allowed.iter().filter_map(|name| pool.catalog.get(name)).collect();
    sizes.sort_by_key(|size| size.quota_units);
    let daemons: Resources = snapshot
        .daemon_sets
        .iter()
        .map(|it| &it.shape.requests)
        .filter(|it| it.extended().next().is_none())
        .sum();
    let least = |shape: &PodShape| {
        let load: Resources = [&shape.requests, &daemons].into_iter().sum();
        let is_selected = |size: &InstanceType| {
            shape
                .node_selector
                .iter()
                .all(|it| size.labels.get(&it.key).is_none_or(|value| it.allows(Some(value))))
        };
        sizes
            .iter()
            .find(|size| {
                load.fits_in(&size.allocatable)
                    && is_selected(size)
                    && (shape.resource_claims.is_empty() || !size.devices.is_empty())
            })
            .map(|size| size.quota_units)
    };
    let mut seen = FxHashSet::default();
    let shapes = pods.map(|pod| &pod.shape).filter(|shape| seen.insert(Arc::as_ptr(shape)));
    shapes.filter_map(|shape| least(shape)).chain(least(&PodShape::default())).max().unwrap_or(0)
}

/// The on-demand nodes, by name, that make up each pool's least share. Their pods are not moved for a saving.
pub(crate) fn on_demand_base(snapshot: &Snapshot) -> FxHashSet<&str> {
    let mut base = FxHashSet::default();
    for pool in &snapshot.pools {
        let Some(percent) = policy(snapshot, pool).and_then(|policy| policy.min_on_demand_percent) else {
            continue;
        };
        let mut missing =
            staying(snapshot, pool).map(|node| vcpus(node)).sum::<i64>().saturating_mul(percent.into());
        // The smallest first, so that the base can shrink with its pool.
        let mut nodes: Vec<_> = staying(snapshot, pool).filter(|node| !is_spot(node)).collect();
        nodes.sort_by_key(|node| (vcpus(node), &node.name));
        for node in nodes {
            base.extend((missing > 0).then_some(node.name.as_str()));
            missing -= vcpus(node) * 100;
        }
    }
    base
}

/// Takes the offerings that are on probation after an eviction out of the catalogs.
pub(crate) fn close_offerings_on_probation(snapshot: &mut Snapshot, now: Timestamp) {
    let recent = snapshot.cloud.spot_evictions.iter().filter(|it| it.is_on_probation(now));
    let recent: Vec<_> = recent.map(|it| it.size.clone()).collect();
    for pool in snapshot.pools.iter_mut().filter(|_| !recent.is_empty()) {
        pool.catalog = Arc::new(pool.catalog.map(|size| {
            let mut size = size.clone();
            // In every zone: the other zones of a size that was short in one are the next most likely to be.
            if recent.contains(&size.name) {
                let spot =
                    Arc::make_mut(&mut size).offerings.iter_mut().filter(|it| it.capacity_type() == SPOT);
                spot.for_each(|offering| offering.available = false);
            }
            size
        }));
    }
}
