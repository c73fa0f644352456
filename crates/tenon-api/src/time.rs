//! Deadlines that are stored as wall-clock times.

use std::time::Duration;

use jiff::Timestamp;

/// Saturates at the latest time there is.
pub fn after(start: Timestamp, wait: Duration) -> Timestamp {
    start.checked_add(wait).unwrap_or(Timestamp::MAX)
}

/// The time left until `deadline`, or `None` once it has come.
pub fn until(deadline: Timestamp, now: Timestamp) -> Option<Duration> {
    Duration::try_from(deadline.duration_since(now)).ok().filter(|left| !left.is_zero())
}

/// What is left of a wait that began at `start`, or `None` once it is over.
pub fn left(start: Timestamp, wait: Duration, now: Timestamp) -> Option<Duration> {
    until(after(start, wait), now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_over_at_its_deadline_and_a_huge_one_saturates() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let left_at = |now| left(at(10), Duration::from_secs(5), at(now)).map(|left| left.as_secs());
        assert_eq!([14, 15, 16].map(left_at), [Some(1), None, None]);
        assert_eq!(after(at(10), Duration::MAX), Timestamp::MAX);
    }
}
