//! Joins the controller to Kubernetes and to Azure, for `tenon run` and `tenon uninstall`.

use prometheus_client::registry::Registry;
use tenon_controller::{Dependencies, Settings};
use tenon_runtime::{Client, ReconcileErrors, WriteGate};

/// A client that sends each request once. Every caller has its own back-off, and kube's retries would repeat a
/// refused eviction for minutes.
pub fn client_without_retries(mut config: kube::Config) -> kube::Result<kube::Client> {
    config.default_retry = false;
    kube::Client::try_from(config)
}

/// The write gate starts shut. Winning the Lease opens it.
pub async fn dependencies(
    kube: kube::Client,
    settings: Settings,
    planner: tenon_planner::Options,
    azure: tenon_azure::Options,
    registry: &mut Registry,
) -> anyhow::Result<Dependencies> {
    let client = Client::new(kube, WriteGate::default(), settings.client_limits());
    let errors = ReconcileErrors::new(registry);
    let cloud = tenon_azure::provider(client.clone(), azure, registry, errors.clone()).await?;
    Ok(Dependencies { settings, planner, client, cloud, errors })
}
