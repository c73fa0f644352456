//! Tenon's cloud-neutral Kubernetes API: the custom resources, and the names and values in them.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod budget;
mod buffer;
mod claim;
mod condition;
#[cfg(test)]
mod fuzz;
mod hash;
pub mod names;
mod overlay;
mod plan_record;
mod policy;
mod pool;
mod quantity;
mod requirement;
mod resources;
mod schema;
mod span;
mod taint;
pub mod text;
pub mod validation;

pub use budget::{Budget, BudgetError, DisruptionReason};
pub use buffer::{ACTIVE_CAPACITY, CapacityBuffer, CapacityBufferSpec, CapacityBufferStatus};
pub use claim::{NodeClaim, NodeClaimSpec, NodeClaimStatus, NodeClassRef, NodeSpec, ResourceRequests};
pub use condition::{Condition, Conditions, Status};
pub use hash::HASH_VERSION;
pub use overlay::{NodeOverlay, NodeOverlaySpec, NodeOverlayStatus, PriceChange};
pub use plan_record::{Choice, PlanRecord};
pub use policy::{Canary, DisruptionPolicy, DisruptionPolicySpec, MinSavings, PoolSelector, Window};
pub use pool::{
    ConsolidationPolicy, Disruption, NodePool, NodePoolSpec, NodePoolStatus, Template, TemplateMetadata,
};
pub use quantity::{Quantity, QuantityError, ResourceList};
pub use requirement::{Operator, Requirement};
pub use resources::Resources;
pub use span::{Span, SpanError, SpanOrNever, parse_duration};
pub use taint::{Effect, Taint, Toleration};

/// Labels or annotations.
pub type Labels = std::collections::BTreeMap<String, String>;
