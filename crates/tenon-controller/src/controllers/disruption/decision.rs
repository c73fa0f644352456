//! What a running command does next, given the planner's `progress` and the state of this process.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    ClaimPhase, LaunchHistory, NodeClaim, NodePool, Pause, RolloutRecord, Stored,
    names::{condition, taint},
    time,
};
use tenon_planner::disruption::{AbortReason, Progress};
use tenon_runtime::Blocked;
use tenon_state::{Index, rollout_copy};

use crate::{brake::CREATE_REFUSED, controllers::lifecycle::RECOVERY_GRACE, ownership::Ownership};

/// The controller's name in logs and metrics.
pub const NAME: &str = "disruption";

pub struct View {
    pub progress: Progress,
    /// Whether `progress` was worked out from direct reads, and not from the watches.
    pub is_confirmed: bool,
    /// When the command's present wait began. Time under a pause does not count.
    pub since: Timestamp,
    /// Whether its nodes have been tainted for `--disruption-settle`.
    pub has_settled: bool,
    /// What the write gate says of removals.
    pub removal: Result<(), Blocked>,
    /// See `WriteGate::stable_for`.
    pub stable_for: Duration,
    pub timeout: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Keep the admitted nodes tainted.
    Wait,
    /// The budgets now have room for the first queued node.
    Admit,
    /// Read again from the API server all that bears on the drain of this many nodes.
    Confirm(usize),
    Drain(usize),
    /// Give the nodes back.
    Abort(AbortReason),
}

pub fn next(view: View, now: Timestamp) -> Step {
    let is_overdue = time::left(view.since, view.timeout, now).is_none();
    match view.progress {
        Progress::Drain(count) if view.is_confirmed => Step::Drain(count),
        Progress::Drain(count) if view.has_settled && view.removal.is_ok() => Step::Confirm(count),
        _ if is_overdue && view.removal == Err(Blocked::Stale) => Step::Abort(AbortReason::Stuck {
            what: "a failing watch to recover".to_owned(),
            timeout: view.timeout,
        }),
        // Only this process can set a replacement's `Initialized`, and it has not had the time to.
        Progress::Abort(AbortReason::Late { .. }) if view.stable_for < RECOVERY_GRACE.min(view.timeout) => {
            Step::Wait
        }
        Progress::Abort(reason) => Step::Abort(reason),
        Progress::Admit => Step::Admit,
        Progress::Wait(_) | Progress::Drain(_) => Step::Wait,
    }
}

/// A command without replacements looks the same after a crash and after the API server refused its claim. The
/// pools' `histories` tell the two apart. A replacement need not be of the pool of the node that it replaces.
pub fn true_cause(
    reason: AbortReason,
    began: Timestamp,
    histories: impl IntoIterator<Item = LaunchHistory>,
) -> AbortReason {
    if reason != AbortReason::Interrupted {
        return reason;
    }
    let refused =
        histories.into_iter().find(|it| it.reason == CREATE_REFUSED && it.last_failure >= Some(began));
    refused.map_or(reason, |history| AbortReason::Refused(history.message))
}

/// The little of the index that says whether a pass has anything to do. It costs far less than a snapshot.
#[derive(Default, PartialEq)]
pub struct Summary {
    /// A command is running, or a rollout record needs attention.
    pub is_busy: bool,
    /// The claims that have a disruption's taint, condition or damaged record, and belong to no command.
    pub leftovers: Vec<String>,
    drifted: usize,
    leaving: usize,
    pools: Vec<PoolSummary>,
    pause: Pause,
}

#[derive(PartialEq)]
struct PoolSummary {
    generation: Option<i64>,
    revision: Option<String>,
    rollout: RolloutRecord,
    is_halted: bool,
}

impl Summary {
    pub fn of(
        index: &Index,
        ownership: &Ownership,
        revision: impl Fn(&NodePool) -> Option<String>,
        now: Timestamp,
    ) -> Self {
        let mut summary = Self { pause: index.pause(), ..Self::default() };
        for claim in ownership.claims(index) {
            let phase = index.phase(claim);
            summary.drifted += usize::from(claim.conditions().is_true(condition::DRIFTED));
            summary.leaving += usize::from(phase.is_leaving());
            let is_leftover = match claim.disruption() {
                _ if phase.is_deleted() => false,
                Stored::Valid(_) => {
                    summary.is_busy = true;
                    false
                }
                Stored::Unreadable(_) => true,
                Stored::Absent => shows_disruption(index, claim, phase),
            };
            summary.leftovers.extend(is_leftover.then(|| claim.name().to_owned()));
        }
        for pool in ownership.pools(index) {
            let rollout = pool.rollout().or_default();
            let needs_copy = rollout_copy::claim_to_copy_to(index, pool).is_some();
            let needs_restoring = !Arc::ptr_eq(pool, &rollout_copy::restored(index, pool));
            summary.is_busy |= rollout.is_watching() || needs_copy || needs_restoring;
            let (generation, is_halted) = (pool.metadata.generation, rollout.halt(now).is_some());
            summary.pools.push(PoolSummary { generation, revision: revision(pool), rollout, is_halted });
        }
        summary
    }
}

