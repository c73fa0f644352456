//! A pool's brake: while its new nodes fail, it buys and removes less and less often.
//!
//! The brake counts rounds of failure, where claims that were in flight together are one round. Its
//! [`LaunchHistory`] is stored on the pool, so a restart does not release it.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{
    Backoff, Condition, LaunchHistory, NodeClaim, NodePool, Status,
    names::{
        SPOT,
        condition::{INITIALIZED, NODE_REGISTRATION_HEALTHY},
        label,
    },
    text, time,
};
use tenon_cloud::ClassState;
use tenon_state::NodeInfo;

/// As in Karpenter, `NodeRegistrationHealthy` turns false when two of the last four claims failed.
const REMEMBERED_OUTCOMES: usize = 4;
/// One failed round may be chance.
const ROUNDS_BEFORE_BACKOFF: u32 = 2;
const ROUNDS_BEFORE_DOUBTING_IMAGE: u32 = 3;
const MOST_DOUBLINGS: u32 = 6;
/// A node that fails early takes minutes to do so, and the wait must outgrow that.
const MOST_DOUBLINGS_AFTER_LOSSES: u32 = 8;
/// A node that fails within this time of its initialization is an early loss.
const EARLY: Duration = Duration::from_mins(10);
/// Early losses are forgotten this long after the last one. That another node initializes does not disprove them.
const LOSS_MEMORY: Duration = Duration::from_hours(1);
/// How long after the wait the next launch is given to succeed or fail.
const RETRY_WINDOW: Duration = Duration::from_mins(10);
const LONGEST_MESSAGE: usize = 300;
/// The reason of a failure that is the API server's refusal of a claim.
pub const CREATE_REFUSED: &str = "FailedCreate";
/// The reasons of failures that an image can cause.
pub const BOOT_FAILURES: [&str; 3] = ["BootstrapFailed", "RegistrationFailed", "InitializationFailed"];

#[derive(Clone, Debug)]
pub struct Brake {
    pub history: LaunchHistory,
    first_wait: Duration,
}

/// When a claim was asked for. Its `creationTimestamp` has only whole seconds.
pub fn requested_at(claim: &NodeClaim) -> Option<Timestamp> {
    claim.plan().at.or(claim.created_at())
}

/// How a node failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// Its kubelet says that it is not Ready, so its VM still runs.
    Reported,
    /// On a spot node this may be an eviction, which says nothing about the pool.
    Other,
}

impl Loss {
    pub fn of(node: &NodeInfo) -> Self {
        let is_reported = node.conditions.iter().any(|it| it.kind == "Ready" && it.status == "False");
        if is_reported { Self::Reported } else { Self::Other }
    }
}

/// Whether a node's failure counts against its pool.
pub fn is_early_loss(claim: &NodeClaim, loss: Loss, failed_at: Timestamp) -> bool {
    let initialized = claim.conditions().true_since(INITIALIZED);
    initialized.is_some_and(|since| failed_at < time::after(since, EARLY))
        && (loss == Loss::Reported || claim.label(label::CAPACITY_TYPE) != Some(SPOT))
}

impl Brake {
    /// A change to the pool's spec or to its class starts a new history.
    pub fn new(
        stored: Option<LaunchHistory>,
        pool: &NodePool,
        class: &ClassState,
        first_wait: Duration,
        now: Timestamp,
    ) -> Self {
        let mut history = stored.unwrap_or_default();
        if history.last_loss.is_none_or(|at| time::left(at, LOSS_MEMORY, now).is_none()) {
            history.early_losses = 0;
        }
        if let ClassState::Ready { generation, revision } = class {
            let revision =
                format!("{}/{generation}/{revision}", pool.metadata.generation.unwrap_or_default());
            if history.revision != revision {
                history = LaunchHistory { revision, ..LaunchHistory::default() };
            }
        }
        Self { history, first_wait }
    }

    /// Whether the pool may have only one starting node of each size.
    pub fn launches_one_at_a_time(&self, now: Timestamp) -> bool {
        self.history.failed_rounds >= ROUNDS_BEFORE_BACKOFF || self.has_lost_nodes(now)
    }

