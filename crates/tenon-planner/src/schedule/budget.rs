//! The [`Ledger`], addressed by the index of an offer.

use super::market::Market;
use crate::{
    Ledger, Snapshot,
    bill::{Bill, Idle},
    ledger::Shortage,
};

#[derive(Clone)]
pub(super) struct PurchaseBudget<'a> {
    market: &'a Market<'a>,
    ledger: Ledger,
}

impl<'a> PurchaseBudget<'a> {
    pub fn new(snapshot: &Snapshot, market: &'a Market<'a>) -> Self {
        Self { market, ledger: Ledger::new(snapshot) }
    }

    pub fn shortage(&self, at: usize) -> Option<Shortage<'_>> {
        let offer = &self.market.offers[at];
        self.ledger.shortage(Some(self.market.template(at).pool_index), offer.size, offer.offering)
    }

    pub fn admits(&self, offer: usize) -> bool {
        self.shortage(offer).is_none()
    }

    pub fn idle(&self) -> Idle {
        self.ledger.idle()
    }

    /// The whole bill, or 0 without commitments.
    pub fn bill(&self) -> f64 {
        self.ledger.bill().map_or(0.0, Bill::total)
    }

    pub fn charge(&mut self, offer: usize) {
        self.book(offer, 1);
    }

    pub fn refund(&mut self, offer: usize) {
        self.book(offer, -1);
    }

    fn book(&mut self, at: usize, nodes: i32) {
        let offer = &self.market.offers[at];
        self.ledger.book(Some(self.market.template(at).pool_index), offer.size, offer.offering, nodes);
    }
}
