use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ArtifactStreaming, AzureNodeClassStatus, Bootstrap, BootstrapMode, CapacityReservation, DeclaredDevices,
    ImagePolicy, Kubelet, LinuxOsConfig, LocalDns, LocalDnsMode, NetworkPlugin,
};

/// How Tenon builds Azure VMs and joins them to the cluster.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "tenon.dev",
    version = "v1alpha1",
    kind = "AzureNodeClass",
    plural = "azurenodeclasses",
    shortname = "aznc",
    category = "tenon",
    status = "AzureNodeClassStatus",
    doc = "How Tenon builds Azure VMs and joins them to the cluster.",
    derive = "PartialEq",
    printcolumn(name = "Bootstrap", type_ = "string", json_path = ".spec.bootstrap.mode"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.kubernetesVersion"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    validation = Rule::new("!(has(self.images) && has(self.imageFamily))")
        .message("set images or imageFamily, not both"),
    validation = Rule::new("has(self.images) || self.bootstrap.mode == 'AKS'")
        .message("images is required unless bootstrap.mode is AKS"),
    validation = Rule::new("!has(self.imageFamily) || self.bootstrap.mode == 'AKS'")
        .message("imageFamily names AKS images and needs bootstrap.mode AKS"),
    validation = needs_aks("linuxOSConfig"),
    validation = needs_aks("localDNS"),
    validation = needs_aks("artifactStreaming"),
    validation = Rule::new(
        "!has(self.linuxOSConfig) || !has(self.linuxOSConfig.swapFileSize) || \
         (has(self.kubelet) && has(self.kubelet.failSwapOn) && !self.kubelet.failSwapOn)"
    ).message("linuxOSConfig.swapFileSize needs kubelet.failSwapOn: false")
)]
#[serde(rename_all = "camelCase")]
pub struct AzureNodeClassSpec {
    /// How a VM becomes a node.
    pub bootstrap: Bootstrap,

    /// The AKS images to boot. Ubuntu when `images` is unset too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_family: Option<ImageFamily>,

    /// Gallery or marketplace images to boot. Each size gets the first that it can run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 8))]
    pub images: Vec<Image>,

    /// Pins every image whose ID names no version. Unset, nodes follow the newest version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^[0-9]+\.[0-9]+\.[0-9]+$"))]
    pub image_version: Option<String>,

    /// How a newer version of an image reaches the nodes. It does not apply to a pinned image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_policy: Option<ImagePolicy>,

    /// The version of new nodes, such as 1.34.1. Unset, it follows the control plane's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^[0-9]+\.[0-9]+\.[0-9]+$"))]
    pub kubernetes_version: Option<String>,

    /// The nodes' subnet. Defaults to the controller's --azure-subnet-id.
    #[serde(rename = "vnetSubnetID", default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(
        pattern = r"(?i)^/subscriptions/[^/?]+/resourceGroups/[^/?]+/providers/Microsoft\.Network/virtualNetworks/[^/?]+/subnets/[^/?]+$"
    ))]
    pub vnet_subnet_id: Option<String>,

    /// A network security group for each node's NIC.
    #[serde(rename = "networkSecurityGroupID", default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(
        pattern = r"(?i)^/subscriptions/[^/?]+/resourceGroups/[^/?]+/providers/Microsoft\.Network/networkSecurityGroups/[^/?]+$"
    ))]
    pub network_security_group_id: Option<String>,

    /// Load balancers in the nodes' resource group whose backend pools each node joins.
    /// With bootstrap.mode AKS, `kubernetes` and `kubernetes-internal` are always joined.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub load_balancers: Vec<String>,

    /// Lets each NIC carry traffic for other addresses, which a CNI that routes pod addresses needs.
    #[serde(rename = "enableIPForwarding", default, skip_serializing_if = "Option::is_none")]
    pub enable_ip_forwarding: Option<bool>,

    /// The size of the OS disk in GiB. Defaults to 128.
    #[serde(rename = "osDiskSizeGB", default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 30, max = 2048))]
    pub os_disk_size_gb: Option<i32>,

    /// Auto, the default, takes an ephemeral disk where one fits and a managed disk elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub os_disk_type: Option<OsDiskType>,

    /// A disk encryption set, to encrypt each OS disk with your own key.
    #[serde(rename = "diskEncryptionSetID", default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(
        pattern = r"(?i)^/subscriptions/[^/?]+/resourceGroups/[^/?]+/providers/Microsoft\.Compute/diskEncryptionSets/[^/?]+$"
    ))]
    pub disk_encryption_set_id: Option<String>,

    /// Has Azure keep each VM's serial console log, in storage that Azure manages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_diagnostics: Option<bool>,

    /// Lets nodes attach Ultra Disks, and so offers only the sizes and zones that can.
    #[serde(rename = "ultraSSDEnabled", default, skip_serializing_if = "Option::is_none")]
    pub ultra_ssd_enabled: Option<bool>,

    /// Resource IDs of user-assigned managed identities to attach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(regex(pattern = IDENTITY_ID)))]
    pub identities: Vec<String>,

    /// OpenSSH public keys for the user `azureuser`. With none, nobody can log in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(regex(pattern = r"^ssh-(rsa|ed25519) [A-Za-z0-9+/=]+( .*)?$")))]
    pub ssh_public_keys: Vec<String>,

    /// Tags for each VM, NIC and OS disk. Changes apply in place and replace no node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 44))]
    #[x_kube(
        validation = Rule::new(r"self.all(k, size(k) > 0 && size(k) <= 512 && !k.matches('[<>%&?/\\\\]'))")
            .message(r"a tag's key has 1 to 512 characters and none of < > % & \ ? /"),
        validation = Rule::new("self.all(k, size(self[k]) <= 256)")
            .message("a tag's value has at most 256 characters"),
        validation = Rule::new("self.all(k, !k.matches('(?i)^(tenon[.]dev|karpenter[.]sh|karpenter[.]azure[.]com)_'))")
            .message("tags starting tenon.dev_, karpenter.sh_ or karpenter.azure.com_ mark ownership and are reserved")
    )]
    pub tags: BTreeMap<String, String>,

    /// Pods per node. Defaults to 110, or on AKS to 250 (30 with the NodeSubnet plugin).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 10, max = 250))]
    pub max_pods: Option<i32>,

    /// Kubelet settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet: Option<Kubelet>,

    /// GPU settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,
    /// What DRA drivers publish on new nodes. NVIDIA's whole GPUs need no entry. Changes replace no node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub devices: Vec<DeclaredDevices>,
    /// A capacity reservation group, whose free units are used first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_reservation: Option<CapacityReservation>,

    /// Host security. Sizes and images without a requested feature are not offered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub security: Option<Security>,

    /// Kernel parameters, swap and huge pages. For bootstrap.mode AKS.
    #[serde(rename = "linuxOSConfig", default, skip_serializing_if = "Option::is_none")]
    pub linux_os_config: Option<LinuxOsConfig>,

    /// A caching DNS proxy on each node. For bootstrap.mode AKS.
    #[serde(rename = "localDNS", default, skip_serializing_if = "Option::is_none")]
    pub local_dns: Option<LocalDns>,

    /// Streaming of container images. For bootstrap.mode AKS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact_streaming: Option<ArtifactStreaming>,
}

