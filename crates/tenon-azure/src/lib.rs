//! Tenon's Azure provider.
//!
//! This crate is an unpublished internal and offers no stable Rust API.

mod arm;
mod bootstrap;
mod catalog;
pub mod class;
pub mod doctor;
mod instance;
pub mod labels;
mod metrics;
pub mod offline;
mod options;
mod provider;
pub mod sizes;

use std::time::Duration;

use ring::{digest, rand::SecureRandom};

pub use crate::{
    arm::Transport,
    class::{AzureNodeClass, AzureNodeClassSpec, CLASS_KIND},
    instance::vm_name,
    options::{Cloud, CredentialKind, Options, SetupError},
    provider::AzureProvider,
};

/// Gives a request to the API server the deadline that the client does not.
async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    match tokio::time::timeout(Duration::from_secs(30), request).await {
        Ok(Err(kube::Error::Api(status))) => Err(status.message),
        Ok(answer) => answer.map_err(|error| error.to_string()),
        Err(_) => Err("the API server did not answer in time".into()),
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
