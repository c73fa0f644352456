use serde_json::json;

use super::{Join, shell_quote, write_file};

pub(super) fn script(join: &Join<'_>) -> Result<String, String> {
    let mut script = String::from("#!/bin/sh\nset -eu\n");
    // Should Azure run the extension again, a node that has joined has nothing to do.
    script += "[ ! -e /etc/kubernetes/kubelet.conf ] || exit 0\n";
    script += "install -d -m 700 /etc/tenon\n";
    script += "trap 'rm -f /etc/tenon/join.yaml' EXIT\n";
    script += &write_file("/etc/tenon/join.yaml", &configuration(join)?);
    if let Some(pre_join) =
        join.class.bootstrap.kubeadm.as_ref().and_then(|kubeadm| kubeadm.pre_join.as_ref())
    {
        // The extension starts while cloud-init may still rewrite the package sources. Its failures are not ours.
        script += "! command -v cloud-init > /dev/null || timeout 300 cloud-init status --wait > /dev/null || true\n";
        script += &write_file("/etc/tenon/pre-join.sh", pre_join);
        script += &format!(
            "KUBERNETES_VERSION={} INSTALL_GPU_DRIVER={} bash -euo pipefail /etc/tenon/pre-join.sh\n",
            shell_quote(join.kubernetes_version),
            join.installs_gpu_driver()
        );
    }
    script += "kubeadm join --config /etc/tenon/join.yaml\n";
    Ok(script)
}

/// JSON, which is YAML with nothing to misread.
fn configuration(join: &Join<'_>) -> Result<String, String> {
    join.taint_flags()?;
    let settings = join.class.bootstrap.kubeadm.clone().unwrap_or_default();
    let mut flags = join.kubelet_flags.clone();
    flags.insert("node-labels", join.labels_flag());
    flags.insert("provider-id", join.provider_id.into());
    if settings.external_cloud_provider == Some(true) {
        flags.insert("cloud-provider", "external".into());
    }
    let mut registration = json!({
        "name": join.node_name,
        "taints": join.taints,
        "kubeletExtraArgs": flags.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>(),
    });
    if let Some(socket) = settings.cri_socket {
        registration["criSocket"] = socket.into();
    }
    let configuration = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": {"bootstrapToken": {
            "apiServerEndpoint": join.api_server.endpoint,
            "token": join.token.secret(),
            "caCertHashes": join.api_server.ca_pins,
        }},
        "nodeRegistration": registration,
    });
    Ok(format!("{configuration:#}\n"))
}
