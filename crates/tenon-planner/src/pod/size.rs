//! A pod's size, as the scheduler adds it up.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Container, PodSpec, PodStatus, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use tenon_api::{QuantityError, Resources};

type Amounts = BTreeMap<String, Quantity>;
type Sized = Result<Resources, QuantityError>;

pub(super) fn is_sidecar(container: &Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

pub(super) fn is_resize_infeasible(status: Option<&PodStatus>) -> bool {
    let mut conditions = status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.type_ == "PodResizePending" && it.reason.as_deref() == Some("Infeasible"))
}

/// Up to Kubernetes 1.36 the scheduler takes the largest amount for each container, and later the largest total. This
/// is the former, which is never less.
pub(super) fn requests(spec: &PodSpec, status: Option<&PodStatus>) -> Sized {
    // While a resize is under way, the node holds the largest of the amounts that are asked for, allocated and in
    // force. What it can never give does not count.
    let is_infeasible = is_resize_infeasible(status);
    let resized =
        |mut wanted: Resources, allocated: Option<&Amounts>, actual: Option<&ResourceRequirements>| {
            let in_force = actual.and_then(|actual| actual.requests.as_ref());
            if is_infeasible {
                allocated.into_iter().chain(in_force).flatten().for_each(|(name, _)| wanted.set(name, 0));
            }
            for held in [allocated, in_force] {
                wanted.combine(&Resources::parse(held)?, i64::max);
            }
            Sized::Ok(wanted)
        };
    let mut total = sum(spec, |container| {
        let wanted = requests_or_limits(container.resources.as_ref())?;
        let statuses =
            status.iter().flat_map(|s| s.container_statuses.iter().chain(&s.init_container_statuses));
        match statuses.flatten().find(|actual| actual.name == container.name) {
            Some(actual) => resized(wanted, actual.allocated_resources.as_ref(), actual.resources.as_ref()),
            None => Ok(wanted),
        }
    })?;
    if let Some(pod_level) = &spec.resources {
        // A pod-level limit stands in for a request only where no container makes one.
        let limits = Resources::parse(pod_level.limits.as_ref())?;
        total.combine(&limits, |requested, limit| if requested == 0 { limit } else { requested });
        let requests = Resources::parse(pod_level.requests.as_ref())?;
        pod_level.requests.iter().flatten().for_each(|(name, _)| total.set(name, requests.get(name)));
    }
    total += &Resources::parse(spec.overhead.as_ref())?;
    // The amounts in a pod's own status include its overhead.
    if let Some(status) = status.filter(|status| status.resources.is_some()) {
        total = resized(total, status.allocated_resources.as_ref(), status.resources.as_ref())?;
    }
    total.pods = 1;
    Ok(total)
}

/// What the pods of a template will request, before admission.
pub fn template_requests(spec: &PodSpec) -> Sized {
    requests(spec, None)
}

pub(super) fn limits(spec: &PodSpec) -> Sized {
    let of = |resources: Option<&ResourceRequirements>| {
        Resources::parse(resources.and_then(|r| r.limits.as_ref()))
    };
    let mut total = sum(spec, |container| of(container.resources.as_ref()))?;
    total.combine(&of(spec.resources.as_ref())?, |containers, pod| if pod == 0 { containers } else { pod });
    Ok(total)
}

/// The API server fills missing requests from limits, but not in templates.
fn requests_or_limits(resources: Option<&ResourceRequirements>) -> Sized {
    let Some(resources) = resources else { return Ok(Resources::default()) };
    let mut merged = resources.limits.clone().unwrap_or_default();
    merged.extend(resources.requests.clone().unwrap_or_default());
    Resources::parse(Some(&merged))
}

/// The larger of all containers with all sidecars, and each init container with the sidecars before it.
fn sum(spec: &PodSpec, size_of: impl Fn(&Container) -> Sized) -> Sized {
    let (mut running, mut peak) = (Resources::default(), Resources::default());
    for container in spec.init_containers.iter().flatten() {
        let mut size = size_of(container)?;
        if is_sidecar(container) {
            running += &size;
        } else {
            size += &running;
            peak.combine(&size, i64::max);
        }
    }
    for container in &spec.containers {
        running += &size_of(container)?;
    }
    running.combine(&peak, i64::max);
    Ok(running)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn cpu_of(spec: Value) -> i64 {
        requests(&serde_json::from_value(spec).unwrap(), None).unwrap().cpu
    }

    fn asking(cpu: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn an_init_container_counts_with_the_sidecars_started_before_it() {
        let mut sidecar = asking("1");
        sidecar["restartPolicy"] = "Always".into();
        let with_init = |init: Value| cpu_of(json!({"containers": [asking("2")], "initContainers": init}));
        assert_eq!(with_init(json!([sidecar, asking("4")])), 5000);
        assert_eq!(with_init(json!([asking("4"), sidecar])), 4000);
        assert_eq!(with_init(json!([asking("1"), sidecar])), 3000);
    }

    #[test]
    fn limits_fill_requests_and_the_pod_level_overrides_containers() {
        let limited = json!({"name": "c", "resources": {"limits": {"cpu": "3"}}});
        assert_eq!(cpu_of(json!({"containers": [limited], "overhead": {"cpu": "250m"}})), 3250);
        assert_eq!(
            cpu_of(json!({"containers": [asking("1")], "resources": {"requests": {"cpu": "8"}}})),
            8000
        );
        assert_eq!(cpu_of(json!({"containers": [asking("1")], "resources": {"limits": {"cpu": "8"}}})), 1000);
    }

    #[test]
    fn a_shrinking_pod_counts_at_its_old_size() {
        let spec = serde_json::from_value(json!({"containers": [asking("1")]})).unwrap();
        let status = serde_json::from_value(json!({"containerStatuses": [asking("2")]})).unwrap();
        assert_eq!(requests(&spec, Some(&status)).unwrap().cpu, 2000);
    }
}
