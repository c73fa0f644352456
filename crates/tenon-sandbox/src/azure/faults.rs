//! The faults that act on Azure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::LOCATION;
use super::cloud::Cloud;
use super::protocol::{Outcome, Reply, Request, Tags, bad, conflict, server_error};
use super::vm_spec::VmSpec;
use super::vms::Provisioning;
use crate::script::ScriptFailure;
use crate::tripwire::Tripwire;
use crate::{Action, AllocationError, CatalogMode, Chaos, Eviction, Fault, Role, Switch};

const EVERY_SIZE: &str = "*";

/// Sizes go by their names in the table; a missing zone means every zone.
#[derive(Default)]
pub(super) struct Faults {
    retired: BTreeSet<String>,
    pub restricted: BTreeSet<(String, Option<String>)>,
    /// How many more listings leave a size out, after the present one.
    to_omit: BTreeMap<String, u32>,
    omitted: BTreeSet<String>,
    pub catalog: CatalogMode,
    pub prices_down: bool,
    pub quotas: BTreeMap<String, u32>,
    pub reservations: BTreeMap<super::reservations::Placement, u32>,
    /// The most VMs of each size.
    pub capacities: BTreeMap<String, u32>,
    allocation: Vec<(String, Option<String>, AllocationError)>,
    scripts_to_fail: u32,
    broken_images: BTreeSet<String>,
    eviction_bands: BTreeMap<String, String>,
    pub chaos: Option<(Chaos, fastrand::Rng)>,
    pub role: Role,
    pub withheld: Vec<Action>,
    pub is_group_locked: bool,
    /// Empty if there is no such policy.
    pub allowed_sizes: Vec<String>,
    pub forced_tags: Tags,
    pub tripwire: Arc<Tripwire>,
}

impl Faults {
    pub fn begin_listing(&mut self) {
        self.to_omit.retain(|_, listings| *listings > 0);
        self.to_omit.values_mut().for_each(|listings| *listings -= 1);
        self.omitted = self.to_omit.keys().cloned().collect();
    }

    pub fn lists(&self, size: &str) -> bool {
        !self.retired.contains(size) && !self.omitted.contains(size)
    }

    /// Each allocation fault that a VM meets, and whether it is confined to a zone.
    fn allocation_errors(&self, spec: &VmSpec) -> impl Iterator<Item = (AllocationError, bool)> {
        let applies = |size: &str, zone| (size == EVERY_SIZE || size == spec.size.name) && covers(zone, spec);
        (self.allocation.iter())
            .filter(move |(size, zone, _)| applies(size, zone))
            .map(|(_, zone, error)| (*error, zone.is_some()))
    }

    /// The refusals that come in the answer to the PUT.
    pub fn check_offered(&self, spec: &VmSpec) -> Outcome<()> {
        let name = &spec.size.name;
        let refused = self.retired.contains(name)
            || self.restricted.iter().any(|(size, zone)| size == name && covers(zone, spec))
            || self.allocation_errors(spec).any(|(error, _)| {
                error == AllocationError::SkuNotAvailable
                    || (error == AllocationError::NoSpot && spec.eviction.is_some())
            });
        let message =
            format!("The requested VM size {name} is currently not available in location '{LOCATION}'.");
        if refused { Err(conflict("SkuNotAvailable", message)) } else { Ok(()) }
    }

    /// The failures that come through the operation.
    pub fn allocate(&self, spec: &VmSpec) -> Outcome<()> {
        let code = self.allocation_errors(spec).find_map(|fault| match fault {
            (AllocationError::Capacity, true) => Some("ZonalAllocationFailed"),
            (AllocationError::Capacity, false) => Some("AllocationFailed"),
            (AllocationError::Overconstrained, true) => Some("OverconstrainedZonalAllocationRequest"),
            (AllocationError::Overconstrained, false) => Some("OverconstrainedAllocationRequest"),
            (AllocationError::SkuNotAvailable | AllocationError::NoSpot, _) => None,
        });
        let message = "Allocation failed. We do not have sufficient capacity for the requested VM size.";
        code.map_or(Ok(()), |code| Err(conflict(code, message)))
    }

