//! Long-running operations.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome, Reply, Request, conflict};
use super::{LOCATION, SUBSCRIPTION};
use crate::support::uuid;

const RETENTION: Duration = Duration::from_secs(600);
/// In seconds, for the first poll and for each later one. Azure names these however soon the operation will end.
const RETRY_AFTER: (u64, u64) = (10, 35);
const PREEMPTED: &str = "OperationPreempted";

pub(super) struct Operation {
    started: Timestamp,
    end: Option<(Timestamp, Outcome<()>)>,
}

/// The end of an operation whose VM was deleted or stopped first.
pub(super) fn preempted() -> ArmError {
    conflict(PREEMPTED, "Operation execution has been preempted by a more recent operation.")
}

impl Cloud {
    /// Begins an operation that ends with what `finish` returns once `event` has happened, and adds
    /// its headers to `reply`.
    pub fn operate_when<T: Send>(
        &mut self,
        reply: Reply,
        event: impl Future<Output = T> + Send + 'static,
        finish: impl FnOnce(&mut Self, T) -> Outcome<()> + Send + 'static,
    ) -> Reply {
        let (id, now) = (uuid(), tenon_runtime::now());
        if self.operations.len() == self.operations.capacity() {
            self.operations.retain(|_, it| it.end.as_ref().is_none_or(|(ended, _)| *ended + RETENTION > now));
        }
        self.operations.insert(id.clone(), Operation { started: now, end: None });
        let url = format!(
            "{}/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/locations/{LOCATION}/operations/{id}\
             ?api-version=2024-07-01",
            self.endpoint
        );
        self.when(event, move |cloud, happened| {
            let outcome = finish(cloud, happened);
            cloud.operations.entry(id).and_modify(|it| it.end = Some((tenon_runtime::now(), outcome)));
        });
        let reply =
            if reply.status == 202 { reply.header("location", format!("{url}&monitor=true")) } else { reply };
        reply.header("azure-asyncoperation", url).header("retry-after", RETRY_AFTER.0)
    }

    /// Begins an operation that takes the usual time.
    pub fn operate(
        &mut self,
        reply: Reply,
        finish: impl FnOnce(&mut Self) -> Outcome<()> + Send + 'static,
    ) -> Reply {
        self.operate_when(reply, tokio::time::sleep(self.options.operation_time), |cloud, ()| finish(cloud))
    }

    pub fn poll(&self, request: &Request, id: &str) -> Outcome {
        let operation = self.operations.get(id);
        let operation =
            operation.ok_or_else(|| ArmError::new(404, "NotFound", "The operation was not found."))?;
        let by_location = request.parameter("monitor").is_some();
        let mut body = json!({"name": id, "startTime": operation.started, "status": "InProgress"});
        let Some((ended, outcome)) = &operation.end else {
            let reply = if by_location { Reply::new(202, None) } else { Reply::ok(body) };
            return Ok(reply.header("retry-after", RETRY_AFTER.1));
        };
        if by_location {
            return outcome.clone().map(|()| Reply::new(200, None));
        }
        body["endTime"] = json!(ended);
        body["status"] = "Succeeded".into();
        if let Err(error) = outcome {
            body["status"] = if error.code == PREEMPTED { "Canceled" } else { "Failed" }.into();
            body["error"] = error.document();
        }
        Ok(Reply::ok(body))
    }
}
