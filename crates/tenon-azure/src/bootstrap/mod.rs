//! What a VM is given so that it joins the cluster. Rendering is pure; `cluster`, `secret` and `token`
//! talk to the API server.

mod aks;
mod aks_features;
mod aks_report;
#[cfg(test)]
mod aks_tests;
mod cluster;
mod custom;
mod failure;
mod k3s;
mod kubeadm;
#[cfg(test)]
mod script_tests;
mod secret;
#[cfg(test)]
mod tests;
mod token;

use std::collections::BTreeMap;

use azure_core::auth::Secret;
use base64::{Engine, prelude::BASE64_STANDARD};
use tenon_api::{Taint, names::label::DO_NOT_SYNC_TAINTS};

pub(crate) use self::{
    aks::{AksCluster, labels},
    cluster::ApiServer,
    failure::ScriptFailure,
    secret::{secret_name, template_secrets},
    token::{Tokens, groups as token_groups},
};
use crate::class::{AzureNodeClassSpec, BootstrapMode, Delivery};

/// Everything that differs from one node's bootstrap to the next.
pub(crate) struct Join<'a> {
    pub class: &'a AzureNodeClassSpec,
    pub node_name: &'a str,
    pub provider_id: &'a str,
    pub vm_size: &'a str,
    pub kubernetes_version: &'a str,
    pub nvidia_gpu: bool,
    pub labels: &'a BTreeMap<String, String>,
    pub taints: &'a [Taint],
    /// Without the leading dashes, and without labels and taints.
    pub kubelet_flags: BTreeMap<&'static str, String>,
    pub api_server: &'a ApiServer,
    pub token: &'a Secret,
    pub aks: Option<&'a AksCluster>,
    pub secrets: &'a BTreeMap<String, String>,
}

/// The one piece of a bootstrap that holds the token.
pub(crate) fn render(join: &Join<'_>) -> Result<Secret, String> {
    let text = match join.class.bootstrap.mode {
        BootstrapMode::Kubeadm => kubeadm::script(join)?,
        BootstrapMode::Aks => aks::boothook(join)?,
        BootstrapMode::Custom => custom::render(join)?,
    };
    let most = if Route::of(join.class) == Route::Script { 256 * 1024 / 4 * 3 } else { 65_535 };
    if text.len() > most {
        return Err(format!("the bootstrap is {} bytes long, and Azure takes at most {most}", text.len()));
    }
    Ok(text.into())
}

/// Renders what the class alone decides, and a custom template for an imaginary node, so that a mistake shows before
/// a VM is bought.
pub(crate) fn rehearse(class: &AzureNodeClassSpec) -> Result<(), String> {
    aks_features::configuration(class)?;
    if let Some(endpoint) = &class.bootstrap.api_server_endpoint {
        aks::check_port(class.bootstrap.mode, endpoint)?;
    }
    let Some(custom) = &class.bootstrap.custom else { return Ok(()) };
    if custom.secret_name.is_some() {
        // Which keys the Secret has is known only at launch.
        return custom::check_syntax(&custom.template);
    }
    let api_server =
        ApiServer { endpoint: "api:6443".into(), ca_pem: "pem".into(), ca_pins: vec!["sha256:0".into()] };
    render(&Join {
        class,
        node_name: "node",
        provider_id: "azure:///node",
        vm_size: "Standard_D2s_v5",
        kubernetes_version: "1.34.0",
        nvidia_gpu: false,
        labels: &[("key".into(), "value".into())].into(),
        taints: &[Taint::unregistered()],
        kubelet_flags: BTreeMap::new(),
        api_server: &api_server,
        token: &"abcdef.0123456789abcdef".into(),
        aks: None,
        secrets: &BTreeMap::new(),
    })
    .map(drop)
}

/// How the rendered bootstrap reaches the VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// As the script extension's protected script.
    Script,
    /// As custom data, with a command for the extension that reports how it went, if there is one.
    CustomData { watcher: Option<&'static str> },
}

impl Route {
    pub fn of(class: &AzureNodeClassSpec) -> Self {
        let delivery = class.bootstrap.custom.as_ref().and_then(|custom| custom.delivery);
        match (class.bootstrap.mode, delivery) {
            (BootstrapMode::Aks, _) => Self::CustomData { watcher: Some(aks::WAIT_COMMAND) },
            (BootstrapMode::Custom, Some(Delivery::CustomData)) => Self::CustomData { watcher: None },
            _ => Self::Script,
        }
    }
}

impl Join<'_> {
    /// The labels that the NodeRestriction admission plugin lets a kubelet give itself. Tenon adds
    /// the others when the node registers.
    fn kubelet_labels(&self) -> BTreeMap<&str, &str> {
        let labels = self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let allowed = labels.filter(|(key, value)| is_plain(key) && is_plain(value) && kubelet_may_set(key));
        // Or registration would put back a startup taint that the node's agent has removed already.
        allowed.chain(self.passes_taints().then_some((DO_NOT_SYNC_TAINTS, "true"))).collect()
    }

    fn passes_taints(&self) -> bool {
        self.class.bootstrap.custom.as_ref().is_none_or(|custom| custom::reads_taints(&custom.template))
    }

    fn labels_flag(&self) -> String {
        self.kubelet_labels()
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// Each taint as `key=value:Effect`.
    fn taint_flags(&self) -> Result<Vec<String>, String> {
        let flag = |taint: &Taint| {
            let plain = is_plain(&taint.key) && is_plain(&taint.value);
            plain
                .then(|| taint.to_string())
                .ok_or_else(|| format!("the taint {:?} is not valid", taint.to_string()))
        };
        self.taints.iter().map(flag).collect()
    }

    fn installs_gpu_driver(&self) -> bool {
        self.nvidia_gpu && self.class.installs_gpu_driver()
    }
}

/// Kubelet flags pass through environment files unescaped, so only label characters may enter them.
fn is_plain(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
}

fn kubelet_may_set(key: &str) -> bool {
    let Some((domain, _)) = key.split_once('/') else { return true };
    let within =
        |parent: &str| domain.strip_suffix(parent).is_some_and(|sub| sub.is_empty() || sub.ends_with('.'));
    !(within("kubernetes.io") || within("k8s.io"))
        || within("node.kubernetes.io")
        || within("kubelet.kubernetes.io")
        || matches!(
            key,
            "kubernetes.io/arch"
                | "kubernetes.io/os"
                | "topology.kubernetes.io/zone"
                | "topology.kubernetes.io/region"
        )
}

/// A shell line that writes any text to a file.
fn write_file(path: &str, text: &str) -> String {
    format!("echo '{}' | base64 -d > {path}\n", BASE64_STANDARD.encode(text))
}

fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
