//! Long-running operations.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;
use url::Url;

use super::{Arm, ArmError, Refusal, client::Reply, follow};

/// A write that Azure has accepted. Dropping it leaves the write running.
pub(crate) struct Operation {
    monitor: Option<(Monitor, Url)>,
    /// When Azure asked to be polled.
    due: Instant,
}

#[derive(Clone, Copy)]
enum Monitor {
    /// Answers 200 even for a failure, and has a `status`.
    AsyncOperation,
    /// Answers 202 until the end.
    Location,
    /// The resource itself, with its `provisioningState`.
    Resource,
}

impl Operation {
    pub(super) fn done() -> Self {
        Self { monitor: None, due: Instant::now() }
    }

    pub(super) fn started(reply: &Reply, resource: Url) -> Result<Self, ArmError> {
        let monitor = match (reply.header("azure-asyncoperation"), reply.header("location")) {
            (Some(link), _) => Some((Monitor::AsyncOperation, follow(&resource, link)?)),
            (None, Some(link)) => Some((Monitor::Location, follow(&resource, link)?)),
            (None, None) if Monitor::Resource.is_done(reply)? => None,
            (None, None) => Some((Monitor::Resource, resource)),
        };
        Ok(Self { monitor, due: next_poll(reply) })
    }

    /// Waits for the end. A failure comes back as the same kind of error as an immediate refusal.
    ///
    /// Azure asks for 10 s before the first poll and 35 s before each later one, however soon the operation will end,
    /// and yet allows 15 polls a minute. So polls come sooner than that, unless other reads would wait for them.
    pub async fn finish(self, arm: &Arm) -> Result<(), ArmError> {
        let Self { monitor: Some((monitor, url)), mut due } = self else { return Ok(()) };
        let (mut backoff, mut throttled_for) = (PollBackoff::new(arm), None);
        loop {
            backoff.wait(throttled_for.take()).await?;
            if Instant::now() < due && !arm.throttle.has_spare_reads() {
                continue;
            }
            match arm.read(url.clone()).await {
                Ok(reply) if monitor.is_done(&reply)? => return Ok(()),
                Ok(reply) => due = next_poll(&reply),
                Err(ArmError::Throttled(wait)) => throttled_for = Some(wait),
                Err(ArmError::Refused(refusal)) if !refusal.is_server_error() => {
                    return Err(match monitor {
                        Monitor::Location => ArmError::Refused(refusal),
                        // Losing sight of an operation does not mean that it failed.
                        _ => ArmError::Unanswered(format!("cannot poll the operation: {refusal}")),
                    });
                }
                Err(_) => {}
            }
        }
    }
}

fn next_poll(reply: &Reply) -> Instant {
    Instant::now() + reply.retry_after().unwrap_or_default()
}

impl Monitor {
    fn is_done(self, reply: &Reply) -> Result<bool, ArmError> {
        #[derive(Deserialize)]
        struct Status {
            status: String,
            error: Option<Refusal>,
        }
        let Status { status, error } = match self {
            Self::Location => return Ok(reply.status != 202),
            Self::AsyncOperation => reply.json()?,
            Self::Resource => {
                let resource: Value = reply.json().unwrap_or_default();
                Status {
                    status: resource["properties"]["provisioningState"]
                        .as_str()
                        .unwrap_or("Succeeded")
                        .into(),
                    error: None,
                }
            }
        };
        match status.to_ascii_lowercase().as_str() {
            "succeeded" => Ok(true),
            "failed" | "canceled" => {
                Err(ArmError::Refused(error.unwrap_or_else(|| Refusal::new(&status, "no cause given"))))
            }
            _ => Ok(false),
        }
    }
}

/// Pauses between polls: short at first, since many operations are, and never past the deadline.
pub(crate) struct PollBackoff {
    next: Duration,
    longest: Duration,
    deadline: Instant,
}

impl PollBackoff {
    pub fn new(arm: &Arm) -> Self {
        let longest = arm.options.poll_interval;
        Self { next: longest / 20, longest, deadline: Instant::now() + arm.options.operation_timeout }
    }

    pub async fn wait(&mut self, retry_after: Option<Duration>) -> Result<(), ArmError> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ArmError::Unanswered("the operation did not end in time".into()));
        }
        tokio::time::sleep(retry_after.filter(|wait| !wait.is_zero()).unwrap_or(self.next).min(left)).await;
        self.next = (self.next * 3 / 2).min(self.longest);
        Ok(())
    }
}
