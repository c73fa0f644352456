//! An AKS cluster as `az aks show` describes it, and what a class needs from it.

mod agent_pool;
mod field;
mod resource_id;
mod support;
#[cfg(test)]
pub(crate) mod tests;

use std::{collections::BTreeMap, net::IpAddr, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use tenon_api::text;
use tenon_azure::{
    AzureCloud, AzureNodeClassSpec,
    class::{KubeletIdentity, NetworkDataplane, NetworkPlugin},
};
use tenon_report::input::{self, FieldError};

pub(crate) use agent_pool::AgentPool;
use field::Field;
pub(crate) use resource_id::ResourceId;

/// Keeps pods off a new node until Cilium's agent there is ready. Cilium's operator then removes it.
pub(crate) const CILIUM_TAINT: &str = "node.cilium.io/agent-not-ready";

/// Whether a cluster whose nodes AKS's own Karpenter buys is refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AutoProvisioning {
    Refuse,
    /// A migration starts from such a cluster.
    Warn,
}

#[derive(Debug, PartialEq)]
pub struct ManagedCluster {
    pub(crate) name: String,
    pub(crate) id: ResourceId,
    pub(crate) location: String,
    pub(crate) cloud: AzureCloud,
    pub(crate) kubernetes_version: Option<String>,
    /// The file has none if the cluster's identity is user-assigned and its OIDC issuer is off.
    pub(crate) tenant_id: Option<String>,
    pub(crate) oidc_issuer: Option<String>,
    pub(crate) node_resource_group: String,
    api_server: String,
    pub(crate) kubelet_identity: KubeletIdentity,
    pub(crate) network_plugin: NetworkPlugin,
    pub(crate) has_cilium: bool,
    cluster_dns: IpAddr,
    pub(crate) disk_encryption_set: Option<ResourceId>,
    pub(crate) tags: BTreeMap<String, String>,
    /// The pool that Tenon's nodes take after.
    pub(crate) agent_pool: AgentPool,
    /// What may keep Tenon's nodes from working as the cluster's own do.
    pub(crate) warnings: Vec<FieldError>,
}

impl ManagedCluster {
    /// Reads a file, or `-`. A cluster that Tenon cannot serve is an error that lists every cause.
    pub fn read(
        path: &Path,
        agent_pool: Option<&str>,
        auto_provisioning: AutoProvisioning,
    ) -> anyhow::Result<Self> {
        let file = input::display_name(path);
        ensure!(!path.is_dir(), "{file}: is a folder, not what `az aks show` prints");
        let mut cluster = None;
        input::read(&[path.to_owned()], &mut |value, origin| {
            let located = |error: FieldError| anyhow!("{}: {error}", origin.locate(&error.field));
            if cluster.is_some() {
                bail!("{}: a second cluster; give what `az aks show` prints for one", origin.locate(&[]));
            }
            let root = Field::root(&value);
            if !value.is_object() || root.at("nodeResourceGroup").map_err(located)?.value().is_null() {
                bail!(
                    "{}: has no nodeResourceGroup, so it is not what `az aks show --output json` prints",
                    origin.locate(&[])
                );
            }
            let obstacles = support::obstacles(&root, auto_provisioning).map_err(located)?;
            let lines: Vec<_> = obstacles.iter().map(|it| text::printable(&format!("  {it}"))).collect();
            ensure!(lines.is_empty(), "{file}: Tenon cannot serve this cluster:\n{}", lines.join("\n"));
            cluster = Some(Self::of(&root, agent_pool).map_err(located)?);
            Ok(())
        })?;
        cluster.with_context(|| format!("{file}: is empty; did `az aks show` fail?"))
    }

