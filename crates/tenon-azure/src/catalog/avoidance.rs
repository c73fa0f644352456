//! The offerings that are not bought for a while.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{
    Avoided, Choice, CloudStatus, Offerings, SpotEvictions,
    names::{NO_ZONE, SPOT},
    text, time,
};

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

/// Counts an eviction, and avoids its offering. Returns false if that is of a round which is counted already.
pub(super) fn add_eviction(status: &mut CloudStatus, choice: &Choice, now: Timestamp) -> bool {
    status.spot_evictions.retain(|it| !it.is_forgotten(now));
    let is_own = |it: &SpotEvictions| it.size == choice.instance_type && it.zone == choice.zone;
    let earlier = status.spot_evictions.iter().find(|it| is_own(it));
    // `tenon retry` ends an avoidance early.
    let is_avoided = status.avoidance(&choice.instance_type, &choice.zone, SPOT).is_some();
    if is_avoided && earlier.is_some_and(|it| now < it.avoided_until()) {
        return false;
    }
    let rounds = earlier.map_or(0, |it| it.rounds).saturating_add(1);
    let evictions =
        SpotEvictions { size: choice.instance_type.clone(), zone: choice.zone.clone(), rounds, last_at: now };
    let message =
        format!("{} of evictions, each within a day of the last", text::count(rounds as usize, "round"));
    // A VM that is placed by region may land in the same zone.
    for zone in [&choice.zone, NO_ZONE] {
        let (sizes, capacity_type) = (vec![choice.instance_type.clone()], Some(SPOT.to_owned()));
        let offerings =
            Offerings { sizes, zone: Some(zone.to_owned()), capacity_type, ..Offerings::default() };
        add(status, offerings, ("SpotEvicted", &message), evictions.avoided_until());
    }
    status.spot_evictions.retain(|it| !is_own(it));
    status.spot_evictions.push(evictions);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offering_is_avoided_longer_for_each_round_of_evictions_within_a_day() {
        let choice = Choice { instance_type: "d4".into(), zone: "1".into(), capacity_type: SPOT.into() };
        let mut status = CloudStatus::default();
        let avoided_until = [0, 5, 15, 40, 2000].map(|minute| {
            add_eviction(&mut status, &choice, Timestamp::from_second(minute * 60).unwrap());
            status.avoidance("d4", "1", SPOT).unwrap().until.as_second() / 60
        });
        assert_eq!(avoided_until, [10, 10, 35, 80, 2010]);
        status.avoided.clear();
        assert!(add_eviction(&mut status, &choice, Timestamp::from_second(2001 * 60).unwrap()));
        assert_eq!(
            (status.avoidance("d4", "2", SPOT), status.avoidance("d4", "1", "on-demand")),
            (None, None)
        );
    }
}
