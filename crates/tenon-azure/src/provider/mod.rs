//! Azure behind the traits of `tenon_cloud`, one file for each.

mod classes;
mod machines;
mod market;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use prometheus_client::registry::Registry;
use tenon_runtime::{Client, ReconcileErrors};
use tokio::sync::watch;

use self::{classes::AzureClasses, machines::AzureMachines, market::AzureMarket};
use crate::{
    arm::{Arm, Transport, network},
    bootstrap::Tokens,
    catalog::LiveCatalog,
    class::{ClassCache, ClassController, Resolver},
    instance::{BackendPoolCache, Inventory, Launcher, Owner},
    metrics::Metrics,
    options::{Options, SetupError},
};

/// Reads the cluster's identity, and does not contact Azure, so that an outage there does not stop Tenon from
/// starting. Writes to Azure pass the same gate as those of `client`.
pub async fn provider(
    client: Client,
    options: Options,
    registry: &mut Registry,
    errors: ReconcileErrors,
) -> Result<tenon_cloud::Cloud, SetupError> {
    provider_with_transport(network(&options)?, client, options, registry, errors).await
}

/// As [`provider`], with every request to Azure sent through `transport`.
pub async fn provider_with_transport(
    transport: Arc<dyn Transport>,
    client: Client,
    options: Options,
    registry: &mut Registry,
    errors: ReconcileErrors,
) -> Result<tenon_cloud::Cloud, SetupError> {
    let options = Arc::new(options);
    let metrics = Metrics::new(registry);
    let arm = Arc::new(Arm::new(options.clone(), transport, client.gate().clone(), metrics.clone())?);
    let inventory = Arc::new(Inventory::new(arm.clone(), this_cluster(&client).await?, options.orphan_grace));
    let (changed, changes) = watch::channel(());
    let classes = Arc::new(ClassCache::new(changed.clone()));
    let catalog = Arc::new(LiveCatalog::new(arm.clone(), options.clone(), metrics, changed));
    let launcher = Launcher {
        catalog: catalog.clone(),
        tokens: Tokens::new(&client, options.bootstrap_token_ttl),
        backend_pools: BackendPoolCache::new(options.node_class_refresh),
        inventory: inventory.clone(),
        arm: arm.clone(),
        client: client.clone(),
        options: options.clone(),
    };
    let controller = ClassController::new(Resolver { arm, client, options }, classes.clone(), inventory);
    Ok(tenon_cloud::Cloud {
        name: "azure",
        classes: Arc::new(AzureClasses { cache: classes.clone(), controller, errors }),
        market: Arc::new(AzureMarket { classes: classes.clone(), catalog }),
        machines: Arc::new(AzureMachines { classes, launcher }),
        changes,
    })
}

async fn this_cluster(client: &Client) -> Result<Owner, SetupError> {
    let namespace = client.all::<Namespace>().get("kube-system").await.map_err(crate::api_cause);
    let uid = namespace.and_then(|namespace| namespace.metadata.uid.ok_or("it has none".into()));
    uid.map(Owner).map_err(SetupError::ClusterId)
}
