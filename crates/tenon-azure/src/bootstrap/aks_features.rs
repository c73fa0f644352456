//! The parts of aks-node-controller's configuration that only some classes have.

use serde_json::{Map, Value, json};
use tenon_api::parse_duration;

use crate::class::{AzureNodeClassSpec, DnsZone, LinuxOsConfig};

/// Where the node's DNS proxy listens for pods.
pub(super) const LOCAL_DNS_ADDRESS: &str = "169.254.10.11";

/// Top-level fields of the configuration.
pub(super) fn configuration(class: &AzureNodeClassSpec) -> Result<Map<String, Value>, String> {
    let mut fields = Map::new();
    if let Some(linux) = &class.linux_os_config {
        fields.insert("custom_linux_os_config".into(), linux_os(linux)?);
    }
    if let Some(dns) = class.active_local_dns() {
        let profile = json!({
            "enable_local_dns": true,
            "vnet_dns_overrides": zones(&dns.vnet_dns_overrides)?,
            "kube_dns_overrides": zones(&dns.kube_dns_overrides)?,
        });
        fields.insert("local_dns_profile".into(), profile);
    }
    if class.streams_artifacts() {
        fields.insert("enable_artifact_streaming".into(), true.into());
    }
    Ok(fields)
}

/// The parser takes a null for a field that is not set.
fn linux_os(linux: &LinuxOsConfig) -> Result<Value, String> {
    let swap_mib = linux.swap_file_mib()?;
    Ok(json!({
        "sysctl_config": linux.sysctls.as_ref().map(|sysctls| sysctls.values()),
        "enable_swap_config": swap_mib.is_some(),
        "swap_file_size": swap_mib,
        "transparent_hugepage_support": linux.transparent_huge_page_enabled,
        "transparent_defrag": linux.transparent_huge_page_defrag,
    }))
}

fn zones(zones: &[DnsZone]) -> Result<Map<String, Value>, String> {
    let entry = |zone: &DnsZone| {
        let seconds = |field: &str, text: &str| {
            let seconds =
                parse_duration(text).ok().and_then(|duration| i32::try_from(duration.as_secs()).ok());
            seconds.ok_or_else(|| {
                format!(
                    "localDNS: the {field} {text:?} of the zone {:?} is not a duration under 68 years",
                    zone.zone
                )
            })
        };
        let settings = json!({
            "query_logging": zone.query_logging,
            "protocol": zone.protocol,
            "forward_destination": zone.forward_destination,
            "forward_policy": zone.forward_policy,
            "max_concurrent": zone.max_concurrent,
            "cache_duration_in_seconds": seconds("cacheDuration", &zone.cache_duration)?,
            "serve_stale_duration_in_seconds": seconds("serveStaleDuration", &zone.serve_stale_duration)?,
            "serve_stale": zone.serve_stale,
        });
        Ok((zone.zone.clone(), settings))
    };
    zones.iter().map(entry).collect()
}
