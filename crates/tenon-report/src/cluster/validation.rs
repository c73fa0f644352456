//! Checks on manifests that an API server would make, and that the Rust types do not.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::Value;
use tenon_api::Quantity;

use crate::input::{FieldError, PathStep};

/// The fields that list amounts of resources. A RuntimeClass's `overhead` has its own under `podFixed`.
const AMOUNTS: [&str; 11] = [
    "requests",
    "limits",
    "overhead",
    "capacity",
    "allocatable",
    "podFixed",
    "min",
    "max",
    "default",
    "defaultRequest",
    "maxLimitRequestRatio",
];

/// A pod without containers is nearly always an indentation mistake, and would be planned at size zero.
pub(super) fn require_containers(spec: Option<&PodSpec>, field: &str) -> Result<(), FieldError> {
    match spec {
        Some(spec) if !spec.containers.is_empty() => Ok(()),
        _ => Err(FieldError::new(&format!("{field}.containers"), "needs at least one container")),
    }
}

/// Kubernetes' own types keep quantities as text, so a bad one would otherwise fail later, with no file or line.
pub(super) fn check_quantities(value: &Value) -> Result<(), FieldError> {
    match value {
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
            check_quantities(item).map_err(|error| error.under(PathStep::Index(index)))
        }),
        Value::Object(fields) => fields.iter().try_for_each(|(key, field)| {
            let checked = match (key.as_str(), field) {
                (key, Value::Object(amounts))
                    if AMOUNTS.contains(&key) && !amounts.contains_key("podFixed") =>
                {
                    amounts.iter().try_for_each(|(name, amount)| {
                        // A device's capacities, and a claim's requests for them, are objects.
                        let is_nested = key == "capacity" && amount.is_object();
                        let checked =
                            if is_nested { check_quantity(&amount["value"]) } else { check_quantity(amount) };
                        checked.map_err(|f| f.under(name.as_str()))
                    })
                }
                _ => check_quantities(field),
            };
            checked.map_err(|error| error.under(key.as_str()))
        }),
        _ => Ok(()),
    }
}

fn check_quantity(amount: &Value) -> Result<(), FieldError> {
    match <Option<Quantity> as serde::Deserialize>::deserialize(amount) {
        Ok(Some(quantity)) if quantity.is_negative() => {
            Err(FieldError::new("", format!("{quantity} is negative")))
        }
        Ok(_) => Ok(()),
        Err(error) => Err(FieldError::new("", error.to_string())),
    }
}
