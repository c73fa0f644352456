//! Workloads that name an old pool or class, and so would not run on Tenon's nodes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::{Value, json};
use tenon_api::{Operator, Requirement, names::label, text};
use tenon_planner::pod::Shapes;
use tenon_report::{
    cluster::Kind,
    input::{FieldError, parse},
};

use super::Finding;

pub const OLD_CLASS_LABEL: &str = "karpenter.azure.com/aksnodeclass";
const AGENT_POOL_LABELS: [&str; 2] = ["agentpool", "kubernetes.azure.com/agentpool"];

pub fn pod_spec_path(kind: &Kind) -> Option<&'static str> {
    match kind.name.as_str() {
        "Pod" => Some("spec"),
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" | "ReplicationController" | "Job" => {
            Some("spec.template.spec")
        }
        "CronJob" => Some("spec.jobTemplate.spec.template.spec"),
        _ => None,
    }
}

/// Keyed by the workload's `namespace/name`, so that a workload and its pods give one finding.
#[derive(Default)]
pub struct Selections(BTreeMap<(String, Requirement), Place>);

struct Place {
    kind: String,
    field: String,
}

impl Selections {
    pub fn add(&mut self, kind: &Kind, mut object: Value) -> Result<(), FieldError> {
        let Some(path) = pod_spec_path(kind) else { return Ok(()) };
        let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        if owners.any(|owner| owner["kind"] == "Deployment" || owner["kind"] == "CronJob") {
            return Ok(());
        }
        let spec = object.pointer_mut(&format!("/{}", path.replace('.', "/"))).map_or(json!({}), Value::take);
        let placement = json!({"nodeSelector": spec.get("nodeSelector"), "affinity": spec.get("affinity")});
        let under = |path: &'static str| move |error| path.rsplit('.').fold(error, FieldError::under);
        let spec: PodSpec = parse(placement, &mut Vec::new()).map_err(under(path))?;
        let metadata = parse(object["metadata"].take(), &mut Vec::new()).map_err(under("metadata"))?;
        let mut pod = Pod { metadata, spec: Some(spec), status: None };
        if kind.name != "Pod" {
            pod.metadata.owner_references = None;
        }
        let pod = Shapes::default().pod(&pod).map_err(|error| FieldError::new(path, error.to_string()))?;

        let shape = &pod.shape;
        let terms = shape.required_terms.iter().chain(shape.preferred_terms.iter().map(|(_, term)| term));
        let selected = shape.node_selector.iter().map(|requirement| ("nodeSelector", requirement));
        for (field, requirement) in selected.chain(terms.flatten().map(|r| ("affinity.nodeAffinity", r))) {
            let key = requirement.key.as_str();
            if key == label::NODE_POOL || key == OLD_CLASS_LABEL || AGENT_POOL_LABELS.contains(&key) {
                let kind = if shape.owner.is_some() { "Pods of" } else { &kind.name };
                let place = Place { kind: kind.to_owned(), field: format!("{path}.{field}") };
                let key = (pod.workload(), requirement.clone());
                if shape.owner.is_none() || !self.0.contains_key(&key) {
                    self.0.insert(key, place);
                }
            }
        }
        Ok(())
    }

    /// `new_name` gives the name that a converted pool gets.
    pub fn findings(&self, new_name: impl Fn(&str) -> Option<String>) -> Vec<Finding> {
        let finding = |((workload, requirement), place): (&(String, Requirement), &Place)| {
            let advice = match requirement.key.as_str() {
                label::NODE_POOL => {
                    let new_names = requirement.values.iter().filter_map(|pool| new_name(pool));
                    let unlisted: Vec<_> =
                        new_names.filter(|name| !requirement.values.contains(name)).collect();
                    if unlisted.is_empty() {
                        return None;
                    }
                    format!(
                        "list {} too, in node affinity, or select a label that both pools set",
                        text::list(unlisted, 5)
                    )
                }
                _ if requirement.operator == Operator::NotIn && requirement.key != OLD_CLASS_LABEL => {
                    return None;
                }
                _ => "Tenon's nodes do not have this label; select one that the new pool sets".to_owned(),
            };
            let message = format!("selects {requirement}: {advice}");
            Some(Finding {
                object: format!("{} {workload}", place.kind),
                field: place.field.clone(),
                message,
            })
        };
        self.0.iter().filter_map(finding).collect()
    }
}
