//! The provider's flags. Each has a variable: its name in upper snake case.

use std::{path::PathBuf, time::Duration};

use clap::{Args, FromArgMatches, ValueEnum};
use url::Url;

#[derive(Args, Clone, Debug)]
#[group(id = "azure")]
#[command(next_help_heading = "Azure")]
pub struct Options {
    /// The subscription that holds the nodes
    #[arg(long = "azure-subscription-id", env = "AZURE_SUBSCRIPTION_ID", value_name = "ID")]
    pub subscription_id: Option<String>,

    /// The resource group for VMs; on AKS, the node resource group
    #[arg(long = "azure-resource-group", env = "AZURE_RESOURCE_GROUP", value_name = "NAME")]
    pub resource_group: Option<String>,

    /// The region, such as eastus
    #[arg(long = "azure-location", env = "AZURE_LOCATION", value_name = "REGION")]
    pub location: Option<String>,

    /// The subnet for node classes that name none
    #[arg(long = "azure-subnet-id", env = "AZURE_SUBNET_ID", value_name = "ID")]
    pub subnet_id: Option<String>,

    /// The Azure cloud
    #[arg(long = "azure-cloud", env = "AZURE_CLOUD", default_value = "public")]
    pub cloud: AzureCloud,

    /// How to authenticate; there is no default, and no fallback to another kind
    #[arg(long = "azure-credential", env = "AZURE_CREDENTIAL", value_name = "KIND")]
    pub credential: Option<CredentialKind>,

    /// The identity's tenant
    #[arg(long = "azure-tenant-id", env = "AZURE_TENANT_ID", value_name = "ID")]
    pub tenant_id: Option<String>,

    /// The identity's client ID
    #[arg(long = "azure-client-id", env = "AZURE_CLIENT_ID", value_name = "ID")]
    pub client_id: Option<String>,

    /// The projected token for workload-identity, read again as it rotates
    #[arg(long = "azure-federated-token-file", env = "AZURE_FEDERATED_TOKEN_FILE", value_name = "FILE")]
    pub federated_token_file: Option<PathBuf>,

    /// The secret for client-secret, in place of the variable AZURE_CLIENT_SECRET
    #[arg(long = "azure-client-secret-file", env = "AZURE_CLIENT_SECRET_FILE", value_name = "FILE")]
    pub client_secret_file: Option<PathBuf>,

    /// Overrides the cloud's token authority
    #[arg(long = "azure-authority-host", env = "AZURE_AUTHORITY_HOST", value_name = "URL")]
    pub authority_host: Option<Url>,

