//! The result of one check.

use serde::Serialize;

pub(super) const RETRY: &str =
    "Check that this machine reaches Azure and the API server, and run the check again";

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: String,
    pub outcome: Outcome,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Warning,
    Failed,
}

impl Finding {
    pub fn ok(check: &str, message: impl ToString) -> Self {
        Self { check: check.into(), outcome: Outcome::Ok, message: message.to_string(), fix: None }
    }

    pub fn warning(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self { outcome: Outcome::Warning, fix: Some(fix.to_string()), ..Self::ok(check, message) }
    }

    pub fn failed(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self { outcome: Outcome::Failed, ..Self::warning(check, message, fix) }
    }
}
