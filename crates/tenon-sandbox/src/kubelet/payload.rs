//! Reads what a bootstrap script tells the kubelet: kubeadm's, AKS's or k3s's configuration.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::script::{AKS_CONFIG, K3S_CONFIG, KUBEADM_CONFIG, written_files};

/// The labels in Kubernetes' own namespaces that a kubelet may set.
const KUBELET_LABELS: [&str; 11] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "node.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

/// How a node knows that it has reached the right cluster.
#[derive(Debug, PartialEq)]
pub(super) enum Trust {
    /// kubeadm: hashes of the CA's public key.
    Pins(Vec<String>),
    /// AKS: the CA's certificate.
    Certificate(String),
    /// k3s: the hash of the CA's certificate, if the token has one.
    Digest(Option<String>),
}

#[derive(Debug)]
pub(super) struct Payload {
    /// The API server's host, and for all but AKS its port.
    pub server: String,
    pub token: String,
    pub trust: Trust,
    pub node_name: Option<String>,
    pub version: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Value>,
    /// The kubelet's other flags, without their dashes.
    pub flags: BTreeMap<String, String>,
}

impl Payload {
    pub fn parse(script: &str) -> Result<Self> {
        let files = written_files(script);
        let read = |path: &str| {
            let document = files.get(path).map(|text| serde_saphyr::from_multiple::<Value>(text));
            // The parser's message would quote the file, and with it the token.
            document.transpose().ok().with_context(|| format!("{path} does not parse"))
        };
        let payload = if let Some(documents) = read(KUBEADM_CONFIG)? {
            let join = documents.iter().find(|document| document["kind"] == "JoinConfiguration");
            kubeadm(join.context("no JoinConfiguration").context(KUBEADM_CONFIG)?).context(KUBEADM_CONFIG)?
        } else if let Some([config]) = read(AKS_CONFIG)?.as_deref() {
            let starts = ["aks-node-controller.service", "aks-node-controller-launcher.sh"];
            ensure!(starts.iter().any(|it| script.contains(it)), "nothing starts aks-node-controller");
            aks(config).context(AKS_CONFIG)?
        } else if let Some([config]) = read(K3S_CONFIG)?.as_deref() {
            k3s(config).context(K3S_CONFIG)?
        } else {
            bail!("the script writes none of {KUBEADM_CONFIG}, {AKS_CONFIG} and {K3S_CONFIG}");
        };
        if let Some(label) = payload.labels.keys().find(|label| !kubelet_may_set(label)) {
            bail!("kubelet: unknown 'kubernetes.io' or 'k8s.io' label specified with --node-labels: {label}");
        }
        Ok(payload)
    }

    fn new(server: &str, token: &str, trust: Trust) -> Result<Self> {
        let part = |text: &str, length| {
            text.len() == length && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
        };
        let well_formed = token.split_once('.').is_some_and(|(id, secret)| part(id, 6) && part(secret, 16));
        ensure!(well_formed, "the token is not a bootstrap token");
        Ok(Self {
            server: server.to_owned(),
            token: token.to_owned(),
            trust,
            node_name: None,
            version: None,
            labels: BTreeMap::new(),
            taints: Vec::new(),
            flags: BTreeMap::new(),
        })
    }

    fn set_flag(&mut self, name: &str, value: &str) -> Result<()> {
        let list = value.split(',').filter(|item| !item.is_empty());
        match name.trim_start_matches('-') {
            "node-labels" => {
                for label in list {
                    let (key, value) =
                        label.split_once('=').with_context(|| format!("bad label {label:?}"))?;
                    self.labels.insert(key.to_owned(), value.to_owned());
                }
            }
            "register-with-taints" => {
                for taint in list {
                    let (pair, effect) =
                        taint.split_once(':').with_context(|| format!("bad taint {taint:?}"))?;
                    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
                    self.taints.push(json!({"key": key, "value": value, "effect": effect}));
                }
            }
            "hostname-override" => self.node_name = Some(value.to_owned()),
            name => _ = self.flags.insert(name.to_owned(), value.to_owned()),
        }
        Ok(())
    }
}

