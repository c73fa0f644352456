//! A DaemonSet's pod can come after the lift: the reservation kept it out, or its controller lags in a
//! burst. If a pod that was not planned for the node took its room first, that pod is evicted.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use tenon_api::{
    NodeClaim,
    names::{condition, taint},
};
use tenon_planner::Pod;

use crate::{
    Context, Result, clock,
    index::{Index, NodeInfo},
};

/// The race is over in moments. A pod that is older than this next to the DaemonSet's did not take part.
const RACE: Duration = Duration::from_secs(30);
/// Lets the watch show the eviction, and paces the attempts that a budget refuses.
const SETTLE: Duration = Duration::from_secs(2);

/// A successor can take the room again. If that goes on, room is not what the DaemonSet's pod lacks.
const MOST_ROUNDS: usize = 3;

/// For each stranded DaemonSet pod, the first pod of each round of evictions, all by UID.
#[derive(Default)]
pub struct Rounds(HashMap<String, Vec<String>>);

impl Rounds {
    pub fn forget_placed(&mut self, index: &Index) {
        self.0.retain(|uid, _| index.stranded_daemons().any(|(daemon, _)| daemon.uid == *uid));
    }

    /// An eviction that a budget refused is still the same round.
    pub fn allows(&mut self, daemon: &str, intruder: &str) -> bool {
        let rounds = self.0.entry(daemon.to_owned()).or_default();
        if rounds.len() < MOST_ROUNDS && !rounds.iter().any(|known| known == intruder) {
            rounds.push(intruder.to_owned());
        }
        rounds.iter().any(|known| known == intruder)
    }
}

/// The fewest unplanned pods, largest first, whose room the DaemonSet's pod needs. Empty if they would not do.
/// `window` is how long after initialization the reservation can have been lifted.
pub fn intruders(
    index: &Index,
    claim: &NodeClaim,
    node: &NodeInfo,
    daemon: &Pod,
    window: Duration,
) -> Vec<Arc<Pod>> {
    let is_planned = |pod: &Pod| pod.reservations.iter().any(|uid| uid == claim.uid());
    let pods = || index.pods_on(&node.name).filter(|pod| pod.deleted_at.is_none());
    // A DaemonSet that comes later, or grows, is for the drift controller.
    let initialized = claim.conditions().true_since(condition::INITIALIZED);
    let is_new = initialized.is_some_and(|since| clock::left(since, window).is_some());
    if !is_new
        || node.do_not_disrupt
        || node.has_taint(taint::RESERVED)
        || index.is_leaving(claim)
        || !pods().any(|pod| is_planned(pod))
    {
        return Vec::new();
    }
    let mut room = node.allocatable.clone();
    pods().for_each(|pod| room -= &pod.shape.requests);

    let raced = |pod: &Pod| {
        pod.started_at.is_none_or(|started| Some(clock::after(started, RACE)) >= daemon.created_at)
    };
    let now = tenon_runtime::now();
    let movable =
        |pod: &&Arc<Pod>| pod.is_reschedulable() && pod.shape.owner.is_some() && !pod.is_protected(now);
    let mut candidates: Vec<_> = pods()
        .filter(movable)
        .filter(|pod| !is_planned(pod) && raced(pod) && pod.shape.priority <= daemon.shape.priority)
        .collect();
    candidates.sort_by_key(|pod| Reverse((pod.shape.requests.cpu, pod.shape.requests.memory)));

    let mut chosen = Vec::new();
    for pod in candidates {
        if daemon.shape.requests.fits_in(&room) {
            break;
        }
        room += &pod.shape.requests;
        chosen.push(pod.clone());
    }
    if daemon.shape.requests.fits_in(&room) { chosen } else { Vec::new() }
}

pub async fn make_room(context: &Context, daemon: &Pod, intruders: &[Arc<Pod>]) -> Result<()> {
    for pod in intruders {
        match context.evict(pod).await {
            Ok(false) => {}
            Ok(true) => context.events.normal(
                pod,
                "Evicted",
                format!("Evicted pod: it took the room planned for {}", daemon.id()),
            ),
            Err(error) if error.code() == Some(429) => {}
            Err(error) => return Err(error),
        }
    }
    tokio::time::sleep(SETTLE).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evictions_that_do_not_help_come_to_an_end() {
        let mut rounds = Rounds::default();
        let allowed = ["a", "a", "b", "c", "c", "d", "e"].map(|intruder| rounds.allows("agent", intruder));
        assert_eq!(allowed, [true, true, true, true, true, false, false]);
        assert!(rounds.allows("another agent", "d"));
    }
}
