//! The pods that the built-in kinds of workload will make.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::ensure;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, ReplicaSet, StatefulSet},
        batch::v1::{CronJob, Job},
        core::v1::{self as core, PersistentVolumeClaim, PodTemplateSpec, ReplicationController},
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use tenon_api::text;
use tenon_planner::{Pod, pod::Shapes};
use tenon_state::{Index, key_of};

use super::{
    LeftOut,
    autoscalers::{Autoscalers, Scale},
    validation::require_containers,
    volumes::{self, ClaimTemplate, Volumes},
};
use crate::input::FieldError;

/// Each replica becomes a pod in memory, so a mistyped count must fail before it is expanded.
const MAX_REPLICAS: usize = 1_000_000;
const CRON_JOB: &str = "CronJob";
const DEPLOYMENT: &str = "Deployment";
const JOB: &str = "Job";
const REPLICA_SET: &str = "ReplicaSet";
const STATEFUL_SET: &str = "StatefulSet";

#[derive(Default)]
pub struct Workloads {
    /// By `namespace/name` and kind.
    all: BTreeMap<(String, &'static str), Workload>,
    /// The handwritten Pods that have no node, as JSON, which is a tenth of their size in memory.
    bare_pods: BTreeMap<String, String>,
    pub autoscalers: Autoscalers,
    /// The replicas for [`Scale::Given`], with the keys of `all`.
    pub given: BTreeMap<(String, &'static str), usize>,
    replicas: usize,
    shapes: Shapes,
    /// The classes that templates name and the input lacks.
    unknown_classes: BTreeSet<String>,
}

struct Workload {
    /// The template, with the workload's name. It is admitted only once every LimitRange and class has been read.
    pod: Box<core::Pod>,
    replicas: usize,
    first_ordinal: usize,
    claims: Vec<ClaimTemplate>,
    /// The `namespace/name` of the Deployment that a ReplicaSet belongs to, or of the CronJob that a Job does.
    parent: Option<String>,
    is_suspended: bool,
}

impl Workload {
    /// Why its pods are never scheduled.
    fn exclusion(&self) -> Option<&'static str> {
        (self.is_suspended.then_some("it is suspended"))
            .or(has_node(&self.pod).then_some("it sets nodeName, and so is never scheduled"))
    }
}

fn has_node(pod: &core::Pod) -> bool {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()).is_some_and(|name| !name.is_empty())
}

