//! What Azure sells, at what price, and how much of it the subscription may have.

mod build;
mod gpus;
mod inputs;
mod live;
mod prices;
pub(crate) mod quota;

mod sku;
#[cfg(test)]
mod tests;
mod unavailable;
mod zones;

pub use self::inputs::{CatalogInputs, InvalidReservedAmount};
pub(crate) use self::{
    build::{Builder, capacity_type, zone_label},
    live::{LiveCatalog, QuotaHold, list_sizes},
    prices::Prices,
    sku::{Placement, Sku},
    unavailable::{Reaction, UnavailableOfferings, reaction_to},
};
