//! From an AKSNodeClass to an AzureNodeClass of the same name.

use serde_json::{Value, json};
use tenon_azure::CLASS_KIND;
use tenon_report::input::FieldError;

use super::{Converted, metadata};
use crate::class::Class;

const OWNERSHIP_TAGS: [&str; 3] = ["tenon.dev_", "karpenter.sh_", "karpenter.azure.com_"];

pub fn convert(old: &Value) -> Result<Converted, FieldError> {
    let Class { mut spec, aks_only, .. } = Class::read_aks(old.clone())?;
    let mut findings: Vec<_> =
        aks_only.keys().map(|field| (field.clone(), effect_of_dropping(field).to_owned())).collect();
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

fn effect_of_dropping(field: &str) -> &'static str {
    match field {
        "spec.fipsMode" => "dropped: new nodes will not run a FIPS image unless you name one in spec.images",
        "spec.artifactStreaming" => "dropped: new nodes will pull whole images",
        "spec.localDNS" => "dropped: new nodes will send every query to the cluster's DNS service",
        "spec.linuxOSConfig" => {
            "dropped: new nodes will keep the image's sysctl, swap and huge page settings"
        }
        _ => "dropped: AzureNodeClass has no such field",
    }
}
