//! What of a class a node was built from, to tell later whether and how the class has changed.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{AzureNodeClassSpec, Delivery, GpuMode, NetworkDataplane, NetworkPlugin, OsDiskType};

/// Raised whenever an unchanged class would hash differently. Hashes of two versions never compare.
pub const HASH_VERSION: &str = "v1";

/// Fields that apply in place, or that drift through what they resolve to.
const UNHASHED: [&str; 8] = [
    "capacityReservation",
    "devices",
    "tags",
    "images",
    "imageFamily",
    "imagePolicy",
    "imageVersion",
    "kubernetesVersion",
];
/// Scripts, which are long and may hold secrets.
const OPAQUE: [&str; 2] = ["bootstrap.kubeadm.preJoin", "bootstrap.custom.template"];

/// The fields that differ from their defaults, by path. A field added in a later release is absent
/// until someone sets it, and so drifts nothing.
#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Fingerprint(BTreeMap<String, String>);

impl Fingerprint {
    pub fn of(spec: &AzureNodeClassSpec) -> Self {
        let mut fields = BTreeMap::new();
        if let Ok(Value::Object(mut object)) = serde_json::to_value(spec) {
            object.retain(|name, _| !UNHASHED.contains(&name.as_str()));
            if spec.active_local_dns().is_none() {
                object.remove("localDNS");
            }
            object.iter().for_each(|(name, value)| flatten(name.clone(), value, &mut fields));
        }
        for (path, default) in defaults(spec) {
            if fields.get(path) == Some(&default) {
                fields.remove(path);
            }
        }
        Self(fields)
    }

    pub fn hash(&self) -> String {
        digest(&self.to_json())
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.0).unwrap_or_default()
    }

    /// `osDiskSizeGB: default → 256`, for each field that differs.
    pub fn changes_to(&self, now: &Self) -> Vec<String> {
        let shown = |side: &Self, path: &str| side.0.get(path).cloned().unwrap_or_else(|| "default".into());
        let paths: BTreeSet<_> = self.0.keys().chain(now.0.keys()).collect();
        let changed = paths.into_iter().filter(|path| self.0.get(*path) != now.0.get(*path));
        changed.map(|path| format!("{path}: {} → {}", shown(self, path), shown(now, path))).collect()
    }
}

fn defaults(spec: &AzureNodeClassSpec) -> [(&'static str, String); 16] {
    let unset = AzureNodeClassSpec { bootstrap: spec.bootstrap.clone(), ..AzureNodeClassSpec::default() };
    [
        ("osDiskSizeGB", unset.os_disk_gib().to_string()),
        ("maxPods", unset.pods_per_node().to_string()),
        ("osDiskType", format!("{:?}", OsDiskType::Auto)),
        ("gpu.mode", format!("{:?}", GpuMode::Driver)),
        ("bootstrap.aks.networkPlugin", format!("{:?}", NetworkPlugin::Overlay)),
        ("bootstrap.aks.networkDataplane", format!("{:?}", NetworkDataplane::Azure)),
        ("bootstrap.aks.clusterDNS", super::DEFAULT_CLUSTER_DNS.into()),
        ("bootstrap.custom.delivery", format!("{:?}", Delivery::Extension)),
        ("bootstrap.kubeadm.externalCloudProvider", false.to_string()),
        ("artifactStreaming.enabled", false.to_string()),
        ("bootDiagnostics", false.to_string()),
        ("enableIPForwarding", false.to_string()),
        ("ultraSSDEnabled", false.to_string()),
        ("security.encryptionAtHost", false.to_string()),
        ("security.trustedLaunch.vtpm", false.to_string()),
        ("security.trustedLaunch.secureBoot", false.to_string()),
    ]
}

fn flatten(path: String, value: &Value, fields: &mut BTreeMap<String, String>) {
    let text = match value {
        Value::Object(object) => {
            return object.iter().for_each(|(name, value)| flatten(format!("{path}.{name}"), value, fields));
        }
        Value::Array(items) => {
            let items: BTreeSet<_> = items.iter().map(Value::to_string).collect();
            items.into_iter().collect::<Vec<_>>().join(",")
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let opaque = OPAQUE.contains(&path.as_str()) || text.len() > 256;
    fields.insert(path, if opaque { format!("#{}", digest(&text)) } else { text });
}

fn digest(text: &str) -> String {
    crate::sha256_hex(text.as_bytes())[..16].into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fingerprint(mut spec: Value) -> Fingerprint {
        if spec["bootstrap"].is_null() {
            spec["bootstrap"] = json!({"mode": "Kubeadm"});
        }
        Fingerprint::of(&serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn the_hash_of_this_version_never_changes() {
        let fields = fingerprint(json!({"maxPods": 30}));
        assert_eq!(fields.to_json(), r#"{"bootstrap.mode":"Kubeadm","maxPods":"30"}"#);
        assert_eq!((HASH_VERSION, fields.hash().as_str()), ("v1", "ec4b2dfbd86c0e8e"));
    }

    #[test]
    fn defaults_tags_and_images_do_not_count() {
        let spelled_out = fingerprint(json!({
            "osDiskSizeGB": 128, "maxPods": 110, "osDiskType": "Auto", "gpu": {"mode": "Driver"}, "kubelet": {},
            "security": {"encryptionAtHost": false}, "tags": {"team": "a"}, "imageVersion": "1.0.0",
        }));
        assert_eq!(spelled_out.hash(), fingerprint(json!({})).hash());
    }

    #[test]
    fn the_order_of_a_list_does_not_count() {
        assert_eq!(
            fingerprint(json!({"identities": ["a", "b"]})),
            fingerprint(json!({"identities": ["b", "a"]}))
        );
    }

    #[test]
    fn changes_are_named_but_scripts_are_not_shown() {
        let script = |text: &str| json!({"mode": "Kubeadm", "kubeadm": {"preJoin": text}});
        let before = fingerprint(json!({"bootstrap": script("password one")}));
        let after = fingerprint(json!({"bootstrap": script("password two"), "osDiskSizeGB": 256}));
        let changes = before.changes_to(&after);
        assert!(changes[0].starts_with("bootstrap.kubeadm.preJoin: #") && !changes[0].contains("password"));
        assert_eq!(changes[1..], ["osDiskSizeGB: default → 256"]);
    }

    #[test]
    fn a_feature_counts_only_while_it_is_on() {
        let features = |on: bool, dns| {
            fingerprint(json!({
                "enableIPForwarding": on, "bootDiagnostics": on, "artifactStreaming": {"enabled": on},
                "localDNS": {"mode": dns}, "linuxOSConfig": {"sysctls": {"vmSwappiness": on.then_some(0)}},
                "diskEncryptionSetID": on.then_some("keys"),
            }))
        };
        for dns in ["Disabled", "Preferred"] {
            assert_eq!(features(false, dns), fingerprint(json!({})));
        }
        assert_eq!(fingerprint(json!({})).changes_to(&features(true, "Required")).len(), 6);
    }
}
