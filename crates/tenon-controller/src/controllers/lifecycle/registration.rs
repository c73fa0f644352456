//! What a Node takes over from its claim when it joins.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use tenon_api::{
    Labels, NodeClaim, Taint,
    names::{label, taint},
};
use tenon_state::NodeInfo;

use crate::writer::add_finalizer;

/// All but Tenon's records, which belong to the claim alone.
pub fn node_annotations(claim: &NodeClaim) -> Labels {
    let mut annotations = claim.metadata.annotations.clone().unwrap_or_default();
    annotations.retain(|key, _| !key.starts_with("tenon.dev/") && !key.starts_with("kubectl.kubernetes.io/"));
    annotations
}

/// All of this is one write, so that the node is never open to pods without its labels, taints and reservation.
pub fn sync_node(claim: &NodeClaim, node: &mut NodeInfo) {
    let spec = &claim.spec.node;
    let syncs_taints = node.label(label::DO_NOT_SYNC_TAINTS) != Some("true");
    let declared = spec.taints().iter().chain(spec.startup_taints()).filter(|_| syncs_taints).cloned();
    for taint in declared.chain(claim.plan().wants_taint().then(|| Taint::reserved(claim.uid()))) {
        if !node.taints.iter().any(|known| known.same_slot(&taint)) {
            node.taints.push(taint);
        }
    }
    node.taints.retain(|taint| taint.key != taint::UNREGISTERED);

    let labels = Arc::make_mut(&mut node.labels);
    labels.extend(claim.metadata.labels.clone().unwrap_or_default());
    labels.insert(label::REGISTERED.to_owned(), "true".to_owned());
    // The planner takes the beta labels for aliases, so the node must have them. Not every cluster sets them itself.
    for (alias, key) in label::ALIASES.into_iter().filter(|(alias, _)| alias.contains("beta.kubernetes.io/"))
    {
        if let Some(value) = labels.get(key).cloned() {
            labels.entry(alias.to_owned()).or_insert(value);
        }
    }
    add_finalizer(&mut node.finalizers);
    if !node.owners.iter().any(|owner| owner.uid == claim.uid()) {
        node.owners.extend(
            claim.owner_ref(&()).map(|owner| OwnerReference { block_owner_deletion: Some(true), ..owner }),
        );
    }
}
