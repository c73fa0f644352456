//! The shipped manifests, embedded so that the sandbox works outside a checkout.

#[cfg(feature = "sandbox")]
pub const CRDS: &[&str] = &[
    include_str!("../../../crds/karpenter.sh_nodepools.yaml"),
    include_str!("../../../crds/karpenter.sh_nodeclaims.yaml"),
    include_str!("../../../crds/karpenter.sh_nodeoverlays.yaml"),
    include_str!("../../../crds/autoscaling.x-k8s.io_capacitybuffers.yaml"),
    include_str!("../../../crds/tenon.dev_disruptionpolicies.yaml"),
    include_str!("../../../crds/tenon.dev_azurenodeclasses.yaml"),
];

pub const RBAC: &str = include_str!("../../../config/rbac.yaml");
