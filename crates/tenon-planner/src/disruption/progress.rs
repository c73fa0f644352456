//! A command that has started, as read from its claims' [`DisruptionRecord`]s, and what it does next.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use rustc_hash::FxHashSet;

use tenon_api::{DisruptionReason, DisruptionRecord, HaltReason, names::condition, text};

use super::{
    CapReason, Command, DisruptionOptions, KeepReason,
    candidates::{Guards, disruption_cost, drifted_since},
    caps::{DisruptionCaps, disruption_blocks, name_of, policies},
};
use crate::{Node, Snapshot, Stage, plan};

/// A command with nodes that have not begun to drain.
#[derive(Clone, Debug)]
pub struct RunningCommand {
    /// That of the first waiting node.
    pub record: DisruptionRecord,
    /// In the order of draining. Never empty.
    pub waiting: Vec<Arc<Node>>,
    pub draining: Vec<Arc<Node>>,
}

/// Drops the pending pods of each command that has lost a replacement, or was interrupted before it created
/// one. That command is about to be aborted and its pods will stay, so a node bought for them would be
/// wasted.
pub fn drop_pods_of_failed_commands(snapshot: &mut Snapshot) {
    let is_lost = |name: &String| replacement(snapshot, name).is_none();
    let has_failed = |running: &RunningCommand| {
        running.record.replacements.as_ref().is_none_or(|names| names.iter().any(is_lost))
    };
    let failed = RunningCommand::all(snapshot).into_iter().filter(has_failed);
    let staying: Vec<_> = failed.flat_map(|running| running.waiting).collect();
    snapshot.pending.retain(|pod| staying.iter().all(|node| pod.node.as_ref() != Some(&node.name)));
}

fn replacement<'a>(snapshot: &'a Snapshot, claim: &str) -> Option<&'a Arc<Node>> {
    snapshot.nodes.iter().find(|node| node.claim_name() == claim && node.stage != Stage::Leaving)
}

/// The nodes that were bought in a claim's place, and are still what its pool asks for.
fn bought_for<'a>(
    nodes: impl Iterator<Item = &'a Arc<Node>>,
    replaced: &'a Node,
) -> impl Iterator<Item = &'a Arc<Node>> {
    nodes.filter(|node| node.stage != Stage::Leaving && drifted_since(node).is_none()).filter(|node| {
        node.claim.iter().flat_map(|claim| claim.plan().replaces).any(|old| old == replaced.claim_name())
    })
}

impl Command {
    /// Whether an aborted command has already bought a replacement for one of these nodes, which is still
    /// starting.
    pub fn repeats_a_purchase(&self, snapshot: &Snapshot) -> bool {
        let starting = || snapshot.nodes.iter().filter(|node| node.stage.is_starting());
        !self.replacements.is_empty()
            && self.nodes.iter().any(|old| bought_for(starting(), old).next().is_some())
    }
}

impl RunningCommand {
    /// The waiting nodes that are not queued.
    pub fn admitted(&self) -> &[Arc<Node>] {
        let is_admitted = |node: &&Arc<Node>| node.disruption().is_some_and(|record| !record.queued);
        &self.waiting[..self.waiting.iter().take_while(is_admitted).count()]
    }

    pub fn all(snapshot: &Snapshot) -> Vec<Self> {
        let mut commands = BTreeMap::<String, Vec<(DisruptionRecord, &Arc<Node>)>>::new();
        for node in snapshot.nodes.iter().filter(|node| node.stage == Stage::Leaving) {
            if let Some(record) = node.disruption() {
                commands.entry(record.command.clone()).or_default().push((record, node));
            }
        }
        let running = commands.into_values().filter_map(|mut members| {
            members.sort_by_key(|(record, _)| record.place);
            let is_whole = members.iter().all(|(record, _)| record.replacements.is_some());
            let (draining, waiting): (Vec<_>, Vec<_>) =
                members.into_iter().partition(|(_, node)| is_deleted(node));
            let mut record = waiting.first()?.0.clone();
            if !is_whole {
                // The command was interrupted while it created replacements. It goes on with those that
                // exist, and provisioning buys whatever else the pods need.
                let created = bought_for(snapshot.nodes.iter(), waiting.first()?.1);
                let names: Vec<_> = created.map(|node| node.claim_name().to_owned()).collect();
                record.replacements = Some(names).filter(|names| !names.is_empty());
            }
            let nodes = |members: Vec<(DisruptionRecord, &Arc<Node>)>| {
                members.into_iter().map(|(_, node)| node.clone()).collect()
            };
            Some(Self { record, waiting: nodes(waiting), draining: nodes(draining) })
        });
        running.collect()
    }
}

