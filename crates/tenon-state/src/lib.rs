//! The cluster's state, reduced to what decisions need.
//!
//! Watches feed the [`Index`] in the controller, and files or listings feed it in the read-only commands. Both read
//! the kinds of [`for_each_kind`], and both take the planner's input from it with [`snapshot`]. Nothing here has a
//! clock, a client or metrics.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod abilities;
mod apply;
mod assignment;
mod buffer;
mod change;
mod index;
mod inputs;
mod kinds;
mod node;
mod observed;
mod overlays;
mod planner_node;
mod pods;
mod requests;
pub mod rollout_copy;
mod snapshot;
pub mod surge;
mod templates;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_placement;
#[cfg(test)]
mod tests_templates;

pub use assignment::{Assignments, BINDING_TIMEOUT, has_waited};
pub use buffer::{Buffer, BufferPods, Unresolved};
pub use change::{Change, Transition};
pub use index::{Index, Indexed, key_of};
pub use inputs::{SnapshotInputs, why_not_ready};
pub use kinds::{KindVisitor, Requirement, for_each_kind};
pub use node::{NodeCondition, NodeInfo};
pub use requests::{Requests, Unplannable};
pub use snapshot::{overlaid, set_quota_and_spend, snapshot};