fn kubeadm(config: &Value) -> Result<Payload> {
    ensure!(config["apiVersion"] == "kubeadm.k8s.io/v1beta4", "apiVersion is not kubeadm.k8s.io/v1beta4");
    let discovery = &config["discovery"]["bootstrapToken"];
    let pins = strings(&discovery["caCertHashes"]).map(str::to_owned).collect();
    let mut payload = Payload::new(
        required(discovery, "/apiServerEndpoint")?,
        required(discovery, "/token")?,
        Trust::Pins(pins),
    )?;
    let registration = &config["nodeRegistration"];
    payload.node_name = registration["name"].as_str().map(str::to_owned);
    payload.taints = registration["taints"].as_array().cloned().unwrap_or_default();
    let flags = &registration["kubeletExtraArgs"];
    ensure!(flags.is_null() || flags.is_array(), "kubeletExtraArgs is not a list");
    for flag in flags.as_array().into_iter().flatten() {
        payload.set_flag(required(flag, "/name")?, required(flag, "/value")?)?;
    }
    Ok(payload)
}

fn aks(config: &Value) -> Result<Payload> {
    ensure!(config["version"] == "v1", "version is not v1");
    for pointer in [
        "/auth_config/subscription_id",
        "/cluster_config/resource_group",
        "/cluster_config/location",
        "/cluster_config/cluster_network_config/vnet_name",
        "/cluster_config/cluster_network_config/route_table",
        // Without it containerd 1 starts no pod, though the script succeeds and the node registers.
        "/kube_binary_config/pod_infra_container_image_url",
    ] {
        required(config, pointer)?;
    }
    let ca =
        BASE64_STANDARD.decode(required(config, "/kubernetes_ca_cert")?).context("kubernetes_ca_cert")?;
    let mut payload = Payload::new(
        required(config, "/api_server_config/api_server_name")?,
        required(config, "/bootstrapping_config/tls_bootstrapping_token")?,
        Trust::Certificate(String::from_utf8_lossy(&ca).into_owned()),
    )?;
    payload.version =
        config["kubernetes_version"].as_str().map(|it| format!("v{}", it.trim_start_matches('v')));
    let entries = |field: &str| config["kubelet_config"][field].as_object().into_iter().flatten();
    for (key, value) in entries("kubelet_node_labels") {
        payload.set_flag(
            "node-labels",
            &format!("{key}={}", value.as_str().context("a label is not a string")?),
        )?;
    }
    for (name, value) in entries("kubelet_flags") {
        payload.set_flag(name, value.as_str().context("a kubelet flag is not a string")?)?;
    }
    Ok(payload)
}

fn k3s(config: &Value) -> Result<Payload> {
    let server =
        required(config, "/server")?.strip_prefix("https://").context("server is not an https URL")?;
    let token = required(config, "/token")?;
    let (digest, token) = match token.strip_prefix("K10").and_then(|rest| rest.split_once("::")) {
        Some((digest, token)) => (Some(digest.to_owned()), token),
        None => (None, token),
    };
    let mut payload = Payload::new(server.trim_end_matches('/'), token, Trust::Digest(digest))?;
    payload.node_name = config["node-name"].as_str().map(str::to_owned);
    for (key, flag) in [("node-label", "node-labels"), ("node-taint", "register-with-taints")] {
        strings(&config[key]).try_for_each(|value| payload.set_flag(flag, value))?;
    }
    for argument in strings(&config["kubelet-arg"]) {
        let (name, value) = argument.split_once('=').unwrap_or((argument, "true"));
        payload.set_flag(name, value)?;
    }
    Ok(payload)
}

fn required<'a>(config: &'a Value, pointer: &str) -> Result<&'a str> {
    let value = config.pointer(pointer).and_then(Value::as_str);
    value.with_context(|| format!("{} is missing or not a string", pointer[1..].replace('/', ".")))
}

/// The strings of a list, or a lone string.
fn strings(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str)
}

fn kubelet_may_set(label: &str) -> bool {
    let namespace = label.split_once('/').map_or("", |(namespace, _)| namespace);
    let within = |domain: &str| namespace == domain || namespace.ends_with(&format!(".{domain}"));
    !(within("kubernetes.io") || within("k8s.io"))
        || within("kubelet.kubernetes.io")
        || within("node.kubernetes.io")
        || KUBELET_LABELS.contains(&label)
}
