//! What the templates of workloads say about pods that do not exist yet: those of DaemonSets on new nodes, and the
//! successors of pods that were resized in place.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use rustc_hash::FxHashMap;
use tenon_api::Resources;
use tenon_planner::{Pod, pod::Admission};

#[derive(Debug, Default)]
pub(crate) struct Templates {
    pub admission: Admission,
    /// Kept so that they can be admitted again when a LimitRange or a RuntimeClass changes.
    pub daemon_sets: BTreeMap<String, DaemonSet>,
    /// What each template requests, by the kind of its workload and then its `namespace/name`.
    pub requests: BTreeMap<String, FxHashMap<String, Resources>>,
}

impl Templates {
    /// The controller does not watch ReplicaSets, so it goes by the Deployment's template, which is the same outside a
    /// rollout.
    pub fn requests_for(&self, pod: &Pod) -> Option<&Resources> {
        let owner = pod.shape.owner.as_ref().filter(|_| pod.may_be_resized && pod.node.is_some())?;
        let own = self
            .requests
            .get(&owner.kind)
            .and_then(|all| all.get(&format!("{}/{}", pod.shape.namespace, owner.name)));
        own.or_else(|| {
            self.requests.get("Deployment").filter(|_| owner.kind == "ReplicaSet")?.get(&pod.workload())
        })
    }
}
