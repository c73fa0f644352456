//! The pods that Deployments, StatefulSets, ReplicaSets and Jobs will make.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, ReplicaSet, StatefulSet},
        batch::v1::Job,
        core::v1::{self as core, PersistentVolumeClaim, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use tenon_planner::{Pod, pod::Shapes};
use tenon_state::{Index, key_of};

use super::{
    validation::require_containers,
    volumes::{self, ClaimTemplate, Volumes},
};
use crate::input::FieldError;

/// Each replica becomes a pod in memory, so a mistyped count must fail before it is expanded.
const MAX_REPLICAS: usize = 1_000_000;
const DEPLOYMENT: &str = "Deployment";
const REPLICA_SET: &str = "ReplicaSet";
const STATEFUL_SET: &str = "StatefulSet";

#[derive(Default)]
pub struct Workloads {
    /// By `namespace/name` and kind.
    all: BTreeMap<(String, &'static str), Workload>,
    replicas: usize,
    shapes: Shapes,
}

struct Workload {
    /// The template, converted once. It has the workload's name.
    pod: Pod,
    replicas: usize,
    first_ordinal: usize,
    claims: Vec<ClaimTemplate>,
    /// The `namespace/name` of the Deployment that a ReplicaSet belongs to.
    deployment: Option<String>,
}

impl Workloads {
    pub fn add_deployment(&mut self, deployment: Deployment) -> Result<(), FieldError> {
        let spec = deployment.spec;
        let replicas = count(spec.replicas, "spec.replicas")?;
        self.add(DEPLOYMENT, &deployment.metadata, spec.template, replicas).map(drop)
    }

    pub fn add_replica_set(&mut self, set: ReplicaSet) -> Result<(), FieldError> {
        let spec = set.spec;
        let replicas = count(spec.replicas, "spec.replicas")?;
        let workload = self.add(REPLICA_SET, &set.metadata, spec.template.unwrap_or_default(), replicas)?;
        let owner = set.metadata.owner_references.iter().flatten().find(|owner| owner.kind == DEPLOYMENT);
        workload.deployment = owner.map(|owner| format!("{}/{}", workload.pod.shape.namespace, owner.name));
        Ok(())
    }

    pub fn add_stateful_set(&mut self, set: StatefulSet) -> Result<(), FieldError> {
        let spec = set.spec;
        let replicas = count(spec.replicas, "spec.replicas")?;
        let start = spec.ordinals.and_then(|ordinals| ordinals.start).unwrap_or(0);
        let workload = self.add(STATEFUL_SET, &set.metadata, spec.template, replicas)?;
        workload.first_ordinal = count(Some(start), "spec.ordinals.start")?;
        let templates: Vec<PersistentVolumeClaim> = spec.volume_claim_templates.unwrap_or_default();
        workload.claims.extend(templates.into_iter().map(ClaimTemplate::of_stateful_set));
        Ok(())
    }

    pub fn add_job(&mut self, job: Job) -> Result<(), FieldError> {
        let (spec, status) = (job.spec.unwrap_or_default(), job.status.unwrap_or_default());
        let mut ends = status.conditions.iter().flatten().filter(|condition| condition.status == "True");
        let has_ended = ends.any(|condition| {
            matches!(condition.type_.as_str(), "Complete" | "Failed" | "SuccessCriteriaMet" | "FailureTarget")
        });
        let succeeded = count(status.succeeded.or(Some(0)), "status.succeeded")?;
        let left = match spec.completions {
            _ if has_ended || spec.suspend == Some(true) => 0,
            Some(completions) => count(Some(completions), "spec.completions")?.saturating_sub(succeeded),
            // A work queue starts no more pods once one has succeeded.
            None if succeeded > 0 => 0,
            None => usize::MAX,
        };
        let replicas = count(spec.parallelism, "spec.parallelism")?.min(left);
        self.add("Job", &job.metadata, spec.template, replicas).map(drop)
    }

    fn add(
        &mut self,
        kind: &'static str,
        metadata: &ObjectMeta,
        template: PodTemplateSpec,
        replicas: usize,
    ) -> Result<&mut Workload, FieldError> {
        require_containers(template.spec.as_ref(), "spec.template.spec")?;
        let key = (key_of(metadata), kind);
        self.replicas = self.replicas - self.all.get(&key).map_or(0, |replaced| replaced.replicas) + replicas;
        if self.replicas > MAX_REPLICAS {
            let field = if kind == "Job" { "spec.parallelism" } else { "spec.replicas" };
            return Err(FieldError::new(
                field,
                format!("{replicas} takes the input past the limit of 1,000,000 replicas"),
            ));
        }

        let name = metadata.name.clone().unwrap_or_default();
        let owner_kind = if kind == DEPLOYMENT { REPLICA_SET } else { kind };
        let owner = OwnerReference { kind: owner_kind.to_owned(), name: name.clone(), ..Default::default() };
        let mut pod =
            core::Pod { metadata: template.metadata.unwrap_or_default(), spec: template.spec, status: None };
        if kind == "Job" {
            let labels = pod.metadata.labels.get_or_insert_default();
            labels.extend(
                ["job-name", "batch.kubernetes.io/job-name"].map(|key| (key.to_owned(), name.clone())),
            );
        }
        pod.metadata.name = Some(name);
        pod.metadata.namespace.clone_from(&metadata.namespace);
        pod.metadata.owner_references = Some(vec![owner]);
        let claims = volumes::ephemeral(pod.spec.as_ref()).collect();
        // Each replica gets ephemeral claims of its own.
        let volumes = pod.spec.iter_mut().flat_map(|spec| &mut spec.volumes);
        volumes.for_each(|volumes| volumes.retain(|volume| volume.ephemeral.is_none()));

        let pod =
            self.shapes.pod(&pod).map_err(|error| FieldError::new("spec.template", error.to_string()))?;
        let workload = Workload { pod, replicas, first_ordinal: 0, claims, deployment: None };
        Ok(self.all.entry(key).insert_entry(workload).into_mut())
    }

    /// The replicas that have no pod in the index. Their claims are added to `volumes`.
    pub fn missing_pods(&self, index: &Index, volumes: &mut Volumes) -> Vec<Arc<Pod>> {
        let present = self.present(index);
        let mut pods = Vec::new();
        for ((id, kind), workload) in &self.all {
            // A ReplicaSet's replicas are counted under its Deployment. A pod that sets nodeName is not scheduled.
            let has_deployment =
                workload.deployment.clone().is_some_and(|id| self.all.contains_key(&(id, DEPLOYMENT)));
            if has_deployment || workload.pod.node.is_some() {
                continue;
            }
            let skipped = if *kind == STATEFUL_SET {
                0
            } else {
                present.get(&(id.clone(), *kind)).copied().unwrap_or(0)
            };
            for ordinal in (skipped..workload.replicas).map(|offset| workload.first_ordinal + offset) {
                if *kind == STATEFUL_SET && index.pod(&format!("{id}-{ordinal}")).is_some() {
                    continue;
                }
                let mut pod = workload.pod.clone();
                pod.name = format!("{}-{ordinal}", pod.name);
                pod.uid = format!("{kind}/{id}/{ordinal}");
                for claim in &workload.claims {
                    pod.volume_claims.push(volumes.add_from_template(claim, &pod.shape.namespace, &pod.name));
                }
                pods.push(Arc::new(pod));
            }
        }
        pods
    }

    /// The workloads whose template sets `nodeName`.
    pub fn pinned(&self) -> impl Iterator<Item = &String> {
        self.all.iter().filter(|(_, workload)| workload.pod.node.is_some()).map(|((id, _), _)| id)
    }

    /// How many live pods each owner has. A ReplicaSet's pods also count for its Deployment.
    fn present<'a>(&self, index: &'a Index) -> HashMap<(String, &'a str), usize> {
        let mut present = HashMap::new();
        for pod in index.pods().filter(|pod| pod.deleted_at.is_none()) {
            let Some(owner) = &pod.shape.owner else { continue };
            let id = format!("{}/{}", pod.shape.namespace, owner.name);
            if owner.kind == REPLICA_SET {
                let stated = self.all.get(&(id.clone(), REPLICA_SET)).and_then(|set| set.deployment.clone());
                let deployment = stated.unwrap_or_else(|| match pod.workload() {
                    // Without the pod-template-hash label, assume that the name's last part is the hash.
                    own if own == id => id.rsplit_once('-').map_or(own, |(stem, _)| stem.to_owned()),
                    deployment => deployment,
                });
                *present.entry((deployment, DEPLOYMENT)).or_default() += 1;
            }
            *present.entry((id, owner.kind.as_str())).or_default() += 1;
        }
        present
    }
}

/// An unset count is 1, Kubernetes' default for replicas and parallelism.
fn count(number: Option<i32>, field: &str) -> Result<usize, FieldError> {
    let number = number.unwrap_or(1);
    usize::try_from(number).map_err(|_| FieldError::new(field, format!("{number} is negative")))
}
