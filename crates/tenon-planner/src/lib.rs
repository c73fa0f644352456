//! Every decision Tenon makes, as a pure function of a [`Snapshot`]: no async, client or clock.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod catalog;
mod check;
pub mod disruption;
pub mod drain;
pub mod drift;
pub mod eviction;
pub mod launch;
pub mod ledger;
pub mod overlay;
mod pack;
mod plan;
pub mod pod;
pub mod replicas;
mod room;
mod schedule;
mod snapshot;
mod storage;

pub use catalog::{Catalog, InstanceType, Offering, Quota, VolumeSlots};
pub use check::{CheckedPlan, Purchase, Violation, check, checked_plan};
pub use ledger::Ledger;
pub use plan::{Effort, MinValuesPolicy, NewNode, Options, Placement, Plan, PreferencePolicy, Unplaced};
pub use pod::{Pod, PodShape};
pub use room::Room;
pub use schedule::plan;
pub use snapshot::{DaemonSet, Node, Observed, PodBudget, Pool, Snapshot, Stage};
pub use storage::{PodVolumes, Storage, VolumeProblem};
