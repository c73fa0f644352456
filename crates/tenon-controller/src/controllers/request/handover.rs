//! Which booked node each pod of a request goes to. Left to itself, the scheduler would spread the small pods over
//! the room of the large ones.

use std::{collections::HashMap, sync::Arc};

use tenon_api::{Booking, NodeClaim};
use tenon_planner::{Pod, gang::Gang};

/// The pods that may not enter any booked node yet, each with the UID of the claim that has its place. The places
/// that are taken follow from the pods' tolerations, so nothing else is stored.
pub fn admissions<'a>(
    gang: &Gang,
    booked: impl Iterator<Item = (&'a NodeClaim, &'a Booking)>,
    pods: &[Arc<Pod>],
) -> Vec<(Arc<Pod>, String)> {
    let tainted = booked.filter(|(_, booking)| booking.is_tainted);
    let mut free: Vec<_> = tainted.map(|(claim, booking)| (claim.uid(), booking.pods.clone())).collect();
    let places: HashMap<_, _> = free.iter().enumerate().map(|(at, (uid, _))| (*uid, at)).collect();
    let take = |free: &mut Vec<usize>, sets: &[usize]| {
        let set = sets.iter().find(|set| free.get(**set).is_some_and(|pods| *pods > 0));
        set.map(|set| free[*set] -= 1).is_some()
    };
    let mut waiting = Vec::new();
    for pod in pods {
        match pod.reservations.iter().find_map(|uid| places.get(uid.as_str())) {
            Some(at) => _ = take(&mut free[*at].1, &sets_of(gang, pod)),
            None => waiting.extend(pod.node.is_none().then_some(pod)),
        }
    }
    let admit = |pod: &Arc<Pod>| {
        let sets = sets_of(gang, pod);
        free.iter_mut().find_map(|(uid, free)| take(free, &sets).then(|| (pod.clone(), (*uid).to_owned())))
    };
    waiting.into_iter().filter_map(admit).collect()
}

/// The sets that a pod is most like. No pod says which it is of, and Kueue adds labels and selectors to a template's.
fn sets_of(gang: &Gang, pod: &Pod) -> Vec<usize> {
    let likeness = |(model, _): &(Pod, usize)| {
        let (model, own) = (&model.shape, &pod.shape);
        (
            model.requests == own.requests,
            model.resource_claims == own.resource_claims,
            model.node_selector.iter().all(|it| own.node_selector.contains(it)),
            model.labels.iter().all(|(key, value)| own.labels.get(key) == Some(value)),
        )
    };
    let best = gang.sets.iter().map(likeness).max();
    (0..gang.sets.len()).filter(|set| Some(likeness(&gang.sets[*set])) == best).collect()
}
