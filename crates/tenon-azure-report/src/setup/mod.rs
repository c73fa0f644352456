//! `tenon setup aks`: the files that install Tenon on one cluster. Nothing is run, and nothing is contacted.

mod class;
mod folder;
mod script;
#[cfg(test)]
mod tests;

use std::path::Path;

use serde_json::json;
use tenon_azure::AzureCloud;
use tenon_report::output::{BOLD, PLAIN, Page};

use crate::aks::{CILIUM_TAINT, ManagedCluster};
pub use folder::Existing;
use folder::File;

const VALUES: &str = "values.yaml";
const CLASS: &str = "class.yaml";
const POOL: &str = "pool.yaml";
const SCRIPT: &str = "identity.sh";
/// The script writes it.
const IDENTITY_VALUES: &str = "identity-values.yaml";

pub struct Setup {
    files: [File; 4],
    namespace: String,
    has_oidc_issuer: bool,
    pub warnings: Vec<String>,
}

impl Setup {
    /// `namespace` is the one that the chart will be installed in.
    pub fn new(cluster: &ManagedCluster, namespace: &str) -> anyhow::Result<Self> {
        let mut warnings: Vec<_> = cluster.warnings.iter().map(ToString::to_string).collect();
        let has_oidc_issuer = cluster.oidc_issuer.is_some();
        if !has_oidc_issuer {
            warnings.push(format!(
                "oidcIssuerProfile: Tenon signs in through the cluster's OIDC issuer, which is off. `{SCRIPT} \
                 --enable-oidc-issuer` turns it on for good, and that restarts the API server"
            ));
        }
        let files = [
            File::text(VALUES, values(cluster)?),
            File::text(CLASS, class::render(cluster, &mut warnings)?),
            File::text(POOL, pool(cluster)),
            File::program(SCRIPT, script::render(cluster, namespace)?),
        ];
        Ok(Self { files, namespace: namespace.to_owned(), has_oidc_issuer, warnings })
    }

    pub fn write(&self, dir: &Path, existing: Existing) -> anyhow::Result<()> {
        folder::write(dir, &self.files, existing)
    }

    /// What was written to `dir`, and the commands that use it.
    pub fn instructions(&self, dir: &Path) -> anyhow::Result<Page> {
        // A leading ./ keeps a folder such as `-x` from being read as a flag.
        let dir = if dir.to_string_lossy().starts_with('-') { &Path::new(".").join(dir) } else { dir };
        let path = |name| shlex::try_quote(&dir.join(name).to_string_lossy()).map(String::from);
        let (values, class, pool, script) = (path(VALUES)?, path(CLASS)?, path(POOL)?, path(SCRIPT)?);
        let mut page = Page::default();
        let written = [
            format!("{values}: the chart's values"),
            format!("{class}: how VMs are built, and how they join"),
            format!("{pool}: which sizes Tenon may buy, and how many"),
            format!("{script}: az commands for Tenon's identity and its roles"),
        ];
        page.section(BOLD, "Wrote", written);
        let commands = [
            format!("{script}{}", if self.has_oidc_issuer { "" } else { " --enable-oidc-issuer" }),
            "kubectl apply --server-side -f crds/".to_owned(),
            format!("helm install tenon config/chart --namespace {} --create-namespace \\", self.namespace),
            format!("  -f {values} -f {} --set image.repository=\"$IMAGE\"", path(IDENTITY_VALUES)?),
            format!("kubectl apply -f {class} -f {pool}"),
        ];
        page.section(BOLD, "Read them, then run", commands);
        page.gap().line(
            PLAIN,
            "IMAGE is your build of Tenon. If Karpenter is installed, keep its CRDs. See docs/install.md.",
        );
        Ok(page)
    }
}

fn values(cluster: &ManagedCluster) -> anyhow::Result<String> {
    let cloud = match cluster.cloud {
        AzureCloud::Public => "public",
        AzureCloud::UsGovernment => "us-government",
        AzureCloud::China => "china",
    };
    let mut azure = json!({
        "cloud": cloud,
        "credential": "workload-identity",
        "location": cluster.location,
        "resourceGroup": cluster.node_resource_group,
        "subscriptionID": cluster.id.subscription,
        "tokenAudience": token_audience(cluster.cloud),
    });
    if let Some(tenant) = &cluster.tenant_id {
        azure["tenantID"] = json!(tenant);
    }
    if let Some(subnet) = &cluster.agent_pool.subnet {
        azure["subnetID"] = json!(subnet.text);
    }
    let yaml = serde_saphyr::to_string(&json!({"azure": azure}))?;
    Ok(format!("# Values for Tenon's chart. Give Helm {IDENTITY_VALUES} too, which {SCRIPT} writes.\n{yaml}"))
}

/// The audience that Microsoft Entra expects of a federated token.
fn token_audience(cloud: AzureCloud) -> &'static str {
    match cloud {
        AzureCloud::Public => "api://AzureADTokenExchange",
        AzureCloud::UsGovernment => "api://AzureADTokenExchangeUSGov",
        AzureCloud::China => "api://AzureADTokenExchangeChina",
    }
}

fn pool(cluster: &ManagedCluster) -> String {
    let mut yaml = include_str!("pool.yaml").to_owned();
    if cluster.has_cilium {
        yaml += "      # Cilium taints a new node until its agent is ready. Tenon waits for that, and buys no second node.\n";
        yaml += "      startupTaints:\n";
        yaml += &format!("        - {{key: {CILIUM_TAINT}, value: \"true\", effect: NoExecute}}\n");
    }
    yaml
}
