//! The flags that say which cluster a read-only command reports on, and at which prices.

use std::path::PathBuf;

use tenon_api::validation::is_label_value;
use tenon_azure_report::OfflineAzure;
use tenon_report::{PriceRequest, cluster::CatalogSource, output};

use crate::connection::Connection;

pub type Cluster = tenon_report::cluster::Cluster<OfflineAzure>;

/// A live cluster, or a dump of one.
#[derive(clap::Args)]
pub struct Source {
    #[command(flatten)]
    pub connection: Connection,
    /// Read the output of `kubectl get -o yaml` or `-o json` in place of a live cluster
    #[arg(long, value_name = "PATH", conflicts_with_all = ["kubeconfig", "context"], help_heading = "Cluster")]
    pub dump: Vec<PathBuf>,
}

impl Source {
    pub async fn load(&self) -> anyhow::Result<Cluster> {
        match self.dump.as_slice() {
            [] => Cluster::live(&self.connection.client().await?, output::warn).await,
            paths => Cluster::from_files(paths, "default", output::warn),
        }
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Sizes and prices")]
pub struct SizeArgs {
    /// Take sizes and prices from this file, in the format of `tenon catalog -o json`
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// The region [default: that of the nodes or the pools, else eastus]
    #[arg(long, value_name = "REGION", conflicts_with = "catalog", value_parser = region)]
    location: Option<String>,
    /// Read the region's prices from Azure's public price list, and keep them for a day
    #[arg(long, conflicts_with = "catalog")]
    retail_prices: bool,
    /// Where that price list is
    #[arg(long, value_name = "URL", env = "AZURE_PRICES_ENDPOINT", default_value = tenon_azure::retail::PUBLIC_ENDPOINT)]
    prices_endpoint: String,
    /// The CA certificates to trust for it, in place of the system's
    #[arg(long, value_name = "FILE", env = "AZURE_CA_BUNDLE")]
    prices_ca_bundle: Option<PathBuf>,
}

impl SizeArgs {
    pub fn source(&self) -> CatalogSource {
        match &self.catalog {
            Some(path) => CatalogSource::File(path.clone()),
            None => {
                let (endpoint, ca_bundle) = (self.prices_endpoint.clone(), self.prices_ca_bundle.clone());
                let retail = self.retail_prices.then(|| PriceRequest {
                    endpoint,
                    ca_bundle,
                    cache: cache().join("tenon/prices"),
                });
                CatalogSource::Builtin { region: self.location.clone(), retail }
            }
        }
    }
}

fn cache() -> PathBuf {
    let of_user = || Some(std::env::home_dir()?.join(".cache"));
    std::env::var_os("XDG_CACHE_HOME")
        .filter(|it| !it.is_empty())
        .map(PathBuf::from)
        .or_else(of_user)
        .unwrap_or_default()
}

pub fn region(text: &str) -> Result<String, &'static str> {
    let name = text.replace(' ', "").to_lowercase();
    if name.is_empty() || !is_label_value(&name) { Err("not a region, such as westeurope") } else { Ok(name) }
}
