//! `DisruptionPolicy`: what a pool's budgets cannot say.

use jiff::{Timestamp, tz::TimeZone};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    DisruptionReason, Labels, NodePool, Span, SpotPolicy,
    budget::{SCHEDULE_PATTERN, Schedule},
};

/// Further limits on voluntary disruption. Where several policies select a pool, all of them apply.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tenon.dev",
    version = "v1alpha1",
    kind = "DisruptionPolicy",
    plural = "disruptionpolicies",
    doc = "Limits on the voluntary disruption of the pools that it selects.",
    category = "karpenter",
    category = "tenon",
    derive = "PartialEq",
    printcolumn(name = "Paused", type_ = "boolean", json_path = ".spec.paused"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct DisruptionPolicySpec {
    /// The pools that the policy applies to. Unset is all.
    #[serde(default)]
    pub node_pools: PoolSelector,
    /// Starts no voluntary disruption, and calls off any that has not begun to drain.
    #[serde(default)]
    pub paused: bool,
    /// Replaces a few drifted nodes first, and waits before the rest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
    /// The most nodes of each pool whose pods are moved in any hour. Empty nodes do not count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1000))]
    pub max_nodes_per_hour: Option<i32>,
    /// When disruption may start. A reason that no window names is always allowed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50))]
    pub windows: Vec<Window>,
    /// The minimum saving that is worth moving pods for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_savings: Option<MinSavings>,
    /// What it is worth, in USD, not to evict one pod. While a pool's demand keeps changing, a consolidation must save
    /// this for each pod before the next change is due. Unset is 0.003, and 0 never waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub eviction_cost: Option<f64>,
    /// Whether consolidation may count on room on nodes that Tenon does not manage. Unset is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub use_foreign_nodes: Option<bool>,
    /// A Deployment's only pod is evicted only once its successor is Ready. The pod annotation
    /// `tenon.dev/surge` overrides this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub surge_single_replicas: bool,
    /// Replaces a node before the cloud freezes it for a few seconds, as before a reboot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drain_before_freeze: bool,
    /// Bounds what one spot eviction can take, and what spot may cost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spot: Option<SpotPolicy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolSelector {
    /// The pool has one of these names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// The NodePool object has all of these labels.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub match_labels: Labels,
}

impl PoolSelector {
    pub fn selects(&self, pool: &NodePool) -> bool {
        let label = |key| pool.metadata.labels.as_ref().and_then(|labels| labels.get(key));
        (self.names.is_empty() || self.names.iter().any(|name| name == pool.name()))
            && self.match_labels.iter().all(|(key, value)| label(key) == Some(value))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Canary {
    /// How many nodes go first.
    #[schemars(range(min = 1))]
    pub nodes: i32,
    /// How long to wait after the last of them has been replaced.
    pub soak: Span,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// When the window opens, as cron.
    #[schemars(regex(pattern = SCHEDULE_PATTERN))]
    pub schedule: String,
    /// How long it stays open, by the wall clock.
    pub duration: Span,
    /// An IANA time zone, such as `Europe/Oslo`. Unset is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    /// The reasons that the window applies to. Unset is all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<DisruptionReason>,
}

impl Window {
    pub fn applies_to(&self, reason: DisruptionReason) -> bool {
        self.reasons.is_empty() || self.reasons.contains(&reason)
    }

    /// The error names the field that cannot be read.
    pub fn is_open(&self, now: Timestamp) -> Result<bool, String> {
        let (schedule, zone) = self.parse()?;
        Ok(schedule.covers(now, self.duration.duration(), &zone))
    }

    pub fn next_opening(&self, now: Timestamp) -> Option<Timestamp> {
        let (schedule, zone) = self.parse().ok()?;
        schedule.next(now, &zone)
    }

    fn parse(&self) -> Result<(Schedule, TimeZone), String> {
        let zone = match &self.time_zone {
            Some(name) => {
                TimeZone::get(name).map_err(|_| format!("timeZone: {name:?} is not a known time zone"))?
            }
            None => TimeZone::UTC,
        };
        Ok((self.schedule.parse::<Schedule>().map_err(|error| error.to_string())?, zone))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MinSavings {
    /// As a percentage of the price of the nodes that are removed. Unset is 5.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub percent: Option<f64>,
    /// In USD an hour. Unset is 0.005.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub per_hour: Option<f64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_its_zone_through_summer_time() {
        let json = serde_json::json!({"schedule": "0 22 * * *", "duration": "4h", "timeZone": "Europe/Oslo"});
        let window: Window = serde_json::from_value(json).unwrap();
        let open = |time: &str| window.is_open(time.parse().unwrap()).unwrap();
        assert!(open("2026-07-01T20:30:00Z"));
        assert!(!open("2026-12-01T20:30:00Z"));
        assert!(open("2026-12-02T00:30:00Z"));
    }

    #[test]
    fn the_next_opening_is_the_first_second_at_which_a_window_is_open() {
        let window =
            serde_json::json!({"schedule": "30 2 * * *", "duration": "45m", "timeZone": "Europe/Oslo"});
        let window: Window = serde_json::from_value(window).unwrap();
        // In winter, in summer, and on the nights in which the clocks skip 02:30 and repeat it.
        for (now, expected) in [
            ("2027-01-10T12:00:00Z", "2027-01-11T01:30:00Z"),
            ("2027-07-10T12:00:00Z", "2027-07-11T00:30:00Z"),
            ("2027-03-27T12:00:00Z", "2027-03-28T01:00:00Z"),
            ("2027-10-30T12:00:00Z", "2027-10-31T00:30:00Z"),
            ("2027-10-31T01:10:00Z", "2027-10-31T01:30:00Z"),
        ] {
            let opens = window.next_opening(now.parse().unwrap()).unwrap();
            assert_eq!(opens.to_string(), expected);
            let before = opens - std::time::Duration::from_secs(1);
            assert_eq!((window.is_open(before), window.is_open(opens)), (Ok(false), Ok(true)), "{now}");
        }
    }
}
