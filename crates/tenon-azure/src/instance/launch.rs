//! Creates a claim's VM, or adopts the one that it has.

use std::{sync::Arc, time::Duration};

use kube::Client;
use tenon_api::{Choice, Labels, NodeClaim};
use tenon_cloud::{CloudError, Instance, Write};
use tenon_planner::Catalog;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    Inventory, Pools,
    request::Machine,
    resource::Resource,
    tags::{CLASS_HASH, KUBERNETES_VERSION},
    vm_name,
};
use crate::{
    arm::{Arm, ArmError, Kind, Pace, Refusal},
    bootstrap::{Route, Tokens},
    catalog::{Mark, Market, Reservation, Verdict, judge},
    class::{self, Resolved},
    options::Options,
};

pub(crate) struct Launcher {
    pub arm: Arc<Arm>,
    pub client: Client,
    pub options: Arc<Options>,
    pub market: Arc<Market>,
    pub inventory: Arc<Inventory>,
    pub tokens: Tokens,
    pub pools: Pools,
}

impl Launcher {
    /// `refusal` is why the class may launch nothing new, if it may not.
    pub async fn create(
        &self,
        claim: &NodeClaim,
        choice: &Choice,
        class: &Resolved,
        refusal: Option<CloudError>,
    ) -> Result<Instance, CloudError> {
        if let Some(vm) = self.settled_vm(claim.name()).await? {
            info!(claim = claim.name(), vm = vm.name, "adopted an existing VM");
            let version = vm.tag(KUBERNETES_VERSION).map_or(class.version.to_string(), str::to_owned);
            let annotations = class::annotations(class, vm.tag(CLASS_HASH).unwrap_or(&class.hash), &version);
            return Ok(described(
                Instance { annotations, ..vm.instance(claim.name(), &self.arm.scope) },
                &*self.catalog(class)?,
            ));
        }
        if let Some(refusal) = refusal {
            return Err(refusal);
        }

        let unavailable =
            |code: &str, message: String| CloudError::Unavailable { code: code.into(), message };
        let not_offered = || unavailable("OfferingUnavailable", format!("{choice} is not on offer"));
        let catalog = self.catalog(class)?;
        catalog.find(choice).filter(|(_, offering)| offering.available).ok_or_else(not_offered)?;
        let sku = self.market.sku(&choice.instance_type).ok_or_else(not_offered)?;
        let image = class.settings.image_for(&sku).ok_or_else(not_offered)?;
        let reservation = (self.market.reserve(claim.name(), choice)).map_err(|quota| {
            unavailable("QuotaExhausted", format!("the vCPU quota {quota} has no room for {choice}"))
        })?;

        let name = vm_name(claim.name());
        let instance = Instance {
            claim: claim.name().into(),
            provider_id: self.arm.scope.provider_id(&name),
            choice: choice.clone(),
            created_at: Some(tenon_runtime::now()),
            image_id: Some(image.id.clone()),
            annotations: class::annotations(class, &class.hash, &class.version.to_string()),
            ..Instance::default()
        };
        let instance = described(instance, &catalog);
        let mut machine = Machine {
            scope: &self.arm.scope,
            name: &name,
            class,
            sku: &sku,
            choice,
            image,
            placement: class.settings.ephemeral_placement(&sku),
            tags: self.inventory.owner.tags(claim.name(), class),
            custom_data: None,
        };
        if Route::of(&class.spec) == Route::Script {
            // The script is rendered later, when the VM is paid for.
            self.template_secrets(class).await?;
        } else {
            let mut labels = tenon_planner::launch::own_labels(claim, &catalog);
            labels.extend(instance.labels.clone());
            machine.custom_data = Some(self.payload(claim, &labels, class, &sku).await?);
        }

        let attempt = Attempt { market: &self.market, choice, began: Some(Instant::now()) };
        let built = self.build(&mut machine, &reservation).await;
        attempt.end();
        match built {
            Ok(()) => {
                self.market.zone_served(&choice.zone);
                Ok(instance)
            }
            Err(ArmError::Refused(refusal)) if refusal.status < 500 => {
                let error = self.react(&refusal, choice);
                // A refused request leaves no VM; a failed operation leaves one that holds the name.
                if refusal.status == 0 {
                    self.discard(claim.name()).await?;
                }
                self.market.vacated(claim.name());
                Err(error)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn catalog(&self, class: &Resolved) -> Result<Arc<Catalog>, CloudError> {
        self.market
            .catalog(&class.settings)
            .ok_or_else(|| CloudError::retry("Azure's VM sizes are not known yet"))
    }

    /// The claim's VM once its creation has ended well. One whose creation failed is removed.
    async fn settled_vm(&self, claim: &str) -> Result<Option<Resource>, CloudError> {
        let mut pace = Pace::new(&self.arm);
        while let Some(vm) = self.inventory.find(Kind::Vm, claim).await? {
            self.check_ours(Kind::Vm, &vm, claim)?;
            if let Some(refusal) = vm.failed_create() {
                self.react(&refusal, &vm.choice(&self.arm.scope));
                self.discard(claim).await?;
                self.market.vacated(claim);
                return Ok(None);
            }
            if !vm.is("Creating") && !vm.is("Deleting") {
                return Ok(Some(vm));
            }
            pace.wait(None).await?;
        }
        // Launching again would replace the token in the custom data of a VM that the read missed.
        let nic = self.inventory.confirm_no_vm(claim).await?;
        nic.map_or(Ok(()), |nic| self.check_ours(Kind::Nic, &nic, claim)).map(|()| None)
    }

    /// A launch would overwrite whatever has the claim's name.
    fn check_ours(&self, kind: Kind, resource: &Resource, claim: &str) -> Result<(), CloudError> {
        if self.inventory.owner.claim_of(resource) == Some(claim) {
            return Ok(());
        }
        Err(CloudError::Invalid(format!("the {kind} {} exists and is not this cluster's", resource.name)))
    }

    async fn build(&self, machine: &mut Machine<'_>, reservation: &Reservation<'_>) -> Result<(), ArmError> {
        let asked = Instant::now();
        match self.put_nic(machine, None).await {
            Err(ArmError::Refused(refusal)) if refusal.code == "InvalidResourceReference" => {
                self.put_nic(machine, Some(asked)).await?;
            }
            other => other?,
        }

        let id = self.arm.scope.id(Kind::Vm, machine.name);
        let operation = loop {
            let body = machine.vm().map_err(|error| ArmError::Unanswered(error.to_string()))?;
            match self.arm.put(&id, &body, Write::Launch).await {
                Err(ArmError::Refused(refusal))
                    if machine.placement.is_some() && is_about_ephemeral_disk(&refusal) =>
                {
                    warn!(vm = machine.name, %refusal, "Azure refused the ephemeral OS disk; using a managed one");
                    machine.placement = None;
                }
                other => break other?,
            }
        };
        reservation.accepted();
        operation.finish(&self.arm).await
    }

    async fn put_nic(&self, machine: &Machine<'_>, listed_after: Option<Instant>) -> Result<(), ArmError> {
        let pools = self.pools.of(&self.arm, &machine.class.spec, listed_after).await?;
        let id = self.arm.scope.id(Kind::Nic, machine.name);
        self.arm.put(&id, &machine.nic(&pools), Write::Launch).await?.finish(&self.arm).await
    }

    /// Marks what the refusal rules out, and says what the caller should do next.
    fn react(&self, refusal: &Refusal, choice: &Choice) -> CloudError {
        let (code, message) = (refusal.code.clone(), refusal.message.clone());
        let sku = self.market.sku(&choice.instance_type);
        match sku.map_or(Verdict::Other, |sku| judge(refusal, &sku, choice, &self.options)) {
            Verdict::Avoid(mark, lifetime) => {
                info!(%choice, code, ?mark, ?lifetime, "avoiding offerings after a refused launch");
                self.market.avoid(mark, lifetime);
                CloudError::Unavailable { code, message }
            }
            Verdict::Exhausted => CloudError::Exhausted { code, message },
            Verdict::Other if matches!(refusal.status, 400 | 403 | 404) && !is_transient(refusal) => {
                CloudError::Invalid(format!("Azure refused the launch: {refusal}"))
            }
            Verdict::Other => CloudError::retry(refusal),
        }
    }

    async fn discard(&self, claim: &str) -> Result<(), ArmError> {
        self.inventory
            .start_deleting(Kind::Vm, &vm_name(claim), Write::Discard)
            .await?
            .finish(&self.arm)
            .await
    }
}

/// A create that is abandoned while Azure still works on it gets no refusal to learn from. If it took long, the
/// next claim should try another offering.
struct Attempt<'a> {
    market: &'a Market,
    choice: &'a Choice,
    began: Option<Instant>,
}

impl Attempt<'_> {
    const SLOW: Duration = Duration::from_mins(3);
    const AVOIDANCE: Duration = Duration::from_mins(5);

    fn end(mut self) {
        self.began = None;
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if self.began.is_some_and(|began| began.elapsed() >= Self::SLOW) {
            info!(choice = %self.choice, "avoiding an offering whose launch did not end");
            self.market.avoid(Mark::offering(self.choice), Self::AVOIDANCE);
        }
    }
}

fn is_about_ephemeral_disk(refusal: &Refusal) -> bool {
    let text = refusal.to_string().to_lowercase();
    text.contains("ephemeral") || text.contains("diffdisk")
}

/// Refusals about the NIC of an earlier attempt, which pass by themselves.
fn is_transient(refusal: &Refusal) -> bool {
    refusal.code.starts_with("Nic") || refusal.code.starts_with("Retryable")
}

/// Adds what the catalog knows. An adopted VM's size may have left it.
fn described(mut instance: Instance, catalog: &Catalog) -> Instance {
    use tenon_api::names::label::{CAPACITY_TYPE, INSTANCE_TYPE, ZONE};
    let Choice { instance_type, zone, capacity_type } = instance.choice.clone();
    instance.labels = Labels::from([
        (INSTANCE_TYPE.into(), instance_type),
        (ZONE.into(), zone),
        (CAPACITY_TYPE.into(), capacity_type),
    ]);
    if let Some(size) = catalog.get(&instance.choice.instance_type) {
        instance.labels.extend(
            catalog
                .find(&instance.choice)
                .map_or(size.labels.clone(), |(_, offering)| size.labels_with(offering)),
        );
        (instance.capacity, instance.allocatable) = (size.capacity.clone(), size.allocatable.clone());
    }
    instance
}
