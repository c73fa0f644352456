//! `NodePool`: which nodes Tenon may buy, and when it may remove them.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Budget, Conditions, Labels, NodeClassRef, NodeSpec, ResourceList, Span, SpanOrNever, budget,
    claim::lookup, names::label, schema,
};

/// Which nodes Tenon may buy, and when it may remove them.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "karpenter.sh",
    version = "v1",
    kind = "NodePool",
    doc = "A set of nodes that are bought for pending pods.",
    category = "karpenter",
    status = "NodePoolStatus",
    derive = "PartialEq",
    scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.nodes"),
    printcolumn(name = "NodeClass", type_ = "string", json_path = ".spec.template.spec.nodeClassRef.name"),
    printcolumn(name = "Nodes", type_ = "string", json_path = ".status.nodes"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Weight", type_ = "integer", priority = "1", json_path = ".spec.weight"),
    printcolumn(name = "CPU", type_ = "string", priority = "1", json_path = ".status.resources.cpu"),
    printcolumn(name = "Memory", type_ = "string", priority = "1", json_path = ".status.resources.memory")
)]
#[schemars(extend("x-kubernetes-validations" = spec_rules()))]
pub struct NodePoolSpec {
    /// What each claim of the pool is made from. A change here, but for requirements, drifts its nodes.
    pub template: Template,
    /// When nodes may be removed.
    #[serde(default)]
    pub disruption: Disruption,
    /// The most capacity that the pool's nodes may add up to. `nodes` limits their number.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub limits: ResourceList,
    /// Pools of greater weight are tried first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<i32>,
    /// Makes the pool static: it holds this many nodes, whatever pods there are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub replicas: Option<i64>,
}

fn spec_rules() -> serde_json::Value {
    schema::rules(&[
        (
            "has(self.replicas) == has(oldSelf.replicas)",
            "Cannot transition NodePool between static (replicas set) and dynamic (replicas unset) provisioning modes",
        ),
        (
            "!has(self.replicas) || !has(self.limits) || size(self.limits) == 0 || (size(self.limits) == 1 && 'nodes' in self.limits)",
            "only 'limits.nodes' is supported on static NodePools",
        ),
        ("!has(self.replicas) || !has(self.weight)", "'weight' is not supported on static NodePools"),
    ])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template {
    /// Labels and annotations for each claim and node.
    #[serde(default, skip_serializing_if = "TemplateMetadata::is_empty")]
    pub metadata: TemplateMetadata,
    #[schemars(extend("x-kubernetes-validations" = template_rules()))]
    pub spec: NodeSpec,
}

fn template_rules() -> serde_json::Value {
    schema::rules(&[
        ("self.nodeClassRef.group == oldSelf.nodeClassRef.group", "nodeClassRef.group is immutable"),
        ("self.nodeClassRef.kind == oldSelf.nodeClassRef.kind", "nodeClassRef.kind is immutable"),
        (
            "self.requirements.all(x, x.key != 'karpenter.sh/nodepool')",
            "requirements: label \"karpenter.sh/nodepool\" is restricted",
        ),
    ])
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMetadata {
    /// Labels for each claim and node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend(
        "maxProperties" = 100,
        "additionalProperties" = schema::label_value(),
        "x-kubernetes-validations" = label_rules()
    ))]
    pub labels: Option<Labels>,
    /// Annotations for each claim and node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotations: Option<Labels>,
}

fn label_rules() -> serde_json::Value {
    schema::rules(&[
        (
            "self.all(x, x == 'karpenter.sh/capacity-type' || !x.find('^([^/]+)').endsWith('karpenter.sh'))",
            "label domain \"karpenter.sh\" is restricted",
        ),
        ("self.all(x, x != 'kubernetes.io/hostname')", "label \"kubernetes.io/hostname\" is restricted"),
    ])
}

impl TemplateMetadata {
    pub fn is_empty(&self) -> bool {
        self.labels.is_none() && self.annotations.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Disruption {
    /// How long a node's pods must stay the same before it is consolidated, or `Never`.
    pub consolidate_after: SpanOrNever,
    /// Which nodes are consolidated.
    pub consolidation_policy: ConsolidationPolicy,
    /// Caps on the nodes that are disrupted at once. The strictest active one applies.
    #[schemars(length(max = 50), extend("x-kubernetes-validations" = budget::list_rules()))]
    pub budgets: Vec<Budget>,
}

impl Default for Disruption {
    fn default() -> Self {
        Self {
            consolidate_after: SpanOrNever::After(Span::hours(0)),
            consolidation_policy: ConsolidationPolicy::default(),
            budgets: vec![Budget::default()],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    #[default]
    WhenEmptyOrUnderutilized,
    Balanced,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePoolStatus {
    /// The summed capacity of the nodes that are not being removed.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub resources: ResourceList,
    /// The number of those nodes.
    #[serde(default)]
    pub nodes: i64,
    /// The generation of the class that the conditions describe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_class_observed_generation: Option<i64>,
    /// Whether the pool can launch nodes, and how its launches fare.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl NodePool {
    /// A pool with every default.
    pub fn with_defaults(name: &str, spec: NodeSpec) -> Self {
        let template = Template { metadata: TemplateMetadata::default(), spec };
        let (disruption, limits) = Default::default();
        Self::new(name, NodePoolSpec { template, disruption, limits, weight: None, replicas: None })
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        lookup(self.metadata.annotations.as_ref(), key)
    }

    pub fn class(&self) -> &NodeClassRef {
        &self.spec.template.spec.node_class_ref
    }

    pub fn conditions(&self) -> &Conditions {
        self.status.as_ref().map_or(Conditions::NONE, |status| &status.conditions)
    }

    pub fn is_static(&self) -> bool {
        self.spec.replicas.is_some()
    }

    /// The labels of every node of the pool, whatever its size.
    pub fn node_labels(&self) -> Labels {
        let mut labels = self.spec.template.metadata.labels.clone().unwrap_or_default();
        labels.insert(label::NODE_POOL.to_owned(), self.name().to_owned());
        labels.insert(self.class().label_key(), self.class().name.clone());
        labels
    }
}
