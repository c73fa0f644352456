//! Keeps each claim's `Drifted` condition true to the facts. The disruption controller acts on it.

mod decision;

use std::{sync::Arc, time::Duration};

use tenon_api::{
    Condition, HASH_VERSION, NodeClaim, NodePool, Status,
    names::{
        annotation,
        condition::{DRIFTED, LAUNCHED},
        label,
    },
    time,
};
use tenon_cloud::Presence;
use tenon_planner::drift::{self, Drift, reason};
use tenon_runtime::{Queue, ReconcileErrors, Requeue, Result, now};
use tenon_state::Change;

pub use self::decision::{Verdict, update_hash};
use self::decision::{View, drift_reason};
use crate::{cluster::Cluster, events::Recorder, writer::Writer};

const AT_ONCE: usize = 16;
/// Folds a burst of changes that concern every claim into one pass.
const DEBOUNCE: Duration = Duration::from_millis(250);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub interval: Duration,
}

/// Judges a launched claim, and writes nothing.
pub fn assess(cluster: &Cluster, claim: &NodeClaim, pool: &NodePool) -> Verdict {
    let view = View {
        size: claim
            .label(label::INSTANCE_TYPE)
            .map_or(Presence::Unknown, |size| cluster.market.size_presence(size)),
        catalog_size: cluster.market.catalog(claim.class()).map(|catalog| catalog.instance_types().len()),
        class: cluster.classes.drift(claim),
        index: &cluster.index(),
        claim,
        pool,
    };
    decision::next(view, now())
}

impl Controller {
    pub async fn run(self) {
        let queue = self.cluster.store.claim_queue();
        tokio::join!(
            self.enqueue(&queue),
            queue.run(&self.errors, "drift", AT_ONCE, |name| self.reconcile(name))
        );
    }

    /// Queues the claims that changes to other objects may have drifted.
    async fn enqueue(&self, queue: &Queue) {
        let store = &self.cluster.store;
        let specs = store.waker(|change| matches!(change, Change::PoolSpec(_) | Change::DaemonSets));
        let unbound_pods = store.waker(|change| matches!(change, Change::Unbound | Change::NewPending));
        let mut cloud = self.cluster.cloud_changes();
        loop {
            let concerns_all = tokio::select! {
                () = specs.notified() => true,
                Ok(()) = cloud.changed() => true,
                () = unbound_pods.notified() => false,
            };
            tokio::time::sleep(DEBOUNCE).await;
            let index = store.index();
            let too_small =
                index.unschedulable_daemon_pods().filter_map(|(_, node)| index.claim_of(index.node(node)?));
            let others = index
                .claims()
                .filter(|claim| concerns_all || drift_reason(claim) == Some(reason::DAEMON_SET));
            too_small.chain(others).for_each(|claim| queue.add(claim.name()));
        }
    }

    async fn reconcile(&self, name: String) -> Result<Requeue> {
        let is_live = |claim: &Arc<NodeClaim>| {
            !self.cluster.index().phase(claim).is_deleted() && claim.conditions().is_true(LAUNCHED)
        };
        let Some(claim) = self.cluster.claim(&name).filter(is_live) else { return Ok(None) };
        // Only a pool can replace a node, so a claim without one has nothing to drift from.
        let Some(pool) = self.cluster.pool_of(&claim) else { return Ok(None) };
        if claim.annotation(annotation::POOL_HASH_VERSION).is_some_and(|version| version != HASH_VERSION) {
            self.writer.edit_claim(&name, |claim| update_hash(claim, &pool)).await?;
        }
        match assess(&self.cluster, &claim, &pool) {
            Verdict::Unknown => {}
            Verdict::Current if claim.conditions().get(DRIFTED).is_none() => {}
            Verdict::Current => {
                self.writer.edit_claim_status(&name, |status| status.conditions.remove(DRIFTED)).await?;
            }
            Verdict::Drifted(drift) => {
                let condition = Condition::new(DRIFTED, Status::True, drift.reason(), drift.to_string());
                self.writer.set_claim_condition(&claim, condition).await?;
                if drift_reason(&claim) != Some(drift.reason()) && matches!(drift, Drift::SizeGone(_)) {
                    self.events.warning(
                        &claim,
                        reason::SIZE_GONE,
                        format!("The node will be replaced: {drift}"),
                    );
                }
            }
        }
        let until_expiring = drift::expiring_from(&claim).and_then(|from| time::until(from, now()));
        Ok(Some(until_expiring.map_or(self.interval, |left| left.min(self.interval))))
    }
}
