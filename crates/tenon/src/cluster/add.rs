//! How each kind of object is checked and taken in.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::{Namespace, Node, NodeCondition, PersistentVolume, PersistentVolumeClaim, Pod, PodSpec},
    policy::v1::PodDisruptionBudget,
    storage::v1::{CSINode, StorageClass, VolumeAttachment},
};
use kube::ResourceExt;
use serde_json::Value;
use tenon_api::{
    Condition, DisruptionPolicy, NodeClaim, NodeClaimSpec, NodeClassRef, NodePool, NodeSpec, Quantity,
    names::{condition, label},
};
use tenon_azure::labels::pool_problems;
use tenon_controller::index::{Indexed, key_of};

use super::{
    Class, Cluster,
    kinds::{Api, Kind},
};
use crate::input::{Fault, Step, parse};

impl Cluster {
    pub(super) fn add(&mut self, api: &Api, object: Value, unknown: &mut Vec<Fault>) -> Result<(), Fault> {
        if !matches!(api.kind, Kind::NodePool | Kind::AzureNodeClass | Kind::AksNodeClass) {
            check_quantities(&object)?;
        }
        match api.kind {
            Kind::NodePool => self.add_pool(parse(object, unknown)?),
            Kind::AzureNodeClass | Kind::AksNodeClass => self.add_class(api, object, unknown),
            Kind::Node => self.add_node(parse(object, unknown)?),
            Kind::Pod => {
                let mut pod: Pod = parse(object, unknown)?;
                require_containers(pod.spec.as_ref(), "spec")?;
                if pod.metadata.uid.is_none() {
                    pod.metadata.uid = Some(key_of(&pod.metadata));
                    self.volumes.want_ephemeral(&pod.metadata, &pod.name_any(), pod.spec.as_ref());
                }
                self.apply(pod)
            }
            Kind::DaemonSet => {
                let set: DaemonSet = parse(object, unknown)?;
                let template = set.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
                require_containers(template, "spec.template.spec")?;
                self.apply(set)
            }
            Kind::PersistentVolumeClaim => {
                let claim: PersistentVolumeClaim = parse(object, unknown)?;
                self.volumes.add_claim(&claim);
                self.apply(claim)
            }
            Kind::StorageClass => {
                let class: StorageClass = parse(object, unknown)?;
                self.volumes.add_class(&class);
                self.apply(class)
            }
            Kind::Namespace => self.apply(with_name_label(parse(object, unknown)?)),
            Kind::NodeClaim => self.apply::<NodeClaim>(parse(object, unknown)?),
            Kind::DisruptionPolicy => self.apply::<DisruptionPolicy>(parse(object, unknown)?),
            Kind::NodeOverlay => {
                self.note(
                    "NodeOverlays count here; the controller needs the NodeOverlay feature gate for them.",
                );
                self.apply::<tenon_api::NodeOverlay>(parse(object, unknown)?)
            }
            Kind::PodDisruptionBudget => self.apply::<PodDisruptionBudget>(parse(object, unknown)?),
            Kind::PersistentVolume => self.apply::<PersistentVolume>(parse(object, unknown)?),
            Kind::CsiNode => self.apply::<CSINode>(parse(object, unknown)?),
            Kind::VolumeAttachment => self.apply::<VolumeAttachment>(parse(object, unknown)?),
            Kind::Deployment => {
                let deployment: Deployment = parse(object, unknown)?;
                self.apply(deployment.clone())?;
                self.workloads.add_deployment(deployment)
            }
            Kind::StatefulSet => self.workloads.add_stateful_set(parse(object, unknown)?),
            Kind::ReplicaSet => self.workloads.add_replica_set(parse(object, unknown)?),
            Kind::Job => self.workloads.add_job(parse(object, unknown)?),
            Kind::CronJob => {
                self.note("CronJobs are not in the plan, since their pods come and go.");
                Ok(())
            }
        }
    }

    fn apply<K: Indexed>(&mut self, object: K) -> Result<(), Fault> {
        self.index.apply(object).map_err(|error| Fault::new("", error.to_string()))
    }

