//! A claim's machine: a VM, its NIC and its OS disk, all of one name.

mod address;
mod attempt;
mod backend_pools;
mod billing;
mod inventory;
mod join;
mod launch;
mod request;
#[cfg(test)]
mod request_tests;
mod resource;
mod retag;
mod tags;

pub use self::address::vm_name;
pub(crate) use self::{
    address::{Address, claim_name, is_in_scope},
    backend_pools::BackendPoolCache,
    inventory::Inventory,
    launch::Launcher,
    retag::{RetagOutcome, Retagger},
    tags::Owner,
};
