//! What to send for one pod of a draining node. The planner's `drain` module says whose turn it is.

use std::{sync::Arc, time::Duration};

use tenon_planner::{
    Pod,
    drain::Action,
    eviction::{self, Verdict},
    pod::Surge,
};
use tenon_state::{Index, surge};

#[derive(Debug, PartialEq)]
pub enum Request {
    Evict,
    /// With this grace period.
    Delete(Duration),
    BeginSurge,
}

#[derive(Debug, Default, PartialEq)]
pub struct PodStep {
    pub request: Option<Request>,
    /// What holds the pod, for the drain's condition and event.
    pub obstacle: Option<String>,
}

pub fn next(index: &Index, pod: &Pod, action: &Action) -> PodStep {
    let held = |request, obstacle: String| PodStep { request, obstacle: Some(obstacle) };
    let awaits_successor =
        |request| held(request, format!("pod {} stays until its successor is Ready", pod.id()));
    match (action, &pod.shape.surge) {
        (Action::Wait, _) => PodStep::default(),
        (Action::Protected, _) => held(None, format!("pod {} has karpenter.sh/do-not-disrupt", pod.id())),
        (Action::Delete(grace), _) => PodStep { request: Some(Request::Delete(*grace)), obstacle: None },
        (Action::Evict, Surge::Begun(deployment))
            if pod.ready && surge::lacks_ready_pod(index, deployment) =>
        {
            awaits_successor(None)
        }
        (Action::Evict, _) if surge::check(index, pod) == Some(Ok(())) => {
            awaits_successor(Some(Request::BeginSurge))
        }
        (Action::Evict, _) => {
            if let Some(budget) = held_with_sharers(index, pod) {
                return held(
                    None,
                    format!(
                        "PodDisruptionBudget {budget} keeps pod {} and those that share its ResourceClaim from going together",
                        pod.id()
                    ),
                );
            }
            let by_budget = |request, name: &str| {
                held(request, format!("PodDisruptionBudget {name} holds pod {}", pod.id()))
            };
            match eviction::verdict(pod, index.pod_budgets().map(Arc::as_ref)) {
                Verdict::Allowed => PodStep { request: Some(Request::Evict), obstacle: None },
                Verdict::Exempt(budget) => by_budget(Some(Request::Evict), &budget.name),
                Verdict::Refused(budget) => by_budget(None, &budget.name),
                Verdict::SeveralBudgets(_) => held(
                    None,
                    format!(
                        "pod {} is under several PodDisruptionBudgets, which allows no eviction",
                        pod.id()
                    ),
                ),
            }
        }
    }
}

/// The budget that would let only some of a claim's pods go. The claim stays on the node with the others, so the
/// successors of those that went could run nowhere.
fn held_with_sharers(index: &Index, pod: &Pod) -> Option<String> {
    pod.shape.shared_claims().find_map(|claim| {
        let shares = |other: &&Arc<Pod>| {
            other.deleted_at.is_none()
                && other.shape.namespace == pod.shape.namespace
                && other.shape.shared_claims().any(|it| it == claim)
        };
        let sharers: Vec<_> = index.pods_on(pod.node.as_deref()?).filter(shares).cloned().collect();
        let budget = index
            .pod_budgets()
            .find(|budget| sharers.len() > 1 && eviction::refuses_together(budget, &sharers))?;
        Some(budget.name.clone())
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;
    use serde_json::json;
    use tenon_api::names::annotation::{SURGE, SURGING_FOR};

    use super::{Request::*, *};
    use crate::fixtures::{World, annotated, budget, pod};

    #[test]
    fn no_eviction_is_sent_that_a_budget_would_refuse_or_before_a_wanted_successor_is_ready() {
        let ready = || pod("p", 100, Some("a"));
        let mut unready = ready();
        unready.status.as_mut().unwrap().conditions = None;
        let mut only = annotated(ready(), SURGE, "true");
        only.metadata.labels = Some([("pod-template-hash".into(), "1".into())].into());
        only.metadata.owner_references.as_mut().unwrap()[0].name = "web-1".into();
        let mut surging = annotated(ready(), SURGING_FOR, "default/web");
        surging.metadata.owner_references = None;
        let web = json!({"metadata": {"name": "web", "namespace": "default"}, "spec": {"selector": {}, "template": {}}});
        let world = || World::running().with(serde_json::from_value::<Deployment>(web.clone()).unwrap());
        let cases = [
            (world().with(ready()), Some(Evict), false),
            (world().with(ready()).with(budget("one", 1)), Some(Evict), false),
            (world().with(ready()).with(budget("one", 0)), None, true),
            (world().with(unready).with(budget("one", 0)), Some(Evict), true),
            (world().with(ready()).with(budget("one", 1)).with(budget("two", 1)), None, true),
            (world().with(only), Some(BeginSurge), true),
            (world().with(surging), None, true),
        ];
        for (row, (world, request, is_held)) in cases.into_iter().enumerate() {
            let step = next(&world.index, world.index.pod("default/p").unwrap(), &Action::Evict);
            assert_eq!((step.request, step.obstacle.is_some()), (request, is_held), "row {row}");
        }
    }

    #[test]
    fn pods_that_share_a_claim_go_together_or_not_at_all() {
        let sharing = |name| {
            let mut pod = pod(name, 100, Some("a"));
            pod.spec.as_mut().unwrap().resource_claims =
                serde_json::from_value(json!([{"name": "gpu", "resourceClaimName": "shared"}])).unwrap();
            pod
        };
        let request = |allowed| {
            let world = World::running().with(sharing("p")).with(sharing("q")).with(budget("one", allowed));
            next(&world.index, world.index.pod("default/p").unwrap(), &Action::Evict).request
        };
        assert_eq!([1, 2].map(request), [None, Some(Evict)]);
    }
}
