//! The capacity reservation group, and the limits on how many VMs of a size there is capacity for.

use serde_json::{Value, json};

use super::LOCATION;
use super::cloud::Cloud;
use super::faults::Faults;
use super::protocol::{Outcome, Reply, Request, bad, conflict, id, not_found};
use super::vm_spec::VmSpec;
use super::vms::{Provisioning, VIRTUAL_MACHINES, Vm};

const GROUPS: &str = "Microsoft.Compute/capacityReservationGroups";
/// The name of the only one.
const GROUP: &str = "reserved";

/// A size and a zone.
pub(super) type Placement = (String, Option<String>);

pub fn reservation_group_id() -> String {
    id(GROUPS, GROUP)
}

fn member_name((size, zone): &Placement) -> String {
    format!("{size}-{}", zone.as_deref().unwrap_or("regional")).to_lowercase()
}

impl VmSpec {
    fn placement(&self) -> Placement {
        (self.size.name.clone(), self.zone.clone())
    }
}

impl Cloud {
    fn allocated(&self) -> impl Iterator<Item = &Vm> {
        self.vms.values().filter(|vm| vm.power.is_some() || matches!(vm.provisioning, Provisioning::Creating))
    }

    fn holders<'a>(&'a self, member: &'a Placement) -> impl Iterator<Item = &'a Vm> {
        self.allocated().filter(|vm| vm.spec.is_reserved && vm.spec.placement() == *member)
    }

    /// For each member, its size and the units that no VM uses. Those take quota too.
    pub fn unused_units(&self) -> impl Iterator<Item = (&str, u32)> {
        self.faults.reservations.iter().map(|(member, units)| {
            (member.0.as_str(), units.saturating_sub(self.holders(member).count() as u32))
        })
    }

    /// Such a VM needs neither quota nor the zone's capacity.
    pub fn has_unit_for(&self, spec: &VmSpec) -> bool {
        let member = spec.placement();
        spec.is_reserved
            && self
                .faults
                .reservations
                .get(&member)
                .is_some_and(|units| self.holders(&member).count() < *units as usize)
    }

    pub fn check_capacity(&self, spec: &VmSpec) -> Outcome<()> {
        let in_use = || self.allocated().filter(|vm| vm.spec.size.name == spec.size.name).count();
        if self.faults.capacities.get(&spec.size.name).is_some_and(|most| in_use() >= *most as usize) {
            return Err(conflict(
                "AllocationFailed",
                "Allocation failed. We do not have sufficient capacity for the requested VM size in this region.",
            ));
        }
        self.faults.allocate(spec)
    }

    pub fn reservation_group(&self, request: &Request, group: &str, rest: &[&str]) -> Outcome {
        let members = || self.faults.reservations.iter();
        match rest {
            _ if group != GROUP => Err(not_found(GROUPS, group)),
            [] => Ok(Reply::ok(json!({"id": reservation_group_id(), "name": GROUP, "location": LOCATION}))),
            // A listing has no instance views.
            ["capacityreservations"] => {
                Ok(Reply::list(members().map(|(member, units)| document(member, *units))))
            }
            ["capacityreservations", name] => {
                let (member, units) = members()
                    .find(|(it, _)| member_name(it) == *name)
                    .ok_or_else(|| not_found(GROUPS, name))?;
                let mut document = document(member, *units);
                if request.parameter("$expand") == Some("instanceView") {
                    let vms: Vec<_> = self
                        .holders(member)
                        .map(|vm| json!({"id": id(VIRTUAL_MACHINES, &vm.name).to_uppercase()}))
                        .collect();
                    document["properties"]["instanceView"] = json!({"utilizationInfo": {"currentCapacity": units, "virtualMachinesAllocated": vms}});
                }
                Ok(Reply::ok(document))
            }
            _ => Err(bad("InvalidResourceType", "A capacity reservation group has no such child.")),
        }
    }
}

impl Faults {
    /// Whether a VM PUT names the group. It fails if the VM cannot be associated with it.
    pub fn check_association(&self, properties: &Value, member: &Placement) -> Outcome<bool> {
        let Some(group) = properties["capacityReservation"]["capacityReservationGroup"]["id"].as_str() else {
            return Ok(false);
        };
        let refuse = |why: &str| {
            Err(conflict(
                "OperationNotAllowed",
                format!("The VM cannot use the capacity reservation group: {why}."),
            ))
        };
        if !group.eq_ignore_ascii_case(&reservation_group_id()) {
            Err(not_found(GROUPS, group))
        } else if properties["priority"] == "Spot" {
            refuse("it is a spot VM")
        } else if properties["additionalCapabilities"]["ultraSSDEnabled"] == true {
            refuse("it has Ultra Disks enabled")
        } else if !self.reservations.contains_key(member) {
            refuse("no reservation there has its size and zone")
        } else {
            Ok(true)
        }
    }
}

fn document(member: &Placement, units: u32) -> Value {
    json!({
        "id": format!("{}/capacityReservations/{}", reservation_group_id(), member_name(member)),
        "name": member_name(member),
        "location": LOCATION,
        "sku": {"name": member.0, "capacity": units},
        "zones": member.1.as_ref().map(|zone| [zone]),
        "properties": {"provisioningState": "Succeeded"},
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_is_refused_unless_a_member_has_its_size_and_zone_and_it_is_eligible() {
        let member = |size: &str, zone: Option<&str>| (size.to_owned(), zone.map(str::to_owned));
        let (mut faults, held) = (Faults::default(), member("small", Some("1")));
        faults.reservations.insert(held.clone(), 0);
        let is_accepted = |group: &str, mut properties: Value, member: &Placement| {
            properties["capacityReservation"] = json!({"capacityReservationGroup": {"id": group}});
            faults.check_association(&properties, member).is_ok()
        };
        let group = &reservation_group_id();
        assert!(is_accepted(&group.to_uppercase(), json!({}), &held));
        assert!(!is_accepted("/another", json!({}), &held));
        for other in [member("large", Some("1")), member("small", Some("2")), member("small", None)] {
            assert!(!is_accepted(group, json!({}), &other), "{other:?}");
        }
        for properties in
            [json!({"priority": "Spot"}), json!({"additionalCapabilities": {"ultraSSDEnabled": true}})]
        {
            assert!(!is_accepted(group, properties, &held));
        }
    }
}