    /// An invalid pool that is already in a cluster only blocks itself, as it does there.
    fn add_pool(&mut self, pool: NodePool) -> Result<(), Fault> {
        match pool.problems().into_iter().chain(pool_problems(&pool)).next() {
            Some(problem) if pool.metadata.uid.is_none() => Err(problem.into()),
            _ => self.apply(pool),
        }
    }

    fn add_class(&mut self, api: &Api, object: Value, unknown: &mut Vec<Fault>) -> Result<(), Fault> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let class = NodeClassRef::new(super::kinds::group(api.version), api.name, name);
        self.classes.insert(class, Class::read(api.kind, object, unknown)?);
        Ok(())
    }

    /// A Node that was written by hand need only say what it has room for.
    fn add_node(&mut self, mut node: Node) -> Result<(), Fault> {
        let status = node.status.get_or_insert_default();
        status.allocatable = status.allocatable.take().or_else(|| status.capacity.clone());
        status.capacity = status.capacity.take().or_else(|| status.allocatable.clone());
        if node.metadata.uid.is_none() && status.conditions.is_none() {
            let ready = NodeCondition { type_: "Ready".into(), status: "True".into(), ..Default::default() };
            status.conditions = Some(vec![ready]);
        }
        if node.labels().contains_key(label::NODE_POOL) {
            let name = node.name_any();
            node.spec.get_or_insert_default().provider_id.get_or_insert(name);
            self.stand_in_claims.push(stand_in_claim(&node));
        }
        self.apply(node)
    }
}

/// A node has its claim's labels and annotations. The spec is filled in from the pool.
fn stand_in_claim(node: &Node) -> NodeClaim {
    let spec =
        NodeClaimSpec { node: NodeSpec::new(NodeClassRef::new("", "", ""), Vec::new()), resources: None };
    let mut claim = NodeClaim { metadata: node.metadata.clone(), spec, status: None };
    let born = claim.created_at().unwrap_or_default();
    let status = claim.status.insert(Default::default());
    status.node_name = node.metadata.name.clone();
    status.provider_id = node.spec.as_ref().and_then(|spec| spec.provider_id.clone());
    for step in [condition::LAUNCHED, condition::REGISTERED, condition::INITIALIZED, condition::READY] {
        status.conditions.set(Condition::met(step, ""), None, born);
    }
    claim
}

pub(super) fn with_name_label(mut namespace: Namespace) -> Namespace {
    let name = namespace.name_any();
    namespace.labels_mut().insert("kubernetes.io/metadata.name".to_owned(), name);
    namespace
}

/// A pod without containers is nearly always an indentation slip, and would be planned at size zero.
pub(super) fn require_containers(spec: Option<&PodSpec>, field: &str) -> Result<(), Fault> {
    match spec {
        Some(spec) if !spec.containers.is_empty() => Ok(()),
        _ => Err(Fault::new(&format!("{field}.containers"), "needs at least one container")),
    }
}

/// Built-in types keep quantities as text, so a bad one would otherwise fail later, without a place.
fn check_quantities(value: &Value) -> Result<(), Fault> {
    match value {
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
            check_quantities(item).map_err(|fault| fault.under(Step::Index(index)))
        }),
        Value::Object(fields) => fields.iter().try_for_each(|(key, field)| {
            let checked = match (key.as_str(), field) {
                ("requests" | "limits" | "overhead" | "capacity" | "allocatable", Value::Object(amounts)) => {
                    amounts.iter().try_for_each(|(name, amount)| {
                        check_quantity(amount).map_err(|f| f.under(name.as_str()))
                    })
                }
                _ => check_quantities(field),
            };
            checked.map_err(|fault| fault.under(key.as_str()))
        }),
        _ => Ok(()),
    }
}

fn check_quantity(amount: &Value) -> Result<(), Fault> {
    match <Option<Quantity> as serde::Deserialize>::deserialize(amount) {
        Ok(Some(quantity)) if quantity.is_negative() => {
            Err(Fault::new("", format!("{quantity} is negative")))
        }
        Ok(_) => Ok(()),
        Err(error) => Err(Fault::new("", error.to_string())),
    }
}
