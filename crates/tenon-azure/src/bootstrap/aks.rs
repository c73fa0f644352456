//! Joining through aks-node-controller, which AKS's images carry.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tenon_api::{Labels, validation::is_label_value};

use super::{Join, aks_features, write_file};
use crate::{
    arm::segment,
    class::{
        AzureNodeClassSpec, BootstrapMode, DEFAULT_CLUSTER_DNS, ImageFamily, NetworkDataplane, NetworkPlugin,
        System, Version,
    },
    labels::{CLUSTER, DATAPLANE, KUBELET_IDENTITY, OS_SKU, OVERLAY, SUBNET, VNET_GUID},
};

pub(super) const WAIT_COMMAND: &str = "/opt/azure/containers/aks-node-controller provision-wait";
/// AKS's images hold this one already. aks-node-controller has no default, and without one containerd 1 starts no pod.
const PAUSE_IMAGE: &str = "mcr.microsoft.com/oss/v2/kubernetes/pause:3.10.2";

/// What aks-node-controller must know of the cluster's Azure resources.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct AksCluster {
    pub tenant_id: String,
    pub subscription_id: String,
    pub resource_group: String,
    pub location: String,
    pub subnet_id: String,
    pub vnet_guid: String,
    pub security_group_id: String,
}

impl AksCluster {
    fn subnet_part(&self, key: &str) -> &str {
        segment(&self.subnet_id, key).unwrap_or_default()
    }

    /// Azure allows subnet names that no label can hold. Each claim would fail after its VM was bought.
    pub fn check_labels(&self, class: &AzureNodeClassSpec) -> Result<(), String> {
        match labels(class, Some(self), None).iter().find(|(_, value)| !is_label_value(value)) {
            Some((key, value)) => {
                Err(format!("nodes need the label {key}, and {value:?} is not a label value"))
            }
            None => Ok(()),
        }
    }
}

/// AKS's scripts take the API server's name alone, and add the port 443. No VM reaches a loopback address whatever
/// the port, so that can only be the sandbox, whose simulated nodes find the port themselves.
pub(super) fn check_port(mode: BootstrapMode, endpoint: &str) -> Result<(), String> {
    match endpoint.rsplit_once(':') {
        Some((host, port))
            if mode == BootstrapMode::Aks && port != "443" && !matches!(host, "127.0.0.1" | "localhost") =>
        {
            Err(format!(
                "AKS's nodes reach the API server on port 443 only, so not at {endpoint}: correct bootstrap.apiServerEndpoint"
            ))
        }
        _ => Ok(()),
    }
}

/// The labels by which AKS's own DaemonSets find their nodes.
pub(crate) fn labels(
    class: &AzureNodeClassSpec,
    cluster: Option<&AksCluster>,
    version: Option<Version>,
) -> Labels {
    if class.bootstrap.mode != BootstrapMode::Aks {
        return Labels::new();
    }
    let settings = class.bootstrap.aks.clone().unwrap_or_default();
    let mut labels = vec![("kubernetes.azure.com/role", "agent".to_owned())];
    if class.images.is_empty() {
        let family = class.image_family.unwrap_or_default();
        labels.push((OS_SKU, if family == ImageFamily::AzureLinux { "AzureLinux" } else { "Ubuntu" }.into()));
        labels.push(("kubernetes.azure.com/os-sku-requested", format!("{family:?}")));
        labels.push(("kubernetes.azure.com/os-sku-effective", format!("{:?}", System::of(class, version))));
    }
    let local_dns = if class.active_local_dns().is_some() { "enabled" } else { "disabled" };
    labels.push(("kubernetes.azure.com/localdns-state", local_dns.into()));
    if class.streams_artifacts() {
        labels.push(("kubernetes.azure.com/artifactstreaming-enabled", "true".into()));
    }
    if let Some(identity) = settings.kubelet_identity {
        labels.push((KUBELET_IDENTITY, identity.client_id));
    }
    if settings.network_dataplane == Some(NetworkDataplane::Cilium) {
        labels.push((DATAPLANE, "cilium".into()));
    }
    let overlay = settings.network_plugin.unwrap_or_default() == NetworkPlugin::Overlay;
    if overlay {
        let stateless = version.is_none_or(|version| version.is_at_least(1, 34));
        labels.push((OVERLAY, "true".into()));
        labels.push(("kubernetes.azure.com/podnetwork-type", "overlay".into()));
        labels.push(("kubernetes.azure.com/network-stateless-cni", stateless.to_string()));
    }
    if let Some(cluster) = cluster {
        labels.push((CLUSTER, cluster_label(&cluster.resource_group)));
        if overlay {
            labels.push((SUBNET, cluster.subnet_part("subnets").into()));
            labels.push((VNET_GUID, cluster.vnet_guid.clone()));
        }
    }
    labels.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

fn cluster_label(resource_group: &str) -> String {
    let mut label = resource_group.replace(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c), "-");
    if label.starts_with(['-', '_', '.']) {
        label.insert(0, 'z');
    }
    label.truncate(63);
    if label.ends_with(['-', '_', '.']) {
        label = label.chars().take(62).chain(['z']).collect();
    }
    label
}