    /// Overrides the cloud's Resource Manager
    #[arg(
        long = "azure-resource-manager-endpoint",
        env = "AZURE_RESOURCE_MANAGER_ENDPOINT",
        value_name = "URL"
    )]
    pub resource_manager_endpoint: Option<Url>,

    /// Overrides the retail price list, which only the public cloud has
    #[arg(long = "azure-prices-endpoint", env = "AZURE_PRICES_ENDPOINT", value_name = "URL")]
    pub prices_endpoint: Option<Url>,

    /// PEM certificates to trust for Azure's endpoints, in place of the system's
    #[arg(long = "azure-ca-bundle", env = "AZURE_CA_BUNDLE", value_name = "FILE")]
    pub ca_bundle: Option<PathBuf>,

    /// The fraction of Azure's request limits that Tenon may use
    #[arg(long = "azure-request-share", env = "AZURE_REQUEST_SHARE", default_value = "0.9", value_parser = share, value_name = "FRACTION")]
    pub request_share: f64,

    /// The time allowed for one HTTP request
    #[arg(long = "azure-request-timeout", env = "AZURE_REQUEST_TIMEOUT", default_value = "30s", value_parser = duration, value_name = "DURATION")]
    pub request_timeout: Duration,

    /// The time allowed for a long-running operation, such as creating a VM or running its bootstrap
    #[arg(long = "azure-operation-timeout", env = "AZURE_OPERATION_TIMEOUT", default_value = "20m", value_parser = duration, value_name = "DURATION")]
    pub operation_timeout: Duration,

    /// The longest pause between polls of an operation, while Azure's rate limit has reads to spare
    #[arg(long = "azure-poll-interval", env = "AZURE_POLL_INTERVAL", default_value = "5s", value_parser = duration, value_name = "DURATION")]
    pub poll_interval: Duration,

    /// How often to list VM sizes
    #[arg(long, env = "CATALOG_REFRESH", default_value = "5m", value_parser = duration, value_name = "DURATION")]
    pub catalog_refresh: Duration,

    /// How often to read prices
    #[arg(long, env = "PRICE_REFRESH", default_value = "12h", value_parser = duration, value_name = "DURATION")]
    pub price_refresh: Duration,

    /// How often to read vCPU quota
    #[arg(long, env = "QUOTA_REFRESH", default_value = "1m", value_parser = duration, value_name = "DURATION")]
    pub quota_refresh: Duration,

    /// How often to check each node class's images, subnet, version and tags
    #[arg(long, env = "NODE_CLASS_REFRESH", default_value = "5m", value_parser = duration, value_name = "DURATION")]
    pub node_class_refresh: Duration,

    /// How long to avoid an offering that Azure has no capacity or no quota at all for
    #[arg(long, env = "UNAVAILABLE_CAPACITY_TTL", default_value = "1h", value_parser = duration, value_name = "DURATION")]
    pub unavailable_capacity_ttl: Duration,

    /// How long to avoid a size whose family's quota is used up
    #[arg(long, env = "UNAVAILABLE_QUOTA_TTL", default_value = "10m", value_parser = duration, value_name = "DURATION")]
    pub unavailable_quota_ttl: Duration,

    /// How long to avoid an on-demand size that the subscription may not use
    #[arg(long, env = "UNAVAILABLE_SIZE_TTL", default_value = "23h", value_parser = duration, value_name = "DURATION")]
    pub unavailable_size_ttl: Duration,

    /// How long a VM, NIC or OS disk of this cluster may go without a claim before it is deleted
    #[arg(long, env = "ORPHAN_GRACE", default_value = "5m", value_parser = duration, value_name = "DURATION")]
    pub orphan_grace: Duration,

    /// With the NodeRepair gate, how long a node may be NotReady before it is removed
    #[arg(long, env = "NODE_REPAIR_TOLERATION", default_value = "10m", value_parser = duration, value_name = "DURATION")]
    pub node_repair_toleration: Duration,

    /// The lifetime of a node's bootstrap token, should it never join
    #[arg(long, env = "BOOTSTRAP_TOKEN_TTL", default_value = "30m", value_parser = duration, value_name = "DURATION")]
    pub bootstrap_token_ttl: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum AzureCloud {
    Public,
    UsGovernment,
    China,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum CredentialKind {
    WorkloadIdentity,
    ManagedIdentity,
    ClientSecret,
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("set --azure-{0} or AZURE_{var}", var = .0.to_uppercase().replace('-', "_"))]
    Missing(&'static str),
    #[error("--azure-{0} {1}")]
    Invalid(&'static str, String),
    #[error("cannot read {0}: {1}")]
    File(PathBuf, std::io::Error),
    #[error("cannot set up the Azure credential: {0}")]
    Credential(String),
    #[error("cannot set up the HTTP client: {0}")]
    Http(String),
    #[error("cannot read the namespace kube-system, whose UID identifies the cluster: {0}")]
    ClusterId(String),
}

impl Options {
    /// Options from these flags alone, whatever the environment holds.
    pub fn from_flags(flags: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, clap::Error> {
        let command = Self::augment_args(clap::Command::new("tenon"))
            .mut_args(|arg| arg.env(None))
            .no_binary_name(true)
            .args_override_self(true);
        Self::from_arg_matches(
            &command.try_get_matches_from(flags.into_iter().map(|f| f.as_ref().to_owned()))?,
        )
    }

    pub(crate) fn resource_manager(&self) -> Url {
        self.resource_manager_endpoint.clone().unwrap_or_else(|| {
            fixed(match self.cloud {
                AzureCloud::Public => "https://management.azure.com",
                AzureCloud::UsGovernment => "https://management.usgovcloudapi.net",
                AzureCloud::China => "https://management.chinacloudapi.cn",
            })
        })
    }

    pub(crate) fn authority_host(&self) -> Url {
        self.authority_host.clone().unwrap_or_else(|| {
            fixed(match self.cloud {
                AzureCloud::Public => "https://login.microsoftonline.com",
                AzureCloud::UsGovernment => "https://login.microsoftonline.us",
                AzureCloud::China => "https://login.chinacloudapi.cn",
            })
        })
    }

    pub(crate) fn prices(&self) -> Option<Url> {
        let public = || (self.cloud == AzureCloud::Public).then(|| fixed(crate::retail::PUBLIC_ENDPOINT));
        self.prices_endpoint.clone().or_else(public)
    }
}

fn fixed(url: &'static str) -> Url {
    Url::parse(url).expect("the built-in endpoints are URLs")
}

pub(crate) fn required<T: Clone>(value: &Option<T>, flag: &'static str) -> Result<T, SetupError> {
    value.clone().ok_or(SetupError::Missing(flag))
}

fn duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let length = tenon_api::parse_duration(text).map_err(|error| error.to_string())?;
    if length.is_zero() || length > YEAR {
        return Err("must be longer than zero and at most a year".into());
    }
    Ok(length)
}

fn share(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.01..=1000.0).contains(share));
    share.ok_or_else(|| "expected a number from 0.01 to 1000".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_and_shares_that_would_spin_or_stall_are_refused() {
        for flag in [
            "--catalog-refresh=0s",
            "--catalog-refresh=-1m",
            "--quota-refresh=soon",
            "--azure-request-share=0",
        ] {
            assert!(Options::from_flags([flag]).is_err(), "{flag}");
        }
        let options = Options::from_flags(["--catalog-refresh=1m30s"]).unwrap();
        assert_eq!(options.catalog_refresh, Duration::from_secs(90));
    }

    #[test]
    fn only_the_public_cloud_has_a_price_list() {
        assert!(Options::from_flags(["--azure-cloud=public"]).unwrap().prices().is_some());
        assert!(Options::from_flags(["--azure-cloud=china"]).unwrap().prices().is_none());
    }
}
