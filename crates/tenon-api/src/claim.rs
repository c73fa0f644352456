//! `NodeClaim`: a request for one node, and the record of its life.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Conditions, Labels, Requirement, ResourceList, Span, SpanOrNever, Taint,
    names::{annotation, label},
    requirement, schema,
};

/// A request for one node. Tenon makes claims from pools; deleting one drains and removes its node.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "karpenter.sh",
    version = "v1",
    kind = "NodeClaim",
    doc = "A request for one node, and the record of its life.",
    category = "karpenter",
    status = "NodeClaimStatus",
    derive = "PartialEq",
    printcolumn(
        name = "Type",
        type_ = "string",
        json_path = r".metadata.labels.node\.kubernetes\.io/instance-type"
    ),
    printcolumn(
        name = "Capacity",
        type_ = "string",
        json_path = r".metadata.labels.karpenter\.sh/capacity-type"
    ),
    printcolumn(
        name = "Zone",
        type_ = "string",
        json_path = r".metadata.labels.topology\.kubernetes\.io/zone"
    ),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodeName"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "ImageID", type_ = "string", priority = "1", json_path = ".status.imageID"),
    printcolumn(name = "ID", type_ = "string", priority = "1", json_path = ".status.providerID"),
    printcolumn(
        name = "NodePool",
        type_ = "string",
        priority = "1",
        json_path = r".metadata.labels.karpenter\.sh/nodepool"
    ),
    printcolumn(name = "NodeClass", type_ = "string", priority = "1", json_path = ".spec.nodeClassRef.name"),
    printcolumn(
        name = "Drifted",
        type_ = "string",
        priority = "1",
        json_path = r#".status.conditions[?(@.type=="Drifted")].status"#
    )
)]
#[schemars(extend("x-kubernetes-validations" = schema::rules(&[("self == oldSelf", "spec is immutable")])))]
pub struct NodeClaimSpec {
    #[serde(flatten)]
    pub node: NodeSpec,
    /// What the node must have room for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequests>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceRequests {
    /// The least allocatable amount of each resource.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub requests: ResourceList,
}

// The taint lists are options because an empty list and an absent one hash differently.
/// The nodes to launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeSpec {
    /// Constraints on the node's labels, and so on its size, zone and capacity type.
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = requirement::list_rules()))]
    pub requirements: Vec<Requirement>,
    /// The class that holds the cloud's settings.
    pub node_class_ref: NodeClassRef,
    /// Taints that the node keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taints: Option<Vec<Taint>>,
    /// Taints that something else removes once the node is set up. Pods need not tolerate them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub startup_taints: Option<Vec<Taint>>,
    /// The node's longest life, or `Never`.
    #[serde(default = "default_expiry")]
    pub expire_after: SpanOrNever,
    /// The longest drain. After it, pods are deleted whatever protects them. Unset is unlimited.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub termination_grace_period: Option<Span>,
}

fn default_expiry() -> SpanOrNever {
    SpanOrNever::After(Span::hours(720))
}

impl NodeSpec {
    pub fn new(node_class_ref: NodeClassRef, requirements: Vec<Requirement>) -> Self {
        Self {
            requirements,
            node_class_ref,
            taints: None,
            startup_taints: None,
            expire_after: default_expiry(),
            termination_grace_period: None,
        }
    }

    pub fn taints(&self) -> &[Taint] {
        self.taints.as_deref().unwrap_or_default()
    }

    pub fn startup_taints(&self) -> &[Taint] {
        self.startup_taints.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct NodeClassRef {
    /// The class's API group.
    #[schemars(regex(pattern = "^[^/]*$"), extend("x-kubernetes-validations" = not_empty("group")))]
    pub group: String,
    /// The class's kind.
    #[schemars(extend("x-kubernetes-validations" = not_empty("kind")))]
    pub kind: String,
    /// The class's name.
    #[schemars(extend("x-kubernetes-validations" = not_empty("name")))]
    pub name: String,
}

fn not_empty(field: &str) -> serde_json::Value {
    schema::rules(&[("self != ''", &format!("{field} may not be empty"))])
}

impl NodeClassRef {
    pub fn new(group: &str, kind: &str, name: &str) -> Self {
        Self { group: group.to_owned(), kind: kind.to_owned(), name: name.to_owned() }
    }

    /// The label that marks a node as made from a class of this kind. Its value is the class's name.
    pub fn label_key(&self) -> String {
        format!("{}/{}", self.group, self.kind.to_lowercase())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeClaimStatus {
    /// The Node that joined for this claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// The cloud's name for the machine.
    #[serde(default, rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    /// The image that the machine booted.
    #[serde(default, rename = "imageID", skip_serializing_if = "Option::is_none")]
    pub image_id: Option<String>,
    /// The machine's predicted resources.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub capacity: ResourceList,
    /// The part of the capacity that is predicted to be left for pods.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub allocatable: ResourceList,
    /// When a pod last arrived on the node or left it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_pod_event_time: Option<Timestamp>,
    /// Each step of the node's life.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl NodeClaim {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        lookup(self.metadata.labels.as_ref(), key)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        lookup(self.metadata.annotations.as_ref(), key)
    }

    /// The pool that made this claim. A claim may have none.
    pub fn pool(&self) -> Option<&str> {
        self.label(label::NODE_POOL)
    }

    pub fn class(&self) -> &NodeClassRef {
        &self.spec.node.node_class_ref
    }

    pub fn conditions(&self) -> &Conditions {
        self.status.as_ref().map_or(Conditions::NONE, |status| &status.conditions)
    }

    pub fn provider_id(&self) -> Option<&str> {
        self.status.as_ref()?.provider_id.as_deref().filter(|id| !id.is_empty())
    }

    pub fn node_name(&self) -> Option<&str> {
        self.status.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
    }

    pub fn created_at(&self) -> Option<Timestamp> {
        self.metadata.creation_timestamp.as_ref().map(|time| time.0)
    }

    pub fn deleted_at(&self) -> Option<Timestamp> {
        self.metadata.deletion_timestamp.as_ref().map(|time| time.0)
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.created_at()?.checked_add(self.spec.node.expire_after.duration()?).ok()
    }

    /// When the drain stops waiting for pods. An annotation can only bring it forward.
    pub fn termination_deadline(&self) -> Option<Timestamp> {
        let annotated = self.annotation(annotation::TERMINATION_TIMESTAMP).and_then(|text| text.parse().ok());
        let grace = self.spec.node.termination_grace_period.as_ref();
        let by_spec =
            self.deleted_at().zip(grace).and_then(|(at, grace)| at.checked_add(grace.duration()).ok());
        annotated.into_iter().chain(by_spec).min()
    }
}

pub(crate) fn lookup<'a>(map: Option<&'a Labels>, key: &str) -> Option<&'a str> {
    map?.get(key).map(String::as_str)
}
