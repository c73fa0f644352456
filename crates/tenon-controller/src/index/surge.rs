//! Which pods get a Ready successor before they are evicted: the only pods of Deployments that opt in.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::Deployment;
use tenon_api::{QuantityError, names::label};
use tenon_planner::{Pod, PodBudget, pod::Surge};

use super::{Change, Index, Indexed};

/// What the index keeps of a Deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scale {
    replicas: i32,
    recreates: bool,
}

/// Why two of a pod cannot run at once.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsafe {
    #[error("its Deployment has the Recreate strategy")]
    Recreate,
    #[error("its volume {0} is ReadWriteOnce")]
    ExclusiveVolume(String),
    #[error("its anti-affinity on {0} would keep its successor out")]
    AntiAffinity(String),
}

impl Indexed for Deployment {
    fn store(index: &mut Index, key: &str, deployment: Option<Self>) -> Result<(), QuantityError> {
        let spec = deployment.filter(|it| it.metadata.deletion_timestamp.is_none()).and_then(|it| it.spec);
        let scale = spec.map(|spec| Scale {
            replicas: spec.replicas.unwrap_or(1),
            recreates: spec.strategy.and_then(|strategy| strategy.type_).as_deref() == Some("Recreate"),
        });
        if super::apply::put(&mut index.deployments, key, scale) {
            index.note(Change::Other);
        }
        Ok(())
    }
}

impl Index {
    /// `None` for a pod that is simply evicted: it has not opted in, has siblings, or serves nothing.
    pub fn surge(&self, pod: &Pod) -> Option<Result<(), Unsafe>> {
        let is_wanted = match pod.shape.surge {
            Surge::Wanted => true,
            Surge::Unset => self.policy_wants_surge(pod),
            Surge::Refused | Surge::Begun(_) => false,
        };
        if !is_wanted || !pod.ready || pod.deleted_at.is_some() || !pod.shape.is_owned_by("ReplicaSet") {
            return None;
        }
        let scale = self.deployments.get(&pod.workload()).filter(|scale| scale.replicas == 1)?;
        let repels_itself = pod.shape.anti_affinities.iter().find(|term| {
            term.weight.is_none()
                && term.topology_key != label::HOSTNAME
                && term.selector.matches(&pod.shape.labels)
        });
        let obstacle = (scale.recreates.then_some(Unsafe::Recreate))
            .or_else(|| self.storage.exclusive_claim(pod).map(Unsafe::ExclusiveVolume))
            .or_else(|| repels_itself.map(|term| Unsafe::AntiAffinity(term.topology_key.clone())));
        Some(obstacle.map_or(Ok(()), Err))
    }

    fn policy_wants_surge(&self, pod: &Pod) -> bool {
        let pool = || self.pool(self.claim_of(self.node(pod.node.as_ref()?)?)?.pool()?);
        let mut asking = self.policies.values().filter(|policy| policy.spec.surge_single_replicas);
        asking.any(|policy| pool().is_some_and(|pool| policy.spec.node_pools.selects(pool)))
    }

    /// Whether a Deployment, by `namespace/name`, wants a pod and has none that is Ready.
    pub fn lacks_ready_pod(&self, deployment: &str) -> bool {
        let serves = |pod: &Arc<Pod>| {
            pod.ready
                && pod.deleted_at.is_none()
                && pod.shape.is_owned_by("ReplicaSet")
                && pod.workload() == deployment
        };
        self.deployments.get(deployment).is_some_and(|scale| scale.replicas > 0) && !self.pods().any(serves)
    }

    /// The budgets as a drain will meet them: one that is just satisfied allows an eviction once
    /// its only pod has a Ready successor.
    pub(super) fn budgets_after_surges(&self) -> Vec<Arc<PodBudget>> {
        let surging: Vec<_> = self.pods().filter(|pod| self.surge(pod) == Some(Ok(()))).collect();
        let adjust = |budget: &Arc<PodBudget>| {
            let is_tight = budget.allowed == 0 && budget.is_satisfied && !budget.never_allows;
            let only_surging = || {
                let mut covered = self.pods().filter(|pod| pod.deleted_at.is_none() && budget.covers(pod));
                surging.iter().any(|pod| budget.covers(pod))
                    && covered.all(|pod| self.surge(pod) == Some(Ok(())))
            };
            if is_tight && only_surging() {
                Arc::new(PodBudget { allowed: 1, ..PodBudget::clone(budget) })
            } else {
                budget.clone()
            }
        };
        self.pod_budgets().map(adjust).collect()
    }
}
