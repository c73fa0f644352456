//! Why none of the offers that would hold a pod can be bought now.

use tenon_api::{Avoided, WaitReason, text};

use super::{offer_set::OfferSet, placer::Placer};
use crate::{ledger::Shortage, spot};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Why {
    pub cause: WaitReason,
    pub text: String,
}

impl From<String> for Why {
    fn from(text: String) -> Self {
        Self { cause: WaitReason::Constraint, text }
    }
}

pub(super) fn unavailable(placer: &Placer, offers: &OfferSet) -> Why {
    let offers = || offers.iter().map(|at| &placer.context.market.offers[at]);
    let mut names: Vec<_> = offers().map(|offer| offer.size.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    let cloud = &placer.context.snapshot.cloud;
    let avoided = offers()
        .find_map(|it| cloud.avoidance(&it.size.name, it.offering.zone(), it.offering.capacity_type()));
    let is_quota = avoided.is_some_and(|it| it.reason == Avoided::QUOTA);
    let detail = avoided.map_or(String::new(), |it| format!(": {it}"));
    Why {
        cause: if is_quota { WaitReason::Quota } else { WaitReason::NoCapacity },
        text: format!("no size that fits is available now ({}){detail}", text::list(names, 3)),
    }
}

/// Names what the cheapest offer lacks.
pub(super) fn over_budget(placer: &Placer, offers: &OfferSet) -> Why {
    let (cause, text) = match offers.iter().find_map(|at| Some((at, placer.budget.shortage(at)?))) {
        Some((_, Shortage::Limit(name))) => {
            (WaitReason::Limit, format!("any size that fits would exceed the pool's limit on {name}"))
        }
        Some((_, Shortage::Quota { name, .. })) if name.starts_with(spot::SHARE) => {
            (WaitReason::Limit, format!("any size that fits would exceed {name}"))
        }
        Some((at, Shortage::Quota { name, .. }))
            if placer.context.market.offers[at].offering.reservation.as_deref() == Some(name) =>
        {
            return unavailable(placer, offers);
        }
        Some((at, Shortage::Quota { name, left })) => {
            let (size, quota) = (
                placer.context.market.offers[at].size,
                placer.context.snapshot.cloud.describe_quota(name, left),
            );
            let cheapest = format!("the cheapest, {}, needs {}", size.name, size.quota_units);
            (WaitReason::Quota, format!("no quota is left for any size that fits: {quota}, and {cheapest}"))
        }
        Some((_, Shortage::Spend)) | None => {
            (WaitReason::SpendCap, "any size that fits would exceed the cap on spending".to_owned())
        }
    };
    Why { cause, text }
}
