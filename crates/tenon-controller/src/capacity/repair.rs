//! Removes nodes that stay unhealthy, unless so many are that the cause must lie elsewhere.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tenon_api::{NodeClaim, names::annotation, text};
use tenon_cloud::{RepairPolicy, Write};

use crate::{
    Context, Result, brake, clock,
    events::{Event, Subject},
    index::NodeInfo,
    queue::{Queue, Requeue},
    watch,
};

const AT_ONCE: usize = 8;
const MOST_UNHEALTHY_PERCENT: usize = 20;
const HELD_RECHECK: Duration = Duration::from_secs(10);
const HELD_REPEAT: Duration = Duration::from_secs(15 * 60);

pub async fn run(context: Arc<Context>) {
    Queue::of_claims(&context)
        .run(&context, "repair", AT_ONCE, |name| reconcile(context.clone(), name))
        .await;
}

/// The policy that the node breaks soonest, and when. A condition without a time is never due.
fn ailment<'a>(policies: &'a [RepairPolicy], node: &NodeInfo) -> Option<(&'a RepairPolicy, Timestamp)> {
    let due = |policy: &'a RepairPolicy| {
        let found =
            node.conditions.iter().find(|c| c.kind == policy.condition && c.status == policy.status)?;
        Some((policy, found.since.map_or(Timestamp::MAX, |since| clock::after(since, policy.toleration))))
    };
    policies.iter().filter_map(due).min_by_key(|(_, due)| *due)
}

async fn reconcile(context: Arc<Context>, name: String) -> Result<Requeue> {
    let Some(claim) = context.claim(&name).filter(|claim| claim.node_name().is_some()) else {
        return Ok(None);
    };
    let (policies, node) = (context.cloud.repair_policies(), context.index().node_of(&claim).cloned());
    let Some((node, (policy, due))) = node.as_ref().and_then(|node| Some((node, ailment(&policies, node)?)))
    else {
        return Ok(None);
    };
    if let Some(wait) = clock::until(due) {
        return Ok(Some(wait));
    }
    let is_overdue = claim.termination_deadline().is_some_and(|deadline| clock::until(deadline).is_none());
    if claim.deleted_at().is_some() && is_overdue {
        return Ok(None);
    }
    let tell = |reason, message: String| {
        for subject in [node.reference(), claim.reference()] {
            context.events.publish(Event::warning(&subject, reason, &message).every(HELD_REPEAT));
        }
    };
    if let Some(outbreak) = outbreak(&context, &policies, &claim) {
        tell("NodeRepairBlocked", format!("The node is not repaired: {outbreak}"));
        return Ok(Some(HELD_RECHECK));
    }
    context.gate.check(Write::Removal)?;
    // Deletion goes first: a deadline left on a claim that then recovers would cut a later drain short.
    if claim.deleted_at().is_none() {
        // A watch that lags may not have shown the node recover.
        watch::read_one::<Node>(&context, &node.name).await?;
        if context.index().node(&node.name).is_none_or(|latest| latest.conditions != node.conditions) {
            return Ok(Some(Duration::ZERO));
        }
        let failed_at = due.checked_sub(policy.toleration).unwrap_or(due);
        brake::record_loss(
            &context,
            &claim,
            failed_at,
            &format!("Node {} had {}={}", node.name, policy.condition, policy.status),
        )
        .await?;
        if let Some(wait) = brake::remove(&context, &claim, "Unhealthy").await? {
            return Ok(Some(wait));
        }
    }
    context.end_drain_at(&name, tenon_runtime::now()).await?;
    let RepairPolicy { condition, status, toleration } = policy;
    let lasting =
        if toleration.is_zero() { "".into() } else { format!(" for {}", text::duration(*toleration)) };
    tell("NodeRepairing", format!("Removing the node, which has had {condition}={status}{lasting}"));
    Ok(None)
}

/// Says so if too many nodes of the claim's pool, or of the cluster if it has none, are unhealthy.
fn outbreak(context: &Context, policies: &[RepairPolicy], claim: &NodeClaim) -> Option<String> {
    let index = context.index();
    let is_peer = |node: &&Arc<NodeInfo>| {
        claim.pool().is_none() || index.claim_of(node).is_some_and(|other| other.pool() == claim.pool())
    };
    let peers: Vec<_> = index.nodes().filter(is_peer).collect();
    let unhealthy = peers.iter().filter(|node| ailment(policies, node).is_some()).count();
    let scope = claim.pool().map_or_else(|| "the cluster".to_owned(), |pool| format!("NodePool {pool}"));
    (unhealthy > (peers.len() * MOST_UNHEALTHY_PERCENT).div_ceil(100))
        .then(|| format!("over {MOST_UNHEALTHY_PERCENT}% of the nodes of {scope} are unhealthy"))
}

impl Context {
    /// Makes a claim's drain delete its pods by `deadline`, unless it has an earlier one.
    pub(crate) async fn end_drain_at(&self, claim: &str, deadline: Timestamp) -> Result<()> {
        let deadline = Timestamp::from_second(deadline.as_second()).unwrap_or(deadline);
        let stamp = |claim: &mut NodeClaim| {
            let deadline = claim.termination_deadline().map_or(deadline, |known| known.min(deadline));
            let annotations = claim.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::TERMINATION_TIMESTAMP.to_owned(), deadline.to_string());
        };
        self.edit_claim(claim, stamp).await.map(drop)
    }
}