fn is_deleted(node: &Node) -> bool {
    node.claim.as_ref().is_some_and(|claim| claim.deleted_at().is_some())
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// The text says for what.
    Wait(String),
    /// The first waiting node is queued no longer.
    Admit,
    /// Delete the claims of this many of the waiting nodes.
    Drain(usize),
    /// The waiting nodes stay in service, and so do the replacements.
    Abort(AbortReason),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AbortReason {
    #[error("the controller stopped before it had created a replacement")]
    Interrupted,
    #[error("its replacement was refused: {0}")]
    Refused(String),
    #[error("replacement {0} was deleted before it was ready")]
    Lost(String),
    #[error("replacement {replacement} was not ready within {}", text::duration(*timeout))]
    Late { replacement: String, timeout: Duration },
    #[error("replacement {replacement} was drifted from the start: {drift}")]
    BornDrifted { replacement: String, drift: String },
    #[error("it waited {} for {what}", text::duration(*timeout))]
    Stuck { what: String, timeout: Duration },
    #[error("pod {0} cannot be read")]
    Unreadable(String),
    #[error(transparent)]
    Kept(#[from] KeepReason),
}

impl AbortReason {
    /// Set if the abort shows that the pool's new nodes are bad.
    pub fn halt_reason(&self) -> Option<HaltReason> {
        match self {
            Self::Refused(_) | Self::Lost(_) | Self::Late { .. } => Some(HaltReason::ReplacementFailed),
            Self::BornDrifted { .. } => Some(HaltReason::ReplacementDrifted),
            Self::Interrupted | Self::Stuck { .. } | Self::Unreadable(_) | Self::Kept(_) => None,
        }
    }
}

/// What a running command does next. `timeout` counts from its record's `since`.
pub fn progress(
    snapshot: &Snapshot,
    options: &DisruptionOptions,
    running: &RunningCommand,
    timeout: Duration,
    now: Timestamp,
) -> Progress {
    let is_late =
        now.duration_since(running.record.since).unsigned_abs() > timeout && now > running.record.since;
    match next(snapshot, options, running, is_late.then_some(timeout), now) {
        Ok(Progress::Wait(what)) if is_late => Progress::Abort(AbortReason::Stuck { what, timeout }),
        Ok(step) => step,
        Err(abort) => Progress::Abort(abort),
    }
}

fn next(
    snapshot: &Snapshot,
    options: &DisruptionOptions,
    running: &RunningCommand,
    overdue: Option<Duration>,
    now: Timestamp,
) -> Result<Progress, AbortReason> {
    let reason = running.record.reason;
    let replacements = running.record.replacements.as_ref().ok_or(AbortReason::Interrupted)?;
    // With replacements, nodes drain one at a time, so that each evicted pod can be steered to the node that
    // was planned for it.
    let going = if replacements.is_empty() { running.admitted() } else { &running.waiting[..1] };

    let mut awaited = None;
    for name in replacements {
        let node = replacement(snapshot, name).ok_or_else(|| AbortReason::Lost(name.clone()))?;
        let drift = node.claim.as_ref().and_then(|claim| claim.conditions().holding(condition::DRIFTED));
        if let Some(drift) = drift {
            return Err(AbortReason::BornDrifted { replacement: name.clone(), drift: drift.message.clone() });
        }
        if node.stage != Stage::Running || !node.ready {
            if let Some(timeout) = overdue {
                return Err(AbortReason::Late { replacement: name.clone(), timeout });
            }
            awaited.get_or_insert(format!("replacement {name} to be ready"));
        }
    }
    for node in &running.waiting {
        still_wanted(snapshot, node, reason, now)?;
    }
    let mut guards = Guards::new(snapshot, now);
    for (place, node) in running.waiting.iter().enumerate() {
        match guards.check(node, reason).err() {
            // A PodDisruptionBudget is used up for a while whenever pods move, so it is waited for and does
            // not abort the command.
            Some(
                KeepReason::PodBudget { budget, .. }
                | KeepReason::TolerantPods { budget, .. }
                | KeepReason::SharedClaim { budget, .. },
            ) if place < going.len() => {
                awaited.get_or_insert(format!("PodDisruptionBudget {budget} to allow an eviction"));
            }
            None
            | Some(
                KeepReason::PodBudget { .. }
                | KeepReason::TolerantPods { .. }
                | KeepReason::SharedClaim { .. },
            ) => {}
            Some(kept) => return Err(kept.into()),
        }
    }
    if let Some(node) = running.draining.iter().find(|node| node.movable_pods().next().is_some()) {
        awaited.get_or_insert(format!("{} to be drained", node.name));
    }
    if running.record.queued {
        return Ok(admits_next(snapshot, options, running, now)
            .map_or_else(|kept| Progress::Wait(format!("its turn: {kept}")), |()| Progress::Admit));
    }
    Ok(awaited
        .or_else(|| pod_without_room(snapshot, options, going, reason))
        .map_or(Progress::Drain(going.len()), Progress::Wait))
}

/// Whether the budgets now have room for the first of a command's queued nodes.
fn admits_next(
    snapshot: &Snapshot,
    options: &DisruptionOptions,
    running: &RunningCommand,
    now: Timestamp,
) -> Result<(), KeepReason> {
    let mut unqueued = snapshot.clone();
    for node in
        unqueued.nodes.iter_mut().filter(|node| running.waiting.iter().any(|own| own.name == node.name))
    {
        Arc::make_mut(node).stage = Stage::Running;
    }
    // These caps only stop new commands. This one was counted against the hourly rate when it started.
    let is_only_for_new_commands = |limit: &CapReason| {
        matches!(
            limit,
            CapReason::Consolidating
                | CapReason::Hourly { .. }
                | CapReason::RollingOut
                | CapReason::Setback(_)
                | CapReason::GuessedPrices
                | CapReason::BackingOff { .. }
        )
    };
    DisruptionCaps::new(&unqueued, options, now)
        .without(is_only_for_new_commands)
        .admits(&running.waiting[0], running.record.reason)
}

fn still_wanted(
    snapshot: &Snapshot,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) -> Result<(), KeepReason> {
    let pool = node.pool().and_then(|name| snapshot.pool(name)).ok_or(KeepReason::NoPool)?;
    if let Some(limit) = disruption_blocks(pool).find(|limit| matches!(limit, CapReason::Unreadable { .. })) {
        return Err(KeepReason::Limited { reason, limit });
    }
    let pool = &pool.object;
    if let Some(policy) = policies(snapshot, pool).find(|policy| policy.spec.paused) {
        return Err(KeepReason::Limited { reason, limit: CapReason::Paused(name_of(policy)) });
    }
    if let Some(halt) = pool.rollout().or_default().halt(now).filter(|_| reason != DisruptionReason::Empty) {
        return Err(KeepReason::Limited {
            reason,
            limit: CapReason::Halted { cause: halt.message.clone(), until: halt.until },
        });
    }
    match reason {
        DisruptionReason::Drifted if drifted_since(node).is_none() => Err(KeepReason::NoLonger(reason)),
        DisruptionReason::Drifted => Ok(()),
        _ if pool.spec.disruption.consolidate_after.duration().is_none() => {
            Err(KeepReason::NeverConsolidated(pool.name().to_owned()))
        }
        DisruptionReason::Empty if disruption_cost(node) > 1.0 => Err(KeepReason::NoLonger(reason)),
        _ => Ok(()),
    }
}

/// Names a pod of these nodes that has no room on a running node now.
pub fn pod_without_room(
    snapshot: &Snapshot,
    options: &DisruptionOptions,
    going: &[Arc<Node>],
    reason: DisruptionReason,
) -> Option<String> {
    let is_static = |node: &Node| {
        node.pool().and_then(|name| snapshot.pool(name)).is_some_and(|pool| pool.object.is_static())
    };
    let moving = going.iter().filter(|node| reason != DisruptionReason::Empty && !is_static(node));
    let uids: FxHashSet<&str> =
        moving.flat_map(|node| node.movable_pods()).map(|pod| pod.uid.as_str()).collect();
    let is_moving = |pod: &&Arc<crate::Pod>| uids.contains(pod.uid.as_str());
    let is_up = |node: &Node| node.stage == Stage::Running && node.ready;

    let mut starting = snapshot.nodes.iter().filter(|node| node.stage != Stage::Leaving && !is_up(node));
    let mut found = starting.find_map(|node| node.pods.iter().find(is_moving)).cloned();
    if found.is_none() && snapshot.pending.iter().any(|pod| is_moving(&pod)) {
        let without_room = |held: Vec<Arc<crate::Pod>>| {
            let pending = snapshot.pending.iter().chain(&held).cloned().collect();
            // With no pool, the planner only looks for room.
            let plan = plan(&Snapshot { pools: Vec::new(), pending, ..snapshot.clone() }, &options.planner);
            let early =
                plan.existing.iter().filter(|to| !is_up(&snapshot.nodes[to.node])).flat_map(|to| &to.pods);
            let mut homeless = plan.unplaced.iter().flat_map(|group| &group.pods).chain(early);
            homeless.find(|pod| is_moving(pod) && held.iter().all(|it| it.uid != pod.uid)).cloned()
        };
        found = without_room(Vec::new()).and_then(|pod| {
            // A protected pod is not pending, though a `terminationGracePeriod` will move it. Others may need it beside them.
            let staying = snapshot.nodes.iter().filter(|node| node.stage != Stage::Leaving);
            let planned: FxHashSet<_> =
                staying.flat_map(|node| &node.pods).chain(&snapshot.pending).map(|pod| &pod.uid).collect();
            let own = going.iter().flat_map(|node| node.movable_pods());
            let held: Vec<_> =
                own.filter(|pod| !planned.contains(&pod.uid)).map(crate::Pod::as_successor).collect();
            if held.is_empty() { Some(pod) } else { without_room(held) }
        });
    }
    found.map(|pod| format!("room for pod {}", pod.id()))
}
