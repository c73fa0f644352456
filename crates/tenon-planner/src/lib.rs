//! Every decision Tenon makes, as a pure function of a [`Snapshot`]: no async, client or clock.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod catalog;
mod check;
pub mod disruption;
pub mod drift;
pub mod launch;
pub mod overlay;
mod pack;
mod plan;
pub mod pod;
pub mod replicas;
mod schedule;
mod snapshot;
mod storage;

pub use catalog::{Catalog, InstanceType, Offering, Quota, VolumeSlots};
pub use check::{Violation, check};
pub use plan::{Effort, MinValuesPolicy, NewNode, Options, Placement, Plan, PreferencePolicy, Unplaced};
pub use pod::{Pod, PodShape};
pub use schedule::plan;
pub use snapshot::{DaemonSet, Node, Observed, PodBudget, Pool, Snapshot, Stage};
pub use storage::{PodVolumes, Storage, VolumeProblem};
