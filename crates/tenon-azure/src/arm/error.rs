//! Why a request to Azure failed.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tenon_cloud::CloudError;
use tenon_runtime::Blocked;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ArmError {
    /// Azure answered, at once or at the end of an operation, and said no.
    #[error("{0}")]
    Refused(Refusal),
    #[error("Azure is throttling requests for another {}s", .0.as_secs())]
    Throttled(Duration),
    /// No usable answer came, so a write may or may not have happened.
    #[error("no answer from Azure: {0}")]
    Unanswered(String),
    #[error("cannot get an Azure token: {0}")]
    Credential(String),
    #[error(transparent)]
    Blocked(#[from] Blocked),
}

impl ArmError {
    pub fn refusal(&self) -> Option<&Refusal> {
        match self {
            Self::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.refusal().is_some_and(|refusal| refusal.status == Some(404))
    }

    /// Whether Azure says that the resource itself does not exist. A 404 for its subscription or group, or from a
    /// proxy, does not count: it may come from a wrong setting while the resource exists.
    pub fn is_absent(&self) -> bool {
        let is_about_something_else =
            |code: &str| matches!(code, "ResourceGroupNotFound" | "SubscriptionNotFound" | "HTTP404");
        self.is_not_found() && self.refusal().is_some_and(|refusal| !is_about_something_else(&refusal.code))
    }

    /// Whether asking again cannot help until someone changes a setting or a role.
    pub fn is_definite(&self) -> bool {
        self.refusal().is_some_and(Refusal::is_definite)
    }
}

impl From<ArmError> for CloudError {
    fn from(error: ArmError) -> Self {
        match error {
            ArmError::Blocked(blocked) => blocked.into(),
            ArmError::Throttled(wait) => Self::Retry { message: error.to_string(), after: Some(wait) },
            _ => Self::retry(error),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Refusal {
    /// The HTTP status, or `None` for an operation that failed after it was accepted.
    #[serde(skip)]
    pub status: Option<u16>,
    #[serde(default)]
    pub code: String,
    #[serde(default)]
    pub message: String,
    #[serde(default)]
    details: Option<Vec<Refusal>>,
    /// Its shape depends on the code.
    #[serde(default, rename = "additionalInfo")]
    additional_info: Box<Value>,
}

impl Refusal {
    pub fn new(code: &str, message: &str) -> Self {
        Self { code: code.into(), message: message.into(), ..Self::default() }
    }

    pub(super) fn from_reply(status: u16, body: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Reply {
            error: Refusal,
        }
        let refusal = match serde_json::from_slice::<Reply>(body) {
            Ok(reply) => reply.error,
            Err(_) => Self::new(&format!("HTTP{status}"), "the reply holds no Azure error"),
        };
        Self { status: Some(status), ..refusal }
    }

    /// Whether the request itself is wrong or forbidden.
    pub fn is_definite(&self) -> bool {
        matches!(self.status, Some(400 | 403 | 404))
    }

    /// After a 5xx, the request may or may not have been carried out.
    pub fn is_server_error(&self) -> bool {
        matches!(self.status, Some(500..))
    }

    /// The expressions that Azure Policy evaluated, if it is what refused.
    pub fn policy_expressions(&self) -> impl Iterator<Item = &Value> {
        let violations = self.additional_info.as_array().into_iter().flatten();
        violations
            .filter_map(|it| it["info"]["evaluationDetails"]["evaluatedExpressions"].as_array())
            .flatten()
    }

    /// This error, then those nested in it: the cause is sometimes wrapped in a generic code.
    pub fn causes(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.details.iter().flatten())
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

/// An error with its sources, which is where HTTP clients keep the cause.
pub(crate) fn with_sources(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    // The SDK's errors quote their sources already.
    let add = |text: String, source: String| {
        if text.contains(&source) { text } else { format!("{text}: {source}") }
    };
    chain.map(ToString::to_string).reduce(add).unwrap_or_default()
}
