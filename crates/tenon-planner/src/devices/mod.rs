//! Dynamic resource allocation: the devices that nodes have, and the claims that pods make on them.
//!
//! | Module | Holds |
//! |---|---|
//! | `device` | A device, and a node's inventory of them |
//! | `selector` | CEL expressions over one device |
//! | `claim` | What a ResourceClaim asks for |
//! | `store` | A cluster's classes, claims, templates and slices, and from those a pod's [`DeviceNeeds`] |
//! | `allocation` | Which devices of an inventory a claim gets |
//! | `prediction` | The inventory of a node that does not exist yet |

mod allocation;
mod claim;
mod device;
mod prediction;
mod selector;
mod store;

pub(crate) use self::{allocation::Usage, store::DeviceNeeds};
pub use self::{
    device::{Attribute, Device, Inventory},
    prediction::shape_catalogs,
    store::Devices,
};