    /// This lasts until the first node that was bought after the wait can no longer fail early.
    pub fn has_lost_nodes(&self, now: Timestamp) -> bool {
        let is_recent = |(lost, wait): (Timestamp, Duration)| {
            time::left(lost, wait.saturating_add(EARLY + RETRY_WINDOW), now).is_some()
        };
        self.wait_after_losses().is_some_and(is_recent)
    }

    /// Whether the pool may remove only one node with pods for each wait.
    pub fn removes_one_at_a_time(&self, now: Timestamp) -> bool {
        self.wait()
            .is_some_and(|(since, wait)| time::left(since, wait.saturating_add(RETRY_WINDOW), now).is_some())
    }

    /// How long until the next such removal.
    pub fn removal_delay(&self, now: Timestamp) -> Option<Duration> {
        time::left(self.history.last_removal?, self.wait()?.1, now)
    }

    /// Why the pool may not launch yet.
    pub fn why_backing_off(&self, now: Timestamp) -> Option<String> {
        let (since, wait) = self.wait()?;
        time::left(since, wait, now)?;
        let LaunchHistory { failed_rounds, early_losses, message, .. } = &self.history;
        let (rounds, wait) = (failed_rounds.max(early_losses), text::duration(wait));
        Some(format!("it is backing off for {wait} after {rounds} failed launches in a row ({message})"))
    }

    pub fn wait_end(&self) -> Option<Timestamp> {
        self.wait().map(|(since, wait)| time::after(since, wait))
    }

    /// The cause of the last failure, if no launch has worked since and it is recent enough to bear on the next.
    pub fn recent_failure(&self, now: Timestamp) -> Option<&str> {
        let since =
            self.history.last_failure.max(self.wait_end()).filter(|_| self.history.failed_rounds > 0)?;
        time::left(since, RETRY_WINDOW, now).map(|_| self.history.message.as_str())
    }

    /// Whether the pool's VMs keep failing to become nodes, so that a candidate image can only do better.
    pub fn doubts_image(&self) -> bool {
        self.history.failed_rounds >= ROUNDS_BEFORE_DOUBTING_IMAGE
            && BOOT_FAILURES.contains(&self.history.reason.as_str())
    }

    pub fn release(&mut self) {
        (self.history.failed_rounds, self.history.early_losses, self.history.last_loss) = (0, 0, None);
    }

    /// When the pool's wait began, and how long it is.
    fn wait(&self) -> Option<(Timestamp, Duration)> {
        let backoff = Backoff::doubling(self.first_wait, MOST_DOUBLINGS);
        let retries = self.history.failed_rounds.checked_sub(ROUNDS_BEFORE_BACKOFF);
        let after_failures = self.history.last_failure.zip(retries.map(|retries| backoff.delay(retries)));
        let waits = after_failures.into_iter().chain(self.wait_after_losses());
        waits.max_by_key(|(since, wait)| time::after(*since, *wait))
    }

    /// Each round of early losses makes the wait four times as long.
    fn wait_after_losses(&self) -> Option<(Timestamp, Duration)> {
        let rounds = Some(self.history.early_losses).filter(|rounds| *rounds >= ROUNDS_BEFORE_BACKOFF)?;
        let backoff = Backoff::doubling(self.first_wait, MOST_DOUBLINGS_AFTER_LOSSES);
        Some((self.history.last_loss?, backoff.delay(rounds.saturating_mul(2))))
    }

    pub fn registration_health(&self) -> Condition {
        let LaunchHistory { recent, reason, message, .. } = &self.history;
        let failures = recent.iter().filter(|initialized| !**initialized).count();
        if failures >= REMEMBERED_OUTCOMES / 2 {
            let message = format!("{failures} of the last {} claims failed: {message}", recent.len());
            Condition::new(NODE_REGISTRATION_HEALTHY, Status::False, reason, message)
        } else if recent.contains(&true) {
            Condition::met(NODE_REGISTRATION_HEALTHY, "")
        } else {
            Condition::new(NODE_REGISTRATION_HEALTHY, Status::Unknown, "AwaitingReconciliation", "")
        }
    }

    pub fn count_success(&mut self) {
        self.push_outcome(true);
        self.history.failed_rounds = 0;
    }

