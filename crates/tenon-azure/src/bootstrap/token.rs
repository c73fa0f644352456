//! A short-lived bootstrap token for each claim. Tenon creates and deletes these Secrets and never
//! reads one, so it needs no right to read any Secret in kube-system.

use std::time::Duration;

use azure_core::auth::Secret;
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use tenon_api::names::MANAGER;
use tenon_cloud::CloudError;
use tenon_runtime::{Api, Client, Error, Write};
use tokio::sync::Semaphore;

use crate::{
    api_cause,
    class::{AzureNodeClassSpec, BootstrapMode},
    random_bytes,
};

const ALPHABET: &[u8; 36] = b"abcdefghijklmnopqrstuvwxyz0123456789";
/// A burst of launches must not open a connection for each.
const IN_FLIGHT: usize = 4;

pub(crate) struct Tokens {
    secrets: Api<core::Secret>,
    lifetime: Duration,
    in_flight: Semaphore,
}

impl Tokens {
    pub fn new(client: &Client, lifetime: Duration) -> Self {
        Self { secrets: client.namespaced("kube-system"), lifetime, in_flight: Semaphore::new(IN_FLIGHT) }
    }

    /// A new token for the claim, in place of any that it had.
    pub async fn issue(&self, claim: &str, class: &AzureNodeClassSpec) -> Result<Secret, CloudError> {
        let (id, secret) = (token_id(claim), random_secret()?);
        let expiration = tenon_runtime::now() + self.lifetime;
        let fields = [
            ("token-id", id.clone()),
            ("token-secret", secret.clone()),
            ("expiration", format!("{expiration:.0}")),
            ("description", format!("Joins the node of NodeClaim {claim}")),
            ("usage-bootstrap-authentication", "true".into()),
            ("usage-bootstrap-signing", (class.bootstrap.mode != BootstrapMode::Aks).to_string()),
            ("auth-extra-groups", groups(class)),
        ];
        let token = core::Secret {
            metadata: ObjectMeta {
                name: Some(secret_name(claim)),
                labels: Some([("app.kubernetes.io/managed-by".into(), MANAGER.into())].into()),
                ..ObjectMeta::default()
            },
            type_: Some("bootstrap.kubernetes.io/token".into()),
            string_data: Some(
                fields.into_iter().filter(|(_, v)| !v.is_empty()).map(|(k, v)| (k.into(), v)).collect(),
            ),
            ..core::Secret::default()
        };
        for _ in 0..2 {
            if self.done_unless(409, self.secrets.create(Write::Upkeep, &token)).await? {
                return Ok(format!("{id}.{secret}").into());
            }
            self.revoke(claim).await?;
        }
        Err(CloudError::retry(format!("the Secret kube-system/{} cannot be replaced", secret_name(claim))))
    }

    pub async fn revoke(&self, claim: &str) -> Result<(), CloudError> {
        self.done_unless(404, self.secrets.delete(Write::Upkeep, &secret_name(claim), &Default::default()))
            .await
            .map(drop)
    }

    /// Whether the request succeeded; `false` if it was answered with `code`.
    async fn done_unless<T>(
        &self,
        code: u16,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<bool, CloudError> {
        let _turn = self.in_flight.acquire().await;
        match request.await {
            Ok(_) => Ok(true),
            Err(error) if error.code() == Some(code) => Ok(false),
            Err(Error::Blocked(blocked)) => Err(blocked.into()),
            Err(error) => {
                Err(CloudError::retry(format!("cannot write the bootstrap token: {}", api_cause(error))))
            }
        }
    }
}

/// The groups that a token is in beside system:bootstrappers, with commas between them.
pub(crate) fn groups(class: &AzureNodeClassSpec) -> String {
    match &class.bootstrap.custom {
        Some(custom) if !custom.token_groups.is_empty() => custom.token_groups.join(","),
        // AKS grants the join to system:bootstrappers, which every token is in.
        _ if class.bootstrap.mode == BootstrapMode::Aks => String::new(),
        _ => "system:bootstrappers:kubeadm:default-node-token".into(),
    }
}

fn secret_name(claim: &str) -> String {
    format!("bootstrap-token-{}", token_id(claim))
}

/// Derived from the claim, so that the token can be revoked after a restart.
fn token_id(claim: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, claim.as_bytes());
    digest.as_ref().iter().take(6).map(letter).collect()
}

fn random_secret() -> Result<String, CloudError> {
    // 252 is the largest multiple of 36 that a byte holds, so every letter is equally likely.
    Ok(random_bytes::<64>()?.iter().filter(|byte| **byte < 252).take(16).map(letter).collect())
}

fn letter(byte: &u8) -> char {
    ALPHABET[usize::from(*byte) % ALPHABET.len()].into()
}
