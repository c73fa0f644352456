//! VM sizes and their prices.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome, Reply, Request, server_error};
use super::{LOCATION, ZONES};
use crate::CatalogMode;

pub const PRICES_PATH: &str = "/api/retail/prices";
/// The one other region that has a price list, and its prices as a multiple.
const OTHER_REGION: (&str, f64) = ("westeurope", 1.25);
const PRICES_PER_PAGE: usize = 1000;
const SMALLEST_OS_DISK_MIB: u64 = 30 * 1024;

/// One row of the size table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    pub name: String,
    pub family: String,
    pub vcpus: u32,
    pub vcpus_available: u32,
    pub memory_mib: u64,
    /// `amd64` or `arm64`.
    pub arch: String,
    pub gpus: u32,
    pub max_data_disks: u32,
    /// Such as `V1,V2`.
    #[serde(rename = "hyperVGenerations")]
    pub hyper_v_generations: String,
    /// Such as `SCSI,NVMe`.
    pub disk_controllers: String,
    pub cache_disk_mib: u64,
    pub temp_disk_mib: u64,
    pub nvme_disk_mib: u64,
    pub premium_storage: bool,
    pub accelerated_networking: bool,
    /// The Linux list price, in USD an hour.
    pub price: Option<f64>,
    /// In place of the spot price and the savings plan's rates that the emulator would invent.
    #[serde(default)]
    pub other_prices: Option<OtherPrices>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OtherPrices {
    pub spot: Option<f64>,
    /// For one year and for three.
    pub savings_plan: [Option<f64>; 2],
}

impl Size {
    /// 15% to 40% of the list price, fixed by family.
    pub fn spot_price(&self) -> Option<f64> {
        let hash =
            self.family.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let invented = self.price.map(|price| (price * f64::from(15 + hash % 26) * 1e4).round() / 1e6);
        self.other_prices.map_or(invented, |given| given.spot)
    }

    fn savings_plan_rates(&self, factor: f64) -> Vec<Value> {
        let invented = [0.75, 0.55].map(|share| self.price.map(|price| price * share));
        let rates = self
            .other_prices
            .map_or(invented, |given| given.savings_plan)
            .into_iter()
            .zip(["1 Year", "3 Years"]);
        rates
            .filter_map(|(rate, term)| {
                Some(json!({"term": term, "retailPrice": rate? * factor, "unitPrice": rate? * factor}))
            })
            .collect()
    }

    pub fn nvidia_gpus(&self) -> u32 {
        let amd = ["MI300X", "V710", "V620"].iter().any(|model| self.name.contains(model))
            || (self.name.starts_with("Standard_NV") && self.name.ends_with("as_v4"));
        if amd { 0 } else { self.gpus }
    }

    pub(super) fn azure_arch(&self) -> &'static str {
        if self.arch == "arm64" { "Arm64" } else { "x64" }
    }

    /// The local disks that can hold an ephemeral OS disk, with their MiB.
    pub(super) fn placements(&self) -> impl Iterator<Item = (&'static str, u64)> {
        [
            ("CacheDisk", self.cache_disk_mib),
            ("ResourceDisk", self.temp_disk_mib),
            ("NvmeDisk", self.nvme_disk_mib),
        ]
        .into_iter()
        .filter(|(_, mib)| *mib >= SMALLEST_OS_DISK_MIB)
    }

    fn capabilities(&self) -> Vec<Value> {
        let flag = |on: bool| if on { "True" } else { "False" }.to_owned();
        let unless_zero = |amount: u64| if amount == 0 { String::new() } else { amount.to_string() };
        let placements: Vec<&str> = self.placements().map(|(name, _)| name).collect();
        [
            ("vCPUs", self.vcpus.to_string()),
            ("vCPUsAvailable", self.vcpus_available.to_string()),
            ("MemoryGB", (self.memory_mib as f64 / 1024.0).to_string()),
            ("CpuArchitectureType", self.azure_arch().to_owned()),
            ("GPUs", unless_zero(self.gpus.into())),
            ("MaxDataDiskCount", self.max_data_disks.to_string()),
            ("HyperVGenerations", self.hyper_v_generations.clone()),
            ("DiskControllerTypes", self.disk_controllers.clone()),
            ("CachedDiskBytes", unless_zero(self.cache_disk_mib << 20)),
            ("MaxResourceVolumeMB", self.temp_disk_mib.to_string()),
            ("NvmeDiskSizeInMiB", unless_zero(self.nvme_disk_mib)),
            ("EphemeralOSDiskSupported", flag(!placements.is_empty())),
            ("SupportedEphemeralOSDiskPlacements", placements.join(",")),
            ("PremiumIO", flag(self.premium_storage)),
            ("AcceleratedNetworkingEnabled", flag(self.accelerated_networking)),
            ("EncryptionAtHostSupported", flag(true)),
            ("LowPriorityCapable", flag(true)),
        ]
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect()
    }

    /// The size's meters, among them those that a client must skip.
    fn meters(&self) -> impl Iterator<Item = (&Self, &'static str, &'static str, f64)> {
        let times = |factor: f64| self.price.map(|list| list * factor);
        let meters = [
            (" Windows", "", times(1.9)),
            ("", "", self.price),
            ("", " Spot", self.spot_price()),
            ("", " Low Priority", times(0.1)),
        ];
        meters.into_iter().filter_map(move |(product, meter, price)| Some((self, product, meter, price?)))
    }
}