pub(super) fn boothook(join: &Join<'_>) -> Result<String, String> {
    const CONFIG: &str = "/opt/azure/containers/aks-node-controller-config.json";
    const LAUNCHER: &str = "/opt/azure/containers/aks-node-controller-launcher.sh";
    let mut script = String::from("#cloud-boothook\n#!/bin/bash\nset -euo pipefail\n");
    // cloud-init runs a boothook at every boot.
    script += "[ ! -e /opt/azure/containers/provision.complete ] || exit 0\n";
    script += &format!("install -D -m 600 /dev/null {CONFIG}\n");
    script += &write_file(CONFIG, &configuration(join)?.to_string());
    script += "mkdir -p /var/log/azure\n";
    // Images ship the service disabled.
    script += &format!(
        "if [ -f {LAUNCHER} ]; then\n  nohup /bin/bash {LAUNCHER} > /var/log/azure/aks-node-controller.output 2>&1 &\n\
         else\n  systemctl start --no-block aks-node-controller.service\nfi\n"
    );
    Ok(script)
}

fn configuration(join: &Join<'_>) -> Result<Value, String> {
    let settings = join.class.bootstrap.aks.clone().unwrap_or_default();
    let identity = settings.kubelet_identity.ok_or("bootstrap.aks.kubeletIdentity is not set")?;
    let cluster = join.aks.ok_or("the cluster's network is not known")?;
    let security_group = segment(&cluster.security_group_id, "networkSecurityGroups").unwrap_or_default();
    let api_server = &join.api_server.endpoint;
    let version = join.kubernetes_version;
    let arch = join.labels.get("kubernetes.io/arch").map_or("amd64", String::as_str);
    let downloads = "https://packages.aks.azure.com";
    let provider = credential_provider(Version::parse(version));
    let registry = if cluster.location.starts_with("china") { "mcr.azure.cn" } else { "mcr.microsoft.com" };
    let cluster_dns = settings.cluster_dns.as_deref().unwrap_or(DEFAULT_CLUSTER_DNS);
    let pods_dns = join.class.active_local_dns().map_or(cluster_dns, |_| aks_features::LOCAL_DNS_ADDRESS);
    let mut configuration = json!({
        "version": "v1",
        "kubernetes_version": version,
        "vm_size": join.vm_size,
        "kubernetes_ca_cert": BASE64_STANDARD.encode(&join.api_server.ca_pem),
        "disable_custom_data": true,
        "needs_cgroupv2": true,
        // With this, a node without a route out fails at once and says so. The test is of the route alone: it sends
        // nothing secret, and must pass behind a firewall that inspects TLS.
        "outbound_command": format!("curl -sS --insecure --proxy-insecure https://{registry}/v2/"),
        "api_server_config": {"api_server_name": api_server.rsplit_once(':').map_or(&**api_server, |(host, _)| host)},
        "bootstrapping_config": {"tls_bootstrapping_token": join.token.secret()},
        "auth_config": {
            "subscription_id": cluster.subscription_id,
            "tenant_id": cluster.tenant_id,
            "service_principal_id": "msi",
            "service_principal_secret": BASE64_STANDARD.encode("msi"),
            "use_managed_identity_extension": true,
            "assigned_identity_id": identity.client_id,
        },
        "cluster_config": {
            "resource_group": cluster.resource_group,
            "location": cluster.location,
            "vm_type": "VM_TYPE_STANDARD",
            "use_instance_metadata": true,
            "load_balancer_config": {"load_balancer_sku": "LOAD_BALANCER_SKU_STANDARD"},
            "cluster_network_config": {
                "vnet_name": cluster.subnet_part("virtualNetworks"),
                "vnet_resource_group": cluster.subnet_part("resourceGroups"),
                "subnet": cluster.subnet_part("subnets"),
                "security_group_name": security_group,
                "core_dns_service_ip": cluster_dns,
                "route_table": format!("{}-routetable", security_group.trim_end_matches("-nsg")),
            },
        },
        "network_config": {
            "network_plugin": match (settings.network_plugin, settings.network_dataplane) {
                (Some(NetworkPlugin::NodeSubnet), None | Some(NetworkDataplane::Azure)) => "NETWORK_PLUGIN_AZURE",
                _ => "NETWORK_PLUGIN_NONE",
            },
            // Only older images read this. Newer ones hold the plugins.
            "cni_plugins_url": format!("{downloads}/cni-plugins/v1.1.1/binaries/cni-plugins-linux-{arch}-v1.1.1.tgz"),
            "vnet_cni_plugins_url": format!("{downloads}/azure-cni/v1.4.32/binaries/azure-vnet-cni-linux-{arch}-v1.4.32.tgz"),
        },
        "kube_binary_config": {
            "pod_infra_container_image_url": PAUSE_IMAGE,
            "kube_binary_url": format!("{downloads}/kubernetes/v{version}/binaries/kubernetes-node-linux-{arch}.tar.gz"),
            "linux_credential_provider_url": format!(
                "{downloads}/cloud-provider-azure/v{provider}/binaries/azure-acr-credential-provider-linux-{arch}-v{provider}.tar.gz"
            ),
        },
        // Told of a GPU, the script installs a driver if it finds none, whatever `config_gpu_driver` says.
        "gpu_config": {"enable_nvidia": join.installs_gpu_driver(), "config_gpu_driver": join.installs_gpu_driver()},
        "kubelet_config": {
            "kubelet_node_labels": join.kubelet_labels(),
            "kubelet_flags": kubelet_flags(join, pods_dns)?,
        },
    });
    for (name, value) in aks_features::configuration(join.class)? {
        configuration[name] = value;
    }
    Ok(configuration)
}

