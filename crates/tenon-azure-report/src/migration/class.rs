//! From an AKSNodeClass to an AzureNodeClass of the same name.

use serde_json::{Value, json};
use tenon_azure::{CLASS_KIND, class::LocalDnsMode};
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
    if let Some(dns) = spec.local_dns.as_mut().filter(|dns| dns.mode == LocalDnsMode::Preferred) {
        let message = if old["status"]["localDNSState"] == "Enabled" {
            dns.mode = LocalDnsMode::Required;
            "changed to Required: Karpenter has turned LocalDNS on, and with Preferred Tenon would leave it off"
        } else {
            "with Preferred, Tenon leaves LocalDNS off: set Required to turn it on"
        };
        findings.push(("spec.localDNS.mode".to_owned(), message.to_owned()));
    }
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
        _ => "dropped: AzureNodeClass has no such field",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(dns_mode: &str, dns_state: &str) -> (Value, Value, Vec<String>) {
        let zones = json!([{
            "zone": ".", "queryLogging": "Log", "protocol": "PreferUDP", "forwardDestination": "VnetDNS",
            "forwardPolicy": "Random", "maxConcurrent": 9, "cacheDuration": "1h", "serveStaleDuration": "1m",
            "serveStale": "Verify",
        }]);
        let spec = json!({
            "artifactStreaming": {"enabled": true},
            "linuxOSConfig": {"swapFileSize": "1Gi", "sysctls": {"netIPv4TCPTwReuse": true, "fsNrOpen": 9000}},
            "localDNS": {"mode": dns_mode, "vnetDNSOverrides": zones, "kubeDNSOverrides": zones},
        });
        let old = json!({"metadata": {"name": "a"}, "spec": spec, "status": {"localDNSState": dns_state}});
        let Converted { manifest, findings } = convert(&old, None).unwrap();
        let fields =
            findings.into_iter().map(|(field, _)| field).filter(|field| !field.contains("bootstrap"));
        (spec, manifest.unwrap()["spec"].take(), fields.collect())
    }

    #[test]
    fn the_features_of_aks_carry_over() {
        let (old, new, findings) = converted("Required", "Enabled");
        for field in ["artifactStreaming", "linuxOSConfig", "localDNS"] {
            assert_eq!(new[field], old[field]);
        }
        assert_eq!(findings, [""; 0]);
    }

    #[test]
    fn preferred_local_dns_stays_as_karpenter_decided() {
        for (state, mode) in [("Enabled", "Required"), ("Disabled", "Preferred")] {
            let (_, new, findings) = converted("Preferred", state);
            assert_eq!(new["localDNS"]["mode"], mode);
            assert_eq!(findings, ["spec.localDNS.mode"]);
        }
    }
}
