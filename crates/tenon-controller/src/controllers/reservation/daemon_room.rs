//! Makes room for a DaemonSet's pod on a new node.
//!
//! That pod can come after the reservation has ended: the taint kept it out, or its controller lags in a burst. If
//! a pod that was not planned for the node has taken its room by then, that pod is evicted.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    NodeClaim,
    names::{condition, taint},
    time,
};
use tenon_planner::{Pod, Room};
use tenon_state::{Index, NodeInfo};

/// A pod that started this long before the DaemonSet's pod was created did not race it for the room.
const RACE: Duration = Duration::from_secs(30);

/// A successor can take the room again. If that goes on, room is not what the DaemonSet's pod lacks.
const MOST_ROUNDS: usize = 3;

/// For each unschedulable DaemonSet pod, the first pod of each round of evictions, all by UID.
#[derive(Default)]
pub struct EvictionRounds(HashMap<String, Vec<String>>);

impl EvictionRounds {
    pub fn forget_scheduled(&mut self, index: &Index) {
        self.0.retain(|uid, _| index.unschedulable_daemon_pods().any(|(daemon, _)| daemon.uid == *uid));
    }

    /// An eviction that a budget refused is still the same round.
    pub fn allows(&mut self, daemon: &str, first_pod: &str) -> bool {
        let rounds = self.0.entry(daemon.to_owned()).or_default();
        if rounds.len() < MOST_ROUNDS && !rounds.iter().any(|known| known == first_pod) {
            rounds.push(first_pod.to_owned());
        }
        rounds.iter().any(|known| known == first_pod)
    }
}

/// The fewest unplanned pods, largest first, whose room the DaemonSet's pod needs. Empty if they would not do.
/// `window` is how long after initialization the reservation can have been lifted.
pub fn pods_to_evict(
    index: &Index,
    claim: &NodeClaim,
    node: &NodeInfo,
    daemon: &Pod,
    window: Duration,
    now: Timestamp,
) -> Vec<Arc<Pod>> {
    let is_planned = |pod: &Pod| pod.reservations.iter().any(|uid| uid == claim.uid());
    let pods = || index.pods_on(&node.name).filter(|pod| pod.deleted_at.is_none());
    // A DaemonSet that comes later, or grows, is for the drift controller.
    let initialized = claim.conditions().true_since(condition::INITIALIZED);
    let is_new = initialized.is_some_and(|since| time::left(since, window, now).is_some());
    if !is_new
        || node.do_not_disrupt
        || node.has_taint(taint::RESERVED)
        || index.phase(claim).is_leaving()
        || !pods().any(|pod| is_planned(pod))
    {
        return Vec::new();
    }
    let mut room = Room::new(&node.allocatable, pods());

    let raced = |pod: &Pod| {
        pod.started_at.is_none_or(|started| Some(time::after(started, RACE)) >= daemon.created_at)
    };

    let movable =
        |pod: &&Arc<Pod>| pod.is_reschedulable() && pod.shape.owner.is_some() && !pod.is_protected(now);
    let mut candidates: Vec<_> = pods()
        .filter(movable)
        .filter(|pod| !is_planned(pod) && raced(pod) && pod.shape.priority <= daemon.shape.priority)
        .collect();
    candidates.sort_by_key(|pod| Reverse((pod.shape.requests.cpu, pod.shape.requests.memory)));

    let mut chosen = Vec::new();
    for pod in candidates {
        if room.fits(daemon) {
            break;
        }
        room.release(pod);
        chosen.push(pod.clone());
    }
    if room.fits(daemon) { chosen } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evictions_that_do_not_help_come_to_an_end() {
        let mut rounds = EvictionRounds::default();
        let allowed = ["a", "a", "b", "c", "c", "d", "e"].map(|first_pod| rounds.allows("agent", first_pod));
        assert_eq!(allowed, [true, true, true, true, true, false, false]);
        assert!(rounds.allows("another agent", "d"));
    }
}
