//! The checks of a class that need neither Azure nor the cluster, for commands that judge a file.

use super::{AzureNodeClassSpec, Resolver, System, Version};
use crate::bootstrap::AksCluster;

/// Why the controller would find the class not Ready. `None` does not show that its subnet and images exist.
pub fn predicted_problem(spec: &AzureNodeClassSpec, control_plane: Option<&str>) -> Option<String> {
    // The controller's flags are not known here, so they count as set.
    let invalid = Resolver::validate(spec, true).err();
    let version =
        control_plane.and_then(Version::parse).map(|it| it.for_nodes(spec.kubernetes_version.as_deref()));
    let unsuitable_version = || match version? {
        Err(skewed) => Some(skewed.message),
        Ok(version) => (spec.images.is_empty() && System::of(spec, Some(version)) == System::AzureLinux2)
            .then(|| System::AZURE_LINUX_2_WITHDRAWN.to_owned()),
    };
    let unsuitable_subnet = || {
        let cluster = AksCluster { subnet_id: spec.vnet_subnet_id.clone()?, ..AksCluster::default() };
        cluster.check_labels(spec).err()
    };
    invalid.map(|failure| failure.message).or_else(unsuitable_version).or_else(unsuitable_subnet)
}
