//! A cluster's device classes, claims, templates and slices, and what they mean for one pod.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{Hash, Hasher},
    sync::Arc,
};

use k8s_openapi::api::resource::v1 as dra;
use rustc_hash::FxHashMap;
use tenon_api::Resources;

use super::{
    claim::{ClaimSpec, Request, Selectors},
    device::{Device, Inventory},
    selector::Selector,
};
use crate::{
    Pod,
    pod::{ClaimSource, NodeTerm, node_term},
};

/// Every class also serves the extended resource of this prefix and its own name.
const IMPLICIT_RESOURCE: &str = "deviceclass.resource.kubernetes.io/";

/// A driver, a pool and a name.
type DeviceId = (String, String, String);

#[derive(Clone, Debug, Default)]
pub struct Devices {
    classes: BTreeMap<String, Class>,
    /// These two are by `namespace/name`.
    templates: FxHashMap<String, Arc<ClaimSpec>>,
    claims: FxHashMap<String, Arc<Claim>>,
    /// How many claims hold each device.
    allocated: FxHashMap<DeviceId, u32>,
    /// By node, and then by name. Those that belong to no one node are under the empty name.
    slices: FxHashMap<String, BTreeMap<String, Arc<Slice>>>,
    node_of_slice: FxHashMap<String, String>,
    /// By node: the devices of its complete pools.
    inventories: FxHashMap<String, Inventory>,
    selectors: Selectors,
    /// Grows with each change.
    pub(crate) revision: u64,
}

#[derive(Clone, Debug)]
struct Class {
    selectors: Vec<Arc<Selector>>,
    extended_resource: Option<String>,
}

#[derive(Debug)]
struct Claim {
    spec: Arc<ClaimSpec>,
    allocation: Option<Allocation>,
    is_deleted: bool,
}

#[derive(Debug)]
struct Allocation {
    /// Not those that it has admin access to, which stay free.
    devices: Vec<DeviceId>,
    /// A node must match one of these, if there are any.
    reach: Vec<NodeTerm>,
}

#[derive(Debug)]
struct Slice {
    driver: String,
    pool: dra::ResourcePool,
    devices: Vec<Arc<Device>>,
}

