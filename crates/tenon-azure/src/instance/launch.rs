//! Creates a claim's VM, or adopts the one that it has.

use std::sync::Arc;

use tenon_api::{Choice, Labels, NodeClaim, names::annotation::CAPACITY_RESERVATION};
use tenon_cloud::{CloudError, Instance};
use tenon_planner::Catalog;
use tenon_runtime::{Client, Write};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    Address, BackendPoolCache, Inventory,
    attempt::Attempt,
    request::Machine,
    resource::Resource,
    tags::{CLASS_HASH, KUBERNETES_VERSION},
};
use crate::{
    arm::{Arm, ArmError, Kind, PollBackoff, Refusal},
    bootstrap::{Route, Tokens},
    catalog::{LiveCatalog, QuotaHold, Reaction, cause_of, reaction_to},
    class::{self, Resolved, ResolvedImage},
    options::Options,
};

pub(crate) struct Launcher {
    pub arm: Arc<Arm>,
    pub client: Client,
    pub options: Arc<Options>,
    pub catalog: Arc<LiveCatalog>,
    pub inventory: Arc<Inventory>,
    pub tokens: Tokens,
    pub backend_pools: BackendPoolCache,
}

impl Launcher {
    /// `launch_error` is why no new VM may be created now, if there is a reason. It does not stop an adoption.
    pub async fn create(
        &self,
        claim: &NodeClaim,
        choice: &Choice,
        class: &Resolved,
        launch_error: Option<CloudError>,
    ) -> Result<Instance, CloudError> {
        let address = self.inventory.derived_address(claim.name());
        match (self.existing_vm(&address).await?, launch_error) {
            (Some(vm), _) => self.adopt(&vm, &address, class),
            (None, Some(error)) => Err(error),
            (None, None) => self.launch(claim, &address, choice, class).await,
        }
    }

    /// The VM's tags say which version of the class it was built from, so adoption hides no drift.
    fn adopt(&self, vm: &Resource, address: &Address<'_>, class: &Resolved) -> Result<Instance, CloudError> {
        info!(claim = address.claim, vm = vm.name, "adopted an existing VM");
        let version = vm.tag(KUBERNETES_VERSION).map_or(class.version.to_string(), str::to_owned);
        let mut annotations = class::annotations(class, vm.tag(CLASS_HASH).unwrap_or(&class.hash), &version);
        let (instance, catalog) = (vm.instance(address), self.catalog_of(class)?);
        if let Some(group) = vm.reservation_group().map(str::to_lowercase) {
            // A VM names only the group. The member is not known if the class has another group by now.
            let member = catalog
                .find(&instance.choice)
                .and_then(|(_, it)| it.reservation.as_deref())
                .filter(|id| id.starts_with(&format!("{group}/")));
            annotations.insert(
                CAPACITY_RESERVATION.into(),
                member.map_or(format!("{group}/capacityreservations/"), str::to_owned),
            );
        }
        Ok(with_catalog_data(Instance { annotations, ..instance }, &catalog))
    }

    async fn launch(
        &self,
        claim: &NodeClaim,
        address: &Address<'_>,
        choice: &Choice,
        class: &Resolved,
    ) -> Result<Instance, CloudError> {
        let unavailable =
            |code: &str, message: String| CloudError::Unavailable { code: code.into(), message };
        let not_offered = || unavailable("OfferingUnavailable", format!("{choice} is not on offer"));
        let catalog = self.catalog_of(class)?;
        let (_, offering) =
            catalog.find(choice).filter(|(_, offering)| offering.available).ok_or_else(not_offered)?;
        let sku = self.catalog.sku(&choice.instance_type).ok_or_else(not_offered)?;
        let image = class.catalog_inputs.image_for(&sku).ok_or_else(not_offered)?;
        let candidate = class.candidate_for(&image.id).filter(|_| claim.is_image_canary());
        let image = &ResolvedImage { id: candidate.unwrap_or(&image.id).to_owned(), ..image.clone() };
        // Only Azure knows for certain whether a reservation has a unit left, and so whether the VM needs quota. A VM
        // beyond the units is associated all the same, so that it takes the next one that is freed.
        let quota = offering
            .reservation
            .is_none()
            .then(|| self.catalog.hold_quota(claim.name(), choice))
            .transpose()
            .map_err(|why| unavailable("QuotaExhausted", why))?;
        let instance = Instance {
            claim: claim.name().into(),
            provider_id: address.provider_id(),
            choice: choice.clone(),
            created_at: Some(tenon_runtime::now()),
            image_id: Some(image.id.clone()),
            annotations: class::annotations(class, &class.hash, &class.version.to_string()),
            ..Instance::default()
        };
        let mut instance = with_catalog_data(instance, &catalog);
        instance
            .annotations
            .extend(offering.reservation.as_ref().map(|id| (CAPACITY_RESERVATION.into(), id.to_string())));
        let custom_data = if Route::of(&class.spec) == Route::Script {
            // The script is rendered once the VM exists. A Secret that cannot be read must fail before it is bought.
            self.template_secrets(class).await?;
            None
        } else {
            let mut labels = tenon_planner::launch::own_labels(claim, &catalog);
            labels.extend(instance.labels.clone());
            Some(self.payload(claim, address, &labels, class, &sku).await?)
        };
        let machine = Machine {
            scope: &address.scope,
            name: &address.name,
            class,
            sku: &sku,
            choice,
            image,
            placement: class.catalog_inputs.ephemeral_placement(&sku),
            tags: self.inventory.owner.tags(claim.name(), class),
            custom_data,
            reservation_group: offering.reservation.as_ref().and(class.spec.reservation_group()),
        };
        self.allocate(machine, address, quota.as_ref()).await?;
        if quota.is_none() {
            self.catalog.read_quota_soon();
        }
        Ok(instance)
    }

