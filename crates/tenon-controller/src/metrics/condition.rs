//! The conditions of claims, pools and nodes in one form.

use jiff::Timestamp;
use tenon_api::{Conditions, Status};
use tenon_state::NodeInfo;

/// A condition of any kind of object.
pub struct ConditionState<'a> {
    pub kind: &'a str,
    pub status: &'a str,
    pub reason: &'a str,
    pub since: Option<Timestamp>,
}

impl<'a> ConditionState<'a> {
    pub fn all(conditions: &'a Conditions) -> Vec<Self> {
        let state = |condition: &'a tenon_api::Condition| Self {
            kind: &condition.kind,
            status: match condition.status {
                Status::True => "True",
                Status::False => "False",
                Status::Unknown => "Unknown",
            },
            reason: &condition.reason,
            since: Some(condition.last_transition_time),
        };
        conditions.iter().map(state).collect()
    }

    pub fn of_node(node: &'a NodeInfo) -> Vec<Self> {
        let conditions = node.conditions.iter();
        conditions
            .map(|c| Self { kind: &c.kind, status: &c.status, reason: &c.reason, since: c.since })
            .collect()
    }
}
