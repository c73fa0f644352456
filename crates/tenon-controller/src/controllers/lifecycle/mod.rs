//! Takes a launched claim to a working node, keeps its status current, and enforces its deadlines and its expiry.

mod bootstrap;
mod decision;
mod initialization;
mod registration;
mod upkeep;

use std::{sync::Arc, time::Duration};

use tenon_api::{
    Condition, NodeClaim, NodeClaimStatus, Status, Taint,
    names::{
        condition::{CONSOLIDATABLE, INITIALIZED, REGISTERED},
        label, taint,
    },
};
use tenon_runtime::{ReconcileErrors, Requeue, Result, Write, now};
use tenon_state::{Change, NodeInfo};

pub use self::decision::RECOVERY_GRACE;
use self::{
    bootstrap::Bootstraps,
    decision::{Decision, Step, View},
    upkeep::{Advice, Upkeep},
};
use crate::{
    brake_writer::BrakeWriter,
    cluster::Cluster,
    events::{Event, Recorder},
    machines::MeteredMachines,
    metrics::Metrics,
    settings::Settings,
    writer::{Writer, set_condition},
};

const NAME: &str = "lifecycle";
const AT_ONCE: usize = 250;
/// The API server keeps an event for an hour by default.
const ADVICE_REPEAT: Duration = Duration::from_hours(1);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub machines: Arc<MeteredMachines>,
    pub brakes: Arc<BrakeWriter>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    pub errors: ReconcileErrors,
    pub settings: Arc<Settings>,
}

impl Controller {
    pub async fn run(self) {
        let store = &self.cluster.store;
        let (claims, joins) = (store.claim_queue(), store.claim_queue());
        let bootstraps =
            Bootstraps { cluster: &self.cluster, machines: &self.machines, brakes: &self.brakes };
        // A pool's consolidateAfter applies to the claims that it has already.
        let pools = store.queue(|change| if let Change::PoolSpec(name) = change { Some(name) } else { None });
        let enqueue_claims = |pool: String| {
            store.index().claims_of(&pool).for_each(|claim| claims.add(claim.name()));
            async { Ok(None) }
        };
        tokio::join!(
            pools.run(&self.errors, NAME, 1, enqueue_claims),
            claims.run(&self.errors, NAME, AT_ONCE, |name| self.reconcile(name)),
            joins.run(&self.errors, NAME, usize::MAX, |name| bootstraps.reconcile(name)),
        );
    }

    fn decide(&self, claim: &NodeClaim) -> Decision {
        let (pool, gate) = (self.cluster.pool_of(claim), self.writer.gate());
        let view = View {
            index: &self.cluster.index(),
            claim,
            pool: pool.as_deref(),
            settings: &self.settings,
            may_launch: gate.check(Write::Launch).is_ok(),
            stable_for: gate.stable_for(),
        };
        decision::next(&view, now())
    }

    async fn reconcile(&self, name: String) -> Result<Requeue> {
        let Some(claim) = &self.cluster.claim(&name) else { return Ok(None) };
        let Decision { steps, mut requeue } = self.decide(claim);
        for step in steps {
            match step {
                Step::Delete(reason) => {
                    self.writer.delete_claim(claim, &reason).await?;
                    self.metrics.claim_disrupted(claim, reason.trim_end_matches("Error"));
                }
                Step::Expire { was_initialized } => match self.expire(claim, was_initialized).await? {
                    Some(delay) => requeue = Some(requeue.map_or(delay, |wait| wait.min(delay))),
                    None => return Ok(None),
                },
                Step::SetCondition(condition) => self.writer.set_claim_condition(claim, condition).await?,
                Step::Fail { reason, message } => self.brakes.fail_claim(claim, reason, &message).await?,
                Step::Register(node) => self.register(claim, &node).await?,
                Step::Initialize(node) => self.initialize(claim, &node).await?,
                Step::Upkeep(upkeep) => self.keep_up(claim, &upkeep).await?,
            }
        }
        Ok(requeue)
    }

