//! Records launches and losses in the pools' brakes, and removes nodes at the pace that those allow.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use tenon_api::{
    ImageState, ImageVersion, NodeClaim, NodePool, Record,
    names::{annotation, condition::INITIALIZED},
};
use tenon_runtime::{Error, Requeue, Result, Write, now};
use tokio::sync::Mutex;

use crate::{
    brake::{BOOT_FAILURES, Brake, CREATE_REFUSED, Loss, is_early_loss, requested_at},
    cluster::Cluster,
    events::Recorder,
    metrics::Metrics,
    writer::Writer,
};

pub struct BrakeWriter {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    /// Held while a history is read, changed and written, so that a burst of claims causes no conflicts.
    pub history_lock: Mutex<()>,
    /// The launches that have been counted, as a claim's name and whether it became a node.
    pub counted: parking_lot::Mutex<BTreeSet<(String, bool)>>,
}

impl BrakeWriter {
    pub async fn record_success(&self, claim: &NodeClaim) -> Result<()> {
        self.record_launch(claim, true, Brake::count_success).await
    }

    pub async fn record_failure(&self, claim: &NodeClaim, reason: &str, message: &str) -> Result<()> {
        let count = |brake: &mut Brake| brake.count_failure(requested_at(claim), reason, message, now());
        self.record_launch(claim, false, count).await
    }

    /// The claim's own write comes after this one, and while that is refused its controller comes back again and again.
    async fn record_launch(
        &self,
        claim: &NodeClaim,
        is_success: bool,
        count: impl Fn(&mut Brake) + Sync,
    ) -> Result<()> {
        let launch = (claim.name().to_owned(), is_success);
        if self.counted.lock().contains(&launch) {
            return Ok(());
        }
        self.record(claim.pool(), count).await?;
        let (index, mut counted) = (self.cluster.index(), self.counted.lock());
        counted.retain(|(name, _)| index.claim(name).is_some_and(|it| !it.conditions().is_true(INITIALIZED)));
        counted.insert(launch);
        Ok(())
    }

    /// Counts a node that failed at `failed_at`, if that was early in its life.
    pub async fn record_loss(
        &self,
        claim: &NodeClaim,
        loss: Loss,
        failed_at: Timestamp,
        message: &str,
    ) -> Result<()> {
        let pool = claim.pool().filter(|_| is_early_loss(claim, loss, failed_at));
        self.record(pool, |brake| brake.count_early_loss(requested_at(claim), message, now())).await
    }

    /// Ends the pool's back-off, if it has one.
    pub async fn release(&self, pool: &NodePool) -> Result<()> {
        let has_wait = self.cluster.brake(pool, now()).wait_end().is_some();
        self.record(Some(pool.name()).filter(|_| has_wait), Brake::release).await
    }

    /// Counts a claim that the API server did not store.
    pub async fn record_refusal(
        &self,
        pool: &NodePool,
        requested_at: Timestamp,
        message: &str,
    ) -> Result<()> {
        let count =
            |brake: &mut Brake| brake.count_failure(Some(requested_at), CREATE_REFUSED, message, now());
        self.record(Some(pool.name()), count).await
    }

    /// Moves a claim that will never be a working node to the phase `Failed`, and counts that against its pool.
    /// This frees its pods and ends all calls to the cloud for it, even while a pause puts off its deletion.
    pub async fn fail_claim(&self, claim: &NodeClaim, reason: &str, message: &str) -> Result<()> {
        self.events.warning(claim, reason, message);
        if let Some(image) =
            claim.image_id().filter(|_| claim.is_image_canary() && BOOT_FAILURES.contains(&reason))
        {
            let message = format!("NodeClaim {} failed: {message}", claim.name());
            let verdict = ImageVersion { message, ..ImageVersion::new(image, ImageState::Failed) };
            self.cluster.classes.judge_image(claim.class(), verdict);
        }
        // No other launch is to wait for a canary's failure. Its image is set aside, or else its rollout halts.
        if !claim.is_image_canary() || claim.plan().replaces.is_empty() {
            self.record_failure(claim, reason, message).await?;
        }
        let annotate = |claim: &mut NodeClaim| {
            let annotations = claim.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::FAILED.to_owned(), reason.to_owned());
        };
        self.writer.edit_claim(claim.name(), annotate).await.map(drop)
    }

    /// Deletes the claim of a node that has expired, is unhealthy or is surplus. If the brake delays that, the
    /// result says when to ask again. Drift and consolidation see the brake in the snapshot instead.
    pub async fn remove(&self, claim: &NodeClaim, reason: &str) -> Result<Requeue> {
        self.writer.gate().check(Write::Removal)?;
        let cluster = &self.cluster;
        let is_paced = |pool: &Arc<NodePool>| {
            (pool.is_static() || cluster.index().has_pods_to_move(claim))
                && cluster.brake(pool, now()).removes_one_at_a_time(now())
        };
        if let Some(pool) = cluster.pool_of(claim).filter(is_paced) {
            let _lock = self.history_lock.lock().await;
            let brake = cluster.brake(&cluster.pool_of(claim).unwrap_or(pool.clone()), now());
            if let Some(delay) = brake.removal_delay(now()) {
                let message = format!(
                    "The node waits its turn to be removed ({reason}), because the new nodes of NodePool {} fail: {}",
                    pool.name(),
                    brake.history.message
                );
                self.events.warning(claim, "RemovalDelayed", message);
                return Ok(Some(delay));
            }
            self.store(&pool, |brake| brake.history.last_removal = Some(now())).await?;
        }
        self.writer.delete_claim(claim, reason).await?;
        self.metrics.claim_disrupted(claim, reason);
        Ok(None)
    }

    async fn record(&self, pool: Option<&str>, change: impl Fn(&mut Brake) + Sync) -> Result<()> {
        let Some(name) = pool else { return Ok(()) };
        let _lock = self.history_lock.lock().await;
        match self.cluster.pool(name) {
            Some(pool) => self.store(&pool, change).await,
            None => Ok(()),
        }
    }

    async fn store(&self, pool: &NodePool, change: impl Fn(&mut Brake) + Sync) -> Result<()> {
        let changed = |pool: &NodePool| {
            let mut brake = self.cluster.brake(pool, now());
            change(&mut brake);
            brake.history
        };
        let unstored =
            match self.writer.edit_pool(pool.name(), |pool| changed(pool).write(&mut pool.metadata)).await {
                Ok(_) => None,
                // If an admission policy refuses changes to the pool, it must still brake, and its nodes must go on.
                Err(error) if error.is_refusal() || matches!(error, Error::Timeout) => {
                    self.events.warning(
                        pool,
                        "FailedUpdate",
                        format!("Cannot record how launches fare: {error}"),
                    );
                    Some(changed(pool))
                }
                Err(error) => return Err(error),
            };
        self.cluster.set_unstored_history(pool.name(), unstored);
        Ok(())
    }
}
