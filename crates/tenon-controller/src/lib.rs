//! Tenon's cluster index and controllers. They know no cloud but through `CloudProvider`.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

pub mod index;
