//! The class controller's writes to an AzureNodeClass. Each applies only to the version that it was decided on.

use kube::{
    ResourceExt,
    api::{ListParams, Patch},
    core::DeserializeGuard,
};
use serde_json::{Value, json};
use tenon_api::NodeClaim;
use tenon_runtime::{Client, Result, Write, WriteIntent};

use super::{AzureNodeClass, AzureNodeClassStatus, CLASS_KIND, FINALIZER, HASH_VERSION, annotation};

/// Small, since the search ends at the first claim of the class, and is repeated until there is none.
const CLAIMS_PER_PAGE: u32 = 50;

pub(super) async fn set_finalizer_and_hash(
    client: &Client,
    class: &AzureNodeClass,
    hash: Option<String>,
) -> Result<()> {
    let finalizers: Vec<_> = other_finalizers(class).chain([FINALIZER]).collect();
    let annotations = json!({annotation::HASH: hash, annotation::HASH_VERSION: HASH_VERSION});
    patch(client, class, json!({"metadata": {"finalizers": finalizers, "annotations": annotations}}))
        .await
        .map(drop)
}

pub(super) async fn set_status(
    client: &Client,
    class: &AzureNodeClass,
    status: &AzureNodeClassStatus,
) -> Result<Option<AzureNodeClass>> {
    let mut change = json!({"status": status});
    // An empty list is not serialized, and a merge patch removes a field only if it is null.
    for list in ["tagKeys", "imageVersions", "capacityReservations"] {
        if change["status"].get(list).is_none() {
            change["status"][list] = Value::Null;
        }
    }
    patch(client, class, change).await
}

pub(super) async fn remove_finalizer_if_unused(client: &Client, class: &AzureNodeClass) -> Result<()> {
    if has_claims(client, &class.name_any()).await? {
        return Ok(());
    }
    let finalizers: Vec<_> = other_finalizers(class).collect();
    patch(client, class, json!({"metadata": {"finalizers": finalizers}})).await.map(drop)
}

fn other_finalizers(class: &AzureNodeClass) -> impl Iterator<Item = &str> {
    class.finalizers().iter().map(String::as_str).filter(|finalizer| *finalizer != FINALIZER)
}

async fn patch(client: &Client, class: &AzureNodeClass, mut change: Value) -> Result<Option<AzureNodeClass>> {
    let (api, name, version) =
        (client.all::<AzureNodeClass>(), class.name_any(), &class.metadata.resource_version);
    change["metadata"]["resourceVersion"] = json!(version);
    let is_status = change.get("status").is_some();
    let intent = WriteIntent::repeated(Write::Upkeep, (CLASS_KIND.kind, &name, version, is_status));
    let change = Patch::Merge(change);
    let outcome = if is_status {
        api.patch_status(intent, &name, &change).await
    } else {
        api.patch(intent, &name, &change).await
    };
    match outcome {
        // The watch is about to deliver the newer class, or its deletion.
        Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(None),
        other => other.map(Some),
    }
}

/// One for each claim of the class. That of a claim without a VM is empty.
pub(super) async fn images_of_claims(client: &Client, name: &str) -> Result<Vec<String>> {
    let (mut images, class) = (Vec::new(), CLASS_KIND.named(name));
    let collect = |claim: DeserializeGuard<NodeClaim>| {
        let own = claim.0.ok().filter(|claim| *claim.class() == class && !claim.is_image_canary());
        images.extend(own.map(|claim| claim.image_id().unwrap_or_default().to_owned()));
    };
    client.all().for_each(collect).await.map(|()| images)
}

async fn has_claims(client: &Client, name: &str) -> Result<bool> {
    let (api, class) = (client.all::<DeserializeGuard<NodeClaim>>(), CLASS_KIND.named(name));
    let uses_class = |claim: &DeserializeGuard<NodeClaim>| match &claim.0 {
        Ok(claim) => *claim.class() == class,
        Err(_) => claim.labels().get(&class.label_key()) == Some(&class.name),
    };
    let mut params = ListParams::default().limit(CLAIMS_PER_PAGE);
    loop {
        let page = api.list(&params).await?;
        if page.items.iter().any(uses_class) {
            return Ok(true);
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(false);
        }
    }
}
