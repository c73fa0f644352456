//! The controller's flags. Each is also a variable: its name in upper snake case.

mod disruption;
mod feature_gates;
mod label_filter;
mod values;

use std::{net::IpAddr, path::PathBuf, time::Duration};

use clap::{
    ArgAction::Set,
    builder::{BoolishValueParser, OsStringValueParser, TypedValueParser},
};
use tenon_api::parse_duration;
use tenon_planner::{MinValuesPolicy, Options, PreferencePolicy, disruption::DisruptionOptions};
use tenon_runtime::{ClientLimits, LeaseSettings};

use self::values::{dollars, min_values_policy, preference_policy};
pub use self::{
    disruption::DisruptionSettings, feature_gates::FeatureGates, label_filter::LabelFilter, values::interval,
};

#[derive(clap::Args, Clone, Debug)]
#[group(id = "controller")]
pub struct Settings {
    /// The address of the metrics and health servers
    #[arg(long, env, default_value = "0.0.0.0")]
    pub bind_address: IpAddr,
    /// The port of /metrics
    #[arg(long, env, default_value_t = 8080)]
    pub metrics_port: u16,
    /// The port of /healthz and /readyz
    #[arg(long, env, default_value_t = 8081)]
    pub health_probe_port: u16,
    /// Serve no metric that has a series for each pod, node, claim or condition
    #[arg(long, env, action = Set, value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub disable_cluster_state_observability: bool,
    /// Writes a second to the API server, sustained
    #[arg(long, env, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    pub kube_client_qps: u32,
    /// Writes to the API server in one burst
    #[arg(long, env, default_value_t = 300)]
    pub kube_client_burst: u32,
    /// The longest wait for the API server to answer a write
    #[arg(long, env, default_value = "15s", value_parser = interval)]
    pub kube_client_timeout: Duration,

    /// Write nothing and take no Lease; publish what Tenon would do as logs and metrics
    #[arg(long, env, action = Set, value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub observe: bool,
    /// Act without holding the Lease. Safe only if one replica can ever run
    #[arg(long, env, action = Set, value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub disable_leader_election: bool,
    /// The name of the Lease
    #[arg(long, env, default_value = "tenon-leader-election")]
    pub leader_election_name: String,
    /// The namespace of the Lease. Empty is the controller's own
    #[arg(long, env, default_value = "")]
    pub leader_election_namespace: String,
    /// How long a standby waits for a silent leader. The leader stops writing after two thirds of it
    #[arg(long, env, default_value = "15s", value_parser = interval)]
    pub leader_election_lease_duration: Duration,

    /// A batch of pending pods closes after this long without a new one
    #[arg(long, env, default_value = "1s", value_parser = parse_duration)]
    pub batch_idle_duration: Duration,
    /// A batch closes after this long at most. Pods that still wait are planned again as often
    #[arg(long, env, default_value = "10s", value_parser = interval)]
    pub batch_max_duration: Duration,
    /// Whether pods' preferences shape plans: Respect or Ignore
    #[arg(long, env, default_value = "Respect", value_parser = preference_policy)]
    pub preference_policy: PreferencePolicy,
    /// Whether minValues may be lowered to place a pod: Strict or BestEffort
    #[arg(long, env, default_value = "Strict", value_parser = min_values_policy)]
    pub min_values_policy: MinValuesPolicy,
    /// A kube-scheduler configuration whose podTopologySpread.defaultConstraints apply to plans
    #[arg(long, env, value_parser = OsStringValueParser::new().map(PathBuf::from))]
    pub scheduler_config: Option<PathBuf>,
    /// Buy nodes only for pods with these labels, as in kubectl's --selector
    #[arg(long, env, default_value = "")]
    pub pod_selector: LabelFilter,
    /// Buy nodes only for pods in namespaces with these labels
    #[arg(long, env, default_value = "")]
    pub pod_namespace_selector: LabelFilter,
    /// Buy no node that would take the price of Tenon's nodes past this many USD an hour
    #[arg(long, env, value_parser = dollars)]
    pub max_hourly_spend: Option<f64>,
    /// Keep each new node for the pods planned for it
    #[arg(long, env, action = Set, value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "true", default_missing_value = "true")]
    pub reserve_nodes: bool,
    /// How long a ready node is kept for pods that do not bind
    #[arg(long, env, default_value = "2m", value_parser = interval)]
    pub reservation_timeout: Duration,

    /// A claim without a VM is given up this long after its launch began
    #[arg(long, env, default_value = "5m", value_parser = interval)]
    pub launch_timeout: Duration,
    /// A claim without a Node is given up this long after it got its VM
    #[arg(long, env, default_value = "15m", value_parser = interval)]
    pub registration_timeout: Duration,
    /// A Node that is not initialized this long after it joined is given up
    #[arg(long, env, default_value = "30m", value_parser = interval)]
    pub initialization_timeout: Duration,
    /// A pool's wait after its second failed launch in a row. It doubles, up to 64 times this
    #[arg(long, env, default_value = "5s", value_parser = interval)]
    pub launch_backoff: Duration,

    /// The shortest drain, which catches pods that were being bound as it began
    #[arg(long, env, default_value = "5s", value_parser = parse_duration)]
    pub min_drain_duration: Duration,
    /// How long a drained node's volumes may take to detach before its VM is deleted anyway
    #[arg(long, env, default_value = "6m", value_parser = interval)]
    pub volume_detach_timeout: Duration,
    /// How often to ask whether a VM's deletion is over
    #[arg(long, env, default_value = "5s", value_parser = interval)]
    pub deletion_poll_interval: Duration,
    /// How often to sweep orphaned cloud resources, and look for the VMs of nodes that are not Ready
    #[arg(long, env, default_value = "2m", value_parser = interval)]
    pub garbage_collection_interval: Duration,

    #[command(flatten)]
    pub disruption: DisruptionSettings,

    /// How often each CapacityBuffer's template or workload is read again
    #[arg(long, env, default_value = "30s", value_parser = interval)]
    pub buffer_refresh: Duration,
    /// Name=true|false pairs: NodeRepair, SpotToSpotConsolidation, NodeOverlay, StaticCapacity, CapacityBuffer, ProvisioningRequest
    #[arg(long, env, default_value = "")]
    pub feature_gates: FeatureGates,
}

impl Settings {
    /// Without the default spreads of `--scheduler-config`, which the caller reads.
    pub fn planner_options(&self) -> Options {
        Options {
            preference_policy: self.preference_policy,
            min_values_policy: self.min_values_policy,
            ..Options::default()
        }
    }

    pub fn client_limits(&self) -> ClientLimits {
        ClientLimits {
            writes_per_second: self.kube_client_qps,
            burst: self.kube_client_burst,
            timeout: self.kube_client_timeout,
        }
    }

    pub(crate) fn lease(&self) -> LeaseSettings {
        LeaseSettings {
            namespace: self.leader_election_namespace.clone(),
            name: self.leader_election_name.clone(),
            duration: self.leader_election_lease_duration,
        }
    }

    pub(crate) fn disruption_options(&self, planner: Options) -> DisruptionOptions {
        DisruptionOptions {
            planner,
            spot_to_spot: self.feature_gates.spot_to_spot_consolidation,
            max_disrupted_nodes: self.disruption.max_disrupted_nodes,
            ignore_delays: false,
        }
    }
}
