use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tenon_api::Span;

const DEFAULT_SOAK: Duration = Duration::from_mins(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImagePolicy {
    /// How old a version must be before it is tried, such as `72h`. Unset is at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_age: Option<Span>,
    /// How long its canary must run pods. Unset is `1m`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<Span>,
    /// A version that counts as good without a canary, whatever its age. It does not hold back newer ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^[0-9]+\.[0-9]+\.[0-9]+$"))]
    pub promote: Option<String>,
    /// Versions that are never used. To reject the one in use rolls back to the last good one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(regex(pattern = r"^[0-9]+\.[0-9]+\.[0-9]+$")))]
    pub reject: Vec<String>,
}

impl ImagePolicy {
    pub(crate) fn soak(policy: Option<&Self>) -> Duration {
        policy.and_then(|policy| policy.soak.as_ref()).map_or(DEFAULT_SOAK, Span::duration)
    }
}
