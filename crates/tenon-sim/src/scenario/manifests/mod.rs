//! Manifests for scenarios and tests to start from. Change them by indexing, or with [`With::with`].

mod batch;

use serde_json::{Value, json};
use tenon_sandbox::azure::{RESOURCE_GROUP, SUBSCRIPTION};

pub use self::batch::*;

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

pub fn with_capacity_types(mut pool: Value, types: &[&str]) -> Value {
    pool["spec"]["template"]["spec"]["requirements"][0]["values"] = json!(types);
    pool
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

/// A claim that no pool owns.
pub fn lone_claim(name: &str) -> Value {
    let spec = pool(name, &[SMALL])["spec"]["template"]["spec"].take();
    json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": name}, "spec": spec})
}

/// Each object and Azure resource that is not Tenon's has this in its name.
pub const THEIRS: &str = "theirs";
pub const DISK_CLASS: &str = "managed-csi";
/// Its disks attach only to sizes with premium storage.
pub const PREMIUM_CLASS: &str = "managed-premium";
pub const LOCAL_CLASS: &str = "local";
/// No provisioner serves it, so its pods are never bound.
pub const UNSERVED_CLASS: &str = "unserved";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const HOSTNAME: &str = "kubernetes.io/hostname";

/// Its pods have a volume of this storage class each.
pub fn stateful_set(name: &str, replicas: usize, cpu: &str, memory: &str, class: &str) -> Value {
    let claim = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    workload("StatefulSet", name, cpu, memory)
        .with("spec.replicas", json!(replicas))
        .with("spec.podManagementPolicy", json!("Parallel"))
        .with("spec.volumeClaimTemplates", json!([{"metadata": {"name": "data"}, "spec": claim}]))
}

pub fn job(name: &str, pods: usize, cpu: &str, seconds: u64) -> Value {
    annotated(workload("Job", name, cpu, "128Mi"), "sandbox.tenon.dev/run-for", &format!("{seconds}s"))
        .with("spec.parallelism", json!(pods))
}

/// Adds an annotation to a workload's pods.
pub fn annotated(mut workload: Value, key: &str, value: &str) -> Value {
    workload["spec"]["template"]["metadata"]["annotations"][key] = value.into();
    workload
}

/// Gives a workload's pods a restart rule that only a node with a declared feature can follow.
pub fn restarting_together(mut workload: Value) -> Value {
    let container = &mut workload["spec"]["template"]["spec"]["containers"][0];
    container["restartPolicy"] = "Always".into();
    container["restartPolicyRules"] =
        json!([{"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [42]}}]);
    workload
}

/// Gives a workload's pods do-not-disrupt.
pub fn protected(workload: Value) -> Value {
    annotated(workload, "karpenter.sh/do-not-disrupt", "true")
}

pub fn tolerating_all(workload: Value) -> Value {
    workload.with_pod("tolerations", json!([{"operator": "Exists"}]))
}

/// An affinity term for the pods of `app`.
pub fn pods_of(app: &str, topology_key: &str) -> Value {
    json!({"topologyKey": topology_key, "labelSelector": {"matchLabels": {"app": app}}})
}

fn own_pods(workload: &Value, topology_key: &str) -> Value {
    pods_of(workload["metadata"]["name"].as_str().unwrap_or_default(), topology_key)
}

/// `when` is `DoNotSchedule` or `ScheduleAnyway`.
pub fn spread(workload: Value, topology_key: &str, when: &str) -> Value {
    let constraint =
        own_pods(&workload, topology_key).with("maxSkew", json!(1)).with("whenUnsatisfiable", json!(when));
    workload.with_pod("topologySpreadConstraints", json!([constraint]))
}

/// No two of its pods share a node.
pub fn apart(workload: Value) -> Value {
    let terms = json!([own_pods(&workload, HOSTNAME)]);
    workload.with_pod("affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution", terms)
}

/// A patch to the AzureNodeClass `default`, after which it still offers every size.
pub fn class_change(variant: usize) -> Value {
    let compute =
        format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{RESOURCE_GROUP}/providers/Microsoft.Compute");
    let spec = match variant % 3 {
        0 => {
            let gen1 = format!("{compute}/galleries/images/images/kubeadm-gen1");
            let images = ["vendor:linux:paid", "Canonical:ubuntu-24_04-lts:server-arm64", &gen1];
            json!({"images": images.map(|id| json!({"id": id}))})
        }
        1 => json!({"diskEncryptionSetID": format!("{compute}/diskEncryptionSets/nodes")}),
        _ => json!({"enableIPForwarding": true, "bootDiagnostics": true}),
    };
    json!({"spec": spec})
}

pub fn storage_class(name: &str) -> Value {
    let (provisioner, parameters) = match name {
        DISK_CLASS => ("disk.csi.azure.com", json!({})),
        PREMIUM_CLASS => ("disk.csi.azure.com", json!({"skuName": "Premium_LRS"})),
        _ => ("example.com/storage", json!({})),
    };
    json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name},
        "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer", "parameters": parameters,
    })
}

pub fn runtime_class(name: &str, cpu_overhead: &str, node_selector: Value) -> Value {
    json!({
        "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": name,
        "overhead": {"podFixed": {"cpu": cpu_overhead}}, "scheduling": {"nodeSelector": node_selector},
    })
}

/// The CPU that a container requests if it says nothing.
pub fn limit_range(cpu: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "defaults", "namespace": "default"},
        "spec": {"limits": [{"type": "Container", "defaultRequest": {"cpu": cpu}}]},
    })
}

