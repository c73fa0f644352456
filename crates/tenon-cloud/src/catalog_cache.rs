//! The sizes that a cloud has listed. A size that is gone drifts all its nodes, so one bad listing must not be
//! enough to conclude that.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::Presence;

/// Listings in a row that must lack a size before it is gone. Listings less than one refresh interval apart count
/// as one, so that an outage must last to be believed.
const MISSES_UNTIL_GONE: u64 = 3;

/// Clouds retire sizes a few at a time. A listing that loses over a fifth of them, and over three, is more likely
/// to be incomplete than true.
pub fn is_suspicious_loss(lost: usize, of: usize) -> bool {
    lost > 3 && lost > of / 5
}

/// `T` is whatever the provider knows of a size. Give it raw listings, before any filter: a size
/// that is restricted, unpriced or out of capacity is not absent. A failed listing is not given at all.
pub struct CatalogCache<T> {
    interval: Duration,
    sizes: BTreeMap<String, Entry<T>>,
    /// Trusted listings in a row, each at least an interval after the last that counted.
    trusted_in_a_row: u64,
    counted_at: Option<Instant>,
}

struct Entry<T> {
    size: T,
    status: Status,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Listed,
    /// Missing only from listings that were distrusted, so still launched.
    MissingFromDistrusted,
    /// Missing from this many trusted listings in a row, and not launched.
    Missed(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Trusted,
    /// Ignored, like a listing that failed.
    Empty,
    /// What it lists is taken; what it lacks is kept, and every count of misses starts again.
    Distrusted {
        lost: usize,
        of: usize,
    },
}

impl<T: PartialEq> CatalogCache<T> {
    pub fn new(interval: Duration) -> Self {
        Self { interval, sizes: BTreeMap::new(), trusted_in_a_row: 0, counted_at: None }
    }

    /// Takes a complete listing. Also returns whether [`Self::iter`] now yields something else.
    pub fn observe(
        &mut self,
        listing: impl IntoIterator<Item = (String, T)>,
        now: Instant,
    ) -> (Listing, bool) {
        let listed: BTreeMap<_, _> = listing.into_iter().collect();
        if listed.is_empty() {
            return (Listing::Empty, false);
        }
        let launchable = self.sizes.iter().filter(|(_, entry)| entry.is_launchable());
        let (of, lost) =
            (launchable.clone().count(), launchable.filter(|(name, _)| !listed.contains_key(*name)).count());
        let trusted = !is_suspicious_loss(lost, of);
        let counts = trusted && self.counted_at.is_none_or(|at| now >= at + self.interval);
        if counts {
            self.counted_at = Some(now);
        }
        self.trusted_in_a_row = if trusted { self.trusted_in_a_row + u64::from(counts) } else { 0 };

        let mut changed = trusted && lost > 0;
        self.sizes.retain(|name, entry| {
            if listed.contains_key(name) {
                return true;
            }
            entry.status = match (entry.status, trusted) {
                (Status::Missed(misses), true) => Status::Missed(misses + u64::from(counts)),
                (Status::Missed(_), false) => Status::Missed(0),
                (_, true) => Status::Missed(counts.into()),
                (_, false) => Status::MissingFromDistrusted,
            };
            let gone = entry.status == Status::Missed(MISSES_UNTIL_GONE);
            changed |= gone;
            !gone
        });
        for (name, size) in listed {
            changed |= self.sizes.get(&name).is_none_or(|old| old.size != size || !old.is_launchable());
            self.sizes.insert(name, Entry { size, status: Status::Listed });
        }
        (if trusted { Listing::Trusted } else { Listing::Distrusted { lost, of } }, changed)
    }

    pub fn presence(&self, name: &str) -> Presence {
        match self.sizes.get(name) {
            Some(entry) if entry.status == Status::Listed => Presence::Listed,
            // Dropped after its misses, or never seen by this process.
            None if self.trusted_in_a_row >= MISSES_UNTIL_GONE => Presence::Gone,
            _ => Presence::Unknown,
        }
    }

    /// Each size that is not gone, with whether it may be launched. One miss stops launches.
    pub fn iter(&self) -> impl Iterator<Item = (&T, bool)> {
        self.sizes.values().map(|entry| (&entry.size, entry.is_launchable()))
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.sizes.get(name).map(|entry| &entry.size)
    }

