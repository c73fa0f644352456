//! Which pods get a Ready successor before they are evicted: the only pods of Deployments that opt in.

use std::sync::Arc;

use tenon_api::names::label;
use tenon_planner::{Pod, PodBudget, pod::Surge};

use crate::index::Index;

/// Why two of a pod cannot run at once.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("its Deployment has the Recreate strategy")]
    Recreate,
    #[error("its volume {0} is ReadWriteOnce")]
    ExclusiveVolume(String),
    #[error("its anti-affinity on {0} would keep its successor out")]
    AntiAffinity(String),
    #[error("its ResourceClaim {0} would keep its successor on the same node")]
    SharedClaim(String),
}

/// `None` for a pod that is simply evicted: it has not opted in, has siblings, or is not Ready.
pub fn check(index: &Index, pod: &Pod) -> Option<Result<(), Obstacle>> {
    let is_wanted = match pod.shape.surge {
        Surge::Wanted => true,
        Surge::Unset => policy_wants_surge(index, pod),
        Surge::Refused | Surge::Begun(_) => false,
    };
    if !is_wanted || !pod.ready || pod.deleted_at.is_some() || !pod.shape.is_owned_by("ReplicaSet") {
        return None;
    }
    let deployment = index.deployments.get(&pod.workload()).filter(|deployment| deployment.replicas == 1)?;
    let repels_itself = pod.shape.anti_affinities.iter().find(|term| {
        term.weight.is_none()
            && term.topology_key != label::HOSTNAME
            && term.selector.matches(&pod.shape.labels)
    });
    let obstacle = (deployment.has_recreate_strategy.then_some(Obstacle::Recreate))
        .or_else(|| index.storage.exclusive_claim(pod).map(Obstacle::ExclusiveVolume))
        .or_else(|| pod.shape.shared_claims().next().cloned().map(Obstacle::SharedClaim))
        .or_else(|| repels_itself.map(|term| Obstacle::AntiAffinity(term.topology_key.clone())));
    Some(obstacle.map_or(Ok(()), Err))
}

fn policy_wants_surge(index: &Index, pod: &Pod) -> bool {
    let pool = || index.pool(index.claim_of(index.node(pod.node.as_ref()?)?)?.pool()?);
    let mut asking = index.policies.values().filter(|policy| policy.spec.surge_single_replicas);
    asking.any(|policy| pool().is_some_and(|pool| policy.spec.node_pools.selects(pool)))
}

/// Whether a Deployment, by `namespace/name`, wants a pod and has none that is Ready.
pub fn lacks_ready_pod(index: &Index, deployment: &str) -> bool {
    let serves = |pod: &Arc<Pod>| {
        pod.ready
            && pod.deleted_at.is_none()
            && pod.shape.is_owned_by("ReplicaSet")
            && pod.workload() == deployment
    };
    index.deployments.get(deployment).is_some_and(|deployment| deployment.replicas > 0)
        && !index.pods().any(serves)
}

/// The budgets as a drain will find them. A budget with nothing to spare allows one eviction if all of its
/// pods surge, since each then has a Ready successor first.
pub(crate) fn budgets_after_surges(index: &Index) -> Vec<Arc<PodBudget>> {
    let surging: Vec<_> = index.pods().filter(|pod| check(index, pod) == Some(Ok(()))).collect();
    let adjust = |budget: &Arc<PodBudget>| {
        let is_tight = budget.allowed == 0 && budget.is_satisfied && !budget.never_allows;
        let only_surging = || {
            let mut covered = index.pods().filter(|pod| pod.deleted_at.is_none() && budget.covers(pod));
            surging.iter().any(|pod| budget.covers(pod))
                && covered.all(|pod| check(index, pod) == Some(Ok(())))
        };
        if is_tight && only_surging() {
            Arc::new(PodBudget { allowed: 1, ..PodBudget::clone(budget) })
        } else {
            budget.clone()
        }
    };
    index.pod_budgets().map(adjust).collect()
}
