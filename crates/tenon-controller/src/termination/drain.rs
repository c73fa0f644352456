//! Evicts a node's pods.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use tenon_api::text;
use tenon_planner::{
    Pod,
    pod::{Protection, Surge},
};
use tokio::time::Instant;

use super::{
    surge,
    tiers::{Action, actions},
};
use crate::{Context, Error, Result, index::NodeInfo};

/// Budgets, deadlines and protections change without any change on the node. Looking costs no request.
const RECHECK: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

pub struct Drainer {
    pub context: Arc<Context>,
    /// By UID: when the last request about a pod or node was sent, and how long to wait before another.
    attempts: Mutex<HashMap<String, (Instant, Duration)>>,
}

pub struct Remaining {
    /// What the drain waits for. It names no count, so that it changes rarely.
    pub description: String,
    pub recheck: Duration,
}

impl Drainer {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, attempts: Mutex::default() }
    }

    /// Paces repeated requests about one object.
    pub fn is_due(&self, uid: &str) -> bool {
        let mut attempts = self.attempts.lock();
        let wait = match attempts.get(uid) {
            Some((sent, wait)) if sent.elapsed() < *wait => return false,
            Some((_, wait)) => (*wait * 2).min(LONGEST_RETRY),
            None => FIRST_RETRY,
        };
        attempts.retain(|_, (sent, _)| sent.elapsed() < LONGEST_RETRY * 2);
        attempts.insert(uid.to_owned(), (Instant::now(), wait));
        true
    }

    /// Takes the drain as far as it can go now. `None` means that it is over.
    pub async fn drain(&self, node: &NodeInfo, deadline: Option<Timestamp>) -> Result<Option<Remaining>> {
        let pods = self.context.index().pods_on(&node.name).cloned().collect();
        let actions = actions(pods, deadline, tenon_runtime::now());
        if actions.is_empty() {
            return Ok(None);
        }
        let outcomes = join_all(actions.iter().map(|(pod, action)| self.act(pod, action))).await;
        let obstacles: Vec<String> =
            outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        let description = if obstacles.is_empty() {
            "waiting for pods to stop".to_owned()
        } else {
            text::list(&obstacles, 3)
        };
        if !obstacles.is_empty() {
            self.context.events.warning(
                node,
                "FailedDraining",
                format!("The drain is waiting: {description}"),
            );
        }
        Ok(Some(Remaining { description, recheck: RECHECK }))
    }

    /// Returns what holds the pod, if anything does.
    async fn act(&self, pod: &Arc<Pod>, action: &Action) -> Result<Option<String>> {
        let events = &self.context.events;
        match action {
            Action::Wait => Ok(None),
            Action::Protected => Ok(Some(format!("pod {} has karpenter.sh/do-not-disrupt", pod.id()))),
            Action::Delete(grace) => {
                // Apart from the pace of evictions, which may have slowed by now.
                if self.is_due(&format!("{}/delete", pod.uid)) {
                    self.context.delete_pod(pod, *grace).await?;
                    events.normal(
                        pod,
                        "Disrupted",
                        "Deleting the pod, because its node's terminationGracePeriod is ending",
                    );
                }
                Ok(None)
            }
            Action::Evict => match self.await_successor(pod).await? {
                Some(obstacle) => Ok(Some(obstacle)),
                None => self.evict(pod).await,
            },
        }
    }

    /// Returns what the pod waits for, if it is to have a Ready successor before it goes.
    async fn await_successor(&self, pod: &Arc<Pod>) -> Result<Option<String>> {
        let waiting = || Some(format!("pod {} stays until its successor is Ready", pod.id()));
        if let Surge::Begun(deployment) = &pod.shape.surge {
            return Ok(waiting().filter(|_| pod.ready && self.context.index().lacks_ready_pod(deployment)));
        }
        let surge = self.context.index().surge(pod);
        match surge {
            Some(Ok(())) if self.is_due(&format!("{}/surge", pod.uid)) => {
                match surge::begin(&self.context, pod).await {
                    Err(error @ Error::Refused(_)) => {
                        let message = format!(
                            "The drain waits, because the pod cannot be taken from its ReplicaSet: {error}"
                        );
                        self.context.events.warning(pod, "SurgeFailed", message);
                        Ok(waiting())
                    }
                    outcome => outcome.map(|()| waiting()),
                }
            }
            Some(Ok(())) => Ok(waiting()),
            Some(Err(_)) | None => Ok(None),
        }
    }

    async fn evict(&self, pod: &Arc<Pod>) -> Result<Option<String>> {
        let events = &self.context.events;
        let budgets: Vec<_> =
            self.context.index().pod_budgets().filter(|budget| budget.covers(pod)).cloned().collect();
        let held = match budgets.as_slice() {
            [] => None,
            [budget] => (budget.allowed <= 0)
                .then(|| format!("PodDisruptionBudget {} holds pod {}", budget.name, pod.id())),
            _ => Some(format!(
                "pod {} is under several PodDisruptionBudgets, which allows no eviction",
                pod.id()
            )),
        };
        // Only the API server knows whether a budget lets an unready pod go.
        if (held.is_some() && pod.ready) || !self.is_due(&pod.uid) {
            return Ok(held);
        }
        if let Protection::For(_) = pod.shape.protection {
            events.normal(pod, "DoNotDisruptGracePeriodElapsed", "The pod's protection has ended");
        }
        match self.context.evict(pod).await {
            Ok(()) => events.normal(pod, "Evicted", "Evicted pod: its node is being removed"),
            Err(error) if error.code() == Some(429) => {}
            // One pod that an admission policy holds must not slow the others.
            Err(error @ Error::Refused(_)) => {
                let obstacle = format!("pod {} cannot be evicted: {error}", pod.id());
                events.warning(pod, "FailedDraining", &obstacle);
            }
            Err(error) => return Err(error),
        }
        Ok(held)
    }
}
