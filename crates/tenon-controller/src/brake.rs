//! A pool's brake: while its new nodes fail, it buys and removes less and less often.
//!
//! Every claim is made by `Context::create_claim`, and every working node that Tenon chooses to remove goes
//! through [`remove`] or, for drift and consolidation, starts only if the snapshot shows no hold. The brake is
//! stored on the pool, so a restart does not release it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tenon_api::{
    Condition, NodeClaim, NodePool, Status,
    names::{
        SPOT, annotation,
        condition::{INITIALIZED, NODE_REGISTRATION_HEALTHY},
        label,
    },
    text,
};
use tenon_cloud::{ClassState, Write};

use crate::{Context, Error, Result, clock, queue::Requeue};

const REMEMBERED_OUTCOMES: usize = 4;
const LONGEST_DOUBLING: u32 = 6;
/// Nodes that die young take minutes to do so, and the wait must outgrow that.
const LONGEST_DOUBLING_AFTER_LOSSES: u32 = 8;
/// A node that fails within this time of its initialization was bought in vain.
pub const YOUNG: Duration = Duration::from_mins(10);
/// Lost nodes are forgotten this long after the last one. A node that initializes proves nothing about them.
const LOSS_MEMORY: Duration = Duration::from_hours(1);
/// Removals go on one at a time until this long after the wait, by when the next launch has been tried.
const TRIAL: Duration = Duration::from_mins(10);
/// The reason of a failure that is the API server's refusal of a claim.
pub const CREATE_REFUSED: &str = "FailedCreate";

/// A stored format: add only fields that have defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Brake {
    /// The pool and class that this is the history of. A change to either starts afresh.
    revision: String,
    /// Rounds of failure since a node last initialized. Claims that were in flight together are one round.
    pub failed_rounds: u32,
    pub last_failure: Option<Timestamp>,
    pub reason: String,
    pub message: String,
    /// Whether each of the last few claims became a node.
    recent: Vec<bool>,
    /// Rounds of nodes that initialized, and then failed while they were young.
    #[serde(skip_serializing_if = "is_zero")]
    early_losses: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_loss: Option<Timestamp>,
    /// When a node with pods was last removed while the pool was on probation.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_removal: Option<Timestamp>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl Brake {
    pub fn of(context: &Context, pool: &NodePool) -> Self {
        let unstored = context.unstored_brakes.lock().get(pool.name()).cloned();
        let mut stored =
            unstored.or_else(|| serde_json::from_str::<Self>(pool.annotation(annotation::HISTORY)?).ok());
        if let Some(brake) =
            stored.as_mut().filter(|it| it.last_loss.is_none_or(|at| clock::left(at, LOSS_MEMORY).is_none()))
        {
            brake.early_losses = 0;
        }
        let ClassState::Ready { generation, revision } = context.cloud.class_state(&pool.class().name) else {
            return stored.unwrap_or_default();
        };
        let revision = format!("{}/{generation}/{revision}", pool.metadata.generation.unwrap_or_default());
        stored.filter(|stored| stored.revision == revision).unwrap_or(Self { revision, ..Self::default() })
    }

    /// One failure may be chance. After two, the pool waits, and then tries one node of a size at a time.
    pub fn is_on_probation(&self, first_wait: Duration) -> bool {
        // By then, the first node that was bought after the wait has grown up.
        let is_recent = |(lost, wait): (Timestamp, Duration)| {
            clock::left(lost, wait.saturating_add(YOUNG + TRIAL)).is_some()
        };
        self.failed_rounds >= 2 || self.wait_after_losses(first_wait).is_some_and(is_recent)
    }

    fn wait_after_losses(&self, first_wait: Duration) -> Option<(Timestamp, Duration)> {
        let doublings = self.early_losses.saturating_mul(2).min(LONGEST_DOUBLING_AFTER_LOSSES);
        self.last_loss.zip((self.early_losses >= 2).then(|| first_wait.saturating_mul(1 << doublings)))
    }

    /// When the pool's wait began, and how long it is.
    fn wait(&self, first_wait: Duration) -> Option<(Timestamp, Duration)> {
        let doublings = self.failed_rounds.checked_sub(2).map(|rounds| rounds.min(LONGEST_DOUBLING));
        let after_failures =
            self.last_failure.zip(doublings.map(|times| first_wait.saturating_mul(1 << times)));
        after_failures
            .into_iter()
            .chain(self.wait_after_losses(first_wait))
            .max_by_key(|(since, wait)| clock::after(*since, *wait))
    }

    fn paces_removals(&self, first_wait: Duration) -> bool {
        self.wait(first_wait)
            .is_some_and(|(since, wait)| clock::left(since, wait.saturating_add(TRIAL)).is_some())
    }

    /// Why the pool may not launch yet.
    pub fn why_waiting(&self, first_wait: Duration) -> Option<String> {
        let (since, wait) = self.wait(first_wait)?;
        clock::left(since, wait)?;
        let (rounds, wait) = (self.failed_rounds.max(self.early_losses), text::duration(wait));
        Some(format!(
            "it is backing off for {wait} after {rounds} failed launches in a row ({})",
            self.message
        ))
    }

    pub fn health(&self) -> Condition {
        let failures = self.recent.iter().filter(|joined| !**joined).count();
        if failures >= 2 {
            let message =
                format!("{failures} of the last {} claims failed: {}", self.recent.len(), self.message);
            Condition::new(NODE_REGISTRATION_HEALTHY, Status::False, &self.reason, message)
        } else if self.recent.contains(&true) {
            Condition::met(NODE_REGISTRATION_HEALTHY, "")
        } else {
            Condition::new(NODE_REGISTRATION_HEALTHY, Status::Unknown, "AwaitingReconciliation", "")
        }
    }

    fn push(&mut self, joined: bool) {
        self.recent.push(joined);
        self.recent.drain(..self.recent.len().saturating_sub(REMEMBERED_OUTCOMES));
    }

    /// Nodes that were bought before the last failure are one round with it, so a second call changes nothing.
    fn lose(&mut self, created_at: Option<Timestamp>, message: &str, now: Timestamp) {
        if created_at >= self.last_failure {
            self.early_losses = self.early_losses.saturating_add(1);
            (self.last_failure, self.last_loss) = (Some(now), Some(now));
            (self.reason, self.message) = ("NodeFailedEarly".to_owned(), text::shorten(message, 300));
        }
    }

    fn fail(&mut self, created_at: Option<Timestamp>, reason: &str, message: &str, now: Timestamp) {
        self.push(false);
        if self.failed_rounds == 0 || created_at >= self.last_failure {
            self.failed_rounds = self.failed_rounds.saturating_add(1);
            self.last_failure = Some(now);
            (self.reason, self.message) = (reason.to_owned(), text::shorten(message, 300));
        }
    }
}

