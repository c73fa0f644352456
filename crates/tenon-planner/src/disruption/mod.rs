//! Which nodes to remove, what to buy in their place, and why every other node is kept.
//!
//! [`Survey`] is the cheap look at each node. [`Survey::decide`] searches for commands,
//! [`Survey::validate`] checks them just before they start, and [`progress`] says what one does next.
//! [`Rollout`] holds the brakes. [`preview`] and [`savings`] answer what-if questions.

mod allowance;
mod command;
mod consolidate;
mod decide;
mod floor;
mod forecast;
mod kept;
mod price;
mod progress;
mod replace;
mod rollout;
mod settling;
mod spare;
mod survey;
#[cfg(test)]
pub(crate) mod tests;
mod world;

pub use command::Command;
pub use decide::Decision;
pub use forecast::{Preview, Savings, preview, savings};
pub use kept::{Kept, Limit};
pub use progress::{Mark, Started, Step, Stop, forget_doomed_moves, progress};
pub use rollout::{Fault, Halt, Pace, Rollout};
pub(crate) use survey::disruption_cost;
pub use survey::{Survey, obstacle};

use crate::Options;

/// The settings that decisions depend on.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub options: Options,
    /// Whether a spot node may be replaced by cheaper spot nodes.
    pub spot_to_spot: bool,
    /// The most nodes of the whole cluster that may be leaving at once.
    pub max_disrupted_nodes: Option<usize>,
    /// Ignores all that only delays: budgets, windows, pauses, brakes and `consolidateAfter`.
    pub ignore_delays: bool,
}
