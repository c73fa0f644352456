//! One VM size as the Resource SKUs listing describes it. Parsing is lenient: a value that Azure
//! adds tomorrow must not cost the other sizes on its page.

use serde::Deserialize;

use crate::{class::Architecture, sizes::Size};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sku {
    pub name: String,
    /// The quota family, in lower case: the listing and the usages differ in theirs.
    pub family: String,
    /// What quota counts, even for a constrained size.
    pub vcpus: u32,
    pub vcpus_available: u32,
    pub memory_mib: u64,
    /// `None` for an architecture that Tenon does not know.
    pub architecture: Option<Architecture>,
    pub gpus: u32,
    pub max_data_disks: Option<u32>,
    pub gen1: bool,
    pub gen2: bool,
    pub needs_nvme: bool,
    /// Room for an ephemeral OS disk in MiB, in order of preference.
    pub local_disks: Vec<(Placement, u64)>,
    pub premium_storage: bool,
    pub accelerated_networking: bool,
    pub encryption_at_host: bool,
    pub trusted_launch: bool,
    pub spot: bool,
    /// The subscription may not use this size anywhere in the region.
    pub restricted: bool,
    pub zones: Vec<String>,
    pub restricted_zones: Vec<String>,
    pub ultra_ssd_zones: Vec<String>,
    pub ultra_ssd_regional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Nvme,
    Cache,
    Resource,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    resource_type: Option<String>,
    name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    family: Option<String>,
    location_info: Option<Vec<LocationInfo>>,
    capabilities: Option<Vec<Capability>>,
    restrictions: Option<Vec<Restriction>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LocationInfo {
    location: Option<String>,
    zones: Option<Vec<String>>,
    zone_details: Option<Vec<ZoneDetails>>,
}

#[derive(Deserialize)]
struct ZoneDetails {
    name: Option<Vec<String>>,
    /// Real replies carry the zones here, beside a null `name`.
    #[serde(rename = "Name")]
    capitalized_name: Option<Vec<String>>,
    capabilities: Option<Vec<Capability>>,
}

#[derive(Deserialize)]
struct Capability {
    name: Option<String>,
    value: Option<serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Restriction {
    r#type: Option<String>,
    values: Option<Vec<String>>,
    restriction_info: Option<RestrictionInfo>,
}

#[derive(Default, Deserialize)]
struct RestrictionInfo {
    locations: Option<Vec<String>>,
    zones: Option<Vec<String>>,
}

struct Capabilities<'a>(&'a Option<Vec<Capability>>);

impl Capabilities<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        let named = |entry: &&Capability| entry.name.as_ref().is_some_and(|n| n.eq_ignore_ascii_case(name));
        self.0.iter().flatten().find(named)?.value.as_ref()?.as_str()
    }

    fn number(&self, name: &str) -> Option<f64> {
        self.text(name)?.trim().parse().ok().filter(|number| (0.0..1e15).contains(number))
    }

    fn is(&self, name: &str) -> bool {
        self.lists(name, "true") == Some(true)
    }

    fn lists(&self, name: &str, item: &str) -> Option<bool> {
        Some(self.text(name)?.split(',').any(|listed| listed.trim().eq_ignore_ascii_case(item)))
    }
}

impl Sku {
    /// Reads one item of the listing; `None` unless it is a VM size. A size whose details cannot be
    /// read keeps its name, so that it is unusable and yet not taken for retired.
    pub fn parse(item: &str, location: &str) -> Option<Self> {
        let head: Head = serde_json::from_str(item).ok()?;
        let name = head.name.filter(|_| head.resource_type.as_deref() == Some("virtualMachines"))?;
        let entry: Entry = serde_json::from_str(item).unwrap_or_default();
        let can = Capabilities(&entry.capabilities);
        let vcpus = can.number("vCPUs").unwrap_or(0.0);
        let mut sku = Self {
            name,
            family: entry.family.as_deref().unwrap_or_default().to_lowercase(),
            vcpus: vcpus as u32,
            vcpus_available: can.number("vCPUsAvailable").unwrap_or(vcpus) as u32,
            memory_mib: can.number("MemoryGB").map_or(0, |gib| (gib.min(1e6) * 1024.0) as u64),
            architecture: Architecture::from_azure(can.text("CpuArchitectureType")),
            gpus: can.number("GPUs").map_or(0, |count| count.ceil() as u32),
            max_data_disks: can.number("MaxDataDiskCount").map(|count| count as u32),
            gen1: can.lists("HyperVGenerations", "V1").unwrap_or(true),
            gen2: can.lists("HyperVGenerations", "V2").unwrap_or(false),
            needs_nvme: can.lists("DiskControllerTypes", "SCSI") == Some(false),
            local_disks: local_disks(&can),
            premium_storage: can.is("PremiumIO"),
            accelerated_networking: can.is("AcceleratedNetworkingEnabled"),
            encryption_at_host: can.is("EncryptionAtHostSupported"),
            trusted_launch: !can.is("TrustedLaunchDisabled"),
            spot: can.is("LowPriorityCapable"),
            ultra_ssd_regional: can.is("UltraSSDAvailable"),
            ..Self::default()
        };
        sku.locate(entry, location);
        Some(sku)
    }

