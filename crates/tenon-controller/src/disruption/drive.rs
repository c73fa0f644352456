//! Carries started commands on: taints their nodes, waits, and then drains or gives them back.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;

use tenon_api::{
    Condition, DisruptionPolicy, NodePool, Status, Taint,
    names::{annotation, condition, taint},
};
use tenon_cloud::{Blocked, Pause, Write};
use tenon_planner::{
    Node, Snapshot,
    disruption::{Mark, Rollout, Started, Step, Stop, progress},
};
use tenon_runtime::compute;
use tokio::time::Instant;

use super::{Disruption, report, rollouts, rules, start::write_mark};
use crate::{
    Context, Result,
    brake::{Brake, CREATE_REFUSED},
    clock,
    lifecycle::GRACE,
    watch,
};

/// How often deadlines are looked at.
const TICK: Duration = Duration::from_secs(1);
/// Short, since provisioning buys for the pods of a marked node whose replacement is lost.
const GATHER: Duration = Duration::from_millis(100);
const AT_ONCE: usize = 16;

/// What the loop remembers between passes. Losing it costs only a repeated wait.
#[derive(Default)]
struct Memory {
    outline: Outline,
    /// When each command's admitted nodes were first all seen tainted, by [`turn_of`].
    tainted_at: HashMap<String, Instant>,
    /// Time spent paused does not count against a command.
    paused_at: Option<Timestamp>,
}

/// The little of the index that says whether there is anything to do.
#[derive(Default, PartialEq)]
struct Outline {
    is_busy: bool,
    /// Claims that show signs of a disruption that no command owns.
    strays: Vec<String>,
    drifted: usize,
    leaving: usize,
    /// Each pool's generation, revision, stored rollout and whether it is halted.
    pools: Vec<(Option<i64>, Option<String>, Rollout, bool)>,
    pause: Pause,
}

impl Outline {
    fn of(context: &Context) -> Self {
        let mut outline = Self { pause: context.gate.pause(), ..Self::default() };
        let index = context.index();
        for claim in index.claims().filter(|claim| context.manages(claim.class())) {
            let is_leaving = index.is_leaving(claim);
            outline.drifted += usize::from(claim.conditions().is_true(condition::DRIFTED));
            outline.leaving += usize::from(is_leaving);
            let is_stray = match claim.annotation(annotation::DISRUPTION) {
                _ if claim.deleted_at().is_some() => false,
                Some(_) if Mark::on(claim).is_some() => {
                    outline.is_busy = true;
                    false
                }
                Some(_) => true,
                None => {
                    let is_tainted =
                        index.node_of(claim).is_some_and(|node| node.has_taint(taint::DISRUPTED));
                    !is_leaving && (is_tainted || claim.conditions().is_true(condition::DISRUPTION_REASON))
                }
            };
            outline.strays.extend(is_stray.then(|| claim.name().to_owned()));
        }
        for pool in index.pools().filter(|pool| context.manages(pool.class())) {
            let rollout = Rollout::of(pool);
            outline.is_busy |= rollout.is_watching()
                || index.claim_for_rollout_copy(pool).is_some()
                || !Arc::ptr_eq(pool, &index.with_rollout(pool));
            let is_halted = rollout.halt(tenon_runtime::now()).is_some();
            outline.pools.push((
                pool.metadata.generation,
                rollouts::revision(context, pool),
                rollout,
                is_halted,
            ));
        }
        outline
    }
}

impl Disruption {
    pub(super) async fn drive(&self) {
        let changed = self.context.waker(|_| true);
        let mut memory = Memory::default();
        loop {
            let began = Instant::now();
            let is_well = self.log_failure(self.drive_once(&mut memory).await).is_some();
            // However large the cluster, this loop leaves most of a core to the others.
            let rest = (began.elapsed() * 2).clamp(GATHER, 5 * TICK);
            tokio::time::sleep(if is_well { rest } else { rest.max(TICK) }).await;
            let _ = tokio::time::timeout(TICK, changed.notified()).await;
        }
    }

