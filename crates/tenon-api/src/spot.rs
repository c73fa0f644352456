//! What a user allows on spot, and what evictions have shown of an offering.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Backoff, time};

/// How long an offering is avoided after its first round of evictions, and at most.
const AVOIDANCE: Backoff = Backoff::new(Duration::from_mins(10), Duration::from_hours(6));
const MEMORY: Duration = Duration::from_hours(24);

/// Shares are of a pool's vCPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpotPolicy {
    /// The most that is bought of any one spot size in one zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub max_offering_percent: Option<i32>,
    /// The least that stays on demand. The pool must allow both capacity types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub min_on_demand_percent: Option<i32>,
    /// Spot is not bought above this share of the same size's price on demand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub max_price_percent: Option<i32>,
}

impl SpotPolicy {
    /// The stricter of each field.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let least = |a: Option<i32>, b| a.into_iter().chain(b).min();
        Self {
            max_offering_percent: least(self.max_offering_percent, other.max_offering_percent),
            min_on_demand_percent: self.min_on_demand_percent.max(other.min_on_demand_percent),
            max_price_percent: least(self.max_price_percent, other.max_price_percent),
        }
    }
}

/// The evictions from one spot offering. They are forgotten a day after the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpotEvictions {
    /// The VM size.
    pub size: String,
    /// Its zone.
    pub zone: String,
    /// Evictions while the offering is avoided are of one round.
    #[schemars(with = "i64")]
    pub rounds: u32,
    /// When the last round began.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_at: Timestamp,
}

impl SpotEvictions {
    fn avoidance(&self) -> Duration {
        AVOIDANCE.delay(self.rounds.saturating_sub(1))
    }

    pub fn avoided_until(&self) -> Timestamp {
        time::after(self.last_at, self.avoidance())
    }

    /// Whether it has been back for less than twice as long as it was avoided. Running pods are not moved to it yet.
    pub fn is_on_probation(&self, now: Timestamp) -> bool {
        time::left(self.last_at, self.avoidance() * 3, now).is_some()
    }

    pub fn is_forgotten(&self, now: Timestamp) -> bool {
        time::left(self.last_at, MEMORY, now).is_none()
    }
}
