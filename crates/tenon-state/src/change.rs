//! What the index reports about its updates.

use std::sync::Arc;

use jiff::Timestamp;
use tenon_api::NodePool;

use crate::node::NodeInfo;

/// What an update touched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The claim, its Node, or a pod on that Node.
    Claim(String),
    /// A Node that no claim names.
    Node(String),
    /// The pool, or one of its claims.
    Pool(String),
    /// The pool's spec or hash version. Comes with a `Pool`.
    PoolSpec(String),
    /// A pod began to wait for a node.
    NewPending,
    /// Any other change to a pod that is not bound.
    Unbound,
    DaemonSets,
    /// A CapacityBuffer's spec.
    Buffer(String),
    /// Volumes, namespaces, budgets, policies or commitments.
    Other,
}

/// A change that metrics count.
#[derive(Debug)]
pub enum Transition {
    PoolRemoved(Arc<NodePool>),
    NodeConditions { old: Arc<NodeInfo>, new: Arc<NodeInfo> },
    PodStarted { created_at: Timestamp },
}
