//! The shipped manifests, embedded so that the sandbox works outside a checkout.

#[cfg(feature = "sandbox")]
pub const CRDS: &[&str] = &[
    include_str!("../../../crds/karpenter.sh_nodepools.yaml"),
    include_str!("../../../crds/karpenter.sh_nodeclaims.yaml"),
    include_str!("../../../crds/karpenter.sh_nodeoverlays.yaml"),
    include_str!("../../../crds/autoscaling.x-k8s.io_capacitybuffers.yaml"),
    include_str!("../../../crds/tenon.dev_disruptionpolicies.yaml"),
    include_str!("../../../crds/tenon.dev_commitments.yaml"),
    include_str!("../../../crds/tenon.dev_controllerstatuses.yaml"),
    include_str!("../../../crds/tenon.dev_azurenodeclasses.yaml"),
];

pub const RBAC: &str = include_str!("../../../config/rbac.yaml");

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;
    use tenon_azure_report::OfflineAzure;
    use tenon_report::cluster::Kinds;

    use super::*;

    #[test]
    fn commands_list_all_that_the_controller_may_watch_but_buffers() {
        let items = |list| Value::as_array(list).into_iter().flatten();
        let roles = serde_saphyr::from_multiple::<Value>(RBAC).unwrap();
        let rules = roles.iter().flat_map(|role| items(&role["rules"]));
        let watching = rules.filter(|rule| items(&rule["verbs"]).any(|verb| verb == "watch"));
        let mut unlisted: BTreeSet<_> =
            watching.flat_map(|rule| items(&rule["resources"])).filter_map(Value::as_str).collect();
        let kinds = Kinds::of::<OfflineAzure>();
        unlisted.retain(|plural| !kinds.watched().any(|kind| kind.plural == *plural));
        assert_eq!(unlisted, ["capacitybuffers"].into());
    }
}
