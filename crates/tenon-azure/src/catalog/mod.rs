//! What Azure sells, at what price, and how much of it the subscription may have.

mod avoidance;
mod build;
mod disks;
mod eviction_rates;
mod flexibility;
mod gpus;
mod inputs;
mod live;
mod nvidia;
mod prices;
pub(crate) mod quota;

mod sku;
#[cfg(test)]
mod tests;
mod unavailable;
mod zones;

pub(crate) use self::{
    build::{Builder, capacity_type, zone_label},
    live::{LiveCatalog, QuotaHold, list_sizes},
    sku::{Placement, Sku},
    unavailable::{Reaction, UnavailableOfferings, cause_of, reaction_to},
};
pub use self::{
    disks::add_disk_types,
    flexibility::flexibility,
    inputs::{CatalogInputs, InvalidReservedAmount},
    nvidia::nvidia_devices,
    prices::Prices,
};
