//! The parts of a pod that the scheduler and the workload controllers read.

use std::{cmp::Ordering, collections::BTreeMap};

use serde::Deserialize;
use serde_json::Value;
use tenon_sandbox::kubelet_rules::BoundPod;

use super::object::parse;

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Debug)]
pub(crate) struct Pod {
    pub kubelet: BoundPod,
    /// CPU, memory and one pod, in thousandths.
    pub requests: [i128; 3],
    /// Huge pages, and extended resources such as GPUs, in thousandths.
    pub extended: BTreeMap<String, i128>,
    /// The GPUs that it claims. Scenarios name each ResourceClaimTemplate `gpus-<count>`.
    pub gpus: usize,
    /// Whether it has a scheduling gate, names another scheduler, or waits for its ResourceClaim to be made.
    is_withheld: bool,
    pub priority: i64,
    /// The kind and name of its controller.
    pub owner: Option<(String, String)>,
    pub nominated_node: Option<String>,
    pub tolerations: Vec<Toleration>,
    /// Whether a container has a rule that restarts all of them.
    pub restarts_all: bool,
    pub node_selector: Labels,
    pub required_nodes: Vec<NodeTerm>,
    pub preferred_nodes: Vec<NodeTerm>,
    pub near: Vec<PodTerm>,
    pub apart: Vec<PodTerm>,
    pub preferably_apart: Vec<PodTerm>,
    pub spreads: Vec<PodTerm>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeTerm {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Debug, Deserialize)]
struct Requirement {
    key: String,
    operator: String,
    #[serde(default)]
    values: Vec<String>,
}

impl Requirement {
    fn allows(&self, value: Option<&str>) -> bool {
        let is_listed = self.values.iter().any(|listed| Some(listed.as_str()) == value);
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order() == Some(Ordering::Greater),
            _ => order() == Some(Ordering::Less),
        }
    }
}

/// An affinity term or a spread constraint.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodTerm {
    pub topology_key: String,
    label_selector: Selector,
    pub max_skew: usize,
    pub when_unsatisfiable: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selector {
    match_labels: Labels,
}

fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

impl Toleration {
    fn accepts(&self, value: &str) -> bool {
        let numbers = || value.parse::<i64>().ok().zip(self.value.parse::<i64>().ok());
        match self.operator.as_str() {
            "Exists" => true,
            "Gt" => numbers().is_some_and(|(theirs, own)| theirs > own),
            "Lt" => numbers().is_some_and(|(theirs, own)| theirs < own),
            _ => self.value == value,
        }
    }
}

impl PodTerm {
    pub fn selects(&self, labels: &Labels) -> bool {
        selects(&self.label_selector.match_labels, labels)
    }
}

impl NodeTerm {
    pub fn all(selector: &Value) -> Vec<Self> {
        parse(&selector["nodeSelectorTerms"])
    }

    pub fn selects(&self, name: &str, labels: &Labels) -> bool {
        self.match_expressions.iter().all(|it| it.allows(labels.get(&it.key).map(String::as_str)))
            && self.match_fields.iter().all(|it| it.allows(Some(name)))
    }
}

impl Pod {
    pub fn new(json: &Value) -> Self {
        const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
        let (spec, affinity) = (&json["spec"], &json["spec"]["affinity"]);
        let preferred = |kind: &str| {
            affinity[kind]["preferredDuringSchedulingIgnoredDuringExecution"].as_array().into_iter().flatten()
        };
        let kubelet = BoundPod::deserialize(json).expect("the simulated world makes only valid pods");
        let (requests, owner) = (kubelet.requests(), &json["metadata"]["ownerReferences"][0]);
        let template = spec["resourceClaims"][0]["resourceClaimTemplateName"].as_str();
        Self {
            kubelet,
            requests: ["cpu", "memory", "pods"].map(|name| requests.get(name).copied().unwrap_or(0)),
            extended: requests
                .into_iter()
                .filter(|(name, _)| name.contains('/') || name.starts_with("hugepages-"))
                .collect(),
            gpus: template.and_then(|name| name.strip_prefix("gpus-")?.parse().ok()).unwrap_or(0),
            is_withheld: spec["schedulingGates"].is_array()
                || (template.is_some() && json["status"]["resourceClaimStatuses"].is_null())
                || spec["schedulerName"].as_str().is_some_and(|name| name != "default-scheduler"),
            priority: parse(&spec["priority"]),
            owner: owner.is_object().then(|| (parse(&owner["kind"]), parse(&owner["name"]))),
            nominated_node: parse(&json["status"]["nominatedNodeName"]),
            tolerations: parse(&spec["tolerations"]),
            restarts_all: spec["containers"][0]["restartPolicyRules"][0]["action"] == "RestartAllContainers",
            node_selector: parse(&spec["nodeSelector"]),
            required_nodes: NodeTerm::all(&affinity["nodeAffinity"][REQUIRED]),
            preferred_nodes: preferred("nodeAffinity").map(|it| parse(&it["preference"])).collect(),
            near: parse(&affinity["podAffinity"][REQUIRED]),
            apart: parse(&affinity["podAntiAffinity"][REQUIRED]),
            preferably_apart: preferred("podAntiAffinity").map(|it| parse(&it["podAffinityTerm"])).collect(),
            spreads: parse(&spec["topologySpreadConstraints"]),
        }
    }

    pub fn node(&self) -> Option<&str> {
        Some(self.kubelet.spec.node_name.as_str()).filter(|name| !name.is_empty())
    }

    /// Whether kube-scheduler is to find it a node.
    pub fn is_queued(&self) -> bool {
        self.node().is_none() && !self.is_withheld
    }

    pub fn is_running(&self) -> bool {
        self.kubelet.status.phase == "Running"
    }

    pub fn is_finished(&self) -> bool {
        self.kubelet.is_finished()
    }

    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.owner.as_ref().is_some_and(|(own, _)| own == kind)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        taint.effect == "PreferNoSchedule"
            || self.tolerations.iter().any(|it| {
                (it.key.is_empty() || it.key == taint.key)
                    && (it.effect.is_empty() || it.effect == taint.effect)
                    && it.accepts(&taint.value)
            })
    }

    pub fn selects_node(&self, name: &str, labels: &Labels) -> bool {
        let terms = &self.required_nodes;
        selects(&self.node_selector, labels)
            && (terms.is_empty() || terms.iter().any(|term| term.selects(name, labels)))
    }
}
