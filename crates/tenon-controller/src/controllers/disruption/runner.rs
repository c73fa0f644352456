//! Runs the commands that have started: taints their nodes, waits, and then drains them or gives them back.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use tenon_api::{
    Condition, DisruptionPolicy, DisruptionReason, DisruptionRecord, NodePool, Pause, Status, Taint,
    names::{condition, taint},
    text,
};
use tenon_planner::{
    Node, Snapshot,
    disruption::{AbortReason, DisruptionOptions, Progress, RunningCommand, progress, rollout},
};
use tenon_runtime::{ReconcileErrors, Result, Write, compute, now};
use tenon_state::NodeInfo;
use tokio::{
    sync::{Mutex, Notify},
    time::Instant,
};

use super::{
    decision::{self, NAME, Step, Summary, View},
    events::Announcer,
    records::Records,
};
use crate::{
    cluster::Cluster,
    metrics::Metrics,
    reader::{LivePods, Reader},
    settings::DisruptionSettings,
    writer::Writer,
};

/// How often deadlines are looked at.
const TICK: Duration = Duration::from_secs(1);
/// Short, so that a command which has lost a replacement is aborted quickly. Until then nothing is bought for its pods.
const SHORTEST_REST: Duration = Duration::from_millis(100);
const AT_ONCE: usize = 16;

pub struct Runner<'a> {
    pub cluster: &'a Cluster,
    pub reader: &'a Reader,
    pub writer: &'a Writer,
    pub records: &'a Records<'a>,
    pub announcer: &'a Announcer,
    pub metrics: &'a Metrics,
    pub errors: &'a ReconcileErrors,
    pub settings: &'a DisruptionSettings,
    pub options: &'a DisruptionOptions,
    pub commands_lock: &'a Mutex<()>,
}

/// What the loop remembers between passes. Losing it costs only a repeated wait.
#[derive(Default)]
struct Memory {
    summary: Summary,
    /// When each command's admitted nodes were first all seen tainted, by [`taint_key`].
    tainted_at: HashMap<String, Instant>,
    last_paused_at: Option<Timestamp>,
}

/// Changes when a command admits another node, whose taint then has to settle too.
fn taint_key(command: &RunningCommand) -> String {
    format!("{}/{}", command.record.command, command.admitted().last().map_or("", |node| &node.name))
}

