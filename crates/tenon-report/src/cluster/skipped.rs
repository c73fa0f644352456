//! What the files hold that no command reads.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use tenon_api::text;

use super::Warn;

/// An object whose pods are not in a plan.
#[derive(Clone, Debug, Serialize)]
pub struct LeftOut {
    pub kind: String,
    /// `namespace/name`.
    pub name: String,
    pub reason: &'static str,
}

#[derive(Default)]
pub struct Skipped {
    /// How many there are of each.
    kinds: BTreeMap<String, usize>,
    /// Those among them that hold a pod template.
    pub workloads: Vec<LeftOut>,
    kustomizations: Vec<String>,
}

/// Operators embed a pod's spec at any depth, or a single container in its place.
fn holds_pod_template(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(holds_pod_template),
        Value::Object(fields) => fields.iter().any(|(key, field)| match key.as_str() {
            "containers" if field[0].is_object() => true,
            "container" | "script" if field["image"].is_string() => true,
            "steps" if field[0]["image"].is_string() => true,
            _ => holds_pod_template(field),
        }),
        _ => false,
    }
}

impl Skipped {
    pub(super) fn add_other_kind(&mut self, object: &Value, default_namespace: &str) {
        let (kind, metadata) = (object["kind"].as_str().unwrap_or_default(), &object["metadata"]);
        *self.kinds.entry(kind.to_owned()).or_default() += 1;
        // A ControllerRevision is the history of a workload that is counted itself.
        if kind != "ControllerRevision" && holds_pod_template(object) {
            let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or_default();
            let name = format!("{}/{name}", metadata["namespace"].as_str().unwrap_or(default_namespace));
            self.workloads.push(LeftOut {
                kind: kind.to_owned(),
                name,
                reason: "Tenon does not know how many pods this kind makes",
            });
        }
    }

    pub(super) fn add_kustomization(&mut self, place: &str, warn: Warn) {
        if self.kustomizations.is_empty() {
            warn(format!("{place}: a kustomization is not applied; run kustomize first"));
        }
        self.kustomizations.push(place.to_owned());
    }

    pub(super) fn kustomization_note(&self) -> Option<String> {
        let places = text::list(&self.kustomizations, 3);
        (!places.is_empty()).then(|| {
            format!("Kustomizations are not applied, and their patches are skipped: {places}. Pipe `kubectl kustomize FOLDER` to `-f -`.")
        })
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = String> + use<> {
        let kinds = self.kinds.iter().map(|(kind, count)| format!("{kind} ({count})"));
        let kinds =
            (!self.kinds.is_empty()).then(|| format!("Skipped other kinds: {}.", text::list(kinds, 8)));
        kinds.into_iter().chain(self.kustomization_note())
    }
}
