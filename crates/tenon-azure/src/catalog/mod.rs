//! What Azure sells, at what price, and how much of it the subscription may have.

mod build;
mod market;
mod marks;
mod prices;
pub(crate) mod quota;
mod settings;
mod sku;
#[cfg(test)]
mod tests;
mod zones;

pub use self::settings::{InvalidSettings, Settings};
pub(crate) use self::{
    build::{Builder, capacity_type, zone_label},
    market::{Market, Reservation, list_sizes},
    marks::{Mark, Verdict, judge},
    prices::Prices,
    sku::{Placement, Sku},
};
