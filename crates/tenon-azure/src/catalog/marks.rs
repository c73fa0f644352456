//! What a refused launch says about other offerings, and for how long.

use std::time::Duration;

use tenon_api::{
    Choice,
    names::{NO_ZONE, SPOT},
};
use tenon_planner::Offering;

use super::sku::Sku;
use crate::{arm::Refusal, options::Options};

/// A set of offerings to avoid.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mark {
    sizes: Sizes,
    zones: Zones,
    /// `None` for both.
    capacity_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Sizes {
    All,
    Named(String),
    /// Where a size does not fit, neither do its larger siblings.
    AtLeast {
        family: String,
        vcpus: u32,
    },
}

#[derive(Clone, Debug, PartialEq)]
enum Zones {
    All,
    Zonal,
    Only(String),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Avoid(Mark, Duration),
    /// No offering would fare better.
    Exhausted,
    /// The refusal is not about capacity.
    Other,
}

impl Mark {
    pub(super) fn whole_zone(zone: &str) -> Self {
        Self { sizes: Sizes::All, zones: Zones::Only(zone.to_owned()), capacity_type: None }
    }

    pub(crate) fn offering(choice: &Choice) -> Self {
        Self { sizes: Sizes::Named(choice.instance_type.clone()), ..Self::whole_zone(&choice.zone) }
    }

    /// The zone and the family, if the mark says that one has no capacity for the other. Large sizes and the
    /// N series, with its GPUs, are often short in a healthy zone, and say nothing about it.
    pub(super) fn zonal_shortage(&self) -> Option<(&str, &str)> {
        match self {
            Self {
                sizes: Sizes::AtLeast { family, vcpus },
                zones: Zones::Only(zone),
                capacity_type: None,
            } if zone != NO_ZONE
                && *vcpus <= 32
                && !family.to_lowercase().replace(' ', "").starts_with("standardn") =>
            {
                Some((zone, family))
            }
            _ => None,
        }
    }

    #[cfg(test)]
    pub(super) fn shortage(zone: &str, family: &str) -> Self {
        Self { sizes: Sizes::AtLeast { family: family.into(), vcpus: 2 }, ..Self::whole_zone(zone) }
    }

    pub fn covers(&self, sku: &Sku, offering: &Offering) -> bool {
        let size = match &self.sizes {
            Sizes::All => true,
            Sizes::Named(name) => sku.name == *name,
            Sizes::AtLeast { family, vcpus } => sku.family == *family && sku.vcpus >= *vcpus,
        };
        size && self.capacity_type.as_ref().is_none_or(|only| offering.capacity_type() == only)
            && match &self.zones {
                Zones::All => true,
                Zones::Zonal => offering.zone() != NO_ZONE,
                Zones::Only(zone) => offering.zone() == zone,
            }
    }
}

/// Judges a refusal alike whether it came at once or at the end of an operation.
pub(crate) fn judge(refusal: &Refusal, sku: &Sku, choice: &Choice, options: &Options) -> Verdict {
    let mut verdicts = refusal.causes().map(|cause| judge_one(cause, sku, choice, options));
    verdicts.find(|verdict| *verdict != Verdict::Other).unwrap_or(Verdict::Other)
}

