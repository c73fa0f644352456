//! What the controllers that buy nodes share: when to plan, the checked plan, and the creation of claims.

mod batch;
mod buyer;
mod claims;
mod plan;
mod planner;
mod pod_backoff;

pub use batch::Batches;
pub use buyer::{Buyer, PlanningGuard, Purpose};
pub use claims::{assign_pods, describe_pods};
pub use planner::Planner;
pub use pod_backoff::PodBackoff;
