//! Where pending pods are to go, and what to buy for them.

use std::{
    borrow::Borrow,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use tenon_api::{Choice, Labels, Requirement, Resources, WaitReason};

use crate::{InstanceType, Offering, Pod, Snapshot};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreferencePolicy {
    #[default]
    Respect,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MinValuesPolicy {
    #[default]
    Strict,
    BestEffort,
}

/// How much work the search for the cheapest nodes may do. A plan is valid at any effort.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Effort {
    #[default]
    Full,
    /// A small share of that, for callers that compare many plans.
    Quick,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub effort: Effort,
    pub preference_policy: PreferencePolicy,
    pub min_values_policy: MinValuesPolicy,
    /// The scheduler's default spread, for pods of a workload that declare none. Selectors are unset.
    pub default_spreads: Vec<crate::pod::Spread>,
    pub seed: u64,
}

/// Nothing in it can be bought until the checker has made it a [`crate::CheckedPlan`].
#[derive(Clone, Debug)]
pub struct Plan<N = NewNode> {
    pub new_nodes: Vec<N>,
    pub existing: Vec<Placement>,
    pub unplaced: Vec<Unplaced>,
}

#[derive(Clone, Debug)]
pub struct NewNode {
    pub pool: String,
    pub instance_type: Arc<InstanceType>,
    pub offering: Offering,
    /// The claim's labels: the pool's, and a value for each label that its requirements leave to choose.
    pub labels: Labels,
    /// The claim's requirements, with the fallback sizes cheapest first. Any offering that meets them
    /// holds the pods.
    pub requirements: Vec<Requirement>,
    /// The pods' requests, and the least that DaemonSets take on any of those sizes.
    pub requests: Resources,
    /// What DaemonSets take on the chosen size.
    pub daemon_overhead: Resources,
    pub pods: Vec<Arc<Pod>>,
    pub min_values_relaxed: bool,
    /// The DRA drivers whose devices its pods get, on any of those sizes.
    pub drivers: Vec<String>,
}

/// Pending pods that have room on a node of the snapshot.
#[derive(Clone, Debug)]
pub struct Placement {
    /// An index into the snapshot's nodes.
    pub node: usize,
    pub pods: Vec<Arc<Pod>>,
}

/// Pods that no node can take, for one reason.
#[derive(Clone, Debug)]
pub struct Unplaced {
    pub pods: Vec<Arc<Pod>>,
    pub cause: WaitReason,
    pub reason: String,
}

impl NewNode {
    pub fn choice(&self) -> Choice {
        self.instance_type.choice(&self.offering)
    }
}

impl<N> Default for Plan<N> {
    fn default() -> Self {
        Self { new_nodes: Vec::new(), existing: Vec::new(), unplaced: Vec::new() }
    }
}

impl<N: Borrow<NewNode>> Plan<N> {
    /// USD an hour for the new nodes that have a price.
    pub fn hourly_cost(&self) -> f64 {
        self.new_nodes
            .iter()
            .filter_map(|node| node.borrow().offering.price)
            .fold(0.0, |sum, price| sum + price)
    }
}

/// As [`crate::plan()`], but a panic only leaves the pods unplaced, with a reason that says so.
pub(crate) fn plan_or_unplaced(snapshot: &Snapshot, options: &Options) -> Plan {
    catch_unwind(AssertUnwindSafe(|| crate::plan(snapshot, options))).unwrap_or_else(|_| {
        let reason = "the planner panicked, which is a bug".to_owned();
        Plan {
            unplaced: vec![Unplaced { pods: snapshot.pending.clone(), cause: WaitReason::Bug, reason }],
            ..Plan::default()
        }
    })
}
