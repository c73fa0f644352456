//! `localDNS`, with the names and rules that AKSNodeClass gives it.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("self.mode != 'Required' || (has(self.vnetDNSOverrides) && has(self.kubeDNSOverrides))")
    .message("mode Required needs vnetDNSOverrides and kubeDNSOverrides"))]
pub struct LocalDns {
    /// Required runs the proxy, and offers only sizes with at least 4 vCPUs. Preferred and Disabled leave it off.
    pub mode: LocalDnsMode,

    /// Zones for the node itself, and for pods with `dnsPolicy: Default`.
    #[serde(rename = "vnetDNSOverrides", default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["zone"]))]
    #[x_kube(
        validation = Rule::new(BOTH_ZONES).message(BOTH_ZONES_MESSAGE),
        validation = Rule::new("self.all(o, o.forwardDestination == 'VnetDNS' || o.zone.endsWith('cluster.local'))")
            .message("only zones of cluster.local can go to ClusterCoreDNS from here")
    )]
    pub vnet_dns_overrides: Vec<DnsZone>,

    /// Zones for pods with `dnsPolicy: ClusterFirst`.
    #[serde(rename = "kubeDNSOverrides", default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["zone"]))]
    #[x_kube(validation = Rule::new(BOTH_ZONES).message(BOTH_ZONES_MESSAGE))]
    pub kube_dns_overrides: Vec<DnsZone>,
}

const BOTH_ZONES: &str = "self.exists(o, o.zone == '.') && self.exists(o, o.zone == 'cluster.local')";
const BOTH_ZONES_MESSAGE: &str = "the zones . and cluster.local are required";
const DURATION: &str = "^([0-9]+[smh])+$";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LocalDnsMode {
    Required,
    Preferred,
    Disabled,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(
    validation = Rule::new("self.forwardDestination != 'VnetDNS' || !self.zone.endsWith('cluster.local')")
        .message("a zone of cluster.local cannot go to VnetDNS"),
    validation = Rule::new("self.serveStale != 'Verify' || self.protocol != 'ForceTCP'")
        .message("serveStale Verify does not work with protocol ForceTCP")
)]
#[serde(rename_all = "camelCase")]
pub struct DnsZone {
    /// A domain, or `.` for all others.
    #[schemars(
        length(max = 254),
        regex(pattern = r"^(\.|([A-Za-z0-9]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?(\.|$))+)$")
    )]
    pub zone: String,
    /// Error logs failures only. Log logs every query.
    pub query_logging: DnsLogging,
    /// How queries are forwarded.
    pub protocol: DnsProtocol,
    /// Where queries are forwarded.
    pub forward_destination: DnsDestination,
    /// How one of several servers is chosen.
    pub forward_policy: DnsPolicy,
    /// The most queries that are forwarded at once.
    #[schemars(range(min = 0))]
    pub max_concurrent: i32,
    /// The longest that an answer is cached, such as 1h.
    #[schemars(regex(pattern = DURATION))]
    pub cache_duration: String,
    /// How long an expired answer may still be given, such as 1h.
    #[schemars(regex(pattern = DURATION))]
    pub serve_stale_duration: String,
    /// Immediate gives an expired answer at once, Verify only if the server fails, and Disable never.
    pub serve_stale: ServeStale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DnsLogging {
    Error,
    Log,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DnsProtocol {
    #[serde(rename = "PreferUDP")]
    PreferUdp,
    #[serde(rename = "ForceTCP")]
    ForceTcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DnsDestination {
    #[serde(rename = "ClusterCoreDNS")]
    ClusterCoreDns,
    #[serde(rename = "VnetDNS")]
    VnetDns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DnsPolicy {
    Sequential,
    RoundRobin,
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServeStale {
    Verify,
    Immediate,
    Disable,
}