pub async fn record_success(context: &Context, claim: &NodeClaim) -> Result<()> {
    record(context, claim.pool(), |brake| {
        brake.push(true);
        brake.failed_rounds = 0;
    })
    .await
}

pub async fn record_failure(context: &Context, claim: &NodeClaim, reason: &str, message: &str) -> Result<()> {
    record(context, claim.pool(), |brake| brake.fail(made_at(claim), reason, message, tenon_runtime::now()))
        .await
}

/// Counts a node that has failed at `failed_at`, if it was young then. A spot node's end says nothing of its pool.
pub async fn record_loss(
    context: &Context,
    claim: &NodeClaim,
    failed_at: Timestamp,
    message: &str,
) -> Result<()> {
    let is_young = claim
        .conditions()
        .true_since(INITIALIZED)
        .is_some_and(|since| failed_at < clock::after(since, YOUNG));
    if !is_young || claim.label(label::CAPACITY_TYPE) == Some(SPOT) {
        return Ok(());
    }
    record(context, claim.pool(), |brake| brake.lose(made_at(claim), message, tenon_runtime::now())).await
}

/// Counts a claim, asked for at `asked_at`, that the API server did not store.
pub async fn record_refusal(
    context: &Context,
    pool: &NodePool,
    asked_at: Timestamp,
    message: &str,
) -> Result<()> {
    record(context, Some(pool.name()), |brake| {
        brake.fail(Some(asked_at), CREATE_REFUSED, message, tenon_runtime::now())
    })
    .await
}

/// Deletes the claim of a node that has expired, is unhealthy or is surplus. While the pool's new nodes fail,
/// it gives up only one node with pods for each wait; the others are told when to ask again.
pub async fn remove(context: &Context, claim: &NodeClaim, reason: &str) -> Result<Requeue> {
    context.gate.check(Write::Removal)?;
    let (first_wait, pool) =
        (context.settings.launch_backoff, claim.pool().and_then(|name| context.pool(name)));
    let is_paced = |pool: &Arc<NodePool>| {
        (pool.is_static() || context.index().has_pods_to_move(claim))
            && Brake::of(context, pool).paces_removals(first_wait)
    };
    if let Some(pool) = pool.filter(is_paced) {
        let _turn = context.recording.lock().await;
        let brake = Brake::of(context, &context.pool(pool.name()).unwrap_or(pool.clone()));
        if let Some(left) =
            brake.last_removal.zip(brake.wait(first_wait)).and_then(|(at, (_, wait))| clock::left(at, wait))
        {
            let message = format!(
                "The node waits its turn to be removed ({reason}), because the new nodes of NodePool {} fail: {}",
                pool.name(),
                brake.message
            );
            context.events.warning(claim, "RemovalDelayed", message);
            return Ok(Some(left));
        }
        store(context, &pool, |brake| brake.last_removal = Some(tenon_runtime::now())).await?;
    }
    context.delete_claim(claim).await?;
    context.metrics.claim_disrupted(claim, reason);
    Ok(None)
}

