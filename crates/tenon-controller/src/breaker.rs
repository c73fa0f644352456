//! Stops the removal of unhealthy nodes while there are many of them.

use std::sync::Arc;

use tenon_state::{Index, NodeInfo};

/// As in Karpenter. Beyond it, the cause is unlikely to lie in the nodes.
const MOST_UNHEALTHY_PERCENT: usize = 20;

/// Counts the nodes of a pool or, without one, of the cluster.
pub fn too_many_unhealthy(
    index: &Index,
    pool: Option<&str>,
    is_unhealthy: impl Fn(&NodeInfo) -> bool,
) -> Option<String> {
    let is_peer = |node: &&Arc<NodeInfo>| {
        pool.is_none() || index.claim_of(node).is_some_and(|claim| claim.pool() == pool)
    };
    let peers: Vec<_> = index.nodes().filter(is_peer).collect();
    let unhealthy = peers.iter().filter(|node| is_unhealthy(node)).count();
    let scope = pool.map_or_else(|| "the cluster".to_owned(), |pool| format!("NodePool {pool}"));
    (unhealthy > (peers.len() * MOST_UNHEALTHY_PERCENT).div_ceil(100))
        .then(|| format!("over {MOST_UNHEALTHY_PERCENT}% of the nodes of {scope} are unhealthy"))
}