    pub fn is_empty(&self) -> bool {
        self.sizes.is_empty()
    }
}

impl<T> Entry<T> {
    fn is_launchable(&self) -> bool {
        !matches!(self.status, Status::Missed(_))
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const INTERVAL: Duration = Duration::from_secs(300);

    struct Rig(CatalogCache<u32>, Instant);

    impl Rig {
        fn with(sizes: Range<u32>) -> Self {
            let mut rig = Self(CatalogCache::new(INTERVAL), Instant::now());
            rig.lists(sizes);
            rig
        }

        fn lists_after(&mut self, wait: Duration, sizes: Range<u32>) -> (Listing, bool) {
            self.1 += wait;
            self.0.observe(sizes.map(|size| (size.to_string(), size)), self.1)
        }

        /// Returns the presence of size 0 afterwards.
        fn lists(&mut self, sizes: Range<u32>) -> Presence {
            self.lists_after(INTERVAL, sizes);
            self.0.presence("0")
        }

        fn launchable(&self) -> usize {
            self.0.iter().filter(|(_, launchable)| *launchable).count()
        }
    }

    #[test]
    fn one_miss_stops_launches_and_drifts_nothing() {
        let mut rig = Rig::with(0..100);
        for _ in 0..5 {
            assert_eq!((rig.lists(1..100), rig.launchable()), (Presence::Unknown, 99));
            assert_eq!((rig.lists(0..100), rig.launchable()), (Presence::Listed, 100));
        }
    }

    #[test]
    fn a_size_is_gone_after_three_misses_until_it_returns() {
        let mut rig = Rig::with(0..100);
        let seen = [1..100, 1..100, 1..100, 1..100, 0..100].map(|sizes| rig.lists(sizes));
        assert_eq!(
            seen,
            [Presence::Unknown, Presence::Unknown, Presence::Gone, Presence::Gone, Presence::Listed]
        );
    }

    #[test]
    fn misses_in_quick_succession_count_once() {
        let mut rig = Rig::with(0..100);
        rig.lists(1..100);
        for _ in 0..10 {
            rig.lists_after(Duration::from_secs(1), 1..100);
        }
        assert_eq!([rig.lists(1..100), rig.lists(1..100)], [Presence::Unknown, Presence::Gone]);
    }

    #[test]
    fn an_empty_listing_counts_for_nothing() {
        let mut rig = Rig::with(0..100);
        let seen = [1..100, 0..0, 0..0, 1..100, 0..0].map(|sizes| rig.lists(sizes));
        assert_eq!((seen, rig.launchable()), ([Presence::Unknown; 5], 99));
        assert_eq!(rig.lists(1..100), Presence::Gone);
    }

    #[test]
    fn a_listing_that_loses_many_sizes_is_never_believed_and_resets_the_count() {
        let mut rig = Rig::with(0..100);
        rig.lists(1..100);
        rig.lists(1..100);
        for _ in 0..5 {
            assert_eq!(rig.lists_after(INTERVAL, 50..100), (Listing::Distrusted { lost: 49, of: 99 }, false));
            assert_eq!((rig.0.presence("1"), rig.launchable()), (Presence::Unknown, 99));
        }
        assert_eq!(
            [(); 3].map(|()| rig.lists(1..100)),
            [Presence::Unknown, Presence::Unknown, Presence::Gone]
        );
    }

    #[test]
    fn after_a_restart_a_missing_size_is_unknown_until_counted_again() {
        let mut rig = Rig::with(1..100);
        assert_eq!([rig.0.presence("0"), rig.lists(1..100)], [Presence::Unknown; 2]);
        assert_eq!(rig.lists(1..100), Presence::Gone);
    }

    #[test]
    fn only_a_listing_that_differs_is_a_change() {
        let mut rig = Rig::with(0..100);
        let changes =
            [0..100, 1..100, 1..100, 0..100, 0..101].map(|sizes| rig.lists_after(INTERVAL, sizes).1);
        assert_eq!(changes, [false, true, false, true, true]);
    }
}
