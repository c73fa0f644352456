//! Manifests for tests to start from. Change them by indexing, or with [`With::with`].

use serde_json::{Value, json};

pub const SMALL: &str = "Standard_D2as_v5";
pub const LARGE: &str = "Standard_D4as_v5";

pub trait With {
    /// Sets the field at a dotted path, such as `spec.disruption.budgets`.
    fn with(self, path: &str, value: Value) -> Value;

    /// Sets a field of a workload's pod spec.
    fn with_pod(self, field: &str, value: Value) -> Value
    where
        Self: Sized,
    {
        self.with(&format!("spec.template.spec.{field}"), value)
    }
}

impl With for Value {
    fn with(mut self, path: &str, value: Value) -> Value {
        *path.split('.').fold(&mut self, |object, key| &mut object[key]) = value;
        self
    }
}

/// On-demand nodes of these sizes, or of any size if none is given. All may be disrupted at once.
pub fn pool(name: &str, sizes: &[&str]) -> Value {
    let mut requirements = vec![requirement("karpenter.sh/capacity-type", &["on-demand"])];
    requirements.extend((!sizes.is_empty()).then(|| requirement("node.kubernetes.io/instance-type", sizes)));
    json!({
        "apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name},
        "spec": {
            "template": {"spec": {
                "nodeClassRef": {"group": "tenon.dev", "kind": "AzureNodeClass", "name": "default"},
                "requirements": requirements,
            }},
            "disruption": {"budgets": [{"nodes": "100%"}]},
        },
    })
}

pub fn requirement(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

fn workload(kind: &str, name: &str, cpu: &str, memory: &str) -> Value {
    let container =
        json!({"name": "main", "image": "app", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    json!({
        "apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}},
        },
    })
}

/// Its pods have the label `app=<name>`.
pub fn deployment(name: &str, replicas: usize, cpu: &str, memory: &str) -> Value {
    workload("Deployment", name, cpu, memory).with("spec.replicas", json!(replicas))
}

pub fn in_pool(workload: Value, pool: &str) -> Value {
    workload.with_pod("nodeSelector", json!({"karpenter.sh/nodepool": pool}))
}

/// It has no tolerations.
pub fn daemon_set(name: &str, cpu: &str, memory: &str) -> Value {
    workload("DaemonSet", name, cpu, memory)
}

pub fn disruption_budget(app: &str, max_unavailable: usize) -> Value {
    json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app, "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": app}}, "maxUnavailable": max_unavailable},
    })
}

/// A node that Tenon did not make, whose pods run.
pub fn foreign_node(name: &str, provider_id: &str, cpu: &str) -> Value {
    let room = json!({"cpu": cpu, "memory": "64Gi", "pods": "110"});
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name, "annotations": {"kwok.x-k8s.io/node": "fake"}, "labels": {"kubernetes.io/hostname": name}},
        "spec": {"providerID": provider_id},
        "status": {"capacity": room, "allocatable": room},
    })
}
