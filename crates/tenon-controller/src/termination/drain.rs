//! Evicts a node's pods.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use tenon_api::text;
use tenon_planner::{
    Pod, PodBudget,
    pod::{Phase, Protection, Surge},
};
use tokio::time::Instant;

use super::{
    surge,
    tiers::{Action, actions, is_latecomer},
};
use crate::{Context, Error, Result, index::NodeInfo};

/// Budgets, deadlines and protections change without any change on the node. Looking costs no request.
const RECHECK: Duration = Duration::from_millis(500);
/// While only the API server knows of the pods, each look is a request.
const READ_AGAIN: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(20);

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

fn began(node: &NodeInfo) -> Timestamp {
    node.deleted_at.unwrap_or_else(tenon_runtime::now)
}

fn is_past(deadline: Option<Timestamp>) -> bool {
    deadline.is_some_and(|deadline| deadline <= tenon_runtime::now())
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
            Some((sent, wait)) if sent.elapsed() < LONGEST_RETRY * 2 => (*wait * 2).min(LONGEST_RETRY),
            _ => FIRST_RETRY,
        };
        if attempts.len() == attempts.capacity() {
            attempts.retain(|_, (sent, _)| sent.elapsed() < LONGEST_RETRY * 2);
            let live = attempts.len();
            attempts.reserve(live);
        }
        attempts.insert(uid.to_owned(), (Instant::now(), wait));
        true
    }

    /// Takes the drain as far as it can go now. `None` means that it is over.
    pub async fn drain(&self, node: &NodeInfo, deadline: Option<Timestamp>) -> Result<Option<Remaining>> {
        let due = |pods| actions(pods, began(node), deadline, tenon_runtime::now());
        let mut actions = due(self.context.index().pods_on(&node.name).cloned().collect());
        let mut recheck = RECHECK;
        if actions.is_empty() {
            // The watch may lag, and the VM must not go under a pod that it has not shown.
            recheck = READ_AGAIN;
            actions = match self.context.read_pods_on(&node.name).await? {
                Ok(pods) => due(pods),
                Err(_) if is_past(deadline) => Vec::new(),
                Err(pod) => {
                    return Ok(Some(self.held(node, format!("pod {pod} cannot be read"), LONGEST_RETRY)));
                }
            };
        }
        if actions.is_empty() {
            return Ok(None);
        }
        let outcomes = join_all(actions.iter().map(|(pod, action)| self.act(pod, action))).await;
        let obstacles: Vec<String> =
            outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        Ok(Some(match obstacles.as_slice() {
            [] => Remaining { description: "waiting for pods to stop".to_owned(), recheck },
            _ => self.held(node, text::list(&obstacles, 3), recheck),
        }))
    }

    fn held(&self, node: &NodeInfo, description: String, recheck: Duration) -> Remaining {
        self.context.events.warning(node, "FailedDraining", format!("The drain is waiting: {description}"));
        Remaining { description, recheck }
    }

    /// The last step before the VM goes. The latecomers are evicted together or not at all, and are not waited
    /// for, since their successors would come to the node meanwhile. `None` means that none is left running.
    pub async fn evict_latecomers(
        &self,
        node: &NodeInfo,
        deadline: Option<Timestamp>,
    ) -> Result<Option<Remaining>> {
        if is_past(deadline) {
            return Ok(None);
        }
        let mut pods = match self.context.read_pods_on(&node.name).await? {
            Ok(pods) => pods,
            Err(pod) => return Ok(Some(self.held(node, format!("pod {pod} cannot be read"), LONGEST_RETRY))),
        };
        // A pod whose eviction was refused is the oldest at the next try, so the others are not evicted again.
        pods.sort_by_key(|pod| pod.created_at);
        pods.retain(|pod| pod.deleted_at.is_none() && is_latecomer(pod, began(node)));
        let is_tight = |budget: &&Arc<PodBudget>| {
            let running = pods.iter().filter(|pod| pod.phase == Phase::Running && budget.covers(pod));
            let counted = running.filter(|pod| pod.ready || !(budget.is_satisfied || budget.exempts_unready));
            usize::try_from(budget.allowed).unwrap_or(0) < counted.count()
        };
        let tight = self.context.index().pod_budgets().find(is_tight).map(|budget| budget.name.clone());
        if let Some(budget) = tight {
            let description = format!(
                "PodDisruptionBudget {budget} does not let the pods that tolerate the drain go together"
            );
            return Ok(Some(self.held(node, description, LONGEST_RETRY)));
        }
        for pod in &pods {
            if !self.context.evict(pod).await? {
                let description = format!("pod {} has changed", pod.id());
                return Ok(Some(Remaining { description, recheck: READ_AGAIN }));
            }
            self.context.events.normal(pod, "Evicted", "Evicted pod: its node is being removed");
        }
        Ok(None)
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
        // A budget with nothing to spare still lets a pod go that has not started and, by its policy, an unready one.
        let is_exempt = pod.phase != Phase::Running
            || (!pod.ready
                && matches!(&budgets[..], [budget] if budget.is_satisfied || budget.exempts_unready));
        if (held.is_some() && !is_exempt) || !self.is_due(&pod.uid) {
            return Ok(held);
        }
        if let Protection::For(_) = pod.shape.protection {
            events.normal(pod, "DoNotDisruptGracePeriodElapsed", "The pod's protection has ended");
        }
        match self.context.evict(pod).await {
            Ok(false) => {}
            Ok(true) => events.normal(pod, "Evicted", "Evicted pod: its node is being removed"),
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
