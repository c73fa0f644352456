//! Buys nodes for pods that have none, and for the pods of nodes that are leaving.

mod decision;
mod stalled;

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{StreamExt, TryFutureExt, stream};
use tenon_api::{WaitReason, time};
use tenon_planner::{CheckedPlan, Pod, Purchase, Snapshot, disruption};
use tenon_runtime::{Error, ReconcileErrors, Result, Write, now, reconcile_span};
use tokio::time::Instant;
use tracing::Instrument;

use self::decision::{Step, Work};
use crate::{
    cluster::Cluster,
    events::{Event, Recorder},
    findings::WaitingPods,
    planning::{Batches, Buyer, Planner, PlanningGuard, PodBackoff, Purpose, assign_pods, describe_pods},
    settings::Settings,
    writer::Writer,
};

const NAME: &str = "provisioning";
const WRITES_AT_ONCE: usize = 16;
/// These three are as in Karpenter.
const UNPLACED_REPEAT: Duration = Duration::from_mins(5);
const NOTHING_ON_SALE_REPEAT: Duration = Duration::from_mins(1);
const SHORTEST_NOMINATION: Duration = Duration::from_secs(10);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub planner: Planner,
    pub buyer: Arc<Buyer>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub settings: Arc<Settings>,
}

impl Controller {
    pub async fn run(self) {
        let cluster = &self.cluster;
        let (mut batches, mut backoff) =
            (Batches::new(cluster, &self.settings), PodBackoff::new(self.settings.launch_backoff));
        loop {
            let started = Instant::now();
            let mut work = Work::of(&cluster.index(), &cluster.ownership, now());
            let has_work = !work.is_empty();
            // Just after a start the class is not known yet, so this pass can buy nothing for the drain.
            work.drains
                .retain(|name| cluster.claim(name).is_some_and(|claim| cluster.knows_class(claim.class())));
            if has_work && self.writer.gate().check(Write::Claim).is_ok() {
                self.provision(&mut backoff).instrument(reconcile_span(NAME, "")).await;
            }
            cluster.store.update(|index| index.set_planned_drains(work.drains));
            // An assignment can lapse without any change in the cluster.
            let pods_may_wait = has_work || cluster.index().unbound_pods().any(|pod| pod.is_provisionable());
            batches.next(pods_may_wait, started.elapsed()).await;
        }
    }

    async fn provision(&self, backoff: &mut PodBackoff) {
        let planning = self.buyer.lock().await;
        let (mut snapshot, mut waiting) = (self.cluster.snapshot(), WaitingPods::default());
        disruption::drop_pods_of_failed_commands(&mut snapshot);
        decision::close_starting_canaries(&mut snapshot);
        self.drop_pods_in_backoff(backoff, &mut snapshot.pending, &mut waiting);
        if let Some((snapshot, mut plan)) = self.planner.plan(snapshot).await {
            let stalled = stalled::take_stalled_pods(&snapshot, &mut plan, now());
            self.execute(&planning, &snapshot, &plan, backoff, &mut waiting).await;
            if !stalled.is_empty()
                && let Some((snapshot, plan)) = self
                    .planner
                    .plan(stalled::as_the_scheduler_sees_it(self.cluster.snapshot(), stalled))
                    .await
            {
                self.execute(&planning, &snapshot, &plan, backoff, &mut waiting).await;
            }
        }
        *self.cluster.findings.waiting.lock() = waiting;
    }

    fn drop_pods_in_backoff(
        &self,
        backoff: &mut PodBackoff,
        pending: &mut Vec<Arc<Pod>>,
        waiting: &mut WaitingPods,
    ) {
        if self.cluster.findings.is_retry_asked.swap(false, Relaxed) {
            *backoff = PodBackoff::new(self.settings.launch_backoff);
        }
        {
            let index = self.cluster.index();
            backoff.update(&index, index.unbound_pods().chain(pending.iter()).map(|pod| pod.uid.as_str()));
        }
        let now = now();
        let last_failure = std::cell::LazyCell::new(|| {
            let brakes: Vec<_> =
                self.cluster.index().pools().map(|pool| self.cluster.brake(pool, now)).collect();
            let failure = brakes.iter().find_map(|brake| brake.recent_failure(now));
            failure.map_or(String::new(), |failure| format!(". A recent launch failed: {failure}"))
        });
        pending.retain(|pod| {
            let Some(launches) = backoff.launches_if_waiting(pod, now) else { return true };
            let message = format!(
                "{launches} nodes were launched for this pod and it ran on none; waiting before the next{}",
                *last_failure
            );
            waiting.add(std::slice::from_ref(pod), WaitReason::LaunchesFailing, &message);
            self.events.warning(pod, "FailedScheduling", message);
            false
        });
    }

