//! From sizes, prices and a class's inputs to the planner's catalog.

use std::{collections::HashMap, sync::Arc};

use tenon_api::{
    Labels,
    names::{NO_ZONE, ON_DEMAND, SPOT, label},
};
use tenon_planner::{Billing, Catalog, InstanceType, Offering, reserved::Reservation};

use super::{
    inputs::CatalogInputs,
    prices::{self, Prices},
    quota,
    sku::Sku,
};
use crate::{labels, sizes::SizeName};

const DISK_DRIVER: &str = "disk.csi.azure.com";

pub(crate) struct Builder<'a> {
    inputs: &'a CatalogInputs,
    prices: &'a Prices,
    location: &'a str,
    offers_spot: bool,
    offering_labels: HashMap<(String, bool), Arc<Labels>>,
    quotas: HashMap<Vec<String>, Arc<[String]>>,
}

impl<'a> Builder<'a> {
    pub fn new(inputs: &'a CatalogInputs, prices: &'a Prices, location: &'a str, offers_spot: bool) -> Self {
        Self {
            inputs,
            prices,
            location,
            offers_spot,
            offering_labels: HashMap::new(),
            quotas: HashMap::new(),
        }
    }

    /// Each size comes with whether it may still be launched.
    pub fn catalog<'s>(mut self, sizes: impl Iterator<Item = (&'s Sku, bool)>) -> Catalog {
        let mut catalog = Catalog::new(sizes.filter_map(|(sku, listed)| self.instance_type(sku, listed)));
        catalog.node_features = self.inputs.node_features;
        catalog.label_keys.extend(labels::DECIDED.map(String::from));
        catalog.selectable_labels.insert(labels::MODE.into(), vec!["user".into(), "system".into()]);
        super::add_disk_types(&mut catalog);
        let reservations = self.inputs.reservations.iter().filter_map(|member| {
            let size =
                catalog.instance_types().iter().find(|size| size.name.eq_ignore_ascii_case(&member.size))?;
            Some(Reservation { id: member.id.as_str().into(), size: size.name.clone(), units: member.units })
        });
        catalog.reservations = reservations.collect();
        catalog
    }

    fn instance_type(&mut self, sku: &Sku, listed: bool) -> Option<InstanceType> {
        // Confidential sizes need a kind of VM that a class cannot ask for; small ones starve the kubelet.
        let name = SizeName::parse(&sku.name).filter(|name| !name.is_confidential())?;
        if sku.vcpus_available < 2 || sku.memory_mib < 3584 {
            return None;
        }
        let image = self.inputs.image_for(sku)?;
        // The size stays in the catalog, so that a node which already has it keeps its price.
        let listed = listed && self.inputs.gpus.admits(sku, &name);
        let mut labels = size_labels(sku, &name);
        labels.insert(label::ARCH.into(), image.architecture.as_str().into());
        labels.insert(label::REGION.into(), self.location.into());
        labels.extend(self.inputs.labels.clone());

        let zones = sku.zones.iter().map(|zone| Some(zone.as_str())).chain([None]);
        let priorities = if sku.spot && self.offers_spot { &[false, true][..] } else { &[false] };
        let mut offerings = Vec::with_capacity(priorities.len() * (sku.zones.len() + 1));
        for &spot in priorities {
            offerings.extend(zones.clone().map(|zone| self.offering(sku, zone, spot, listed)));
        }
        let (capacity, declared) =
            (self.inputs.capacity(sku), self.inputs.devices.iter().flat_map(|it| it.on(&sku.name)).collect());
        Some(InstanceType {
            name: sku.name.clone(),
            labels,
            devices: super::nvidia_devices(&sku.name, &capacity).corrected_by(&declared),
            capacity,
            allocatable: self.inputs.allocatable(sku),
            volume_slots: sku
                .max_data_disks
                .map(|slots| (DISK_DRIVER.to_owned(), slots))
                .into_iter()
                .collect(),
            quota_units: sku.vcpus.into(),
            billing: Billing {
                flexibility: super::flexibility(&sku.name),
                disk_price: (self.disk_price(sku) * 1e6).round() / 1e6,
                savings_plan_rates: self.prices.savings_plan_rates(&sku.name),
            },
            offerings,
        })
    }

    fn disk_price(&self, sku: &Sku) -> f64 {
        match self.inputs.ephemeral_placement(sku) {
            Some(_) => 0.0,
            None => prices::managed_disk(self.inputs.os_disk_gib, sku.premium_storage),
        }
    }

    fn offering(&mut self, sku: &Sku, zone: Option<&str>, spot: bool, listed: bool) -> Offering {
        let among = |zones: &[String]| zone.is_some_and(|zone| zones.iter().any(|listed| listed == zone));
        let ultra_ssd = if zone.is_some() { among(&sku.ultra_ssd_zones) } else { sku.ultra_ssd_regional };
        let disk = self.disk_price(sku);
        let zone_label = zone_label(self.location, zone);
        let labels = self.offering_labels.entry((zone_label.clone(), spot)).or_insert_with(|| {
            let priority = if spot { "spot" } else { "regular" };
            let labels = [
                (label::ZONE, zone_label.as_str()),
                (label::CAPACITY_TYPE, capacity_type(spot)),
                (labels::PLACEMENT_SCOPE, if zone.is_some() { "zonal" } else { "regional" }),
                (labels::PRIORITY, priority),
                (labels::SCALE_SET_PRIORITY, priority),
                (labels::ULTRA_SSD, if self.inputs.ultra_ssd { "true" } else { "false" }),
            ];
            Arc::new(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
        });
        let quotas =
            self.quotas.entry(quota::names(sku, spot)).or_insert_with_key(|names| names.clone().into());
        Offering {
            labels: labels.clone(),
            price: self.prices.get(&sku.name, spot).map(|vm| ((vm + disk) * 1e6).round() / 1e6),
            available: listed
                && !sku.restricted
                && !among(&sku.restricted_zones)
                && (ultra_ssd || !self.inputs.ultra_ssd),
            quotas: quotas.clone(),
            reservation: self
                .inputs
                .reservation(&sku.name, zone)
                .filter(|_| !spot)
                .map(|it| it.id.as_str().into()),
        }
    }
}

