//! Adopts the Node that a claim's machine has joined as.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use tenon_api::{
    Condition, Labels, NodeClaim, Status, Taint,
    names::{condition::REGISTERED, label, taint},
    text,
};

use super::{Deadline, step_began};
use crate::{
    Context, Result,
    api::{add_finalizer, set_condition},
    index::NodeInfo,
    queue::Requeue,
};

pub async fn register(context: &Context, claim: &NodeClaim) -> Result<Requeue> {
    let nodes: Vec<_> = context.index().nodes_of(claim).cloned().collect();
    let waiting = match nodes.as_slice() {
        [node] if node.deleted_at.is_none() => return adopt(context, claim, node).await,
        [] | [_] => {
            Condition::new(REGISTERED, Status::Unknown, "NodeNotFound", "no Node has the VM's provider ID")
        }
        several => {
            let names = text::list(several.iter().map(|node| &node.name), 5);
            Condition::new(
                REGISTERED,
                Status::False,
                "MultipleNodesFound",
                format!("{names} have the VM's provider ID"),
            )
        }
    };
    context.set_claim_condition(claim, waiting.clone()).await?;
    let allowed = context.settings.registration_timeout;
    Deadline { since: step_began(claim), allowed, reason: "RegistrationFailed" }
        .enforce(context, claim, &waiting.message)
        .await
}

async fn adopt(context: &Context, claim: &NodeClaim, node: &NodeInfo) -> Result<Requeue> {
    if node.label(label::REGISTERED).is_none() || !node.has_finalizer() {
        if !node.has_taint(taint::UNREGISTERED) {
            let message = format!(
                "Node {} joined without the taint {}, so pods may be on it early",
                node.name,
                Taint::unregistered()
            );
            context.events.warning(claim, "UnregisteredTaintMissing", message);
        }
        let shared = claim.metadata.annotations.iter().flatten().filter(|(key, _)| is_for_node(key));
        let annotations: Labels = shared.map(|(key, value)| (key.clone(), value.clone())).collect();
        if !context.edit_node_and_annotate(&node.name, &annotations, |node| sync(claim, node)).await? {
            return Ok(None);
        }
        context.metrics.node_created(claim);
    }
    if let Err(error) = context.cloud.registered(claim).await {
        // What the join needed expires by itself, so this is no reason to keep pods waiting.
        tracing::warn!(claim = claim.name(), %error, "cannot clean up after the join");
    }
    context
        .edit_claim_status(claim.name(), |status| {
            status.node_name = Some(node.name.clone());
            set_condition(
                &mut status.conditions,
                claim,
                Condition::met(REGISTERED, format!("Node {} joined", node.name)),
            );
        })
        .await?;
    Ok(None)
}

/// Tenon's records belong to the claim alone.
fn is_for_node(annotation: &str) -> bool {
    !annotation.starts_with("tenon.dev/") && !annotation.starts_with("kubectl.kubernetes.io/")
}

/// One write, so that the node is never open to pods without its labels, taints and reservation.
fn sync(claim: &NodeClaim, node: &mut NodeInfo) {
    let spec = &claim.spec.node;
    let syncs_taints = node.label(label::DO_NOT_SYNC_TAINTS) != Some("true");
    let declared = spec.taints().iter().chain(spec.startup_taints()).filter(|_| syncs_taints).cloned();
    for taint in declared.chain(claim.plan().reserved.then(|| Taint::reserved(claim.uid()))) {
        if !node.taints.iter().any(|known| known.same_slot(&taint)) {
            node.taints.push(taint);
        }
    }
    node.taints.retain(|taint| taint.key != taint::UNREGISTERED);

    let labels = Arc::make_mut(&mut node.labels);
    labels.extend(claim.metadata.labels.clone().unwrap_or_default());
    labels.insert(label::REGISTERED.to_owned(), "true".to_owned());
    add_finalizer(&mut node.finalizers);
    if !node.owners.iter().any(|owner| owner.uid == claim.uid()) {
        node.owners.extend(
            claim.owner_ref(&()).map(|owner| OwnerReference { block_owner_deletion: Some(true), ..owner }),
        );
    }
}
