//! How a pool's recent launches went, stored on the pool so that a restart does not release its brake.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Record, is_default};
use crate::names::annotation;

/// The annotation `tenon.dev/history` of a pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LaunchHistory {
    /// The versions of the pool and its class that this is the history of. A change to either starts afresh.
    pub revision: String,
    /// Rounds of failure since a node last initialized. Claims that were in flight together are one round.
    pub failed_rounds: u32,
    pub last_failure: Option<Timestamp>,
    /// The cause of the last failure, as one CamelCase word.
    pub reason: String,
    /// The cause of the last failure, for people.
    pub message: String,
    /// Whether each of the last few claims became a node, oldest first.
    pub recent: Vec<bool>,
    /// Rounds of nodes that initialized, and failed soon after.
    #[serde(skip_serializing_if = "is_default")]
    pub early_losses: u32,
    /// When the last of those rounds failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_loss: Option<Timestamp>,
    /// When a node with pods was last removed while the pool's launches were failing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_removal: Option<Timestamp>,
}

impl Record for LaunchHistory {
    const ANNOTATION: &str = annotation::HISTORY;
}