    fn locate(&mut self, entry: Entry, location: &str) {
        let here = |name: &String| name.eq_ignore_ascii_case(location);
        match entry.location_info.into_iter().flatten().find(|info| info.location.as_ref().is_some_and(here))
        {
            None => self.restricted = true,
            Some(info) => {
                self.zones = info.zones.unwrap_or_default();
                self.zones.sort();
                for details in info.zone_details.into_iter().flatten() {
                    if Capabilities(&details.capabilities).is("UltraSSDAvailable") {
                        self.ultra_ssd_zones
                            .extend(details.name.or(details.capitalized_name).unwrap_or_default());
                    }
                }
            }
        }
        for restriction in entry.restrictions.into_iter().flatten() {
            let info = restriction.restriction_info.unwrap_or_default();
            if !info.locations.iter().chain(&restriction.values).flatten().any(here) {
                continue;
            }
            match restriction.r#type.as_deref() {
                Some("Location") => self.restricted = true,
                Some("Zone") => self.restricted_zones.extend(info.zones.unwrap_or_default()),
                // If an unknown kind of restriction does bind, the first launch finds out.
                _ => {}
            }
        }
    }

    pub fn has_gpu(&self) -> bool {
        self.gpus > 0
    }
}

fn local_disks(can: &Capabilities<'_>) -> Vec<(Placement, u64)> {
    if !can.is("EphemeralOSDiskSupported") {
        return Vec::new();
    }
    let allowed = |placement: &str| can.lists("SupportedEphemeralOSDiskPlacements", placement);
    let mib = |name: &str, per_mib: f64| (can.number(name).unwrap_or(0.0) / per_mib) as u64;
    [
        (Placement::Nvme, allowed("NvmeDisk").unwrap_or(false), mib("NvmeDiskSizeInMiB", 1.0)),
        (Placement::Cache, allowed("CacheDisk").unwrap_or(true), mib("CachedDiskBytes", 1048576.0)),
        (Placement::Resource, allowed("ResourceDisk").unwrap_or(true), mib("MaxResourceVolumeMB", 1.0)),
    ]
    .into_iter()
    .filter_map(|(placement, allowed, mib)| (allowed && mib > 0).then_some((placement, mib)))
    .collect()
}

impl From<&Size> for Sku {
    fn from(size: &Size) -> Self {
        let disks = [
            (Placement::Nvme, size.nvme_disk_mib),
            (Placement::Cache, size.cache_disk_mib),
            (Placement::Resource, size.temp_disk_mib),
        ];
        let zones: Vec<_> = ["1", "2", "3"].map(String::from).into();
        Self {
            name: size.name.clone(),
            family: size.family.to_lowercase(),
            vcpus: size.vcpus,
            vcpus_available: size.vcpus_available,
            memory_mib: size.memory_mib,
            architecture: Some(size.arch),
            gpus: size.gpus,
            max_data_disks: Some(size.max_data_disks),
            gen1: size.hyper_v_generations.contains("V1"),
            gen2: size.hyper_v_generations.contains("V2"),
            needs_nvme: size.disk_controllers == "NVMe",
            local_disks: disks.into_iter().filter(|(_, mib)| *mib > 0).collect(),
            premium_storage: size.premium_storage,
            accelerated_networking: size.accelerated_networking,
            encryption_at_host: size.premium_storage,
            trusted_launch: size.arch == Architecture::Amd64,
            spot: true,
            // The table does not say where Ultra Disks are on offer.
            ultra_ssd_zones: if size.premium_storage { zones.clone() } else { Vec::new() },
            zones,
            ..Self::default()
        }
    }
}
