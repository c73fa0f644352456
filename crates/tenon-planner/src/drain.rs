//! What a drain does with each pod of a node at one moment.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::time;

use crate::{Pod, bulk};

/// As in Karpenter, a pod that outlives its grace period by a minute is stuck, and is waited for no longer.
const STUCK_AFTER: Duration = Duration::from_secs(60);

/// Pods under an eighth of the largest share the last wave.
const WAVES: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Evict,
    /// The node's deadline is one grace period away: delete the pod, with this much time to stop.
    Delete(Duration),
    /// It has the annotation `karpenter.sh/do-not-disrupt`.
    Protected,
    /// It is stopping, or an earlier tier is not done.
    Wait,
}

/// Whether a pod tolerates the disruption taint, and was created after its node's drain `began`. The scheduler
/// favours an emptying node, so each eviction of such a pod would bring another. It is evicted last of all.
pub fn arrived_during_drain(pod: &Pod, began: Timestamp) -> bool {
    !pod.shape.belongs_to_node() && pod.shape.tolerates_disruption() && pod.created_at >= Some(began)
}

/// The pods that the drain still waits for. Empty means that only those that [`arrived_during_drain`] are left.
pub fn actions(
    pods: Vec<Arc<Pod>>,
    began: Timestamp,
    deadline: Option<Timestamp>,
    now: Timestamp,
) -> Vec<(Arc<Pod>, Action)> {
    let is_left_alone = |pod: &Pod| {
        pod.shape.outlasts_drain()
            || (arrived_during_drain(pod, began) && !pod.is_protected(now))
            || pod.deleted_at.is_some_and(|end| time::after(end, STUCK_AFTER) <= now)
    };
    // Workloads go before the DaemonSets and critical pods that they depend on.
    let tier = |pod: &Pod| {
        (pod.shape.critical, pod.shape.is_owned_by("DaemonSet"), pod.shape.tolerates_disruption())
    };
    let pods: Vec<_> = pods.into_iter().filter(|pod| !is_left_alone(pod)).collect();
    let current_tier = pods.iter().map(|pod| tier(pod)).min();

    let action = |pod: &Pod| {
        let is_due = deadline.filter(|deadline| *deadline <= time::after(now, pod.shape.grace_period));
        // A pod that already ends by the deadline, or at once, cannot be hurried.
        let can_hurry = |deadline: &Timestamp| {
            pod.deleted_at.is_none_or(|end| end > time::after((*deadline).max(now), Duration::from_secs(2)))
        };
        match is_due.filter(can_hurry) {
            Some(deadline) => {
                Action::Delete(Duration::try_from(deadline.duration_since(now)).unwrap_or_default())
            }
            None if pod.is_protected(now) => Action::Protected,
            None if pod.deleted_at.is_none() && Some(tier(pod)) == current_tier => Action::Evict,
            None => Action::Wait,
        }
    };
    pods.into_iter().map(|pod| (action(&pod), pod)).map(|(action, pod)| (pod, action)).collect()
}

/// Splits the actions into waves, each of pods about half as large as those before. kube-scheduler spreads small pods
/// over all nodes, so a large pod that came after them would often find no room, and have a node bought for it.
pub fn largest_first(actions: Vec<(Arc<Pod>, Action)>) -> Vec<Vec<(Arc<Pod>, Action)>> {
    let size =
        |(pod, action): &(Arc<Pod>, Action)| (*action == Action::Evict).then(|| bulk(&pod.shape.requests));
    let largest = actions.iter().filter_map(size).fold(0.0, f64::max);
    let mut waves: [Vec<_>; WAVES] = Default::default();
    for entry in actions {
        let halvings = size(&entry).map_or(0, |size| (largest / size).log2() as usize);
        waves[halvings.min(WAVES - 1)].push(entry);
    }
    waves.into_iter().filter(|wave| !wave.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use tenon_api::Toleration;

    use super::{Action::*, *};
    use crate::pod::{Owner, PodShape, Protection};

    fn pod(change: impl FnOnce(&mut PodShape)) -> Pod {
        let mut shape = PodShape { grace_period: Duration::from_secs(30), ..PodShape::default() };
        change(&mut shape);
        Pod { shape: Arc::new(shape), ..Pod::default() }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn decide(pods: &[&Pod], deadline: Option<i64>, now: i64) -> Vec<Action> {
        let pods = pods.iter().map(|pod| Arc::new(Pod::clone(pod))).collect();
        actions(pods, at(0), deadline.map(at), at(now)).into_iter().map(|(_, action)| action).collect()
    }

    #[test]
    fn each_tier_waits_until_the_one_before_is_gone() {
        let daemon = pod(|shape| shape.owner = Some(Owner { kind: "DaemonSet".into(), name: "d".into() }));
        let (critical, ordinary) = (pod(|shape| shape.critical = true), pod(|_| {}));
        let stopping = Pod { deleted_at: Some(at(30)), ..ordinary.clone() };
        assert_eq!(decide(&[&critical, &daemon, &ordinary], None, 0), [Wait, Wait, Evict]);
        assert_eq!(decide(&[&critical, &daemon, &stopping], None, 89), [Wait, Wait, Wait]);
        assert_eq!(decide(&[&critical, &daemon, &stopping], None, 90), [Wait, Evict]);
    }

    #[test]
    fn the_deadline_overrides_protection_and_leaves_the_pod_its_grace_period() {
        let protected = pod(|shape| shape.protection = Protection::Always);
        assert_eq!(decide(&[&protected], Some(100), 69), [Protected]);
        assert_eq!(decide(&[&protected], Some(100), 70), [Delete(Duration::from_secs(30))]);
        let stopping = |end| Pod { deleted_at: Some(at(end)), ..protected.clone() };
        assert_eq!(
            decide(&[&stopping(100), &stopping(500)], Some(100), 80),
            [Wait, Delete(Duration::from_secs(20))]
        );
    }

    #[test]
    fn a_pod_that_tolerates_the_drain_is_evicted_after_the_others_and_its_successor_is_not() {
        let tolerant = pod(|shape| shape.tolerations = vec![Toleration::default()]);
        assert_eq!(decide(&[&tolerant, &pod(|_| {})], None, 5), [Wait, Evict]);
        assert_eq!(decide(&[&tolerant], None, 5), [Evict]);

        let mut successor = Pod { created_at: Some(at(3)), ..tolerant };
        assert_eq!(decide(&[&successor], None, 5), []);
        Arc::make_mut(&mut successor.shape).protection = Protection::Always;
        assert_eq!(decide(&[&successor], None, 5), [Protected]);
        Arc::make_mut(&mut successor.shape).owner =
            Some(Owner { kind: "DaemonSet".into(), name: "d".into() });
        assert_eq!(decide(&[&successor], None, 5), []);
    }

    #[test]
    fn larger_pods_are_evicted_in_earlier_waves() {
        let entry = |cpu: i64| {
            let shape = PodShape { requests: tenon_api::Resources::new(cpu, 0, 1), ..PodShape::default() };
            (Arc::new(Pod { shape: Arc::new(shape), ..Pod::default() }), Action::Evict)
        };
        let waves = |cpus: &[i64]| {
            let waves = largest_first(cpus.iter().copied().map(entry).collect());
            Vec::from_iter(
                waves.iter().map(|wave| Vec::from_iter(wave.iter().map(|it| it.0.shape.requests.cpu))),
            )
        };
        assert_eq!(waves(&[100, 4000, 0, 1500, 3000]), [vec![4000, 3000], vec![1500], vec![100, 0]]);
        assert_eq!(waves(&[0, 0]), [[0, 0]]);
    }
}
