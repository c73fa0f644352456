//! From a CapacityBuffer and its template to the spare pods that it stands for.

use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use kube::{
    ResourceExt,
    api::{DynamicObject, GroupVersionKind},
};
use tenon_api::{ACTIVE_CAPACITY, CapacityBuffer};
use tenon_planner::{
    Pod, PodShape,
    pod::{Admission, Owner, Protection, SPARE_OWNER, Shapes},
};
use tenon_state::{BufferPods, Unresolved};

/// Each spare pod is planned for, so a typing mistake must not cost gigabytes.
const MOST_PODS: i64 = 10_000;

pub fn failed(message: String) -> Unresolved {
    Unresolved { reason: "ResolutionFailed", message }
}

/// The object that holds a buffer's pod template.
pub struct Source<'a> {
    pub kind: GroupVersionKind,
    pub name: &'a str,
    /// The reason to give if it does not exist.
    pub absent: &'static str,
}

pub fn source(buffer: &CapacityBuffer) -> Result<Source<'_>, Unresolved> {
    let (spec, refuse) = (&buffer.spec, |cause: String| Err(failed(cause)));
    if spec.provisioning_strategy != ACTIVE_CAPACITY {
        return refuse(format!("spec.provisioningStrategy: Tenon serves only {ACTIVE_CAPACITY}"));
    }
    let (group, kind, name, absent) = match (&spec.pod_template_ref, &spec.scalable_ref) {
        (Some(template), None) => ("", "PodTemplate", &template.name, "PodTemplateNotFound"),
        (None, Some(workload)) => match (workload.api_group.as_str(), workload.kind.as_str()) {
            ("" | "apps", kind @ ("Deployment" | "StatefulSet" | "ReplicaSet")) => {
                ("apps", kind, &workload.name, "ScalableRefNotFound")
            }
            _ => return refuse("spec.scalableRef: must name a Deployment, StatefulSet or ReplicaSet".into()),
        },
        _ => return refuse("spec: needs one of podTemplateRef and scalableRef".into()),
    };
    // The name becomes part of a URL.
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || matches!(c, '-' | '.');
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !name.chars().all(is_plain)
        || name.len() > 253
    {
        return refuse(format!("{name:?} is not the name of a {kind}"));
    }
    Ok(Source { kind: GroupVersionKind::gvk(group, "v1", kind), name, absent })
}

pub fn spare_pods(
    buffer: &CapacityBuffer,
    source: &DynamicObject,
    admission: &Admission,
) -> Result<BufferPods, String> {
    let is_template = buffer.spec.pod_template_ref.is_some();
    let holder = if is_template { &source.data } else { &source.data["spec"] };
    let template: core::PodTemplateSpec =
        serde_json::from_value(holder["template"].clone()).map_err(|error| error.to_string())?;
    let mut pod =
        core::Pod { metadata: template.metadata.unwrap_or_default(), spec: template.spec, status: None };
    pod.metadata.namespace = buffer.namespace();
    // A spare pod is never created, so it takes the defaults and cannot be refused.
    let namespace = buffer.namespace().unwrap_or_default();
    admission.admit(&namespace, pod.spec.get_or_insert_default()).map_err(|error| error.to_string())?;
    let shape = Shapes::default().pod(&pod).map_err(|error| error.to_string())?.shape;
    let owner = Some(Owner { kind: SPARE_OWNER.to_owned(), name: buffer.name_any() });
    let shape = Arc::new(PodShape { owner, protection: Protection::None, ..PodShape::clone(&shape) });

    let workload_replicas = holder["replicas"].as_i64().and_then(|count| count.try_into().ok());
    let size = buffer.spec.size(&shape.requests, workload_replicas);
    let size =
        size.ok_or("spec: needs replicas, a percentage, or a limit on something that the pod requests")?;
    if size > MOST_PODS {
        return Err(format!("the buffer comes to {size} pods, and the most is {MOST_PODS}"));
    }
    let pod = |number| {
        let name = format!("{}-spare-{number}", buffer.name_any());
        let uid = format!("{}/{name}", shape.namespace);
        Arc::new(Pod { name, uid, shape: shape.clone(), unschedulable: true, ..Pod::default() })
    };
    let template_generation = source.metadata.generation.filter(|_| is_template);
    Ok(BufferPods { pods: (0..size).map(pod).collect(), template_generation })
}
