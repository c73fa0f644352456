//! What new nodes may still take: each pool's limits, the cloud's quota, the cap on spending, and idle commitments.
//!
//! Everything that chooses what to buy asks the [`Ledger`]. The checker keeps its own sums, on purpose.

use std::{ops::Range, sync::Arc};

use rustc_hash::FxHashMap;
use tenon_api::{
    NodeClaim, Resources,
    names::{condition, resource},
};

use crate::{
    InstanceType, Node, Offering, Snapshot, Stage,
    bill::{Bill, Idle, Meter},
    disruption::Command,
};

/// Cheap to clone, since the planner copies it for each alternative that it tries. The default is unlimited.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    accounts: Arc<Accounts>,
    /// What is left in each account: the limits first, then the quotas. It may be negative.
    left: Vec<i64>,
    /// For each limit.
    leaving: Arc<Vec<Leaving>>,
    /// USD an hour. It may be negative.
    spend_left: Option<f64>,
    /// `None` without commitments.
    bill: Option<Bill>,
}

/// Says which index of [`Ledger::left`] belongs to what.
#[derive(Debug, Default, PartialEq)]
struct Accounts {
    /// Each pool's name and the indices of its limits, in the snapshot's order.
    pools: Vec<(String, Range<usize>)>,
    /// The resource that each limit is on.
    limited: Vec<String>,
    quotas: FxHashMap<String, usize>,
}

/// What a pool's leaving nodes take of one of its limits.
///
/// They do not count against it, so that a pool at its limit can start their replacements first. But drains can be
/// stuck for ever and would then pile up, so only as much as the limit itself goes uncounted. If one node is larger than the
/// limit, that much goes uncounted.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Leaving {
    uncounted: i64,
    total: i64,
}

impl Leaving {
    /// Adds a node, and returns how much more counts against the limit.
    fn add(&mut self, amount: i64) -> i64 {
        let counted = |it: &Self| it.total.saturating_sub(it.uncounted).max(0);
        let before = counted(self);
        *self = Self { uncounted: self.uncounted.max(amount), total: self.total.saturating_add(amount) };
        counted(self) - before
    }
}

/// What stands in the way of buying a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage<'a> {
    /// The pool's limit on this resource.
    Limit(&'a str),
    Spend,
    Quota {
        name: &'a str,
        left: i64,
    },
}

/// The USD an hour that `nodes` leave under a cap on spending. Negative if they exceed it.
pub fn spend_left(nodes: &[Arc<Node>], cap: Option<f64>) -> Option<f64> {
    cap.map(|cap| cap - nodes.iter().map(|node| billed_price(node)).sum::<f64>())
}

/// Takes the price of the nodes at `replaced` off the snapshot's spend, as recording their command will.
pub(crate) fn credit_spend(snapshot: &mut Snapshot, replaced: &[usize]) {
    let price: f64 = replaced.iter().map(|index| billed_price(&snapshot.nodes[*index])).sum();
    snapshot.spend_left = snapshot.spend_left.map(|left| left + price);
}

/// A replacement may exceed the cap by the price of the node that it replaces, so such a node is left out. Any
/// other node counts until its VM is being deleted, because a drain can last for ever.
fn billed_price(node: &Node) -> f64 {
    let is_billed = |claim: &NodeClaim| claim.disruption().is_absent() && !is_being_deleted(claim);
    node.price.filter(|_| node.claim.as_deref().is_some_and(is_billed)).unwrap_or(0.0)
}

fn is_being_deleted(claim: &NodeClaim) -> bool {
    claim.conditions().is_true(condition::INSTANCE_TERMINATING)
}

/// What one node takes from a limit on `name`.
fn usage_of(capacity: &Resources, name: &str) -> i64 {
    if name == resource::NODES { 1 } else { capacity.get(name) }
}

