//! `linuxOSConfig` and `artifactStreaming`, with the names and ranges that AKSNodeClass gives them.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tenon_api::{Quantity, names::resource};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LinuxOsConfig {
    /// The size of a swap file, such as 2Gi. Needs `kubelet.failSwapOn: false`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^[0-9]+[KMGTPE]i?$"))]
    pub swap_file_size: Option<String>,

    /// Kernel parameters. Unset ones keep AKS's values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sysctls: Option<Sysctls>,

    /// When the kernel compacts memory to make transparent huge pages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transparent_huge_page_defrag: Option<HugePageDefrag>,

    /// Which processes get transparent huge pages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transparent_huge_page_enabled: Option<HugePageEnabled>,
}

impl LinuxOsConfig {
    pub(crate) fn swap_file_mib(&self) -> Result<Option<i32>, String> {
        let mib = |size: &String| {
            // The field's pattern admits K, which a quantity spells k.
            let quantity = size.strip_suffix('K').map_or(size.clone(), |number| format!("{number}k"));
            let bytes = quantity.parse::<Quantity>().map_or(0, |quantity| quantity.amount(resource::MEMORY));
            let mib = i32::try_from(bytes >> 20).ok().filter(|mib| *mib > 0);
            mib.ok_or_else(|| {
                format!("linuxOSConfig.swapFileSize: {size:?} is not at least 1Mi and under 2Pi")
            })
        };
        self.swap_file_size.as_ref().map(mib).transpose()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HugePageDefrag {
    Always,
    Defer,
    #[serde(rename = "defer+madvise")]
    DeferAndMadvise,
    Madvise,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HugePageEnabled {
    Always,
    Madvise,
    Never,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactStreaming {
    /// Starts containers before their images are fully pulled from ACR. arm64 sizes are then not offered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
}

fn not_above(low: &str, high: &str) -> kube::core::Rule {
    kube::core::Rule::new(format!("!has(self.{low}) || !has(self.{high}) || self.{low} <= self.{high}"))
        .message(format!("{low} must not be above {high}").as_str())
}

/// Each row has a numeric parameter's name for aks-node-controller, in the class and in the kernel, and its range.
macro_rules! sysctls {
    ($($field:ident $name:literal $kernel:literal $min:literal $max:literal,)*) => {
        #[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[x_kube(
            validation = not_above("netCoreRmemDefault", "netCoreRmemMax"),
            validation = not_above("netCoreWmemDefault", "netCoreWmemMax"),
            validation = not_above("netIPv4NeighDefaultGcThresh1", "netIPv4NeighDefaultGcThresh2"),
            validation = not_above("netIPv4NeighDefaultGcThresh2", "netIPv4NeighDefaultGcThresh3")
        )]
        pub struct Sysctls {
            $(
                #[doc = $kernel]
                #[serde(rename = $name, default, skip_serializing_if = "Option::is_none")]
                #[schemars(range(min = $min, max = $max))]
                pub $field: Option<i32>,
            )*

            /// net.ipv4.ip_local_port_range, such as "32768 60999".
            #[serde(rename = "netIPv4IPLocalPortRange", default, skip_serializing_if = "Option::is_none")]
            #[schemars(length(max = 11), regex(pattern = "^[0-9]+ [0-9]+$"))]
            #[x_kube(validation = Rule::new(PORT_RANGE).message(PORT_RANGE_MESSAGE))]
            pub net_ipv4_ip_local_port_range: Option<String>,

            /// net.ipv4.tcp_tw_reuse
            #[serde(rename = "netIPv4TCPTwReuse", default, skip_serializing_if = "Option::is_none")]
            pub net_ipv4_tcp_tw_reuse: Option<bool>,
        }

        impl Sysctls {
            /// The parameters that are set, by aks-node-controller's names.
            pub(crate) fn values(&self) -> Map<String, Value> {
                let all = [
                    $((stringify!($field), json!(self.$field)),)*
                    ("net_ipv4_ip_local_port_range", json!(self.net_ipv4_ip_local_port_range)),
                    ("net_ipv4_tcp_tw_reuse", json!(self.net_ipv4_tcp_tw_reuse)),
                ];
                all.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value)).collect()
            }
        }
    };
}

