//! `CapacityBuffer`: room that is kept for pods that do not exist yet.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Conditions, ResourceList, Resources, schema};

/// The one strategy there is: the spare room is on running nodes.
pub const ACTIVE_CAPACITY: &str = "buffer.x-k8s.io/active-capacity";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "autoscaling.x-k8s.io",
    version = "v1beta1",
    kind = "CapacityBuffer",
    doc = "Spare room for some number of pods of one shape.",
    namespaced,
    category = "autoscaling",
    shortname = "cb",
    status = "CapacityBufferStatus",
    derive = "PartialEq",
    printcolumn(name = "Strategy", type_ = "string", json_path = ".spec.provisioningStrategy"),
    printcolumn(name = "PodTemplate", type_ = "string", json_path = ".status.podTemplateRef.name"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"),
    printcolumn(name = "ConditionsType", type_ = "string", json_path = ".status.conditions[*].type"),
    printcolumn(name = "ConditionsStatus", type_ = "string", json_path = ".status.conditions[*].status"),
    printcolumn(name = "ConditionsReason", type_ = "string", json_path = ".status.conditions[*].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = spec_rules()))]
pub struct CapacityBufferSpec {
    /// How the room is kept. Tenon serves only `buffer.x-k8s.io/active-capacity`.
    #[serde(default = "active_capacity")]
    pub provisioning_strategy: String,
    /// The PodTemplate, in this namespace, of the pods to keep room for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template_ref: Option<PodTemplateRef>,
    /// The Deployment, StatefulSet or ReplicaSet, in this namespace, to keep room for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scalable_ref: Option<ScalableRef>,
    /// The least number of pods to keep room for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// That number as a percentage of the workload's replicas, rounded up. The larger of the two counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub percentage: Option<i32>,
    /// The most that the pods' requests may add up to. Alone, it sets their number.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub limits: ResourceList,
}

fn active_capacity() -> String {
    ACTIVE_CAPACITY.to_owned()
}

fn spec_rules() -> serde_json::Value {
    schema::rules(&[
        (
            "!has(self.podTemplateRef) || !has(self.scalableRef)",
            "cannot set both 'podTemplateRef' and 'scalableRef'",
        ),
        (
            "!has(self.podTemplateRef) || has(self.replicas) || has(self.limits)",
            "'podTemplateRef' needs 'replicas' or 'limits'",
        ),
    ])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodTemplateRef {
    /// The PodTemplate's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScalableRef {
    /// The workload's API group: `apps`, which is also what unset means.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub api_group: String,
    /// Deployment, StatefulSet or ReplicaSet.
    #[schemars(length(min = 1))]
    pub kind: String,
    /// The workload's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapacityBufferStatus {
    /// How many pods room is kept for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The PodTemplate that was read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template_ref: Option<PodTemplateRef>,
    /// Its generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template_generation: Option<i64>,
    /// The strategy in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provisioning_strategy: Option<String>,
    /// `ReadyForProvisioning` and `Provisioning`.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl CapacityBufferSpec {
    /// How many pods with these `requests` to keep room for. `None` if nothing bounds their number.
    pub fn size(&self, requests: &Resources, workload_replicas: Option<i32>) -> Option<i64> {
        let share = self.percentage.zip(workload_replicas);
        let share = share.map(|(percent, all)| (i64::from(percent) * i64::from(all) + 99) / 100);
        let wanted = self.replicas.map(i64::from).max(share);
        let fitting =
            self.limits.iter().filter_map(|(name, limit)| limit.amount(name).checked_div(requests.get(name)));
        wanted.into_iter().chain(fitting).min().map(|size| size.max(0))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_size_is_the_larger_wish_within_the_limits() {
        let cases = [
            (json!({"replicas": 2, "percentage": 25}), Some(3)),
            (json!({"replicas": 4, "percentage": 25}), Some(4)),
            (json!({"replicas": 9, "limits": {"cpu": "2.4", "memory": "1Ti"}}), Some(4)),
            (json!({"limits": {"cpu": "3"}}), Some(6)),
            (json!({"limits": {"nvidia.com/gpu": "3"}}), None),
            (json!({"replicas": 0, "limits": {"cpu": "3"}}), Some(0)),
        ];
        for (spec, size) in cases {
            let parsed: CapacityBufferSpec = serde_json::from_value(spec.clone()).unwrap();
            assert_eq!(parsed.size(&Resources::new(500, 1 << 30, 1), Some(10)), size, "{spec}");
        }
    }
}