fn shows_disruption(index: &Index, claim: &NodeClaim, phase: ClaimPhase) -> bool {
    let is_tainted = index.node_of(claim).is_some_and(|node| node.has_taint(taint::DISRUPTED));
    !phase.is_leaving() && (is_tainted || claim.conditions().is_true(condition::DISRUPTION_REASON))
}

/// Kubernetes deletes the pods of a vanished Node after about a minute, and its VM's deletion comes before that.
const LONGEST_STRANDING: Duration = Duration::from_mins(5);

/// Whether a new pod was bound to a node that has since gone. It is in no snapshot and has no successor yet, so the
/// cluster seems to have more room than it does.
pub fn has_stranded_pod(index: &Index, now: Timestamp) -> bool {
    index.pods().any(|pod| {
        pod.created_at.is_some_and(|at| time::left(at, LONGEST_STRANDING, now).is_some())
            && pod.node.as_ref().is_some_and(|node| index.node(node).is_none())
            && pod.is_reschedulable()
    })
}

#[cfg(test)]
mod tests {
    use tenon_api::names::annotation::DISRUPTION;

    use super::*;
    use crate::fixtures::{World, annotated, at, claim_with, deleted, running_claim};

    const TIMEOUT: Duration = Duration::from_mins(10);

    #[test]
    fn a_pod_is_stranded_while_it_is_new_and_its_node_is_gone() {
        for (node, second, expected) in
            [(Some("gone"), 299, true), (Some("gone"), 300, false), (Some("a"), 1, false), (None, 1, false)]
        {
            let world = World::running().with(crate::fixtures::pod("web", 100, node));
            assert_eq!(has_stranded_pod(&world.index, at(second)), expected, "{node:?} {second}");
        }
    }

    fn view(progress: Progress) -> View {
        View {
            progress,
            is_confirmed: false,
            since: at(0),
            has_settled: true,
            removal: Ok(()),
            stable_for: TIMEOUT,
            timeout: TIMEOUT,
        }
    }

    #[test]
    fn a_drain_needs_a_settled_taint_an_open_gate_and_a_second_look() {
        let drain = || view(Progress::Drain(2));
        let late = || AbortReason::Late { replacement: "new".into(), timeout: TIMEOUT };
        let stuck = AbortReason::Stuck { what: "a failing watch to recover".into(), timeout: TIMEOUT };
        let cases = [
            (drain(), 1, Step::Confirm(2)),
            (View { is_confirmed: true, ..drain() }, 1, Step::Drain(2)),
            (View { has_settled: false, ..drain() }, 1, Step::Wait),
            (View { removal: Err(Blocked::Paused), ..drain() }, 600, Step::Wait),
            (View { removal: Err(Blocked::Stale), ..drain() }, 599, Step::Wait),
            (View { removal: Err(Blocked::Stale), ..drain() }, 600, Step::Abort(stuck)),
            (view(Progress::Admit), 1, Step::Admit),
            (view(Progress::Abort(late())), 601, Step::Abort(late())),
            (View { stable_for: Duration::from_secs(59), ..view(Progress::Abort(late())) }, 601, Step::Wait),
        ];
        for (row, (view, now, expected)) in cases.into_iter().enumerate() {
            assert_eq!(next(view, at(now)), expected, "row {row}");
        }
    }

    #[test]
    fn only_a_refusal_since_the_command_began_explains_a_missing_replacement() {
        let refused = AbortReason::Refused("no".into());
        let cases = [
            (CREATE_REFUSED, 1, refused),
            (CREATE_REFUSED, -1, AbortReason::Interrupted),
            ("LaunchFailed", 1, AbortReason::Interrupted),
        ];
        for (reason, second, expected) in cases {
            let history = LaunchHistory {
                reason: reason.into(),
                message: "no".into(),
                last_failure: Some(at(second)),
                ..LaunchHistory::default()
            };
            assert_eq!(true_cause(AbortReason::Interrupted, at(0), [history]), expected);
        }
    }

    #[test]
    fn signs_of_a_disruption_without_a_command_are_leftovers() {
        let record =
            serde_json::json!({"command": "c", "reason": "Empty", "since": at(0), "place": 0}).to_string();
        let cases = [
            (running_claim("a"), (false, 0)),
            (annotated(running_claim("a"), DISRUPTION, &record), (true, 0)),
            (annotated(running_claim("a"), DISRUPTION, "damaged"), (false, 1)),
            (deleted(annotated(running_claim("a"), DISRUPTION, "damaged")), (false, 0)),
            (claim_with("a", &[condition::DISRUPTION_REASON]), (false, 1)),
        ];
        for (row, (claim, expected)) in cases.into_iter().enumerate() {
            let world = World::running().with(claim);
            let summary = Summary::of(&world.index, &world.ownership, |_| None, at(1));
            assert_eq!((summary.is_busy, summary.leftovers.len()), expected, "row {row}");
        }
    }
}
