//! Devices that a class declares, for DRA drivers whose devices Tenon cannot know before a node has published them.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tenon_api::ResourceList;
use tenon_planner::devices::{Attribute, Device};

/// As many as one ResourceSlice has.
const MOST_DEVICES: u32 = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeclaredDevices {
    /// The driver that publishes them.
    #[schemars(length(min = 1, max = 63))]
    pub driver: String,
    /// The VM sizes that have them. Unset, every size has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub sizes: Vec<String>,
    /// How many each node has.
    #[schemars(range(min = 1, max = MOST_DEVICES))]
    pub count: u32,
    /// The attributes of each, as a ResourceSlice writes them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 32))]
    pub attributes: BTreeMap<String, DeviceAttribute>,
    /// The capacities of each, as quantities.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    #[schemars(extend("maxProperties" = 32))]
    pub capacity: ResourceList,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("minProperties" = 1, "maxProperties" = 1))]
pub struct DeviceAttribute {
    /// A whole number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    int: Option<i64>,
    /// True or false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bool: Option<bool>,
    /// Text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    string: Option<String>,
    /// A semantic version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    version: Option<String>,
}

impl DeclaredDevices {
    pub(crate) fn on(&self, size: &str) -> impl Iterator<Item = Arc<Device>> {
        let attributes = self.attributes.iter().filter_map(|(name, it)| {
            Some((name.as_str(), Attribute::of(it.int, it.bool, it.string.as_ref(), it.version.as_ref())?))
        });
        let capacity = self.capacity.iter().map(|(name, amount)| (name.as_str(), amount.clone()));
        let applies = self.sizes.is_empty() || self.sizes.iter().any(|name| name.eq_ignore_ascii_case(size));
        let device = applies.then(|| Arc::new(Device::new(&self.driver, attributes, capacity)));
        device
            .into_iter()
            .flat_map(|device| std::iter::repeat_n(device, self.count.min(MOST_DEVICES) as usize))
    }
}
