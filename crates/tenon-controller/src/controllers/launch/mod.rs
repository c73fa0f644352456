//! Gets a VM for each claim in the phase `Launching`, falling back from offering to offering.

mod decision;

use std::{sync::Arc, time::Duration};

use tenon_api::{
    Choice, ClaimPhase, Condition, Labels, NodeClaim, NodeClaimStatus,
    names::{annotation, condition::LAUNCHED},
};
use tenon_cloud::Instance;
use tenon_planner::{Catalog, Ledger, launch};
use tenon_runtime::{ReconcileErrors, Requeue, Result, Write};

use self::decision::{NO_CAPACITY, Reaction, Step, View};
use crate::{
    brake_writer::BrakeWriter,
    cluster::Cluster,
    events::Recorder,
    machines::{MachineLock, MeteredMachines},
    planning::Buyer,
    writer::{Writer, add_finalizer, set_condition},
};

/// A launch spends most of its time waiting for the cloud, which has rate limits of its own.
const AT_ONCE: usize = 250;
/// For the claim and its class, which are read from memory.
const POLL: Duration = Duration::from_secs(1);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub machines: Arc<MeteredMachines>,
    pub buyer: Arc<Buyer>,
    pub brakes: Arc<BrakeWriter>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
}

impl Controller {
    pub async fn run(self) {
        // Metrics count launches as a part of the lifecycle.
        self.cluster
            .store
            .claim_queue()
            .run(&self.errors, "lifecycle", AT_ONCE, |name| self.reconcile(name))
            .await;
    }

    fn launching(&self, name: &str) -> Option<Arc<NodeClaim>> {
        self.cluster.claim(name).filter(|claim| self.cluster.index().phase(claim) == ClaimPhase::Launching)
    }

    async fn reconcile(&self, name: String) -> Result<Requeue> {
        // The lock comes before the claim is read, so that a deletion either waits for the launch or prevents it.
        let Some((machine, claim)) =
            self.machines.try_lock(&name).and_then(|lock| Some((lock, self.launching(&name)?)))
        else {
            return Ok(None);
        };
        self.writer.gate().check(Write::Launch)?;
        // This writes the first conditions, all unknown. The launch's deadline counts from them.
        self.writer.edit_claim_status(&name, |_| {}).await?;

        let catalog = self.cluster.market.catalog(claim.class());
        let class = &self.cluster.classes.state(claim.class());
        match decision::next(&View { claim: &claim, class, has_catalog: catalog.is_some() }) {
            Step::AwaitClass(condition) => {
                self.writer.set_claim_condition(&claim, condition).await?;
                return Ok(Some(POLL));
            }
            Step::Fail { reason, message } => self.brakes.fail_claim(&claim, reason, &message).await?,
            Step::Create => {
                // A claim that was written by hand lacks these.
                let catalog = catalog.unwrap_or_default();
                let prepare = |claim: &mut NodeClaim| {
                    claim.metadata.labels = Some(launch::own_labels(claim, &catalog));
                    add_finalizer(claim.metadata.finalizers.get_or_insert_default());
                };
                self.writer.edit_claim(&name, prepare).await?;
                tokio::select! {
                    outcome = self.create(&machine, &name) => outcome?,
                    () = self.until_abandoned(&name) => {}
                }
            }
        }
        Ok(None)
    }

    /// A cloud operation can hang for longer than its claim lives. Termination removes whatever it has made.
    async fn until_abandoned(&self, name: &str) {
        let is_wanted =
            || self.cluster.claim(name).is_some_and(|claim| !self.cluster.index().phase(&claim).is_leaving());
        while is_wanted() {
            tokio::time::sleep(POLL).await;
        }
    }

