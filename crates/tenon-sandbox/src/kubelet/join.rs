//! A kubelet's way into the cluster: discovery, a real TLS bootstrap, and registration.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

use super::payload::{Payload, Trust};
use super::{Fleet, registration, status_code};
use crate::azure::Machine;
use crate::cluster::{Access, Credential, connect};
use crate::pki::{Identity, node_request};
use crate::script::ScriptFailure;
use crate::support::retry;

/// How long a joining node waits for a busy or restarting control plane.
pub(super) const PATIENCE: Duration = Duration::from_secs(90);
/// How long the API server may take to learn of a new token.
const TOKEN_PATIENCE: Duration = Duration::from_secs(3);

/// What a payload must match.
pub(super) struct Cluster {
    pub access: Access,
    pub pin: String,
    pub digests: [String; 2],
    pub version: String,
}

impl Cluster {
    /// Compares addresses in place of dialling them, so no payload makes the sandbox connect elsewhere.
    fn check(&self, payload: &Payload) -> Result<()> {
        let host = match payload.trust {
            Trust::Certificate(_) if !payload.server.contains(':') => Some(payload.server.as_str()),
            _ => payload.server.strip_suffix(&format!(":{}", self.access.port)),
        };
        if !matches!(host, Some("127.0.0.1" | "localhost")) {
            bail!(ScriptFailure::new(51, format!("cannot reach the API server {}", payload.server)));
        }
        let trusted = match &payload.trust {
            Trust::Pins(pins) => pins.iter().any(|pin| pin.eq_ignore_ascii_case(&self.pin)),
            Trust::Certificate(pem) => pem.trim() == self.access.ca.trim(),
            Trust::Digest(digest) => digest.as_ref().is_none_or(|digest| self.digests.contains(digest)),
        };
        ensure!(trusted, "the cluster's CA is not the one that is pinned");
        Ok(())
    }

    /// Trades the bootstrap token for a client with the node's own certificate.
    async fn bootstrap(&self, payload: &Payload, node: &str) -> Result<Client> {
        let client = connect(&self.access.kubeconfig(&Credential::Token(payload.token.clone()))).await?;
        let (request, key) = node_request(node)?;
        let request = CertificateSigningRequest {
            metadata: ObjectMeta { generate_name: Some("node-csr-".to_owned()), ..ObjectMeta::default() },
            spec: CertificateSigningRequestSpec {
                request: ByteString(request.into_bytes()),
                signer_name: "kubernetes.io/kube-apiserver-client-kubelet".to_owned(),
                usages: Some(vec!["digital signature".to_owned(), "client auth".to_owned()]),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        let (requests, params) =
            (Api::<CertificateSigningRequest>::all(client.clone()), PostParams::default());
        let name = retry(TOKEN_PATIENCE, || answered(|| requests.create(&params, &request)))
            .await
            .context("the API server refused the bootstrap token")?
            .name_any();

        if matches!(payload.trust, Trust::Pins(_)) {
            let settings = Api::<ConfigMap>::namespaced(client, "kube-system");
            answered(|| settings.get_metadata("kubeadm-config"))
                .await
                .context("cannot read kubeadm-config")?;
        }
        let certificate = retry(PATIENCE, || async {
            let status = requests.get(&name).await?.status;
            status.and_then(|status| status.certificate).context("the kubelet's certificate was not issued")
        });
        let identity = Identity { certificate: String::from_utf8(certificate.await?.0)?, key };
        connect(&self.access.kubeconfig(&Credential::Certificate(identity))).await
    }
}

impl Fleet {
    /// Does what `script` would do on `machine`. Returns when the node is registered.
    pub async fn join(self: &Arc<Self>, machine: Machine, script: &str) -> Result<()> {
        let payload = Payload::parse(script)?;
        self.cluster.check(&payload)?;
        let faults = *self.faults.lock();
        let node =
            registration::node(&machine, &payload, faults.memory_overhead_percent, &self.cluster.version)?;

        let _permit = self.joiners.acquire().await;
        let nodes = Api::<Node>::all(self.cluster.bootstrap(&payload, &node.name_any()).await?);
        if matches!(payload.trust, Trust::Pins(_)) {
            retry(PATIENCE, || self.cluster_info_signed(&payload.token)).await?;
        }
        let params = PostParams::default();
        let node = answered(|| nodes.create(&params, &node)).await.context("cannot register the node")?;
        self.start_node(node, machine, faults.gpus);
        Ok(())
    }

    /// kubeadm's discovery needs a signature by its token.
    async fn cluster_info_signed(&self, token: &str) -> Result<()> {
        let info =
            Api::<ConfigMap>::namespaced(self.client.clone(), "kube-public").get("cluster-info").await?;
        let key = format!("jws-kubeconfig-{}", &token[..6]);
        ensure!(info.data.is_some_and(|data| data.contains_key(&key)), "cluster-info has no {key}");
        Ok(())
    }
}

/// Repeats a call until the API server gives a verdict on it.
async fn answered<T, F: Future<Output = kube::Result<T>>>(call: impl Fn() -> F) -> kube::Result<T> {
    let verdict = retry(PATIENCE, || async {
        match call().await {
            Err(error) if status_code(&error).is_none_or(|code| code >= 500) => Err(error),
            verdict => Ok(verdict),
        }
    });
    verdict.await?
}
