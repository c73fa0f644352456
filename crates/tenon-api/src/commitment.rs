//! `Commitment`: compute that is paid for whether or not it is used.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Conditions, schema, validation::Problem};

/// Far above any real commitment. It keeps sums finite.
const MOST_USD_AN_HOUR: f64 = 1e6;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tenon.dev",
    version = "v1alpha1",
    kind = "Commitment",
    doc = "The share of a reservation or a savings plan that this cluster's nodes may use.",
    category = "tenon",
    status = "CommitmentStatus",
    derive = "PartialEq",
    printcolumn(name = "Used%", type_ = "integer", json_path = ".status.usedPercent"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(name = "Expires", type_ = "string", json_path = ".spec.expires"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::rules(&[
    ("has(self.reservedInstances) != has(self.savingsPlan)", "set one of 'reservedInstances' and 'savingsPlan'"),
    ("!has(self.expires) || self.expires < timestamp('9000-01-01T00:00:00Z')", "leave 'expires' unset for a commitment that never ends"),
])))]
pub struct CommitmentSpec {
    /// A number of VMs of one size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved_instances: Option<ReservedInstances>,
    /// An amount of money each hour, for VMs of any size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub savings_plan: Option<SavingsPlan>,
    /// When it ends. Unset is never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub expires: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservedInstances {
    /// Such as `Standard_D8ds_v5`.
    #[schemars(length(min = 1, max = 100))]
    pub size: String,
    /// How many.
    #[schemars(range(min = 0))]
    pub count: i32,
    /// Whether it covers the other sizes of its group, by their ratios. Unset is true, as in Azure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_flexibility: Option<bool>,
    /// What all of them cost, in USD an hour. It changes no decision, and only completes the bill in reports.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1_000_000))]
    pub hourly_amount: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::rules(&[
    ("has(self.discountPercent) || has(self.term)", "set 'discountPercent' or 'term'"),
])))]
pub struct SavingsPlan {
    /// In USD an hour.
    #[schemars(range(min = 0, max = 1_000_000))]
    pub hourly_amount: f64,
    /// How far the plan's rate is below the list price, for every size. It takes precedence over `term`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 99))]
    pub discount_percent: Option<f64>,
    /// Takes each size's rate for this term from Azure's price list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub term: Option<Term>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Term {
    P1Y,
    P3Y,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommitmentStatus {
    /// How much of it the cluster's nodes use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used_percent: Option<i32>,
    /// The count, or the cents an hour, when it was last looked at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_quantity: Option<i64>,
    /// When that last went down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub reduced_at: Option<Timestamp>,
    /// `Ready`, and `RatesKnown`, which is False if the commitment covers less than it would in Azure.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl Commitment {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// What [`CommitmentStatus::observed_quantity`] records.
    pub fn quantity(&self) -> i64 {
        let cents =
            || self.spec.savings_plan.as_ref().map(|plan| (plan.hourly_amount * 100.0).round() as i64);
        self.spec.reserved_instances.as_ref().map(|it| it.count.into()).or_else(cents).unwrap_or(0)
    }

    /// When it last shrank or expired. A reduction that the status does not show yet has only just happened.
    pub fn reduced_at(&self, now: Timestamp) -> Option<Timestamp> {
        let status = self.status.as_ref();
        let is_smaller =
            status.and_then(|it| it.observed_quantity).is_some_and(|before| self.quantity() < before);
        let shrank = if is_smaller { Some(now) } else { status.and_then(|it| it.reduced_at) };
        shrank.max(self.spec.expires.filter(|end| *end <= now))
    }

    /// What the CRD's rules would refuse. Files have passed no API server.
    pub fn problem(&self) -> Option<Problem> {
        let outside = |field: &str, value: f64, most: f64| {
            (!(0.0..=most).contains(&value))
                .then(|| Problem::new(field, format!("{value} is not from 0 to {most}")))
        };
        match (&self.spec.reserved_instances, &self.spec.savings_plan) {
            (Some(reserved), None) => outside(
                "spec.reservedInstances.count",
                reserved.count.into(),
                i32::MAX.into(),
            )
            .or_else(|| {
                outside("spec.reservedInstances.hourlyAmount", reserved.hourly_amount?, MOST_USD_AN_HOUR)
            }),
            (None, Some(SavingsPlan { discount_percent: None, term: None, .. })) => {
                Some(Problem::new("spec.savingsPlan", "set discountPercent or term"))
            }
            (None, Some(plan)) => {
                outside("spec.savingsPlan.hourlyAmount", plan.hourly_amount, MOST_USD_AN_HOUR)
                    .or_else(|| outside("spec.savingsPlan.discountPercent", plan.discount_percent?, 99.0))
            }
            _ => Some(Problem::new("spec", "set one of reservedInstances and savingsPlan")),
        }
    }
}
