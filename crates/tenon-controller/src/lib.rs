//! Tenon's controllers. They know no cloud but through the traits of `tenon-cloud`.
//!
//! Each module of `controllers` has a `decision`, which is a pure function of a view and the time, and an executor
//! that makes the writes. The other modules are the handles that executors are given: `cluster` to read, `writer` to
//! write, `machines` for VMs, `planning` to buy and `brake_writer` to record failures. `wiring` hands them out.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod brake;
mod brake_writer;
mod breaker;
mod cluster;
mod controllers;
mod events;
mod findings;
#[cfg(test)]
mod fixtures;
mod interruptions;
mod machines;
mod manager;
mod metrics;
mod observe;
mod ownership;
mod pacing;
pub mod pause;
mod planning;
mod raw;
mod reader;
mod scrape;
mod server;
pub mod settings;
mod store;
pub mod uninstall;
mod watch;
mod wiring;
mod writer;

pub use manager::{Stopped, run, run_without_servers};
pub use settings::Settings;
pub use wiring::Dependencies;
