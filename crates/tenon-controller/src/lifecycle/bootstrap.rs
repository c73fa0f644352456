//! Watches a machine's join, so that a failure costs seconds and not the registration timeout.

use std::{sync::Arc, time::Duration};

use tenon_api::{NodeClaim, names::condition};
use tenon_cloud::CloudError;

use super::{give_up, live_claim};
use crate::{Context, Result, queue::Requeue};

const INDEX_POLL: Duration = Duration::from_millis(500);

/// The claim, while it has a machine and no Node. Once a Node has joined, no failure of the machine's
/// provisioning is a reason to delete it.
fn joining(context: &Context, name: &str) -> Option<Arc<NodeClaim>> {
    let claim = live_claim(context, name)?;
    let conditions = claim.conditions();
    let is_joining = conditions.is_true(condition::LAUNCHED) && !conditions.is_true(condition::REGISTERED);
    (is_joining && context.index().node_of(&claim).is_none()).then_some(claim)
}

async fn until_over(context: &Context, name: &str) {
    while joining(context, name).is_some() {
        tokio::time::sleep(INDEX_POLL).await;
    }
}

pub async fn reconcile(context: Arc<Context>, name: String) -> Result<Requeue> {
    let Some(claim) = joining(&context, &name) else { return Ok(None) };
    let outcome = tokio::select! {
        outcome = context.metered("lifecycle", "Bootstrap", context.cloud.bootstrap(&claim)) => outcome,
        () = until_over(&context, &name) => return Ok(None),
    };
    match outcome {
        Err(_) if joining(&context, &name).is_none() => Ok(None),
        Err(error @ (CloudError::BootstrapFailed { .. } | CloudError::Invalid(_))) => {
            give_up(&context, &claim, "BootstrapFailed", &format!("Deleting the VM: {error}")).await
        }
        Err(CloudError::Gone) => {
            give_up(&context, &claim, "InstanceGone", "The VM vanished before its node joined").await
        }
        Err(error) => Err(error.into()),
        Ok(()) => {
            until_over(&context, &name).await;
            Ok(None)
        }
    }
}
