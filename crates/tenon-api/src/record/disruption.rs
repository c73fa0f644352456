//! A disruption that has started, stored on each claim that it removes so that a restart resumes it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Record, Stored, is_default};
use crate::{DisruptionReason, NodeClaim, names::annotation};

/// The annotation `tenon.dev/disruption` of a claim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DisruptionRecord {
    /// The ID of the command, which all of its claims share.
    pub command: String,
    pub reason: DisruptionReason,
    /// When the wait for the next drain began.
    pub since: Timestamp,
    /// The claim's place in the order of draining.
    pub place: usize,
    /// The budget has no room for the node yet, so it is neither tainted nor drained.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queued: bool,
    /// The names of the replacement claims. Unset until all of them are created, so a crash in between shows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replacements: Option<Vec<String>>,
    /// The pool's revision at the start. A failed replacement halts the rollout only of that revision.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
}

impl Record for DisruptionRecord {
    const ANNOTATION: &str = annotation::DISRUPTION;
}

impl NodeClaim {
    pub fn disruption(&self) -> Stored<DisruptionRecord> {
        DisruptionRecord::read(&self.metadata)
    }
}
