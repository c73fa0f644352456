//! What the read-only commands say, as text, JSON and HTML.
//!
//! [`input`] reads objects from files. [`cluster`] puts them, or those of an API server, into the same index that
//! the controller keeps. Each command has a module that computes its [`output::Report`] from such a cluster. The
//! field names of the reports are part of Tenon's stable interface.
//!
//! Nothing here knows a particular cloud: the caller supplies an [`OfflineCloud`].
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod bill;
pub mod catalog;
mod cloud;
pub mod cluster;
pub mod cost;
pub mod diff;
pub mod explain;
pub mod html;
pub mod input;
pub mod output;
pub mod plan;
mod problems;
mod requests;
pub mod savings;
pub mod simulate;
pub mod status;

pub use cloud::{ClassApi, OfflineCloud, PriceRequest, Provenance};
