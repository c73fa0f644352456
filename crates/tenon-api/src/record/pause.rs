//! The emergency stop, in annotations of the `kube-system` Namespace.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Record;
use crate::names::annotation;

/// The annotation `tenon.dev/pause-note`: who paused, when and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PauseNote {
    /// The user, as the API server knows them.
    pub by: Option<String>,
    pub at: Option<Timestamp>,
    pub reason: Option<String>,
}

impl Record for PauseNote {
    const ANNOTATION: &str = annotation::PAUSE_NOTE;
}

impl fmt::Display for PauseNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Paused by {}", self.by.as_deref().unwrap_or("an unknown user"))?;
        self.at.iter().try_for_each(|at| write!(f, " at {at:.0}"))?;
        write!(f, ": {}", self.reason.as_deref().unwrap_or("no reason was given"))
    }
}

/// The annotation `tenon.dev/pause`. It is one word, not JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pause {
    #[default]
    Off,
    /// No removal.
    Disruption,
    /// No removal and no launch.
    All,
}

impl Pause {
    /// Reads the `tenon.dev/pause` annotation. A misspelt value still stops disruption.
    pub fn from_annotation(value: Option<&str>) -> Self {
        match value {
            None => Self::Off,
            Some("all") => Self::All,
            Some(_) => Self::Disruption,
        }
    }

    pub fn annotation(self) -> Option<&'static str> {
        match self {
            Self::Off => None,
            Self::Disruption => Some("disruption"),
            Self::All => Some("all"),
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Off => "Tenon is not paused",
            Self::Disruption => "Tenon is paused: it evicts and deletes nothing, and still launches nodes",
            Self::All => "Tenon is paused: it evicts, deletes and launches nothing",
        }
    }
}
