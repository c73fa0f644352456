//! A device as its driver describes it, and all the devices of one node.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use k8s_openapi::api::resource::v1 as dra;
use tenon_api::{Quantity, names::resource};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Attribute {
    Int(i64),
    Bool(bool),
    String(String),
    Version(String),
}

impl Attribute {
    /// From the fields of the API's form, of which one is set.
    pub fn of(
        int: Option<i64>,
        flag: Option<bool>,
        string: Option<&String>,
        version: Option<&String>,
    ) -> Option<Self> {
        let text = || string.cloned().map(Self::String).or_else(|| version.cloned().map(Self::Version));
        int.map(Self::Int).or(flag.map(Self::Bool)).or_else(text)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    /// A hash of all that a selector can see, under which its verdict is remembered.
    pub(super) fingerprint: u64,
    pub driver: String,
    /// The driver's pool and the device's name there. Both are empty if the device is only predicted.
    pub(super) pool: String,
    pub(super) name: String,
    /// Each name here and in `capacity` is `domain/name`.
    pub(super) attributes: BTreeMap<String, Attribute>,
    /// In thousandths.
    pub(super) capacity: BTreeMap<String, i64>,
    /// A feature that the device uses and Tenon does not model. No pod is planned onto such a device.
    pub(super) unmodelled: Option<&'static str>,
    pub(super) is_tainted: bool,
}

pub(super) fn thousandths(quantity: &Quantity) -> i64 {
    quantity.amount(resource::CPU)
}

impl Device {
    /// A name without a domain is in the driver's.
    pub fn new<'a>(
        driver: &str,
        attributes: impl IntoIterator<Item = (&'a str, Attribute)>,
        capacity: impl IntoIterator<Item = (&'a str, Quantity)>,
    ) -> Self {
        let full = |name: &str| if name.contains('/') { name.to_owned() } else { format!("{driver}/{name}") };
        let device = Self {
            fingerprint: 0,
            driver: driver.to_owned(),
            pool: String::new(),
            name: String::new(),
            attributes: attributes.into_iter().map(|(name, value)| (full(name), value)).collect(),
            capacity: capacity.into_iter().map(|(name, amount)| (full(name), thousandths(&amount))).collect(),
            unmodelled: None,
            is_tainted: false,
        };
        device.with_fingerprint()
    }

    pub(super) fn published(slice: &dra::ResourceSliceSpec, device: &dra::Device) -> Self {
        let attributes = device.attributes.iter().flatten().filter_map(|(name, value)| {
            Some((
                name.as_str(),
                Attribute::of(value.int, value.bool, value.string.as_ref(), value.version.as_ref())?,
            ))
        });
        let capacity = device
            .capacity
            .iter()
            .flatten()
            .filter_map(|(name, it)| Some((name.as_str(), it.value.0.parse().ok()?)));
        let unmodelled = [
            (slice.node_name.is_none(), "devices that belong to no one node"),
            (device.consumes_counters.as_ref().is_some_and(|it| !it.is_empty()), "partitionable devices"),
            (device.allow_multiple_allocations == Some(true), "consumable capacity"),
            (
                device.node_allocatable_resources.as_ref().is_some_and(|it| !it.is_empty()),
                "devices that take a node's own resources",
            ),
        ];
        Self {
            pool: slice.pool.name.clone(),
            name: device.name.clone(),
            unmodelled: unmodelled.into_iter().find_map(|(applies, feature)| applies.then_some(feature)),
            is_tainted: device.taints.iter().flatten().any(|taint| taint.effect != "None"),
            ..Self::new(&slice.driver, attributes, capacity)
        }
    }

    fn with_fingerprint(mut self) -> Self {
        let mut hasher = DefaultHasher::new();
        (&self.driver, &self.attributes, &self.capacity).hash(&mut hasher);
        self.fingerprint = hasher.finish();
        self
    }
}

/// The devices of one node, in the order in which the scheduler tries them. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Inventory(Arc<[Arc<Device>]>);

impl Deref for Inventory {
    type Target = [Arc<Device>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl FromIterator<Arc<Device>> for Inventory {
    fn from_iter<I: IntoIterator<Item = Arc<Device>>>(devices: I) -> Self {
        Self(devices.into_iter().collect())
    }
}

impl Inventory {
    pub fn drivers(&self) -> BTreeSet<&str> {
        self.iter().map(|device| device.driver.as_str()).collect()
    }

    /// The devices of `better`, and those of this inventory whose driver has none there.
    #[must_use]
    pub fn corrected_by(&self, better: &Self) -> Self {
        let known = better.drivers();
        self.iter()
            .filter(|device| !known.contains(device.driver.as_str()))
            .chain(better.iter())
            .cloned()
            .collect()
    }

    /// What another node of the same size can be expected to have. An ID or a bus address will differ there, so all
    /// that is kept of it is which devices share it.
    #[must_use]
    pub(super) fn generalized(&self) -> Self {
        let mut numbers = BTreeMap::new();
        let mut general = |device: &Arc<Device>| {
            let mut device = Device {
                pool: String::new(),
                name: String::new(),
                is_tainted: false,
                ..Device::clone(device)
            };
            for (name, value) in &mut device.attributes {
                let is_identity =
                    ["uuid", "pcibusid", "pcieroot"].iter().any(|end| name.to_lowercase().ends_with(end));
                if let (true, Attribute::String(text)) = (is_identity, value) {
                    let next = numbers.len();
                    *text = format!("<{}>", numbers.entry(std::mem::take(text)).or_insert(next));
                }
            }
            Arc::new(device.with_fingerprint())
        };
        self.iter().map(&mut general).collect()
    }
}
