//! The parts of a pod that a simulated kubelet reads. Whole pods would cost too much to parse and keep.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Lifecycle, Pod, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use super::quantity::{Amounts, add, amounts};
use crate::support::parse_duration;

const READY_AFTER: &str = "sandbox.tenon.dev/ready-after";
const RUN_FOR: &str = "sandbox.tenon.dev/run-for";
const DELETE_DELAY: &str = "pod-delete.stage.kwok.x-k8s.io/delay";
const UNHEALTHY: (&str, &str) = ("kwok.x-k8s.io/stage", "unhealthy");

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
pub struct BoundPod {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub node_name: String,
    pub containers: Vec<Container>,
    init_containers: Vec<Container>,
    overhead: BTreeMap<String, Quantity>,
    resources: ResourceRequirements,
    readiness_gates: Vec<Gate>,
    volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    resources: ResourceRequirements,
    restart_policy: String,
    readiness_probe: Probe,
    lifecycle: Option<Box<Lifecycle>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Probe {
    initial_delay_seconds: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Gate {
    condition_type: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<Claim>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Claim {
    claim_name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub phase: String,
    conditions: Vec<Condition>,
    /// Set if the scheduler has met its extended resources with a ResourceClaim.
    #[serde(rename = "extendedResourceClaimStatus")]
    extended_claim: Option<serde_json::Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl BoundPod {
    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn has_condition(&self, kind: &str) -> bool {
        self.status.conditions.iter().any(|it| it.r#type == kind && it.status == "True")
    }

    pub fn can_be_ready(&self) -> bool {
        self.labels().get(UNHEALTHY.0).is_none_or(|stage| stage != UNHEALTHY.1)
            && self.spec.readiness_gates.iter().all(|gate| self.has_condition(&gate.condition_type))
    }

    pub fn claims(&self) -> impl Iterator<Item = &str> {
        self.spec
            .volumes
            .iter()
            .filter_map(|it| Some(it.persistent_volume_claim.as_ref()?.claim_name.as_str()))
    }

    /// What the pod takes from its node, as the scheduler counts it.
    pub fn requests(&self) -> Amounts {
        let of =
            |resources: &ResourceRequirements| resources.requests.as_ref().map(amounts).unwrap_or_default();
        let (mut total, mut starts) = (Amounts::new(), Vec::new());
        for container in &self.spec.init_containers {
            let mut start = total.clone();
            add(&mut start, &of(&container.resources));
            if container.restart_policy == "Always" {
                total.clone_from(&start);
            }
            starts.extend(start);
        }
        self.spec.containers.iter().for_each(|container| add(&mut total, &of(&container.resources)));
        for (resource, amount) in starts {
            let most = total.entry(resource).or_default();
            *most = amount.max(*most);
        }
        total.extend(of(&self.spec.resources));
        add(&mut total, &amounts(&self.spec.overhead));
        total.insert("pods".to_owned(), 1000);
        for served in
            self.status.extended_claim.iter().flat_map(|it| it["requestMappings"].as_array()).flatten()
        {
            total.remove(served["resourceName"].as_str().unwrap_or_default());
        }
        total
    }

    pub fn ready_after(&self) -> Duration {
        let probes = self.spec.containers.iter().map(|it| it.readiness_probe.initial_delay_seconds);
        self.duration(READY_AFTER).unwrap_or(Duration::from_secs(probes.max().unwrap_or(0).into()))
    }

    pub fn run_for(&self) -> Option<Duration> {
        self.duration(RUN_FOR)
    }

    /// How long the pod would take to stop, were its grace period endless.
    pub fn stop_time(&self) -> Duration {
        let hooks = self.spec.containers.iter().filter_map(|it| it.lifecycle.as_ref()?.pre_stop.as_ref());
        let sleeps = hooks.filter_map(|hook| match &hook.sleep {
            Some(sleep) => u32::try_from(sleep.seconds).ok(),
            None => {
                let command = hook.exec.as_ref()?.command.as_ref()?.join(" ");
                command.split_once("sleep ")?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
            }
        });
        self.duration(DELETE_DELAY).unwrap_or(Duration::from_secs(sleeps.max().unwrap_or(0).into()))
    }

    fn duration(&self, annotation: &str) -> Option<Duration> {
        parse_duration(self.annotations().get(annotation)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(annotations: Value, spec: Value) -> BoundPod {
        serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap()
    }

    #[test]
    fn requests_count_sidecars_the_largest_init_container_and_overhead() {
        let asks = |cpu: &str, memory: &str| json!({"requests": {"cpu": cpu, "memory": memory}});
        let spec = json!({
            "initContainers": [{"restartPolicy": "Always", "resources": asks("1", "1")}, {"resources": asks("4", "1")}],
            "containers": [{"resources": asks("2", "8")}],
            "overhead": {"cpu": "100m"},
        });
        let requests = pod(json!({}), spec).requests();
        assert_eq!((requests["cpu"], requests["memory"], requests["pods"]), (5100, 9000, 1000));
    }

    #[test]
    fn a_pod_stops_after_its_longest_hook_or_its_annotation() {
        let spec = json!({"containers": [
            {"lifecycle": {"preStop": {"sleep": {"seconds": 3}}}},
            {"lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", "sleep 7; true"]}}}},
        ]});
        assert_eq!(pod(json!({}), spec.clone()).stop_time(), Duration::from_secs(7));
        assert_eq!(pod(json!({DELETE_DELAY: "1m30s"}), spec).stop_time(), Duration::from_secs(90));
    }
}
