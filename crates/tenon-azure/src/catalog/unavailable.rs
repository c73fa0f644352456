//! What a refused launch says about other offerings, and for how long.

use std::time::Duration;

use serde_json::Value;
use tenon_api::{
    Avoided, Choice, Offerings,
    names::{NO_ZONE, SPOT},
};

use super::sku::Sku;
use crate::{arm::Refusal, options::Options};

/// A set of offerings to avoid.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct UnavailableOfferings {
    sizes: Sizes,
    zones: Zones,
    /// `None` for both.
    capacity_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Sizes {
    All,
    Named(String),
    /// All but those that a policy allows, in any case of letters.
    Except(Vec<String>),
    /// If Azure has no capacity or quota for a size, it has none for the larger sizes of the family either.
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
pub(crate) enum Reaction {
    Avoid(UnavailableOfferings, Duration),
    /// No offering would fare better.
    Exhausted,
    /// The refusal is not about capacity.
    Other,
}

impl UnavailableOfferings {
    pub(super) fn whole_zone(zone: &str) -> Self {
        Self { sizes: Sizes::All, zones: Zones::Only(zone.to_owned()), capacity_type: None }
    }

    pub(crate) fn size_in_zone(choice: &Choice) -> Self {
        Self { sizes: Sizes::Named(choice.instance_type.clone()), ..Self::whole_zone(&choice.zone) }
    }

    /// The zone and the family, if this is a shortage that may point to an outage of the zone. Large sizes and the N
    /// series, with its GPUs, are often short in a healthy zone, so they do not count.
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

    /// The same set, with a family's sizes taken from `skus`.
    pub fn among<'a>(&self, skus: impl Iterator<Item = &'a Sku>) -> Option<Offerings> {
        let (sizes, except_sizes) = match &self.sizes {
            Sizes::All => Default::default(),
            Sizes::Named(name) => (vec![name.clone()], Vec::new()),
            Sizes::Except(allowed) => (Vec::new(), allowed.clone()),
            Sizes::AtLeast { family, vcpus } => {
                let mut larger: Vec<_> =
                    skus.filter(|sku| sku.family == *family && sku.vcpus >= *vcpus).collect();
                larger.sort_by_key(|sku| (sku.vcpus, &sku.name));
                // An empty list would stand for every size.
                larger.first()?;
                (larger.into_iter().map(|sku| sku.name.clone()).collect(), Vec::new())
            }
        };
        let zone = if let Zones::Only(zone) = &self.zones { Some(zone.clone()) } else { None };
        let (zonal, capacity_type) = (self.zones == Zones::Zonal, self.capacity_type.clone());
        Some(Offerings { sizes, except_sizes, zone, zonal, capacity_type })
    }
}

/// The reason and message under which a refusal's offerings are avoided.
pub(crate) fn cause_of(refusal: &Refusal) -> (&str, &str) {
    let quota = refusal.causes().find(|cause| cause.message.contains("Cores quota"));
    quota.map_or((&refusal.code, &refusal.message), |cause| (Avoided::QUOTA, &cause.message))
}

/// The same rules apply whether the refusal came at once or at the end of an operation. docs/azure.md has them as a
/// table.
pub(crate) fn reaction_to(refusal: &Refusal, sku: &Sku, choice: &Choice, options: &Options) -> Reaction {
    let mut reactions = refusal.causes().map(|cause| reaction_to_cause(cause, sku, choice, options));
    reactions.find(|reaction| *reaction != Reaction::Other).unwrap_or(Reaction::Other)
}

