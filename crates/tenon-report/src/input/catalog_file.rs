//! The file that `--catalog` reads and `tenon catalog -o json` writes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use anyhow::{anyhow, bail};
use serde::{Deserialize, Serialize};
use tenon_api::{
    Labels, ResourceList, Resources,
    names::{NO_ZONE, label},
};
use tenon_planner::{Billing, Catalog, InstanceType, Offering, VolumeSlots};

use super::{FieldError, PathStep, files};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CatalogFile {
    /// A sentence on where the prices are from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    price_source: Option<String>,
    instance_types: Vec<Size>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    selectable_labels: BTreeMap<String, Vec<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Size {
    name: String,
    #[serde(default)]
    labels: Labels,
    capacity: ResourceList,
    allocatable: ResourceList,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    volume_slots: VolumeSlots,
    #[serde(default)]
    billing: Billing,
    offerings: Vec<Offer>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Offer {
    zone: String,
    capacity_type: String,
    price: Option<f64>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    available: Option<bool>,
}

/// With what the file says of its prices.
pub fn read(path: &Path) -> anyhow::Result<(Catalog, Option<String>)> {
    let mut catalog = None;
    super::read_file(path, &mut Default::default(), &mut |value, origin| {
        if catalog.is_some() {
            bail!("{}: a catalog is one document", origin.locate(&[]));
        }
        let parsed = super::parse(value, &mut Vec::new()).and_then(CatalogFile::into_catalog);
        catalog = Some(parsed.map_err(|error| anyhow!("{}: catalog: {error}", origin.locate(&error.field)))?);
        Ok(())
    })?;
    catalog.ok_or_else(|| anyhow!("{}: holds no catalog", files::display_name(path)))
}

impl CatalogFile {
    pub fn new(catalog: &Catalog, price_source: Option<String>) -> Self {
        let offer = |offering: &Offering| {
            let mut labels = Labels::clone(&offering.labels);
            labels.retain(|key, _| key != label::ZONE && key != label::CAPACITY_TYPE);
            Offer {
                zone: offering.zone().to_owned(),
                capacity_type: offering.capacity_type().to_owned(),
                price: offering.price,
                labels,
                available: (!offering.available).then_some(false),
            }
        };
        let sizes = catalog.instance_types().iter().map(|size| Size {
            name: size.name.clone(),
            labels: size.labels.clone(),
            capacity: size.capacity.to_list(),
            allocatable: size.allocatable.to_list(),
            volume_slots: size.volume_slots.clone(),
            billing: size.billing.clone(),
            offerings: size.offerings.iter().map(offer).collect(),
        });
        Self {
            price_source,
            instance_types: sizes.collect(),
            selectable_labels: catalog.selectable_labels.clone(),
        }
    }

    fn into_catalog(self) -> Result<(Catalog, Option<String>), FieldError> {
        if self.instance_types.is_empty() {
            return Err(FieldError::new("instanceTypes", "lists no size"));
        }
        let (mut names, mut shared_labels) = (BTreeSet::new(), BTreeSet::new());
        let sizes = self.instance_types.into_iter().enumerate().map(|(index, size)| {
            let converted = if names.insert(size.name.clone()) {
                size.into_instance_type(&mut shared_labels)
            } else {
                Err(FieldError::new("name", format!("{} is listed twice", size.name)))
            };
            converted.map_err(|error| error.under(PathStep::Index(index)).under("instanceTypes"))
        });
        let mut catalog = Catalog::new(sizes.collect::<Result<Vec<_>, _>>()?);
        // A file does not say which kubelet its nodes run, so it is taken to be the newest.
        catalog.node_features = tenon_planner::NodeFeatures::of_kubelet(|_| true);
        catalog.selectable_labels = self.selectable_labels;
        Ok((catalog, self.price_source))
    }
}

fn out_of_range(Billing { flexibility, disk_price, savings_plan_rates }: &Billing) -> Option<f64> {
    let numbers =
        flexibility.iter().map(|it| &it.ratio).chain([disk_price]).chain(savings_plan_rates.values());
    numbers.copied().find(|number| !(0.0..=1e6).contains(number))
}

impl Size {
    fn into_instance_type(
        mut self,
        shared_labels: &mut BTreeSet<Arc<Labels>>,
    ) -> Result<InstanceType, FieldError> {
        for (field, list) in [("capacity", &self.capacity), ("allocatable", &self.allocatable)] {
            if let Some((name, amount)) = list.iter().find(|(_, amount)| amount.is_negative()) {
                return Err(FieldError::new(field, format!("{name} is negative: {amount}")));
            }
        }
        if let Some(number) = out_of_range(&self.billing) {
            return Err(FieldError::new("billing", format!("{number} is not from 0 to 1,000,000")));
        }
        let mut offerings = Vec::new();
        for (index, mut offer) in self.offerings.into_iter().enumerate() {
            if let Some(price) = offer.price.filter(|price| !(0.0..=1e6).contains(price)) {
                let cause = format!("{price} is not from 0 to 1,000,000");
                return Err(FieldError::new(&format!("offerings[{index}].price"), cause));
            }
            // A file may leave the zone empty, but the planner recognizes only `NO_ZONE`.
            let zone = if offer.zone.is_empty() { NO_ZONE.to_owned() } else { offer.zone };
            offer.labels.insert(label::ZONE.to_owned(), zone);
            offer.labels.insert(label::CAPACITY_TYPE.to_owned(), offer.capacity_type);
            let labels = shared_labels.get(&offer.labels).cloned().unwrap_or_else(|| Arc::new(offer.labels));
            shared_labels.insert(Arc::clone(&labels));
            let available = offer.available.unwrap_or(true);
            offerings.push(Offering { labels, price: offer.price, available, ..Offering::default() });
        }
        self.labels.insert(label::INSTANCE_TYPE.to_owned(), self.name.clone());
        Ok(InstanceType {
            name: self.name,
            labels: self.labels,
            capacity: Resources::from(&self.capacity),
            allocatable: Resources::from(&self.allocatable),
            volume_slots: self.volume_slots,
            billing: self.billing,
            offerings,
            ..InstanceType::default()
        })
    }
}
