//! A local cluster for Tenon: a real Kubernetes control plane, an emulator of Azure Resource
//! Manager, and a simulated kubelet or a QEMU guest for each VM. Everything listens on loopback.
//!
//! [`Sandbox`] runs all of it, [`Handle`] drives a running one from any process, and
//! [`Emulator`] runs Azure alone.

pub mod azure;
pub mod binaries;
mod cluster;
mod control;
mod fault;
mod handle;
mod kubelet;
mod pki;
mod process;
mod proxy;
mod qemu;
mod request_log;
mod sandbox;
mod script;
mod supervisor;
mod support;
#[cfg(test)]
mod tests;
mod tripwire;

pub use azure::{Emulator, EmulatorOptions, Resources, Size, VmDetails};
pub use cluster::AuditEntry;
pub use fault::{
    Action, AllocationError, CatalogMode, Chaos, DetachMode, EventKind, Eviction, Fault, NodeHealth,
    ResourceKind, Role, Switch,
};
pub use handle::{Handle, Info};
pub use kubelet::rules as kubelet_rules;
pub use pki::new_ca_certificate;
pub use qemu::{GuestOptions, ScriptOutput};
pub use request_log::LoggedRequest;
pub use sandbox::{CONTROLLER_USER, Manifests, Options, Sandbox};
pub use supervisor::ControllerStatus;
pub use support::parse_duration;
pub use tripwire::CONTROLLER_KILLED;
