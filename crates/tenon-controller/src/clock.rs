//! Deadlines that are stored as wall-clock times.

use std::time::Duration;

use jiff::Timestamp;

pub fn after(start: Timestamp, wait: Duration) -> Timestamp {
    start.checked_add(wait).unwrap_or(Timestamp::MAX)
}

/// The time left until `deadline`, or `None` once it has come.
pub fn until(deadline: Timestamp) -> Option<Duration> {
    Duration::try_from(deadline.duration_since(tenon_runtime::now())).ok().filter(|left| !left.is_zero())
}

/// What is left of a wait that began at `start`, or `None` once it is over.
pub fn left(start: Timestamp, wait: Duration) -> Option<Duration> {
    until(after(start, wait))
}
