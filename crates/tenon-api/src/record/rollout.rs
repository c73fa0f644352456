//! The progress of a pool's drift rollout and consolidation, stored on the pool so that it survives a restart.
//!
//! The rules that change it need a snapshot, and are in the planner's `disruption::rollout`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::{Record, Stored, is_default, store, updated_json};
use crate::{NodePool, names::annotation};

/// The annotation `tenon.dev/rollout` of a pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RolloutRecord {
    /// A hash of what new nodes are made from. Progress and failures count for one revision only.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// How many drifted nodes are gone, with their pods Ready again.
    #[serde(skip_serializing_if = "is_default")]
    pub replaced: usize,
    /// How many of those left no pod on a new node. They prove nothing of the revision, and are no canaries.
    #[serde(skip_serializing_if = "is_default")]
    pub deleted: usize,
    /// When the last of the others was gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_replaced_at: Option<Timestamp>,
    /// The halts since the last success.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: usize,
    /// It may have expired; [`Self::halt`] gives the one in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halt: Option<Halt>,
    /// The drifted claims that are draining or gone, and whose pods are not known to be Ready again.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub moves: BTreeMap<String, Move>,
    /// When each claim began to drain. Kept for an hour, and only where a policy sets `maxNodesPerHour`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub drained: BTreeMap<String, Timestamp>,
    /// The cluster before the consolidation that is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consolidating: Option<ConsolidationBaseline>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setback: Option<Setback>,
}

/// The variants' names are stored, and are the reasons of the condition `RolloutHalted`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HaltReason {
    ReplacementFailed,
    ReplacementDrifted,
    PodsNotReady,
}

/// Stops a rollout whose new nodes are bad, until a time or until the pool's spec is edited.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halt {
    pub fault: HaltReason,
    pub message: String,
    pub until: Timestamp,
    /// The pool's generation. It is used to detect an edit only in a record that has no `spec_hash`.
    pub generation: Option<i64>,
    /// A hash of the pool's spec. Unlike the generation, it is the same for a pool restored from a backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec_hash: Option<String>,
}

/// The workloads that were drained off one drifted node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    /// When the drain began.
    pub since: Timestamp,
    /// For each workload with a Ready pod on the node, how many Ready pods it then had in the whole cluster.
    pub ready: BTreeMap<String, usize>,
}

/// The millicores and the bytes of memory that all of the cluster's pods request.
pub type TotalRequests = (i64, i64);

/// What a finished consolidation is compared with, to tell whether it saved anything.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsolidationBaseline {
    pub since: Timestamp,
    pub demand: TotalRequests,
    /// Millionths of a USD an hour, since a float may not survive JSON unchanged.
    pub cost: i64,
}

/// The back-off after consolidations that left the same pods on a cluster no cheaper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setback {
    pub demand: TotalRequests,
    /// How many consolidations have saved nothing at that demand.
    pub count: usize,
    pub until: Timestamp,
}

impl RolloutRecord {
    /// How many drifted nodes were replaced by one that ran their pods.
    pub fn proven(&self) -> usize {
        self.replaced.saturating_sub(self.deleted)
    }

    /// The halt that is in force.
    pub fn halt(&self, now: Timestamp) -> Option<&Halt> {
        self.halt.as_ref().filter(|halt| now < halt.until)
    }

    /// Whether an outcome is still open, so that the record must be updated as pods change or time passes.
    pub fn is_watching(&self) -> bool {
        !self.moves.is_empty() || self.consolidating.is_some()
    }
}

impl Record for RolloutRecord {
    const ANNOTATION: &str = annotation::ROLLOUT;

    /// Removes the annotation when nothing is left to remember, since the pool is the user's object.
    fn write(&self, metadata: &mut ObjectMeta) {
        match updated_json(self, metadata) {
            json if json == "{}" => Self::remove(metadata),
            json => store::<Self>(metadata, json),
        }
    }
}

impl NodePool {
    pub fn rollout(&self) -> Stored<RolloutRecord> {
        RolloutRecord::read(&self.metadata)
    }
}
