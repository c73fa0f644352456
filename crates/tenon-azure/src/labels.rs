//! The node labels that Azure decides. Their keys are Karpenter's, so that workloads carry over.

use tenon_api::{NodePool, validation::Problem};

pub const SKU_NAME: &str = "karpenter.azure.com/sku-name";
pub const SKU_FAMILY: &str = "karpenter.azure.com/sku-family";
pub const SKU_SERIES: &str = "karpenter.azure.com/sku-series";
pub const SKU_VERSION: &str = "karpenter.azure.com/sku-version";
pub const SKU_CPU: &str = "karpenter.azure.com/sku-cpu";
pub const SKU_MEMORY: &str = "karpenter.azure.com/sku-memory";
pub const ACCELERATED_NETWORKING: &str = "karpenter.azure.com/sku-networking-accelerated";
pub const PREMIUM_STORAGE: &str = "karpenter.azure.com/sku-storage-premium-capable";
pub const EPHEMERAL_OS_SIZE: &str = "karpenter.azure.com/sku-storage-ephemeralos-maxsize";
pub const ULTRA_SSD: &str = "karpenter.azure.com/sku-storage-ultra-ssd";
pub const GPU_NAME: &str = "karpenter.azure.com/sku-gpu-name";
pub const GPU_MANUFACTURER: &str = "karpenter.azure.com/sku-gpu-manufacturer";
pub const GPU_COUNT: &str = "karpenter.azure.com/sku-gpu-count";
pub const PLACEMENT_SCOPE: &str = "karpenter.azure.com/placement-scope";

pub const AKS_SKU_CPU: &str = "kubernetes.azure.com/sku-cpu";
pub const AKS_SKU_MEMORY: &str = "kubernetes.azure.com/sku-memory";
pub const PRIORITY: &str = "kubernetes.azure.com/priority";
pub const SCALE_SET_PRIORITY: &str = "kubernetes.azure.com/scalesetpriority";
pub const OS_SKU: &str = "kubernetes.azure.com/os-sku";
pub const CLUSTER: &str = "kubernetes.azure.com/cluster";
pub const FIPS: &str = "kubernetes.azure.com/fips_enabled";
pub const MODE: &str = "kubernetes.azure.com/mode";
pub const DATAPLANE: &str = "kubernetes.azure.com/ebpf-dataplane";
pub const KUBELET_IDENTITY: &str = "kubernetes.azure.com/kubelet-identity-client-id";

/// Decided by the size, offering or class, even where the decision is that a node lacks the label.
pub(crate) const DECIDED: [&str; 21] = [
    SKU_NAME,
    SKU_FAMILY,
    SKU_SERIES,
    SKU_VERSION,
    SKU_CPU,
    SKU_MEMORY,
    ACCELERATED_NETWORKING,
    PREMIUM_STORAGE,
    EPHEMERAL_OS_SIZE,
    ULTRA_SSD,
    GPU_NAME,
    GPU_MANUFACTURER,
    GPU_COUNT,
    PLACEMENT_SCOPE,
    AKS_SKU_CPU,
    AKS_SKU_MEMORY,
    PRIORITY,
    SCALE_SET_PRIORITY,
    OS_SKU,
    CLUSTER,
    FIPS,
];

/// Keys in Azure's domains that a pool may give a value of its own.
const OPEN: [&str; 6] = [
    MODE,
    DATAPLANE,
    "karpenter.azure.com/aksnodeclass",
    "kubernetes.azure.com/ebpf-host-routing",
    "kubernetes.azure.com/network-policy",
    "kubernetes.azure.com/hostedvm",
];

/// The pool's labels and requirements whose keys Azure keeps for itself.
pub fn pool_problems(pool: &NodePool) -> Vec<Problem> {
    let template = &pool.spec.template;
    let labels = template.metadata.labels.iter().flat_map(|labels| labels.keys());
    let labels = labels.map(|key| ("spec.template.metadata.labels".to_owned(), key));
    let requirements = template.spec.requirements.iter().enumerate();
    let requirements =
        requirements.map(|(index, r)| (format!("spec.template.spec.requirements[{index}].key"), &r.key));
    let restricted = labels.chain(requirements).filter(|(_, key)| is_restricted(key));
    restricted
        .map(|(field, key)| {
            Problem::new(field, format!("the label {key} is unknown, or restricted on Azure"))
        })
        .collect()
}

fn is_restricted(key: &str) -> bool {
    match key.split_once('/') {
        None => matches!(key, "agentpool" | "storageprofile" | "storagetier" | "accelerator"),
        Some((domain, _)) => {
            (domain.ends_with("karpenter.azure.com") || domain.ends_with("kubernetes.azure.com"))
                && !DECIDED.contains(&key)
                && !OPEN.contains(&key)
        }
    }
}

#[cfg(test)]
mod tests {
    use tenon_api::{NodeClassRef, NodeSpec, Requirement};

    use super::*;

    #[test]
    fn a_misspelt_or_reserved_key_is_named() {
        let keys = [SKU_FAMILY, "karpenter.azure.com/sku-famly", MODE, "agentpool", "team"];
        let spec = NodeSpec::new(
            NodeClassRef::new("g", "k", "n"),
            keys.map(|key| Requirement::equals(key, "x")).into(),
        );
        let fields: Vec<_> =
            pool_problems(&NodePool::with_defaults("p", spec)).into_iter().map(|p| p.field).collect();
        assert_eq!(
            fields,
            ["spec.template.spec.requirements[1].key", "spec.template.spec.requirements[3].key"]
        );
    }
}