const PORT_RANGE: &str = "int(self.split(' ')[0]) >= 1024 && int(self.split(' ')[0]) <= 60999 && \
                          int(self.split(' ')[1]) >= 32768 && int(self.split(' ')[1]) <= 65535 && \
                          int(self.split(' ')[0]) <= int(self.split(' ')[1])";
const PORT_RANGE_MESSAGE: &str =
    "the first port is from 1024 to 60999, and the last is from 32768 to 65535 and not below the first";

sysctls! {
    fs_aio_max_nr "fsAioMaxNr" "fs.aio-max-nr" 65_536 6_553_500,
    fs_file_max "fsFileMax" "fs.file-max" 8192 12_000_500,
    fs_inotify_max_user_watches "fsInotifyMaxUserWatches" "fs.inotify.max_user_watches" 781_250 2_097_152,
    fs_nr_open "fsNrOpen" "fs.nr_open" 8192 20_000_500,
    kernel_threads_max "kernelThreadsMax" "kernel.threads-max" 20 513_785,
    net_core_netdev_max_backlog "netCoreNetdevMaxBacklog" "net.core.netdev_max_backlog" 1000 3_240_000,
    net_core_optmem_max "netCoreOptmemMax" "net.core.optmem_max" 20_480 4_194_304,
    net_core_rmem_default "netCoreRmemDefault" "net.core.rmem_default" 212_992 134_217_728,
    net_core_rmem_max "netCoreRmemMax" "net.core.rmem_max" 212_992 134_217_728,
    net_core_somaxconn "netCoreSomaxconn" "net.core.somaxconn" 4096 3_240_000,
    net_core_wmem_default "netCoreWmemDefault" "net.core.wmem_default" 212_992 134_217_728,
    net_core_wmem_max "netCoreWmemMax" "net.core.wmem_max" 212_992 134_217_728,
    net_ipv4_neigh_default_gc_thresh1 "netIPv4NeighDefaultGcThresh1" "net.ipv4.neigh.default.gc_thresh1" 128 80_000,
    net_ipv4_neigh_default_gc_thresh2 "netIPv4NeighDefaultGcThresh2" "net.ipv4.neigh.default.gc_thresh2" 512 90_000,
    net_ipv4_neigh_default_gc_thresh3 "netIPv4NeighDefaultGcThresh3" "net.ipv4.neigh.default.gc_thresh3" 1024 100_000,
    net_ipv4_tcp_fin_timeout "netIPv4TCPFinTimeout" "net.ipv4.tcp_fin_timeout" 5 120,
    net_ipv4_tcpkeepalive_intvl "netIPv4TCPKeepaliveIntvl" "net.ipv4.tcp_keepalive_intvl" 10 90,
    net_ipv4_tcp_keepalive_probes "netIPv4TCPKeepaliveProbes" "net.ipv4.tcp_keepalive_probes" 1 15,
    net_ipv4_tcp_keepalive_time "netIPv4TCPKeepaliveTime" "net.ipv4.tcp_keepalive_time" 30 432_000,
    net_ipv4_tcp_max_syn_backlog "netIPv4TCPMaxSynBacklog" "net.ipv4.tcp_max_syn_backlog" 128 3_240_000,
    net_ipv4_tcp_max_tw_buckets "netIPv4TCPMaxTwBuckets" "net.ipv4.tcp_max_tw_buckets" 8000 1_440_000,
    net_netfilter_nf_conntrack_buckets "netNetfilterNfConntrackBuckets" "net.netfilter.nf_conntrack_buckets" 65_536 524_288,
    net_netfilter_nf_conntrack_max "netNetfilterNfConntrackMax" "net.netfilter.nf_conntrack_max" 131_072 2_097_152,
    vm_max_map_count "vmMaxMapCount" "vm.max_map_count" 65_530 262_144,
    vm_swappiness "vmSwappiness" "vm.swappiness" 0 100,
    vm_vfs_cache_pressure "vmVfsCachePressure" "vm.vfs_cache_pressure" 0 100,
}
