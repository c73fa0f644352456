//! From an AKSNodeClass to an AzureNodeClass of the same name.

use serde_json::{Value, json};
use tenon_azure::{AzureNodeClassSpec, CLASS_KIND};

use super::{Converted, metadata};
use crate::input::{Fault, parse};

/// The fields that mean the same in both kinds.
const SHARED: [&str; 8] =
    ["gpu", "imageFamily", "kubelet", "maxPods", "osDiskSizeGB", "security", "tags", "vnetSubnetID"];
const OWNERSHIP_TAGS: [&str; 3] = ["tenon.dev_", "karpenter.sh_", "karpenter.azure.com_"];

pub fn convert(old: &Value) -> Result<Converted, Fault> {
    let mut findings = Vec::new();
    let mut shared = json!({"bootstrap": {"mode": "AKS"}});
    for (field, value) in old["spec"].as_object().into_iter().flatten() {
        if SHARED.contains(&field.as_str()) {
            shared[field] = value.clone();
        } else if !is_off(value) {
            findings.push((format!("spec.{field}"), loss(field).to_owned()));
        }
    }
    let mut unknown = Vec::new();
    let mut spec: AzureNodeClassSpec = parse(shared, &mut unknown).map_err(|fault| fault.under("spec"))?;
    findings.extend(unknown.into_iter().map(|fault| (fault.under("spec").field_name(), loss("").to_owned())));
    spec.tags.retain(|key, _| {
        let is_reserved = OWNERSHIP_TAGS.iter().any(|prefix| key.to_lowercase().starts_with(prefix));
        let finding =
            || (format!("spec.tags.{key}"), "dropped: tags with this prefix mark who owns a VM".to_owned());
        findings.extend(is_reserved.then(finding));
        !is_reserved
    });
    findings.push((
        "spec.bootstrap.aks".to_owned(),
        "Karpenter takes these from its own settings: add kubeletIdentity, without which the class is not Ready, and \
         networkPlugin, networkDataplane and clusterDNS unless they are Overlay, Azure and 10.0.0.10"
            .to_owned(),
    ));
    let manifest = json!({
        "apiVersion": "tenon.dev/v1alpha1",
        "kind": CLASS_KIND.kind,
        "metadata": metadata(old, old["metadata"]["name"].as_str().unwrap_or_default()),
        "spec": spec,
    });
    Ok(Converted { manifest: Some(manifest), findings })
}

/// Nothing is lost by dropping a feature that is turned off.
fn is_off(value: &Value) -> bool {
    value.is_null() || *value == "Disabled" || *value == json!({}) || *value == json!({"enabled": false})
}

fn loss(field: &str) -> &'static str {
    match field {
        "fipsMode" => "dropped: new nodes will not run a FIPS image unless you name one in spec.images",
        "artifactStreaming" => "dropped: new nodes will pull whole images",
        "localDNS" => "dropped: new nodes will send every query to the cluster's DNS service",
        "linuxOSConfig" => "dropped: new nodes will keep the image's sysctl, swap and huge page settings",
        _ => "dropped: AzureNodeClass has no such field",
    }
}
