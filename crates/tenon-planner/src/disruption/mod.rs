//! Which nodes to remove, what to buy in their place, and why every other node is kept.
//!
//! [`Candidates`] is the cheap look at each node. [`Candidates::decide`] searches for commands,
//! [`Candidates::validate`] checks them just before they start, and [`progress`] says what one does next.
//! [`rollout`] paces them. [`preview`] and [`savings`] answer what-if questions.

mod candidates;
mod caps;
mod command;
mod consolidate;
mod decide;
mod floor;
mod forecast;
mod keep_reason;
mod price;
mod progress;
mod replace;
pub mod rollout;
mod settling;
mod spare;

#[cfg(test)]
pub(crate) mod tests;
mod world;

pub(crate) use candidates::disruption_cost;
pub use candidates::{Candidates, obstacle};
pub use command::{CheckedCommand, Command};
pub use decide::Decision;
pub use forecast::{Preview, Savings, preview, savings};
pub use keep_reason::{CapReason, KeepReason};
pub use progress::{AbortReason, RunningCommand, Step, drop_pods_of_failed_commands, progress};
pub use rollout::DisruptionTimeouts;

use crate::Options;

/// The settings that decisions depend on.
#[derive(Clone, Debug, Default)]
pub struct DisruptionOptions {
    pub planner: Options,
    /// Whether a spot node may be replaced by cheaper spot nodes.
    pub spot_to_spot: bool,
    /// The most nodes of the whole cluster that may be leaving at once.
    pub max_disrupted_nodes: Option<usize>,
    /// Ignores all that only delays: budgets, windows, pauses, brakes and `consolidateAfter`.
    pub ignore_delays: bool,
}
