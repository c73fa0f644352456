//! Where nodes find the API server, and how they know it is the right one.

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::config::Kubeconfig;
use tenon_runtime::Client;
use x509_parser::pem::Pem;

use crate::class::{Bootstrap, BootstrapMode, CheckFailure};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ApiServer {
    /// `host:port`.
    pub endpoint: String,
    pub ca_pem: String,
    /// As kubeadm's `caCertHashes`, one for each certificate of the bundle.
    pub ca_pins: Vec<String>,
}

impl ApiServer {
    pub async fn discover(client: &Client, bootstrap: &Bootstrap) -> Result<Self, CheckFailure> {
        let wrong = |message: &str| CheckFailure::wrong("ClusterNotDiscoverable", message);
        let published = entry(client, "kube-public", "cluster-info", "kubeconfig").await?;
        let published = published.and_then(|text| Kubeconfig::from_yaml(&text).ok()?.clusters.pop()?.cluster);
        if published.is_none() && bootstrap.mode == BootstrapMode::Kubeadm {
            return Err(wrong(
                "kubeadm joins through the ConfigMap kube-public/cluster-info, which holds no cluster",
            ));
        }
        let published = published.unwrap_or_default();

        let endpoint = bootstrap.api_server_endpoint.clone().or_else(|| {
            let url = url::Url::parse(published.server.as_ref()?).ok()?;
            Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))
        });
        let endpoint = endpoint.ok_or_else(|| {
            wrong("set bootstrap.apiServerEndpoint: kube-public/cluster-info names no server")
        })?;
        super::aks::check_port(bootstrap.mode, &endpoint).map_err(|message| wrong(&message))?;

        let embedded =
            published.certificate_authority_data.and_then(|data| BASE64_STANDARD.decode(data).ok());
        let ca_pem = match embedded.and_then(|pem| String::from_utf8(pem).ok()) {
            Some(pem) => pem,
            None => entry(client, "kube-system", "kube-root-ca.crt", "ca.crt").await?.unwrap_or_default(),
        };
        let ca_pins = pins(&ca_pem);
        if ca_pins.is_empty() {
            return Err(wrong(
                "neither kube-public/cluster-info nor kube-system/kube-root-ca.crt holds a CA certificate",
            ));
        }
        Ok(Self { endpoint, ca_pem, ca_pins })
    }
}

async fn entry(
    client: &Client,
    namespace: &str,
    name: &str,
    key: &str,
) -> Result<Option<String>, CheckFailure> {
    let map = client.namespaced::<ConfigMap>(namespace).get_opt(name).await.map_err(crate::api_cause);
    let map =
        map.map_err(|error| CheckFailure::unknown(format!("cannot read {namespace}/{name}: {error}")))?;
    Ok(map.and_then(|map| map.data?.remove(key)))
}

fn pins(bundle: &str) -> Vec<String> {
    let pin =
        |pem: Pem| Some(format!("sha256:{}", crate::sha256_hex(pem.parse_x509().ok()?.public_key().raw)));
    Pem::iter_from_buffer(bundle.as_bytes()).map_while(Result::ok).filter_map(pin).collect()
}