/// The `namespace/name` of an object's owner of this kind.
fn parent(metadata: &ObjectMeta, kind: &str) -> Option<String> {
    let owner = metadata.owner_references.iter().flatten().find(|owner| owner.kind == kind)?;
    Some(format!("{}/{}", metadata.namespace.as_deref()?, owner.name))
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
        workload.parent = parent(&set.metadata, DEPLOYMENT);
        Ok(())
    }

    pub fn add_replication_controller(&mut self, set: ReplicationController) -> Result<(), FieldError> {
        let spec = set.spec.unwrap_or_default();
        let replicas = count(spec.replicas, "spec.replicas")?;
        self.add("ReplicationController", &set.metadata, spec.template.unwrap_or_default(), replicas)
            .map(drop)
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

    /// It counts as one run of its Job.
    pub fn add_cron_job(&mut self, cron_job: CronJob) -> Result<(), FieldError> {
        let job = Job { metadata: cron_job.metadata, spec: cron_job.spec.job_template.spec, status: None };
        let workload =
            self.add_run(CRON_JOB, job).map_err(|error| error.under("jobTemplate").under("spec"))?;
        workload.is_suspended |= cron_job.spec.suspend == Some(true);
        Ok(())
    }

    pub fn add_job(&mut self, job: Job) -> Result<(), FieldError> {
        self.add_run(JOB, job).map(drop)
    }

    pub fn add_pod(&mut self, pod: &core::Pod) {
        let has_node = has_node(pod);
        match (!has_node).then(|| serde_json::to_string(pod).ok()).flatten() {
            Some(json) => self.bare_pods.insert(key_of(&pod.metadata), json),
            None => self.bare_pods.remove(&key_of(&pod.metadata)),
        };
    }

    fn add_run(&mut self, kind: &'static str, job: Job) -> Result<&mut Workload, FieldError> {
        let (spec, status) = (job.spec.unwrap_or_default(), job.status.unwrap_or_default());
        let mut ends = status.conditions.iter().flatten().filter(|condition| condition.status == "True");
        let has_ended = ends.any(|condition| {
            matches!(condition.type_.as_str(), "Complete" | "Failed" | "SuccessCriteriaMet" | "FailureTarget")
        });
        let succeeded = count(status.succeeded.or(Some(0)), "status.succeeded")?;
        let left = match spec.completions {
            _ if has_ended => 0,
            Some(completions) => count(Some(completions), "spec.completions")?.saturating_sub(succeeded),
            // A work queue starts no more pods once one has succeeded.
            None if succeeded > 0 => 0,
            None => usize::MAX,
        };
        let replicas = count(spec.parallelism, "spec.parallelism")?.min(left);
        let workload = self.add(kind, &job.metadata, spec.template, replicas)?;
        workload.parent = parent(&job.metadata, CRON_JOB);
        workload.is_suspended = spec.suspend == Some(true);
        Ok(workload)
    }

    fn add(
        &mut self,
        kind: &'static str,
        metadata: &ObjectMeta,
        template: PodTemplateSpec,
        replicas: usize,
    ) -> Result<&mut Workload, FieldError> {
        require_containers(template.spec.as_ref(), "spec.template.spec")?;
        let (key, is_job) = ((key_of(metadata), kind), matches!(kind, JOB | CRON_JOB));
        self.replicas = self.replicas - self.all.get(&key).map_or(0, |replaced| replaced.replicas) + replicas;
        if self.replicas > MAX_REPLICAS {
            let field = if is_job { "spec.parallelism" } else { "spec.replicas" };
            return Err(FieldError::new(
                field,
                format!("{replicas} takes the input past the limit of 1,000,000 replicas"),
            ));
        }

        let name = metadata.name.clone().unwrap_or_default();
        let owner_kind = match kind {
            DEPLOYMENT => REPLICA_SET,
            CRON_JOB => JOB,
            other => other,
        };
        let owner = OwnerReference { kind: owner_kind.to_owned(), name: name.clone(), ..Default::default() };
        let mut pod =
            core::Pod { metadata: template.metadata.unwrap_or_default(), spec: template.spec, status: None };
        if is_job {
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

        let workload = Workload {
            pod: Box::new(pod),
            replicas,
            first_ordinal: 0,
            claims,
            parent: None,
            is_suspended: false,
        };
        Ok(self.all.entry(key).insert_entry(workload).into_mut())
    }

    fn admit(
        shapes: &mut Shapes,
        unknown_classes: &mut BTreeSet<String>,
        index: &Index,
        pod: core::Pod,
    ) -> anyhow::Result<Pod> {
        unknown_classes.extend(pod.spec.iter().flat_map(|spec| index.admission().unknown_classes(spec)));
        Ok(shapes.admitted_pod(pod, index.admission())?)
    }

    /// Gives the index's handwritten pods what admission would.
    pub fn admit_bare_pods(&mut self, index: &mut Index) -> anyhow::Result<()> {
        for json in std::mem::take(&mut self.bare_pods).into_values() {
            let pod = Self::admit(
                &mut self.shapes,
                &mut self.unknown_classes,
                index,
                serde_json::from_str(&json)?,
            )?;
            index.put_pod(pod);
        }
        Ok(())
    }

    /// The replicas that have no pod in the index. Their claims are added to `volumes`.
    pub fn missing_pods(
        &mut self,
        index: &Index,
        volumes: &mut Volumes,
        scale: Scale,
    ) -> anyhow::Result<Vec<Arc<Pod>>> {
        let present = self.present(index);
        let runs =
            self.all.iter().filter(|((_, kind), job)| *kind == JOB && job.replicas > 0 && !job.is_suspended);
        let running_cron_jobs: BTreeSet<_> = runs.filter_map(|(_, job)| job.parent.as_ref()).collect();
        let mut pods = Vec::new();
        for ((id, kind), workload) in self.all.iter().filter(|(_, workload)| workload.exclusion().is_none()) {
            let is_counted_elsewhere = match *kind {
                REPLICA_SET => {
                    workload.parent.clone().is_some_and(|id| self.all.contains_key(&(id, DEPLOYMENT)))
                }
                CRON_JOB => running_cron_jobs.contains(id),
                _ => false,
            };
            let replicas = self.autoscalers.replicas(id, kind, workload.replicas, scale);
            let skipped = if *kind == STATEFUL_SET {
                0
            } else {
                present.get(&(id.clone(), *kind)).copied().unwrap_or(0)
            };
            let given =
                (scale == Scale::Given).then(|| self.given.get(&(id.clone(), *kind)).copied().unwrap_or(0));
            let (replicas, skipped) = given.map_or((replicas, skipped), |given| (given, 0));
            if (is_counted_elsewhere && given.is_none()) || skipped >= replicas {
                continue;
            }
            ensure!(
                pods.len() + replicas - skipped <= MAX_REPLICAS,
                "{kind} {id}: with the replicas of HorizontalPodAutoscalers, the input is past the limit of 1,000,000 replicas"
            );
            let template = Self::admit(
                &mut self.shapes,
                &mut self.unknown_classes,
                index,
                core::Pod::clone(&workload.pod),
            )?;
            for ordinal in (skipped..replicas).map(|offset| workload.first_ordinal + offset) {
                if *kind == STATEFUL_SET && given.is_none() && index.pod(&format!("{id}-{ordinal}")).is_some()
                {
                    continue;
                }
                let mut pod = template.clone();
                pod.name = format!("{}-{ordinal}", pod.name);
                pod.uid = format!("{kind}/{id}/{ordinal}");
                for claim in &workload.claims {
                    pod.volume_claims.push(volumes.add_from_template(claim, &pod.shape.namespace, &pod.name));
                }
                pods.push(Arc::new(pod));
            }
        }
        Ok(pods)
    }

    /// The `namespace/name`, kind and replicas of each workload that is no part of another. Those that run to an end
    /// have no replicas, since nothing says for how long they run.
    pub fn list(&self) -> impl Iterator<Item = (&str, &'static str, usize)> {
        let own = self.all.iter().filter(|(_, it)| it.exclusion().is_none() && it.parent.is_none());
        own.map(|((id, kind), it)| {
            let replicas = self.autoscalers.replicas(id, kind, it.replicas, Scale::AsWritten);
            (id.as_str(), *kind, if matches!(*kind, JOB | CRON_JOB) { 0 } else { replicas })
        })
    }

    pub fn left_out(&self) -> impl Iterator<Item = LeftOut> {
        self.all.iter().filter_map(|((id, kind), workload)| {
            Some(LeftOut { kind: (*kind).to_owned(), name: id.clone(), reason: workload.exclusion()? })
        })
    }

    fn has(&self, (id, kind): &(String, String)) -> bool {
        self.all
            .range((id.clone(), "")..)
            .take_while(|((other, _), _)| other == id)
            .any(|((_, own), _)| own == kind)
    }

    pub fn are_autoscaled(&self) -> bool {
        self.autoscalers.0.keys().any(|target| self.has(target))
    }

    /// Sentences on what the pods so far were assumed to be.
    pub fn notes(&self) -> Vec<String> {
        let cron_jobs =
            self.all.iter().filter(|((_, kind), it)| *kind == CRON_JOB && it.exclusion().is_none());
        let idle = self.autoscalers.0.iter().filter(|(target, _)| !self.has(target));
        let lists = [
            (
                "Each CronJob counts as one run, and all run at once",
                text::list(cron_jobs.map(|((id, _), _)| id), 5),
            ),
            (
                "HorizontalPodAutoscalers whose workload is not in the plan",
                text::list(idle.map(|(_, it)| &it.autoscaler), 5),
            ),
            (
                "Pods name classes that are not in the input, and are planned without them",
                text::list(&self.unknown_classes, 5),
            ),
        ];
        lists
            .into_iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(what, names)| format!("{what}: {names}."))
            .collect()
    }

    /// How many live pods each owner has. A ReplicaSet's pods also count for its Deployment.
    fn present<'a>(&self, index: &'a Index) -> HashMap<(String, &'a str), usize> {
        let mut present = HashMap::new();
        for pod in index.pods().filter(|pod| pod.deleted_at.is_none()) {
            let Some(owner) = &pod.shape.owner else { continue };
            let id = format!("{}/{}", pod.shape.namespace, owner.name);
            if owner.kind == REPLICA_SET {
                let stated = self.all.get(&(id.clone(), REPLICA_SET)).and_then(|set| set.parent.clone());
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