impl Ledger {
    /// What is left beside the snapshot's nodes.
    pub fn new(snapshot: &Snapshot) -> Self {
        let (mut accounts, mut left, mut all_leaving) = (Accounts::default(), Vec::new(), Vec::new());
        let by_pool = std::cell::LazyCell::new(|| snapshot.nodes_by_pool());
        for pool in &snapshot.pools {
            let first = left.len();
            for (name, limit) in &pool.object.spec.limits {
                let mut room = limit.amount(name);
                let mut leaving = Leaving { uncounted: room, total: 0 };
                for node in by_pool.get(pool.name()).into_iter().flatten() {
                    let amount = usage_of(&node.capacity, name);
                    room = room.saturating_sub(match node.stage {
                        Stage::Leaving if node.claim.as_deref().is_some_and(is_being_deleted) => 0,
                        Stage::Leaving => leaving.add(amount),
                        _ => amount,
                    });
                }
                accounts.limited.push(name.clone());
                left.push(room);
                all_leaving.push(leaving);
            }
            accounts.pools.push((pool.name().to_owned(), first..left.len()));
        }
        accounts.quotas.extend(snapshot.quota.keys().cloned().zip(left.len()..));
        left.extend(snapshot.quota.values());
        Self {
            accounts: Arc::new(accounts),
            left,
            leaving: Arc::new(all_leaving),
            spend_left: snapshot.spend_left,
            bill: Bill::if_committed(snapshot),
        }
    }

    /// Whether the pool may buy one more such node. A pool that the ledger does not know has no limits.
    pub fn admits(&self, pool: &str, size: &InstanceType, offering: &Offering) -> bool {
        self.shortage(self.place_of(pool), size, offering).is_none()
    }

    /// Enters a node, whether or not it is admitted.
    pub fn charge(&mut self, pool: &str, size: &InstanceType, offering: &Offering) {
        self.book(self.place_of(pool), size, offering, 1);
    }

    /// Undoes a [`Self::charge`].
    pub fn refund(&mut self, pool: &str, size: &InstanceType, offering: &Offering) {
        self.book(self.place_of(pool), size, offering, -1);
    }

    /// Enters a command: its nodes give up their share of the limits and the spend, and its replacements are
    /// charged. If those do not fit, or their pool has been deleted, returns false and changes nothing.
    ///
    /// No quota is freed, because the old VMs still exist when the new ones are created. A command without
    /// replacements frees nothing, so that no other command depends on its going ahead.
    pub fn book_replacement(&mut self, command: &Command) -> bool {
        if command.replacements.is_empty() {
            return true;
        }
        let mut after = self.clone();
        for node in &command.nodes {
            for at in self.limits_of(node.pool().and_then(|pool| self.place_of(pool))) {
                let amount = usage_of(&node.capacity, &self.accounts.limited[at]);
                let freed = amount - Arc::make_mut(&mut after.leaving)[at].add(amount);
                after.left[at] = after.left[at].saturating_add(freed);
            }
            after.spend_left = after.spend_left.map(|left| left + billed_price(node));
        }
        for new in &command.replacements {
            let pool_is_gone = !self.accounts.pools.is_empty() && self.place_of(&new.pool).is_none();
            if pool_is_gone || !after.admits(&new.pool, &new.instance_type, &new.offering) {
                return false;
            }
            after.charge(&new.pool, &new.instance_type, &new.offering);
        }
        *self = after;
        true
    }

    /// The commitments that the nodes so far leave unused.
    pub(crate) fn idle(&self) -> Idle {
        self.bill.as_ref().map(|bill| bill.settle().idle()).unwrap_or_default()
    }

    pub(crate) fn bill(&self) -> Option<&Bill> {
        self.bill.as_ref()
    }

    /// Writes the quota and spend that are left to the snapshot. Its pools' usage follows from its nodes.
    pub(crate) fn store_in(&self, snapshot: &mut Snapshot) {
        for (name, left) in &mut snapshot.quota {
            *left = self.accounts.quotas.get(name).map_or(*left, |account| self.left[*account]);
        }
        snapshot.spend_left = self.spend_left;
    }

    /// A pool's place among the snapshot's pools. The planner's inner loops use that instead of the name.
    pub(crate) fn place_of(&self, pool: &str) -> Option<usize> {
        self.accounts.pools.iter().position(|(name, _)| name == pool)
    }

