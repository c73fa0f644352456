//! Evicts a node's pods.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use tenon_api::{Backoff, text};
use tenon_planner::{
    Pod,
    drain::{Action, actions, arrived_during_drain, largest_first},
    eviction,
    pod::Protection,
};
use tenon_runtime::{Result, now};
use tenon_state::NodeInfo;
use tokio::time::Instant;

use super::{
    decision::Drain,
    pod_step::{self, PodStep, Request},
};
use crate::{
    events::Recorder,
    reader::{LivePods, Reader},
    store::Store,
    writer::PodWriter,
};

/// Budgets, deadlines and protections change without any change on the node. Looking costs no request.
const RECHECK: Duration = Duration::from_millis(500);
/// While only the API server knows of the pods, each look is a request.
const READ_AGAIN: Duration = Duration::from_secs(2);
/// The head start that the successors of larger pods get in the scheduler's queue.
const WAVE_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(20);
const RETRY: Backoff = Backoff::new(Duration::from_millis(500), LONGEST_RETRY);
/// A request that has not been repeated for this long starts its back-off anew.
const FORGET_AFTER: Duration = Duration::from_secs(40);

pub struct Drainer<'a> {
    pub store: &'a Store,
    pub reader: &'a Reader,
    pub pods: &'a PodWriter,
    pub events: &'a Recorder,
    pub attempts: Attempts,
}

/// Paces the requests that a drain repeats.
#[derive(Default)]
pub struct Attempts(Mutex<HashMap<String, Attempt>>);

struct Attempt {
    sent: Instant,
    retries: u32,
    wait: Duration,
}

impl Attempts {
    /// Whether the request that `key` names may be sent now. If so, it counts as sent.
    pub fn is_due(&self, key: &str) -> bool {
        let mut attempts = self.0.lock();
        let retries = match attempts.get(key) {
            Some(last) if last.sent.elapsed() < last.wait => return false,
            Some(last) if last.sent.elapsed() < FORGET_AFTER => last.retries.saturating_add(1),
            _ => 0,
        };
        // Cleaning up only when the map would grow keeps the cost of each call constant on average.
        if attempts.len() == attempts.capacity() {
            attempts.retain(|_, last| last.sent.elapsed() < FORGET_AFTER);
            let live = attempts.len();
            attempts.reserve(live);
        }
        let wait = RETRY.jittered(retries, fastrand::f64());
        attempts.insert(key.to_owned(), Attempt { sent: Instant::now(), retries, wait });
        true
    }
}

fn began(node: &NodeInfo) -> Timestamp {
    node.deleted_at.unwrap_or_else(now)
}

fn is_past(deadline: Option<Timestamp>) -> bool {
    deadline.is_some_and(|deadline| deadline <= now())
}

