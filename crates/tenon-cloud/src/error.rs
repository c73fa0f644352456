//! Failures of a cloud, typed by the reaction they need.

use std::time::Duration;

use tenon_runtime::Blocked;

/// No message may hold a secret: all of them reach logs, events and conditions.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CloudError {
    /// Try another offering. The provider now lists this one as unavailable, and has left no VM behind.
    #[error("{code}: {message}")]
    Unavailable { code: String, message: String },
    /// No other offering would help either: give up the claim and plan again.
    #[error("{code}: {message}")]
    Exhausted { code: String, message: String },
    /// The same call may succeed later.
    #[error("{message}")]
    Retry { message: String, after: Option<Duration> },
    /// The class or the claim is wrong, and stays so until someone changes it.
    #[error("{0}")]
    Invalid(String),
    /// The machine started and will never join.
    #[error("bootstrap failed{}: {message}", exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default())]
    BootstrapFailed { exit_code: Option<i32>, message: String },
    /// The claim's machine no longer exists.
    #[error("the instance no longer exists")]
    Gone,
    /// Nothing was written, and nothing is wrong.
    #[error(transparent)]
    Blocked(#[from] Blocked),
}

impl CloudError {
    pub fn retry(message: impl ToString) -> Self {
        Self::Retry { message: message.to_string(), after: None }
    }

    /// A label value for metrics.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Unavailable { .. } | Self::Exhausted { .. } => "InsufficientCapacityError",
            Self::Retry { .. } => "RetryableError",
            Self::Invalid(_) => "NodeClassNotReadyError",
            Self::BootstrapFailed { .. } => "BootstrapFailedError",
            Self::Gone => "NodeClaimNotFoundError",
            Self::Blocked(_) => "BlockedError",
        }
    }
}

impl From<CloudError> for tenon_runtime::Error {
    fn from(error: CloudError) -> Self {
        match error {
            CloudError::Blocked(blocked) => Self::Blocked(blocked),
            CloudError::Retry { message, after } => Self::Cloud { message, retry_after: after },
            other => Self::Cloud { message: other.to_string(), retry_after: None },
        }
    }
}