fn judge_one(cause: &Refusal, sku: &Sku, choice: &Choice, options: &Options) -> Verdict {
    let says = |fragment: &str| cause.message.contains(fragment);
    let zone = Zones::Only(choice.zone.clone());
    let placement = if choice.zone == NO_ZONE { zone.clone() } else { Zones::Zonal };
    let this_type = Some(choice.capacity_type.clone());
    let named = Sizes::Named(sku.name.clone());
    let upward = if sku.family.is_empty() {
        named.clone()
    } else {
        Sizes::AtLeast { family: sku.family.clone(), vcpus: sku.vcpus }
    };
    let usual = options.unavailable_capacity_ttl;

    let (sizes, zones, capacity_type, lifetime) = match cause.code.as_str() {
        "OperationNotAllowed" | "QuotaExceeded" if says("LowPriorityCores") => {
            (Sizes::All, Zones::All, Some(SPOT.into()), usual)
        }
        "OperationNotAllowed" | "QuotaExceeded" if says("Family Cores quota") => {
            let lifetime = if says("Current Limit: 0") { usual } else { options.unavailable_quota_ttl };
            (upward, Zones::All, this_type, lifetime)
        }
        "SkuNotAvailable" if choice.capacity_type == SPOT => (upward, placement, this_type, usual),
        "SkuNotAvailable" => (upward, placement, this_type, options.unavailable_size_ttl),
        "ZonalAllocationFailed" => (upward, zone, None, usual),
        "AllocationFailed" => (upward, placement, None, usual),
        "OverconstrainedZonalAllocationRequest" => (upward, zone, this_type, usual),
        "OverconstrainedAllocationRequest" => (upward, placement, this_type, usual),
        "OperationNotAllowed" | "QuotaExceeded" if says("Total Regional Cores quota") => {
            return Verdict::Exhausted;
        }
        "SubnetIsFull" => return Verdict::Exhausted,
        // The size was retired since the last listing, or lacks something that the listing promised.
        "InvalidParameter" | "BadRequest" | "VMSizeIsNotPermittedToEnableAcceleratedNetworking"
            if says(&sku.name) =>
        {
            (named, Zones::All, None, options.unavailable_quota_ttl)
        }
        _ => return Verdict::Other,
    };
    Verdict::Avoid(Mark { sizes, zones, capacity_type }, lifetime)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sku(family: &str, vcpus: u32) -> Sku {
        Sku { name: format!("{family}{vcpus}"), family: family.into(), vcpus, ..Sku::default() }
    }

    fn verdict(code: &str, message: &str, zone: &str, capacity_type: &str) -> Verdict {
        let choice =
            Choice { instance_type: "d4".into(), zone: zone.into(), capacity_type: capacity_type.into() };
        judge(&Refusal::new(code, message), &sku("d", 4), &choice, &Options::from_flags([""; 0]).unwrap())
    }

    /// The sizes, zones and capacity types that a verdict on `d4` covers, and its minutes.
    fn reach(verdict: Verdict) -> String {
        let Verdict::Avoid(mark, lifetime) = verdict else { return format!("{verdict:?}") };
        let mut covered: [std::collections::BTreeSet<String>; 3] = Default::default();
        for size in [sku("d", 2), sku("d", 4), sku("d", 8), sku("e", 8)] {
            for (zone, kind) in
                ["0", "1", "2"].into_iter().flat_map(|zone| [(zone, "on-demand"), (zone, "spot")])
            {
                if mark.covers(&size, &Offering::new(zone, kind, None)) {
                    covered
                        .iter_mut()
                        .zip([&*size.name, zone, kind])
                        .for_each(|(set, item)| set.extend([item.into()]));
                }
            }
        }
        format!("{} {}m", covered.map(|set| Vec::from_iter(set).join(",")).join(" "), lifetime.as_secs() / 60)
    }

    #[test]
    fn each_refusal_reaches_as_far_and_lasts_as_long_as_it_should() {
        const DENIED: &str = "OperationNotAllowed";
        for (code, message, zone, kind, expected) in [
            (DENIED, "exceeding approved LowPriorityCores quota", "1", "spot", "d2,d4,d8,e8 0,1,2 spot 60m"),
            (DENIED, "dFamily Cores quota. Current Limit: 0,", "1", "on-demand", "d4,d8 0,1,2 on-demand 60m"),
            (
                DENIED,
                "dFamily Cores quota. Current Limit: 10,",
                "1",
                "on-demand",
                "d4,d8 0,1,2 on-demand 10m",
            ),
            ("SkuNotAvailable", "", "1", "spot", "d4,d8 1,2 spot 60m"),
            ("SkuNotAvailable", "", "0", "on-demand", "d4,d8 0 on-demand 1380m"),
            ("ZonalAllocationFailed", "", "1", "spot", "d4,d8 1 on-demand,spot 60m"),
            ("AllocationFailed", "", "1", "spot", "d4,d8 1,2 on-demand,spot 60m"),
            ("OverconstrainedZonalAllocationRequest", "", "2", "spot", "d4,d8 2 spot 60m"),
            ("OverconstrainedAllocationRequest", "", "2", "on-demand", "d4,d8 1,2 on-demand 60m"),
            (DENIED, "exceeding approved Total Regional Cores quota", "1", "on-demand", "Exhausted"),
            (
                "InvalidParameter",
                "The value d4 is not a valid size",
                "1",
                "spot",
                "d4 0,1,2 on-demand,spot 10m",
            ),
            ("InvalidParameter", "The key is not valid", "1", "spot", "Other"),
            (DENIED, "too many requests", "1", "spot", "Other"),
        ] {
            assert_eq!(reach(verdict(code, message, zone, kind)), expected, "{code}: {message}");
        }
    }
}
