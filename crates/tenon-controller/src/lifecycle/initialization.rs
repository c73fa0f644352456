//! Waits until a registered node can run the pods it was bought for.

use std::sync::Arc;

use tenon_api::{
    Condition, NodeClaim, Resources, Status,
    names::{
        condition::{INITIALIZED, REGISTERED},
        label,
    },
};

use super::Deadline;
use crate::{Context, Result, brake, index::NodeInfo, queue::Requeue};

pub async fn initialize(context: &Context, claim: &NodeClaim) -> Result<Requeue> {
    let node = context.index().node_of(claim).cloned();
    let obstacle = match &node {
        Some(node) => obstacle(claim, node),
        None => Some(("NodeNotFound", "the Node no longer exists".to_owned())),
    };
    if let Some((reason, message)) = obstacle {
        context
            .set_claim_condition(claim, Condition::new(INITIALIZED, Status::Unknown, reason, &message))
            .await?;
        let (since, allowed) =
            (claim.conditions().true_since(REGISTERED), context.settings.initialization_timeout);
        return Deadline { since, allowed, reason: "InitializationFailed" }
            .enforce(context, claim, &message)
            .await;
    }
    if let Some(node) = node {
        let mark = |node: &mut NodeInfo| {
            drop(Arc::make_mut(&mut node.labels).insert(label::INITIALIZED.into(), "true".into()))
        };
        context.edit_node(&node.name, mark).await?;
        brake::record_success(context, claim).await?;
        context
            .set_claim_condition(
                claim,
                Condition::met(INITIALIZED, format!("Node {} is ready for pods", node.name)),
            )
            .await?;
    }
    Ok(None)
}

/// The reason and message of what the node still lacks.
fn obstacle(claim: &NodeClaim, node: &NodeInfo) -> Option<(&'static str, String)> {
    if !node.is_ready() {
        return Some(("NodeNotReady", "the Node is not Ready".to_owned()));
    }
    let startup_taints = claim.spec.node.startup_taints();
    if let Some(taint) =
        node.taints.iter().find(|taint| startup_taints.iter().any(|own| own.same_slot(taint)))
    {
        return Some(("StartupTaintsExist", format!("the startup taint {taint} is still there")));
    }
    if let Some(taint) = node.taints.iter().find(|taint| taint.is_ephemeral()) {
        return Some(("KnownEphemeralTaintsExist", format!("the taint {taint} is still there")));
    }
    let requests = Resources::from(&claim.spec.resources.as_ref()?.requests);
    let (missing, _) = requests.iter().find(|(name, _)| node.allocatable.get(name) == 0)?;
    Some(("ResourceNotRegistered", format!("the Node does not advertise {missing}")))
}
