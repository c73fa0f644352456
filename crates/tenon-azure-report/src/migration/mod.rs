//! Turns Karpenter's NodePools and AKSNodeClasses into Tenon's, and lists what does not carry over.

mod class;
mod cluster;
mod pool;
mod selectors;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};
use tenon_report::{cluster::Kind, input::FieldError};

use crate::aks::ManagedCluster;

/// Labels and annotations that say who manages the old object, or what state it is in.
const TOOL_OWNED_PREFIXES: [&str; 7] = [
    "karpenter.sh/",
    "karpenter.azure.com/",
    "kubectl.kubernetes.io/",
    "meta.helm.sh/",
    "argocd.argoproj.io/tracking-id",
    "kustomize.toolkit.fluxcd.io/name",
    "app.kubernetes.io/managed-by",
];

/// Something that does not carry over as it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    /// The old object's kind and name.
    pub object: String,
    pub field: String,
    pub message: String,
}

/// A new object, with what was found while making it.
struct Converted {
    manifest: Option<Value>,
    findings: Vec<(String, String)>,
}

pub struct Migration {
    suffix: String,
    cluster: Option<ManagedCluster>,
    /// By the old object's kind and name, which puts classes before pools.
    converted: BTreeMap<(String, String), Converted>,
    /// Pools that are Tenon's already.
    tenon_pools: BTreeSet<String>,
    selections: selectors::Selections,
}

#[derive(Serialize)]
pub struct Outcome {
    pub manifests: Vec<Value>,
    pub findings: Vec<Finding>,
}

impl Migration {
    pub fn new(suffix: String, cluster: Option<ManagedCluster>) -> Self {
        Self {
            suffix,
            cluster,
            converted: BTreeMap::new(),
            tenon_pools: BTreeSet::new(),
            selections: Default::default(),
        }
    }

    /// Whether objects of this kind affect the outcome.
    pub fn reads(kind: &Kind) -> bool {
        matches!(kind.name.as_str(), "NodePool" | "AKSNodeClass") || selectors::pod_spec_path(kind).is_some()
    }

    pub fn add(
        &mut self,
        kind: &Kind,
        object: Value,
        unknown: &mut Vec<FieldError>,
    ) -> Result<(), FieldError> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let converted = match kind.name.as_str() {
            "AKSNodeClass" => class::convert(&object, self.cluster.as_ref())?,
            "NodePool" if pool::is_tenons(&object) => {
                self.tenon_pools.insert(name);
                return Ok(());
            }
            "NodePool" => pool::convert(object, &self.suffix, unknown)?,
            _ => return self.selections.add(kind, object),
        };
        self.converted.insert((kind.name.clone(), name), converted);
        Ok(())
    }

    pub fn finish(self) -> Outcome {
        let (mut manifests, mut findings) = (Vec::new(), Vec::new());
        for ((kind, name), converted) in &self.converted {
            let mut found = converted.findings.clone();
            if let Some(manifest) = &converted.manifest {
                match self.name_conflict(manifest) {
                    Some(conflict) => found.push(("metadata.name".to_owned(), conflict)),
                    None => manifests.push(manifest.clone()),
                }
                found.extend(self.cluster.as_ref().and_then(|it| cluster::check_pool(manifest, it)));
                let class = manifest["spec"]["template"]["spec"]["nodeClassRef"]["name"].as_str();
                if let Some(class) = class.filter(|class| !self.has("AKSNodeClass", class)) {
                    let message = format!(
                        "AKSNodeClass {class} is not in the input; the new pool needs an AzureNodeClass of that name"
                    );
                    found.push(("spec.template.spec.nodeClassRef".to_owned(), message));
                }
            }
            let object = format!("{kind} {name}");
            findings.extend(found.into_iter().map(|(field, message)| Finding {
                object: object.clone(),
                field,
                message,
            }));
        }
        findings.extend(
            self.selections
                .findings(|pool| self.has("NodePool", pool).then(|| format!("{pool}{}", self.suffix))),
        );
        if let Some(cluster) = self.cluster.as_ref().filter(|_| !manifests.is_empty()) {
            findings.extend(cluster.warnings.iter().map(|warning| Finding {
                object: format!("ManagedCluster {}", cluster.name),
                field: warning.field_name(),
                message: warning.cause.clone(),
            }));
        }
        Outcome { manifests, findings }
    }

    fn has(&self, kind: &str, name: &str) -> bool {
        self.converted.contains_key(&(kind.to_owned(), name.to_owned()))
    }

    /// Applying a pool under a name that is taken would overwrite the pool that has it.
    fn name_conflict(&self, manifest: &Value) -> Option<String> {
        let name = manifest["metadata"]["name"].as_str().filter(|_| manifest["kind"] == "NodePool")?;
        let is_taken = self.has("NodePool", name) || self.tenon_pools.contains(name);
        is_taken.then(|| format!("not converted, since NodePool {name} exists already; to convert it anew, choose another --suffix"))
    }
}

/// The metadata of a new object: what a person wrote, and nothing that a tool or the server did.
fn metadata(old: &Value, name: &str) -> Value {
    let mut metadata = json!({"name": name});
    for field in ["labels", "annotations"] {
        let mut entries = old["metadata"][field].as_object().cloned().unwrap_or_default();
        entries.retain(|key, _| !TOOL_OWNED_PREFIXES.iter().any(|prefix| key.starts_with(prefix)));
        if !entries.is_empty() {
            metadata[field] = entries.into();
        }
    }
    metadata
}
