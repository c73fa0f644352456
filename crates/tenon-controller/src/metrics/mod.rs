//! Prometheus metrics that count what has happened. Those that describe the cluster as it is are in `scrape`.

mod condition;
mod disruption;
mod families;
mod page;
mod recorded;
mod summary;

pub use condition::ConditionState;
pub use disruption::reason_label;
pub use page::{Page, seconds_since, word};
pub use recorded::Metrics;
