//! Turns each CapacityBuffer into its spare pods. It only reads, so a standby and an observer run it too.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use tenon_api::{ACTIVE_CAPACITY, CapacityBuffer};
use tenon_planner::{
    Pod, PodShape,
    pod::{Owner, Protection, SPARE_OWNER, Shapes},
};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::{
    Context, Error, Result,
    index::{Change, Spare, Unresolved},
    queue::{Queue, Requeue},
};

const AT_ONCE: usize = 4;
/// One buffer that cannot be read must not stop start-up.
const FIRST_READ: Duration = Duration::from_secs(30);
const FAILED: &str = "ResolutionFailed";
/// Each spare pod is planned for, so a slip of the keyboard must not cost gigabytes.
const MOST_PODS: i64 = 10_000;

/// Reads every buffer, and goes on doing so in `tasks`. Until a buffer is read, the nodes that hold it
/// would pass for empty.
pub async fn start(context: &Arc<Context>, tasks: &mut JoinSet<()>) {
    let queue = Arc::new(Queue::default());
    let subscriber = queue.clone();
    context.subscribe(move |change| {
        if let Change::Buffer(key) = change {
            subscriber.add(key);
        }
    });
    context.index().buffers().for_each(|(key, _)| queue.add(key));
    let shared = context.clone();
    tasks.spawn(
        async move { queue.run(&shared, "buffer", AT_ONCE, |key| reconcile(shared.clone(), key)).await },
    );
    let started = Instant::now();
    while started.elapsed() < FIRST_READ && context.index().buffers().any(|(_, b)| b.resolution.is_none()) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn reconcile(context: Arc<Context>, key: String) -> Result<Requeue> {
    let Some(buffer) = context.index().buffer(&key).map(|buffer| buffer.object.clone()) else {
        return Ok(None);
    };
    let resolution = match source(&buffer) {
        Err(unresolved) => Err(unresolved),
        Ok(Source { kind, name, absent }) => {
            let (namespace, resource) =
                (buffer.namespace().unwrap_or_default(), ApiResource::from_gvk(&kind));
            let api = Api::<DynamicObject>::namespaced_with(context.client.kube(), &namespace, &resource);
            match context.client.read(api.get_opt(name)).await {
                Ok(Some(object)) => spare(&buffer, &object).map_err(|cause| Unresolved(FAILED, cause)),
                Ok(None) => Err(Unresolved(absent, format!("{} {name} does not exist", kind.kind))),
                // A failed read says nothing about the template, so the pods of the last one stay.
                Err(error) if context.index().buffer(&key).is_some_and(|known| !known.pods().is_empty()) => {
                    return Err(error);
                }
                Err(error @ Error::Refused(_)) if matches!(error.code(), Some(400 | 403)) => {
                    Err(Unresolved(FAILED, error.to_string()))
                }
                Err(error) => return Err(error),
            }
        }
    };
    context.update(|index| index.resolve_buffer(&key, resolution));
    Ok(Some(context.settings.buffer_refresh))
}

/// The object that holds a buffer's pod template.
struct Source<'a> {
    kind: GroupVersionKind,
    name: &'a str,
    /// The reason to give if it does not exist.
    absent: &'static str,
}

fn source(buffer: &CapacityBuffer) -> Result<Source<'_>, Unresolved> {
    let (spec, refuse) = (&buffer.spec, |cause: String| Err(Unresolved(FAILED, cause)));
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

fn spare(buffer: &CapacityBuffer, source: &DynamicObject) -> Result<Spare, String> {
    let is_template = buffer.spec.pod_template_ref.is_some();
    let holder = if is_template { &source.data } else { &source.data["spec"] };
    let template: core::PodTemplateSpec =
        serde_json::from_value(holder["template"].clone()).map_err(|error| error.to_string())?;
    let mut pod =
        core::Pod { metadata: template.metadata.unwrap_or_default(), spec: template.spec, status: None };
    pod.metadata.namespace = buffer.namespace();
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
    Ok(Spare { pods: (0..size).map(pod).collect(), template_generation })
}
