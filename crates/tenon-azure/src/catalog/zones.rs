//! Detects a zone that has no capacity at all. Otherwise every family would have to fail there once.

use std::{collections::BTreeMap, time::Duration};

use tenon_api::Backoff;
use tokio::time::Instant;

use super::UnavailableOfferings;

/// One or two families are often short in a zone that sells the others.
const FAMILIES_OF_A_DEAD_ZONE: usize = 3;
/// Short at first, since pods that need the zone wait it out if the judgement is wrong.
const FIRST_AVOIDANCE: Duration = Duration::from_mins(5);

#[derive(Default)]
pub(super) struct ZoneFailures(BTreeMap<String, Zone>);

#[derive(Default)]
struct Zone {
    /// The families that have failed since the zone last allocated a VM, each with the time until which it is avoided.
    families: BTreeMap<String, Instant>,
    /// The last avoidance of the whole zone: how many came before it in a row, and when it ends.
    avoided: Option<(u32, Instant)>,
}

impl ZoneFailures {
    /// Records a refused launch, whose offerings are avoided for `lifetime`. Returns the whole zone if that is to be
    /// avoided too, and for how long. That time doubles, up to `lifetime`, whenever the next launch there fails as well.
    pub fn failed(
        &mut self,
        offerings: &UnavailableOfferings,
        lifetime: Duration,
        now: Instant,
    ) -> Option<(UnavailableOfferings, Duration)> {
        let (name, family) = offerings.zonal_shortage()?;
        let zone = self.0.entry(name.to_owned()).or_default();
        zone.families.retain(|_, until| now < *until);
        zone.families.insert(family.to_owned(), now + lifetime);
        let retries = match zone.avoided {
            Some((_, until)) if now < until => return None,
            Some((retries, until)) if now < until + lifetime => retries.saturating_add(1),
            _ if zone.families.len() >= FAMILIES_OF_A_DEAD_ZONE => 0,
            _ => return None,
        };
        let wait = Backoff::new(FIRST_AVOIDANCE, lifetime).delay(retries);
        zone.avoided = Some((retries, now + wait));
        Some((UnavailableOfferings::whole_zone(name), wait))
    }

    pub fn allocated(&mut self, zone: &str) {
        self.0.remove(zone);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_is_dead_after_three_families_in_a_row_and_for_longer_each_time() {
        let (mut zones, start) = (ZoneFailures::default(), Instant::now());
        let fail = |zones: &mut ZoneFailures, zone, family, minute| {
            let verdict = zones.failed(
                &UnavailableOfferings::shortage(zone, family),
                Duration::from_hours(1),
                start + Duration::from_mins(minute),
            );
            verdict.map(|(offerings, wait)| {
                (offerings == UnavailableOfferings::whole_zone(zone), wait.as_secs() / 60)
            })
        };
        for (zone, family) in [("1", "a"), ("1", "a"), ("1", "b"), ("2", "c"), ("1", "standardNCSv3Family")] {
            assert_eq!(fail(&mut zones, zone, family, 0), None);
        }
        assert_eq!(fail(&mut zones, "1", "c", 0), Some((true, 5)));
        assert_eq!(fail(&mut zones, "1", "d", 1), None);
        assert_eq!(fail(&mut zones, "1", "e", 6), Some((true, 10)));
        zones.allocated("1");
        assert_eq!(fail(&mut zones, "1", "f", 20), None);
    }
}
