//! Tenon's controllers and its Azure provider, unmodified, in a simulated world: one thread, virtual
//! time, and one seed that decides everything. An auditor holds them to their promises.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod auditor;
mod azure;
mod kube;
mod logs;
mod model;
mod replica;
mod run;
pub mod scenario;
mod trace;
mod user;
mod world;

pub use auditor::{Auditor, Breach, Outcome};
pub use kube::{Kind, Object, Objects};
pub use run::{Report, run};
