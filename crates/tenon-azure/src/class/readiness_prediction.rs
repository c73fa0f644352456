//! The checks of a class that need neither Azure nor the cluster, for commands that judge a file.

use super::{AzureNodeClassSpec, Resolver, Version};
use crate::bootstrap::AksCluster;

/// Why the controller would find the class not Ready. `None` does not show that its subnet and images exist.
pub fn predicted_problem(spec: &AzureNodeClassSpec, control_plane: Option<&str>) -> Option<String> {
    // The controller's flags are not known here, so they count as set.
    let invalid = Resolver::validate(spec, true).err();
    let skewed = || Version::parse(control_plane?)?.for_nodes(spec.kubernetes_version.as_deref()).err();
    let unsuitable_subnet = || {
        let cluster = AksCluster { subnet_id: spec.vnet_subnet_id.clone()?, ..AksCluster::default() };
        cluster.check_labels(spec).err()
    };
    invalid.or_else(skewed).map(|failure| failure.message).or_else(unsuitable_subnet)
}
