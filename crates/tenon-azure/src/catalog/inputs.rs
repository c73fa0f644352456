//! What a class makes of a size: its image, its OS disk and the room left for pods.

use std::collections::BTreeMap;

use tenon_api::{Labels, Quantity, Resources, names::resource};
use tenon_planner::NodeFeatures;

use super::{
    gpus::GpuSupport,
    sku::{Placement, Sku},
};
use crate::{
    bootstrap,
    class::{
        Architecture, AzureNodeClassSpec, AzureNodeClassStatus, DeclaredDevices, OsDiskType, ReservedUnits,
        ResolvedImage,
    },
    labels,
    sizes::SizeName,
};

const MIB: i64 = 1 << 20;
const EVICTION_MEMORY_MIB: i64 = 100;
const EVICTION_DISK_PERCENT: i64 = 10;
const LARGEST_EPHEMERAL_GIB: u64 = 2040;
/// The fewest with which AKS supports LocalDNS.
const LOCAL_DNS_VCPUS: u32 = 4;

/// The parts of a class that shape its catalog. Classes with equal inputs share one.
#[derive(Clone, Debug, PartialEq)]
pub struct CatalogInputs {
    pub(crate) images: Vec<ResolvedImage>,
    pub(crate) labels: Labels,
    pub(crate) os_disk_gib: i32,
    pub(crate) managed_disk_only: bool,
    pub(crate) ultra_ssd: bool,
    pub(crate) encryption_at_host: bool,
    pub(crate) trusted_launch: bool,
    pub(crate) artifact_streaming: bool,
    pub(crate) local_dns: bool,
    pub(crate) gpus: GpuSupport,
    pub(crate) devices: Vec<DeclaredDevices>,
    pub(crate) reservations: Vec<ReservedUnits>,
    pub(crate) node_features: NodeFeatures,
    pub(crate) max_pods: i64,
    pub(crate) kube_reserved: BTreeMap<String, i64>,
    pub(crate) system_reserved: BTreeMap<String, i64>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidReservedAmount(String);

impl Default for CatalogInputs {
    fn default() -> Self {
        Self::with_default_reserved(&AzureNodeClassSpec::default())
    }
}

impl CatalogInputs {
    /// Without Azure to ask, the class is taken to have an image for every size.
    pub fn from_class(spec: &AzureNodeClassSpec) -> Result<Self, InvalidReservedAmount> {
        let kubelet = spec.kubelet.clone().unwrap_or_default();
        Ok(Self {
            kube_reserved: amounts("kubeReserved", &kubelet.kube_reserved)?,
            system_reserved: amounts("systemReserved", &kubelet.system_reserved)?,
            ..Self::with_default_reserved(spec)
        })
    }

    /// Adds the labels of an AKS node whose values only Azure can tell. They are copied from a `node` of the cluster.
    /// Without one they get a stand-in, which is enough for the add-ons, since those ask only that a label exists.
    pub fn guess_cluster_labels(&mut self, node: Option<&Labels>) {
        if !self.labels.contains_key("kubernetes.azure.com/role") {
            return;
        }
        let of_overlay = [labels::SUBNET, labels::VNET_GUID]
            .into_iter()
            .filter(|_| self.labels.contains_key(labels::OVERLAY));
        for key in Vec::from_iter(of_overlay.chain([labels::CLUSTER, labels::KUBELET_IDENTITY])) {
            let known = node.and_then(|node| node.get(key)).map_or("unknown", String::as_str);
            self.labels.entry(key.to_owned()).or_insert_with(|| known.to_owned());
        }
    }

    /// For a label that follows from a field which only an AKSNodeClass has.
    pub fn add_label(&mut self, key: &str, value: &str) {
        self.labels.insert(key.to_owned(), value.to_owned());
    }

    /// Takes the members of the class's capacity reservation group from its status, where the controller has put them.
    #[must_use]
    pub fn with_reservations(self, spec: &AzureNodeClassSpec, status: Option<&AzureNodeClassStatus>) -> Self {
        let members = status.into_iter().flat_map(|status| &status.capacity_reservations);
        Self { reservations: members.filter(|it| spec.has_reservation(&it.id)).cloned().collect(), ..self }
    }

    /// The reservation that an on-demand VM of this size and zone is associated with.
    pub(crate) fn reservation(&self, size: &str, zone: Option<&str>) -> Option<&ReservedUnits> {
        self.reservations.iter().find(|it| it.size.eq_ignore_ascii_case(size) && it.zone.as_deref() == zone)
    }

    fn with_default_reserved(spec: &AzureNodeClassSpec) -> Self {
        Self {
            images: ResolvedImage::of_family(spec, None),
            labels: bootstrap::labels(spec, None, None),
            os_disk_gib: spec.os_disk_gib(),
            managed_disk_only: spec.os_disk_type == Some(OsDiskType::Managed),
            ultra_ssd: spec.ultra_ssd_enabled == Some(true),
            encryption_at_host: spec.encrypts_at_host(),
            trusted_launch: spec.trusted_launch().is_some(),
            artifact_streaming: spec.streams_artifacts(),
            local_dns: spec.active_local_dns().is_some(),
            gpus: GpuSupport::of(spec),
            devices: spec.devices.clone(),
            reservations: Vec::new(),
            node_features: NodeFeatures::of_kubelet(|_| true),
            max_pods: spec.pods_per_node().into(),
            kube_reserved: BTreeMap::new(),
            system_reserved: BTreeMap::new(),
        }
    }

