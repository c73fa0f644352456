//! Commitment objects, in the form and the order in which Azure applies them.

use std::sync::Arc;

use jiff::Timestamp;
use tenon_api::{Commitment, ReservedInstances, SavingsPlan, Term};

use super::{Line, Meter};
use crate::{InstanceType, Pool};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Commitments {
    /// Reservations of one size, flexible reservations, and then savings plans, the best first.
    pub in_force: Vec<Arc<Cover>>,
    /// Each that has shrunk or expired, and when.
    pub reduced: Vec<(Arc<Cover>, Timestamp)>,
    /// The name of one that cannot be read, so that the bill is not known.
    pub unreadable: Option<String>,
    /// A line for each capacity reservation, with no VM on it yet.
    pub(crate) reserved: Vec<Line>,
    /// VMs that use them, and are not among the snapshot's nodes.
    pub(super) other_vms: Vec<Line>,
}

/// What one commitment covers.
#[derive(Clone, Debug, PartialEq)]
pub struct Cover {
    pub name: String,
    scope: Scope,
    /// In the scope's unit.
    pub(super) quantity: f64,
    /// What it costs in USD an hour, if that is known.
    pub hourly_amount: Option<f64>,
    /// Why it covers less here than it would in Azure.
    pub gap: Option<Gap>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Gap {
    #[error("no pool's catalog has the size {0}")]
    UnknownSize(String),
    #[error("the flexibility ratio of {0} is not known, so it covers only that size")]
    UnknownRatio(String),
    #[error("the price list has no savings plan rates, so it covers nothing; set discountPercent")]
    UnknownRates,
}

#[derive(Clone, Debug, PartialEq, PartialOrd)]
enum Scope {
    /// Counted in VMs.
    Size(String),
    /// Counted in ratios.
    Group(String),
    /// A savings plan at the price list's rates. Counted in USD an hour, like the next.
    Rates(std::cmp::Reverse<Term>),
    /// A savings plan whose rates are this share of the list price.
    ShareOfPrice(f64),
}

impl Commitments {
    /// Whether any VM can add less than its list price to the bill.
    pub fn has_any(&self) -> bool {
        !self.in_force.is_empty() || !self.reserved.is_empty()
    }

    /// The pools' catalogs say which group a size is in.
    pub fn new<'a>(objects: impl Iterator<Item = &'a Commitment>, pools: &[Pool], now: Timestamp) -> Self {
        let sizes = || pools.iter().flat_map(|pool| pool.catalog.instance_types()).map(Arc::as_ref);
        let mut all = Self::default();
        for object in objects {
            let cover = match (object.problem(), &object.spec.reserved_instances, &object.spec.savings_plan) {
                (None, Some(reserved), _) => Cover::of_reservation(object.name(), reserved, sizes()),
                (None, _, Some(plan)) => Cover::of_savings_plan(object.name(), plan, sizes()),
                _ => {
                    all.unreadable = Some(object.name().to_owned());
                    continue;
                }
            };
            let cover = Arc::new(cover);
            all.reduced.extend(object.reduced_at(now).map(|time| (Arc::clone(&cover), time)));
            all.in_force.extend(object.spec.expires.is_none_or(|end| now < end).then_some(cover));
        }
        for (catalog, reservation) in
            pools.iter().flat_map(|pool| pool.catalog.reservations.iter().map(|it| (&pool.catalog, it)))
        {
            let is_new = all.reserved.iter().all(|line| line.reservation.as_ref() != Some(&reservation.id));
            let Some(size) = catalog.get(&reservation.size).filter(|_| is_new) else { continue };
            let offering = size.offerings.iter().find(|it| it.reservation.as_ref() == Some(&reservation.id));
            all.reserved.extend(offering.map(|it| Line {
                units: reservation.units.try_into().unwrap_or(i32::MAX),
                ..Line::new(Meter::of(size, it))
            }));
        }
        all.in_force.sort_by(|a, b| a.scope.partial_cmp(&b.scope).unwrap_or(std::cmp::Ordering::Equal));
        all
    }
}

impl Cover {
    fn of_reservation<'a>(
        name: &str,
        reserved: &ReservedInstances,
        mut sizes: impl Iterator<Item = &'a InstanceType>,
    ) -> Self {
        let size = sizes.find(|size| size.name.eq_ignore_ascii_case(&reserved.size));
        let is_flexible = reserved.size_flexibility != Some(false);
        let flexibility = size.and_then(|size| size.billing.flexibility.as_ref()).filter(|_| is_flexible);
        let gap = match size {
            None => Some(Gap::UnknownSize(reserved.size.clone())),
            Some(size) => {
                (is_flexible && flexibility.is_none()).then(|| Gap::UnknownRatio(size.name.clone()))
            }
        };
        let (scope, each) = match flexibility {
            Some(it) => (Scope::Group(it.group.clone()), it.ratio),
            None => (Scope::Size(reserved.size.clone()), 1.0),
        };
        let quantity = each * f64::from(reserved.count);
        Self { name: name.to_owned(), scope, quantity, hourly_amount: reserved.hourly_amount, gap }
    }

    fn of_savings_plan<'a>(
        name: &str,
        plan: &SavingsPlan,
        mut sizes: impl Iterator<Item = &'a InstanceType>,
    ) -> Self {
        let term = plan.term.unwrap_or(Term::P1Y);
        let (scope, is_known) = match plan.discount_percent {
            Some(percent) => (Scope::ShareOfPrice(1.0 - percent / 100.0), true),
            None => (
                Scope::Rates(std::cmp::Reverse(term)),
                sizes.any(|it| it.billing.savings_plan_rates.contains_key(&term)),
            ),
        };
        let (quantity, gap) = (plan.hourly_amount, (!is_known).then_some(Gap::UnknownRates));
        Self { name: name.to_owned(), scope, quantity, hourly_amount: Some(quantity), gap }
    }

    pub(super) fn is_savings_plan(&self) -> bool {
        matches!(self.scope, Scope::Rates(_) | Scope::ShareOfPrice(_))
    }

    /// How much of its quantity one such VM takes. `None` if it does not cover the VM.
    pub(crate) fn taken_by(&self, meter: Meter) -> Option<f64> {
        let compute = meter.compute_price().filter(|price| *price > 0.0)?;
        let taken = match &self.scope {
            Scope::Size(name) => meter.size.eq_ignore_ascii_case(name).then_some(1.0),
            Scope::Group(group) => {
                meter.billing.flexibility.as_ref().filter(|it| it.group == *group).map(|it| it.ratio)
            }
            // A negotiated price that is below the plan's rate is the one that counts.
            Scope::Rates(term) => meter.billing.savings_plan_rates.get(&term.0).map(|rate| rate.min(compute)),
            Scope::ShareOfPrice(share) => Some(compute * share),
        };
        taken.filter(|taken| *taken > 0.0)
    }
}
