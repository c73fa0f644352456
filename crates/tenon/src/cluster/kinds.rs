//! The kinds that commands read.

use serde_json::Value;

use crate::input::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    NodePool,
    NodeClaim,
    AzureNodeClass,
    AksNodeClass,
    DisruptionPolicy,
    NodeOverlay,
    Namespace,
    Node,
    Pod,
    DaemonSet,
    PodDisruptionBudget,
    PersistentVolumeClaim,
    PersistentVolume,
    StorageClass,
    CsiNode,
    VolumeAttachment,
    Deployment,
    StatefulSet,
    ReplicaSet,
    Job,
    CronJob,
}

pub struct Api {
    pub kind: Kind,
    pub name: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
    pub namespaced: bool,
}

const fn api(
    kind: Kind,
    name: &'static str,
    version: &'static str,
    plural: &'static str,
    namespaced: bool,
) -> Api {
    Api { kind, name, version, plural, namespaced }
}

/// What the controller watches.
pub const STATE: &[Api] = &[
    api(Kind::Node, "Node", "v1", "nodes", false),
    api(Kind::NodePool, "NodePool", "karpenter.sh/v1", "nodepools", false),
    api(Kind::NodeClaim, "NodeClaim", "karpenter.sh/v1", "nodeclaims", false),
    api(Kind::AzureNodeClass, "AzureNodeClass", "tenon.dev/v1alpha1", "azurenodeclasses", false),
    api(Kind::AksNodeClass, "AKSNodeClass", "karpenter.azure.com/v1beta1", "aksnodeclasses", false),
    api(Kind::DisruptionPolicy, "DisruptionPolicy", "tenon.dev/v1alpha1", "disruptionpolicies", false),
    api(Kind::NodeOverlay, "NodeOverlay", "karpenter.sh/v1alpha1", "nodeoverlays", false),
    api(Kind::Namespace, "Namespace", "v1", "namespaces", false),
    api(Kind::Pod, "Pod", "v1", "pods", true),
    api(Kind::DaemonSet, "DaemonSet", "apps/v1", "daemonsets", true),
    api(Kind::PodDisruptionBudget, "PodDisruptionBudget", "policy/v1", "poddisruptionbudgets", true),
    api(Kind::PersistentVolumeClaim, "PersistentVolumeClaim", "v1", "persistentvolumeclaims", true),
    api(Kind::PersistentVolume, "PersistentVolume", "v1", "persistentvolumes", false),
    api(Kind::StorageClass, "StorageClass", "storage.k8s.io/v1", "storageclasses", false),
    api(Kind::CsiNode, "CSINode", "storage.k8s.io/v1", "csinodes", false),
    api(Kind::VolumeAttachment, "VolumeAttachment", "storage.k8s.io/v1", "volumeattachments", false),
    api(Kind::Deployment, "Deployment", "apps/v1", "deployments", true),
];

/// What else makes pods.
pub const WORKLOADS: &[Api] = &[
    api(Kind::StatefulSet, "StatefulSet", "apps/v1", "statefulsets", true),
    api(Kind::ReplicaSet, "ReplicaSet", "apps/v1", "replicasets", true),
    api(Kind::Job, "Job", "batch/v1", "jobs", true),
    api(Kind::CronJob, "CronJob", "batch/v1", "cronjobs", true),
];

pub fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// `None` for a kind that no command reads, such as another project's kind of the same name.
pub fn identify(object: &Value) -> Result<Option<&'static Api>, Fault> {
    let kind =
        object["kind"].as_str().ok_or_else(|| Fault::new("kind", "must name a kind, such as Deployment"))?;
    let version = object["apiVersion"].as_str().unwrap_or_default().trim();
    let known = || STATE.iter().chain(WORKLOADS);
    let Some(api) = known().find(|api| api.name.eq_ignore_ascii_case(kind.trim())) else {
        // Every kind of these versions is known, so another is a slip, and must not be skipped.
        if matches!(version, "karpenter.sh/v1" | "apps/v1" | "batch/v1") && kind != "ControllerRevision" {
            let kinds: Vec<_> = known().filter(|api| api.version == version).map(|api| api.name).collect();
            return Err(Fault::new("kind", format!("is not one of {version}: {}", kinds.join(", "))));
        }
        return Ok(None);
    };
    if group(version) != group(api.version) && group(version).contains('.') {
        return Ok(None);
    }
    if kind != api.name {
        return Err(Fault::new("kind", format!("must be spelt {}", api.name)));
    }
    // The fields that are read from Karpenter's class are the same in each of its versions.
    if version != api.version && (api.kind != Kind::AksNodeClass || group(version) != group(api.version)) {
        return Err(Fault::new("apiVersion", format!("must be {}", api.version)));
    }
    Ok(Some(api))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn commands_list_all_that_the_controller_may_watch_but_buffers() {
        let items = |list| Value::as_array(list).into_iter().flatten();
        let roles = serde_saphyr::from_multiple::<Value>(crate::manifests::RBAC).unwrap();
        let rules = roles.iter().flat_map(|role| items(&role["rules"]));
        let watching = rules.filter(|rule| items(&rule["verbs"]).any(|verb| verb == "watch"));
        let mut unlisted: BTreeSet<_> =
            watching.flat_map(|rule| items(&rule["resources"])).filter_map(Value::as_str).collect();
        unlisted.retain(|plural| !STATE.iter().any(|api| api.plural == *plural));
        assert_eq!(unlisted, ["capacitybuffers"].into());
    }
}
