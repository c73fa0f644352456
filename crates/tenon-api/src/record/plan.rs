//! What the planner decided for a claim, stored on the claim so that it survives a restart.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Record;
use crate::{NodeClaim, names::annotation};

/// Names an offering: a size, in one zone, of one capacity type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choice {
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: String,
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({}, zone {})", self.instance_type, self.capacity_type, self.zone)
    }
}

/// The annotation `tenon.dev/plan` of a claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PlanRecord {
    /// The offering to try first.
    pub choice: Option<Choice>,
    /// Its price in USD an hour.
    pub price: Option<f64>,
    /// The UIDs of the pods assigned to the claim. Dropped once they have bound.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// Whether the node is to register with the reservation taint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reserved: bool,
    /// The claims that this one replaces.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<String>,
    /// How many successors of running pods the claim is for, by owner. Dropped with `pods`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub expects: BTreeMap<String, usize>,
    /// How many sizes the class could buy when the claim was made. After a restart, a catalog with far fewer
    /// is taken to be incomplete, and not to mean that the node's size was withdrawn.
    pub catalog_size: usize,
    /// When the claim was made. `creationTimestamp` will not do: it has only whole seconds, and comes from
    /// the API server's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<Timestamp>,
    /// Why the claim was made, for people.
    pub why: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub booking: Option<Booking>,
}

/// Room on a claim's node that is kept for the pods of a ProvisioningRequest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Booking {
    /// The request's `namespace/name`.
    pub request: String,
    pub uid: String,
    /// Counts from 1. The nodes of an attempt that has failed are given back.
    pub attempt: u32,
    /// How many pods of each of the request's sets the node is for.
    pub pods: Vec<usize>,
    /// Whether the node was bought for the request.
    pub is_bought: bool,
    /// Whether the node is to have the reservation taint.
    pub is_tainted: bool,
}

impl PlanRecord {
    pub fn wants_taint(&self) -> bool {
        self.reserved || self.booking.as_ref().is_some_and(|booking| booking.is_tainted)
    }

    /// Whether the node is still being kept for particular pods.
    pub fn has_assigned_pods(&self) -> bool {
        self.reserved || !self.pods.is_empty() || !self.expects.is_empty()
    }
}

impl Record for PlanRecord {
    const ANNOTATION: &str = annotation::PLAN;
}

impl NodeClaim {
    /// Empty for a claim that was written by hand, or whose record cannot be read.
    pub fn plan(&self) -> PlanRecord {
        PlanRecord::read(&self.metadata).or_default()
    }
}