    /// Creates the machine, and tells the catalog what the outcome shows about the offering.
    async fn allocate(
        &self,
        mut machine: Machine<'_>,
        address: &Address<'_>,
        quota: Option<&QuotaHold<'_>>,
    ) -> Result<(), CloudError> {
        let choice = machine.choice;
        let attempt = Attempt::new(choice, Instant::now(), |offerings, lifetime| {
            self.catalog.avoid(offerings, lifetime, ("LaunchHung", "Azure did not finish creating a VM"))
        });
        let outcome = self.put_nic_and_vm(&mut machine, quota).await;
        attempt.end();
        match outcome {
            Ok(()) => {
                self.catalog.zone_has_capacity(&choice.zone);
                Ok(())
            }
            Err(ArmError::Refused(refusal)) if !refusal.is_server_error() => {
                let error = self.react(&refusal, choice);
                // A refused request leaves no VM. An operation that failed later leaves one, which has the name.
                if refusal.status.is_none() {
                    self.discard(address).await?;
                }
                self.catalog.free_quota(address.claim);
                Err(error)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn catalog_of(&self, class: &Resolved) -> Result<Arc<Catalog>, CloudError> {
        self.catalog
            .for_class(&class.catalog_inputs)
            .ok_or_else(|| CloudError::retry("Azure's VM sizes are not known yet"))
    }

    /// The VM that an earlier call created, as before a crash. This waits while the VM is being created or deleted,
    /// and deletes one whose creation failed.
    async fn existing_vm(&self, address: &Address<'_>) -> Result<Option<Resource>, CloudError> {
        let mut backoff = PollBackoff::new(&self.arm);
        while let Some(vm) = self.inventory.find(Kind::Vm, address).await? {
            self.check_ours(Kind::Vm, &vm, address)?;
            if let Some(refusal) = vm.failed_create() {
                self.react(&refusal, &vm.choice(&self.arm.scope));
                self.discard(address).await?;
                self.catalog.free_quota(address.claim);
                return Ok(None);
            }
            if !vm.is("Creating") && !vm.is("Deleting") {
                return Ok(Some(vm));
            }
            backoff.wait(None).await?;
        }
        // If the read missed a VM, launching again would revoke the token that is in that VM's custom data.
        let nic = self.inventory.confirm_no_vm(address).await?;
        nic.map_or(Ok(()), |nic| self.check_ours(Kind::Nic, &nic, address)).map(|()| None)
    }

    /// A launch would overwrite whatever is at the address.
    fn check_ours(&self, kind: Kind, resource: &Resource, address: &Address<'_>) -> Result<(), CloudError> {
        if self.inventory.owner.owns(resource, address) {
            return Ok(());
        }
        Err(CloudError::Invalid(format!("the {kind} {} exists and is not this cluster's", resource.name)))
    }

    async fn put_nic_and_vm(
        &self,
        machine: &mut Machine<'_>,
        quota: Option<&QuotaHold<'_>>,
    ) -> Result<(), ArmError> {
        let asked = Instant::now();
        match self.put_nic(machine, None).await {
            Err(ArmError::Refused(refusal)) if refusal.code == "InvalidResourceReference" => {
                // A backend pool was deleted since the load balancers were listed.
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
        quota.inspect(|quota| quota.accepted());
        operation.finish(&self.arm).await
    }

    async fn put_nic(&self, machine: &Machine<'_>, listed_after: Option<Instant>) -> Result<(), ArmError> {
        let pools = self.backend_pools.of(&self.arm, &machine.class.spec, listed_after).await?;
        let id = self.arm.scope.id(Kind::Nic, machine.name);
        self.arm.put(&id, &machine.nic(&pools), Write::Launch).await?.finish(&self.arm).await
    }

    /// Avoids the offerings that the refusal rules out, and returns the error that tells the caller what to do next.
    fn react(&self, refusal: &Refusal, choice: &Choice) -> CloudError {
        let (code, message) = (refusal.code.clone(), refusal.message.clone());
        let sku = self.catalog.sku(&choice.instance_type);
        match sku.map_or(Reaction::Other, |sku| reaction_to(refusal, &sku, choice, &self.options)) {
            Reaction::Avoid(offerings, lifetime) => {
                info!(%choice, code, ?offerings, ?lifetime, "avoiding offerings after a refused launch");
                self.catalog.avoid(offerings, lifetime, cause_of(refusal));
                CloudError::Unavailable { code, message }
            }
            Reaction::Exhausted => CloudError::Exhausted { code, message },
            Reaction::Other if refusal.is_definite() && !is_transient(refusal) => {
                CloudError::Invalid(format!("Azure refused the launch: {refusal}"))
            }
            Reaction::Other => CloudError::retry(refusal),
        }
    }

    async fn discard(&self, address: &Address<'_>) -> Result<(), ArmError> {
        self.inventory.start_deleting(Kind::Vm, address, Write::Discard).await?.finish(&self.arm).await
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

/// Adds the labels, capacity and allocatable of the size. An adopted VM's size may no longer be in the catalog, and
/// then gets only its basic labels.
fn with_catalog_data(mut instance: Instance, catalog: &Catalog) -> Instance {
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
