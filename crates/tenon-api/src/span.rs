//! Go-style durations that keep their spelling, since a claim's spec is immutable.

use std::{borrow::Cow, fmt, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// Go's longest duration, about 292 years. Capping there keeps date arithmetic in range.
const LONGEST_NANOS: u128 = i64::MAX as u128;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration (such as 30s, 5m or 1h30m)")]
pub struct SpanError(String);

/// Parses a Go duration that is not negative.
pub fn parse_duration(text: &str) -> Result<Duration, SpanError> {
    let nanos = if text == "0" { Some(0) } else { parse_nanos(text.strip_prefix('+').unwrap_or(text)) };
    let capped = nanos.and_then(|nanos| u64::try_from(nanos.min(LONGEST_NANOS)).ok());
    capped.map(Duration::from_nanos).ok_or_else(|| SpanError(text.to_owned()))
}

fn parse_nanos(mut rest: &str) -> Option<u128> {
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0_u128;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit: u128 = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        number.parse::<f64>().ok()?;
        // One float for both parts would lose the last digits of a long number.
        let (whole, fraction) = number.split_at(number.find('.').unwrap_or(number.len()));
        let whole = if whole.is_empty() { 0 } else { whole.parse().unwrap_or(u128::MAX) };
        let fraction = (fraction.parse::<f64>().unwrap_or(0.0) * unit as f64).round() as u128;
        total = total.saturating_add(unit.saturating_mul(whole)).saturating_add(fraction);
        if tail.is_empty() {
            return Some(total);
        }
        rest = tail;
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span {
    text: String,
    duration: Duration,
}

impl Span {
    pub fn duration(&self) -> Duration {
        self.duration
    }

    pub(crate) fn hours(hours: u64) -> Self {
        let text = if hours == 0 { "0s".to_owned() } else { format!("{hours}h") };
        Self { text, duration: Duration::from_secs(hours * 3600) }
    }
}

impl TryFrom<String> for Span {
    type Error = SpanError;

    fn try_from(text: String) -> Result<Self, SpanError> {
        Ok(Self { duration: parse_duration(&text)?, text })
    }
}

impl FromStr for Span {
    type Err = SpanError;

    fn from_str(text: &str) -> Result<Self, SpanError> {
        text.to_owned().try_into()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.text
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^([0-9]+(s|m|h))+$"})
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum SpanOrNever {
    After(Span),
    Never,
}

impl SpanOrNever {
    pub fn duration(&self) -> Option<Duration> {
        match self {
            Self::After(span) => Some(span.duration),
            Self::Never => None,
        }
    }
}

impl TryFrom<String> for SpanOrNever {
    type Error = SpanError;

    fn try_from(text: String) -> Result<Self, SpanError> {
        if text == "Never" { Ok(Self::Never) } else { text.try_into().map(Self::After) }
    }
}

impl From<SpanOrNever> for String {
    fn from(span: SpanOrNever) -> Self {
        span.to_string()
    }
}

impl fmt::Display for SpanOrNever {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(span) => span.fmt(f),
            Self::Never => f.write_str("Never"),
        }
    }
}

impl JsonSchema for SpanOrNever {
    fn schema_name() -> Cow<'static, str> {
        "SpanOrNever".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^(([0-9]+(s|m|h))+|Never)$"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_spellings_parse_and_others_do_not() {
        for (text, millis) in [
            ("0", 0),
            ("1h30m", 5_400_000),
            ("1.5s", 1500),
            ("250ms", 250),
            ("+.5m", 30_000),
            ("2.s", 2000),
            ("67108864.479s", 67_108_864_479),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "h", "-1s", "1d", "1h 5m", "1..s", "1s5"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_spelling_survives_a_round_trip() {
        let span: SpanOrNever = serde_json::from_str(r#""90m""#).unwrap();
        assert_eq!(serde_json::to_string(&span).unwrap(), r#""90m""#);
    }
}
