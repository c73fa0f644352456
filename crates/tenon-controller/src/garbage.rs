//! Releases claims whose machine or Node is gone, and removes the Nodes and cloud resources that no claim names.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use parking_lot::Mutex;
use tenon_api::NodeClaim;
use tenon_cloud::{CloudError, InstanceState, Write};
use tokio::time::Instant;

use crate::{
    Context, Result, brake,
    index::NodeInfo,
    queue::{Queue, Requeue},
    termination, watch,
};

const CLAIMS_AT_ONCE: usize = 8;
const PAUSE_POLL: Duration = Duration::from_secs(1);

/// When the cloud was last asked about each claim whose Node is not Ready.
type Asked = Arc<Mutex<HashMap<String, Instant>>>;

pub async fn run(context: Arc<Context>) {
    let (claims, asked) = (Queue::of_claims(&context), Asked::default());
    tokio::join!(
        claims.run(&context, "garbage-collection", CLAIMS_AT_ONCE, |name| collect(
            context.clone(),
            asked.clone(),
            name
        )),
        sweep(&context),
    );
}

/// A Ready Node has a machine, so a healthy cluster costs no request here.
async fn collect(context: Arc<Context>, asked: Asked, name: String) -> Result<Requeue> {
    let claim = context.claim(&name).filter(|claim| claim.deleted_at().is_none());
    let node = claim.as_ref().and_then(|claim| context.index().node_of(claim).cloned());
    let is_ready = node.as_ref().is_some_and(|node| node.is_ready());
    let Some((claim, node_name)) =
        claim.as_ref().filter(|_| !is_ready).and_then(|c| Some((c, c.node_name()?)))
    else {
        asked.lock().remove(&name);
        return Ok(None);
    };
    let interval = context.settings.garbage_collection_interval;
    if let Some(wait) = asked.lock().get(&name).and_then(|at| interval.checked_sub(at.elapsed())) {
        return Ok(Some(wait));
    }
    context.gate.check(Write::Removal)?;
    let cause = match context
        .metered("garbage", "Get", context.cloud.get(&name))
        .await?
        .map(|instance| instance.state)
    {
        None | Some(InstanceState::Deleting) => Some("The VM no longer exists"),
        Some(InstanceState::Stopped) => Some("The VM is deallocated"),
        Some(InstanceState::Alive) if node.is_some() => None,
        Some(InstanceState::Alive) => {
            // The index may lag, so only the API server can say that the Node is gone.
            let nodes = Api::<Node>::all(context.client.kube());
            context
                .client
                .read(nodes.get_metadata_opt(node_name))
                .await?
                .is_none()
                .then_some("The Node no longer exists")
        }
    };
    if let Some(cause) = cause {
        context.events.warning(claim, "InstanceGone", format!("{cause}, so the claim is released"));
        brake::record_loss(&context, claim, tenon_runtime::now(), cause).await?;
        context.delete_claim(claim).await?;
        context.metrics.claim_disrupted(claim, "GarbageCollected");
    }
    asked.lock().insert(name, Instant::now());
    Ok(Some(interval))
}

/// The Nodes of this provider's machines that have no claim, each with the name that its claim would have.
fn orphaned_nodes(context: &Context) -> Vec<(Arc<NodeInfo>, String)> {
    let (index, marker) = (context.index(), context.node_marker());
    let claimed = index.claimed().names;
    let unclaimed =
        index.nodes().filter(|node| node.label(&marker).is_some() && index.claim_of(node).is_none());
    let named = unclaimed
        .filter_map(|node| Some((node.clone(), context.cloud.claim_name(node.provider_id.as_ref()?)?)));
    // A long name is shortened in its machine's, so the claim's own name may be another.
    let is_claimed = |node: &NodeInfo| {
        claimed.iter().any(|claim| context.cloud.node_name(claim).as_ref() == Some(&node.name))
    };
    named.filter(|(node, claim)| !claimed.contains(claim) && !is_claimed(node)).collect()
}

/// Deleting the Node makes termination drain it.
async fn remove_orphaned_node(context: &Context, node: &NodeInfo, claim: &str) -> Result<()> {
    if node.deleted_at.is_none() && !watch::read_one::<NodeClaim>(context, claim).await? {
        context.events.warning(node, "Orphaned", "No NodeClaim has this Node, so it is drained and removed");
        termination::close(context, node).await?;
    }
    Ok(())
}

async fn sweep(context: &Context) {
    // By the Node's UID.
    let mut orphaned_since = HashMap::<String, Instant>::new();
    loop {
        while context.gate.check(Write::Removal).is_err() {
            tokio::time::sleep(PAUSE_POLL).await;
        }
        let (mut claimed, orphans) = (context.index().claimed(), orphaned_nodes(context));
        let since = |node: &NodeInfo| orphaned_since.get(&node.uid).copied().unwrap_or_else(Instant::now);
        orphaned_since = orphans.iter().map(|(node, _)| (node.uid.clone(), since(node))).collect();
        for (node, claim) in &orphans {
            // It may run pods, so its machine stays until it has been drained.
            claimed
                .provider_ids
                .extend(node.provider_id.iter().filter(|_| node.is_ready()).map(|id| id.to_lowercase()));
            if orphaned_since[&node.uid].elapsed() >= context.cloud.orphan_grace()
                && let Err(error) = remove_orphaned_node(context, node, claim).await
            {
                context.report("garbage-collection", Some(&node.name), &error);
            }
        }
        match context.metered("garbage", "Sweep", context.cloud.sweep(&claimed)).await {
            Ok(deleted) => deleted.iter().for_each(|resource| tracing::info!(resource, "swept an orphan")),
            Err(CloudError::Blocked(_)) => {}
            Err(error) => tracing::warn!(%error, "cannot sweep orphans"),
        }
        tokio::time::sleep(context.settings.garbage_collection_interval).await;
    }
}
