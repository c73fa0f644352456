//! Catalogs made without Azure, by the same code as the live one.

use serde::Deserialize;
use serde_json::value::RawValue;
use tenon_planner::Catalog;

pub use crate::catalog::{CatalogInputs as Settings, CatalogInputs, InvalidReservedAmount};
use crate::{
    catalog::{Builder, Prices, Sku},
    sizes,
};

/// The built-in sizes in three zones of `location`, at East US list prices.
pub fn catalog(inputs: &CatalogInputs, location: &str) -> Catalog {
    build(sizes::builtin().iter().map(Sku::from).collect(), inputs, &location.to_lowercase())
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
    Ok(build(skus.collect(), inputs, &location.to_lowercase()))
}

fn build(skus: Vec<Sku>, inputs: &CatalogInputs, location: &str) -> Catalog {
    Builder::new(inputs, &Prices::builtin(), location, true).catalog(skus.iter().map(|sku| (sku, true)))
}
