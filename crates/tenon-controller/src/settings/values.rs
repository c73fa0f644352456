//! Parsers for the flags' values.

use std::time::Duration;

use tenon_api::parse_duration;
use tenon_planner::{MinValuesPolicy, PreferencePolicy};

/// A duration that a loop may wait for, so not zero.
pub fn interval(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text).map_err(|error| error.to_string())?;
    if duration.is_zero() { Err("must be longer than zero".to_owned()) } else { Ok(duration) }
}

pub fn dollars(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|amount: &f64| amount.is_finite() && *amount >= 0.0)
        .ok_or("must be a number, 0 or more")
}

pub fn preference_policy(text: &str) -> Result<PreferencePolicy, &'static str> {
    match text {
        "Respect" => Ok(PreferencePolicy::Respect),
        "Ignore" => Ok(PreferencePolicy::Ignore),
        _ => Err("must be Respect or Ignore"),
    }
}

pub fn min_values_policy(text: &str) -> Result<MinValuesPolicy, &'static str> {
    match text {
        "Strict" => Ok(MinValuesPolicy::Strict),
        "BestEffort" => Ok(MinValuesPolicy::BestEffort),
        _ => Err("must be Strict or BestEffort"),
    }
}
