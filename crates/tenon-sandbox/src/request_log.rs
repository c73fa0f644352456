//! The requests that the emulator or the proxy has seen.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const CAPACITY: usize = 200_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoggedRequest {
    pub time: Timestamp,
    pub method: String,
    /// Without the query.
    pub path: String,
    /// 0 if the client got no answer.
    pub status: u16,
    /// The true status, if the request was carried out and a fault took its answer.
    pub lost_status: Option<u16>,
    /// Azure's error code, also of a polled operation that failed. `Hang` and `ControllerKilled`
    /// mark those faults.
    pub code: Option<String>,
    /// The size that a VM PUT asked for.
    pub size: Option<String>,
}

impl LoggedRequest {
    pub fn is_write(&self) -> bool {
        self.method != "GET" && self.path != crate::azure::RESOURCE_GRAPH_PATH
    }

    /// Whether it asked to create a VM.
    pub fn is_vm_put(&self) -> bool {
        self.method == "PUT" && self.size.is_some()
    }

    pub fn bought_vm(&self) -> bool {
        self.is_vm_put() && self.true_status() == 201
    }

    /// The last part of its path.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// What the server answered, even if the client never heard it.
    pub fn true_status(&self) -> u16 {
        self.lost_status.unwrap_or(self.status)
    }
}

/// Keeps the newest requests. Each has a number, from 0, that stays when older ones are dropped.
#[derive(Default)]
pub(crate) struct RequestLog {
    requests: VecDeque<LoggedRequest>,
    dropped: usize,
}

impl RequestLog {
    pub fn push(&mut self, request: LoggedRequest) {
        if self.requests.len() == CAPACITY {
            self.requests.pop_front();
            self.dropped += 1;
        }
        self.requests.push_back(request);
    }

    /// Later requests keep their numbers.
    pub fn clear(&mut self) {
        self.dropped += std::mem::take(&mut self.requests).len();
    }

    pub fn starting_at(&self, number: usize) -> Vec<LoggedRequest> {
        self.requests.iter().skip(number.saturating_sub(self.dropped)).cloned().collect()
    }
}
