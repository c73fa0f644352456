//! What a class's nodes show about its images, and what becomes of its canaries.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    ClaimPhase, HaltReason, ImageState, NodeClaim,
    names::{SPOT, condition, label},
    time,
};
use tenon_cloud::ClassImages;
use tenon_planner::drift::reason::IMAGE_CANARY;
use tenon_state::Index;

/// A canary has failed once its kubelet has said for this long that it is not Ready.
const LONGEST_NOT_READY: Duration = Duration::from_mins(1);
/// Longer than it takes to notice that a silent node's VM was deleted, which is no fault of the image.
const LONGEST_SILENCE: Duration = Duration::from_mins(5);
/// A drain that a pod holds up must not keep a verdict open for ever, and neither must a canary that gets no pod.
const LONGEST_WAIT: Duration = Duration::from_mins(15);
/// A chosen node that no command has taken after this long is given up, so that another can be chosen.
const LONGEST_CHOICE: Duration = Duration::from_mins(1);

#[derive(Debug, PartialEq)]
pub enum Health {
    /// It runs Ready pods, and the workloads that moved to it are whole again.
    Working,
    Unknown,
    /// Its node is down, so nothing is lost with it.
    Down(String),
    BreaksPods(String),
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Its image has a verdict, so it is an ordinary node, which drifts if that was bad.
    EndCanary,
    /// No budget would ever admit it: a node that is not Ready uses one up by itself.
    RemoveCanary,
    /// Take back the condition with which it was to make way for a canary.
    Unchoose,
}

fn has_lasted(since: Option<Timestamp>, time: Duration, now: Timestamp) -> bool {
    since.is_some_and(|since| time::left(since, time, now).is_none())
}

pub fn health(index: &Index, claim: &NodeClaim, now: Timestamp) -> Health {
    let Some(node) = index.node_of(claim).filter(|_| index.phase(claim) == ClaimPhase::Running) else {
        return Health::Unknown;
    };
    if let Some(ready) = node.conditions.iter().find(|it| it.kind == "Ready" && it.status != "True") {
        let limit = match ready.status.as_str() {
            "False" => LONGEST_NOT_READY,
            _ if claim.label(label::CAPACITY_TYPE) == Some(SPOT) => return Health::Unknown,
            _ => LONGEST_SILENCE,
        };
        let message = format!("Node {} has Ready={} ({})", node.name, ready.status, ready.reason);
        return if has_lasted(ready.since, limit, now) { Health::Down(message) } else { Health::Unknown };
    }
    let replaced = if claim.is_image_canary() { claim.plan().replaces } else { Vec::new() };
    for old in &replaced {
        for record in index.pools().map(|pool| pool.rollout().or_default()) {
            let halt = record
                .halt(now)
                .filter(|it| it.fault == HaltReason::PodsNotReady && it.message.ends_with(old));
            if let Some(halt) = halt {
                return Health::BreaksPods(halt.message.clone());
            }
            if record.moves.get(old).is_some_and(|it| !has_lasted(Some(it.since), LONGEST_WAIT, now)) {
                return Health::Unknown;
            }
        }
    }
    let has_ready_pod = index.pods_on(&node.name).any(|pod| pod.ready && pod.is_reschedulable());
    if has_ready_pod { Health::Working } else { Health::Unknown }
}

fn chosen_since(claim: &NodeClaim) -> Option<Timestamp> {
    let drifted = claim.conditions().holding(condition::DRIFTED);
    drifted.filter(|it| it.reason == IMAGE_CANARY).map(|it| it.last_transition_time)
}

pub fn next(index: &Index, images: &ClassImages, claim: &NodeClaim, now: Timestamp) -> Option<Step> {
    let phase = index.phase(claim);
    let since = chosen_since(claim).filter(|_| !phase.is_leaving());
    if since.is_some() && (!images.has_candidate() || has_lasted(since, LONGEST_CHOICE, now)) {
        return Some(Step::Unchoose);
    }
    let is_protected = index.node_of(claim).is_some_and(|node| node.do_not_disrupt);
    match claim.image_id().map(|id| images.state_of(id)) {
        _ if !claim.is_image_canary() || phase.is_leaving() => None,
        None | Some(Some(ImageState::Candidate)) => None,
        Some(Some(ImageState::Failed))
            if !is_protected && matches!(health(index, claim, now), Health::Down(_)) =>
        {
            Some(Step::RemoveCanary)
        }
        Some(_) => Some(Step::EndCanary),
    }
}

/// Whether a canary is on its way, or may still give a verdict.
pub fn has_canary(index: &Index, claims: &[Arc<NodeClaim>], now: Timestamp) -> bool {
    claims.iter().any(|claim| {
        let is_idle = || {
            has_lasted(claim.conditions().true_since(condition::INITIALIZED), LONGEST_WAIT, now)
                && health(index, claim, now) != Health::Working
        };
        !index.phase(claim).is_deleted()
            && (chosen_since(claim).is_some() || (claim.is_image_canary() && !is_idle()))
    })
}