    pub fn count_failure(
        &mut self,
        requested_at: Option<Timestamp>,
        reason: &str,
        message: &str,
        now: Timestamp,
    ) {
        self.push_outcome(false);
        if self.history.failed_rounds == 0 || requested_at >= self.history.last_failure {
            self.history.failed_rounds = self.history.failed_rounds.saturating_add(1);
            self.set_last_failure(reason, message, now);
        }
    }

    /// A node that was asked for before the last failure is of that failure's round, so a second call changes nothing.
    pub fn count_early_loss(&mut self, requested_at: Option<Timestamp>, message: &str, now: Timestamp) {
        if requested_at >= self.history.last_failure {
            self.history.early_losses = self.history.early_losses.saturating_add(1);
            self.history.last_loss = Some(now);
            self.set_last_failure("NodeFailedEarly", message, now);
        }
    }

    fn set_last_failure(&mut self, reason: &str, message: &str, now: Timestamp) {
        self.history.last_failure = Some(now);
        self.history.reason = reason.to_owned();
        self.history.message = text::shorten(message, LONGEST_MESSAGE);
    }

    fn push_outcome(&mut self, initialized: bool) {
        let recent = &mut self.history.recent;
        recent.push(initialized);
        recent.drain(..recent.len().saturating_sub(REMEMBERED_OUTCOMES));
    }
}

#[cfg(test)]
mod tests {
    use tenon_api::PlanRecord;

    use super::*;
    use crate::fixtures::{self, at};

    fn brake(first_wait: u64) -> Brake {
        Brake { history: LaunchHistory::default(), first_wait: Duration::from_secs(first_wait) }
    }

    #[test]
    fn a_claim_made_within_a_second_of_a_failure_is_a_new_round() {
        let later = |milliseconds| at(0) + Duration::from_millis(milliseconds);
        let mut claim = fixtures::claim("c");
        tenon_api::Record::write(
            &PlanRecord { at: Some(later(900)), ..Default::default() },
            &mut claim.metadata,
        );
        let mut brake = brake(5);
        brake.count_failure(Some(at(-1)), "BootstrapFailed", "", later(600));
        brake.count_failure(requested_at(&claim), "BootstrapFailed", "", later(1600));
        assert!(brake.launches_one_at_a_time(at(2)));
    }

    #[test]
    fn a_failed_burst_is_one_round_and_later_rounds_double_the_wait() {
        let mut brake = brake(600);
        (0..50).for_each(|_| brake.count_failure(Some(at(0)), "BootstrapFailed", "exit 50", at(30)));
        assert_eq!(brake.why_backing_off(at(30)), None);
        assert_eq!(brake.registration_health().status, Status::False);

        (0..2).for_each(|_| brake.count_failure(Some(at(30)), "BootstrapFailed", "exit 50", at(30)));
        assert_eq!(brake.wait(), Some((at(30), Duration::from_mins(20))));
        assert!(brake.why_backing_off(at(1229)).is_some() && brake.why_backing_off(at(1230)).is_none());
    }

    #[test]
    fn nodes_that_fail_early_lengthen_the_wait_though_each_initialized() {
        let (mut brake, mut waits) = (brake(5), Vec::new());
        for round in 0..5 {
            // Two nodes that were bought together.
            (0..2).for_each(|_| {
                brake.count_early_loss(Some(at(round * 600)), "NotReady", at(round * 600 + 300))
            });
            waits.push(brake.wait().map(|(_, wait)| wait.as_secs()));
        }
        assert_eq!(waits, [None, Some(80), Some(320), Some(1280), Some(1280)]);
    }

    #[test]
    fn a_failed_launch_does_not_bring_back_the_wait_of_earlier_losses() {
        let mut brake = brake(5);
        brake.count_early_loss(Some(at(0)), "NotReady", at(300));
        brake.count_early_loss(Some(at(600)), "NotReady", at(900));
        brake.count_failure(Some(at(2940)), "BootstrapFailed", "", at(3000));
        assert_eq!((brake.why_backing_off(at(3000)), brake.launches_one_at_a_time(at(3000))), (None, false));
    }
}