impl Drainer<'_> {
    /// Takes the drain as far as it can go now.
    pub async fn drain(&self, node: &NodeInfo, deadline: Option<Timestamp>) -> Result<Drain> {
        let due = |pods| actions(pods, began(node), deadline, now());
        let mut actions = due(self.store.index().pods_on(&node.name).cloned().collect());
        let mut recheck = RECHECK;
        if actions.is_empty() {
            // The watch may lag, and the VM must not go under a pod that it has not shown.
            recheck = READ_AGAIN;
            actions = match self.reader.pods_on(&node.name).await? {
                LivePods::All(pods) => due(pods),
                LivePods::Unreadable(_) if is_past(deadline) => Vec::new(),
                LivePods::Unreadable(pod) => {
                    return Ok(self.blocked(node, format!("pod {pod} cannot be read"), LONGEST_RETRY));
                }
            };
        }
        if actions.is_empty() {
            return Ok(Drain::Over);
        }
        let (mut outcomes, mut has_evicted) = (Vec::new(), false);
        for wave in largest_first(actions) {
            if has_evicted {
                tokio::time::sleep(WAVE_INTERVAL).await;
            }
            let done = join_all(wave.iter().map(|(pod, action)| self.act(pod, action))).await;
            has_evicted = wave.iter().zip(&done).any(|it| matches!(it, ((_, Action::Evict), Ok(None))));
            outcomes.extend(done);
        }
        let obstacles: Vec<String> =
            outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        Ok(match obstacles.as_slice() {
            [] => Drain::Waiting { cause: "waiting for pods to stop".to_owned(), recheck },
            _ => self.blocked(node, text::list(&obstacles, 3), recheck),
        })
    }

    fn blocked(&self, node: &NodeInfo, cause: String, recheck: Duration) -> Drain {
        self.events.warning(node, "FailedDraining", format!("The drain is waiting: {cause}"));
        Drain::Waiting { cause, recheck }
    }

    /// The last step before the VM goes. Pods that tolerate the drain's taint and arrived during it are evicted
    /// together or not at all, and are not waited for: their successors would come to the node meanwhile.
    pub async fn evict_late_pods(&self, node: &NodeInfo, deadline: Option<Timestamp>) -> Result<Drain> {
        if is_past(deadline) {
            return Ok(Drain::Over);
        }
        let mut pods = match self.reader.pods_on(&node.name).await? {
            LivePods::All(pods) => pods,
            LivePods::Unreadable(pod) => {
                return Ok(self.blocked(node, format!("pod {pod} cannot be read"), LONGEST_RETRY));
            }
        };
        // Oldest first. A pod whose eviction was refused then comes first at the next try, before any successor of the others.
        pods.sort_by_key(|pod| pod.created_at);
        pods.retain(|pod| pod.deleted_at.is_none() && arrived_during_drain(pod, began(node)));
        let refusing = self
            .store
            .index()
            .pod_budgets()
            .find(|budget| eviction::refuses_together(budget, &pods))
            .cloned();
        if let Some(budget) = refusing {
            let cause = format!(
                "PodDisruptionBudget {} does not let the pods that tolerate the drain go together",
                budget.name
            );
            return Ok(self.blocked(node, cause, LONGEST_RETRY));
        }
        for pod in &pods {
            if !self.pods.evict(pod).await? {
                return Ok(Drain::Waiting {
                    cause: format!("pod {} has changed", pod.id()),
                    recheck: READ_AGAIN,
                });
            }
            self.events.normal(pod, "Evicted", "Evicted pod: its node is being removed");
        }
        Ok(Drain::Over)
    }

    /// Returns what holds the pod, if anything does.
    async fn act(&self, pod: &Arc<Pod>, action: &Action) -> Result<Option<String>> {
        let PodStep { request, obstacle } = pod_step::next(&self.store.index(), pod, action);
        // Each kind of request has its own back-off, so that refused evictions do not delay a deletion.
        let is_due = |kind: &str| self.attempts.is_due(&format!("{}/{kind}", pod.uid));
        match request {
            Some(Request::Evict) if is_due("evict") => self.evict(pod).await?,
            Some(Request::BeginSurge) if is_due("surge") => self.begin_surge(pod).await?,
            Some(Request::Delete(grace)) if is_due("delete") => {
                self.pods.delete(pod, grace).await?;
                self.events.normal(
                    pod,
                    "Disrupted",
                    "Deleting the pod, because its node's terminationGracePeriod is ending",
                );
            }
            _ => {}
        }
        Ok(obstacle)
    }

    async fn begin_surge(&self, pod: &Pod) -> Result<()> {
        match self.pods.begin_surge(pod).await {
            Ok(()) => self.events.normal(
                pod,
                "Surging",
                "The pod's node is being removed; the pod stays until its successor is Ready",
            ),
            Err(error) if error.is_refusal() => {
                let message =
                    format!("The drain waits, because the pod cannot be taken from its ReplicaSet: {error}");
                self.events.warning(pod, "SurgeFailed", message);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn evict(&self, pod: &Pod) -> Result<()> {
        if let Protection::For(_) = pod.shape.protection {
            self.events.normal(pod, "DoNotDisruptGracePeriodElapsed", "The pod's protection has ended");
        }
        match self.pods.evict(pod).await {
            Ok(false) => {}
            Ok(true) => self.events.normal(pod, "Evicted", "Evicted pod: its node is being removed"),
            Err(error) if error.code() == Some(429) => {}
            // One pod that an admission policy protects must not slow the others.
            Err(error) if error.is_refusal() => {
                self.events.warning(
                    pod,
                    "FailedDraining",
                    format!("pod {} cannot be evicted: {error}", pod.id()),
                );
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