    async fn create(&self, machine: &MachineLock<'_>, name: &str) -> Result<()> {
        let mut tried = Vec::new();
        let mut last_failure = "no available offering meets the claim's requirements".to_owned();
        while let Some(claim) = self.launching(name) {
            let catalog = self.cluster.overlaid_catalog(&claim).unwrap_or_default();
            let Some(choice) = self.next_choice(&claim, &catalog, &tried).await? else {
                let message = format!("Nothing can be launched: {last_failure}");
                return self.brakes.fail_claim(&claim, NO_CAPACITY, &message).await;
            };
            let error = match machine.create(&claim, &choice).await {
                Ok(instance) => return self.record(&claim, &catalog, instance).await,
                Err(error) => error,
            };
            match decision::after_error(&error, &choice, self.writer.gate().check(Write::Launch).is_ok()) {
                Reaction::TryAnother(cause) => {
                    self.events.warning(&claim, NO_CAPACITY, &cause);
                    last_failure = cause;
                    tried.push(choice);
                }
                Reaction::Fail { reason, message } => {
                    return self.brakes.fail_claim(&claim, reason, &message).await;
                }
                Reaction::Retry(condition) => {
                    if let Some(condition) = condition {
                        self.writer.set_claim_condition(&claim, condition).await?;
                    }
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }

    async fn next_choice(
        &self,
        claim: &NodeClaim,
        catalog: &Catalog,
        tried: &[Choice],
    ) -> Result<Option<Choice>> {
        if let Some(planned) = decision::planned_choice(claim, catalog, tried) {
            return Ok(Some(planned));
        }
        if let Some(fallback) = self.plan_fallback(claim, catalog, tried).await? {
            return Ok(Some(fallback));
        }
        // What has used up the quota may be this claim's own VM, from an attempt before a restart.
        let vm = self.machines.get("lifecycle", claim).await?;
        Ok(vm.map(|vm| vm.choice).filter(|choice| !tried.contains(choice)))
    }

    /// Puts the cheapest offering that limits, quota and spend allow in the claim's plan.
    async fn plan_fallback(
        &self,
        claim: &NodeClaim,
        catalog: &Catalog,
        tried: &[Choice],
    ) -> Result<Option<Choice>> {
        let _planning = self.buyer.lock().await;
        // What the claim itself takes, and the nodes that it replaces, is free to spend again.
        let (mut snapshot, replaced) = (self.cluster.snapshot(), claim.plan().replaces);
        // Its pods still count towards a spot policy's shares.
        let own = snapshot.nodes.iter().filter(|node| node.claim_name() == claim.name());
        snapshot.pending.extend(own.flat_map(|node| node.movable_pods()).cloned());
        snapshot.nodes.retain(|node| {
            node.claim_name() != claim.name() && !replaced.iter().any(|old| old == node.claim_name())
        });
        tenon_state::set_quota_and_spend(&mut snapshot, &*self.cluster);

        let pool = claim
            .pool()
            .and_then(|name| snapshot.pool(name))
            .filter(|pool| pool.object.class() == claim.class());
        // The pool's own catalog heeds its spot policy.
        let choices =
            launch::choices(claim, pool.map_or(catalog, |pool| &pool.catalog), &Ledger::new(&snapshot));
        drop(snapshot);
        let Some(choice) = choices.into_iter().find(|choice| !tried.contains(choice)) else {
            return Ok(None);
        };
        let price = catalog.find(&choice).and_then(|(_, offering)| offering.price);
        self.writer
            .edit_plan(claim.name(), |plan| (plan.choice, plan.price) = (Some(choice.clone()), price))
            .await?;
        Ok(Some(choice))
    }

    /// Labels are written first, so that a claim that is `Launched` always has them.
    async fn record(&self, claim: &NodeClaim, catalog: &Catalog, vm: Instance) -> Result<()> {
        let plain = self.cluster.market.catalog(claim.class()).unwrap_or_default();
        let overlays = overlay_annotations(&plain, catalog, &vm.choice);
        let describe = |claim: &mut NodeClaim| {
            claim.metadata.labels.get_or_insert_default().extend(vm.labels.clone());
            claim
                .metadata
                .annotations
                .get_or_insert_default()
                .extend(overlays.clone().into_iter().chain(vm.annotations.clone()));
        };
        self.writer.edit_claim(claim.name(), describe).await?;
        let price = catalog.find(&vm.choice).and_then(|(_, offering)| offering.price);
        let message =
            format!("{}{}", vm.choice, price.map(|price| format!(" at ${price:.4}/h")).unwrap_or_default());
        let launched = |status: &mut NodeClaimStatus| {
            status.provider_id = Some(vm.provider_id.clone());
            status.image_id.clone_from(&vm.image_id);
            (status.capacity, status.allocatable) = (vm.capacity.to_list(), vm.allocatable.to_list());
            set_condition(&mut status.conditions, claim, Condition::met(LAUNCHED, &message));
        };
        self.writer.edit_claim_status(claim.name(), launched).await.map(drop)
    }
}

/// Says whether NodeOverlays changed the offering's price or capacity.
fn overlay_annotations(plain: &Catalog, overlaid: &Catalog, choice: &Choice) -> Labels {
    let changes = plain.find(choice).zip(overlaid.find(choice)).into_iter().flat_map(
        |((size, offering), (new_size, new))| {
            [
                (annotation::PRICE_OVERLAY_APPLIED, offering.price != new.price),
                (annotation::CAPACITY_OVERLAY_APPLIED, size.capacity != new_size.capacity),
            ]
        },
    );
    changes.filter(|(_, changed)| *changed).map(|(key, _)| (key.to_owned(), "true".to_owned())).collect()
}
