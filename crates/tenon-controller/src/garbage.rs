//! Releases claims whose machine or Node is gone, and sweeps cloud resources that no claim names.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use parking_lot::Mutex;
use tenon_cloud::{CloudError, InstanceState, Write};
use tokio::time::Instant;

use crate::{
    Context, Result,
    queue::{Queue, Requeue},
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
        context.delete_claim(claim).await?;
        context.metrics.claim_disrupted(claim, "GarbageCollected");
    }
    asked.lock().insert(name, Instant::now());
    Ok(Some(interval))
}

async fn sweep(context: &Context) {
    loop {
        while context.gate.check(Write::Removal).is_err() {
            tokio::time::sleep(PAUSE_POLL).await;
        }
        let claimed = context.index().claimed();
        match context.metered("garbage", "Sweep", context.cloud.sweep(&claimed)).await {
            Ok(deleted) => deleted.iter().for_each(|resource| tracing::info!(resource, "swept an orphan")),
            Err(CloudError::Blocked(_)) => {}
            Err(error) => tracing::warn!(%error, "cannot sweep orphans"),
        }
        tokio::time::sleep(context.settings.garbage_collection_interval).await;
    }
}
