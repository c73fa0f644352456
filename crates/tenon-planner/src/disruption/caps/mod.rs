//! How many more nodes may be disrupted now. Each budget, policy and back-off becomes a [`Cap`].

mod pool;

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use tenon_api::{
    DisruptionPolicy, DisruptionReason,
    DisruptionReason::{Drifted, Empty, Underutilized},
    NodePool, Stored,
    names::{annotation, condition},
};

use super::{CapReason, DisruptionOptions, KeepReason};
use crate::{Node, Pool, Snapshot, Stage};

/// A node whose VM takes longer than this to be deleted no longer counts against any cap.
const LONGEST_DELETION: SignedDuration = SignedDuration::from_mins(5);

/// The most nodes that are repacked together under a budget too small to disrupt them all at once.
pub(super) const LONGEST_QUEUE: usize = 4;

#[derive(Clone, Debug, PartialEq)]
struct Cap {
    /// `None` is the whole cluster.
    pool: Option<String>,
    reasons: Vec<DisruptionReason>,
    left: usize,
    limit: CapReason,
    /// The cap does not apply to a node with no pods to move.
    exempts_empty: bool,
}

/// Every cap in force. A kept node is explained by the first that is used up.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct DisruptionCaps(Vec<Cap>);

pub(super) fn policies<'a>(
    snapshot: &'a Snapshot,
    pool: &'a NodePool,
) -> impl Iterator<Item = &'a Arc<DisruptionPolicy>> {
    snapshot.policies.iter().filter(move |policy| policy.spec.node_pools.selects(pool))
}

/// The pool's `disruption_blocks`, and one more if its rollout record cannot be read, since that may have had
/// a halt.
pub(super) fn disruption_blocks(pool: &Pool) -> impl Iterator<Item = CapReason> {
    let damaged = match pool.object.rollout() {
        Stored::Absent | Stored::Valid(_) => None,
        Stored::Unreadable(error) => Some(CapReason::Unreadable {
            object: format!("the annotation {} of NodePool {}", annotation::ROLLOUT, pool.name()),
            problem: format!("{error}; remove it to go on"),
        }),
    };
    damaged.into_iter().chain(pool.disruption_blocks.iter().cloned())
}

pub(super) fn name_of(policy: &DisruptionPolicy) -> String {
    policy.metadata.name.clone().unwrap_or_default()
}

impl Cap {
    fn applies_to(&self, node: &Node, reason: DisruptionReason) -> bool {
        self.reasons.contains(&reason)
            && self.pool.as_deref().is_none_or(|pool| node.pool() == Some(pool))
            && !(self.exempts_empty && node.movable_pods().next().is_none())
    }
}

impl DisruptionCaps {
    pub fn new(snapshot: &Snapshot, options: &DisruptionOptions, now: Timestamp) -> Self {
        let mut caps = Self::default();
        if options.ignore_delays {
            return caps;
        }
        let is_gone = |node: &Node| {
            let since =
                node.claim.as_ref().and_then(|c| c.conditions().true_since(condition::INSTANCE_TERMINATING));
            since.is_some_and(|since| now.duration_since(since) > LONGEST_DELETION)
        };
        let mut by_pool = BTreeMap::<&str, Vec<&Node>>::new();
        for node in snapshot.nodes.iter().filter(|node| !node.stage.is_starting() && !is_gone(node)) {
            let never_ran = node.stage == Stage::Leaving
                && !node
                    .claim
                    .as_ref()
                    .is_some_and(|claim| claim.conditions().is_true(condition::INITIALIZED));
            if let Some(pool) = node.pool().filter(|_| !never_ran) {
                by_pool.entry(pool).or_default().push(node);
            }
        }
        for pool in &snapshot.pools {
            let nodes = by_pool.get(pool.name()).map_or(&[][..], Vec::as_slice);
            caps.0.extend(pool::caps(snapshot, pool, nodes, now));
        }
        if let Some(most) = options.max_disrupted_nodes {
            let leaving = by_pool.values().flatten().filter(|node| node.stage == Stage::Leaving).count();
            let (reasons, left) = (vec![Empty, Drifted, Underutilized], most.saturating_sub(leaving));
            caps.0.push(Cap {
                pool: None,
                reasons,
                left,
                limit: CapReason::Cluster(most),
                exempts_empty: false,
            });
        }
        caps
    }

    /// Whether one more node may go.
    pub fn admits(&self, node: &Node, reason: DisruptionReason) -> Result<(), KeepReason> {
        match self.0.iter().find(|cap| cap.left == 0 && cap.applies_to(node, reason)) {
            Some(cap) => Err(KeepReason::Limited { reason, limit: cap.limit.clone() }),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, node: &Node, reason: DisruptionReason) -> Result<(), KeepReason> {
        self.admits(node, reason)?;
        self.spend(node, reason);
        Ok(())
    }

    pub fn spend(&mut self, node: &Node, reason: DisruptionReason) {
        for cap in self.0.iter_mut().filter(|cap| cap.pool.as_deref().is_none_or(|p| node.pool() == Some(p)))
        {
            // A leaving node counts against each budget, whichever reasons that budget is about.
            if cap.applies_to(node, reason) || matches!(cap.limit, CapReason::Budget { .. }) {
                cap.left = cap.left.saturating_sub(1);
            }
        }
        if reason == Drifted {
            let pool = node.pool().map(str::to_owned);
            let cap = Cap {
                pool,
                reasons: vec![Underutilized],
                left: 0,
                limit: CapReason::RollingOut,
                exempts_empty: false,
            };
            if !self.0.contains(&cap) {
                self.0.push(cap);
            }
        }
    }

    /// Takes a command's nodes, and returns how many of them must queue for a pool's budget.
    pub fn take_all<'a>(
        &mut self,
        nodes: impl ExactSizeIterator<Item = &'a Arc<Node>>,
        reason: DisruptionReason,
    ) -> Result<usize, KeepReason> {
        let may_queue = reason == Underutilized && nodes.len() <= LONGEST_QUEUE;
        let (mut left, mut queued) = (self.clone(), 0);
        let mut unbudgeted = self.without(|limit| matches!(limit, CapReason::Budget { .. }));
        for node in nodes {
            self.admits(node, reason)?;
            unbudgeted.take(node, reason)?;
            match left.admits(node, reason) {
                Err(kept) if !may_queue => return Err(kept),
                Ok(()) if queued == 0 => {}
                _ => queued += 1,
            }
            left.spend(node, reason);
        }
        *self = left;
        Ok(queued)
    }

    pub fn without(&self, is_dropped: impl Fn(&CapReason) -> bool) -> Self {
        Self(self.0.iter().filter(|cap| !is_dropped(&cap.limit)).cloned().collect())
    }
}