/// The release of the ACR credential provider. From Kubernetes 1.33, images install a package instead.
fn credential_provider(kubernetes: Option<Version>) -> &'static str {
    let releases = [(33, "1.33.0"), (32, "1.32.5"), (31, "1.31.6"), (30, "1.30.12")];
    let suits = |(minor, _): &(u64, &str)| kubernetes.is_none_or(|version| version.is_at_least(1, *minor));
    releases.into_iter().find(suits).map_or("1.29.15", |(_, release)| release)
}

fn kubelet_flags(join: &Join<'_>, cluster_dns: &str) -> Result<BTreeMap<String, String>, String> {
    let taints = join.taint_flags()?.join(",");
    let fixed = [
        ("anonymous-auth", "false"),
        ("authentication-token-webhook", "true"),
        ("authorization-mode", "Webhook"),
        ("cgroups-per-qos", "true"),
        ("client-ca-file", "/etc/kubernetes/certs/ca.crt"),
        ("cloud-provider", "external"),
        ("cluster-dns", cluster_dns),
        ("cluster-domain", "cluster.local"),
        ("enforce-node-allocatable", "pods"),
        ("image-credential-provider-bin-dir", "/var/lib/kubelet/credential-provider"),
        ("image-credential-provider-config", "/var/lib/kubelet/credential-provider-config.yaml"),
        ("kubeconfig", "/var/lib/kubelet/kubeconfig"),
        ("pod-manifest-path", "/etc/kubernetes/manifests"),
        ("protect-kernel-defaults", "true"),
        ("provider-id", join.provider_id),
        ("read-only-port", "0"),
        ("register-with-taints", &taints),
        ("resolv-conf", "/run/systemd/resolve/resolv.conf"),
        ("rotate-certificates", "true"),
        ("tls-cert-file", "/etc/kubernetes/certs/kubeletserver.crt"),
        ("tls-private-key-file", "/etc/kubernetes/certs/kubeletserver.key"),
    ];
    let flags =
        fixed.into_iter().chain(join.kubelet_flags.iter().map(|(name, value)| (*name, value.as_str())));
    Ok(flags
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (format!("--{name}"), value.into()))
        .collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_resource_group_becomes_a_valid_label() {
        assert_eq!(cluster_label("MC_shop_(prod)"), "MC_shop_-prod-z");
        assert_eq!(cluster_label(&format!("{}_eastus", "a".repeat(62))), format!("{}z", "a".repeat(62)));
    }

    #[test]
    fn a_subnet_whose_name_is_no_label_value_is_refused() {
        let check = |subnet: &str| {
            let [tenant_id, subscription_id, resource_group, location, vnet_guid, security_group_id] =
                ["a"; 6].map(String::from);
            let subnet_id = format!("/virtualNetworks/v/subnets/{subnet}");
            AksCluster {
                tenant_id,
                subscription_id,
                resource_group,
                location,
                subnet_id,
                vnet_guid,
                security_group_id,
            }
            .check_labels(&AzureNodeClassSpec::of_aks())
        };
        assert_eq!(check("aks-subnet"), Ok(()));
        for name in ["nodes_", &"n".repeat(64)] {
            assert!(check(name).unwrap_err().contains("network-subnet"));
        }
    }

    #[test]
    fn the_credential_provider_follows_the_kubernetes_version() {
        let releases =
            ["1.29.9", "1.31.0", "1.35.2"].map(|version| credential_provider(Version::parse(version)));
        assert_eq!(releases, ["1.29.15", "1.31.6", "1.33.0"]);
    }

    proptest! {
        #[test]
        fn fuzz_any_resource_group_becomes_a_valid_label(group in r"[a-zA-Z0-9é日_.()-]{1,90}") {
            let label = cluster_label(&group);
            prop_assert!(is_label_value(&label), "{label}");
            prop_assert_eq!(cluster_label(&label), label);
        }
    }
}