pub fn without_requests(mut workload: Value) -> Value {
    workload["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({});
    workload
}

/// Its pods must share a node with one of `app`.
pub fn beside(workload: Value, app: &str) -> Value {
    let terms = json!([pods_of(app, HOSTNAME)]);
    workload.with_pod("affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution", terms)
}

pub fn policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "tenon.dev/v1alpha1", "kind": "DisruptionPolicy", "metadata": {"name": name}, "spec": spec})
}

pub fn commitment(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "tenon.dev/v1alpha1", "kind": "Commitment", "metadata": {"name": name}, "spec": spec})
}

/// `spec` applies to one size.
pub fn overlay(name: &str, size: &str, spec: Value) -> Value {
    let spec = spec.with("requirements", json!([requirement("node.kubernetes.io/instance-type", &[size])]));
    json!({"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": name}, "spec": spec})
}

/// The pod template of a workload, as an object of its own.
pub fn pod_template(name: &str, workload: &Value) -> Value {
    let metadata = json!({"name": name, "namespace": "default"});
    json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": workload["spec"]["template"]})
}

pub fn buffer_with(name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "default"});
    json!({"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer", "metadata": metadata, "spec": spec})
}

/// Spare room for `pods` more pods of a Deployment.
pub fn buffer(deployment: &str, pods: usize) -> Value {
    let target = json!({"apiGroup": "apps", "kind": "Deployment", "name": deployment});
    buffer_with(deployment, json!({"scalableRef": target, "replicas": pods}))
}

/// A pool, a DaemonSet and twenty services of mixed shapes, with 200 pods in all or about 40% of them.
pub fn mixed_services(is_thinned: bool) -> Vec<Value> {
    let requirements = [
        requirement("karpenter.sh/capacity-type", &["on-demand"]),
        requirement("karpenter.azure.com/sku-family", &["D", "E", "F"]),
        requirement("karpenter.azure.com/sku-cpu", &["2", "4", "8", "16", "32"]),
        requirement("kubernetes.io/arch", &["amd64"]),
    ];
    let general = pool("default", &[])
        .with("spec.template.spec.requirements", json!(requirements))
        .with("spec.disruption.budgets", json!([{"nodes": "1"}]));
    let services = (0..20).map(|number: usize| {
        let cpu = [100, 1000, 250, 500, 2000, 250, 1000][number % 7];
        let memory = (cpu << (number * 3 % 5)) / 2;
        let full = [2, 18, 6, 14][number % 4];
        let replicas = if is_thinned { full * [1, 6, 4, 2, 7][number % 5] / 10 } else { full };
        deployment(&format!("service-{number}"), replicas, &format!("{cpu}m"), &format!("{memory}Mi"))
    });
    [general, daemon_set("agent", "200m", "400Mi")].into_iter().chain(services).collect()
}

/// A patch that drifts every node of a pool.
pub fn relabel(team: &str) -> Value {
    json!({"spec": {"template": {"metadata": {"labels": {"team": team}}}}})
}

/// A pool of Karpenter's, with a claim and a Node that are due for removal by any rule of Tenon's.
pub(crate) fn karpenters_objects() -> [Value; 3] {
    let class = json!({"group": "karpenter.azure.com", "kind": "AKSNodeClass", "name": "default"});
    let pool = pool(THEIRS, &[]).with("spec.template.spec.nodeClassRef", class);
    let labels = json!({"karpenter.sh/nodepool": THEIRS, "karpenter.azure.com/aksnodeclass": "default"});
    let metadata = json!({"name": THEIRS, "labels": labels, "finalizers": ["karpenter.sh/termination"]});
    let spec = pool["spec"]["template"]["spec"].clone().with("expireAfter", json!("1m"));
    let status = json!({"providerID": "azure:///theirs", "nodeName": THEIRS});
    let claim = json!({"kind": "NodeClaim", "metadata": metadata, "spec": spec, "status": status});
    let node = json!({"kind": "Node", "metadata": metadata, "spec": {"providerID": status["providerID"]}});
    [pool, claim, node]
}
