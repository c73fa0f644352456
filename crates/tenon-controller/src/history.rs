//! How a pool's launches have fared. It is stored on the pool, so that a restart releases no brake.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tenon_api::{
    Condition, NodeClaim, NodePool, Status,
    names::{annotation, condition::NODE_REGISTRATION_HEALTHY},
    text,
};
use tenon_cloud::ClassState;

use crate::{Context, Error, Result, clock};

const REMEMBERED_OUTCOMES: usize = 4;
const LONGEST_DOUBLING: u32 = 6;

/// A stored format: add only fields that have defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct History {
    /// The pool and class that this is the history of. A change to either starts afresh.
    revision: String,
    /// Rounds of failure since a node last initialized. Claims that were in flight together are one round.
    pub failed_rounds: u32,
    pub last_failure: Option<Timestamp>,
    pub reason: String,
    pub message: String,
    /// Whether each of the last few claims became a node.
    recent: Vec<bool>,
}

impl History {
    pub fn of(context: &Context, pool: &NodePool) -> Self {
        let stored =
            pool.annotation(annotation::HISTORY).and_then(|json| serde_json::from_str::<Self>(json).ok());
        let ClassState::Ready { generation, revision } = context.cloud.class_state(&pool.class().name) else {
            return stored.unwrap_or_default();
        };
        let revision = format!("{}/{generation}/{revision}", pool.metadata.generation.unwrap_or_default());
        stored.filter(|stored| stored.revision == revision).unwrap_or(Self { revision, ..Self::default() })
    }

    /// One failure may be chance. After two, the pool waits, and then tries one node of a size at a time.
    pub fn is_on_probation(&self) -> bool {
        self.failed_rounds >= 2
    }

    /// Why the pool may not launch yet.
    pub fn why_waiting(&self, first_wait: Duration) -> Option<String> {
        let doublings = self.failed_rounds.checked_sub(2)?.min(LONGEST_DOUBLING);
        let wait = first_wait.saturating_mul(1 << doublings);
        clock::left(self.last_failure?, wait)?;
        let (rounds, wait) = (self.failed_rounds, text::duration(wait));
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
    record(context, claim, |history| {
        history.push(true);
        history.failed_rounds = 0;
    })
    .await
}

pub async fn record_failure(context: &Context, claim: &NodeClaim, reason: &str, message: &str) -> Result<()> {
    record(context, claim, |history| history.fail(made_at(claim), reason, message, tenon_runtime::now()))
        .await
}

fn made_at(claim: &NodeClaim) -> Option<Timestamp> {
    claim.plan().at.or(claim.created_at())
}

async fn record(context: &Context, claim: &NodeClaim, change: impl Fn(&mut History) + Sync) -> Result<()> {
    let Some(pool) = claim.pool().and_then(|name| context.pool(name)) else { return Ok(()) };
    let edit = |pool: &mut NodePool| {
        let mut history = History::of(context, pool);
        change(&mut history);
        let json = serde_json::to_string(&history).unwrap_or_default();
        pool.metadata.annotations.get_or_insert_default().insert(annotation::HISTORY.to_owned(), json);
    };
    let _turn = context.recording.lock().await;
    match context.edit_pool(pool.name(), edit).await {
        // A pool that an admission policy guards must not keep its nodes from starting or going.
        Err(error @ Error::Refused(_)) => {
            context.events.warning(
                &pool,
                "FailedUpdate",
                format!("Cannot record how launches fare: {error}"),
            );
            Ok(())
        }
        outcome => outcome.map(drop),
    }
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
        let mut history = History::default();
        history.fail(Some(at(0)), "BootstrapFailed", "", at(1600));
        history.fail(made_at(&serde_json::from_value(claim).unwrap()), "BootstrapFailed", "", at(2600));
        assert!(history.is_on_probation());
    }

    #[test]
    fn a_failed_burst_is_one_round_and_later_rounds_double_the_wait() {
        let (mut history, first_wait) = (History::default(), Duration::from_secs(600));
        let now = tenon_runtime::now();
        let burst = now.checked_sub(Duration::from_secs(30)).ok();
        (0..50).for_each(|_| history.fail(burst, "BootstrapFailed", "exit 50", now));
        assert_eq!(history.why_waiting(first_wait), None);
        assert_eq!(history.health().status, Status::False);

        history.fail(Some(now), "BootstrapFailed", "exit 50", now);
        history.fail(Some(now), "BootstrapFailed", "exit 50", now);
        let waiting = history.why_waiting(first_wait).unwrap();
        assert_eq!(waiting, "it is backing off for 20m after 3 failed launches in a row (exit 50)");
    }
}
