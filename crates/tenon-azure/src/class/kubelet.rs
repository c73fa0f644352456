use std::collections::BTreeMap;

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use super::Version;

/// Unset fields keep the kubelet's defaults.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new(
    "(has(self.imageGCLowThresholdPercent) ? self.imageGCLowThresholdPercent : 80) < \
     (has(self.imageGCHighThresholdPercent) ? self.imageGCHighThresholdPercent : 85)"
).message("imageGCLowThresholdPercent (default 80) must be below imageGCHighThresholdPercent (default 85)"))]
#[serde(rename_all = "camelCase")]
pub struct Kubelet {
    /// none or static.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^(none|static)$"))]
    pub cpu_manager_policy: Option<String>,

    /// Enforces CPU limits.
    #[serde(rename = "cpuCFSQuota", default, skip_serializing_if = "Option::is_none")]
    pub cpu_cfs_quota: Option<bool>,

    /// The period over which CPU limits are enforced, such as 100ms.
    #[serde(rename = "cpuCFSQuotaPeriod", default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^[0-9]+(ms|s)$"))]
    pub cpu_cfs_quota_period: Option<String>,

    /// The disk usage at which unused images are removed.
    #[serde(rename = "imageGCHighThresholdPercent", default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub image_gc_high_threshold_percent: Option<i32>,

    /// The disk usage down to which unused images are removed.
    #[serde(rename = "imageGCLowThresholdPercent", default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub image_gc_low_threshold_percent: Option<i32>,

    /// none, best-effort, restricted or single-numa-node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^(none|best-effort|restricted|single-numa-node)$"))]
    pub topology_manager_policy: Option<String>,

    /// Unsafe sysctls that pods may set, such as net.core.*.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(regex(pattern = r"^[a-z0-9_./-]+\*?$")))]
    pub allowed_unsafe_sysctls: Vec<String>,

    /// The size at which a container's log is rotated, such as 50Mi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^[0-9]+(Ki|Mi|Gi|k|M|G)?$"))]
    pub container_log_max_size: Option<String>,

    /// The log files kept for each container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 2))]
    pub container_log_max_files: Option<i32>,

    /// The processes allowed in each pod, or -1 for no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = -1))]
    pub pod_pids_limit: Option<i64>,

    /// Refuses to start on a node with swap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fail_swap_on: Option<bool>,

    /// cpu, memory and ephemeral-storage kept for Kubernetes. cpu and memory default to AKS's formulas.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 3))]
    #[x_kube(validation = Rule::new(RESERVABLE).message(RESERVABLE_MESSAGE))]
    pub kube_reserved: BTreeMap<String, String>,

    /// cpu, memory and ephemeral-storage kept for the operating system.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 3))]
    #[x_kube(validation = Rule::new(RESERVABLE).message(RESERVABLE_MESSAGE))]
    pub system_reserved: BTreeMap<String, String>,
}

impl Kubelet {
    /// The flags for the fields that are set, other than reservations, which depend on the size.
    pub(crate) fn flags(&self, kubernetes: Version) -> impl Iterator<Item = (&'static str, String)> {
        fn text(value: Option<impl ToString>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        let sysctls = Some(self.allowed_unsafe_sysctls.join(",")).filter(|list| !list.is_empty());
        // Before 1.36, a kubelet refuses to start with another period unless the gate is on.
        let gated = !kubernetes.is_at_least(1, 36)
            && self.cpu_cfs_quota_period.as_ref().is_some_and(|period| period != "100ms");
        [
            ("feature-gates", gated.then(|| "CustomCPUCFSQuotaPeriod=true".into())),
            ("cpu-manager-policy", self.cpu_manager_policy.clone()),
            ("cpu-cfs-quota", text(self.cpu_cfs_quota)),
            ("cpu-cfs-quota-period", self.cpu_cfs_quota_period.clone()),
            ("image-gc-high-threshold", text(self.image_gc_high_threshold_percent)),
            ("image-gc-low-threshold", text(self.image_gc_low_threshold_percent)),
            ("topology-manager-policy", self.topology_manager_policy.clone()),
            ("allowed-unsafe-sysctls", sysctls),
            ("container-log-max-size", self.container_log_max_size.clone()),
            ("container-log-max-files", text(self.container_log_max_files)),
            ("pod-max-pids", text(self.pod_pids_limit)),
            ("fail-swap-on", text(self.fail_swap_on)),
        ]
        .into_iter()
        .filter_map(|(flag, value)| Some((flag, value?)))
    }
}

const RESERVABLE: &str = "self.all(k, k in ['cpu', 'memory', 'ephemeral-storage'])";
const RESERVABLE_MESSAGE: &str = "only cpu, memory and ephemeral-storage can be reserved";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_quota_period_gets_its_feature_gate_where_there_is_one() {
        let gates = |period: &str, version| {
            let kubelet = Kubelet { cpu_cfs_quota_period: Some(period.into()), ..Kubelet::default() };
            kubelet
                .flags(Version::parse(version).unwrap())
                .collect::<BTreeMap<_, _>>()
                .remove("feature-gates")
        };
        assert_eq!(gates("10ms", "1.35.4").as_deref(), Some("CustomCPUCFSQuotaPeriod=true"));
        assert_eq!(gates("100ms", "1.35.4"), None);
        assert_eq!(gates("10ms", "1.36.0"), None);
    }
}
