//! Why a reconcile stopped short. All of these are retried.

use tenon_cloud::{Blocked, CloudError};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server refused: {}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("cannot reach the API server: {0}")]
    Unreachable(Box<kube::Error>),
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("others keep changing the object")]
    Contended,
    #[error(transparent)]
    Cloud(CloudError),
    #[error(transparent)]
    Panic(#[from] tenon_runtime::Panic),
    /// Not a failure: the write waits for a pause to end.
    #[error(transparent)]
    Blocked(#[from] Blocked),
}

impl Error {
    /// Whether the API server left it open if a request was carried out.
    pub(crate) fn is_unanswered(&self) -> bool {
        match self {
            Self::Unreachable(error) => !matches!(**error, kube::Error::SerdeError(_)),
            _ => matches!(self, Self::Timeout) || self.code() >= Some(500),
        }
    }

    /// The HTTP status of a refusal.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            _ => None,
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::Unreachable(Box::new(other)),
        }
    }
}

impl From<CloudError> for Error {
    fn from(error: CloudError) -> Self {
        match error {
            CloudError::Blocked(blocked) => Self::Blocked(blocked),
            other => Self::Cloud(other),
        }
    }
}
