//! Pools' limits, quota and the cap on spending, added up apart from the ledger.

use rustc_hash::FxHashMap;
use tenon_api::{
    Resources,
    names::{condition, resource},
};

use super::{Outcome, violation};
use crate::{InstanceType, Node, Offering, Plan, Pool, Snapshot, Stage};

pub(super) struct Limits<'a> {
    snapshot: &'a Snapshot,
    /// By pool: each limited resource, and how much of it is left.
    left: FxHashMap<&'a str, Vec<(&'a str, i64)>>,
}

fn amount(capacity: &Resources, name: &str) -> i64 {
    if name == resource::NODES { 1 } else { capacity.get(name) }
}

impl<'a> Limits<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let by_pool = std::cell::LazyCell::new(|| snapshot.nodes_by_pool());
        let is_deleted = |node: &Node| {
            node.claim
                .as_ref()
                .is_some_and(|claim| claim.conditions().is_true(condition::INSTANCE_TERMINATING))
        };
        let left_of = |pool: &'a Pool, name: &str, limit: i64| {
            let (mut staying, mut leaving, mut largest) = (0_i64, 0_i64, 0);
            for node in by_pool.get(pool.name()).into_iter().flatten() {
                let own = amount(&node.capacity, name);
                if node.stage != Stage::Leaving {
                    staying = staying.saturating_add(own);
                } else if !is_deleted(node) {
                    (leaving, largest) = (leaving.saturating_add(own), largest.max(own));
                }
            }
            // Of the leaving nodes, as much as the limit goes uncounted, or the largest node if that is more.
            limit.saturating_sub(staying).saturating_sub(leaving.saturating_sub(limit.max(largest)).max(0))
        };
        let of_pool = |pool: &'a Pool| {
            let limits = pool.object.spec.limits.iter();
            (
                pool.name(),
                limits
                    .map(|(name, limit)| (name.as_str(), left_of(pool, name, limit.amount(name))))
                    .collect(),
            )
        };
        Self { snapshot, left: snapshot.pools.iter().map(of_pool).collect() }
    }

    /// Whether the pool's limits and the cap on spending allow this node if nothing else is bought.
    pub fn allow_alone(&self, pool: &Pool, size: &InstanceType, offering: &Offering) -> bool {
        self.left[pool.name()].iter().all(|(name, left)| amount(&size.capacity, name) <= (*left).max(0))
            && self
                .snapshot
                .spend_left
                .is_none_or(|left| offering.price.is_some_and(|price| price <= left.max(0.0)))
    }

    pub fn allow(&self, plan: &Plan) -> Outcome {
        let (mut limits, mut quota) = (self.left.clone(), self.snapshot.quota.clone());
        for node in &plan.new_nodes {
            for (name, left) in limits.get_mut(node.pool.as_str()).into_iter().flatten() {
                let added = amount(&node.instance_type.capacity, name);
                *left = left.saturating_sub(added);
                if added > 0 && *left < 0 {
                    return Err(violation(
                        format!("NodePool {}", node.pool),
                        format!("exceeds its limit on {name}"),
                    ));
                }
            }
            if let Some(units) = node
                .offering
                .reservation
                .as_deref()
                .and_then(|id| quota.get_mut(id))
                .filter(|units| **units > 0)
            {
                *units -= 1;
                continue;
            }
            for name in node.offering.quotas.iter() {
                let Some(left) = quota.get_mut(name) else { continue };
                *left = left.saturating_sub(node.instance_type.quota_units);
                if *left < 0 {
                    return Err(violation(format!("quota {name}"), "is exceeded"));
                }
            }
        }
        let cost: f64 = plan.new_nodes.iter().map(|node| node.offering.price.unwrap_or(f64::INFINITY)).sum();
        match self.snapshot.spend_left {
            Some(left) if cost > left.max(0.0) + 1e-6 => {
                Err(violation("the plan", "exceeds the cap on spending"))
            }
            _ => Ok(()),
        }
    }
}
