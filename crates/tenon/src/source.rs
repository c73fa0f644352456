//! The flags that say which cluster a read-only command reports on, and at which prices.

use std::path::PathBuf;

use tenon_api::validation::is_label_value;
use tenon_azure_report::OfflineAzure;
use tenon_report::{cluster::CatalogSource, output};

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
    /// The region that names the built-in table's zones [default: that of the nodes, else eastus]
    #[arg(long, value_name = "REGION", conflicts_with = "catalog", value_parser = region)]
    location: Option<String>,
}

impl SizeArgs {
    pub fn source(&self) -> CatalogSource {
        match &self.catalog {
            Some(path) => CatalogSource::File(path.clone()),
            None => CatalogSource::Builtin { region: self.location.clone() },
        }
    }
}

fn region(text: &str) -> Result<String, &'static str> {
    let name = text.replace(' ', "").to_lowercase();
    if name.is_empty() || !is_label_value(&name) { Err("not a region, such as westeurope") } else { Ok(name) }
}