    async fn execute(
        &self,
        planning: &PlanningGuard<'_>,
        snapshot: &Snapshot,
        plan: &CheckedPlan,
        backoff: &mut PodBackoff,
        waiting: &mut WaitingPods,
    ) {
        let purchases = stream::iter(planning.within_brakes(snapshot, &plan.new_nodes));
        let purchases =
            purchases.map(|node| self.buy(planning, snapshot, node).map_err(|error| (error, &node.pods[..])));
        let bought: Vec<_> = purchases.boxed().buffer_unordered(WRITES_AT_ONCE).collect().await;
        for (claim, pods) in bought.iter().flatten().flatten() {
            backoff.count_launch(claim, pods, now());
        }

        let served: HashSet<_> =
            bought.iter().flatten().flatten().filter_map(|(_, pods)| Some(&pods.first()?.uid)).collect();
        for node in plan
            .new_nodes
            .iter()
            .filter(|node| node.pods.first().is_some_and(|pod| !served.contains(&pod.uid)))
        {
            let history = self.cluster.pool(&node.pool).map(|pool| self.cluster.brake(&pool, now()).history);
            if let Some(failure) = history.map(|it| it.message).filter(|it| !it.is_empty()) {
                let message = format!(
                    "NodePool {} buys few nodes at a time, since its launches fail: {failure}",
                    node.pool
                );
                waiting.add(&node.pods, WaitReason::LaunchesFailing, &message);
            }
        }
        decision::note_waiting_pods(snapshot, plan, waiting);
        let steps = stream::iter(decision::next(snapshot, plan)).map(|step| {
            let pods = if let Step::Assign { pods, .. } = step { pods } else { &[] };
            self.take(step).map_err(move |error| (error, pods))
        });
        let taken: Vec<_> = steps.boxed().buffer_unordered(WRITES_AT_ONCE).collect().await;
        let errors =
            bought.into_iter().filter_map(Result::err).chain(taken.into_iter().filter_map(Result::err));
        for (at, (error, pods)) in errors.filter(|(error, _)| !matches!(error, Error::Blocked(_))).enumerate()
        {
            waiting.add(
                pods,
                WaitReason::WriteFailing,
                &format!("Tenon cannot write its NodeClaim: {error}"),
            );
            if at == 0 {
                self.errors.report(NAME, None, &error);
            }
        }
    }

    /// Returns the new claim's name, and its pods.
    async fn buy<'a>(
        &self,
        planning: &PlanningGuard<'_>,
        snapshot: &Snapshot,
        node: &'a Purchase,
    ) -> Result<Option<(String, &'a [Arc<Pod>])>> {
        let Some(pool) = snapshot.pool(&node.pool) else { return Ok(None) };
        let purpose = Purpose { why: &describe_pods(&node.pods), ..Purpose::default() };
        let claim = planning.create_claim(&pool.object, node, purpose).await?;
        self.announce(&node.pods, &format!("nodeclaim/{}", claim.name()));
        Ok(Some((claim.name().to_owned(), &node.pods)))
    }

    async fn take(&self, step: Step<'_>) -> Result<()> {
        match step {
            Step::Assign { claim, pods } => {
                self.writer
                    .edit_plan(claim, |record| assign_pods(&self.cluster.index(), record, pods))
                    .await?;
                self.announce(pods, &format!("nodeclaim/{claim}"));
            }
            Step::Nominate { node, pods } => {
                let window = self.settings.batch_max_duration.saturating_mul(2).max(SHORTEST_NOMINATION);
                self.cluster.store.update(|index| index.nominate(node, time::after(now(), window)));
                self.announce(pods, &format!("node/{node}"));
            }
            Step::ReportUnplaced(unplaced) => {
                let events =
                    unplaced.pods.iter().map(|pod| Event::warning(pod, "FailedScheduling", &unplaced.reason));
                events.for_each(|event| self.events.publish(event.repeat_after(UNPLACED_REPEAT)));
            }
            Step::ReportNothingOnSale(pool) => {
                let event = Event::warning(
                    &pool.object,
                    "NoCompatibleInstanceTypes",
                    "No available size meets the pool's requirements",
                );
                self.events.publish(event.repeat_after(NOTHING_ON_SALE_REPEAT));
            }
        }
        Ok(())
    }

    fn announce(&self, pods: &[Arc<Pod>], target: &str) {
        for pod in pods.iter().filter(|pod| pod.node.is_none()) {
            self.events.normal(pod, "Nominated", format!("Pod should schedule on: {target}"));
        }
    }
}
