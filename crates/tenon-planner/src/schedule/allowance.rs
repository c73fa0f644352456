//! What new nodes may still take: pool limits, cloud quota and the cap on spending.

use rustc_hash::FxHashMap;
use tenon_api::names::resource;

use super::market::Market;
use crate::{InstanceType, Snapshot, launch::Headroom};

#[derive(Clone)]
pub(super) struct Allowance<'a> {
    market: &'a Market<'a>,
    /// By the pool's place in the snapshot.
    limits: Vec<Vec<(String, i64)>>,
    quota: FxHashMap<&'a str, i64>,
    spend: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shortage<'s> {
    Limit(&'s str),
    Spend,
    Quota(&'s str),
}

impl<'a> Allowance<'a> {
    pub fn new(snapshot: &'a Snapshot, market: &'a Market<'a>) -> Self {
        let limits = snapshot.pools.iter().enumerate().map(|(at, pool)| {
            let binds =
                !pool.object.spec.limits.is_empty() && market.templates.iter().any(|t| t.pool_index == at);
            if binds {
                Headroom::under_limits(&pool.object, &snapshot.usage(pool.name()))
            } else {
                Vec::new()
            }
        });
        let quota = snapshot.quota.iter().map(|(name, left)| (name.as_str(), *left)).collect();
        Self { market, limits: limits.collect(), quota, spend: snapshot.spend_left }
    }

    /// What stands in the way of buying the offer. Quota is named only if nothing else does.
    pub fn shortage(&self, at: usize) -> Option<Shortage<'_>> {
        let offer = &self.market.offers[at];
        let limits = &self.limits[self.market.template(at).pool_index];
        if let Some((name, _)) = limits.iter().find(|(name, left)| takes(offer.size, name) > (*left).max(0)) {
            return Some(Shortage::Limit(name));
        }
        if self.spend.is_some_and(|left| offer.offering.price.is_none_or(|price| price > left)) {
            return Some(Shortage::Spend);
        }
        let is_short =
            |name: &&String| self.quota.get(name.as_str()).is_some_and(|n| offer.size.quota_units > *n);
        offer.offering.quotas.iter().find(is_short).map(|name| Shortage::Quota(name))
    }

    pub fn admits(&self, offer: usize) -> bool {
        self.shortage(offer).is_none()
    }

    pub fn charge(&mut self, offer: usize) {
        self.book(offer, 1);
    }

    pub fn refund(&mut self, offer: usize) {
        self.book(offer, -1);
    }

    fn book(&mut self, at: usize, nodes: i32) {
        let offer = &self.market.offers[at];
        let take = |left: &mut i64, each: i64| *left = left.saturating_sub(each.saturating_mul(nodes.into()));
        for (name, left) in &mut self.limits[self.market.template(at).pool_index] {
            take(left, takes(offer.size, name));
        }
        for name in offer.offering.quotas.iter() {
            if let Some(left) = self.quota.get_mut(name.as_str()) {
                take(left, offer.size.quota_units);
            }
        }
        if let Some(left) = &mut self.spend {
            *left -= offer.offering.price.unwrap_or(0.0) * f64::from(nodes);
        }
    }
}

fn takes(size: &InstanceType, name: &str) -> i64 {
    if name == resource::NODES { 1 } else { size.capacity.get(name) }
}
