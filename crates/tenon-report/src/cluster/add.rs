//! Adds one object to a [`Cluster`], and fills in what an API server would have set on a handwritten one.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::{
        Namespace, Node, NodeCondition, PersistentVolumeClaim, Pod, PodTemplateSpec, ReplicationController,
    },
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::Value;
use tenon_api::{
    Condition, NodeClaim, NodeClaimSpec, NodeClassRef, NodePool, NodeSpec,
    names::{condition, label},
};
use tenon_state::{Indexed, key_of};

use super::{
    ClassObject, Cluster,
    kinds::{self, Kind, Role},
    validation::{check_quantities, require_containers},
};
use crate::{
    OfflineCloud,
    input::{FieldError, normalize, parse},
};

impl<C: OfflineCloud> Cluster<C> {
    pub(super) fn add(
        &mut self,
        kind: &Kind,
        mut object: Value,
        unknown: &mut Vec<FieldError>,
    ) -> Result<(), FieldError> {
        if !kind.is_class() && kind.name != "NodePool" {
            check_quantities(&object)?;
            // An older version that is read at all is read as the present one.
            object["apiVersion"] = kind.api_version.as_str().into();
        }
        match kind.name.as_str() {
            "NodePool" => self.add_pool(parse(object, unknown)?),
            "Commitment" => {
                let commitment: tenon_api::Commitment = parse(object, unknown)?;
                commitment.problem().map_or_else(|| self.apply(commitment), |problem| Err(problem.into()))
            }
            "PodDisruptionBudget" => {
                let amounts = ["maxUnavailable", "minAvailable"].map(|field| object["spec"][field].clone());
                let budget: k8s_openapi::api::policy::v1::PodDisruptionBudget = parse(object, unknown)?;
                self.budget_amounts.insert(key_of(&budget.metadata), amounts);
                self.apply(budget)
            }
            "Node" => self.add_node(parse(object, unknown)?),
            "Pod" => {
                let mut pod: Pod = parse(object, unknown)?;
                require_containers(pod.spec.as_ref(), "spec")?;
                if pod.metadata.uid.is_none() {
                    pod.metadata.uid = Some(key_of(&pod.metadata));
                    self.volumes.add_ephemeral_claims(&pod.metadata, &pod.name_any(), pod.spec.as_ref());
                    self.workloads.add_pod(&pod);
                }
                self.apply(pod)
            }
            "DaemonSet" => {
                let set: DaemonSet = parse(object, unknown)?;
                require_containers(set.spec.template.spec.as_ref(), "spec.template.spec")?;
                self.apply(set)
            }
            "PersistentVolumeClaim" => {
                let claim: PersistentVolumeClaim = parse(object, unknown)?;
                self.volumes.add_claim(&claim);
                self.apply(claim)
            }
            "StorageClass" => {
                let class: StorageClass = parse(object, unknown)?;
                self.volumes.add_class(&class);
                self.apply(class)
            }
            "Namespace" => self.apply(with_name_label(parse(object, unknown)?)),
            "NodeOverlay" => {
                self.note(
                    "NodeOverlays count here; the controller needs the NodeOverlay feature gate for them.",
                );
                self.apply::<tenon_api::NodeOverlay>(parse(object, unknown)?)
            }
            "Deployment" => {
                let deployment: Deployment = parse(object, unknown)?;
                self.apply(deployment.clone())?;
                self.workloads.add_deployment(deployment)
            }
            "StatefulSet" => {
                let set: StatefulSet = parse(object, unknown)?;
                self.set_template(kind, &set.metadata, Some(&set.spec.template))?;
                self.workloads.add_stateful_set(set)
            }
            "ReplicaSet" => {
                let set: ReplicaSet = parse(object, unknown)?;
                self.set_template(kind, &set.metadata, set.spec.template.as_ref())?;
                self.workloads.add_replica_set(set)
            }
            "ReplicationController" => {
                let set: ReplicationController = parse(object, unknown)?;
                self.set_template(
                    kind,
                    &set.metadata,
                    set.spec.as_ref().and_then(|spec| spec.template.as_ref()),
                )?;
                self.workloads.add_replication_controller(set)
            }
            "Job" => {
                let job: Job = parse(object, unknown)?;
                self.set_template(kind, &job.metadata, job.spec.as_ref().map(|spec| &spec.template))?;
                self.workloads.add_job(job)
            }
            "CronJob" => self.workloads.add_cron_job(parse(object, unknown)?),
            "HorizontalPodAutoscaler" => self.workloads.autoscalers.add(parse(object, &mut Vec::new())?),
            "PriorityClass" => {
                self.index.add_priority_class(parse(object, unknown)?);
                Ok(())
            }
            _ => match kind.role {
                Role::Indexed(store) => store(&mut self.index, object, unknown),
                Role::OwnClass | Role::OtherClass => self.add_class(kind, object, unknown),
                Role::Unwatched => Err(FieldError::new("kind", "cannot be planned")),
            },
        }
    }

