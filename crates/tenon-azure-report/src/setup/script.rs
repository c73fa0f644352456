//! Fills the cluster's values into `identity.sh`.

use shlex::{QuoteError, try_quote};
use tenon_azure::class::NetworkPlugin;

use super::token_audience;
use crate::aks::ManagedCluster;

/// A script in its own right, so that shellcheck reads it. Its variables are empty.
const TEMPLATE: &str = include_str!("identity.sh");

pub fn render(cluster: &ManagedCluster, namespace: &str) -> Result<String, QuoteError> {
    let subnet = cluster.agent_pool.subnet.as_ref();
    let variables = [
        ("subscription", cluster.id.subscription.as_str()),
        ("cluster_group", &cluster.id.resource_group),
        ("cluster", &cluster.name),
        ("location", &cluster.location),
        ("node_group", &cluster.node_resource_group),
        ("namespace", namespace),
        ("audience", token_audience(cluster.cloud)),
        ("issuer", cluster.oidc_issuer.as_deref().unwrap_or_default()),
        ("subnet", subnet.map_or("", |subnet| &subnet.text)),
    ];
    // Line by line, so that text which one value brings in is never taken for another's place.
    let mut script = String::new();
    for line in TEMPLATE.lines() {
        match variables.iter().find(|(name, _)| line.strip_suffix("=''") == Some(*name)) {
            Some((name, value)) => script += &format!("{name}={}\n", try_quote(value)?),
            None if line == "roles=()" => {
                script += "roles=(\n";
                for (role, scope) in roles(cluster) {
                    script += &format!("  {} {}\n", try_quote(role)?, try_quote(&scope)?);
                }
                script += ")\n";
            }
            None => script += &format!("{line}\n"),
        }
    }
    Ok(script)
}

/// Each role and its scope, by the table in docs/azure.md.
pub(super) fn roles(cluster: &ManagedCluster) -> Vec<(&'static str, String)> {
    let group = &cluster.node_resource_group;
    let group_id = format!("/subscriptions/{}/resourceGroups/{group}", cluster.id.subscription);
    let mut roles = vec![
        ("Virtual Machine Contributor", group_id.clone()),
        ("Network Contributor", group_id),
        ("Managed Identity Operator", cluster.kubelet_identity.resource_id.clone()),
    ];
    let subnet = cluster.agent_pool.subnet.as_ref();
    if let Some(subnet) = subnet.filter(|subnet| !subnet.resource_group.eq_ignore_ascii_case(group)) {
        roles.push(("Network Contributor", subnet.text.clone()));
        if cluster.network_plugin == NetworkPlugin::Overlay {
            roles.push(("Reader", subnet.parent().to_owned()));
        }
    }
    roles.extend(cluster.disk_encryption_set.iter().map(|set| ("Reader", set.text.clone())));
    roles
}