    /// Returns the brake's delay, if it has one.
    async fn expire(&self, claim: &NodeClaim, was_initialized: bool) -> Result<Requeue> {
        let message = format!("The node has reached its expireAfter of {}", claim.spec.node.expire_after);
        self.writer.gate().check(Write::Removal)?;
        if !was_initialized {
            self.brakes.record_failure(claim, "Expired", &format!("{message} before it was ready")).await?;
        }
        let delay = self.brakes.remove(claim, "Expired").await?;
        if delay.is_none() {
            self.events.normal(claim, "Expired", message);
        }
        Ok(delay)
    }

    async fn register(&self, claim: &NodeClaim, node: &NodeInfo) -> Result<()> {
        if node.label(label::REGISTERED).is_none() || !node.has_finalizer() {
            if !node.has_taint(taint::UNREGISTERED) {
                let message = format!(
                    "Node {} joined without the taint {}, so pods may be on it early",
                    node.name,
                    Taint::unregistered()
                );
                self.events.warning(claim, "UnregisteredTaintMissing", message);
            }
            let (annotations, sync) =
                (registration::node_annotations(claim), |node: &mut _| registration::sync_node(claim, node));
            if !self.writer.edit_node_and_annotate(&node.name, &annotations, sync).await? {
                return Ok(());
            }
            self.metrics.node_created(claim);
        }
        if let Err(error) = self.machines.registered(claim).await {
            // A bootstrap token expires by itself, so this is no reason to keep pods waiting.
            tracing::warn!(claim = claim.name(), %error, "cannot clean up after the join");
        }
        let registered = |status: &mut NodeClaimStatus| {
            status.node_name = Some(node.name.clone());
            set_condition(
                &mut status.conditions,
                claim,
                Condition::met(REGISTERED, format!("Node {} joined", node.name)),
            );
        };
        self.writer.edit_claim_status(claim.name(), registered).await.map(drop)
    }

    async fn initialize(&self, claim: &NodeClaim, node: &NodeInfo) -> Result<()> {
        let label = |node: &mut NodeInfo| {
            drop(Arc::make_mut(&mut node.labels).insert(label::INITIALIZED.into(), "true".into()))
        };
        self.writer.edit_node(&node.name, label).await?;
        self.brakes.record_success(claim).await?;
        let initialized = Condition::met(INITIALIZED, format!("Node {} is ready for pods", node.name));
        self.writer.set_claim_condition(claim, initialized).await
    }

    async fn keep_up(&self, claim: &NodeClaim, upkeep: &Upkeep) -> Result<()> {
        self.advise_pods(&upkeep.node);
        if let Some(failed_at) = upkeep.failed_at {
            // Its pods will be bought another node, which may fare the same.
            let message = format!("Node {} turned NotReady soon after it joined", upkeep.node);
            self.brakes.record_loss(claim, upkeep.loss, failed_at, &message).await?;
        }
        if upkeep.consistency.status == Status::False {
            self.events.warning(claim, "FailedConsistencyCheck", &upkeep.consistency.message);
        }
        let update = |status: &mut NodeClaimStatus| {
            status.last_pod_event_time = upkeep.last_pod_event;
            if upkeep.is_consolidatable {
                set_condition(&mut status.conditions, claim, Condition::met(CONSOLIDATABLE, ""));
            } else {
                status.conditions.remove(CONSOLIDATABLE);
            }
            set_condition(&mut status.conditions, claim, upkeep.consistency.clone());
        };
        self.writer.edit_claim_status(claim.name(), update).await.map(drop)
    }

    fn advise_pods(&self, node: &str) {
        let (index, now) = (self.cluster.index(), now());
        for pod in index.pods_on(node).filter(|pod| pod.deleted_at.is_none()) {
            for Advice { is_warning, reason, message } in upkeep::advice(&index, pod, now) {
                let event = if is_warning {
                    Event::warning(pod, reason, message)
                } else {
                    Event::normal(pod, reason, message)
                };
                self.events.publish(event.repeat_after(ADVICE_REPEAT));
            }
        }
    }
}