/// What a pod's claims ask of its node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct DeviceNeeds {
    /// Those that are yet to be allocated.
    pub(super) claims: Vec<Need>,
    /// For each that is allocated: its name, and the terms of which the node must match one.
    pub allocated: Vec<(String, Vec<NodeTerm>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Need {
    pub title: Title,
    pub origin: Origin,
    pub spec: ClaimSpec,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Template,
    /// A claim that pods name, by `namespace/name`. They share its devices, and so a node.
    Shared(Arc<str>),
    ExtendedResource,
}

/// A claim's name in messages. All titles are equal, so that pods whose claims differ only in name are packed together.
#[derive(Clone, Debug, Eq)]
pub(super) struct Title(pub Arc<str>);

impl PartialEq for Title {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Title {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl DeviceNeeds {
    pub fn is_empty(&self) -> bool {
        self.claims.is_empty() && self.allocated.is_empty()
    }

    pub fn shared_claims(&self) -> impl Iterator<Item = &Arc<str>> {
        self.claims
            .iter()
            .filter_map(|need| if let Origin::Shared(id) = &need.origin { Some(id) } else { None })
    }

    /// The fewest devices that each such pod takes for itself.
    pub fn least_devices(&self) -> i64 {
        self.claims
            .iter()
            .filter(|need| need.origin == Origin::Template)
            .map(|need| need.spec.least_devices() as i64)
            .sum()
    }
}

/// With each, `None` removes the object.
impl Devices {
    pub fn set_class(&mut self, name: &str, class: Option<&dra::DeviceClass>) {
        self.revision += 1;
        let Some(spec) = class.map(|class| class.spec.clone().unwrap_or_default()) else {
            return drop(self.classes.remove(name));
        };
        let selectors = self.selectors.intern(spec.selectors.as_ref());
        self.classes
            .insert(name.to_owned(), Class { selectors, extended_resource: spec.extended_resource_name });
    }

    pub fn set_template(&mut self, id: &str, template: Option<&dra::ResourceClaimTemplate>) {
        self.revision += 1;
        let Some(template) = template else { return drop(self.templates.remove(id)) };
        let spec =
            ClaimSpec::new(template.spec.as_ref().and_then(|it| it.spec.as_ref()), &mut self.selectors);
        self.templates.insert(id.to_owned(), Arc::new(spec));
    }

    pub fn set_claim(&mut self, id: &str, claim: Option<&dra::ResourceClaim>) {
        self.revision += 1;
        for device in self.claims.remove(id).iter().flat_map(|old| &old.allocation).flat_map(|it| &it.devices)
        {
            if let Some(holders @ 2..) = self.allocated.remove(device) {
                self.allocated.insert(device.clone(), holders - 1);
            }
        }
        let Some(claim) = claim else { return };
        let allocation =
            claim.status.as_ref().and_then(|status| status.allocation.as_ref()).map(|allocation| {
                let results = allocation.devices.iter().flat_map(|it| it.results.iter().flatten());
                let held = results.filter(|it| it.admin_access != Some(true));
                Allocation {
                    devices: held.map(|it| (it.driver.clone(), it.pool.clone(), it.device.clone())).collect(),
                    reach: allocation
                        .node_selector
                        .iter()
                        .flat_map(|it| &it.node_selector_terms)
                        .map(node_term)
                        .collect(),
                }
            });
        for device in allocation.iter().flat_map(|it| &it.devices) {
            *self.allocated.entry(device.clone()).or_default() += 1;
        }
        let spec = Arc::new(ClaimSpec::new(claim.spec.as_ref(), &mut self.selectors));
        let is_deleted = claim.metadata.deletion_timestamp.is_some();
        self.claims.insert(id.to_owned(), Arc::new(Claim { spec, allocation, is_deleted }));
    }

    /// Returns the node that the slice is for, or was.
    pub fn set_slice(&mut self, name: &str, slice: Option<&dra::ResourceSlice>) -> Option<String> {
        self.revision += 1;
        let old = self.node_of_slice.remove(name);
        old.as_ref().and_then(|node| self.slices.get_mut(node)?.remove(name));
        let new = slice.map(|dra::ResourceSlice { spec, .. }| {
            let node = spec.node_name.clone().unwrap_or_default();
            let devices = spec
                .devices
                .iter()
                .flatten()
                .map(|device| Arc::new(Device::published(spec, device)))
                .collect();
            let slice = Slice { driver: spec.driver.clone(), pool: spec.pool.clone(), devices };
            self.slices.entry(node.clone()).or_default().insert(name.to_owned(), Arc::new(slice));
            self.node_of_slice.insert(name.to_owned(), node.clone());
            node
        });
        old.iter().chain(&new).for_each(|node| self.take_stock(node));
        new.or(old)
    }

    /// A pool counts once all the slices of its latest generation are there.
    fn take_stock(&mut self, node: &str) {
        let mut pools = BTreeMap::<_, Vec<&Slice>>::new();
        for slice in self.slices.get(node).into_iter().flat_map(BTreeMap::values) {
            pools.entry((&slice.driver, &slice.pool.name)).or_default().push(slice);
        }
        if pools.is_empty() {
            self.slices.remove(node);
            self.inventories.remove(node);
            return;
        }
        for slices in pools.values_mut() {
            let latest = slices.iter().map(|slice| slice.pool.generation).max();
            slices.retain(|slice| Some(slice.pool.generation) == latest);
        }
        let complete = pools
            .into_values()
            .filter(|all| all.iter().all(|it| it.pool.resource_slice_count <= all.len() as i64));
        let inventory = complete.flatten().flat_map(|slice| slice.devices.iter().cloned()).collect();
        self.inventories.insert(node.to_owned(), inventory);
    }
}

impl Devices {
    pub fn node_of_slice(&self, name: &str) -> Option<&str> {
        self.node_of_slice.get(name).map(String::as_str)
    }

    pub fn on_node(&self, node: &str) -> Inventory {
        self.inventories.get(node).cloned().unwrap_or_default()
    }

    pub(super) fn is_allocated(&self, device: &Device) -> bool {
        !device.pool.is_empty()
            && self.allocated.contains_key(&(device.driver.clone(), device.pool.clone(), device.name.clone()))
    }

    fn class_serving(&self, resource: &str) -> Option<(&String, &Class)> {
        match resource.strip_prefix(IMPLICIT_RESOURCE) {
            Some(name) => self.classes.get_key_value(name),
            None => {
                self.classes.iter().find(|(_, class)| class.extended_resource.as_deref() == Some(resource))
            }
        }
    }

    fn extended_resources(&self, inventory: &Inventory) -> Vec<(String, i64)> {
        let mut served = Vec::new();
        for (name, class) in self.classes.iter().filter(|_| !inventory.is_empty()) {
            let is_member =
                |device: &&Arc<Device>| class.selectors.iter().all(|it| it.selects(device) == Ok(true));
            let members = inventory.iter().filter(is_member).count() as i64;
            if members > 0 {
                let names =
                    class.extended_resource.clone().into_iter().chain([format!("{IMPLICIT_RESOURCE}{name}")]);
                served.extend(names.map(|name| (name, members)));
            }
        }
        served
    }

    /// Adds what DRA serves with these devices, where no device plugin does. The scheduler counts it all the same.
    pub fn add_extended_resources(&self, inventory: &Inventory, resources: &mut Resources) {
        for (name, amount) in self.extended_resources(inventory) {
            if resources.get(&name) == 0 {
                resources.set(&name, amount);
            }
        }
    }

    /// What a pod asks of the node that it goes to. For a pod that has a node, that is what its successor will ask.
    /// `stays` says whether an allocation with this reach outlasts the nodes that are leaving.
    pub(crate) fn resolve(
        &self,
        pod: &Pod,
        stays: impl Fn(&[NodeTerm]) -> bool,
    ) -> Result<DeviceNeeds, String> {
        let mut needs = DeviceNeeds::default();
        for (at, source) in pod.shape.resource_claims.iter().enumerate() {
            let is_renewed = pod.node.is_some() && matches!(source, ClaimSource::Template(_));
            let claim = self.claim_of(pod, at).filter(|_| !is_renewed);
            match claim
                .and_then(|it| it.allocation.as_ref())
                .filter(|it| it.reach.is_empty() || stays(&it.reach))
            {
                Some(allocation) => needs.allocated.push((source.to_string(), allocation.reach.clone())),
                None => needs.claims.push(self.need(pod, source, claim)?),
            }
        }
        needs.claims.extend(self.extended_needs(pod));
        Ok(needs)
    }

    /// What a pod that counts as on a node has yet to get of the node's devices.
    pub(super) fn unmet_needs(&self, pod: &Pod, inventory: &Inventory) -> Vec<Need> {
        let is_met = |claim: Option<&Claim>| {
            let is_here = |(driver, pool, _): &DeviceId| {
                inventory.iter().any(|it| it.driver == *driver && it.pool == *pool)
            };
            claim
                .and_then(|it| it.allocation.as_ref())
                .is_some_and(|it| it.reach.is_empty() || it.devices.iter().any(is_here))
        };
        let unmet =
            pod.shape.resource_claims.iter().enumerate().filter(|(at, _)| !is_met(self.claim_of(pod, *at)));
        let mut needs: Vec<_> =
            unmet.filter_map(|(at, source)| self.need(pod, source, self.claim_of(pod, at)).ok()).collect();
        if !is_met(pod.extended_resource_claim.as_ref().and_then(|name| self.claim(pod, name))) {
            needs.extend(self.extended_needs(pod));
        }
        needs
    }

    fn claim(&self, pod: &Pod, name: &str) -> Option<&Claim> {
        self.claims.get(&format!("{}/{name}", pod.shape.namespace)).map(Arc::as_ref)
    }

    fn claim_of(&self, pod: &Pod, at: usize) -> Option<&Claim> {
        match &pod.shape.resource_claims[at] {
            ClaimSource::Named(name) => self.claim(pod, name),
            ClaimSource::Template(_) => self.claim(pod, pod.generated_claims.get(at)?.as_ref()?),
        }
    }

    fn need(&self, pod: &Pod, source: &ClaimSource, claim: Option<&Claim>) -> Result<Need, String> {
        let id = |name: &str| format!("{}/{name}", pod.shape.namespace);
        let own = claim.map(|claim| &claim.spec);
        let (spec, origin) = match source {
            ClaimSource::Named(name) => (own, Origin::Shared(id(name).into())),
            ClaimSource::Template(name) => (own.or_else(|| self.templates.get(&id(name))), Origin::Template),
        };
        let mut spec = ClaimSpec::clone(spec.ok_or_else(|| format!("{source} does not exist"))?);
        if claim.is_some_and(|claim| claim.is_deleted) {
            return Err(format!("{source} is being deleted"));
        } else if let Some(feature) = spec.unmodelled {
            return Err(format!("{source} uses {feature}, which Tenon does not model"));
        }
        for request in spec.requests.iter_mut().flatten() {
            let class = self.classes.get(&request.class);
            let class = class.ok_or_else(|| {
                format!("{source} needs DeviceClass {}, which does not exist", request.class)
            })?;
            request.selectors.splice(..0, class.selectors.iter().cloned());
            if let Some(problem) = request.selectors.iter().find_map(|selector| selector.problem()) {
                return Err(format!("{source}: {problem}"));
            }
        }
        Ok(Need { title: Title(source.to_string().into()), origin, spec })
    }

    fn extended_needs(&self, pod: &Pod) -> impl Iterator<Item = Need> {
        pod.shape.requests.extended().filter_map(|(resource, amount)| {
            let (name, class) = self.class_serving(resource)?;
            let (selectors, count) = (class.selectors.clone(), Some(usize::try_from(amount).ok()?));
            let requests =
                vec![vec![Request { name: resource.to_owned(), class: name.clone(), selectors, count }]];
            let spec = ClaimSpec { requests, ..ClaimSpec::default() };
            Some(Need { title: Title(resource.into()), origin: Origin::ExtendedResource, spec })
        })
    }

    /// The drivers whose devices belong to no one node, and that the pod's claims select.
    pub(crate) fn network_drivers(&self, needs: &DeviceNeeds) -> BTreeSet<&str> {
        let requests = || needs.claims.iter().flat_map(|need| need.spec.requests.iter().flatten());
        let devices = self.inventories.get("").into_iter().flat_map(|inventory| inventory.iter());
        devices
            .filter(|device| requests().any(|it| it.selects(device) == Ok(true)))
            .map(|it| it.driver.as_str())
            .collect()
    }

    pub(super) fn has_classes(&self) -> bool {
        !self.classes.is_empty()
    }
}
