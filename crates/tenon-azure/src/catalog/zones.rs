//! Tells a zone that is down from one that is short of a family, so that it is not learned size by size.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::Mark;

/// One or two families are often short in a zone that sells the others.
const FAMILIES_OF_A_DEAD_ZONE: usize = 3;
/// Short at first, since pods that need the zone wait it out if the judgement is wrong.
const FIRST_AVOIDANCE: Duration = Duration::from_mins(5);

#[derive(Default)]
pub(super) struct ZoneFailures(BTreeMap<String, Zone>);

#[derive(Default)]
struct Zone {
    /// The families that have failed since the zone last allocated a VM, each with the end of its own mark.
    families: BTreeMap<String, Instant>,
    /// For how long the whole zone was last avoided, and until when.
    avoided: Option<(Duration, Instant)>,
}

impl ZoneFailures {
    /// Takes the mark of a refused launch, and returns one for its whole zone if that now looks dead. Each time that
    /// the first launch after it fails too, it lasts twice as long, up to the `lifetime` of a family's.
    pub fn failed(&mut self, mark: &Mark, lifetime: Duration, now: Instant) -> Option<(Mark, Duration)> {
        let (name, family) = mark.zonal_shortage()?;
        let zone = self.0.entry(name.to_owned()).or_default();
        zone.families.retain(|_, until| now < *until);
        zone.families.insert(family.to_owned(), now + lifetime);
        let wait = match zone.avoided {
            Some((_, until)) if now < until => return None,
            Some((last, until)) if now < until + lifetime => last.saturating_mul(2),
            _ if zone.families.len() >= FAMILIES_OF_A_DEAD_ZONE => FIRST_AVOIDANCE,
            _ => return None,
        }
        .min(lifetime);
        zone.avoided = Some((wait, now + wait));
        Some((Mark::whole_zone(name), wait))
    }

    pub fn served(&mut self, zone: &str) {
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
                &Mark::shortage(zone, family),
                Duration::from_hours(1),
                start + Duration::from_mins(minute),
            );
            verdict.map(|(mark, wait)| (mark == Mark::whole_zone(zone), wait.as_secs() / 60))
        };
        for (zone, family) in [("1", "a"), ("1", "a"), ("1", "b"), ("2", "c"), ("1", "standardNCSv3Family")] {
            assert_eq!(fail(&mut zones, zone, family, 0), None);
        }
        assert_eq!(fail(&mut zones, "1", "c", 0), Some((true, 5)));
        assert_eq!(fail(&mut zones, "1", "d", 1), None);
        assert_eq!(fail(&mut zones, "1", "e", 6), Some((true, 10)));
        zones.served("1");
        assert_eq!(fail(&mut zones, "1", "f", 20), None);
    }
}