impl Runner<'_> {
    /// Notifies `search_now` when a change may let new commands start.
    pub async fn run(&self, search_now: &Notify) {
        let (changed, mut memory) = (self.cluster.store.waker(|_| true), Memory::default());
        loop {
            let began = Instant::now();
            let has_failed = self.reported(self.pass(&mut memory, search_now).await).is_none();
            // However large the cluster, this loop leaves most of a core to the others.
            let rest = (began.elapsed() * 2).clamp(SHORTEST_REST, 5 * TICK);
            tokio::time::sleep(if has_failed { rest.max(TICK) } else { rest }).await;
            let _ = tokio::time::timeout(TICK, changed.notified()).await;
        }
    }

    fn reported<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.errors.report(NAME, None, error)).ok()
    }

    async fn pass(&self, memory: &mut Memory, search_now: &Notify) -> Result<()> {
        let (cluster, gate) = (self.cluster, self.writer.gate());
        if gate.pause() != Pause::Off {
            memory.last_paused_at = Some(now());
        }
        let _commands = self.commands_lock.lock().await;
        let summary =
            Summary::of(&cluster.index(), &cluster.ownership, |pool| self.records.revision(pool), now());
        if summary == memory.summary && !summary.is_busy && summary.leftovers.is_empty() {
            return Ok(());
        }
        for claim in &summary.leftovers {
            self.reported(self.give_back(claim).await);
        }
        let snapshot = Arc::new(cluster.snapshot());
        // On a stale view, pods that are Ready would seem not to be, and the rollout would halt.
        let is_stale = gate.stable_for().is_zero();
        let advanced = if is_stale { Ok(()) } else { self.records.advance_rollouts(&snapshot).await };
        let commands = RunningCommand::all(&snapshot);
        memory.tainted_at.retain(|key, _| commands.iter().any(|command| taint_key(command) == *key));
        let steps: Vec<_> =
            commands.into_iter().map(|command| self.step(&snapshot, command, memory)).collect();
        let tainted: Vec<_> = stream::iter(steps).buffer_unordered(AT_ONCE).collect().await;
        for key in tainted.into_iter().filter_map(|outcome| self.reported(outcome)).flatten() {
            memory.tainted_at.entry(key).or_insert_with(Instant::now);
        }
        advanced?;
        if summary != memory.summary && !is_stale {
            memory.summary = summary;
            search_now.notify_one();
        }
        Ok(())
    }

    /// Takes one step of a command. If that leaves it waiting with its nodes tainted, returns its [`taint_key`].
    async fn step(
        &self,
        snapshot: &Arc<Snapshot>,
        mut command: RunningCommand,
        memory: &Memory,
    ) -> Result<Option<String>> {
        let (key, began, gate) = (taint_key(&command), command.record.since, self.writer.gate());
        let since = began.max(memory.last_paused_at.unwrap_or(began));
        command.record.since = since;
        let has_settled =
            memory.tainted_at.get(&key).is_some_and(|at| at.elapsed() >= self.settings.disruption_settle);
        let (mut progress, mut is_confirmed) = (self.progress(snapshot, &command).await?, false);
        loop {
            let (removal, stable_for, timeout) =
                (gate.check(Write::Removal), gate.stable_for(), self.settings.disruption_timeout);
            match decision::next(
                View { progress, is_confirmed, since, has_settled, removal, stable_for, timeout },
                now(),
            ) {
                Step::Confirm(count) => {
                    (progress, is_confirmed) = (self.confirm(&mut command, count).await?, true)
                }
                Step::Wait => return self.keep_tainted(&command).await.map(|()| Some(key)),
                Step::Drain(count) => return self.drain(snapshot, &command, count).await.map(|()| None),
                Step::Abort(reason) => return self.abort(&command, reason, began).await.map(|()| None),
                Step::Admit => {
                    let record = DisruptionRecord { queued: false, since: now(), ..command.record };
                    return self
                        .records
                        .write_disruption(command.waiting[0].claim_name(), Some(&record))
                        .await
                        .map(|()| None);
                }
            }
        }
    }

    async fn progress(&self, snapshot: &Arc<Snapshot>, command: &RunningCommand) -> Result<Progress> {
        let (snapshot, command, options) = (snapshot.clone(), command.clone(), self.options.clone());
        let timeout = self.settings.disruption_timeout;
        Ok(compute(move || progress(&snapshot, &options, &command, timeout, now())).await?)
    }

    /// Works out the command's progress again, on what the API server says now. A watch that lags may not have shown
    /// a pod that was bound just before the taint, or that a user has just protected a node or paused a policy.
    async fn confirm(&self, command: &mut RunningCommand, count: usize) -> Result<Progress> {
        self.reader.refresh_all::<DisruptionPolicy>().await?;
        let pools: BTreeSet<_> = command.waiting.iter().take(count).filter_map(|node| node.pool()).collect();
        for pool in pools {
            self.reader.refresh::<NodePool>(pool).await?;
        }
        for node in command.waiting.iter_mut().take(count).map(Arc::make_mut) {
            self.reader.refresh::<core::Node>(&node.name).await?;
            node.do_not_disrupt |=
                self.cluster.index().node(&node.name).is_some_and(|latest| latest.do_not_disrupt);
            let mut pods = match self.reader.pods_on(&node.name).await? {
                LivePods::All(pods) => pods,
                LivePods::Unreadable(pod) => return Ok(Progress::Abort(AbortReason::Unreadable(pod))),
            };
            // Only the index knows what size a pod had before it was resized.
            for resized in node.pods.iter().filter(|pod| pod.successor_shape.is_some()) {
                if let Some(pod) = pods.iter_mut().find(|pod| pod.uid == resized.uid) {
                    Arc::make_mut(pod).successor_shape.clone_from(&resized.successor_shape);
                }
            }
            node.pods = pods;
        }
        self.progress(&Arc::new(self.cluster.snapshot()), command).await
    }

    async fn keep_tainted(&self, command: &RunningCommand) -> Result<()> {
        for node in command.admitted() {
            self.taint(node, &command.record).await?;
        }
        let replacements =
            command.record.replacements.iter().flatten().filter_map(|name| self.cluster.claim(name));
        for claim in replacements.filter(|claim| !claim.conditions().is_true(condition::INITIALIZED)) {
            let message = format!("{} waits for this node to be ready", command.waiting[0].name);
            self.announcer.events.normal(&claim, "DisruptionWaitingReadiness", message);
        }
        Ok(())
    }

    /// Keeps new pods off a node, and says on its claim why.
    async fn taint(&self, node: &Node, record: &DisruptionRecord) -> Result<()> {
        let taint = |info: &mut NodeInfo| {
            if !info.has_taint(taint::DISRUPTED) {
                info.taints.push(Taint::disrupted());
            }
        };
        self.writer.edit_node(&node.name, taint).await?;
        let Some(claim) = &node.claim else { return Ok(()) };
        let message = match record.replacements.as_deref().unwrap_or_default() {
            [] => "the node is removed without a replacement".to_owned(),
            names => format!("the node is replaced by {}", text::list(names, 5)),
        };
        let condition =
            Condition::new(condition::DISRUPTION_REASON, Status::True, &record.reason.to_string(), message);
        self.writer.set_claim_condition(claim, condition).await
    }

    /// Deletes the first `count` waiting claims, which the termination controller then drains.
    async fn drain(&self, snapshot: &Snapshot, command: &RunningCommand, count: usize) -> Result<()> {
        let (reason, now) = (command.record.reason, now());
        for node in command.waiting.iter().take(count) {
            let (Some(claim), Some(pool)) = (&node.claim, node.pool()) else { continue };
            self.records
                .edit_rollout(pool, |record, pool| {
                    rollout::begin_drain(record, snapshot, pool, node, reason, now)
                })
                .await?;
            let drift = claim
                .conditions()
                .holding(condition::DRIFTED)
                .filter(|_| reason == DisruptionReason::Drifted);
            let why = drift.map_or(reason.to_string(), |drift| {
                format!("{reason} ({}: {})", drift.reason, drift.message)
            });
            self.writer.delete_claim(claim, &why).await?;
            self.metrics.claim_disrupted(claim, &reason.to_string());
            self.announcer.about_node(
                node,
                false,
                "DisruptionTerminating",
                &format!("Disrupting the node: {reason}"),
            );
        }
        if let Some((next, record)) =
            command.waiting.get(count).and_then(|node| Some((node, node.disruption()?)))
        {
            self.records
                .write_disruption(next.claim_name(), Some(&DisruptionRecord { since: now, ..record }))
                .await?;
        }
        Ok(())
    }

    async fn abort(&self, command: &RunningCommand, reason: AbortReason, began: Timestamp) -> Result<()> {
        let (cluster, now) = (self.cluster, now());
        let reason = decision::true_cause(
            reason,
            began,
            cluster.index().pools().map(|pool| cluster.brake(pool, now).history),
        );
        let mut cause = reason.to_string();
        if let Some((halt, pool)) =
            reason.halt_reason().zip(command.waiting[0].pool().and_then(|name| cluster.pool(name)))
        {
            let history = cluster.brake(&pool, now).history;
            if history.last_failure >= Some(began) && !matches!(reason, AbortReason::Refused(_)) {
                cause = format!("{cause} ({})", history.message);
            }
            // A failed consolidation has a back-off of its own, and a pool that was edited since gets a new try.
            let is_same_revision =
                self.records.revision(&pool).is_none_or(|revision| revision == command.record.revision);
            if command.record.reason == DisruptionReason::Drifted && is_same_revision {
                let timeouts = &self.records.timeouts;
                self.records
                    .edit_rollout(pool.name(), |record, pool| {
                        rollout::fail(record, pool, halt, &cause, timeouts, now)
                    })
                    .await?;
            }
        }
        for node in &command.waiting {
            self.give_back(node.claim_name()).await?;
            self.announcer.about_node(
                node,
                reason.halt_reason().is_some(),
                "DisruptionCalledOff",
                &format!("The node stays: {cause}"),
            );
        }
        self.metrics.disruption.aborted(command);
        Ok(())
    }

    /// Makes a node an ordinary one again. The record goes first, so that nothing more is bought for its pods.
    /// After a crash, the next pass finds the rest as a leftover.
    async fn give_back(&self, name: &str) -> Result<()> {
        let Some(claim) = self.cluster.claim(name).filter(|claim| claim.deleted_at().is_none()) else {
            return Ok(());
        };
        self.records.write_disruption(name, None).await?;
        let node = self.cluster.index().node_of(&claim).map(|node| node.name.clone());
        if let Some(node) = node {
            self.writer
                .edit_node(&node, |node| node.taints.retain(|taint| taint.key != taint::DISRUPTED))
                .await?;
        }
        self.writer
            .edit_claim_status(name, |status| status.conditions.remove(condition::DISRUPTION_REASON))
            .await
            .map(drop)
    }
}
