//! Makes kube-scheduler follow the plan: a new node keeps a taint that only the pods planned for it tolerate.
//! kube-scheduler still makes every binding.

mod daemon_room;
mod decision;

use std::{collections::HashMap, sync::Arc, time::Duration};

use tenon_api::PlanRecord;
use tenon_planner::Pod;
use tenon_runtime::{ReconcileErrors, Result, now, reconcile_span};
use tokio::{
    sync::Notify,
    task::{Id, JoinSet},
    time::{Instant, sleep},
};
use tracing::Instrument;

use self::{
    daemon_room::EvictionRounds,
    decision::{Decision, Step, View},
};
use crate::{
    cluster::Cluster,
    events::Recorder,
    settings::Settings,
    writer::{PodWriter, Writer},
};

const NAME: &str = "reservation";
const AT_ONCE: usize = 16;
const SHORTEST_REST: Duration = Duration::from_millis(50);
/// The rest after a decision is this many times its length, which bounds this loop's share of the CPU.
const REST_FACTOR: u32 = 5;
const RETRY: Duration = Duration::from_secs(1);
/// Lets the watch show an eviction, and paces the attempts that a budget refuses.
const AFTER_EVICTION: Duration = Duration::from_secs(2);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub pods: Arc<PodWriter>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub settings: Arc<Settings>,
}

impl Controller {
    /// One loop decides for all claims, because a successor pod can belong to any of them.
    pub async fn run(self) {
        let (changed, this) = (self.cluster.store.waker(|_| true), Arc::new(self));
        let (mut tasks, mut busy) = (JoinSet::<()>::new(), HashMap::<Id, String>::new());
        let mut rounds = EvictionRounds::default();
        loop {
            while let Some(done) = tasks.try_join_next_with_id() {
                busy.remove(&done.map_or_else(|error| error.id(), |(id, ())| id));
            }
            let started = Instant::now();
            let Decision { steps, is_waiting } = {
                let (index, ownership) = (&this.cluster.index(), &this.cluster.ownership);
                let busy = busy.values().map(String::as_str).collect();
                decision::next(&View { index, ownership, settings: &this.settings, busy }, &mut rounds, now())
            };
            for (claim, step) in steps.into_iter().take(AT_ONCE - busy.len()) {
                let task = this.clone().take(claim.clone(), step, changed.clone());
                busy.insert(tasks.spawn(task.instrument(reconcile_span(NAME, &claim))).id(), claim);
            }
            sleep((started.elapsed() * REST_FACTOR).max(SHORTEST_REST)).await;
            tokio::select! {
                () = changed.notified() => {}
                () = sleep(RETRY), if is_waiting || !busy.is_empty() => {}
            }
        }
    }

    async fn take(self: Arc<Self>, claim: String, step: Step, done: Arc<Notify>) {
        let outcome = match step {
            Step::Tolerate(pods) => self.tolerate(&claim, &pods).await,
            Step::Unreserve => self.unreserve(&claim).await,
            Step::End(seen) => {
                let end = |plan: &mut PlanRecord| {
                    // If pods were assigned since the decision, the node is kept for them in turn.
                    if *plan == *seen {
                        (plan.reserved, plan.pods, plan.expects) = Default::default();
                    }
                };
                self.writer.edit_plan(&claim, end).await.map(drop)
            }
            Step::RemoveTaint { node, taint } => self
                .writer
                .edit_node(&node, |node| node.taints.retain(|known| !known.same_slot(&taint)))
                .await
                .map(drop),
            Step::MakeRoom { daemon, unplanned } => self.make_room(&daemon, &unplanned).await,
        };
        if let Err(error) = outcome {
            self.errors.report(NAME, Some(&claim), &error);
            sleep(RETRY).await;
        }
        done.notify_one();
    }

    async fn unreserve(&self, claim: &str) -> Result<()> {
        self.writer.edit_plan(claim, |plan| plan.reserved = false).await.map(drop)
    }

    async fn tolerate(&self, claim: &str, pods: &[Arc<Pod>]) -> Result<()> {
        let Some(claim) = self.cluster.claim(claim) else { return Ok(()) };
        for pod in pods {
            match self.pods.tolerate_reservation(pod, claim.uid()).await {
                Ok(()) => {}
                Err(error) if !PodWriter::is_refusal(&error) => return Err(error),
                // The pods stay assigned, and the node opens to all.
                Err(error) => {
                    let message = format!(
                        "The node is not reserved, because pod {} cannot be patched: {error}",
                        pod.id()
                    );
                    self.events.warning(&claim, "ReservationSkipped", message);
                    return self.unreserve(claim.name()).await;
                }
            }
        }
        Ok(())
    }

    async fn make_room(&self, daemon: &Pod, unplanned: &[Arc<Pod>]) -> Result<()> {
        for pod in unplanned {
            match self.pods.evict(pod).await {
                Ok(false) => {}
                Ok(true) => self.events.normal(
                    pod,
                    "Evicted",
                    format!("Evicted pod: it took the room planned for {}", daemon.id()),
                ),
                Err(error) if error.code() == Some(429) => {}
                Err(error) => return Err(error),
            }
        }
        sleep(AFTER_EVICTION).await;
        Ok(())
    }
}
