//! Removes a deleted claim or Node: drains the node, deletes the VM, and removes the finalizers.

mod decision;
mod drain;
mod pod_step;

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tenon_api::{
    Condition, NodeClaim,
    names::condition::{INSTANCE_TERMINATING, VOLUMES_DETACHED},
};
use tenon_cloud::{Deletion, InstanceState};
use tenon_runtime::{ReconcileErrors, Requeue, Result, Write, now};
use tenon_state::{Change, NodeInfo};

use self::{
    decision::{Done, Drain, Step, View},
    drain::{Attempts, Drainer},
};
use crate::{
    cluster::Cluster,
    events::Recorder,
    machines::{MachineLock, MeteredMachines},
    metrics::Metrics,
    reader::{LivePods, Reader},
    settings::Settings,
    writer::{PodWriter, Writer, remove_finalizer},
};

const NAME: &str = "termination";
const AT_ONCE: usize = 100;
const LAUNCH_POLL: Duration = Duration::from_secs(1);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub reader: Arc<Reader>,
    pub writer: Arc<Writer>,
    pub pods: Arc<PodWriter>,
    pub machines: Arc<MeteredMachines>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    pub errors: ReconcileErrors,
    pub settings: Arc<Settings>,
    pub process_started_at: Timestamp,
}

impl Controller {
    pub async fn run(self) {
        let store = &self.cluster.store;
        let claims = store.claim_queue();
        let nodes = store.queue(|change| if let Change::Node(name) = change { Some(name) } else { None });
        store.index().nodes().for_each(|node| nodes.add(&node.name));
        let drainer = &Drainer {
            store,
            reader: &self.reader,
            pods: &self.pods,
            events: &self.events,
            attempts: Attempts::default(),
        };
        tokio::join!(
            claims.run(&self.errors, NAME, AT_ONCE, |name| self.reconcile_claim(drainer, name)),
            nodes.run(&self.errors, NAME, AT_ONCE, |name| self.reconcile_orphaned_node(drainer, name)),
        );
    }

    fn decide(&self, claim: &NodeClaim, done: &Done) -> Step {
        let (index, process_started_at) = (&self.cluster.index(), self.process_started_at);
        decision::next(&View { index, claim, settings: &self.settings, process_started_at, done }, now())
    }

    async fn reconcile_claim(&self, drainer: &Drainer<'_>, name: String) -> Result<Requeue> {
        let Some(claim) = &self.cluster.claim(&name) else { return Ok(None) };
        let mut done = Done::default();
        let mut step = self.decide(claim, &done);
        if let Step::Wait(wait) = step {
            return Ok(wait);
        }
        let Some(machine) = self.machines.try_lock(&name) else { return Ok(Some(LAUNCH_POLL)) };
        self.writer.gate().check(Write::Removal)?;
        loop {
            if let Break(wait) = self.take(step, claim, &machine, drainer, &mut done).await? {
                return Ok(wait);
            }
            step = self.decide(claim, &done);
        }
    }

    async fn take(
        &self,
        step: Step,
        claim: &NodeClaim,
        machine: &MachineLock<'_>,
        drainer: &Drainer<'_>,
        done: &mut Done,
    ) -> Result<ControlFlow<Requeue>> {
        let deadline = claim.termination_deadline();
        match step {
            Step::Wait(wait) => return Ok(Break(wait)),
            Step::DeleteClaim => {
                return self
                    .writer
                    .delete_claim(claim, "someone has deleted its Node")
                    .await
                    .map(|()| Break(None));
            }
            Step::ReadNode => {
                self.read_node(claim).await?;
                done.node_read = true;
            }
            Step::ReadPods(node) => {
                done.has_workload_pods = Some(match self.reader.pods_on(&node.name).await? {
                    LivePods::All(pods) => pods.iter().any(|pod| !pod.shape.belongs_to_node()),
                    LivePods::Unreadable(_) => true,
                });
            }
            Step::TaintNode(node) => {
                if let Some(deadline) = deadline {
                    self.announce_deadline(claim, &node, deadline).await?;
                }
                self.writer.taint_and_delete_node(&node).await?;
                done.node_tainted = true;
            }
            Step::CheckVm(node) => {
                let is_gone = drainer.attempts.is_due(&node.uid)
                    && self
                        .machines
                        .get(NAME, claim)
                        .await?
                        .is_none_or(|vm| vm.state != InstanceState::Alive);
                done.is_vm_gone = Some(is_gone);
            }
            Step::Drain(node) => done.drain = Some(drainer.drain(&node, deadline).await?),
            Step::Report { node, conditions, wait } => {
                self.report(claim, &node, conditions, wait.is_some()).await?;
                done.drain_reported = true;
                if wait.is_some() {
                    return Ok(Break(wait));
                }
            }
            Step::EvictLatePods(node) => match drainer.evict_late_pods(&node, deadline).await? {
                Drain::Waiting { recheck, .. } => return Ok(Break(Some(recheck))),
                Drain::Over => done.late_pods_evicted = true,
            },
            Step::DeleteVm => return self.delete_vm(claim, machine).await.map(Break),
        }
        Ok(Continue(()))
    }

