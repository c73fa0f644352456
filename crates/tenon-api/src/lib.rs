//! Tenon's cloud-neutral Kubernetes API: the custom resources, the names and values in them, and the records
//! that Tenon stores in their annotations.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod backoff;
mod budget;
mod buffer;
mod claim;
mod cloud_status;
mod commitment;
mod condition;
mod controller_status;
#[cfg(test)]
mod fuzz;
mod hash;
mod image;
pub mod names;
mod notice;
mod overlay;
mod phase;
mod policy;
mod pool;
mod provisioning_request;
mod quantity;
pub mod record;
mod requirement;
mod resources;
mod schema;
mod span;
mod spot;
mod taint;
pub mod text;
pub mod time;
pub mod validation;

pub use backoff::Backoff;
pub use budget::{Budget, BudgetError, DisruptionReason};
pub use buffer::{ACTIVE_CAPACITY, CapacityBuffer, CapacityBufferSpec, CapacityBufferStatus};
pub use claim::{NodeClaim, NodeClaimSpec, NodeClaimStatus, NodeClassRef, NodeSpec, ResourceRequests};
pub use cloud_status::{Avoided, CloudStatus, Offerings, QuotaStatus};
pub use commitment::{Commitment, CommitmentSpec, CommitmentStatus, ReservedInstances, SavingsPlan, Term};
pub use condition::{Condition, Conditions, Status};
pub use controller_status::{
    ControllerStatus, ControllerStatusSpec, FailedImage, Held, PoolBackOff, Published, WaitReason,
};
pub use hash::HASH_VERSION;
pub use image::{ImageState, ImageVersion};
pub use notice::{Notice, NoticeKind};
pub use overlay::{NodeOverlay, NodeOverlaySpec, NodeOverlayStatus, PriceChange};
pub use phase::{ClaimPhase, NodeStatus};
pub use policy::{Canary, DisruptionPolicy, DisruptionPolicySpec, MinSavings, PoolSelector, Window};
pub use pool::{
    ConsolidationPolicy, Disruption, NodePool, NodePoolSpec, NodePoolStatus, Template, TemplateMetadata,
};
pub use provisioning_request::{ProvisioningRequest, ProvisioningRequestStatus, RequestTerms};
pub use quantity::{Quantity, QuantityError, ResourceList};
pub use record::{
    Booking, Choice, ConsolidationBaseline, DaemonOverhead, DisruptionRecord, Halt, HaltReason,
    LaunchHistory, Move, Pause, PauseNote, PlanRecord, Record, RolloutRecord, Setback, Stored, TotalRequests,
};
pub use requirement::{Operator, Requirement};
pub use resources::Resources;
pub use span::{Span, SpanError, SpanOrNever, parse_duration};
pub use spot::{SpotEvictions, SpotPolicy};
pub use taint::{Effect, Taint, ToleratedValue, Toleration};

/// Labels or annotations.
pub type Labels = std::collections::BTreeMap<String, String>;
