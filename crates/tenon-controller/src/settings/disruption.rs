//! The flags of drift and disruption.

use std::time::Duration;

use tenon_api::parse_duration;
use tenon_planner::disruption::DisruptionTimeouts;

use super::values::interval;

#[derive(clap::Args, Clone, Debug)]
pub struct DisruptionSettings {
    /// How often a claim is checked for drift when nothing is known to have changed
    #[arg(long, env, default_value = "5m", value_parser = interval)]
    pub drift_interval: Duration,
    /// How often to look for nodes to remove. A cluster that has not changed is not searched again
    #[arg(long, env, default_value = "10s", value_parser = interval)]
    pub disruption_interval: Duration,
    /// How long consolidation waits before it checks its decision again and acts
    #[arg(long, env, default_value = "15s", value_parser = parse_duration)]
    pub consolidation_validation: Duration,
    /// How long a node is tainted before its pods are read a last time and its drain begins
    #[arg(long, env, default_value = "1s", value_parser = parse_duration)]
    pub disruption_settle: Duration,
    /// A disruption that has waited this long for replacements, room or a PodDisruptionBudget is called off
    #[arg(long, env, default_value = "10m", value_parser = interval)]
    pub disruption_timeout: Duration,
    /// A rollout halts if a pod that it moved is not Ready after this long
    #[arg(long, env, default_value = "5m", value_parser = interval)]
    pub rollout_ready_timeout: Duration,
    /// How long a halted rollout, or a consolidation that saved nothing, waits. It doubles, up to 64 times this
    #[arg(long, env, default_value = "1m", value_parser = interval)]
    pub disruption_backoff: Duration,
    /// Disrupt no node while this many nodes of all pools are being removed
    #[arg(long, env)]
    pub max_disrupted_nodes: Option<usize>,
}

impl DisruptionSettings {
    pub(crate) fn timeouts(&self) -> DisruptionTimeouts {
        DisruptionTimeouts {
            timeout: self.disruption_timeout,
            ready_timeout: self.rollout_ready_timeout,
            backoff: self.disruption_backoff,
        }
    }
}
