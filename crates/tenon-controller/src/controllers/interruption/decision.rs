//! What to do about a node's notice, and when.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{
    NodeClaim, Notice, NoticeKind,
    names::{annotation, condition::INITIALIZED, taint},
    time,
};
use tenon_runtime::Requeue;
use tenon_state::Index;

/// What a Preempt without a time is taken to have given: the least that Azure aims for.
const LEAST_NOTICE: Duration = Duration::from_secs(30);
/// Maintenance can be announced days ahead, and called off. Its node is replaced only this long before.
const LEAD: Duration = Duration::from_mins(30);
/// A drain begins this long before the event at the latest, or halfway through a shorter notice.
const DRAIN_TIME: Duration = Duration::from_mins(5);

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(Requeue),
    /// From this on, the node's pods are planned for.
    Mark(Notice),
    Taint,
    /// Delete the claim once its pods have room elsewhere.
    AwaitRoom(NoticeKind),
    Delete(NoticeKind),
    EndDrainBy(Timestamp),
    /// The event was called off. A drain that has begun goes on, without the deadline.
    Unmark,
}

pub fn next(index: &Index, claim: &NodeClaim, now: Timestamp) -> Step {
    let Some(node) = index.node_of(claim) else {
        // Marked, the claim would never count as having lost its Node.
        return if claim.is_interrupted() && claim.deleted_at().is_none() {
            Step::Unmark
        } else {
            Step::Wait(None)
        };
    };
    let pool = claim.pool().and_then(|name| index.pool(name));
    let matters = |(notice, _): &(Notice, _)| match notice.kind {
        NoticeKind::Preempt => true,
        NoticeKind::Freeze
            if !pool.is_some_and(|it| index.policies_of(it).any(|it| it.spec.drain_before_freeze)) =>
        {
            false
        }
        // Once maintenance has begun it is too late to move first, and the node may well come back.
        _ => {
            claim.conditions().is_true(INITIALIZED)
                && (claim.deleted_at().is_some() || notice.at.is_some_and(|at| at > now))
        }
    };
    let marked = claim.annotation(annotation::INTERRUPTED);
    let Some((notice, since)) = node.notice.filter(matters) else {
        let is_final = claim.deleted_at().is_some()
            && (marked == Some("Preempt") || claim.termination_deadline().is_some_and(|at| at <= now));
        return if marked.is_some() && !is_final { Step::Unmark } else { Step::Wait(None) };
    };
    let (kind, since) = (notice.kind, since.unwrap_or(now));
    let deadline = notice.at.unwrap_or_else(|| time::after(since, LEAST_NOTICE));
    let left = time::until(deadline, now).unwrap_or_default();
    if marked != Some(&kind.to_string()) {
        let wait = left.checked_sub(LEAD).filter(|wait| !wait.is_zero() && marked.is_none());
        return wait.map_or(Step::Mark(notice), |wait| Step::Wait(Some(wait)));
    }
    let is_overdue = left <= DRAIN_TIME.min(time::until(deadline, since).unwrap_or_default() / 2);
    match claim.deleted_at() {
        Some(_) if claim.termination_deadline().is_some_and(|at| at <= deadline) => Step::Wait(None),
        Some(_) => Step::EndDrainBy(deadline),
        None if kind == NoticeKind::Preempt || is_overdue => Step::Delete(kind),
        None if !node.has_taint(taint::DISRUPTED) => Step::Taint,
        None => Step::AwaitRoom(kind),
    }
}