    pub fn eviction_rates(&self, request: &Request) -> Outcome {
        request.check_api_version(&["2022-10-01"])?;
        if !request.text("/query").is_some_and(|query| query.contains("skuspotevictionrate")) {
            return Err(bad("BadRequest", "The sandbox answers only the query for spot eviction rates."));
        }
        let rows = self.eviction_bands.iter().filter(|_| self.role != Role::None);
        let rows: Vec<_> =
            rows.map(|(size, band)| json!({"size": size.to_lowercase(), "band": band})).collect();
        Ok(Reply::ok(json!({"count": rows.len(), "data": rows})))
    }

    pub fn check_script(&mut self, image_version: &str) -> Result<(), ScriptFailure> {
        if self.broken_images.contains(image_version) {
            let message = format!("the kubelet of image version {image_version} failed to start");
            return Err(ScriptFailure::new(34, message));
        }
        if self.scripts_to_fail > 0 {
            self.scripts_to_fail -= 1;
            return Err(ScriptFailure::new(50, "no outbound connectivity".to_owned()));
        }
        Ok(())
    }
}

fn covers(zone: &Option<String>, spec: &VmSpec) -> bool {
    zone.is_none() || *zone == spec.zone
}

impl Cloud {
    pub fn inject(&mut self, fault: Fault) -> Result<()> {
        match fault {
            Fault::RetireSize { size } => _ = self.faults.retired.insert(self.size_name(&size)?),
            Fault::RestoreSize { size } => {
                let size = self.size_name(&size)?;
                self.faults.retired.remove(&size);
                self.faults.restricted.retain(|(name, _)| *name != size);
            }
            Fault::RestrictSize { size, zone } => {
                _ = self.faults.restricted.insert((self.size_name(&size)?, zone))
            }
            Fault::OmitSize { size, listings } => {
                _ = self.faults.to_omit.insert(self.size_name(&size)?, listings)
            }
            Fault::Catalog { mode } => self.faults.catalog = mode,
            Fault::Prices { state } => self.faults.prices_down = state == Switch::Off,
            Fault::SetPrice { size, price } => {
                ensure!(price.is_none_or(|price| price.is_finite() && price > 0.0), "a price is above zero");
                let size = self.size_name(&size)?;
                self.options.sizes.iter_mut().filter(|it| it.name == size).for_each(|it| it.price = price);
            }
            Fault::SetQuota { name, limit } => {
                let known = self.cores_in_use().into_keys().find(|it| it.eq_ignore_ascii_case(&name));
                let known =
                    known.with_context(|| format!("{name:?} is not a family, cores or lowPriorityCores"))?;
                self.faults.quotas.insert(known.to_owned(), limit);
            }
            Fault::FailAllocation { size, zone, error } => {
                let size = if size == EVERY_SIZE { size } else { self.size_name(&size)? };
                self.faults.allocation.push((size, zone, error));
            }
            Fault::LimitCapacity { size, count } => {
                _ = self.faults.capacities.insert(self.size_name(&size)?, count)
            }
            Fault::ResetAllocation => {
                self.faults.allocation.clear();
                self.faults.capacities.clear();
            }
            Fault::ReserveCapacity { size, zone, count } => {
                ensure!(
                    self.faults.reservations.keys().all(|(_, other)| other.is_some() == zone.is_some()),
                    "a group is for VMs with a zone, or for VMs without"
                );
                self.faults.reservations.insert((self.size_name(&size)?, zone), count.into());
            }
            Fault::FailCse { count } => self.faults.scripts_to_fail = count,
            Fault::BreakImage { version } => _ = self.faults.broken_images.insert(version),
            Fault::RepairImage { version } => {
                ensure!(
                    self.faults.broken_images.remove(&version),
                    "image version {version:?} is not broken"
                );
            }
            Fault::PublishImage { version } => self.publish_image(&version)?,
            Fault::EvictSpot { vm, policy } => self.evict(&vm.to_lowercase(), policy)?,
            Fault::ScheduleEvent { kind, vms, notice } => {
                vms.iter().try_for_each(|vm| self.schedule_event(vm, kind, notice))?
            }
            Fault::CancelEvents { vm } => self.cancel_events(&vm),
            Fault::EvictionRate { size, band } => {
                _ = self.faults.eviction_bands.insert(self.size_name(&size)?, band)
            }
            Fault::DeleteVm { vm } => {
                let key = self.vm(&vm.to_lowercase())?.name.to_lowercase();
                self.remove_vm(&key);
            }
            Fault::ReprovisionVm { vm } => self.reprovision(&vm.to_lowercase())?,
            Fault::FailVmUpdate { vm } => {
                let vm = self.vm(&vm.to_lowercase())?;
                vm.check_not_deleting()?;
                vm.provisioning = Provisioning::Failed(server_error());
            }
            Fault::CreateResource { kind, name, tags, age } => {
                let created = tenon_runtime::now().checked_sub(age)?;
                self.create_foreign(kind, &name, tags.into_iter().collect(), created)?;
            }
            Fault::TagPolicy { tags } => self.faults.forced_tags = tags.into_iter().collect(),
            Fault::DeleteLbPool { pool } => {
                ensure!(
                    self.pools.iter().any(|it| it.name == pool),
                    "no load balancer has the pool {pool:?}"
                );
                self.pools.retain(|it| it.name != pool);
            }
            Fault::NicReservation { time } => self.options.nic_reservation = time,
            Fault::OperationTime { time } => self.options.operation_time = time,
            Fault::ArmChaos(chaos) => self.faults.chaos = Some((chaos, fastrand::Rng::with_seed(chaos.seed))),
            Fault::ExpireTokens => self.tokens.values_mut().for_each(|valid| *valid = false),
            Fault::AzureRole { role } => self.faults.role = role,
            Fault::Withhold { actions } => self.faults.withheld = actions,
            Fault::LockGroup { state } => self.faults.is_group_locked = state == Switch::On,
            Fault::SizePolicy { sizes } => {
                sizes.iter().try_for_each(|size| self.size_name(size).map(drop))?;
                self.faults.allowed_sizes = sizes;
            }
            Fault::BootDelay { delay, jitter } => {
                (self.options.boot_delay, self.options.boot_jitter) = (delay, jitter)
            }
            Fault::KillAtWrite { nth, after } => self.faults.tripwire.arm(nth, after),
            Fault::CancelKill => self.faults.tripwire.disarm(),
            other => bail!("{other:?} needs a whole sandbox"),
        }
        Ok(())
    }

    fn size_name(&self, name: &str) -> Result<String> {
        Ok(self.size(name).with_context(|| format!("there is no VM size {name:?}"))?.name.clone())
    }

    fn publish_image(&mut self, version: &str) -> Result<()> {
        let numbers: Vec<_> = version.split('.').map(str::parse::<u32>).collect();
        ensure!(matches!(numbers[..], [Ok(_), Ok(_), Ok(_)]), "{version:?} is not a version such as 1.2.0");
        for image in &mut self.images {
            image.versions.retain(|(name, _)| name != version);
            image.versions.push((version.to_owned(), tenon_runtime::now()));
        }
        Ok(())
    }

    fn evict(&mut self, key: &str, policy: Option<Eviction>) -> Result<()> {
        let vm = self.vm(key)?;
        let own_policy = vm.spec.eviction.with_context(|| format!("{key} is not a spot VM"))?;
        match policy.unwrap_or(own_policy) {
            Eviction::Delete => self.remove_vm(key),
            Eviction::Deallocate => {
                vm.power = Some("deallocated");
                vm.guest.power_off();
            }
        }
        Ok(())
    }
}
