//! A node class of either kind, in Tenon's terms.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tenon_azure::{AzureNodeClass, AzureNodeClassSpec, offline::Settings};

use super::kinds::Kind;
use crate::input::{Fault, normalize, parse};

/// The fields that mean the same in both kinds.
const SHARED: [&str; 8] =
    ["gpu", "imageFamily", "kubelet", "maxPods", "osDiskSizeGB", "security", "tags", "vnetSubnetID"];

#[derive(Clone)]
pub struct Class {
    pub spec: AzureNodeClassSpec,
    /// What an AKSNodeClass sets that `spec` has no place for, by field.
    pub other: BTreeMap<String, Value>,
    pub settings: Settings,
}

impl Class {
    pub fn read(kind: Kind, mut object: Value, unknown: &mut Vec<Fault>) -> Result<Self, Fault> {
        normalize(&mut object);
        let (spec, other) = match kind {
            Kind::AksNodeClass => from_aks(&object["spec"]).map_err(|fault| fault.under("spec"))?,
            _ => (parse::<AzureNodeClass>(object, unknown)?.spec, BTreeMap::new()),
        };
        for (field, value, range) in [
            ("spec.maxPods", spec.max_pods, 10..=250),
            ("spec.osDiskSizeGB", spec.os_disk_size_gb, 30..=2048),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(Fault::new(
                    field,
                    format!("{value} is not from {} to {}", range.start(), range.end()),
                ));
            }
        }
        let settings = Settings::from_class(&spec).map_err(|error| Fault::new("spec", error.to_string()))?;
        Ok(Self { spec, other, settings })
    }

    /// The first field outside `spec` that differs in `new`.
    pub fn other_change(&self, new: &Self) -> Option<String> {
        let mut fields = self.other.keys().chain(new.other.keys());
        let changed = fields.find(|field| self.other.get(*field) != new.other.get(*field))?;
        let shown = |side: &Self| side.other.get(changed).map_or("default".to_owned(), Value::to_string);
        Some(format!("{changed}: {} → {}", shown(self), shown(new)))
    }
}

fn from_aks(spec: &Value) -> Result<(AzureNodeClassSpec, BTreeMap<String, Value>), Fault> {
    let (mut shared, mut other) = (json!(AzureNodeClassSpec::of_aks()), BTreeMap::new());
    for (field, value) in spec.as_object().into_iter().flatten() {
        if SHARED.contains(&field.as_str()) {
            shared[field] = value.clone();
        } else if !is_off(value) {
            other.insert(format!("spec.{field}"), value.clone());
        }
    }
    let mut unknown = Vec::new();
    let mut converted: AzureNodeClassSpec = parse(shared, &mut unknown)?;
    for fault in unknown {
        let value = spec.pointer(&format!("/{}", fault.field_name().replace('.', "/")));
        other.insert(fault.under("spec").field_name(), value.cloned().unwrap_or_default());
    }
    // What the API server fills in, so that a manifest and its live object are the same class.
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
    *value == "Disabled" || *value == json!({}) || *value == json!({"enabled": false})
}