    /// Quota is named only if nothing else is short.
    pub(crate) fn shortage<'a>(
        &'a self,
        pool: Option<usize>,
        size: &InstanceType,
        offering: &'a Offering,
    ) -> Option<Shortage<'a>> {
        let Accounts { limited, quotas, .. } = &*self.accounts;
        let is_exceeded = |at: &usize| usage_of(&size.capacity, &limited[*at]) > self.left[*at].max(0);
        if let Some(at) = self.limits_of(pool).find(is_exceeded) {
            return Some(Shortage::Limit(&limited[at]));
        }
        if self.spend_left.is_some_and(|left| offering.price.is_none_or(|price| price > left.max(0.0))) {
            return Some(Shortage::Spend);
        }
        if self.units_of(offering).is_some_and(|at| self.left[at] > 0) {
            return None;
        }
        offering.quotas.iter().find_map(|name| {
            let left = self.left[*quotas.get(name)?];
            (size.quota_units > left).then_some(Shortage::Quota { name, left })
        })
    }

    /// Charges so many `nodes`, or refunds them if the number is negative.
    pub(crate) fn book(&mut self, pool: Option<usize>, size: &InstanceType, offering: &Offering, nodes: i32) {
        for at in self.limits_of(pool) {
            let each = usage_of(&size.capacity, &self.accounts.limited[at]);
            self.left[at] = self.left[at].saturating_sub(each.saturating_mul(nodes.into()));
        }
        // Only the nodes beyond a reservation's units take quota.
        let (units, mut beyond) = (self.units_of(offering), i64::from(nodes));
        if let Some(at) = units {
            let before = self.left[at];
            self.left[at] -= beyond;
            beyond = before.min(0) - self.left[at].min(0);
        }
        for at in offering
            .quotas
            .iter()
            .filter_map(|name| self.accounts.quotas.get(name))
            .filter(|at| Some(**at) != units)
        {
            self.left[*at] = self.left[*at].saturating_sub(size.quota_units.saturating_mul(beyond));
        }
        if let Some(left) = &mut self.spend_left {
            *left -= offering.price.unwrap_or(0.0) * f64::from(nodes);
        }
        if let Some(bill) = &mut self.bill {
            bill.add(Meter::of(size, offering), nodes);
        }
    }

    /// The account of the offering's reservation.
    fn units_of(&self, offering: &Offering) -> Option<usize> {
        self.accounts.quotas.get(offering.reservation.as_deref()?).copied()
    }

    fn limits_of(&self, pool: Option<usize>) -> Range<usize> {
        pool.and_then(|place| self.accounts.pools.get(place))
            .map(|(_, limits)| limits.clone())
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tenon_api::{Condition, DisruptionReason, names::annotation};

    use super::*;
    use crate::disruption::tests::{Cluster, at, size};

    /// One node of the only size: 4 CPUs, 4 units of the quota `d`, and $1 an hour.
    fn cluster(limits: Value, quota: i64, cap: f64) -> Cluster {
        let mut d4 = InstanceType { quota_units: 4, ..size("d4", 4, 16, 1.0) };
        d4.offerings[0].quotas = ["d".into(), "unlisted".into()].into();
        let mut cluster = Cluster::selling([d4]);
        cluster.add("old", "d4", []);
        cluster.pool().spec.limits = serde_json::from_value(limits).unwrap();
        cluster.snapshot.quota = [("d".into(), quota)].into();
        cluster.snapshot.spend_left = spend_left(&cluster.snapshot.nodes, Some(cap));
        cluster
    }

    #[test]
    fn each_account_stops_purchases_when_it_runs_out() {
        for (limits, quota, cap, admitted, shortage) in [
            (json!({"cpu": "13"}), 99, 99.0, 2, Shortage::Limit("cpu")),
            (json!({"nodes": "2"}), 99, 99.0, 1, Shortage::Limit("nodes")),
            (json!({"nvidia.com/gpu": "0"}), 12, 99.0, 3, Shortage::Quota { name: "d", left: 0 }),
            (json!({}), 99, 3.5, 2, Shortage::Spend),
            (json!({}), 0, 0.5, 0, Shortage::Spend),
        ] {
            let snapshot = cluster(limits, quota, cap).snapshot;
            let (size, fresh) = (&snapshot.pools[0].catalog.instance_types()[0], Ledger::new(&snapshot));
            let (offering, mut ledger) = (&size.offerings[0], fresh.clone());
            for _ in 0..admitted {
                assert!(ledger.admits("default", size, offering), "{shortage:?}");
                ledger.charge("default", size, offering);
            }
            assert_eq!(ledger.shortage(Some(0), size, offering), Some(shortage));
            (0..admitted).for_each(|_| ledger.refund("default", size, offering));
            assert_eq!(ledger, fresh);
            assert!(Ledger::default().admits("default", size, offering));
        }
    }

    #[test]
    fn under_a_cap_an_unknown_price_is_refused_and_a_free_node_is_not() {
        let ledger = Ledger { spend_left: Some(-1.0), ..Ledger::default() };
        let admits =
            |price| ledger.admits("any", &InstanceType::default(), &Offering::new("a", "spot", price));
        assert_eq!([None, Some(0.1), Some(0.0)].map(admits), [false, false, true]);
    }

    #[test]
    fn a_replacement_may_use_the_limits_and_spend_of_the_old_node_but_not_its_quota() {
        for (limits, quota, cap, replacements, fits) in [
            (json!({"nodes": "1"}), 4, 1.0, 1, true),
            (json!({"nodes": "1"}), 99, 99.0, 2, false),
            (json!({}), 3, 99.0, 1, false),
            (json!({}), 99, 0.9, 1, false),
            (json!({"nodes": "0"}), 0, 0.0, 0, true),
        ] {
            let cluster = cluster(limits, quota, cap);
            let command = Command {
                bill_change: None,
                reason: DisruptionReason::Drifted,
                nodes: cluster.snapshot.nodes.clone(),
                queued: 0,
                replacements: vec![cluster.new_node("d4", Vec::new()); replacements],
                moves: Vec::new(),
            };
            let before = Ledger::new(&cluster.snapshot);
            let mut ledger = before.clone();
            assert_eq!(ledger.book_replacement(&command), fits, "{before:?}");
            assert_eq!(ledger != before, fits && replacements > 0, "{before:?}");
        }
    }

    #[test]
    fn leaving_nodes_take_a_pool_to_twice_its_limit_at_most() {
        for (limit, leaving, admitted) in [(8, 2, 2), (8, 3, 1), (8, 4, 0), (4, 1, 1), (4, 2, 0)] {
            let mut cluster = cluster(json!({"cpu": limit.to_string()}), 99, 99.0);
            (1..leaving).for_each(|number| cluster.add(&number.to_string(), "d4", []));
            cluster.snapshot.nodes.iter_mut().for_each(|node| Arc::make_mut(node).stage = Stage::Leaving);
            assert_eq!(Ledger::new(&cluster.snapshot).left[0], 4000 * admitted, "{limit} {leaving}");
        }
        let mut lowered = cluster(json!({"cpu": "1"}), 99, 99.0);
        lowered.node("old").stage = Stage::Leaving;
        assert_eq!(
            Ledger::new(&lowered.snapshot).left[0],
            1000,
            "a node above the limit can give way to one within it"
        );
    }

    #[test]
    fn a_node_is_billed_until_it_is_being_replaced_or_its_vm_is_being_deleted() {
        let left = |change: fn(&mut Cluster)| {
            let mut cluster = cluster(json!({}), 0, 0.0);
            change(&mut cluster);
            spend_left(&cluster.snapshot.nodes, Some(0.5))
        };
        assert_eq!(left(|cluster| cluster.node("old").stage = Stage::Leaving), Some(-0.5));
        assert_eq!(left(|cluster| cluster.node("old").claim = None), Some(0.5));
        assert_eq!(left(|cluster| cluster.annotate("old", annotation::DISRUPTION, "{}".into())), Some(0.5));
        let terminate: fn(&mut Cluster) = |cluster| {
            let conditions = &mut cluster.claim("old").status.get_or_insert_default().conditions;
            conditions.set(Condition::met(condition::INSTANCE_TERMINATING, ""), None, at(0));
        };
        assert_eq!(left(terminate), Some(0.5));
        assert_eq!(spend_left(&[], None), None);
    }
}
