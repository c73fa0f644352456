//! The node labels that Azure decides. Their keys are Karpenter's, so that workloads carry over.

use tenon_api::{NodePool, names::label, validation::Problem};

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
pub const SUBNET: &str = "kubernetes.azure.com/network-subnet";
pub const VNET_GUID: &str = "kubernetes.azure.com/nodenetwork-vnetguid";
pub const OVERLAY: &str = "kubernetes.azure.com/azure-cni-overlay";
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

/// The domains of the labels that other clouds and their provisioners set.
const OTHER_CLOUDS: [(&str, &str); 9] = [
    ("k8s.aws", "AWS"),
    ("aws.com", "AWS"),
    ("amazonaws.com", "AWS"),
    ("cloud.google.com", "Google Cloud"),
    ("gke.io", "Google Cloud"),
    ("k8s.gcp", "Google Cloud"),
    ("alibabacloud", "Alibaba Cloud"),
    ("alibabacloud.com", "Alibaba Cloud"),
    ("oraclecloud.com", "Oracle Cloud"),
];

/// The names of other clouds' labels, each with the key that does its job on Azure.
const COUNTERPARTS: [(&str, &str); 13] = [
    ("instance-category", SKU_FAMILY),
    ("instance-family", SKU_SERIES),
    ("machine-family", SKU_SERIES),
    ("instance-generation", SKU_VERSION),
    ("instance-size", SKU_CPU),
    ("instance-cpu", SKU_CPU),
    ("instance-memory", SKU_MEMORY),
    ("instance-gpu-count", GPU_COUNT),
    ("instance-gpu-name", GPU_NAME),
    ("instance-gpu-manufacturer", GPU_MANUFACTURER),
    ("capacityType", label::CAPACITY_TYPE),
    ("zone", label::ZONE),
    ("zone-id", label::ZONE),
];

/// The keys of the pool's requirements, each with its field.
fn required_keys(pool: &NodePool) -> impl Iterator<Item = (String, &String)> {
    let requirements = pool.spec.template.spec.requirements.iter().enumerate();
    requirements.map(|(index, r)| (format!("spec.template.spec.requirements[{index}].key"), &r.key))
}

/// The pool's labels and requirements whose keys Azure keeps for itself.
pub fn pool_problems(pool: &NodePool) -> Vec<Problem> {
    let labels = pool.spec.template.metadata.labels.iter().flat_map(|labels| labels.keys());
    let labels = labels.map(|key| ("spec.template.metadata.labels".to_owned(), key));
    let restricted = labels.chain(required_keys(pool)).filter(|(_, key)| is_restricted(key));
    restricted
        .map(|(field, key)| {
            let similar = DECIDED.into_iter().chain(OPEN).find(|known| strsim::osa_distance(known, key) <= 2);
            let hint = similar.map(|known| format!("; did you mean {known}?")).unwrap_or_default();
            Problem::new(field, format!("the label {key} is unknown, or restricted on Azure{hint}"))
        })
        .collect()
}

/// The pool's requirements on another cloud's labels. Tenon takes each for a custom label, so it narrows nothing.
pub fn pool_warnings(pool: &NodePool) -> Vec<Problem> {
    let warning = |(field, key): (String, &String)| {
        let (domain, name) = key.split_once('/')?;
        let is_within = |parent: &str| {
            domain.strip_suffix(parent).is_some_and(|sub| sub.is_empty() || sub.ends_with('.'))
        };
        let (_, cloud) = OTHER_CLOUDS.iter().find(|(parent, _)| is_within(parent))?;
        let instead = match COUNTERPARTS.iter().find(|(theirs, _)| *theirs == name) {
            Some((_, ours)) => format!("use {ours}"),
            None => format!("sizes have labels such as {SKU_FAMILY}, {SKU_SERIES} and {SKU_CPU}"),
        };
        Some(Problem::new(
            field,
            format!("{key} is a label of {cloud}, and selects no size on Azure; {instead}"),
        ))
    };
    required_keys(pool).filter_map(warning).collect()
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
    fn another_clouds_key_gets_a_warning_and_its_counterpart() {
        let keys = [
            "karpenter.k8s.aws/instance-category",
            "team.example.com/zone",
            "cloud.google.com/gke-spot",
            "notk8s.aws/x",
        ];
        let spec = NodeSpec::new(
            NodeClassRef::new("g", "k", "n"),
            keys.map(|key| Requirement::equals(key, "x")).into(),
        );
        let pool = NodePool::with_defaults("p", spec);
        let found = pool_warnings(&pool);
        assert_eq!((found.len(), pool_problems(&pool)), (2, Vec::new()));
        assert!(found[0].cause.ends_with(SKU_FAMILY) && found[1].field.contains("[2]"), "{found:?}");
    }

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