    fn of(root: &Field, agent_pool: Option<&str>) -> Result<Self, FieldError> {
        let (network, identity) = (root.at("networkProfile")?, root.at("identityProfile.kubeletidentity")?);
        let location = root.at("location")?.parsed("a region, such as eastus", |text| {
            let name = text.replace(' ', "").to_lowercase();
            name.chars().all(|c| c.is_ascii_alphanumeric()).then_some(name)
        })?;
        let cloud = cloud_of(&location);
        let oidc_issuer = root.at("oidcIssuerProfile.issuerUrl")?.text()?;
        // An issuer's address is https://HOST/TENANT/CLUSTER/.
        let tenant_of_issuer = oidc_issuer.and_then(|url| url.split('/').nth(3)).and_then(guid);
        let agent_pool = AgentPool::choose(&root.at("agentPoolProfiles")?, agent_pool)?;
        Ok(Self {
            name: root.at("name")?.required_text()?.to_owned(),
            id: ResourceId::read(&root.at("id")?, resource_id::MANAGED_CLUSTER)?,
            location,
            cloud,
            kubernetes_version: root.at("currentKubernetesVersion")?.text()?.map(str::to_owned),
            tenant_id: root.at("identity.tenantId")?.text()?.and_then(guid).or(tenant_of_issuer),
            oidc_issuer: oidc_issuer.map(str::to_owned),
            node_resource_group: root.at("nodeResourceGroup")?.required_text()?.to_owned(),
            api_server: api_server(root)?,
            kubelet_identity: KubeletIdentity {
                resource_id: ResourceId::read(&identity.at("resourceId")?, resource_id::IDENTITY)?.text,
                client_id: identity.at("clientId")?.parsed("a GUID", guid)?,
            },
            network_plugin: network_plugin(&network)?,
            has_cilium: network.is("networkDataplane", "cilium")? || network.is("networkPolicy", "cilium")?,
            cluster_dns: network.at("dnsServiceIp")?.parsed("an IP address", |text| text.parse().ok())?,
            disk_encryption_set: ResourceId::read_optional(
                &root.at("diskEncryptionSetId")?,
                resource_id::DISK_ENCRYPTION_SET,
            )?,
            tags: root.at("tags")?.texts()?,
            warnings: support::warnings(root, cloud)?,
            agent_pool,
        })
    }

    /// Sets what a class needs in order to join this cluster. A subnet that the class names stays.
    pub(crate) fn configure(&self, class: &mut AzureNodeClassSpec) {
        class.bootstrap.api_server_endpoint = Some(format!("{}:443", self.api_server));
        let aks = class.bootstrap.aks.get_or_insert_default();
        aks.kubelet_identity = Some(self.kubelet_identity.clone());
        aks.network_plugin = Some(self.network_plugin);
        aks.network_dataplane =
            Some(if self.has_cilium { NetworkDataplane::Cilium } else { NetworkDataplane::Azure });
        aks.cluster_dns = Some(self.cluster_dns.to_string());
        class.disk_encryption_set_id = self.disk_encryption_set.as_ref().map(|set| set.text.clone());
        if class.vnet_subnet_id.is_none() {
            class.vnet_subnet_id = self.agent_pool.subnet.as_ref().map(|subnet| subnet.text.clone());
        }
    }
}

fn cloud_of(location: &str) -> AzureCloud {
    match location {
        _ if location.starts_with("usgov") || location.starts_with("usdod") => AzureCloud::UsGovernment,
        _ if location.starts_with("china") => AzureCloud::China,
        _ => AzureCloud::Public,
    }
}

/// The name by which the cluster's own nodes reach the API server. A private cluster without a private DNS zone has
/// a private name too, but nothing resolves it.
fn api_server(root: &Field) -> Result<String, FieldError> {
    let private = root.at("privateFqdn")?;
    let is_private = private.text()?.is_some()
        && root.flag("apiServerAccessProfile.enablePrivateCluster")? != Some(false)
        && !root.is("apiServerAccessProfile.privateDnsZone", "none")?;
    let name = if is_private { private } else { root.at("fqdn")? };
    name.parsed("a host name", |text| {
        text.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c)).then(|| text.to_owned())
    })
}

fn network_plugin(network: &Field) -> Result<NetworkPlugin, FieldError> {
    let (plugin, mode) = (network.at("networkPlugin")?, network.at("networkPluginMode")?);
    let mode_name = mode.text()?.map(str::to_lowercase);
    match (plugin.required_text()?.to_lowercase().as_str(), mode_name.as_deref()) {
        ("none", _) => Ok(NetworkPlugin::None),
        ("azure", None) => Ok(NetworkPlugin::NodeSubnet),
        ("azure", Some("overlay")) => Ok(NetworkPlugin::Overlay),
        ("azure", Some(_)) => Err(mode.is_not("a mode that Tenon knows")),
        _ => Err(plugin.is_not("a plugin that Tenon knows")),
    }
}

fn guid(text: &str) -> Option<String> {
    let is_guid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    is_guid.then(|| text.to_owned())
}
