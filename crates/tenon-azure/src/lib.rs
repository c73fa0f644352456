//! Tenon's Azure provider.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod arm;
mod bootstrap;
mod catalog;
pub mod class;
pub mod doctor;
#[cfg(test)]
mod emulated;
mod instance;
pub mod labels;
mod metrics;
pub mod offline;
mod options;
mod provider;
pub mod retail;
pub mod scheduled_events;
pub mod sizes;

use ring::{digest, rand::SecureRandom};

pub use crate::{
    arm::Transport,
    class::{AzureNodeClass, AzureNodeClassSpec, CLASS_KIND},
    instance::vm_name,
    options::{AzureCloud, CredentialKind, Options, SetupError},
    provider::{provider, provider_with_transport},
};

/// The cause of a failed request to the API server, for a message that already says which request it was.
fn api_cause(error: tenon_runtime::Error) -> String {
    match error {
        tenon_runtime::Error::Refused(status) => status.message,
        tenon_runtime::Error::Unreachable(error) => error.to_string(),
        other => other.to_string(),
    }
}

fn sha256_hex(bytes: &[u8]) -> String {
    digest::digest(&digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn random_bytes<const N: usize>() -> Result<[u8; N], tenon_cloud::CloudError> {
    let mut bytes = [0; N];
    let filled = ring::rand::SystemRandom::new().fill(&mut bytes);
    filled.map(|()| bytes).map_err(|_| tenon_cloud::CloudError::retry("the system has no randomness to give"))
}
