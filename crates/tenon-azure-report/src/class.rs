//! Reads an AzureNodeClass, or Karpenter's AKSNodeClass as if it were one.

use std::collections::BTreeMap;

use serde_json::Value;
use tenon_azure::{
    AzureNodeClass, AzureNodeClassSpec,
    class::{AzureNodeClassStatus, aks},
    labels,
    offline::Settings,
};
use tenon_report::input::{FieldError, normalize, parse};

#[derive(Clone)]
pub struct Class {
    pub(crate) spec: AzureNodeClassSpec,
    /// What an AKSNodeClass sets that `spec` has no place for, by field.
    pub(crate) aks_only: BTreeMap<String, Value>,
    pub(crate) settings: Settings,
    /// `None` for an AKSNodeClass.
    pub(crate) status: Option<AzureNodeClassStatus>,
}

impl Class {
    pub(crate) fn read_own(object: Value, unknown: &mut Vec<FieldError>) -> Result<Self, FieldError> {
        let AzureNodeClass { spec, status, .. } = parse(object, unknown)?;
        Ok(Self { status: Some(status.unwrap_or_default()), ..Self::validated(spec, BTreeMap::new())? })
    }

    pub(crate) fn read_aks(mut object: Value) -> Result<Self, FieldError> {
        normalize(&mut object);
        let converted = aks::from_aks(&object["spec"], |spec, ignored| {
            let mut unknown = Vec::new();
            let parsed = parse(spec, &mut unknown);
            ignored.extend(unknown.iter().map(FieldError::field_name));
            parsed
        });
        let (spec, aks_only) = converted.map_err(|error| error.under("spec"))?;
        Self::validated(spec, aks_only)
    }

    fn validated(spec: AzureNodeClassSpec, aks_only: BTreeMap<String, Value>) -> Result<Self, FieldError> {
        // The ranges of the CRD's schema, which no API server has checked in a file.
        for (field, value, range) in [
            ("spec.maxPods", spec.max_pods, 10..=250),
            ("spec.osDiskSizeGB", spec.os_disk_size_gb, 30..=2048),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(FieldError::new(
                    field,
                    format!("{value} is not from {} to {}", range.start(), range.end()),
                ));
            }
        }
        let mut settings =
            Settings::from_class(&spec).map_err(|error| FieldError::new("spec", error.to_string()))?;
        if aks_only.get("spec.fipsMode").is_some_and(|mode| mode == "FIPS") {
            settings.add_label(labels::FIPS, "true");
        }
        Ok(Self { spec, aks_only, settings, status: None })
    }

    /// Describes the first of the `aks_only` fields that differs in `new`.
    pub(crate) fn aks_only_change(&self, new: &Self) -> Option<String> {
        let mut fields = self.aks_only.keys().chain(new.aks_only.keys());
        let changed = fields.find(|field| self.aks_only.get(*field) != new.aks_only.get(*field))?;
        let shown = |side: &Self| side.aks_only.get(changed).map_or("default".to_owned(), Value::to_string);
        Some(format!("{changed}: {} → {}", shown(self), shown(new)))
    }
}

/// Whether a tag with this key marks who owns a VM. A class may not set one.
pub(crate) fn is_ownership_tag(key: &str) -> bool {
    ["tenon.dev_", "karpenter.sh_", "karpenter.azure.com_"]
        .iter()
        .any(|prefix| key.to_lowercase().starts_with(prefix))
}