fn needs_aks(field: &str) -> kube::core::Rule {
    kube::core::Rule::new(format!("!has(self.{field}) || self.bootstrap.mode == 'AKS'"))
        .message(format!("{field} needs bootstrap.mode AKS").as_str())
}

pub(super) const IDENTITY_ID: &str = r"(?i)^/subscriptions/[^/?]+/resourceGroups/[^/?]+/providers/Microsoft\.ManagedIdentity/userAssignedIdentities/[^/?]+$";

impl AzureNodeClassSpec {
    /// What an AKSNodeClass that sets nothing stands for.
    pub fn of_aks() -> Self {
        Self { bootstrap: Bootstrap { mode: BootstrapMode::Aks, ..Bootstrap::default() }, ..Self::default() }
    }

    pub fn os_disk_gib(&self) -> i32 {
        self.os_disk_size_gb.unwrap_or(128)
    }

    pub fn pods_per_node(&self) -> i32 {
        self.max_pods.unwrap_or_else(|| match self.bootstrap.mode {
            BootstrapMode::Aks => match self.bootstrap.aks.as_ref().and_then(|aks| aks.network_plugin) {
                Some(NetworkPlugin::NodeSubnet) => 30,
                _ => 250,
            },
            BootstrapMode::Kubeadm | BootstrapMode::Custom => 110,
        })
    }

    pub fn installs_gpu_driver(&self) -> bool {
        self.gpu.as_ref().and_then(|gpu| gpu.mode) != Some(GpuMode::None)
    }

    pub fn encrypts_at_host(&self) -> bool {
        self.security.as_ref().and_then(|security| security.encryption_at_host) == Some(true)
    }

    pub fn streams_artifacts(&self) -> bool {
        self.artifact_streaming.as_ref().and_then(|streaming| streaming.enabled) == Some(true)
    }

    /// `localDNS`, if it is on. Preferred means on unless something in the cluster, such as a network policy, would
    /// cut pods off from the proxy. Tenon does not look, and so takes the safe side.
    pub fn active_local_dns(&self) -> Option<&LocalDns> {
        self.local_dns.as_ref().filter(|dns| dns.mode == LocalDnsMode::Required)
    }

    /// The Trusted Launch features, if any is on.
    pub fn trusted_launch(&self) -> Option<&TrustedLaunch> {
        let features = self.security.as_ref()?.trusted_launch.as_ref()?;
        (features.vtpm == Some(true) || features.secure_boot == Some(true)).then_some(features)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ImageFamily {
    #[default]
    Ubuntu,
    Ubuntu2204,
    Ubuntu2404,
    AzureLinux,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Image {
    /// `/subscriptions/S/resourceGroups/G/providers/Microsoft.Compute/galleries/GALLERY/images/IMAGE` or
    /// `/CommunityGalleries/GALLERY/images/IMAGE`. Append `/versions/1.2.3` to pin a version.
    /// Or a marketplace image as `PUBLISHER:OFFER:SKU`, with `:VERSION` to pin one.
    #[schemars(regex(
        pattern = r"(?i)^(/subscriptions/[^/?]+/resourceGroups/[^/?]+/providers/Microsoft\.Compute/galleries|/CommunityGalleries)/[^/?]+/images/[^/?]+(/versions/[0-9]+\.[0-9]+\.[0-9]+)?$|^[a-z0-9][a-z0-9._-]*(:[a-z0-9][a-z0-9._-]*){2}(:latest|:[0-9]+\.[0-9]+\.[0-9]+)?$"
    ))]
    pub id: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OsDiskType {
    #[default]
    Auto,
    Managed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gpu {
    /// Driver, the default, has the bootstrap install NVIDIA's driver. None leaves that to you.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<GpuMode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GpuMode {
    Driver,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Security {
    /// Encrypts local disks and disk caches on the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption_at_host: Option<bool>,
    /// Trusted Launch features.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trusted_launch: Option<TrustedLaunch>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TrustedLaunch {
    /// Gives the VM a virtual TPM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vtpm: Option<bool>,
    /// Boots only signed kernels and drivers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secure_boot: Option<bool>,
}
