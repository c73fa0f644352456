//! Catalogs made without Azure, by the same code as the live one.

use serde::Deserialize;
use serde_json::value::RawValue;
use tenon_planner::{Catalog, InstanceType};

pub use crate::catalog::{
    CatalogInputs as Settings, CatalogInputs, InvalidReservedAmount, Prices, add_disk_types, flexibility,
    nvidia_devices,
};
use crate::{
    catalog::{Builder, Sku},
    labels,
    sizes::{self, SizeName},
};

/// The built-in sizes in three zones of `location`, at East US list prices.
pub fn catalog(inputs: &CatalogInputs, location: &str) -> Catalog {
    catalog_at(inputs, location, None)
}

/// With a region's own `prices`, the sizes that it does not price are taken not to be sold there.
pub fn catalog_at(inputs: &CatalogInputs, location: &str, prices: Option<&Prices>) -> Catalog {
    let sizes = sizes::builtin();
    let sold =
        sizes.iter().filter(|size| prices.is_none_or(|prices| prices.get(&size.name, false).is_some()));
    build(sold.map(Sku::from).collect(), inputs, &location.to_lowercase(), prices)
}

/// The sizes of a saved Resource SKUs reply, at the built-in prices.
pub fn catalog_of_reply(
    reply: &str,
    inputs: &CatalogInputs,
    location: &str,
) -> Result<Catalog, serde_json::Error> {
    #[derive(Deserialize)]
    struct Reply<'a> {
        #[serde(borrow)]
        value: Vec<&'a RawValue>,
    }
    let reply: Reply<'_> = serde_json::from_str(reply)?;
    let skus = reply.value.iter().filter_map(|item| Sku::parse(item.get(), location));
    Ok(build(skus.collect(), inputs, &location.to_lowercase(), None))
}

/// What makes a size a poor choice for workloads that did not ask for it, and a requirement that avoids it.
pub fn drawback(size: &InstanceType) -> Option<String> {
    let name = SizeName::parse(&size.name)?;
    Some(if name.family() == "B" {
        format!(
            "are burstable, and slow down once their CPU credits are spent; require {} NotIn [B]",
            labels::SKU_FAMILY
        )
    } else if name.has_part_of_a_gpu(size.capacity.cpu / 1000) {
        format!(
            "have a fraction of a GPU, which pods see as a whole one; list them under {} NotIn",
            labels::SKU_NAME
        )
    } else if size.labels.get(labels::PREMIUM_STORAGE).is_some_and(|has| has == "false") {
        format!(
            "have no premium storage, so a pod with a Premium disk cannot start there; require {} In [\"true\"]",
            labels::PREMIUM_STORAGE
        )
    } else {
        return None;
    })
}

fn build(skus: Vec<Sku>, inputs: &CatalogInputs, location: &str, prices: Option<&Prices>) -> Catalog {
    let builtin = std::cell::LazyCell::new(Prices::builtin);
    Builder::new(inputs, prices.unwrap_or_else(|| &builtin), location, true)
        .catalog(skus.iter().map(|sku| (sku, true)))
}
