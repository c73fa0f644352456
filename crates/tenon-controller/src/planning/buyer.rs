//! Creates claims. This is the only place where Tenon decides to spend money.

use std::{collections::HashSet, sync::Arc};

use tenon_api::{
    Booking, DisruptionReason, NodeClaim, NodePool, PlanRecord,
    names::{SPOT, annotation},
};
use tenon_planner::{Purchase, Snapshot, launch};
use tenon_runtime::{Client, Error, Result, Write, now};
use tokio::sync::{Mutex, MutexGuard};

use super::claims::{assign_pods, can_reserve, claim_name};
use crate::{
    brake::CREATE_REFUSED, brake_writer::BrakeWriter, cluster::Cluster, events::Recorder, metrics::Metrics,
    reader::read_back,
};

/// How often a claim gets another random name after one that was taken.
const NAME_RETRIES: usize = 3;

pub struct Buyer {
    pub cluster: Arc<Cluster>,
    pub client: Client,
    pub brakes: Arc<BrakeWriter>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    pub reserves_nodes: bool,
    pub planning_lock: Mutex<()>,
}

/// Held from taking a snapshot until the claims that were planned on it are in the index, so that no limit, quota
/// or pod is planned for twice.
pub struct PlanningGuard<'a> {
    buyer: &'a Buyer,
    _lock: MutexGuard<'a, ()>,
}

/// Why a claim is created.
#[derive(Default)]
pub struct Purpose<'a> {
    /// Completes "Chose this size for …".
    pub why: &'a str,
    /// For a replacement: the reason of the disruption, and the claims that it removes.
    pub disruption: Option<(DisruptionReason, &'a [String])>,
    /// Whether it is to boot the class's candidate image.
    pub is_image_canary: bool,
    /// With this, the planned pods only stand for those of a ProvisioningRequest.
    pub booking: Option<Booking>,
}

impl Buyer {
    pub async fn lock(&self) -> PlanningGuard<'_> {
        PlanningGuard { buyer: self, _lock: self.planning_lock.lock().await }
    }
}

impl PlanningGuard<'_> {
    pub async fn create_claim(
        &self,
        pool: &NodePool,
        node: &Purchase,
        purpose: Purpose<'_>,
    ) -> Result<NodeClaim> {
        let Buyer { brakes, cluster, events, metrics, .. } = self.buyer;
        let has_candidate =
            || cluster.classes.images().iter().any(|it| it.class == *pool.class() && it.has_candidate());
        let is_image_canary =
            purpose.is_image_canary || (cluster.brake(pool, now()).doubts_image() && has_candidate());
        let (record, requested_at, mut retries) = (self.plan_record(pool, node, &purpose), now(), 0);
        let claim = loop {
            let mut claim = launch::claim(&claim_name(pool.name()), pool, node, &record);
            let canary = is_image_canary.then(|| (annotation::IMAGE_CANARY.to_owned(), "true".to_owned()));
            claim.metadata.annotations.get_or_insert_default().extend(canary);
            match self.post(&claim).await {
                Err(error) if error.code() == Some(409) && retries < NAME_RETRIES => retries += 1,
                Err(error @ (Error::Refused(_) | Error::Timeout)) if error.code() != Some(429) => {
                    let message = format!("Cannot create a NodeClaim: {error}");
                    events.warning(pool, CREATE_REFUSED, &message);
                    brakes.record_refusal(pool, requested_at, &message).await?;
                    return Err(error);
                }
                reply => break reply?,
            }
        };
        metrics.claim_created(&claim, purpose.disruption.map(|(reason, _)| reason));
        let cost =
            record.price.map_or_else(|| "an unknown price".to_owned(), |price| format!("${price:.4}/h"));
        events.normal(&claim, "Planned", format!("Chose {} at {cost} for {}", node.choice(), purpose.why));
        Ok(claim)
    }

    fn plan_record(&self, pool: &NodePool, node: &Purchase, purpose: &Purpose) -> PlanRecord {
        let cluster = &self.buyer.cluster;
        let mut record = PlanRecord {
            choice: Some(node.choice()),
            price: match node.offering.capacity_type() {
                SPOT => cluster.price(pool, &node.choice()),
                _ => node.offering.price,
            },
            replaces: purpose.disruption.map(|(_, claims)| claims.to_vec()).unwrap_or_default(),
            catalog_size: cluster
                .market
                .catalog(pool.class())
                .map_or(0, |catalog| catalog.instance_types().len()),
            at: Some(now()),
            why: purpose.why.to_owned(),
            ..PlanRecord::default()
        };
        let index = cluster.index();
        if let Some(booking) = &purpose.booking {
            // If the taint would keep out a DaemonSet that the node waits for, it comes once the node is initialized.
            let is_tainted = booking.is_tainted && can_reserve(&index, pool, node);
            return PlanRecord { booking: Some(Booking { is_tainted, ..booking.clone() }), ..record };
        }
        assign_pods(&index, &mut record, &node.pods);
        record.reserved =
            self.buyer.reserves_nodes && record.has_assigned_pods() && can_reserve(&index, pool, node);
        record
    }

    /// Stores a new claim, which then counts as capacity in every snapshot.
    async fn post(&self, claim: &NodeClaim) -> Result<NodeClaim> {
        let api = self.buyer.client.all::<NodeClaim>();
        let created = match api.create(Write::Claim, claim).await {
            Err(error) if error.is_unanswered() => read_back(&api, claim.name()).await.ok_or(error)?,
            reply => reply?,
        };
        // `apply` fails only on a quantity that cannot be parsed, and Tenon wrote these itself.
        let _ = self.buyer.cluster.store.update(|index| index.apply(created.clone()));
        Ok(created)
    }

    /// The planned nodes that the pools' brakes allow now.
    pub fn within_brakes<'p>(&self, snapshot: &Snapshot, planned: &'p [Purchase]) -> Vec<&'p Purchase> {
        let is_braked = |pool: &NodePool| self.buyer.cluster.brake(pool, now()).launches_one_at_a_time(now());
        let braked = snapshot.pools.iter().filter(|pool| is_braked(&pool.object)).map(|pool| pool.name());
        one_of_each_size(snapshot, planned, &braked.collect())
    }
}

/// The planned nodes, less those that would give a `braked` pool a second starting node of one size.
fn one_of_each_size<'p>(
    snapshot: &Snapshot,
    planned: &'p [Purchase],
    braked: &HashSet<&str>,
) -> Vec<&'p Purchase> {
    let starting = snapshot.nodes.iter().filter(|node| node.stage.is_starting());
    let mut sizes: HashSet<_> =
        starting.filter_map(|node| Some((node.pool()?, node.choice()?.instance_type))).collect();
    let may_buy = |node: &&'p Purchase| {
        !braked.contains(node.pool.as_str()) || sizes.insert((&node.pool, node.instance_type.name.clone()))
    };
    planned.iter().filter(may_buy).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{self, World};

    #[test]
    fn a_braked_pool_buys_one_node_of_a_size() {
        let world = ["a", "b", "c"]
            .into_iter()
            .fold(World::new(), |world, name| world.with(fixtures::pod(name, 1500, None)));
        let (snapshot, plan) = world.plan();
        let bought = |braked: &[&str]| {
            one_of_each_size(&snapshot, &plan.new_nodes, &braked.iter().copied().collect()).len()
        };
        assert_eq!([bought(&[]), bought(&["another"]), bought(&["pool"])], [3, 3, 1]);
    }
}