    async fn drive_once(&self, memory: &mut Memory) -> Result<()> {
        let context = &self.context;
        if context.gate.pause() != Pause::Off {
            memory.paused_at = Some(tenon_runtime::now());
        }
        let _acting = self.acting.lock().await;
        let outline = Outline::of(context);
        if outline == memory.outline && !outline.is_busy && outline.strays.is_empty() {
            return Ok(());
        }
        for claim in &outline.strays {
            self.log_failure(release(context, claim).await);
        }
        let snapshot = Arc::new(context.snapshot());
        // On a stale view, pods that are Ready would seem not to be.
        let is_stale = context.gate.settled_for().is_zero();
        let advanced = if is_stale { Ok(()) } else { rollouts::advance(context, &snapshot).await };
        let commands = Started::all(&snapshot);
        memory.tainted_at.retain(|id, _| commands.iter().any(|started| turn_of(started) == *id));
        let passes: Vec<_> =
            commands.into_iter().map(|started| self.carry_on(&snapshot, started, memory)).collect();
        let tainted: Vec<_> = stream::iter(passes).buffer_unordered(AT_ONCE).collect().await;
        for id in tainted.into_iter().filter_map(|outcome| self.log_failure(outcome)).flatten() {
            memory.tainted_at.entry(id).or_insert_with(Instant::now);
        }
        advanced?;
        if outline != memory.outline && !is_stale {
            memory.outline = outline;
            self.news.notify_one();
        }
        Ok(())
    }

    /// Returns the command's turn if it goes on with its admitted nodes tainted.
    async fn carry_on(
        &self,
        snapshot: &Arc<Snapshot>,
        mut started: Started,
        memory: &Memory,
    ) -> Result<Option<String>> {
        let (context, id) = (&self.context, turn_of(&started));
        let began = started.mark.since;
        started.mark.since = began.max(memory.paused_at.unwrap_or(began));
        let settle = context.settings.disruption.disruption_settle;
        let has_settled = memory.tainted_at.get(&id).is_some_and(|at| at.elapsed() >= settle);

        let mut step = self.step(snapshot, &started).await?;
        if let Step::Drain(count) = step
            && has_settled
            && context.gate.check(Write::Removal).is_ok()
        {
            step = self.confirm_drain(&mut started, count).await?;
            if let Step::Drain(count) = step {
                return drain(context, snapshot, &started, count).await.map(|()| None);
            }
        }
        let timeout = context.settings.disruption.disruption_timeout;
        if context.gate.check(Write::Removal) == Err(Blocked::Stale)
            && clock::left(started.mark.since, timeout).is_none()
        {
            step = Step::CallOff(Stop::Stuck { what: "a failing watch to recover".to_owned(), timeout });
        }
        match step {
            // Only this process can mark a replacement as initialized, and it has not had the time to.
            Step::CallOff(Stop::Late { .. }) if context.gate.settled_for() < GRACE.min(timeout) => {}
            Step::CallOff(ref stop) => {
                return call_off(context, &started, stop.clone(), began).await.map(|()| None);
            }
            _ => {}
        }
        if step == Step::Admit {
            let mark = Mark { queued: false, since: tenon_runtime::now(), ..started.mark };
            return write_mark(context, started.waiting[0].claim_name(), Some(&mark)).await.map(|()| None);
        }
        for node in started.admitted() {
            hold(context, node, &started.mark).await?;
        }
        for name in started.mark.replacements.iter().flatten() {
            if let Some(claim) =
                context.claim(name).filter(|claim| !claim.conditions().is_true(condition::INITIALIZED))
            {
                let message = format!("{} waits for this node to be ready", started.waiting[0].name);
                context.events.normal(&claim, "DisruptionWaitingReadiness", message);
            }
        }
        Ok(Some(id))
    }

    /// Decides again, on what the API server says now. A watch that lags may not have shown a pod that was bound
    /// just before the taint, or that a user has just said stop.
    async fn confirm_drain(&self, started: &mut Started, count: usize) -> Result<Step> {
        let context = &self.context;
        let going: Vec<_> = started.waiting.iter().take(count).cloned().collect();
        watch::read_all::<DisruptionPolicy>(context).await?;
        for pool in going.iter().filter_map(|node| node.pool()).collect::<BTreeSet<_>>() {
            watch::read_one::<NodePool>(context, pool).await?;
        }
        for node in started.waiting.iter_mut().take(count).map(Arc::make_mut) {
            watch::read_one::<core::Node>(context, &node.name).await?;
            node.do_not_disrupt |=
                context.index().node(&node.name).is_some_and(|latest| latest.do_not_disrupt);
            let mut pods = match context.read_pods_on(&node.name).await? {
                Ok(pods) => pods,
                Err(pod) => return Ok(Step::CallOff(Stop::Unreadable(pod))),
            };
            for resized in node.pods.iter().filter(|pod| pod.successor_shape.is_some()) {
                if let Some(pod) = pods.iter_mut().find(|pod| pod.uid == resized.uid) {
                    Arc::make_mut(pod).successor_shape.clone_from(&resized.successor_shape);
                }
            }
            node.pods = pods;
        }
        self.step(&Arc::new(context.snapshot()), started).await
    }

    async fn step(&self, snapshot: &Arc<Snapshot>, started: &Started) -> Result<Step> {
        let (snapshot, started, rules) = (snapshot.clone(), started.clone(), rules(&self.context));
        let timeout = self.context.settings.disruption.disruption_timeout;
        Ok(compute(move || progress(&snapshot, &rules, &started, timeout, tenon_runtime::now())).await?)
    }
}

