//! Kubernetes quantities, parsed exactly.

use std::{borrow::Cow, collections::BTreeMap, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::names::resource;

pub type ResourceList = BTreeMap<String, Quantity>;

const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// Digits past this many cannot change a rounded, capped result by more than one unit.
const SIGNIFICANT_DIGITS: u32 = 19;

/// A quantity with the spelling it was given. Like Kubernetes, it rounds up and caps at `i64::MAX`.
#[derive(Clone, Debug)]
pub struct Quantity {
    text: String,
    millis: i128,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity (such as 2, 500m, 1.5Gi or 1e3)")]
pub struct QuantityError(String);

impl Quantity {
    /// The shortest spelling of `amount` of a resource, in the unit of [`Quantity::amount`].
    pub fn of(resource: &str, amount: i64) -> Self {
        if resource == resource::CPU {
            let text = if amount % 1000 == 0 { (amount / 1000).to_string() } else { format!("{amount}m") };
            return Self { text, millis: amount.into() };
        }
        let (mut number, mut suffix) = (amount, "");
        if matches!(resource, resource::MEMORY | resource::EPHEMERAL_STORAGE) {
            for larger in BINARY_SUFFIXES {
                if number == 0 || number % 1024 != 0 {
                    break;
                }
                (number, suffix) = (number / 1024, larger);
            }
        }
        Self { text: format!("{number}{suffix}"), millis: i128::from(amount) * 1000 }
    }

    /// The amount as the scheduler counts it: millicores for CPU, whole units for all else.
    pub fn amount(&self, resource: &str) -> i64 {
        let units =
            if resource == resource::CPU { self.millis } else { (self.millis + 999).div_euclid(1000) };
        i64::try_from(units).unwrap_or(if units < 0 { i64::MIN } else { i64::MAX })
    }

    pub fn is_negative(&self) -> bool {
        self.millis < 0
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.millis == other.millis
    }
}

impl Eq for Quantity {}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let millis = parse_millis(text.trim()).ok_or_else(|| QuantityError(text.to_owned()))?;
        Ok(Self { text: text.trim().to_owned(), millis })
    }
}

fn parse_millis(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return None;
    }
    let (power_of_ten, power_of_1024) = parse_suffix(suffix)?;

    let mut exponent = i64::from(power_of_ten) + 3 - i64::try_from(fraction.len()).ok()?;
    let (mut mantissa, mut inexact) = (0_u128, false);
    for digit in whole.bytes().chain(fraction.bytes()).map(|byte| byte - b'0') {
        if mantissa < 10_u128.pow(SIGNIFICANT_DIGITS - 1) {
            mantissa = mantissa * 10 + u128::from(digit);
        } else {
            exponent += 1;
            inexact |= digit != 0;
        }
    }
    let scaled = (mantissa + u128::from(inexact)) << (10 * power_of_1024);
    let factor = 10_u128.saturating_pow(u32::try_from(exponent.unsigned_abs()).unwrap_or(u32::MAX));
    let millis = if exponent < 0 { scaled.div_ceil(factor) } else { scaled.saturating_mul(factor) };
    let capped = i128::try_from(millis).unwrap_or(i128::MAX).min(i128::from(i64::MAX) * 1000);
    Some(if text.starts_with('-') { -capped } else { capped })
}

/// The powers of ten and of 1024 that a suffix stands for.
fn parse_suffix(suffix: &str) -> Option<(i32, usize)> {
    if let Some(index) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some((0, index + 1));
    }
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip((-9..).step_by(3));
    let named = decimal.into_iter().find(|(known, _)| *known == suffix).map(|(_, power)| power);
    Some((named.or_else(|| suffix.strip_prefix(['e', 'E'])?.parse().ok())?, 0))
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "pattern": r"^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?[0-9]{1,9}))?$",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_parses_exactly() {
        for (text, name, amount) in [
            ("1", "cpu", 1000),
            ("+.5", "cpu", 500),
            ("2.", "cpu", 2000),
            ("100m", "cpu", 100),
            ("100u", "cpu", 1),
            ("0.1e1", "cpu", 1000),
            ("-1500m", "cpu", -1500),
            ("1.5Gi", "memory", 3 << 29),
            ("129e6", "memory", 129_000_000),
            ("1E", "memory", 1_000_000_000_000_000_000),
            ("1E3", "memory", 1000),
            ("1288490188800m", "memory", 1_288_490_189),
            ("9007199254740993", "memory", 9_007_199_254_740_993),
            ("0.000000000000000000000000000000000000000000001", "cpu", 1),
            ("99Ei", "memory", i64::MAX),
            ("1e999999", "cpu", i64::MAX),
            ("0e999999", "cpu", 0),
        ] {
            assert_eq!(text.parse::<Quantity>().unwrap().amount(name), amount, "{text}");
        }
    }

    #[test]
    fn near_misses_are_refused() {
        for text in ["", ".", "Gi", "1GB", "1 Gi", "1K", "1.2.3", "1e", "1e1.5", "--1", "१"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }
}
