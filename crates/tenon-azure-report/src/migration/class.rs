//! From an AKSNodeClass to an AzureNodeClass of the same name.

use serde_json::{Value, json};
use tenon_azure::CLASS_KIND;
use tenon_report::input::FieldError;

use super::{Converted, cluster::complete_class, metadata};
use crate::{
    aks::ManagedCluster,
    class::{Class, is_ownership_tag},
};

pub fn convert(old: &Value, cluster: Option<&ManagedCluster>) -> Result<Converted, FieldError> {
    let Class { mut spec, aks_only, .. } = Class::read_aks(old.clone())?;
    let mut findings: Vec<_> =
        aks_only.keys().map(|field| (field.clone(), effect_of_dropping(field).to_owned())).collect();
    spec.tags.retain(|key, _| {
        let is_reserved = is_ownership_tag(key);
        let finding =
            || (format!("spec.tags.{key}"), "dropped: tags with this prefix mark who owns a VM".to_owned());
        findings.extend(is_reserved.then(finding));
        !is_reserved
    });
    findings.extend(complete_class(&mut spec, cluster));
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
