//! Azure's part of the commands that need no credentials: [`OfflineAzure`] for `tenon-report`, the [`setup`] of an
//! [`aks`] cluster, and the [`migration`] of Karpenter's objects.
//! It joins `tenon-report` and `tenon-azure`, so that neither depends on the other.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

pub mod aks;
mod class;
mod cloud;
pub mod commitments;
#[cfg(test)]
mod fuzz;
pub mod migration;
pub mod setup;

pub use cloud::OfflineAzure;
