//! Why a reconcile stopped short. All of these are retried.

use std::time::Duration;

use kube::core::Status;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use crate::{Blocked, Panic};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server refused: {}", .0.message)]
    Refused(Box<Status>),
    /// The write was not sent, because the API server refused it a moment ago with this message.
    #[error("the API server refused: {0}")]
    RefusedBefore(String),
    #[error("cannot reach the API server: {0}")]
    Unreachable(Box<kube::Error>),
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("others keep changing the object")]
    Contended,
    #[error("{message}")]
    Cloud { message: String, retry_after: Option<Duration> },
    #[error(transparent)]
    Panic(#[from] Panic),
    /// Not a failure: the write waits for the gate to open.
    #[error(transparent)]
    Blocked(#[from] Blocked),
}

impl Error {
    /// Whether the request may or may not have been carried out.
    pub fn is_unanswered(&self) -> bool {
        match self {
            Self::Unreachable(error) => !matches!(**error, kube::Error::SerdeError(_)),
            _ => matches!(self, Self::Timeout) || self.code() >= Some(500),
        }
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::RefusedBefore(_))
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

/// Logs the failures of all controllers, and counts them in `tenon_reconcile_errors_total`.
#[derive(Clone, Default)]
pub struct ReconcileErrors(Family<[(&'static str, &'static str); 1], Counter>);

impl ReconcileErrors {
    pub fn new(registry: &mut Registry) -> Self {
        let errors = Self::default();
        registry.register("tenon_reconcile_errors", "Work that failed and is retried", errors.0.clone());
        errors
    }

    /// The series exists from this call on. Without an earlier zero, Prometheus would miss the first error.
    pub fn counter(&self, controller: &'static str) -> Counter {
        self.0.get_or_create_owned(&[("controller", controller)])
    }

    /// `name` is the object that was being reconciled, if there was one.
    pub fn report(&self, controller: &'static str, name: Option<&str>, error: &Error) {
        if !matches!(error, Error::Blocked(_) | Error::RefusedBefore(_)) {
            tracing::error!(controller, name, %error, "reconcile failed");
            self.counter(controller).inc();
        }
    }
}
