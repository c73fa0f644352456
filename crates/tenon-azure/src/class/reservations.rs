//! A class's capacity reservation group, and the units in it that the cluster may use.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tenon_api::{NodeClaim, names::annotation};

use super::AzureNodeClassSpec;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CapacityReservation {
    /// The group's resource ID. It must be in the nodes' subscription and region.
    #[serde(rename = "groupID")]
    #[schemars(regex(
        pattern = r"(?i)^/subscriptions/[^/?]+/resourceGroups/[^/?]+/providers/Microsoft\.Compute/capacityReservationGroups/[^/?]+$"
    ))]
    pub group_id: String,
}

/// One member of the group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReservedUnits {
    /// Its resource ID, in lower case.
    pub id: String,
    /// The VM size.
    pub size: String,
    /// 1, 2 or 3. Unset, it is for VMs without a zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// Its quantity, less the VMs in it that are not Tenon's.
    pub units: u32,
}

impl ReservedUnits {
    /// From a member with its instance view. `None` for one that reserves nothing, as after a failed creation.
    pub(super) fn of(member: &Value, is_ours: impl Fn(&str) -> bool) -> Option<Self> {
        let usage = &member["properties"]["instanceView"]["utilizationInfo"];
        // While a change of the quantity is under way, the one in force is the instance view's.
        let is_made = member["properties"]["provisioningState"] == "Succeeded";
        let quantity =
            usage["currentCapacity"].as_u64().or(member["sku"]["capacity"].as_u64().filter(|_| is_made))?;
        let holders = usage["virtualMachinesAllocated"].as_array().into_iter().flatten();
        let others = holders.filter(|vm| !vm["id"].as_str().is_some_and(&is_ours)).count();
        Some(Self {
            id: member["id"].as_str()?.to_lowercase(),
            size: member["sku"]["name"].as_str()?.to_owned(),
            zone: member["zones"][0].as_str().map(str::to_owned),
            units: quantity.saturating_sub(others as u64).try_into().ok()?,
        })
    }
}

impl AzureNodeClassSpec {
    pub(crate) fn reservation_group(&self) -> Option<&str> {
        Some(&self.capacity_reservation.as_ref()?.group_id)
    }

    /// Whether the reservation with this ID is a member of the class's group.
    pub(crate) fn has_reservation(&self, id: &str) -> bool {
        self.reservation_group().is_some_and(|group| id.starts_with(&format!("{}/", group.to_lowercase())))
    }
}

/// A VM stays associated for life, and Azure deletes no group that has one. A VM without a group is no drift: naming
/// a group must not replace a fleet.
pub(super) fn drift(claim: &NodeClaim, spec: &AzureNodeClassSpec) -> Option<(&'static str, String)> {
    let id = claim.annotation(annotation::CAPACITY_RESERVATION).filter(|id| !spec.has_reservation(id))?;
    let (was, is) = (id.rsplit('/').nth(2)?, spec.reservation_group().and_then(|id| id.rsplit('/').next()));
    Some((
        "CapacityReservationDrift",
        format!("capacity reservation group: {was} → {}", is.unwrap_or("none")),
    ))
}