fn reaction_to_cause(cause: &Refusal, sku: &Sku, choice: &Choice, options: &Options) -> Reaction {
    let says = |fragment: &str| cause.message.contains(fragment);
    let zone = Zones::Only(choice.zone.clone());
    let placement = if choice.zone == NO_ZONE { zone.clone() } else { Zones::Zonal };
    let this_type = Some(choice.capacity_type.clone());
    let named = Sizes::Named(sku.name.clone());
    let and_larger = if sku.family.is_empty() {
        named.clone()
    } else {
        Sizes::AtLeast { family: sku.family.clone(), vcpus: sku.vcpus }
    };
    let capacity_ttl = options.unavailable_capacity_ttl;

    let (sizes, zones, capacity_type, lifetime) = match cause.code.as_str() {
        "OperationNotAllowed" | "QuotaExceeded" if says("LowPriorityCores") => {
            (Sizes::All, Zones::All, Some(SPOT.into()), capacity_ttl)
        }
        "OperationNotAllowed" | "QuotaExceeded" if says("Family Cores quota") => {
            let lifetime =
                if says("Current Limit: 0") { capacity_ttl } else { options.unavailable_quota_ttl };
            (and_larger, Zones::All, this_type, lifetime)
        }
        "SkuNotAvailable" if choice.capacity_type == SPOT => (and_larger, placement, this_type, capacity_ttl),
        "SkuNotAvailable" => (and_larger, placement, this_type, options.unavailable_size_ttl),
        "ZonalAllocationFailed" => (and_larger, zone, None, capacity_ttl),
        "AllocationFailed" => (and_larger, placement, None, capacity_ttl),
        "OverconstrainedZonalAllocationRequest" => (and_larger, zone, this_type, capacity_ttl),
        "OverconstrainedAllocationRequest" => (and_larger, placement, this_type, capacity_ttl),
        "OperationNotAllowed" | "QuotaExceeded" if says("Total Regional Cores quota") => {
            return Reaction::Exhausted;
        }
        // The reservation, or the right to use it, has gone since the class was checked.
        _ if cause.message.to_lowercase().replace(' ', "").contains("capacityreservation") => {
            (named, zone, this_type, options.node_class_refresh)
        }
        "SubnetIsFull" => return Reaction::Exhausted,
        "RequestDisallowedByPolicy" => match disallowed_sizes(cause, &sku.name) {
            Some(sizes) => (sizes, Zones::All, None, capacity_ttl),
            None => return Reaction::Other,
        },
        // The size was retired since the last listing, or lacks something that the listing promised.
        "InvalidParameter" | "BadRequest" | "VMSizeIsNotPermittedToEnableAcceleratedNetworking"
            if says(&sku.name) =>
        {
            (named, Zones::All, None, options.unavailable_quota_ttl)
        }
        _ => return Reaction::Other,
    };
    Reaction::Avoid(UnavailableOfferings { sizes, zones, capacity_type }, lifetime)
}

/// The sizes that a policy rules out, if it looked at the size at all. Its list of allowed sizes is used, since there
/// may be hundreds of others to try.
fn disallowed_sizes(refusal: &Refusal, size: &str) -> Option<Sizes> {
    let is_size = |value: &Value| value.as_str().is_some_and(|value| value.eq_ignore_ascii_case(size));
    let expression = refusal.policy_expressions().find(|it| is_size(&it["expressionValue"]))?;
    // Beside another condition, a list may be one of exceptions or of forbidden sizes.
    let is_alone = refusal.policy_expressions().all(|it| it == expression || it["expression"] == "type");
    let listed = expression["targetValue"].as_array();
    let listed = listed.filter(|listed| is_alone && !listed.is_empty() && !listed.iter().any(is_size));
    Some(listed.map_or(Sizes::Named(size.into()), |allowed| {
        Sizes::Except(allowed.iter().filter_map(|name| Some(name.as_str()?.to_owned())).collect())
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_policy_rules_out_sizes_only_if_it_looked_at_the_size() {
        let named = || Some(Sizes::Named("d4".into()));
        for (other, value, target, expected) in [
            ("type", "D4", json!(["d2"]), Some(Sizes::Except(vec!["d2".into()]))),
            ("tags[team]", "d4", json!(["d2"]), named()),
            ("type", "d4", json!([]), named()),
            ("type", "d4", json!(["d4", "d8"]), named()),
            ("type", "d4", json!("d*"), named()),
            ("type", "eastus", json!(["westus"]), None),
        ] {
            let expressions =
                json!([{"expression": other}, {"expressionValue": value, "targetValue": target}]);
            let details = json!({"evaluatedExpressions": expressions});
            let refusal = json!({"additionalInfo": [null, {"info": {"evaluationDetails": details}}]});
            assert_eq!(disallowed_sizes(&serde_json::from_value(refusal).unwrap(), "d4"), expected);
        }
    }

    fn sku(family: &str, vcpus: u32) -> Sku {
        Sku { name: format!("{family}{vcpus}"), family: family.into(), vcpus, ..Sku::default() }
    }

    fn reaction(code: &str, message: &str, zone: &str, capacity_type: &str) -> Reaction {
        let choice =
            Choice { instance_type: "d4".into(), zone: zone.into(), capacity_type: capacity_type.into() };
        reaction_to(
            &Refusal::new(code, message),
            &sku("d", 4),
            &choice,
            &Options::from_flags([""; 0]).unwrap(),
        )
    }

    /// The sizes, zones and capacity types that a reaction on `d4` covers, and its minutes.
    fn reach(reaction: Reaction) -> String {
        let Reaction::Avoid(offerings, lifetime) = reaction else { return format!("{reaction:?}") };
        let mut covered: [std::collections::BTreeSet<String>; 3] = Default::default();
        for size in [sku("d", 2), sku("d", 4), sku("d", 8), sku("e", 8)] {
            for (zone, kind) in
                ["0", "1", "2"].into_iter().flat_map(|zone| [(zone, "on-demand"), (zone, "spot")])
            {
                if offerings.among([&size].into_iter()).is_some_and(|it| it.contain(&size.name, zone, kind)) {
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
            assert_eq!(reach(reaction(code, message, zone, kind)), expected, "{code}: {message}");
        }
    }
}
