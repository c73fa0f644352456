//! What a provider has learned of its cloud: quota, refused offerings and prices.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{SpotEvictions, names::NO_ZONE, text};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CloudStatus {
    /// The vCPU quotas, as the cloud last reported them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quotas: Vec<QuotaStatus>,
    /// The offerings that are not bought for now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoided: Vec<Avoided>,
    /// The spot offerings that were evicted lately.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spot_evictions: Vec<SpotEvictions>,
    /// Where the prices are from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price_source: Option<String>,
    /// The hour in which they were last read. Unset for built-in prices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub prices_read_at: Option<Timestamp>,
    /// Which of `sizes`, `prices` and `quota` could not be read at the last try.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failing_reads: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QuotaStatus {
    /// As the cloud spells it.
    pub name: String,
    /// In vCPUs.
    pub limit: i64,
    /// By the whole subscription.
    pub used: i64,
    /// The limit less what is used.
    pub left: i64,
}

/// A set of offerings. A field that is unset does not narrow it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Offerings {
    /// Only these sizes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<String>,
    /// None of these sizes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except_sizes: Vec<String>,
    /// Only in this zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// In any zone, but not when placed by region.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub zonal: bool,
    /// Only `spot`, or only `on-demand`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Avoided {
    /// What is avoided.
    pub offerings: Offerings,
    /// The cloud's error code, or Tenon's own word.
    pub reason: String,
    /// The cause, for people.
    pub message: String,
    /// When they are tried again.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub until: Timestamp,
}

impl Avoided {
    /// The reason for any refusal that names a quota.
    pub const QUOTA: &str = "QuotaExceeded";
    /// The reason for avoiding a whole zone.
    pub const ZONE_OUTAGE: &str = "ZoneOutage";

    /// Whether quota or capacity has run out, which does not touch capacity that is reserved.
    pub fn is_shortage(&self) -> bool {
        [Self::QUOTA, Self::ZONE_OUTAGE].contains(&self.reason.as_str()) || self.reason.contains("Allocation")
    }
}

impl CloudStatus {
    pub fn quota(&self, name: &str) -> Option<&QuotaStatus> {
        self.quotas.iter().find(|quota| quota.name.eq_ignore_ascii_case(name))
    }

    /// `quota standardDSv5Family has 2 of 10 vCPUs left`, where `left` also counts launches that the cloud does not yet.
    pub fn describe_quota(&self, name: &str, left: i64) -> String {
        let (name, of) =
            self.quota(name).map_or((name, String::new()), |it| (&it.name, format!(" of {}", it.limit)));
        format!("quota {name} has {}{of} vCPUs left", left.max(0))
    }

    /// Of the avoidances that cover an offering, the one that ends last.
    pub fn avoidance(&self, size: &str, zone: &str, capacity_type: &str) -> Option<&Avoided> {
        self.avoided
            .iter()
            .filter(|it| it.offerings.contain(size, zone, capacity_type))
            .max_by_key(|it| it.until)
    }
}

impl Offerings {
    pub fn contain(&self, size: &str, zone: &str, capacity_type: &str) -> bool {
        let is_among = |sizes: &[String]| sizes.iter().any(|name| name.eq_ignore_ascii_case(size));
        self.zone.as_ref().is_none_or(|only| only == zone)
            && !(self.zonal && zone == NO_ZONE)
            && self.capacity_type.as_ref().is_none_or(|only| only == capacity_type)
            && (self.sizes.is_empty() || is_among(&self.sizes))
            && !is_among(&self.except_sizes)
    }
}

impl fmt::Display for Offerings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.sizes[..], &self.except_sizes[..]) {
            ([], []) => f.write_str("every size")?,
            ([], except) => write!(f, "every size but {}", text::list(except, 3))?,
            (sizes, _) => f.write_str(&text::list(sizes, 3))?,
        }
        self.capacity_type.iter().try_for_each(|only| write!(f, " as {only}"))?;
        match self.zone.as_deref() {
            Some(NO_ZONE) => f.write_str(" outside zones"),
            Some(zone) => write!(f, " in zone {zone}"),
            None if self.zonal => f.write_str(" in any zone"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Avoided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offerings, reason, message, until } = self;
        write!(f, "Tenon avoids {offerings} until {until:.0} ({reason}: {message})")
    }
}
