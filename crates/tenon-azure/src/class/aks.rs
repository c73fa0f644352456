//! Reads Karpenter's `AKSNodeClass` as an [`AzureNodeClassSpec`].

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tenon_cloud::ClassKind;

use super::AzureNodeClassSpec;

pub const KIND: ClassKind = ClassKind { group: "karpenter.azure.com", kind: "AKSNodeClass" };

/// The fields that mean the same in both kinds.
const SHARED: [&str; 8] =
    ["gpu", "imageFamily", "kubelet", "maxPods", "osDiskSizeGB", "security", "tags", "vnetSubnetID"];
/// Those too, but left out while they are off.
const SHARED_FEATURES: [&str; 3] = ["artifactStreaming", "linuxOSConfig", "localDNS"];

/// Converts the `spec` of an AKSNodeClass. Also returns the values that the result has no place for, by field,
/// such as `spec.fipsMode`.
///
/// The caller supplies `parse`, so that an error can point into the caller's file. It deserializes its first
/// argument, and adds the path of each field that it ignores, such as `kubelet.seccompDefault`, to its second.
pub fn from_aks<E>(
    spec: &Value,
    parse: impl FnOnce(Value, &mut Vec<String>) -> Result<AzureNodeClassSpec, E>,
) -> Result<(AzureNodeClassSpec, BTreeMap<String, Value>), E> {
    let (mut shared, mut other) = (json!(AzureNodeClassSpec::of_aks()), BTreeMap::new());
    for (field, value) in spec.as_object().into_iter().flatten() {
        if SHARED.contains(&field.as_str()) || (SHARED_FEATURES.contains(&field.as_str()) && !is_off(value)) {
            shared[field] = value.clone();
        } else if !is_off(value) {
            other.insert(format!("spec.{field}"), value.clone());
        }
    }
    let mut ignored = Vec::new();
    let mut converted = parse(shared, &mut ignored)?;
    for field in ignored {
        let value = spec.pointer(&format!("/{}", field.replace('.', "/")));
        other.insert(format!("spec.{field}"), value.cloned().unwrap_or_default());
    }
    // The defaults of the AKSNodeClass CRD, so that a manifest and its live object are the same class.
    if let Some(kubelet) = &mut converted.kubelet {
        kubelet.cpu_manager_policy.get_or_insert_with(|| "none".into());
        kubelet.cpu_cfs_quota.get_or_insert(true);
        kubelet.cpu_cfs_quota_period.get_or_insert_with(|| "100ms".into());
        kubelet.topology_manager_policy.get_or_insert_with(|| "none".into());
        kubelet.container_log_max_size.get_or_insert_with(|| "50Mi".into());
        kubelet.container_log_max_files.get_or_insert(5);
    }
    Ok((converted, other))
}

/// A feature that is turned off is the same as one that is not mentioned.
fn is_off(value: &Value) -> bool {
    *value == "Disabled"
        || value["mode"] == "Disabled"
        || *value == json!({})
        || *value == json!({"enabled": false})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_fields_are_converted_and_the_rest_is_returned_unless_it_is_off() {
        let spec = json!({
            "maxPods": 50,
            "kubelet": {"novel": 1},
            "fipsMode": "FIPS",
            "artifactStreaming": {"enabled": false},
        });
        let (converted, other) = from_aks(&spec, |value, ignored| {
            ignored.push("kubelet.novel".into());
            serde_json::from_value(value)
        })
        .unwrap();
        assert_eq!(converted.max_pods, Some(50));
        assert_eq!(converted.kubelet.unwrap().container_log_max_files, Some(5));
        assert_eq!(json!(other), json!({"spec.fipsMode": "FIPS", "spec.kubelet.novel": 1}));
    }
}
