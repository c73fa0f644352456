//! Why each pod waits and each drifted node stays, and how often that may be written.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    Held, NodeClaim, Pause, WaitReason,
    names::condition::{DRIFTED, INITIALIZED, LAUNCHED, REGISTERED},
    time,
};
use tenon_planner::Pod;
use tenon_runtime::{Blocked, Write, WriteGate};
use tenon_state::{Assignments, SnapshotInputs};
use tokio::time::Instant;

use crate::cluster::Cluster;

/// An ordinary start or replacement is published only after this long, so that most cause no write.
const ORDINARY_WAIT: Duration = Duration::from_secs(30);
/// The status is written at once up to [`BURST`] times, and then once in this time.
const SPACING: Duration = Duration::from_secs(20);
const BURST: u32 = 10;

fn is_long(since: Option<Timestamp>, now: Timestamp) -> bool {
    since.is_some_and(|since| time::left(since, ORDINARY_WAIT, now).is_none())
}

pub fn waiting_pods(cluster: &Cluster, gate: &WriteGate, now: Timestamp) -> Vec<Held<WaitReason>> {
    let (index, no_labels) = (cluster.index(), Default::default());
    let pods: Vec<_> = index.unbound_pods().filter(|pod| pod.is_provisionable()).collect();
    if pods.is_empty() {
        return Vec::new();
    }
    let blocked = gate.check(Write::Claim).err().map(|blocked| {
        (
            if blocked == Blocked::Paused { WaitReason::Paused } else { WaitReason::WatchFailing },
            blocked.to_string(),
        )
    });
    let assignments = Assignments::of(&index, now);
    let claims = assignments.by_claim.iter().filter_map(|(name, pods)| Some((index.claim(name)?, pods)));
    let starts: Vec<_> = claims.map(|(claim, pods)| (start_of(cluster, claim, now), pods)).collect();
    let assigned: HashMap<_, _> =
        starts.iter().flat_map(|(start, pods)| pods.iter().map(move |pod| (&pod.uid, start))).collect();
    let found = cluster.findings.waiting.lock();
    let reason_of = |pod: &Pod| {
        let namespace = index.namespace_labels(&pod.shape.namespace).unwrap_or(&no_labels);
        if pod.shape.shuns_pools() || !cluster.is_in_scope(pod, namespace) {
            return (WaitReason::OutOfScope, "it is outside Tenon's pod scope, or rules out every NodePool");
        }
        if let Some(request) = index.requests().holding(pod).filter(|_| blocked.is_none()) {
            return (WaitReason::ProvisioningRequest, request.why_pods_wait());
        }
        let known = blocked
            .as_ref()
            .or(assigned.get(&pod.uid).copied())
            .map(|(reason, text)| (*reason, text.as_str()));
        known.or_else(|| found.get(pod)).unwrap_or((WaitReason::Planning, "Tenon is planning a node for it"))
    };
    let entries = pods.into_iter().filter_map(|pod| {
        let (reason, message) = reason_of(pod);
        (reason < WaitReason::HasRoom || is_long(pod.created_at, now))
            .then(|| (reason, pod.workload(), pod.name.as_str(), message))
    });
    Held::group(entries.collect())
}

/// What the pods that are assigned to a claim wait for.
fn start_of(cluster: &Cluster, claim: &NodeClaim, now: Timestamp) -> (WaitReason, String) {
    let brake = cluster.pool_of(claim).map(|pool| cluster.brake(&pool, now));
    if let Some((pool, failure)) =
        claim.pool().zip(brake.as_ref().and_then(|brake| brake.recent_failure(now)))
    {
        return (
            WaitReason::LaunchesFailing,
            format!("NodePool {pool} is trying again, after a launch failed: {failure}"),
        );
    }
    let step = [LAUNCHED, REGISTERED, INITIALIZED].into_iter().find(|step| !claim.conditions().is_true(step));
    let state = step.map_or("waits for kube-scheduler to bind its pods".to_owned(), |step| {
        let detail = claim.conditions().get(step).map_or("", |condition| &condition.message);
        format!("is not {step} yet{}{detail}", if detail.is_empty() { "" } else { ": " })
    });
    (WaitReason::Starting, format!("NodeClaim {} {state}", claim.name()))
}

pub fn kept_nodes(cluster: &Cluster, gate: &WriteGate, now: Timestamp) -> Vec<Held<String>> {
    let (index, found) = (cluster.index(), cluster.findings.kept.lock());
    let code = if gate.pause() == Pause::Off { "WatchFailing" } else { "Paused" };
    let blocked = gate.check(Write::Removal).err().map(|blocked| (code, blocked.to_string()));
    let planning = ("Planning", "Tenon is planning its replacement".to_owned());
    let is_kept = |claim: &NodeClaim| {
        is_long(claim.conditions().true_since(DRIFTED), now) && !index.phase(claim).is_leaving()
    };
    let entries = cluster.ownership.claims(&index).filter(|claim| is_kept(claim)).filter_map(|claim| {
        let name = index.node_of(claim).map_or(claim.name(), |node| &node.name);
        let (code, message) = blocked.as_ref().or(found.get(name)).unwrap_or(&planning);
        Some(((*code).to_owned(), claim.pool()?.to_owned(), name, message.as_str()))
    });
    Held::group(entries.collect())
}

/// A token bucket, kept as the time at which it is full again.
#[derive(Default)]
pub struct Pace(Option<Instant>);

impl Pace {
    pub fn take(&mut self, now: Instant) -> bool {
        let refilled_at = self.0.map_or(now, |at| at.max(now)) + SPACING;
        let is_allowed = refilled_at <= now + SPACING * BURST;
        if is_allowed {
            self.0 = Some(refilled_at);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_that_never_rests_is_written_at_once_at_first_and_under_60_times_a_quarter_hour() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let written: Vec<_> =
            (0..900).filter(|second| pace.take(start + Duration::from_secs(*second))).collect();
        assert_eq!((written[9], written.len()), (9, 54));
    }
}