fn size_labels(sku: &Sku, name: &SizeName<'_>) -> Labels {
    let gpu = |value: Option<&str>| value.filter(|_| sku.has_gpu()).map(str::to_owned);
    let labels = [
        (label::INSTANCE_TYPE, Some(sku.name.clone())),
        (label::OS, Some("linux".into())),
        (labels::SKU_NAME, Some(sku.name.clone())),
        (labels::SKU_FAMILY, Some(name.family().into())),
        (labels::SKU_SERIES, Some(name.series())),
        (labels::SKU_VERSION, Some(name.version.unwrap_or("1").into())),
        (labels::SKU_CPU, Some(sku.vcpus.to_string())),
        (labels::SKU_MEMORY, Some(sku.memory_mib.to_string())),
        (labels::AKS_SKU_CPU, Some(sku.vcpus.to_string())),
        (labels::AKS_SKU_MEMORY, Some(sku.memory_mib.to_string())),
        (labels::ACCELERATED_NETWORKING, Some(sku.accelerated_networking.to_string())),
        (labels::PREMIUM_STORAGE, Some(sku.premium_storage.to_string())),
        // In decimal gigabytes, as Karpenter has it.
        (
            labels::EPHEMERAL_OS_SIZE,
            sku.local_disks.first().map(|(_, mib)| (mib.saturating_mul(1 << 20) / 1_000_000_000).to_string()),
        ),
        (labels::GPU_COUNT, Some(sku.gpus.to_string())),
        (labels::GPU_NAME, gpu(name.accelerator)),
        (labels::GPU_MANUFACTURER, gpu(Some(name.gpu_manufacturer()))),
    ];
    labels.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

pub(crate) fn zone_label(location: &str, zone: Option<&str>) -> String {
    zone.map_or(NO_ZONE.into(), |zone| format!("{location}-{zone}"))
}

pub(crate) fn capacity_type(spot: bool) -> &'static str {
    if spot { SPOT } else { ON_DEMAND }
}
