//! ProvisioningRequests, and the pods that each stands for.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1 as core;
use tenon_api::ProvisioningRequest;
use tenon_planner::{
    Pod, PodShape,
    gang::{self, Gang},
    pod::{Admission, Owner, Shapes},
};

/// Each is planned for, so a typing mistake must not cost gigabytes.
const MOST_PODS: usize = 20_000;

#[derive(Debug, Default)]
pub struct Requests {
    /// These two are by `namespace/name`.
    pub(crate) objects: BTreeMap<String, Arc<ProvisioningRequest>>,
    pub(crate) templates: BTreeMap<String, core::PodTemplateSpec>,
}

/// Why a request has no pods to plan for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unplannable {
    #[error("PodTemplate {0} does not exist")]
    NoTemplate(String),
    #[error("{0}")]
    Invalid(String),
}

impl Requests {
    pub fn get(&self, id: &str) -> Option<&Arc<ProvisioningRequest>> {
        self.objects.get(id)
    }

    /// Those that are for Tenon, oldest first, each with its `namespace/name`.
    pub fn in_order(&self) -> Vec<(&String, &Arc<ProvisioningRequest>)> {
        let mut requests: Vec<_> =
            self.objects.iter().filter(|(_, request)| request.is_for_tenon()).collect();
        requests.sort_by_key(|(_, request)| request.metadata.creation_timestamp.as_ref().map(|time| time.0));
        requests
    }

    /// The request because of which no node is bought for this pod alone.
    pub fn holding(&self, pod: &Pod) -> Option<&Arc<ProvisioningRequest>> {
        let name = pod.shape.request.as_ref().filter(|_| pod.node.is_none())?;
        self.get(&format!("{}/{name}", pod.shape.namespace)).filter(|request| request.holds_pods())
    }

    pub fn gang(&self, request: &ProvisioningRequest, admission: &Admission) -> Result<Gang, Unplannable> {
        let (namespace, name) =
            (request.metadata.namespace.clone(), request.metadata.name.clone().unwrap_or_default());
        let mut gang = Gang { sets: Vec::new(), terms: request.terms().map_err(Unplannable::Invalid)? };
        for (number, set) in request.spec.pod_sets.iter().enumerate() {
            let wanted = &set.pod_template_ref.name;
            let template =
                self.templates.get(&format!("{}/{wanted}", namespace.as_deref().unwrap_or_default()));
            let template = template.cloned().ok_or_else(|| Unplannable::NoTemplate(wanted.clone()))?;
            let mut pod = core::Pod {
                metadata: template.metadata.unwrap_or_default(),
                spec: template.spec,
                status: None,
            };
            (pod.metadata.namespace, pod.metadata.name) =
                (namespace.clone(), Some(format!("{name}-{number}")));
            // The claim of an ephemeral volume is made only once its pod exists.
            pod.spec
                .iter_mut()
                .flat_map(|spec| &mut spec.volumes)
                .for_each(|all| all.retain(|it| it.ephemeral.is_none()));
            let invalid = |cause: String| Unplannable::Invalid(format!("PodTemplate {wanted}: {cause}"));
            let pod =
                Shapes::default().admitted_pod(pod, admission).map_err(|error| invalid(error.to_string()))?;
            let owner = Some(Owner { kind: gang::OWNER.to_owned(), name: name.clone() });
            let shape = Arc::new(PodShape { owner, request: None, ..PodShape::clone(&pod.shape) });
            gang.sets.push((
                Pod { shape, node: None, unschedulable: true, ..pod },
                usize::try_from(set.count).unwrap_or(0),
            ));
        }
        if gang.sets.is_empty() || gang.sets.iter().any(|(_, count)| *count == 0) || gang.size() > MOST_PODS {
            return Err(Unplannable::Invalid(format!(
                "spec.podSets: each needs a count of 1 or more, and all may have {MOST_PODS} pods"
            )));
        }
        Ok(gang)
    }
}
