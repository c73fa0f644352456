//! What stays the same while a plan is made.

use tenon_api::names::label;

use super::{
    budget::PurchaseBudget,
    demand::Demand,
    market::{Column, Market, OfferSet},
    topology::DomainIndex,
};
use crate::{Options, Snapshot, Stage, ledger::Shortage};

pub(super) struct Context<'a> {
    pub snapshot: &'a Snapshot,
    pub options: &'a Options,
    pub demand: &'a Demand<'a>,
    pub market: &'a Market<'a>,
    pub domain_index: DomainIndex<'a>,
    pub budget: PurchaseBudget<'a>,
    /// The offers that limits and the cap on spending would allow if nothing else were bought.
    pub affordable: OfferSet,
    /// The offers that are available, and within limits, quota and spend if nothing else is bought.
    buyable: OfferSet,
    /// The nodes that take pods: running ones first, then booting, then planned.
    pub hosts: Vec<usize>,
    pub zones: std::rc::Rc<Column<'a>>,
    pub capacity_types: std::rc::Rc<Column<'a>>,
}

impl<'a> Context<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        options: &'a Options,
        demand: &'a Demand<'a>,
        market: &'a Market<'a>,
    ) -> Self {
        let budget = PurchaseBudget::new(snapshot, market);
        let affordable =
            market.filter(|at, _| matches!(budget.shortage(at), None | Some(Shortage::Quota(_))));
        let buyable = market.filter(|at, _| market.available.contains(at) && budget.admits(at));
        let at_stage = |stage| (0..snapshot.nodes.len()).filter(move |at| snapshot.nodes[*at].stage == stage);
        Self {
            snapshot,
            options,
            demand,
            market,
            domain_index: DomainIndex::new(snapshot, market, &demand.rules),
            budget,
            affordable,
            buyable,
            hosts: [Stage::Running, Stage::Booting, Stage::Planned].into_iter().flat_map(at_stage).collect(),
            zones: market.column(label::ZONE),
            capacity_types: market.column(label::CAPACITY_TYPE),
        }
    }

    /// Those of `offers` that are `buyable` and have room for `need`, best first.
    pub fn fitting(&self, offers: &OfferSet, need: &[i64]) -> impl Iterator<Item = usize> {
        offers.ones().filter(move |at| self.buyable.contains(*at) && self.market.has_room(*at, need))
    }
}
