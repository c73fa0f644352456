//! The offerings that are not bought for a while.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{Avoided, CloudStatus, Offerings, text, time};

const LONGEST_MESSAGE: usize = 300;

/// An avoidance of the same offerings is replaced.
pub(super) fn add(
    status: &mut CloudStatus,
    offerings: Offerings,
    (reason, message): (&str, &str),
    until: Timestamp,
) {
    status.avoided.retain(|old| old.offerings != offerings);
    let message = text::shorten(message, LONGEST_MESSAGE);
    status.avoided.push(Avoided { offerings, reason: reason.to_owned(), message, until });
}

/// `None` if nothing is avoided.
pub(super) fn until_first_expiry(status: &CloudStatus, now: Timestamp) -> Option<Duration> {
    status.avoided.iter().map(|it| time::until(it.until, now).unwrap_or_default()).min()
}
