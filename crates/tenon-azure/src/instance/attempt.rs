//! Avoids an offering whose launch hangs.
//!
//! When a launch passes its deadline, the caller drops it while Azure is still working, so no refusal ever comes.
//! Without this, the next claim would choose the same offering and hang too.

use std::time::Duration;

use tenon_api::Choice;
use tokio::time::Instant;
use tracing::info;

use crate::catalog::UnavailableOfferings;

/// Under the controller's launch deadline of five minutes. A launch that is dropped sooner, as when its claim is
/// deleted, says nothing about the offering.
const HUNG_AFTER: Duration = Duration::from_mins(3);
/// Short, since Azure has not said that anything is wrong.
const AVOID_FOR: Duration = Duration::from_mins(5);

/// Calls `avoid` if it is dropped after [`HUNG_AFTER`] without [`Attempt::end`].
pub(super) struct Attempt<'a, F: FnMut(UnavailableOfferings, Duration)> {
    choice: &'a Choice,
    began: Instant,
    has_ended: bool,
    avoid: F,
}

impl<'a, F: FnMut(UnavailableOfferings, Duration)> Attempt<'a, F> {
    pub fn new(choice: &'a Choice, began: Instant, avoid: F) -> Self {
        Self { choice, began, has_ended: false, avoid }
    }

    pub fn end(mut self) {
        self.has_ended = true;
    }
}

impl<F: FnMut(UnavailableOfferings, Duration)> Drop for Attempt<'_, F> {
    fn drop(&mut self) {
        if !self.has_ended && self.began.elapsed() >= HUNG_AFTER {
            info!(choice = %self.choice, "avoiding an offering whose launch did not end");
            (self.avoid)(UnavailableOfferings::size_in_zone(self.choice), AVOID_FOR);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_launch_that_is_dropped_after_a_long_wait_is_avoided() {
        let choice = Choice { instance_type: "d4".into(), zone: "1".into(), capacity_type: "spot".into() };
        let hung = Some((UnavailableOfferings::size_in_zone(&choice), AVOID_FOR));
        for (age, ends, expected) in
            [(HUNG_AFTER, false, hung), (HUNG_AFTER, true, None), (HUNG_AFTER / 2, false, None)]
        {
            let mut avoided = None;
            let attempt = Attempt::new(&choice, Instant::now() - age, |offerings, lifetime| {
                avoided = Some((offerings, lifetime))
            });
            if ends {
                attempt.end()
            } else {
                drop(attempt)
            }
            assert_eq!(avoided, expected, "{age:?}, ends: {ends}");
        }
    }
}
