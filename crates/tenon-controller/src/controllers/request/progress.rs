//! How far a ProvisioningRequest has got. It is kept in the request's status, so a restart changes nothing.

use std::collections::BTreeMap;

use jiff::Timestamp;
use tenon_api::ProvisioningRequest;

const ATTEMPT: &str = "attempt";
const ROUNDS: &str = "rounds";
const STARTED_AT: &str = "startedAt";
const RETRY_AT: &str = "retryAt";
const ZONE: &str = "zone";
const OTHER_NODES: &str = "otherNodes";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// The one that is under way, or comes next. It counts from 1.
    pub attempt: u32,
    /// How often this attempt has booked or bought nodes.
    pub rounds: u32,
    pub started_at: Option<Timestamp>,
    pub retry_at: Option<Timestamp>,
    pub zone: Option<String>,
    /// The pods of each set that have room on each node that is not Tenon's. No claim can record that.
    pub other_nodes: BTreeMap<String, Vec<usize>>,
}

impl Progress {
    pub fn of(request: &ProvisioningRequest) -> Self {
        let number = |key| request.detail(key).and_then(|text| text.parse().ok());
        let time = |key| request.detail(key).and_then(|text| text.parse().ok());
        Self {
            attempt: number(ATTEMPT).unwrap_or(1),
            rounds: number(ROUNDS).unwrap_or(0),
            started_at: time(STARTED_AT),
            retry_at: time(RETRY_AT),
            zone: request.detail(ZONE).map(str::to_owned),
            other_nodes: request
                .detail(OTHER_NODES)
                .and_then(|json| serde_json::from_str(json).ok())
                .unwrap_or_default(),
        }
    }

    pub fn to_details(&self) -> BTreeMap<String, String> {
        let time = |time: Option<Timestamp>| time.map(|time| format!("{time:.0}"));
        let details = [
            (ATTEMPT, Some(self.attempt.to_string())),
            (ROUNDS, (self.rounds > 0).then(|| self.rounds.to_string())),
            (STARTED_AT, time(self.started_at)),
            (RETRY_AT, time(self.retry_at)),
            (ZONE, self.zone.clone()),
            (
                OTHER_NODES,
                (!self.other_nodes.is_empty()).then(|| serde_json::json!(self.other_nodes).to_string()),
            ),
        ];
        details.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
    }

    /// Whatever the attempt before it has booked is given back.
    pub fn next_attempt(&self, retry_at: Option<Timestamp>) -> Self {
        Self { attempt: self.attempt.saturating_add(1), retry_at, ..Self::default() }
    }
}
