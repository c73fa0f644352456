//! A class whose nodes are like those of one of the cluster's own pools.

use std::collections::BTreeMap;

use anyhow::bail;
use serde_json::json;
use tenon_api::text;
use tenon_azure::{
    AzureNodeClassSpec, CLASS_KIND,
    class::{TrustedLaunch, predicted_problem},
};

use super::{IDENTITY_VALUES, SCRIPT};
use crate::{aks::ManagedCluster, class::is_ownership_tag};

/// Azure's 50, less those that Tenon keeps for itself.
const MAX_TAGS: usize = 44;

pub fn render(cluster: &ManagedCluster, warnings: &mut Vec<String>) -> anyhow::Result<String> {
    let (pool, mut spec) = (&cluster.agent_pool, AzureNodeClassSpec::of_aks());
    cluster.configure(&mut spec);
    spec.image_family = Some(pool.image_family.unwrap_or_default());
    spec.max_pods = pool.max_pods;
    spec.tags = tags(cluster, warnings);
    if pool.encryption_at_host {
        spec.security.get_or_insert_default().encryption_at_host = Some(true);
    }
    if pool.vtpm || pool.secure_boot {
        let features = TrustedLaunch { vtpm: Some(pool.vtpm), secure_boot: Some(pool.secure_boot) };
        spec.security.get_or_insert_default().trusted_launch = Some(features);
    }
    let mut differs = |how: &str| warnings.push(format!("agentPoolProfiles: unlike {}, {how}", pool.name));
    if pool.image_family.is_none() {
        differs("Tenon's nodes will run Ubuntu: it has no images of that pool's osSku");
    }
    if pool.fips {
        differs("Tenon's nodes will not run a FIPS image, unless you name one in the class's spec.images");
    }
    if !pool.custom_settings.is_empty() {
        let settings = text::list(&pool.custom_settings, 3);
        differs(&format!("Tenon's nodes will not have its {settings}, unless you add the same to the class"));
    }
    if let Some(problem) = predicted_problem(&spec, cluster.kubernetes_version.as_deref()) {
        bail!("a class like the agent pool {} would not be Ready: {problem}", pool.name);
    }

    let mut yaml = "# How Tenon builds this cluster's VMs. docs/node-class.md has every field.\n".to_owned();
    if pool.subnet.is_none() {
        yaml += &format!(
            "# It names no subnet, so it gets the chart's azure.subnetID, which {SCRIPT} writes to {IDENTITY_VALUES}.\n"
        );
    }
    let metadata = json!({"name": "aks"});
    let manifest = json!({"apiVersion": "tenon.dev/v1alpha1", "kind": CLASS_KIND.kind, "metadata": metadata, "spec": spec});
    Ok(yaml + &serde_saphyr::to_string(&manifest)?)
}

/// AKS gives its nodes the cluster's tags, and cost reports and Azure Policy often depend on them.
fn tags(cluster: &ManagedCluster, warnings: &mut Vec<String>) -> BTreeMap<String, String> {
    let (mut kept, mut dropped) = (BTreeMap::new(), Vec::new());
    for (key, value) in &cluster.tags {
        let is_allowed = !key.contains(['<', '>', '%', '&', '\\', '?', '/']) && !is_ownership_tag(key);
        if is_allowed && kept.len() < MAX_TAGS {
            kept.insert(key.clone(), value.clone());
        } else {
            dropped.push(key);
        }
    }
    if !dropped.is_empty() {
        warnings.push(format!("tags: a class cannot hold {}", text::list(dropped, 5)));
    }
    kept
}
