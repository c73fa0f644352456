//! A set of offers, as a bitset that stores only its non-zero words.
//!
//! Each template's offers are numbered together. So a set of one pool's offers is as small and as quick among a
//! thousand pools as it is alone.

use std::ops::{BitAnd, Range, Sub};

const BITS: usize = u64::BITS as usize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct OfferSet {
    /// Each word with its index, in order.
    words: Vec<(usize, u64)>,
}

impl OfferSet {
    /// `words` may repeat an index, and be in any order.
    fn of_words(mut words: Vec<(usize, u64)>) -> Self {
        words.sort_by_key(|(index, _)| *index);
        words.dedup_by(|later, kept| {
            kept.1 |= if later.0 == kept.0 { later.1 } else { 0 };
            later.0 == kept.0
        });
        Self { words }
    }

    pub fn of_ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let words = ranges.into_iter().filter(|range| !range.is_empty()).flat_map(|range| {
            (range.start / BITS..range.end.div_ceil(BITS)).map(move |index| (index, mask(index, &range)))
        });
        Self::of_words(words.collect())
    }

    pub fn union<'s>(sets: impl IntoIterator<Item = &'s Self>) -> Self {
        Self::of_words(sets.into_iter().flat_map(|set| set.words.iter().copied()).collect())
    }

    /// The place of the first word whose index is at least this.
    fn place(&self, index: usize) -> usize {
        // Most sets have no gaps.
        let guess = index.saturating_sub(self.words.first().map_or(0, |(first, _)| *first));
        match self.words.get(guess) {
            Some((found, _)) if *found == index => guess,
            _ => self.words.partition_point(|(known, _)| *known < index),
        }
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(self.place(index)).filter(|(found, _)| *found == index).map_or(0, |(_, bits)| *bits)
    }

    pub fn contains(&self, offer: usize) -> bool {
        self.word(offer / BITS) >> (offer % BITS) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn is_disjoint(&self, other: &Self) -> bool {
        let (small, large) = self.by_size(other);
        small.words.iter().all(|(index, bits)| bits & large.word(*index) == 0)
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.words.iter().flat_map(|(index, bits)| members(*index, *bits))
    }

    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let end = range.end.div_ceil(BITS);
        let words =
            self.words[self.place(range.start / BITS)..].iter().take_while(move |(index, _)| *index < end);
        words.flat_map(move |(index, bits)| members(*index, bits & mask(*index, &range)))
    }

    fn by_size<'s>(&'s self, other: &'s Self) -> (&'s Self, &'s Self) {
        if self.words.len() <= other.words.len() { (self, other) } else { (other, self) }
    }

    fn masked(&self, mask: impl Fn(usize) -> u64) -> Self {
        let words = self.words.iter().map(|(index, bits)| (*index, bits & mask(*index)));
        Self { words: words.filter(|(_, bits)| *bits != 0).collect() }
    }
}

/// The bits of the word at `index` that are in the range.
fn mask(index: usize, range: &Range<usize>) -> u64 {
    let from =
        |bound: usize| u64::MAX.checked_shl(bound.saturating_sub(index * BITS).min(BITS) as u32).unwrap_or(0);
    from(range.start) & !from(range.end)
}

fn members(index: usize, mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| index * BITS + bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

impl FromIterator<usize> for OfferSet {
    fn from_iter<I: IntoIterator<Item = usize>>(offers: I) -> Self {
        let mut words = Vec::<(usize, u64)>::new();
        for offer in offers {
            match words.last_mut().filter(|(index, _)| *index == offer / BITS) {
                Some((_, bits)) => *bits |= 1 << (offer % BITS),
                None => words.push((offer / BITS, 1 << (offer % BITS))),
            }
        }
        Self::of_words(words)
    }
}

impl BitAnd for &OfferSet {
    type Output = OfferSet;

    fn bitand(self, other: Self) -> OfferSet {
        let (small, large) = self.by_size(other);
        small.masked(|index| large.word(index))
    }
}

impl Sub for &OfferSet {
    type Output = OfferSet;

    fn sub(self, other: Self) -> OfferSet {
        self.masked(|index| !other.word(index))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_behaves_as_a_set(
            [a, b] in prop::array::uniform2(prop::collection::vec(0..700_usize, 0..40)),
            (start, end) in (0..700_usize, 0..700_usize),
        ) {
            let (x, y) = (OfferSet::from_iter(a.clone()), OfferSet::from_iter(b.clone()));
            let (a, b) = (BTreeSet::from_iter(a), BTreeSet::from_iter(b));
            prop_assert!(x.iter().eq(a.iter().copied()));
            prop_assert_eq!(&x & &y, OfferSet::from_iter(&a & &b));
            prop_assert_eq!(&x - &y, OfferSet::from_iter(&a - &b));
            prop_assert_eq!(OfferSet::union([&x, &y]), OfferSet::from_iter(&a | &b));
            prop_assert_eq!((x.is_disjoint(&y), x.contains(start)), (a.is_disjoint(&b), a.contains(&start)));
            prop_assert!(x.within(start..end).eq(a.iter().copied().filter(|at| (start..end).contains(at))));
            prop_assert!(OfferSet::of_ranges(std::iter::once(start..end)).iter().eq(start..end));
        }
    }
}
