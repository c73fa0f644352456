//! Which nodes to remove, what to buy in their place, and why every other node is kept.
//!
//! A [`Command`] removes some nodes, and may buy replacements first. It goes through these steps:
//!
//! 1. [`Candidates::new`] finds the nodes that could go (`candidates`, `settling`, `release`), and how many may
//!    (`caps`).
//! 2. [`Candidates::decide`] searches for commands (`decide`, `replace`, `consolidate`, `price`, `trend`). Each is
//!    tried on a `projection` of the cluster that includes those before it.
//! 3. [`Candidates::validate`] plans each again on a fresh snapshot, and gives a [`CheckedCommand`].
//! 4. [`Candidates::confirm`] is the last look, cheap enough to take just before the writes.
//! 5. [`progress()`] says what a running command does next, and [`rollout`] records how it went.
//!
//! A node that stays has a [`KeepReason`]. [`preview`] and [`savings`] answer what-if questions.

pub mod canary;
mod candidates;
mod caps;
mod command;
mod consolidate;
mod decide;
mod forecast;
mod hazards;
mod keep_reason;
mod lower_bound;
mod price;
mod progress;
mod release;
mod replace;
pub mod rollout;
mod settling;
mod spare;
pub(crate) mod trend;

mod projection;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use candidates::disruption_cost;
pub use candidates::{Candidates, obstacle};
pub use command::{BillChange, CheckedCommand, Command};
pub use decide::Decision;
pub use forecast::{Preview, Savings, preview, savings};
pub use keep_reason::{CapReason, KeepReason};
pub use progress::{
    AbortReason, Progress, RunningCommand, drop_pods_of_failed_commands, pod_without_room, progress,
};
pub use replace::makes_way_for_canary;
pub use rollout::DisruptionTimeouts;
pub use trend::{DemandHistory, Direction, Trend};

use crate::Options;

/// The settings that decisions depend on.
#[derive(Clone, Debug, Default)]
pub struct DisruptionOptions {
    pub planner: Options,
    /// Whether a spot node may be replaced by cheaper spot nodes.
    pub spot_to_spot: bool,
    /// The most nodes of the whole cluster that may be leaving at once.
    pub max_disrupted_nodes: Option<usize>,
    /// Ignores all that only delays: budgets, windows, pauses, halts, back-offs and `consolidateAfter`.
    pub ignore_delays: bool,
}
