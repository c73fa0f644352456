//! Reads the report that AKS's provisioning script prints, whole or with its start cut off.

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct AksReport {
    exit_code: Option<String>,
    /// The end of the script's shell trace.
    output: String,
    /// Set if aks-node-controller failed before the script ran.
    error: String,
}

impl AksReport {
    /// The script extension keeps only the last 4,096 bytes of `stdout`, and a report can be longer.
    pub fn parse(stdout: &str) -> Option<Self> {
        let stdout = stdout.trim();
        serde_json::from_str(stdout).ok().or_else(|| {
            // A space is in no escape sequence, so the text can resume after one.
            let (_, rest) = stdout.split_once("\"Output\": ").or_else(|| stdout.split_once(' '))?;
            serde_json::from_str(&format!("{{\"Output\": \"{}", rest.trim_start_matches('"'))).ok()
        })
    }

    /// The code comes first in the report, and so is lost first. The trace has it too.
    pub fn exit_code(&self) -> Option<i32> {
        let traced =
            || self.output.lines().rev().find_map(|line| line.trim_start_matches('+').strip_prefix(" exit "));
        self.exit_code.as_deref().or_else(traced)?.trim().parse().ok()
    }

    pub fn log(&self) -> String {
        format!("{}\n{}", self.output, self.error)
    }

    /// What the exit code means, for those that Tenon's nodes can meet.
    pub fn cause(&self) -> Option<&'static str> {
        Some(match self.exit_code()? {
            4 => "a service did not start",
            9 | 98 | 99 => "the node cannot install packages",
            28 | 70 => "the node cannot get containerd",
            31 | 121 | 122 | 204 => "the node cannot get this version of Kubernetes",
            34 => "the kubelet did not start",
            41 => "the node cannot download the CNI plugins",
            50 => "the node has no outbound connectivity",
            51 => "the node cannot reach the API server",
            52 => "the node cannot resolve the API server's name",
            53 => "Azure DNS does not resolve the API server's name",
            83..=85 | 224 => "the GPU driver cannot be installed or started",
            103 => "the kernel refused a sysctl",
            124 | 137 => "provisioning ran out of time",
            130 | 131 => "the swap file cannot be made",
            152..=154 => "artifact streaming did not start",
            205 => "the node cannot download the ACR credential provider",
            216..=219 => "LocalDNS did not start",
            223 => "cloud-init failed",
            233 => "the node cannot pull the pause image",
            234 => "the node cannot read its instance metadata",
            240 => "aks-node-controller failed",
            _ => return None,
        })
    }
}
