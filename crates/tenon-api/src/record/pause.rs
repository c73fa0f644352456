//! The annotation `tenon.dev/pause` of the `kube-system` Namespace. It is one word, not JSON.

/// The emergency stop.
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
