//! The order in which a deleted claim's node is removed: taint, drain, await volumes, delete the VM.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    ClaimPhase, Condition, NodeClaim, Status,
    names::condition::{DRAINED, INSTANCE_TERMINATING, REGISTERED, VOLUMES_DETACHED},
    text, time,
};
use tenon_runtime::Requeue;
use tenon_state::{Index, NodeInfo};

use crate::{settings::Settings, writer::has_finalizer};

/// The longest that a drain waits for provisioning to plan for its pods.
const PLANNING_TIMEOUT: Duration = Duration::from_secs(5);
const PLANNING_TIMEOUT_UNDER_NOTICE: Duration = Duration::from_secs(2);
const PLANNING_POLL: Duration = Duration::from_millis(100);
const SHORTEST_DELETION_POLL: Duration = Duration::from_secs(1);

pub struct View<'a> {
    pub index: &'a Index,
    pub claim: &'a NodeClaim,
    pub settings: &'a Settings,
    pub process_started_at: Timestamp,
    pub done: &'a Done,
}

/// The steps that this reconcile has taken, and what they found. Each reconcile starts with none, so a restart
/// loses nothing.
#[derive(Clone, Debug, Default)]
pub struct Done {
    pub node_read: bool,
    pub has_workload_pods: Option<bool>,
    pub node_tainted: bool,
    pub is_vm_gone: Option<bool>,
    pub drain: Option<Drain>,
    pub drain_reported: bool,
    pub late_pods_evicted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Drain {
    Over,
    /// `cause` names no count, so that it changes rarely.
    Waiting {
        cause: String,
        recheck: Duration,
    },
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(Requeue),
    /// Someone has deleted the claim's Node.
    DeleteClaim,
    /// The watch may not have shown the Node join, or turn Ready.
    ReadNode,
    /// Pods that tolerate every taint can run on a node that is not registered yet.
    ReadPods(Arc<NodeInfo>),
    TaintNode(Arc<NodeInfo>),
    /// Without a VM, no kubelet is left to stop the pods or unmount their volumes.
    CheckVm(Arc<NodeInfo>),
    Drain(Arc<NodeInfo>),
    /// Set these conditions, and go on unless there is a wait.
    Report {
        node: Arc<NodeInfo>,
        conditions: Vec<Condition>,
        wait: Requeue,
    },
    /// Evict the pods that came to the node during its drain.
    EvictLatePods(Arc<NodeInfo>),
    DeleteVm,
}

pub fn next(view: &View, now: Timestamp) -> Step {
    let View { index, claim, done, .. } = *view;
    let node = index.node_of(claim).cloned();
    match index.phase(claim) {
        ClaimPhase::NodeDeleted => return Step::DeleteClaim,
        ClaimPhase::DeletingVm if has_finalizer(claim) => return Step::DeleteVm,
        ClaimPhase::Draining if has_finalizer(claim) => {}
        _ => return Step::Wait(None),
    }
    if !done.node_read && node.as_ref().is_none_or(|node| node.deleted_at.is_none()) {
        return Step::ReadNode;
    }
    let Some(node) = node else { return Step::DeleteVm };
    if !node.has_finalizer() && !claim.conditions().is_true(REGISTERED) {
        match done.has_workload_pods {
            None => return Step::ReadPods(node),
            Some(false) => return Step::DeleteVm,
            Some(true) => {}
        }
    }
    if !done.node_tainted {
        return Step::TaintNode(node);
    }
    match done.is_vm_gone {
        None if !node.is_ready() => return Step::CheckVm(node),
        Some(true) => return Step::DeleteVm,
        _ => {}
    }
    match &done.drain {
        None if awaits_planning(view, now) => Step::Wait(Some(PLANNING_POLL)),
        None => Step::Drain(node),
        Some(drain) if !done.drain_reported => report(view, node, drain, now),
        Some(_) if !done.late_pods_evicted => Step::EvictLatePods(node),
        Some(_) => Step::DeleteVm,
    }
}

/// Between its eviction and the scheduler's refusal of its successor, a pod is in no plan. So room for all of the
/// node's pods is planned before the first eviction, or it would be bought piecemeal.
fn awaits_planning(view: &View, now: Timestamp) -> bool {
    let since = view
        .claim
        .deleted_at()
        .map_or(view.process_started_at, |deleted| deleted.max(view.process_started_at));
    let timeout = if view.claim.is_interrupted() { PLANNING_TIMEOUT_UNDER_NOTICE } else { PLANNING_TIMEOUT };
    time::left(since, timeout, now).is_some()
        && !view.index.is_drain_planned(view.claim.name())
        && view.index.has_pods_to_move(view.claim)
}

/// How long a deleted Node without a claim must still be kept. Only a Ready one's drain is waited for: no other's
/// kubelet would ever report that its pods have stopped.
pub fn orphan_wait(is_ready: bool, drain: &Drain) -> Requeue {
    match drain {
        Drain::Waiting { recheck, .. } if is_ready => Some(*recheck),
        _ => None,
    }
}

fn report(view: &View, node: Arc<NodeInfo>, drain: &Drain, now: Timestamp) -> Step {
    let conditions = view.claim.conditions();
    let began = conditions.get(DRAINED).map_or(now, |drained| drained.last_transition_time);
    let shortest_left =
        time::left(began, view.settings.min_drain_duration, now).filter(|_| !conditions.is_true(DRAINED));
    let draining = |cause: &str| vec![Condition::new(DRAINED, Status::Unknown, "Draining", cause)];
    let (conditions, wait) = match drain {
        Drain::Waiting { cause, recheck } => (draining(cause), Some(*recheck)),
        Drain::Over if shortest_left.is_some() => (draining(""), shortest_left),
        Drain::Over => {
            let (volumes, wait) = volumes_detached(view, &node, now);
            (vec![Condition::met(DRAINED, ""), volumes], wait)
        }
    };
    Step::Report { node, conditions, wait }
}

fn volumes_detached(view: &View, node: &NodeInfo, now: Timestamp) -> (Condition, Requeue) {
    let index = view.index;
    // The pods that the drain left alone keep their volumes to the end.
    let in_use: Vec<_> =
        index.pods_on(&node.name).flat_map(|pod| index.storage().volume_names(pod)).collect();
    let attached: Vec<_> =
        index.attached_volumes(&node.name).filter(|volume| !in_use.contains(volume)).collect();
    if attached.is_empty() {
        return (Condition::met(VOLUMES_DETACHED, ""), None);
    }
    let message = format!("volumes are still attached: {}", text::list(&attached, 5));
    let condition = |status, reason| Condition::new(VOLUMES_DETACHED, status, reason, &message);
    let drained = view.claim.conditions().true_since(DRAINED).unwrap_or(now);
    let timeout = time::after(drained, view.settings.volume_detach_timeout);
    let deadline = view.claim.termination_deadline().unwrap_or(Timestamp::MAX);
    match time::until(timeout.min(deadline), now) {
        Some(wait) => (condition(Status::Unknown, "AwaitingVolumeDetachment"), Some(wait)),
        None if deadline <= now => (condition(Status::False, "TerminationGracePeriodElapsed"), None),
        None => (condition(Status::False, "DetachTimeoutElapsed"), None),
    }
}

/// When to ask again whether a VM's deletion is over: after half the time that it has taken so far.
pub fn deletion_poll(claim: &NodeClaim, longest: Duration, now: Timestamp) -> Duration {
    let since = claim.conditions().true_since(INSTANCE_TERMINATING).unwrap_or(now);
    let taken = Duration::try_from(now.duration_since(since)).unwrap_or_default();
    (taken / 2).max(SHORTEST_DELETION_POLL).min(longest)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::storage::v1::VolumeAttachment;
    use serde_json::json;
    use tenon_api::names::{annotation::TERMINATION_TIMESTAMP, condition::LAUNCHED};

    use super::*;
    use crate::fixtures::{World, annotated, at, claim, claim_with, deleted, node, pod, running_claim};

    /// The steps of one reconcile in which every read has `answer`, and the drain comes to `drain`.
    fn steps(world: &World, answer: bool, drain: &Drain, now: i64) -> String {
        let (mut done, mut names) = (Done::default(), Vec::new());
        loop {
            let view = View {
                index: &world.index,
                claim: world.claim(),
                settings: &world.settings,
                process_started_at: at(-99),
                done: &done,
            };
            let step = next(&view, at(now));
            let is_last = matches!(
                step,
                Step::Wait(_) | Step::DeleteClaim | Step::DeleteVm | Step::Report { wait: Some(_), .. }
            );
            names.push(match &step {
                Step::Report { conditions, .. } => {
                    conditions.iter().map(|it| it.reason.clone()).collect::<Vec<_>>().join("+")
                }
                other => format!("{other:?}").split('(').next().unwrap().to_owned(),
            });
            match step {
                _ if is_last => return names.join(" "),
                Step::ReadNode => done.node_read = true,
                Step::ReadPods(_) => done.has_workload_pods = Some(answer),
                Step::TaintNode(_) => done.node_tainted = true,
                Step::CheckVm(_) => done.is_vm_gone = Some(answer),
                Step::Drain(_) => done.drain = Some(drain.clone()),
                Step::Report { .. } => done.drain_reported = true,
                _ => done.late_pods_evicted = true,
            }
        }
    }

    #[test]
    fn a_vm_is_deleted_only_after_its_node_is_drained_or_known_to_run_nothing() {
        let draining = || World::running().with(deleted(running_claim("a")));
        let mut unregistered = node("a", true);
        unregistered.metadata.finalizers = None;
        let joining = || World::new().with(deleted(claim_with("a", &[LAUNCHED]))).with(unregistered.clone());
        let mut stripped = deleted(running_claim("a"));
        stripped.metadata.finalizers = None;
        let cases = [
            (World::running(), true, "Wait"),
            (World::running().with(stripped), true, "Wait"),
            (World::running().with(deleted(node("a", true))), true, "DeleteClaim"),
            (World::new().with(deleted(claim("a"))), true, "ReadNode DeleteVm"),
            (joining(), false, "ReadNode ReadPods DeleteVm"),
            (joining(), true, "ReadNode ReadPods TaintNode Drain Draining"),
            (draining(), true, "ReadNode TaintNode Drain Draining"),
            (draining().with(pod("unplanned", 100, Some("a"))), true, "ReadNode TaintNode Wait"),
            (draining().with(deleted(node("a", false))), true, "TaintNode CheckVm DeleteVm"),
            (draining().with(deleted(node("a", false))), false, "TaintNode CheckVm Drain Draining"),
            (draining().with(deleted(claim_with("a", &[INSTANCE_TERMINATING]))), true, "DeleteVm"),
        ];
        for (row, (world, answer, expected)) in cases.iter().enumerate() {
            assert_eq!(steps(world, *answer, &Drain::Over, 1), *expected, "row {row}");
        }
    }

    #[test]
    fn volumes_are_awaited_until_the_timeout_or_the_deadline() {
        let claim = || deleted(claim_with("a", &[LAUNCHED, REGISTERED, DRAINED]));
        let drained = || World::new().with(claim()).with(deleted(node("a", true)));
        let spec = json!({"attacher": "csi", "nodeName": "a", "source": {"persistentVolumeName": "disk"}});
        let attachment: VolumeAttachment =
            serde_json::from_value(json!({"metadata": {"name": "it"}, "spec": spec})).unwrap();
        let attached = || drained().with(attachment.clone());
        let overdue = attached().with(annotated(claim(), TERMINATION_TIMESTAMP, &at(9).to_string()));
        let waiting = Drain::Waiting { cause: String::new(), recheck: Duration::from_secs(1) };
        let cases = [
            (drained(), &waiting, 9, "Draining"),
            (drained(), &Drain::Over, 9, "Drained+VolumesDetached EvictLatePods DeleteVm"),
            (attached(), &Drain::Over, 359, "Drained+AwaitingVolumeDetachment"),
            (attached(), &Drain::Over, 360, "Drained+DetachTimeoutElapsed EvictLatePods DeleteVm"),
            (overdue, &Drain::Over, 9, "Drained+TerminationGracePeriodElapsed EvictLatePods DeleteVm"),
        ];
        for (world, drain, now, expected) in cases {
            assert_eq!(steps(&world, true, drain, now), format!("TaintNode Drain {expected}"));
        }
    }

    #[test]
    fn an_orphaned_node_is_kept_only_while_it_is_ready_and_draining() {
        let recheck = Duration::from_secs(3);
        let waiting = || Drain::Waiting { cause: String::new(), recheck };
        let cases = [(true, waiting(), Some(recheck)), (false, waiting(), None), (true, Drain::Over, None)];
        for (is_ready, drain, wait) in cases {
            assert_eq!(orphan_wait(is_ready, &drain), wait, "{is_ready} {drain:?}");
        }
    }
}
