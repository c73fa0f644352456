//! `ProvisioningRequest`: room for a group of pods, all of it or none. Kueue makes them.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Conditions, buffer::PodTemplateRef, names::condition, schema};

const CHECK_CAPACITY: &str = "check-capacity.autoscaling.x-k8s.io";
const ATOMIC_SCALE_UP: &str = "best-effort-atomic-scale-up.autoscaling.x-k8s.io";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "autoscaling.x-k8s.io",
    version = "v1",
    kind = "ProvisioningRequest",
    doc = "A request for room for a group of pods, all of it or none.",
    namespaced,
    shortname = "provreq",
    status = "ProvisioningRequestStatus",
    derive = "PartialEq",
    printcolumn(
        name = "Provisioned",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Provisioned\")].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Provisioned\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::rules(&[("self == oldSelf", "the spec cannot change")])))]
pub struct ProvisioningRequestSpec {
    /// Whether to look for room, or to buy it.
    #[schemars(length(max = 253))]
    pub provisioning_class_name: String,
    /// The pods.
    #[schemars(length(min = 1, max = 32))]
    pub pod_sets: Vec<PodSet>,
    /// Settings of the class.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 100))]
    pub parameters: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodSet {
    /// A PodTemplate in this namespace.
    pub pod_template_ref: PodTemplateRef,
    /// How many such pods there are.
    #[schemars(range(min = 1))]
    pub count: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProvisioningRequestStatus {
    /// Accepted, Provisioned, Failed and BookingExpired.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// What the provisioner has to add, such as the zone that it chose.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub provisioning_class_details: BTreeMap<String, String>,
}

/// What a request's class and parameters ask of Tenon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestTerms {
    pub may_buy: bool,
    pub may_retry: bool,
    pub is_single_zone: bool,
    pub valid_seconds: Option<u32>,
}

impl ProvisioningRequest {
    pub fn conditions(&self) -> &Conditions {
        self.status.as_ref().map_or(Conditions::NONE, |status| &status.conditions)
    }

    pub fn detail(&self, key: &str) -> Option<&str> {
        self.status.as_ref()?.provisioning_class_details.get(key).map(String::as_str)
    }

    /// Whether its class is one that Tenon knows, and it names no other provisioner.
    pub fn is_for_tenon(&self) -> bool {
        let instance = self.spec.parameters.get("processorInstance").map_or("", String::as_str);
        [CHECK_CAPACITY, ATOMIC_SCALE_UP].contains(&self.spec.provisioning_class_name.as_str())
            && matches!(instance, "" | "tenon")
    }

    /// Whether nothing more will be done for it.
    pub fn is_over(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
            || [condition::FAILED, condition::BOOKING_EXPIRED]
                .iter()
                .any(|kind| self.conditions().is_true(kind))
    }

    /// Whether no node may be bought for its pods one by one. That holds after a failure too: some of them are of no
    /// use without the others.
    pub fn holds_pods(&self) -> bool {
        self.is_for_tenon() && !self.conditions().is_true(condition::BOOKING_EXPIRED)
    }

    pub fn why_pods_wait(&self) -> &str {
        self.conditions()
            .get(condition::PROVISIONED)
            .map_or("Its ProvisioningRequest has not been looked at yet", |it| &it.message)
    }

    /// A parameter that Tenon does not know is ignored, since Kueue passes on those of any provisioner.
    pub fn terms(&self) -> Result<RequestTerms, String> {
        let get = |key: &str| {
            let found = self.spec.parameters.iter().find(|(name, _)| name.eq_ignore_ascii_case(key));
            found.map(|(_, value)| value.trim().to_lowercase())
        };
        let flag = |key: &str| {
            get(key).map_or(Ok(false), |text| {
                text.parse().map_err(|_| format!("the parameter {key} must be true or false"))
            })
        };
        let seconds = get("ValidUntilSeconds").map(|text| text.parse()).transpose();
        Ok(RequestTerms {
            may_buy: self.spec.provisioning_class_name == ATOMIC_SCALE_UP,
            may_retry: !flag("noRetry")?,
            is_single_zone: flag("singleZone")?,
            valid_seconds: seconds.map_err(|_| "the parameter ValidUntilSeconds must be a whole number")?,
        })
    }
}
