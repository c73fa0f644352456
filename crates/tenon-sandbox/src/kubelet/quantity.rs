//! Kubernetes quantities, in thousandths.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// Thousandths of each resource.
pub type Amounts = BTreeMap<String, i128>;

pub fn millis(text: &str) -> Option<i128> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let power = |letter| "KMGTPE".find(letter).map(|index| index as i32 + 1);
    let scale = match &text[digits.len()..] {
        "n" => 1e-9,
        "u" => 1e-6,
        "m" => 1e-3,
        "" => 1.0,
        "k" => 1e3,
        suffix => match suffix.strip_suffix('i') {
            Some(letter) if letter.len() == 1 => 1024f64.powi(power(letter)?),
            None if suffix.len() == 1 && suffix != "K" => 1000f64.powi(power(suffix)?),
            _ => return None,
        },
    };
    let value = digits.parse::<f64>().ok()? * scale * 1000.0;
    (0.0..1e30).contains(&value).then(|| value.round() as i128)
}

pub(super) fn amounts(quantities: &BTreeMap<String, Quantity>) -> Amounts {
    quantities.iter().filter_map(|(name, quantity)| Some((name.clone(), millis(&quantity.0)?))).collect()
}

pub(super) fn add(total: &mut Amounts, more: &Amounts) {
    for (name, amount) in more {
        *total.entry(name.clone()).or_default() += amount;
    }
}

#[cfg(test)]
mod tests {
    use super::millis;

    #[test]
    fn reads_each_notation_and_refuses_others() {
        for (text, value) in
            [("250m", 250), ("1.5", 1500), ("2Ki", 2_048_000), ("1M", 1_000_000_000), ("1e3", 1_000_000)]
        {
            assert_eq!(millis(text), Some(value), "{text}");
        }
        for text in ["", "Mi", "1MB", "1K", "1i", "-1", "1e99", "10%"] {
            assert_eq!(millis(text), None, "{text}");
        }
    }
}
