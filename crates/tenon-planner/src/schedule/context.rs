//! What stays the same while a plan is made.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use tenon_api::names::label;

use super::{
    budget::PurchaseBudget,
    demand::Demand,
    hosts::Hosts,
    market::{Column, Market},
    offer_set::OfferSet,
    selection::Selections,
    template::PoolLabels,
    topology::DomainIndex,
};
use crate::{Options, Snapshot, ledger::Shortage};

pub(super) struct Context<'a> {
    pub snapshot: &'a Snapshot,
    pub options: &'a Options,
    pub demand: &'a Demand<'a>,
    /// In the snapshot's order.
    pub pools: &'a [PoolLabels<'a>],
    pub market: &'a Market<'a>,
    pub domain_index: DomainIndex<'a>,
    pub selections: Selections<'a>,
    pub budget: PurchaseBudget<'a>,
    /// The offers that limits and the cap on spending would allow if nothing else were bought.
    pub affordable: FixedBitSet,
    /// The offers that are available, and within limits, quota and spend if nothing else is bought.
    buyable: FixedBitSet,
    pub hosts: Hosts<'a>,
    pub zones: Rc<Column<'a>>,
    pub capacity_types: Rc<Column<'a>>,
}

impl<'a> Context<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        options: &'a Options,
        demand: &'a Demand<'a>,
        pools: &'a [PoolLabels<'a>],
        market: &'a Market<'a>,
    ) -> Self {
        let budget = PurchaseBudget::new(snapshot, market);
        Self {
            snapshot,
            options,
            demand,
            pools,
            market,
            domain_index: DomainIndex::new(snapshot, market, &demand.rules),
            selections: Selections::default(),
            affordable: market.flags(|at| matches!(budget.shortage(at), None | Some(Shortage::Quota { .. }))),
            buyable: market.flags(|at| market.available.contains(at) && budget.admits(at)),
            budget,
            hosts: Hosts::new(snapshot),
            zones: market.column(label::ZONE),
            capacity_types: market.column(label::CAPACITY_TYPE),
        }
    }

    /// Those of `offers` that are `buyable` and have room for `need`. Those of one template come best first.
    pub fn fitting(&self, offers: impl Iterator<Item = usize>, need: &[i64]) -> impl Iterator<Item = usize> {
        offers.filter(move |at| self.buyable.contains(*at) && self.market.has_room(*at, need))
    }

    /// The best of the fitting offers that `is_allowed` accepts, and that `confirm` does too. `confirm` is costly, so it
    /// is asked about one offer of each template.
    pub fn best(
        &self,
        offers: &OfferSet,
        need: &[i64],
        is_allowed: impl Fn(usize) -> bool,
        confirm: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let (market, mut best) = (self.market, None::<usize>);
        for template in market.templates_in(offers) {
            let to_beat = best.map_or(usize::MAX, |best| market.offers[best].rank);
            let better = offers
                .within(market.of_template[template].clone())
                .take_while(|at| market.offers[*at].rank < to_beat);
            let found = self.fitting(better, need).find(|at| is_allowed(*at));
            best = found.filter(|at| confirm(*at)).or(best);
        }
        best
    }
}
