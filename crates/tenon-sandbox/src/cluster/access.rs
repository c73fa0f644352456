//! Kubeconfigs and clients for the sandbox's API server.

use anyhow::Result;
use base64::prelude::*;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::{Value, json};

use crate::pki::Identity;
use crate::support::install_crypto;

#[derive(Clone)]
pub(crate) struct Access {
    pub port: u16,
    /// The cluster's CA certificate, in PEM.
    pub ca: String,
}

pub(crate) enum Credential {
    Certificate(Identity),
    Token(String),
}

impl Access {
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub fn cluster(&self) -> Value {
        json!({"server": self.url(), "certificate-authority-data": BASE64_STANDARD.encode(&self.ca)})
    }

    pub fn kubeconfig(&self, credential: &Credential) -> String {
        let user = match credential {
            Credential::Token(token) => json!({"token": token}),
            Credential::Certificate(identity) => json!({
                "client-certificate-data": BASE64_STANDARD.encode(&identity.certificate),
                "client-key-data": BASE64_STANDARD.encode(&identity.key),
            }),
        };
        let name = "tenon-sandbox";
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": self.cluster()}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        });
        format!("{config:#}\n")
    }
}

pub(crate) async fn connect(kubeconfig: &str) -> Result<Client> {
    install_crypto();
    let kubeconfig = Kubeconfig::from_yaml(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    config.disable_compression = true;
    Ok(Client::try_from(config)?)
}
