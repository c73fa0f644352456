//! What Karpenter takes from its own settings, and Tenon's classes must hold.

use serde_json::Value;
use tenon_api::text;
use tenon_azure::{AzureNodeClassSpec, class::predicted_problem};

use crate::aks::{CILIUM_TAINT, ManagedCluster};

/// Gives the class the cluster's settings. Returns findings, as a field and a message.
pub fn complete_class(
    spec: &mut AzureNodeClassSpec,
    cluster: Option<&ManagedCluster>,
) -> Vec<(String, String)> {
    let Some(cluster) = cluster else {
        let message = "Karpenter takes these from its own settings, and the class is not Ready without them: pass \
                       --cluster with what `az aks show` prints";
        return vec![("spec.bootstrap.aks".to_owned(), message.to_owned())];
    };
    cluster.configure(spec);
    let is_clusters =
        |id: &str| cluster.agent_pool.subnet.as_ref().is_some_and(|it| it.text.eq_ignore_ascii_case(id));
    let about_subnet = match &spec.vnet_subnet_id {
        None => Some(
            "unset, since the file does not name the VNet that AKS manages. The class gets the chart's \
             azure.subnetID, which the script of `tenon setup aks` looks up",
        ),
        Some(id) if !is_clusters(id) => Some(
            "kept. It is not the agent pool's subnet, so grant Tenon's identity its roles on this one too",
        ),
        Some(_) => None,
    };
    let about_subnet = about_subnet.map(|message| ("spec.vnetSubnetID".to_owned(), message.to_owned()));
    let problem = predicted_problem(spec, cluster.kubernetes_version.as_deref())
        .map(|problem| ("spec".to_owned(), format!("the new class will not be Ready: {problem}")));
    let is_lacking = |key: &&String| !spec.tags.keys().any(|own| own.eq_ignore_ascii_case(key));
    let lacking = text::list(cluster.tags.keys().filter(is_lacking), 5);
    let about_tags = (!lacking.is_empty()).then(|| {
        let message =
            format!("AKS gives its own nodes the cluster's tags. Add those that you need: {lacking}");
        ("spec.tags".to_owned(), message)
    });
    about_subnet.into_iter().chain(about_tags).chain(problem).collect()
}

/// A finding for a pool that does not expect the taint which the cluster puts on new nodes.
pub fn check_pool(manifest: &Value, cluster: &ManagedCluster) -> Option<(String, String)> {
    let mut taints = manifest["spec"]["template"]["spec"]["startupTaints"].as_array().into_iter().flatten();
    let lacks_taint = cluster.has_cilium && !taints.any(|taint| taint["key"] == CILIUM_TAINT);
    let message = format!(
        "the cluster runs Cilium: add {CILIUM_TAINT}=true:NoExecute, so that no pod starts before its agent"
    );
    (manifest["kind"] == "NodePool" && lacks_taint)
        .then(|| ("spec.template.spec.startupTaints".to_owned(), message))
}
