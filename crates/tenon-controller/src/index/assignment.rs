//! Which pods each claim is being kept for. All of it follows from the claims' plan records, so a
//! restart changes nothing.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use tenon_api::{NodeClaim, PlanRecord, Resources, names::condition};
use tenon_planner::Pod;

use super::Index;
use crate::clock;

/// How long a pod may wait beside an initialized node before it is plain that the plan has not held.
/// kube-scheduler tries a pod again within ten seconds.
pub const BINDING_PATIENCE: Duration = Duration::from_secs(15);

/// Whether the scheduler has had `patience` to put a pod on a node that is `ready_since` some time, and has not.
pub fn has_waited(pod: &Pod, ready_since: Timestamp, patience: Duration, now: Timestamp) -> bool {
    let since = pod.created_at.map_or(ready_since, |created| created.max(ready_since));
    pod.node.is_none() && pod.unschedulable && clock::after(since, patience) <= now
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
struct Gathering<'a> {
    claim: &'a NodeClaim,
    plan: &'a PlanRecord,
    /// Successors still to be found, by key.
    missing: BTreeMap<&'a str, usize>,
    /// Known once the node is initialized. Pods beyond it go back to the planner at once.
    room: Option<Resources>,
    pods: Vec<Arc<Pod>>,
    now: Timestamp,
}

impl Gathering<'_> {
    fn take(&mut self, pod: &Arc<Pod>, taken: &mut HashSet<String>) -> bool {
        // A pod that the scheduler will not put here goes back to the planner, which sees where the others went.
        let initialized = self.claim.conditions().true_since(condition::INITIALIZED);
        if taken.contains(&pod.uid)
            || initialized.is_some_and(|since| has_waited(pod, since, BINDING_PATIENCE, self.now))
            || self.room.as_ref().is_some_and(|room| !pod.shape.requests.fits_in(room))
        {
            return false;
        }
        if let Some(room) = &mut self.room {
            *room -= &pod.shape.requests;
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
                self.found(&key);
            }
        }
    }

    fn found(&mut self, key: &str) {
        match self.missing.get_mut(key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.missing.remove(key)),
        }
    }
}

impl Index {
    pub fn has_pods_to_move(&self, claim: &NodeClaim) -> bool {
        self.node_of(claim).is_some_and(|node| self.pods_on(&node.name).any(|pod| pod.is_reschedulable()))
    }

    pub fn assignments(&self, now: Timestamp) -> Assignments {
        let holding = self.holding_claims().filter(|(claim, _)| !self.is_leaving(claim));
        let mut gatherings: Vec<_> = holding.map(|(claim, plan)| self.gathering(claim, plan, now)).collect();
        if gatherings.is_empty() {
            return Assignments::default();
        }
        let unbound = || self.unbound_pods().filter(|pod| pod.is_reschedulable() && pod.deleted_at.is_none());
        let by_uid: HashMap<&str, &Arc<Pod>> = unbound().map(|pod| (pod.uid.as_str(), pod)).collect();
        let mut taken = HashSet::new();

        for gathering in &mut gatherings {
            for pod in gathering.plan.pods.iter().filter_map(|uid| by_uid.get(uid.as_str())) {
                gathering.take(pod, &mut taken);
            }
        }
        // A successor that tolerates a claim's reservation stays with that claim.
        for gathering in &mut gatherings {
            let uid = gathering.claim.uid();
            gathering.take_successors(
                unbound().filter(|pod| pod.reservations.iter().any(|r| r == uid)),
                &mut taken,
            );
        }
        for gathering in &mut gatherings {
            gathering.take_successors(unbound(), &mut taken);
            let replaced = gathering.plan.replaces.iter().filter_map(|name| self.claim(name));
            let leaving =
                replaced.filter(|claim| self.is_leaving(claim)).filter_map(|claim| self.node_of(claim));
            let predecessors =
                leaving.flat_map(|node| self.pods_on(&node.name)).filter(|pod| pod.is_reschedulable());
            gathering.take_successors(predecessors, &mut taken);
        }
        let incomplete = gatherings.iter().filter(|found| !found.missing.is_empty());
        let incomplete = incomplete.map(|found| found.claim.name().to_owned()).collect();
        let by_claim =
            gatherings.into_iter().map(|found| (found.claim.name().to_owned(), found.pods)).collect();
        Assignments { by_claim, pods: taken, incomplete }
    }

    fn gathering<'a>(&self, claim: &'a NodeClaim, plan: &'a PlanRecord, now: Timestamp) -> Gathering<'a> {
        let missing = plan.expects.iter().map(|(key, count)| (key.as_str(), *count)).collect();
        let mut gathering = Gathering { claim, plan, missing, room: None, pods: Vec::new(), now };
        if let Some(node) = self.node_of(claim) {
            let mut room = node.allocatable.clone();
            for pod in self.pods_on(&node.name) {
                room -= &pod.shape.requests;
                if !gathering.missing.is_empty() && !plan.pods.contains(&pod.uid) {
                    gathering.found(&pod.successor_key());
                }
            }
            gathering.room = claim.conditions().is_true(condition::INITIALIZED).then_some(room);
        }
        gathering
    }
}
