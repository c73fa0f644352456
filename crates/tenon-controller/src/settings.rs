//! The controller's flags. Each is also a variable: its name in upper snake case.

use std::{net::IpAddr, path::PathBuf, str::FromStr, time::Duration};

use clap::{
    ArgAction::Set,
    builder::{BoolishValueParser, OsStringValueParser, TypedValueParser},
};
use tenon_api::{Labels, Operator, Requirement, parse_duration, validation::is_label_key};
use tenon_planner::{MinValuesPolicy, Options, PreferencePolicy};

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
    pub disruption: crate::disruption::DisruptionSettings,

    /// How often each CapacityBuffer's template or workload is read again
    #[arg(long, env, default_value = "30s", value_parser = interval)]
    pub buffer_refresh: Duration,
    /// Name=true|false pairs: NodeRepair, SpotToSpotConsolidation, NodeOverlay, StaticCapacity, CapacityBuffer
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
}

/// A duration that a loop may wait for, so not zero.
pub fn interval(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text).map_err(|error| error.to_string())?;
    if duration.is_zero() { Err("must be longer than zero".to_owned()) } else { Ok(duration) }
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|amount: &f64| amount.is_finite() && *amount >= 0.0)
        .ok_or("must be a number, 0 or more")
}

fn preference_policy(text: &str) -> Result<PreferencePolicy, &'static str> {
    match text {
        "Respect" => Ok(PreferencePolicy::Respect),
        "Ignore" => Ok(PreferencePolicy::Ignore),
        _ => Err("must be Respect or Ignore"),
    }
}

fn min_values_policy(text: &str) -> Result<MinValuesPolicy, &'static str> {
    match text {
        "Strict" => Ok(MinValuesPolicy::Strict),
        "BestEffort" => Ok(MinValuesPolicy::BestEffort),
        _ => Err("must be Strict or BestEffort"),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeatureGates {
    pub node_repair: bool,
    pub spot_to_spot_consolidation: bool,
    pub node_overlay: bool,
    pub static_capacity: bool,
    pub capacity_buffer: bool,
}

impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut gates = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let parsed = pair
                .split_once('=')
                .and_then(|(name, value)| Some((name.trim(), value.trim().parse().ok()?)));
            match parsed.ok_or_else(|| format!("{pair:?} is not Name=true or Name=false"))? {
                ("NodeRepair", on) => gates.node_repair = on,
                ("SpotToSpotConsolidation", on) => gates.spot_to_spot_consolidation = on,
                ("NodeOverlay", on) => gates.node_overlay = on,
                ("StaticCapacity", on) => gates.static_capacity = on,
                ("CapacityBuffer", on) => gates.capacity_buffer = on,
                // Azure sells no reserved capacity type, so Karpenter's gate has nothing to switch.
                ("ReservedCapacity", _) => {}
                (name, _) => return Err(format!("{name:?} is not a feature gate")),
            }
        }
        Ok(gates)
    }
}

/// A label selector in kubectl's syntax. An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelFilter(Vec<Requirement>);

impl LabelFilter {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

impl FromStr for LabelFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        });
        let parse = |term: &str| filter_term(term).ok_or_else(|| format!("{term:?} is not a label selector"));
        terms.map(str::trim).filter(|term| !term.is_empty()).map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn filter_term(term: &str) -> Option<Requirement> {
    let (key, operator, values) = if let Some((head, set)) = term.split_once('(') {
        let (key, word) = head.trim().split_once(' ')?;
        let operator =
            [("in", Operator::In), ("notin", Operator::NotIn)].into_iter().find(|o| o.0 == word.trim())?;
        (key, operator.1, set.strip_suffix(')')?.split(',').collect())
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, Operator::NotIn, vec![value])
    } else if let Some((key, value)) = term.split_once("==").or(term.split_once('=')) {
        (key, Operator::In, vec![value])
    } else {
        term.strip_prefix('!')
            .map_or((term, Operator::Exists, vec![]), |key| (key, Operator::DoesNotExist, vec![]))
    };
    let requirement = Requirement::new(key.trim(), operator, values.into_iter().map(str::trim));
    let values_are_valid =
        requirement.values.iter().all(|value| tenon_api::validation::is_label_value(value));
    (is_label_key(&requirement.key) && values_are_valid).then_some(requirement)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_read_as_kubectl_reads_them() {
        let labels = Labels::from([("team".into(), "a".into()), ("tier".into(), "web".into())]);
        let matches = |text: &str| text.parse::<LabelFilter>().map(|filter| filter.matches(&labels)).ok();
        for text in ["", "team=a", "team == a, tier", "team in (b, a),tier!=db,!old", "old notin (x)"] {
            assert_eq!(matches(text), Some(true), "{text}");
        }
        for text in ["team=b", "team=a,!tier", "team notin (a,b)"] {
            assert_eq!(matches(text), Some(false), "{text}");
        }
        for text in ["team in (a", "team is (a)", "=a", "a b", "a=b=c"] {
            assert_eq!(matches(text), None, "{text}");
        }
    }

    #[test]
    fn a_misspelt_gate_is_refused() {
        assert!("NodeRepair=true, ReservedCapacity=false".parse::<FeatureGates>().unwrap().node_repair);
        assert!("NodeRepiar=true".parse::<FeatureGates>().is_err());
    }
}
