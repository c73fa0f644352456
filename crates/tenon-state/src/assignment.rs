//! Which pods each claim is being kept for. All of it follows from the claims' plan records, so a
//! restart changes nothing.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use tenon_api::{NodeClaim, PlanRecord, names::condition, time};
use tenon_planner::{Pod, Room};

use crate::index::Index;

/// A pod that has not bound this long after its node was ready is not going to. kube-scheduler's back-off is
/// ten seconds at most.
pub const BINDING_TIMEOUT: Duration = Duration::from_secs(15);

/// Whether a pod is still unschedulable `timeout` after both it and a ready node existed.
pub fn has_waited(pod: &Pod, ready_since: Timestamp, timeout: Duration, now: Timestamp) -> bool {
    let since = pod.created_at.map_or(ready_since, |created| created.max(ready_since));
    pod.node.is_none() && pod.unschedulable && time::after(since, timeout) <= now
}

#[derive(Debug, Default)]
pub struct Assignments {
    /// By claim: unbound pods, and pods of leaving nodes that stand in for their successors.
    pub by_claim: BTreeMap<String, Vec<Arc<Pod>>>,
    /// The UIDs of all those pods.
    pub pods: HashSet<String>,
    /// The claims that expect successors which do not exist yet.
    pub incomplete: HashSet<String>,
}

/// One claim's pods while they are gathered.
struct ClaimPods<'a> {
    claim: &'a NodeClaim,
    plan: &'a PlanRecord,
    /// Successors still to be found, by key.
    missing: BTreeMap<&'a str, usize>,
    /// Known once the node is initialized. Pods beyond it go back to the planner at once.
    room: Option<Room>,
    pods: Vec<Arc<Pod>>,
    now: Timestamp,
}

impl ClaimPods<'_> {
    fn take(&mut self, pod: &Arc<Pod>, taken: &mut HashSet<String>) -> bool {
        // A pod that the scheduler will not put here goes back to the planner, which sees where the others went.
        let initialized = self.claim.conditions().true_since(condition::INITIALIZED);
        if taken.contains(&pod.uid)
            || initialized.is_some_and(|since| has_waited(pod, since, BINDING_TIMEOUT, self.now))
            || self.room.as_mut().is_some_and(|room| !room.take(pod))
        {
            return false;
        }

        self.pods.push(pod.clone());
        taken.insert(pod.uid.clone())
    }

    fn take_successors<'p>(&mut self, pods: impl Iterator<Item = &'p Arc<Pod>>, taken: &mut HashSet<String>) {
        if self.missing.is_empty() {
            return;
        }
        for pod in pods {
            let key = pod.successor_key();
            if self.missing.contains_key(key.as_str()) && self.take(&pod.as_successor(), taken) {
                self.count_successor(&key);
            }
        }
    }

    fn count_successor(&mut self, key: &str) {
        match self.missing.get_mut(key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.missing.remove(key)),
        }
    }
}

impl Assignments {
    pub fn of(index: &Index, now: Timestamp) -> Assignments {
        let staying = index.claims_with_assigned_pods().filter(|(claim, _)| !index.phase(claim).is_leaving());
        let mut claims: Vec<_> = staying.map(|(claim, plan)| Self::begin(index, claim, plan, now)).collect();
        if claims.is_empty() {
            return Self::default();
        }
        let unbound =
            || index.unbound_pods().filter(|pod| pod.is_reschedulable() && pod.deleted_at.is_none());
        let by_uid: HashMap<&str, &Arc<Pod>> = unbound().map(|pod| (pod.uid.as_str(), pod)).collect();
        let mut taken = HashSet::new();

        for claim_pods in &mut claims {
            for pod in claim_pods.plan.pods.iter().filter_map(|uid| by_uid.get(uid.as_str())) {
                claim_pods.take(pod, &mut taken);
            }
        }
        // A successor that tolerates a claim's reservation stays with that claim.
        for claim_pods in &mut claims {
            let uid = claim_pods.claim.uid();
            claim_pods.take_successors(
                unbound().filter(|pod| pod.reservations.iter().any(|r| r == uid)),
                &mut taken,
            );
        }
        for claim_pods in &mut claims {
            claim_pods.take_successors(unbound(), &mut taken);
            let replaced = claim_pods.plan.replaces.iter().filter_map(|name| index.claim(name));
            let leaving = replaced
                .filter(|claim| index.phase(claim).is_leaving())
                .filter_map(|claim| index.node_of(claim));
            let predecessors =
                leaving.flat_map(|node| index.pods_on(&node.name)).filter(|pod| pod.is_reschedulable());
            claim_pods.take_successors(predecessors, &mut taken);
        }
        let incomplete = claims.iter().filter(|found| !found.missing.is_empty());
        let incomplete = incomplete.map(|found| found.claim.name().to_owned()).collect();
        let by_claim = claims.into_iter().map(|found| (found.claim.name().to_owned(), found.pods)).collect();
        Self { by_claim, pods: taken, incomplete }
    }

    fn begin<'a>(index: &Index, claim: &'a NodeClaim, plan: &'a PlanRecord, now: Timestamp) -> ClaimPods<'a> {
        let missing = plan.expects.iter().map(|(key, count)| (key.as_str(), *count)).collect();
        let mut claim_pods = ClaimPods { claim, plan, missing, room: None, pods: Vec::new(), now };
        if let Some(node) = index.node_of(claim) {
            for pod in index.pods_on(&node.name) {
                if !claim_pods.missing.is_empty() && !plan.pods.contains(&pod.uid) {
                    claim_pods.count_successor(&pod.successor_key());
                }
            }
            claim_pods.room = claim.conditions().is_true(condition::INITIALIZED).then(|| index.room_on(node));
        }
        claim_pods
    }
}