fn made_at(claim: &NodeClaim) -> Option<Timestamp> {
    claim.plan().at.or(claim.created_at())
}

async fn record(context: &Context, pool: Option<&str>, change: impl Fn(&mut Brake) + Sync) -> Result<()> {
    let _turn = context.recording.lock().await;
    match pool.and_then(|name| context.pool(name)) {
        Some(pool) => store(context, &pool, change).await,
        None => Ok(()),
    }
}

async fn store(context: &Context, pool: &NodePool, change: impl Fn(&mut Brake) + Sync) -> Result<()> {
    let changed = |pool: &NodePool| {
        let mut brake = Brake::of(context, pool);
        change(&mut brake);
        brake
    };
    let edit = |pool: &mut NodePool| {
        let json = serde_json::to_string(&changed(pool)).unwrap_or_default();
        pool.metadata.annotations.get_or_insert_default().insert(annotation::HISTORY.to_owned(), json);
    };
    match context.edit_pool(pool.name(), edit).await {
        Ok(_) => drop(context.unstored_brakes.lock().remove(pool.name())),
        // A pool that an admission policy guards must still brake, and must not keep its nodes from starting or going.
        Err(error @ (Error::Refused(_) | Error::Timeout)) => {
            context.events.warning(pool, "FailedUpdate", format!("Cannot record how launches fare: {error}"));
            let brake = changed(pool);
            context.unstored_brakes.lock().insert(pool.name().to_owned(), brake);
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_made_within_a_second_of_a_failure_is_a_new_round() {
        let at = |millisecond| Timestamp::from_millisecond(millisecond).unwrap();
        let plan = tenon_api::PlanRecord { at: Some(at(1900)), ..Default::default() };
        let claim = serde_json::json!({
            "metadata": {"creationTimestamp": at(1000), "annotations": {annotation::PLAN: plan.to_json()}},
            "spec": {"nodeClassRef": {"group": "g", "kind": "K", "name": "n"}, "requirements": []},
        });
        let mut brake = Brake::default();
        brake.fail(Some(at(0)), "BootstrapFailed", "", at(1600));
        brake.fail(made_at(&serde_json::from_value(claim).unwrap()), "BootstrapFailed", "", at(2600));
        assert!(brake.is_on_probation(Duration::from_secs(5)));
    }

    #[test]
    fn a_failed_burst_is_one_round_and_later_rounds_double_the_wait() {
        let (mut brake, first_wait) = (Brake::default(), Duration::from_secs(600));
        let now = tenon_runtime::now();
        let burst = now.checked_sub(Duration::from_secs(30)).ok();
        (0..50).for_each(|_| brake.fail(burst, "BootstrapFailed", "exit 50", now));
        assert_eq!(brake.why_waiting(first_wait), None);
        assert_eq!(brake.health().status, Status::False);

        brake.fail(Some(now), "BootstrapFailed", "exit 50", now);
        brake.fail(Some(now), "BootstrapFailed", "exit 50", now);
        let waiting = brake.why_waiting(first_wait).unwrap();
        assert_eq!(waiting, "it is backing off for 20m after 3 failed launches in a row (exit 50)");
    }

    #[test]
    fn nodes_that_fail_young_lengthen_the_wait_though_each_initialized() {
        let (mut brake, at) = (Brake::default(), |minute: i64| Timestamp::from_second(minute * 60).unwrap());
        let mut waits = Vec::new();
        for round in 0..5 {
            // Two nodes that were bought together.
            (0..2).for_each(|_| brake.lose(Some(at(round * 10)), "NotReady", at(round * 10 + 5)));
            waits.push(brake.wait(Duration::from_secs(5)).map(|(_, wait)| wait.as_secs()));
        }
        assert_eq!(waits, [None, Some(80), Some(320), Some(1280), Some(1280)]);
    }

    #[test]
    fn a_failed_launch_does_not_bring_back_the_wait_of_earlier_losses() {
        let (mut brake, first_wait) = (Brake::default(), Duration::from_secs(5));
        let ago = |minutes| tenon_runtime::now().checked_sub(Duration::from_mins(minutes)).unwrap();
        brake.lose(Some(ago(50)), "NotReady", ago(45));
        brake.lose(Some(ago(40)), "NotReady", ago(35));
        brake.fail(Some(ago(1)), "BootstrapFailed", "", ago(0));
        assert_eq!((brake.why_waiting(first_wait), brake.is_on_probation(first_wait)), (None, false));
    }
}