    fn apply<K: Indexed>(&mut self, object: K) -> Result<(), FieldError> {
        kinds::apply(&mut self.index, object)
    }

    fn set_template(
        &mut self,
        kind: &Kind,
        metadata: &ObjectMeta,
        template: Option<&PodTemplateSpec>,
    ) -> Result<(), FieldError> {
        let spec = template.and_then(|template| template.spec.as_ref());
        let outcome = self.index.set_template(&kind.name, &key_of(metadata), spec);
        outcome.map_err(|error| FieldError::new("spec.template", error.to_string()))
    }

    /// An invalid handwritten pool is an error. One from a cluster is kept and launches nothing, as in the controller.
    fn add_pool(&mut self, pool: NodePool) -> Result<(), FieldError> {
        match pool.problems().into_iter().chain(C::pool_problems(&pool)).next() {
            Some(problem) if pool.metadata.uid.is_none() => Err(problem.into()),
            _ => self.apply(pool),
        }
    }

    fn add_class(
        &mut self,
        kind: &Kind,
        object: Value,
        unknown: &mut Vec<FieldError>,
    ) -> Result<(), FieldError> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let class = NodeClassRef::new(kinds::group(&kind.api_version), &kind.name, name);
        let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
        let not_ready = conditions.find(|it| it["type"] == condition::READY && it["status"] == "False");
        let mut common = ClassObject {
            spec: object["spec"].clone(),
            is_deleted: !object["metadata"]["deletionTimestamp"].is_null(),
            why_not_ready: not_ready.map(|it| it["message"].as_str().unwrap_or_default().to_owned()),
        };
        normalize(&mut common.spec);
        self.classes.insert(class.clone(), C::read_class(&kind.name, object, unknown)?);
        self.class_objects.insert(class, common);
        Ok(())
    }

    /// A handwritten Node counts as Ready, and needs only one of `capacity` and `allocatable`.
    fn add_node(&mut self, mut node: Node) -> Result<(), FieldError> {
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
            self.inferred_claims.push(inferred_claim(&node));
        }
        self.apply(node)
    }
}

/// Rebuilds a claim from its Node, which has the claim's labels and annotations. The spec is copied from the pool
/// once all files are read.
fn inferred_claim(node: &Node) -> NodeClaim {
    let spec =
        NodeClaimSpec { node: NodeSpec::new(NodeClassRef::new("", "", ""), Vec::new()), resources: None };
    let mut claim = NodeClaim { metadata: node.metadata.clone(), spec, status: None };
    let created_at = claim.created_at().unwrap_or_default();
    let status = claim.status.insert(Default::default());
    status.node_name = node.metadata.name.clone();
    status.provider_id = node.spec.as_ref().and_then(|spec| spec.provider_id.clone());
    for step in [condition::LAUNCHED, condition::REGISTERED, condition::INITIALIZED, condition::READY] {
        status.conditions.set(Condition::met(step, ""), None, created_at);
    }
    claim
}

/// Adds the label that the API server gives every Namespace.
pub(super) fn with_name_label(mut namespace: Namespace) -> Namespace {
    let name = namespace.name_any();
    namespace.labels_mut().insert("kubernetes.io/metadata.name".to_owned(), name);
    namespace
}
