//! The one switch that every write, to the cloud or to Kubernetes, passes just before it is sent.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Buys something.
    Launch,
    /// Evicts a pod, or deletes a pod, node, claim or cloud resource.
    Removal,
    /// Anything else: status, labels, tags, tokens, events.
    Upkeep,
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Blocked {
    #[error("this process does not hold the lease")]
    NotLeader,
    #[error("Tenon is paused")]
    Paused,
}

/// Shut until [`WriteGate::lead_until`] or [`WriteGate::lead`]. An observer never opens it.
#[derive(Clone, Debug, Default)]
pub struct WriteGate(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    leadership: Leadership,
    pause: Pause,
}

#[derive(Debug, Default)]
enum Leadership {
    #[default]
    None,
    Until(Instant),
    Unchallenged,
}

impl WriteGate {
    /// A gate for a process that holds no election.
    pub fn open() -> Self {
        let gate = Self::default();
        gate.lead();
        gate
    }

    pub fn lead(&self) {
        self.0.lock().leadership = Leadership::Unchallenged;
    }

    /// The gate shuts by itself at `deadline`, even if the task that renews the lease is stuck.
    pub fn lead_until(&self, deadline: Instant) {
        self.0.lock().leadership = Leadership::Until(deadline);
    }

    pub fn resign(&self) {
        self.0.lock().leadership = Leadership::None;
    }

    pub fn is_leading(&self) -> bool {
        self.check(Write::Upkeep).is_ok()
    }

    pub fn set_pause(&self, pause: Pause) {
        self.0.lock().pause = pause;
    }

    pub fn pause(&self) -> Pause {
        self.0.lock().pause
    }

    pub fn check(&self, write: Write) -> Result<(), Blocked> {
        let state = self.0.lock();
        match (&state.leadership, state.pause, write) {
            (Leadership::None, ..) => Err(Blocked::NotLeader),
            (Leadership::Until(deadline), ..) if *deadline <= Instant::now() => Err(Blocked::NotLeader),
            (_, Pause::All, Write::Launch) | (_, Pause::All | Pause::Disruption, Write::Removal) => {
                Err(Blocked::Paused)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_stops_removals_and_a_lapsed_lease_stops_everything() {
        let gate = WriteGate::open();
        let passing =
            || [Write::Upkeep, Write::Launch, Write::Removal].map(|write| gate.check(write).is_ok());
        assert_eq!(passing(), [true, true, true]);
        gate.set_pause(Pause::from_annotation(Some("yes")));
        assert_eq!(passing(), [true, true, false]);
        gate.set_pause(Pause::All);
        assert_eq!(passing(), [true, false, false]);
        gate.lead_until(Instant::now());
        assert_eq!(passing(), [false, false, false]);
    }
}
