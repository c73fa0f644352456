//! Azure's part of the read-only commands: [`OfflineAzure`] for `tenon-report`, and the [`migration`] of Karpenter's
//! objects. It joins `tenon-report` and `tenon-azure`, so that neither depends on the other.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod class;
mod cloud;
#[cfg(test)]
mod fuzz;
pub mod migration;

pub use cloud::OfflineAzure;
