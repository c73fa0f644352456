//! The other sizes, zones and capacity types that would do as well as the chosen offer.

use rustc_hash::FxHashSet;
use tenon_api::Requirement;

use super::{context::Context, offer_set::OfferSet};

/// Bounds the size of a claim. It lists more only if `minValues` needs them.
const MOST_SIZES: usize = 60;

/// A claim's requirements list sizes, zones and capacity types separately, and so allow every combination of
/// them. Each combination that is sold must therefore be able to run the pods.
pub(super) struct Fallbacks {
    /// The best offer of each size, cheapest first.
    pub sizes: Vec<usize>,
    pub zones: Vec<usize>,
    pub capacity_types: Vec<usize>,
    /// For each of the template's `minValues`, the distinct values among the sizes.
    values: Vec<FxHashSet<usize>>,
}

impl Fallbacks {
    /// `suitable` is within the template of `chosen`. `most` sizes are listed, and then those that `minValues` needs.
    fn up_to(most: usize, context: &Context, suitable: &OfferSet, chosen: usize, need: &[i64]) -> Self {
        let market = context.market;
        let (zone, capacity_type) = (&context.zones.of, &context.capacity_types.of);
        let is_valid = |at: usize| {
            at == chosen
                || (suitable.contains(at) && context.affordable.contains(at) && market.has_room(at, need))
        };
        let siblings = |at: usize| market.listing(market.offers[at].listing).iter().copied();
        let alike =
            siblings(chosen).filter(|at| capacity_type[*at] == capacity_type[chosen] && is_valid(*at));
        let zones: Vec<_> = alike.map(|at| zone[at]).collect();
        let in_zones = || siblings(chosen).filter(|at| zones.contains(&zone[*at]));
        let mut capacity_types: Vec<_> = in_zones().map(|at| capacity_type[at]).collect();
        capacity_types.sort_unstable();
        capacity_types.dedup();
        capacity_types.retain(|kind| in_zones().filter(|at| capacity_type[*at] == *kind).all(is_valid));
        let is_named =
            |at: &usize| zones.contains(&zone[*at]) && capacity_types.contains(&capacity_type[*at]);

        let minimums: Vec<_> =
            market.template(chosen).min_values().map(|(r, n)| (market.column(&r.key), n)).collect();
        let mut values = vec![FxHashSet::default(); minimums.len()];
        let mut sizes = Vec::new();
        let mut seen = FxHashSet::default();
        let others =
            suitable.iter().filter(|at| market.has_room(*at, need) && market.available.contains(*at));
        for at in [chosen].into_iter().chain(others.filter(is_named)) {
            if !seen.insert(market.offers[at].listing) || !siblings(at).filter(is_named).all(is_valid) {
                continue;
            }
            let (mut helps, mut is_short) = (false, false);
            for ((column, least), values) in minimums.iter().zip(&mut values) {
                let before = values.len();
                values.extend(siblings(at).map(|at| column.of[at]).filter(|v| column.values[*v].is_some()));
                helps |= before < *least && values.len() > before;
                is_short |= values.len() < *least;
            }
            if sizes.len() < most || helps {
                sizes.push(at);
            }
            if sizes.len() >= most && !is_short {
                break;
            }
        }
        sizes.sort_unstable();
        Self { sizes, zones, capacity_types, values }
    }

    pub fn new(context: &Context, suitable: &OfferSet, chosen: usize, need: &[i64]) -> Self {
        Self::up_to(MOST_SIZES, context, suitable, chosen, need)
    }

    /// The first of the pool's `minValues` that such a node would miss, and the values it would have.
    pub fn missed_minimum<'a>(
        context: &Context<'a>,
        suitable: &OfferSet,
        chosen: usize,
        need: &[i64],
    ) -> Option<(&'a Requirement, usize)> {
        let template = context.market.template(chosen);
        template.min_values().next()?;
        let suitable = suitable & &context.market.beside(chosen);
        let found = Self::up_to(1, context, &suitable, chosen, need);
        let mut counts = template.min_values().zip(found.counts());
        counts.find(|((_, least), count)| count < least).map(|((requirement, _), count)| (requirement, count))
    }

    /// Whether an offer of one of the sizes is also in one of the zones and capacity types.
    pub fn names(&self, context: &Context, offer: usize) -> bool {
        self.zones.contains(&context.zones.of[offer])
            && self.capacity_types.contains(&context.capacity_types.of[offer])
    }

    /// For each of the template's `minValues`, how many values there are.
    pub fn counts(&self) -> impl Iterator<Item = usize> {
        self.values.iter().map(FxHashSet::len)
    }
}