    /// The image that the size boots, or `None` if the class cannot use the size.
    pub(crate) fn image_for(&self, sku: &Sku) -> Option<&ResolvedImage> {
        let suitable = (sku.encryption_at_host || !self.encryption_at_host)
            && (sku.trusted_launch || !self.trusted_launch)
            && (sku.architecture == Some(Architecture::Amd64) || !self.artifact_streaming)
            && (sku.vcpus >= LOCAL_DNS_VCPUS || !self.local_dns);
        self.images.iter().filter(|_| suitable).find(|image| {
            let gen2 = image.hyper_v_generation == 2;
            Some(image.architecture) == sku.architecture
                && if gen2 { sku.gen2 } else { sku.gen1 }
                && (!sku.needs_nvme || (gen2 && image.nvme))
                && (!self.trusted_launch || (gen2 && image.trusted_launch))
        })
    }

    /// Where the OS disk fits on the host. `None` means a managed disk.
    pub(crate) fn ephemeral_placement(&self, sku: &Sku) -> Option<Placement> {
        let gib = u64::try_from(self.os_disk_gib).ok().filter(|gib| *gib <= LARGEST_EPHEMERAL_GIB)?;
        let needed_mib = (gib + u64::from(self.trusted_launch)) * 1024;
        let fitting = sku.local_disks.iter().find(|(_, mib)| *mib >= needed_mib);
        fitting.filter(|_| !self.managed_disk_only).map(|(placement, _)| *placement)
    }

    pub(crate) fn capacity(&self, sku: &Sku) -> Resources {
        // The hypervisor and the kernel keep up to 7.5% of memory; partitions and inodes, 4% of a disk.
        let memory = sku.memory_mib as i64 * 925 / 1000 * MIB;
        let disk = i64::from(self.os_disk_gib) * 1024 * 96 / 100 * MIB;
        let mut capacity = Resources::new(i64::from(sku.vcpus_available) * 1000, memory, self.max_pods);
        capacity.ephemeral_storage = disk;
        if let Some(name) = SizeName::parse(&sku.name).filter(|_| sku.has_gpu()) {
            let gpu = format!("{}.com/gpu", name.gpu_manufacturer());
            capacity.set(&gpu, sku.gpus.into());
        }
        capacity
    }

    pub(crate) fn allocatable(&self, sku: &Sku) -> Resources {
        let mut left = self.capacity(sku);
        left.memory -= EVICTION_MEMORY_MIB * MIB;
        left.ephemeral_storage -= left.ephemeral_storage * EVICTION_DISK_PERCENT / 100;
        for (name, amount) in self.kube_reserved(sku).iter().chain(&self.system_reserved) {
            left.set(name, left.get(name).saturating_sub(*amount).max(0));
        }
        left
    }

    fn kube_reserved(&self, sku: &Sku) -> BTreeMap<String, i64> {
        let cpu = match i64::from(sku.vcpus_available) {
            ..=1 => 60,
            cores @ 2..=4 => 60 + cores * 20,
            cores => 100 + cores * 10,
        };
        let memory = (20 * self.max_pods + 50).min(sku.memory_mib as i64 / 4) * MIB;
        let mut reserved = BTreeMap::from([(resource::CPU.into(), cpu), (resource::MEMORY.into(), memory)]);
        reserved.extend(self.kube_reserved.clone());
        reserved
    }

    /// The flags that make a kubelet's allocatable the one predicted here.
    pub(crate) fn kubelet_flags(&self, sku: &Sku) -> BTreeMap<&'static str, String> {
        let listed = |amounts: &BTreeMap<String, i64>| {
            let pairs =
                amounts.iter().map(|(name, amount)| format!("{name}={}", Quantity::of(name, *amount)));
            pairs.collect::<Vec<_>>().join(",")
        };
        let eviction = format!(
            "memory.available<{EVICTION_MEMORY_MIB}Mi,nodefs.available<{EVICTION_DISK_PERCENT}%,nodefs.inodesFree<5%"
        );
        let flags = [
            ("max-pods", self.max_pods.to_string()),
            ("kube-reserved", listed(&self.kube_reserved(sku))),
            ("system-reserved", listed(&self.system_reserved)),
            ("eviction-hard", eviction),
        ];
        flags.into_iter().filter(|(_, value)| !value.is_empty()).collect()
    }
}

fn amounts(
    field: &str,
    reserved: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, i64>, InvalidReservedAmount> {
    let amount = |(name, text): (&String, &String)| {
        let quantity = text.parse::<Quantity>().ok().filter(|quantity| !quantity.is_negative());
        let invalid = || {
            InvalidReservedAmount(format!(
                "kubelet.{field}.{name}: {text:?} is not a quantity of zero or more"
            ))
        };
        Ok((name.clone(), quantity.ok_or_else(invalid)?.amount(name)))
    };
    reserved.iter().map(amount).collect()
}
