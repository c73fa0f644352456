//! Tenon's controllers and its Azure provider, unmodified, in a simulated world: one thread, virtual
//! time, and one seed that decides everything. An auditor holds them to their promises.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod auditor;
mod azure;
mod dump;
mod event;
mod kube;
mod logs;
mod model;
pub mod replay;
mod replica;
mod run;
pub mod scenario;
mod script;
mod simulation;
mod trace;
mod user;
mod world;

pub use auditor::{Auditor, Breach, Outcome};
pub use dump::Dump;
pub use event::{Event, EventFilter, event, names, normal, warning};
pub use kube::{Kind, Object, Objects};
pub use run::{Report, run};
pub use script::script;
pub use simulation::Simulation;
