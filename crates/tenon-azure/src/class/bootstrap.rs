use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::spec::IDENTITY_ID;

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(
    validation = Rule::new("!has(self.kubeadm) || self.mode == 'Kubeadm'").message("kubeadm needs mode Kubeadm"),
    validation = Rule::new("!has(self.aks) || self.mode == 'AKS'").message("aks needs mode AKS"),
    validation = Rule::new("has(self.custom) == (self.mode == 'Custom')")
        .message("custom and mode Custom go together")
)]
#[serde(rename_all = "camelCase")]
pub struct Bootstrap {
    /// Kubeadm runs `kubeadm join`, AKS runs aks-node-controller, Custom runs your template.
    pub mode: BootstrapMode,

    /// `host:port` at which nodes reach the API server. Defaults to the address in the ConfigMap
    /// kube-public/cluster-info.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\]):[0-9]{1,5}$"))]
    pub api_server_endpoint: Option<String>,

    /// Settings for mode Kubeadm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubeadm: Option<KubeadmBootstrap>,

    /// Settings for mode AKS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aks: Option<AksBootstrap>,

    /// Settings for mode Custom.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub custom: Option<CustomBootstrap>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BootstrapMode {
    #[default]
    Kubeadm,
    #[serde(rename = "AKS")]
    Aks,
    Custom,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeadmBootstrap {
    /// A bash script that runs as root before the join, for example to install the kubelet.
    /// It gets KUBERNETES_VERSION and INSTALL_GPU_DRIVER (true or false) in its environment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 65536))]
    pub pre_join: Option<String>,

    /// The container runtime's socket. Unset, kubeadm detects it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cri_socket: Option<String>,

    /// Starts the kubelet with --cloud-provider=external. The node then waits for cloud-node-manager.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external_cloud_provider: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AksBootstrap {
    /// The cluster's kubelet identity. The class is not ready without it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet_identity: Option<KubeletIdentity>,

    /// The cluster's network mode: Overlay (the default), NodeSubnet, or None for your own CNI.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_plugin: Option<NetworkPlugin>,

    /// The cluster's network dataplane: Azure (the default) or Cilium.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_dataplane: Option<NetworkDataplane>,

    /// The address of the cluster's DNS service. Defaults to 10.0.0.10.
    #[serde(rename = "clusterDNS", default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^[0-9A-Fa-f.:]+$"))]
    pub cluster_dns: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KubeletIdentity {
    /// The identity's resource ID.
    #[serde(rename = "resourceID")]
    #[schemars(regex(pattern = IDENTITY_ID))]
    pub resource_id: String,

    /// The identity's client ID.
    #[serde(rename = "clientID")]
    #[schemars(regex(pattern = r"^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$"))]
    pub client_id: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NetworkPlugin {
    #[default]
    Overlay,
    NodeSubnet,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NetworkDataplane {
    Azure,
    Cilium,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CustomBootstrap {
    /// A Jinja template, rendered for each node.
    #[schemars(length(min = 1, max = 65536))]
    pub template: String,

    /// Extension, the default, runs the result as a script, keeps it secret and reports its failure.
    /// CustomData hands it to the image, for systems without the Azure agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delivery: Option<Delivery>,

    /// The groups of each node's bootstrap token. Defaults to kubeadm's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(regex(pattern = r"^system:bootstrappers:[a-z0-9:-]*[a-z0-9]$")))]
    pub token_groups: Vec<String>,

    /// A Secret in the controller's namespace whose keys the template reads as `secrets.KEY`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"))]
    pub secret_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Delivery {
    #[default]
    Extension,
    CustomData,
}
