//! Tenon's decisions, as pure functions of a [`Snapshot`]: no async, client or clock.
//!
//! | Question | Where |
//! |---|---|
//! | Where do pending pods go, and what is bought for them? | [`plan()`], in `schedule` and `pack` |
//! | Is that plan safe to buy? | [`checked_plan`], in `check` |
//! | How much larger is a new node while demand grows? | [`growth`] |
//! | Which devices do a pod's ResourceClaims get? | [`devices`] |
//! | Where do all the pods of a ProvisioningRequest go? | [`gang`] |
//! | How much of each capacity reservation is free? | [`reserved`] |
//! | What may still be bought? | [`ledger`] |
//! | Which spot offerings may be bought, and how much of each? | [`spot`] |
//! | What do nodes cost, given the commitments? | [`bill`] |
//! | What is a claim made of, and which offerings can launch it? | [`launch`] |
//! | Which of a pool's requirements match nothing on sale? | [`mismatch`] |
//! | How many nodes does a static pool lack? | [`replicas`] |
//! | Does a node still match its pool? | [`drift`] |
//! | Which nodes are removed or replaced, and why do the others stay? | [`disruption`] |
//! | Which pods of a leaving node go now, and may they? | [`drain`], [`eviction`] |
//!
//! This crate is an unpublished internal and offers no stable Rust API.

pub mod bill;
mod catalog;
mod check;
pub mod devices;
pub mod disruption;
pub mod drain;
pub mod drift;
pub mod eviction;
mod features;
pub mod gang;
pub mod growth;
pub mod launch;
pub mod ledger;
pub mod mismatch;
pub mod overlay;
mod pack;
mod plan;
pub mod pod;
pub mod replicas;
pub mod reserved;
mod room;
mod schedule;
mod snapshot;
pub mod spot;
mod storage;

pub use catalog::{
    Billing, Catalog, DiskType, Flexibility, InstanceType, Offering, Quota, VolumeSlots, bulk, quota_left,
};
pub use check::{CheckedPlan, Purchase, Violation, check, checked_plan};
pub use features::NodeFeatures;
pub use ledger::Ledger;
pub use plan::{Effort, MinValuesPolicy, NewNode, Options, Placement, Plan, PreferencePolicy, Unplaced};
pub use pod::{Pod, PodShape};
pub use room::Room;
pub use schedule::plan;
pub use snapshot::{DaemonSet, Node, Observed, PodBudget, Pool, Snapshot, Stage};
pub use storage::{PodVolumes, Storage, VolumeProblem, storage_class_of};
