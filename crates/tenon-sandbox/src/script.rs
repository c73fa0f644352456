//! Reads a bootstrap script without running it.

use std::collections::BTreeMap;

use base64::prelude::*;

pub(crate) const KUBEADM_CONFIG: &str = "/etc/tenon/join.yaml";
pub(crate) const AKS_CONFIG: &str = "/opt/azure/containers/aks-node-controller-config.json";
pub(crate) const K3S_CONFIG: &str = "/etc/rancher/k3s/config.yaml";

/// How a bootstrap script ended, if it failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("exit status {exit_code}: {message}")]
pub(crate) struct ScriptFailure {
    pub exit_code: u8,
    pub stdout: String,
    /// Its standard error.
    pub message: String,
}

impl ScriptFailure {
    pub fn new(exit_code: u8, message: String) -> Self {
        Self { exit_code, stdout: String::new(), message }
    }
}

impl From<anyhow::Error> for ScriptFailure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new(1, format!("{error:#}")))
    }
}

/// The files that a script writes with `echo '<base64>' | base64 -d > /path`, by path.
pub(crate) fn written_files(script: &str) -> BTreeMap<String, String> {
    let file = |command: &str| {
        let (encoded, rest) = command.split_once("' | base64 -d >")?;
        let path = rest.split([' ', '\n', ';']).find(|word| !word.is_empty())?.trim_matches(['\'', '"']);
        Some((path.to_owned(), String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?))
    };
    let live = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    live.flat_map(|line| line.split("echo '").skip(1)).filter_map(file).collect()
}

/// Whether a script sets up a kubelet in one of the ways that the sandbox simulates.
pub(crate) fn configures_node(script: &str) -> bool {
    let files = written_files(script);
    [KUBEADM_CONFIG, AKS_CONFIG, K3S_CONFIG].iter().any(|path| files.contains_key(*path))
}
