//! Keeps each pool's hash and status current.

mod decision;

use std::{sync::Arc, time::Duration};

use tenon_api::{HASH_VERSION, NodeClaim, NodePool, NodePoolStatus, names::annotation};
use tenon_planner::mismatch;
use tenon_runtime::{Queue, ReconcileErrors, Requeue, Result, now};
use tenon_state::Change;

use super::drift::update_hash;
use crate::{cluster::Cluster, writer::Writer};

const AT_ONCE: usize = 4;
/// Folds the changes of a burst of claims into few writes.
const DEBOUNCE: Duration = Duration::from_millis(300);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub errors: ReconcileErrors,
}

impl Controller {
    pub async fn run(self) {
        let queue = Arc::new(Queue::default());
        let subscriber = queue.clone();
        self.cluster.store.subscribe(move |change| {
            if let Change::Pool(name) = change {
                subscriber.add_after(name, DEBOUNCE);
            }
        });
        let follow_cloud = async {
            let mut changes = self.cluster.cloud_changes();
            loop {
                self.cluster.index().pools().for_each(|pool| queue.add(pool.name()));
                if changes.changed().await.is_err() {
                    break;
                }
            }
        };
        tokio::join!(follow_cloud, queue.run(&self.errors, "nodepool", AT_ONCE, |name| self.reconcile(name)));
    }

    async fn reconcile(&self, name: String) -> Result<Requeue> {
        let cluster = &self.cluster;
        let Some(pool) = &cluster.pool(&name) else { return Ok(None) };
        self.write_hash(pool).await?;

        let (class, problems) = (&cluster.classes.state(pool.class()), &cluster.pool_problems(pool));
        let registration_health = &cluster.brake(pool, now()).registration_health();
        let warnings = cluster
            .market
            .catalog(pool.class())
            .map(|catalog| [cluster.classes.pool_warnings(pool), mismatch::all(pool, &catalog)].concat());
        let warnings = warnings.as_deref();
        let update = |status: &mut NodePoolStatus| {
            let view = decision::View {
                index: &cluster.index(),
                pool,
                class,
                problems,
                warnings,
                registration_health,
            };
            *status = decision::next(&view, std::mem::take(status), now());
        };
        self.writer.edit_pool_status(&name, update).await?;
        Ok(None)
    }

    /// When the hash's version changes, claims get the new hash first, so that an upgrade drifts none.
    async fn write_hash(&self, pool: &NodePool) -> Result<()> {
        if pool.annotation(annotation::POOL_HASH_VERSION) != Some(HASH_VERSION) {
            let is_outdated = |claim: &&Arc<NodeClaim>| {
                self.cluster.ownership.manages(claim.class())
                    && claim.annotation(annotation::POOL_HASH_VERSION) != Some(HASH_VERSION)
            };
            let outdated: Vec<_> =
                self.cluster.index().claims_of(pool.name()).filter(is_outdated).cloned().collect();
            for claim in outdated {
                self.writer.edit_claim(claim.name(), |claim| update_hash(claim, pool)).await?;
            }
        }
        let annotate = |pool: &mut NodePool| {
            let hash = [
                (annotation::POOL_HASH, pool.template_hash()),
                (annotation::POOL_HASH_VERSION, HASH_VERSION.into()),
            ];
            pool.metadata
                .annotations
                .get_or_insert_default()
                .extend(hash.map(|(key, value)| (key.to_owned(), value)));
        };
        self.writer.edit_pool(pool.name(), annotate).await.map(drop)
    }
}