/// Changes when another node is admitted, which then has to settle in its turn.
fn turn_of(started: &Started) -> String {
    format!("{}/{}", started.mark.command, started.admitted().last().map_or("", |node| &node.name))
}

/// Keeps new pods off a marked node, and says on its claim why.
async fn hold(context: &Context, node: &Node, mark: &Mark) -> Result<()> {
    let taint = |info: &mut crate::index::NodeInfo| {
        if !info.has_taint(taint::DISRUPTED) {
            info.taints.push(Taint::disrupted());
        }
    };
    context.edit_node(&node.name, taint).await?;
    let Some(claim) = &node.claim else { return Ok(()) };
    let message = match mark.replacements.as_deref().unwrap_or_default() {
        [] => "the node is removed without a replacement".to_owned(),
        names => format!("the node is replaced by {}", tenon_api::text::list(names, 5)),
    };
    let condition =
        Condition::new(condition::DISRUPTION_REASON, Status::True, &mark.reason.to_string(), message);
    context.set_claim_condition(claim, condition).await.map(drop)
}

async fn drain(context: &Context, snapshot: &Snapshot, started: &Started, count: usize) -> Result<()> {
    let (reason, now) = (started.mark.reason, tenon_runtime::now());
    for node in started.waiting.iter().take(count) {
        let (Some(claim), Some(pool)) = (&node.claim, node.pool()) else { continue };
        rollouts::edit(context, pool, |rollout, pool| rollout.begin_drain(snapshot, pool, node, reason, now))
            .await?;
        context.delete_claim(claim).await?;
        context.metrics.claim_disrupted(claim, &reason.to_string());
        report::tell(
            context,
            node,
            false,
            "DisruptionTerminating",
            &format!("Disrupting the node: {reason}"),
        );
    }
    if let Some((node, mark)) = started.waiting.get(count).and_then(|node| Some((node, Mark::of(node)?))) {
        write_mark(context, node.claim_name(), Some(&Mark { since: now, ..mark })).await?;
    }
    Ok(())
}

async fn call_off(context: &Context, started: &Started, mut stop: Stop, began: Timestamp) -> Result<()> {
    let (pace, now) = (context.settings.disruption.pace(), tenon_runtime::now());
    let first = &started.waiting[0];
    if stop == Stop::Interrupted {
        // The replacement need not have been of the node's own pool.
        let brakes: Vec<_> = context.index().pools().map(|pool| Brake::of(context, pool)).collect();
        let refused =
            brakes.into_iter().find(|it| it.reason == CREATE_REFUSED && it.last_failure >= Some(began));
        stop = refused.map_or(stop, |brake| Stop::Refused(brake.message));
    }
    let mut cause = stop.to_string();
    if let Some((fault, pool)) = stop.fault().zip(first.pool().and_then(|name| context.pool(name))) {
        let brake = Brake::of(context, &pool);
        if brake.last_failure >= Some(began) && !matches!(stop, Stop::Refused(_)) {
            cause = format!("{cause} ({})", brake.message);
        }
        // A failed consolidation has a brake of its own, and an edit of the pool deserves a new try.
        let is_same =
            rollouts::revision(context, &pool).is_none_or(|revision| revision == started.mark.revision);
        if started.mark.reason == tenon_api::DisruptionReason::Drifted && is_same {
            rollouts::edit(context, pool.name(), |rollout, pool| {
                rollout.fail(pool, fault, &cause, &pace, now)
            })
            .await?;
        }
    }
    for node in &started.waiting {
        release(context, node.claim_name()).await?;
        report::tell(
            context,
            node,
            stop.fault().is_some(),
            "DisruptionCalledOff",
            &format!("The node stays: {cause}"),
        );
    }
    context.metrics.disruption_called_off(started);
    Ok(())
}

/// Gives a node back. The mark goes first, so that nothing more is bought for its pods; a crash
/// after that leaves a stray, which is released again.
async fn release(context: &Context, claim: &str) -> Result<()> {
    if context.claim(claim).is_none_or(|claim| claim.deleted_at().is_some()) {
        return Ok(());
    }
    write_mark(context, claim, None).await?;
    let node = context.claim(claim).and_then(|claim| Some(context.index().node_of(&claim)?.name.clone()));
    if let Some(node) = node {
        context.edit_node(&node, |node| node.taints.retain(|taint| taint.key != taint::DISRUPTED)).await?;
    }
    context
        .edit_claim_status(claim, |status| status.conditions.remove(condition::DISRUPTION_REASON))
        .await
        .map(drop)
}