    async fn read_node(&self, claim: &NodeClaim) -> Result<()> {
        let known = self.cluster.index().node_of(claim).map(|node| node.name.clone());
        match known.or_else(|| claim.provider_id().and(self.machines.node_name(claim.into()))) {
            Some(name) => self.reader.refresh::<Node>(&name).await.map(drop),
            None => Ok(()),
        }
    }

    async fn announce_deadline(&self, claim: &NodeClaim, node: &NodeInfo, deadline: Timestamp) -> Result<()> {
        self.writer.end_drain_by(claim.name(), deadline).await?;
        let message = format!("All pods will be deleted by {deadline}");
        self.events.warning(claim, "TerminationGracePeriodExpiring", &message);
        self.events.warning(node, "TerminationGracePeriodExpiring", &message);
        Ok(())
    }

    async fn report(
        &self,
        claim: &NodeClaim,
        node: &NodeInfo,
        conditions: Vec<Condition>,
        is_waiting: bool,
    ) -> Result<()> {
        for condition in conditions {
            if is_waiting && condition.kind == VOLUMES_DETACHED {
                self.events.normal(
                    node,
                    "AwaitingVolumeDetachment",
                    format!("The VM stays while {}", condition.message),
                );
            }
            self.writer.set_claim_condition(claim, condition).await?;
        }
        Ok(())
    }

    async fn delete_vm(&self, claim: &NodeClaim, machine: &MachineLock<'_>) -> Result<Requeue> {
        self.writer
            .set_claim_condition(claim, Condition::met(INSTANCE_TERMINATING, "Deleting the VM"))
            .await?;
        let deletion = machine.delete(claim).await?;
        if deletion == Deletion::InProgress {
            return Ok(Some(decision::deletion_poll(claim, self.settings.deletion_poll_interval, now())));
        }
        // The VM may have joined while it was being deleted.
        let nodes: Vec<_> = self.cluster.index().nodes_of(claim).cloned().collect();
        for node in nodes {
            self.delete_node_and_finalize(&node).await?;
        }
        let finalize =
            |claim: &mut NodeClaim| claim.metadata.finalizers.iter_mut().for_each(remove_finalizer);
        // The index can still hold a claim that an earlier pass has finalized, which must not count twice.
        if self.writer.edit_claim(claim.name(), finalize).await? {
            self.metrics.claim_terminated(claim);
            if deletion == Deletion::Disowned {
                let message =
                    "The Node is gone. The VM lacks this cluster's tags, so it is left running and billing";
                self.events.warning(claim, "Finalized", message);
            } else {
                self.events.normal(claim, "Finalized", "The VM and the Node are gone");
            }
        }
        Ok(None)
    }

    async fn delete_node_and_finalize(&self, node: &NodeInfo) -> Result<()> {
        if node.deleted_at.is_none() {
            self.writer.delete_node(node).await?;
        }
        if node.has_finalizer()
            && self.writer.edit_node(&node.name, |node| remove_finalizer(&mut node.finalizers)).await?
        {
            self.metrics.node_terminated(node);
            self.events.normal(node, "Finalized", "The Node is released");
        }
        Ok(())
    }

    /// Drains a deleted Node whose claim was removed by force. The garbage collector's sweep deletes its VM.
    async fn reconcile_orphaned_node(&self, drainer: &Drainer<'_>, name: String) -> Result<Requeue> {
        let is_due = |node: &Arc<NodeInfo>| {
            node.has_finalizer()
                && node.deleted_at.is_some()
                && self.cluster.ownership.is_orphaned(&self.cluster.index(), node)
        };
        let Some(node) = self.cluster.index().node(&name).cloned().filter(is_due) else { return Ok(None) };
        self.writer.gate().check(Write::Removal)?;
        self.writer.taint_and_delete_node(&node).await?;
        let drain = match drainer.drain(&node, None).await? {
            Drain::Over => drainer.evict_late_pods(&node, None).await?,
            waiting => waiting,
        };
        let wait = decision::orphan_wait(node.is_ready(), &drain);
        if wait.is_none() {
            self.delete_node_and_finalize(&node).await?;
        }
        Ok(wait)
    }
}
