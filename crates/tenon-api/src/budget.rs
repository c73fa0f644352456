//! Disruption budgets, and the cron schedules that switch them on.

use std::{fmt, str::FromStr, time::Duration};

use croner::parser::{CronParser, Seconds, Year};
use jiff::{Timestamp, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Span, schema};

pub(crate) const SCHEDULE_PATTERN: &str =
    r"^(@(annually|yearly|monthly|weekly|daily|midnight|hourly))|((.+)\s(.+)\s(.+)\s(.+)\s(.+))$";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum DisruptionReason {
    Underutilized,
    Empty,
    Drifted,
}

impl fmt::Display for DisruptionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    /// How many nodes may be disrupted at once: a count, or a percentage that is rounded up.
    #[serde(default = "default_nodes")]
    #[schemars(regex(pattern = "^((100|[0-9]{1,2})%|[0-9]+)$"))]
    pub nodes: String,
    /// The reasons that the budget applies to. Unset is all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "set"))]
    pub reasons: Vec<DisruptionReason>,
    /// When the budget becomes active, as cron in UTC. Unset is always.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = SCHEDULE_PATTERN))]
    pub schedule: Option<String>,
    /// How long it stays active each time, in hours and minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", regex(pattern = "^((([0-9]+(h|m))|([0-9]+h[0-9]+m))(0s)?)$"))]
    pub duration: Option<Span>,
}

fn default_nodes() -> String {
    "10%".to_owned()
}

impl Default for Budget {
    fn default() -> Self {
        Self { nodes: default_nodes(), reasons: Vec::new(), schedule: None, duration: None }
    }
}

pub(crate) fn list_rules() -> serde_json::Value {
    schema::rules(&[(
        "self.all(x, has(x.schedule) == has(x.duration))",
        "'schedule' must be set with 'duration'",
    )])
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BudgetError {
    #[error("nodes: {0:?} is neither a count nor a percentage up to 100%")]
    Nodes(String),
    #[error("schedule: {0:?} is not a five-field cron expression: {1}")]
    Schedule(String, String),
    #[error("schedule: must be set together with duration")]
    Unpaired,
}

impl Budget {
    /// How many of a pool's `nodes` the budget lets go at once.
    pub fn allowance(&self, nodes: usize) -> Result<usize, BudgetError> {
        let allowed = match self.nodes.strip_suffix('%') {
            Some(percent) => {
                percent.parse().ok().filter(|p| *p <= 100).map(|p: usize| (nodes * p).div_ceil(100))
            }
            None => self.nodes.parse().ok(),
        };
        allowed.ok_or_else(|| BudgetError::Nodes(self.nodes.clone()))
    }

    pub fn applies_to(&self, reason: DisruptionReason) -> bool {
        self.reasons.is_empty() || self.reasons.contains(&reason)
    }

    pub fn is_active(&self, now: Timestamp) -> Result<bool, BudgetError> {
        match (&self.schedule, &self.duration) {
            (None, None) => Ok(true),
            (Some(cron), Some(span)) => {
                Ok(cron.parse::<Schedule>()?.covers(now, span.duration(), &TimeZone::UTC))
            }
            _ => Err(BudgetError::Unpaired),
        }
    }
}

/// A five-field cron expression.
#[derive(Clone, Debug)]
pub(crate) struct Schedule(croner::Cron);

impl FromStr for Schedule {
    type Err = BudgetError;

    fn from_str(text: &str) -> Result<Self, BudgetError> {
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        let parsed = parser.build().parse(text);
        parsed.map(Self).map_err(|error| BudgetError::Schedule(text.to_owned(), error.to_string()))
    }
}

/// What a clock in `zone` shows, as a time in UTC.
fn wall_clock(now: Timestamp, zone: &TimeZone) -> Option<chrono::DateTime<chrono::Utc>> {
    chrono::DateTime::from_timestamp(now.as_second() + i64::from(zone.to_offset(now).seconds()), 0)
}

impl Schedule {
    /// The first hit after `now` on the wall clock of `zone`.
    pub fn next(&self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let hit = self.0.find_next_occurrence(&wall_clock(now, zone)?, false).ok()?;
        let civil = TimeZone::UTC.to_datetime(Timestamp::from_second(hit.timestamp()).ok()?);
        let readings = zone.to_ambiguous_timestamp(civil);
        let (earlier, later) = (readings.earlier().ok()?, readings.later().ok()?);
        // A time that the clocks skip has passed as soon as they have jumped. One that they repeat may be past once.
        let jump = zone
            .following(earlier)
            .next()
            .map(|it| it.timestamp())
            .filter(|_| zone.to_datetime(earlier) != civil);
        jump.or([earlier, later].into_iter().find(|time| *time > now))
    }

    /// Whether, on the wall clock of `zone`, `now` is less than `duration` after a hit.
    pub fn covers(&self, now: Timestamp, duration: Duration, zone: &TimeZone) -> bool {
        let elapsed = wall_clock(now, zone).and_then(|wall| {
            let last_hit = self.0.find_previous_occurrence(&wall, true).ok()?;
            (wall - last_hit).to_std().ok()
        });
        elapsed.is_some_and(|elapsed| elapsed < duration)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget(json: serde_json::Value) -> Budget {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn percentages_round_up() {
        assert_eq!([0, 1, 10, 11].map(|nodes| Budget::default().allowance(nodes).unwrap()), [0, 1, 1, 2]);
        assert!(budget(serde_json::json!({"nodes": "101%"})).allowance(1).is_err());
    }

    #[test]
    fn a_schedule_is_active_for_its_duration_after_each_hit() {
        let office = budget(serde_json::json!({"schedule": "0 9 * * mon-fri", "duration": "8h"}));
        let active = |time: &str| office.is_active(time.parse().unwrap()).unwrap();
        assert!(!active("2026-12-25T08:59:59Z"));
        assert!(active("2026-12-25T09:00:00Z"));
        assert!(active("2026-12-25T16:59:59Z"));
        assert!(!active("2026-12-25T17:00:00Z"));
        assert!(!active("2026-12-26T10:00:00Z"));
    }

    #[test]
    fn only_five_field_schedules_and_their_nicknames_parse() {
        for good in ["@midnight", "@hourly", "@annually", "0/10 * * * *"] {
            assert!(good.parse::<Schedule>().is_ok(), "{good}");
        }
        for bad in ["* * * * * *", "61 * * * *", "a b c d e"] {
            assert!(bad.parse::<Schedule>().is_err(), "{bad}");
        }
    }
}
