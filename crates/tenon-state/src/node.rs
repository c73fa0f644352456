//! What the index keeps of a Node.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::OwnerReference};
use tenon_api::{
    Labels, Notice, QuantityError, Resources, Taint,
    names::{self, annotation},
};
use tenon_planner::NodeFeatures;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeInfo {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub provider_id: Option<String>,
    pub labels: Arc<Labels>,
    pub taints: Vec<Taint>,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
    pub cordoned: bool,
    pub do_not_disrupt: bool,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub features: NodeFeatures,
    pub conditions: Vec<NodeCondition>,
    /// The most pressing one, and when it came.
    pub notice: Option<(Notice, Option<Timestamp>)>,
    pub created_at: Option<Timestamp>,
    pub deleted_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeCondition {
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub since: Option<Timestamp>,
}

impl TryFrom<Node> for NodeInfo {
    type Error = QuantityError;

    fn try_from(node: Node) -> Result<Self, QuantityError> {
        let (metadata, spec, status) =
            (node.metadata, node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let protection = metadata.annotations.as_ref().and_then(|all| all.get(annotation::DO_NOT_DISRUPT));
        let holding = status.conditions.iter().flatten().filter(|condition| condition.status == "True");
        let notice = holding
            .filter_map(|it| {
                let notice = Notice::of_condition(&it.type_, it.message.as_deref().unwrap_or_default())?;
                Some((notice, it.last_transition_time.as_ref().map(|time| time.0)))
            })
            .min();
        let conditions = status.conditions.into_iter().flatten().map(|condition| NodeCondition {
            kind: condition.type_,
            status: condition.status,
            reason: condition.reason.unwrap_or_default(),
            since: condition.last_transition_time.map(|time| time.0),
        });
        Ok(Self {
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            provider_id: spec.provider_id.filter(|id| !id.is_empty()),
            labels: Arc::new(metadata.labels.unwrap_or_default()),
            taints: spec.taints.iter().flatten().filter_map(Taint::from_core).collect(),
            finalizers: metadata.finalizers.unwrap_or_default(),
            owners: metadata.owner_references.unwrap_or_default(),
            cordoned: spec.unschedulable == Some(true),
            do_not_disrupt: protection.is_some_and(|value| value == "true"),
            capacity: Resources::parse(status.capacity.as_ref())?,
            allocatable: Resources::parse(status.allocatable.as_ref())?,
            features: NodeFeatures::named(status.declared_features.as_deref().unwrap_or_default()),
            conditions: conditions.collect(),
            notice,
            created_at: metadata.creation_timestamp.map(|time| time.0),
            deleted_at: metadata.deletion_timestamp.map(|time| time.0),
        })
    }
}

impl NodeInfo {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn is_ready(&self) -> bool {
        self.conditions.iter().any(|condition| condition.kind == "Ready" && condition.status == "True")
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == names::FINALIZER)
    }

    /// Whether the two differ in more than a heartbeat.
    pub(crate) fn differs_from(&self, other: &Self) -> bool {
        Self { resource_version: other.resource_version.clone(), ..self.clone() } != *other
    }
}
