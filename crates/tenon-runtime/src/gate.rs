//! The one switch that every write, to the cloud or to Kubernetes, passes just before it is sent.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tenon_api::Pause;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Creates a NodeClaim, and so decides to buy.
    Claim,
    /// Buys what a claim asks for.
    Launch,
    /// Evicts a pod, or deletes a pod, node, claim or cloud resource.
    Removal,
    /// Deletes a VM whose creation failed, to try again. It never ran a pod, so no watch bears on it.
    Discard,
    /// Anything else: status, labels, tags, tokens, events.
    Upkeep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Blocked {
    #[error("this process does not hold the lease")]
    NotLeader,
    #[error("Tenon is paused")]
    Paused,
    #[error("a watch is failing, so Tenon's view of the cluster may be stale")]
    Stale,
}

/// Shut until [`WriteGate::lead_until`] or [`WriteGate::lead`]. An observer never opens it.
#[derive(Clone, Debug, Default)]
pub struct WriteGate(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    leadership: Leadership,
    pause: Pause,
    /// Whether the watch of each kind works.
    watches: BTreeMap<String, bool>,
    /// When this process began to lead, the pause changed, or a watch of [`PURCHASE_INPUTS`] recovered.
    changed_at: Option<Instant>,
}

/// Without a current view of these kinds, a node could be bought twice. A removal needs every kind.
const PURCHASE_INPUTS: [&str; 4] = ["Pod", "Node", "NodeClaim", "NodePool"];

impl State {
    fn sees_purchase_inputs(&self) -> bool {
        PURCHASE_INPUTS.iter().all(|kind| self.watches.get(*kind) != Some(&false))
    }

    fn set_leadership(&mut self, leadership: Leadership) {
        if matches!(self.leadership, Leadership::None) {
            self.changed_at = Some(Instant::now());
        }
        self.leadership = leadership;
    }
}

#[derive(Debug, Default)]
enum Leadership {
    #[default]
    None,
    Until(Instant),
    /// Leader election is off.
    Unlimited,
}

impl WriteGate {
    /// A gate for a process that holds no election.
    pub fn open() -> Self {
        let gate = Self::default();
        gate.lead();
        gate
    }

    pub fn lead(&self) {
        self.0.lock().set_leadership(Leadership::Unlimited);
    }

    /// The gate shuts by itself at `deadline`, even if the task that renews the lease is stuck.
    pub fn lead_until(&self, deadline: Instant) {
        self.0.lock().set_leadership(Leadership::Until(deadline));
    }

    pub fn resign(&self) {
        self.0.lock().leadership = Leadership::None;
    }

    pub fn is_leading(&self) -> bool {
        self.check(Write::Upkeep).is_ok()
    }

    pub fn set_pause(&self, pause: Pause) {
        let mut state = self.0.lock();
        if std::mem::replace(&mut state.pause, pause) != pause {
            state.changed_at = Some(Instant::now());
        }
    }

    pub fn set_watch_health(&self, kind: &str, is_healthy: bool) {
        let mut state = self.0.lock();
        if state.watches.insert(kind.to_owned(), is_healthy) != Some(is_healthy)
            && PURCHASE_INPUTS.contains(&kind)
        {
            state.changed_at = Some(Instant::now());
        }
    }

    /// Whether the watch of each kind works.
    pub fn watch_health(&self) -> BTreeMap<String, bool> {
        self.0.lock().watches.clone()
    }

    /// How long this process has been leading with a current view of claims and nodes, under the present pause.
    /// A deadline that passed before then may have passed only because the process could not see or act.
    pub fn stable_for(&self) -> Duration {
        let state = self.0.lock();
        state.changed_at.filter(|_| state.sees_purchase_inputs()).map_or(Duration::ZERO, |at| at.elapsed())
    }

    pub fn pause(&self) -> Pause {
        self.0.lock().pause
    }

    pub fn check(&self, write: Write) -> Result<(), Blocked> {
        let state = self.0.lock();
        match (&state.leadership, state.pause, write) {
            (Leadership::None, ..) => Err(Blocked::NotLeader),
            (Leadership::Until(deadline), ..) if *deadline <= Instant::now() => Err(Blocked::NotLeader),
            (_, Pause::All, Write::Claim | Write::Launch)
            | (_, Pause::All | Pause::Disruption, Write::Removal | Write::Discard) => Err(Blocked::Paused),
            (_, _, Write::Claim) if !state.sees_purchase_inputs() => Err(Blocked::Stale),
            (_, _, Write::Removal) if state.watches.values().any(|is_healthy| !is_healthy) => {
                Err(Blocked::Stale)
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

    #[test]
    fn a_failing_watch_holds_what_depends_on_it() {
        let gate = WriteGate::open();
        let allowed = || {
            [Write::Claim, Write::Launch, Write::Removal, Write::Upkeep]
                .map(|write| gate.check(write).is_ok())
        };
        gate.set_watch_health("PodDisruptionBudget", false);
        assert_eq!(allowed(), [true, true, false, true]);
        gate.set_watch_health("Pod", false);
        assert_eq!((allowed(), gate.stable_for()), ([false, true, false, true], Duration::ZERO));
        gate.set_watch_health("Pod", true);
        gate.set_watch_health("PodDisruptionBudget", true);
        assert_eq!(allowed(), [true; 4]);
    }
}