impl Cloud {
    pub fn size(&self, name: &str) -> Option<&Size> {
        self.options.sizes.iter().find(|size| size.name.eq_ignore_ascii_case(name))
    }

    pub fn skus(&mut self, request: &Request) -> Outcome {
        let (mode, skip) = (self.faults.catalog, request.skip());
        if mode == CatalogMode::Error || (mode == CatalogMode::Broken && skip > 0) {
            return Err(server_error());
        }
        let elsewhere = request.parameter("$filter").is_some_and(|it| !it.contains(&format!("'{LOCATION}'")));
        if mode == CatalogMode::Empty || elsewhere {
            return Ok(Reply::list([]));
        }
        if skip == 0 {
            self.faults.begin_listing();
        }
        let sizes = &self.options.sizes;
        let end = skip.saturating_add(sizes.len().div_ceil(3));
        let mut page: Vec<Value> = (sizes.iter().enumerate().take(end).skip(skip))
            .filter(|(index, size)| {
                (mode != CatalogMode::Partial || index % 4 == 0) && self.faults.lists(&size.name)
            })
            .map(|(_, size)| self.sku(size))
            .collect();
        if skip == 0 {
            page.push(json!({"resourceType": "disks", "name": "Premium_LRS", "size": "P10", "locations": [LOCATION]}));
        }
        let next = (end < sizes.len()).then(|| request.link(&end.to_string()));
        Ok(Reply::ok(json!({"value": page, "nextLink": next})))
    }

    fn sku(&self, size: &Size) -> Value {
        let restricted = self.faults.restricted.iter().filter(|(name, _)| *name == size.name);
        let restrictions: Vec<Value> = restricted
            .map(|(_, zone)| {
                json!({
                    "type": if zone.is_some() { "Zone" } else { "Location" },
                    "values": [LOCATION],
                    "restrictionInfo": {"locations": [LOCATION], "zones": zone.as_slice()},
                    "reasonCode": "NotAvailableForSubscription",
                })
            })
            .collect();
        let mut sku = json!({
            "resourceType": "virtualMachines",
            "name": size.name,
            "tier": "Standard",
            "size": size.name.trim_start_matches("Standard_"),
            "family": size.family,
            "locations": [LOCATION],
            "locationInfo": [{"location": LOCATION, "zones": ZONES, "zoneDetails": []}],
            "restrictions": restrictions,
        });
        sku["capabilities"] = size.capabilities().into();
        sku
    }

    pub fn prices(&self, request: &Request) -> Outcome {
        if self.faults.prices_down {
            return Err(ArmError::new(503, "ServiceUnavailable", "The service is unavailable."));
        }
        let filter = request.parameter("$filter").unwrap_or_default();
        let is_other = filter.contains(&format!("armRegionName eq '{}'", OTHER_REGION.0));
        let (region, factor) = if is_other { OTHER_REGION } else { (LOCATION, 1.0) };
        let wanted =
            [("armRegionName", region), ("serviceName", "Virtual Machines")].iter().all(|(field, value)| {
                !filter.contains(field) || filter.contains(&format!("{field} eq '{value}'"))
            });
        let sizes = if wanted { self.options.sizes.as_slice() } else { &[] };
        let mut meters = sizes.iter().flat_map(Size::meters).skip(request.skip());
        let items: Vec<Value> = (meters.by_ref().take(PRICES_PER_PAGE))
            .map(|(size, product, meter, price)| {
                let sku = format!("{}{meter}", size.name.trim_start_matches("Standard_").replace('_', " "));
                json!({
                    "currencyCode": "USD",
                    "retailPrice": price * factor,
                    "unitPrice": price * factor,
                    "savingsPlan": (product, meter).eq(&("", "")).then(|| size.savings_plan_rates(factor)),
                    "armRegionName": region,
                    "armSkuName": size.name,
                    "productName": format!("Virtual Machines {} Series{product}", size.family),
                    "skuName": sku,
                    "meterName": sku,
                    "serviceName": "Virtual Machines",
                    "serviceFamily": "Compute",
                    "unitOfMeasure": "1 Hour",
                    "type": "Consumption",
                })
            })
            .collect();
        let next = meters.next().map(|_| request.link(&(request.skip() + PRICES_PER_PAGE).to_string()));
        let mut body = json!({"Count": items.len(), "NextPageLink": next});
        body["Items"] = items.into();
        Ok(Reply::ok(body))
    }
}
