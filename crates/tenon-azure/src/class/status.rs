use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tenon_api::{Conditions, ImageVersion};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AzureNodeClassStatus {
    /// The image versions that new nodes boot, in order of preference.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ResolvedImage>,
    /// The state of each version that is in use, was last, or may be next.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_versions: Vec<ImageVersion>,
    /// The members of the capacity reservation group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub capacity_reservations: Vec<super::ReservedUnits>,
    /// The Kubernetes version of new nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes_version: Option<String>,
    /// The keys of the tags that Tenon has given this class's VMs, so that it can remove them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tag_keys: Vec<String>,
    /// Ready, what it depends on, ImageSetAside and CapacityReservationGroupReady.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResolvedImage {
    /// The ID of the image version.
    pub id: String,
    /// The processors that it runs on.
    pub architecture: Architecture,
    /// 1 or 2.
    pub hyper_v_generation: i32,
    /// Whether it boots from an NVMe disk.
    pub nvme: bool,
    /// Whether it supports Trusted Launch.
    pub trusted_launch: bool,
    /// Not in the status, since the CRDs of earlier releases would prune it.
    #[serde(skip)]
    pub(crate) plan: Option<PurchasePlan>,
}

impl ResolvedImage {
    /// As the API server would give it back.
    pub(super) fn as_stored(&self) -> Self {
        Self { plan: None, ..self.clone() }
    }
}

/// What a VM must name to boot an image that is sold in the marketplace, or made from one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PurchasePlan {
    pub name: Option<String>,
    pub publisher: Option<String>,
    pub product: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// Azure leaves the architecture out where it is x64.
    pub(crate) fn from_azure(name: Option<&str>) -> Option<Self> {
        match name.map(str::to_ascii_lowercase).as_deref() {
            None | Some("x64") => Some(Self::Amd64),
            Some("arm64") => Some(Self::Arm64),
            Some(_) => None,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}
