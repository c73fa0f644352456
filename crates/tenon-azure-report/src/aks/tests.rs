//! `cluster.json` has the shape that `az aks show` prints, with the sandbox's IDs.

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::*;

pub const CLUSTER: &str = include_str!("cluster.json");
pub const SUBSCRIPTION: &str = "/subscriptions/00000000-0000-0000-0000-000000000000";

pub fn subnet(group: &str, name: &str) -> String {
    format!(
        "{SUBSCRIPTION}/resourceGroups/{group}/providers/Microsoft.Network/virtualNetworks/v/subnets/{name}"
    )
}

/// The fixture with other values. The keys of `changes` are paths with dots, where `pool` is the first agent pool.
pub fn changed(changes: Value) -> Value {
    let mut cluster: Value = serde_json::from_str(CLUSTER).unwrap();
    for (path, value) in changes.as_object().unwrap() {
        let field = path.split('.').fold(&mut cluster, |object, key| match key {
            "pool" => &mut object["agentPoolProfiles"][0],
            key => &mut object[key],
        });
        *field = value.clone();
    }
    cluster
}

/// The file is called `FILE` in an error.
pub fn read_bytes(bytes: impl AsRef<[u8]>, pool: Option<&str>) -> Result<ManagedCluster, String> {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    ManagedCluster::read(file.path(), pool, AutoProvisioning::Refuse)
        .map_err(|error| error.to_string().replace(file.path().to_str().unwrap(), "FILE"))
}

pub fn read(changes: Value) -> Result<ManagedCluster, String> {
    read_bytes(format!("{:#}", changed(changes)), None)
}

fn class(changes: Value) -> Value {
    let mut spec = AzureNodeClassSpec::of_aks();
    read(changes).unwrap().configure(&mut spec);
    json!(spec)
}

#[test]
fn every_way_to_print_and_save_a_cluster_reads_the_same() {
    let cli = changed(json!({"pool.vnetSubnetId": subnet("network", "nodes"), "tags": {"Team": "yes"}}));
    let text = format!("{cli:#}");
    let mut properties = cli.clone();
    input::normalize(&mut properties);
    let mut arm = json!({});
    for key in ["id", "name", "location", "identity", "sku", "tags", "type"] {
        arm[key] = properties.as_object_mut().unwrap().remove(key).unwrap();
    }
    arm["properties"] = properties;
    let respelt =
        [("vnetSubnetId", "vnetSubnetID"), ("dnsServiceIp", "dnsServiceIP"), ("issuerUrl", "issuerURL")];
    let arm = respelt.iter().fold(arm.to_string(), |text, (cli, arm)| text.replace(cli, arm));
    let powershell = format!("\u{feff}{}", text.replace('\n', "\r\n"));

    let expected = read_bytes(&text, None).unwrap();
    for bytes in [
        arm.into_bytes(),
        serde_saphyr::to_string(&cli).unwrap().into_bytes(),
        powershell.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        powershell.into_bytes(),
        text.replace("\"eastus\"", "\"East US\"").replace("\"overlay\"", "\"Overlay\"").into_bytes(),
        json!([cli]).to_string().into_bytes(),
    ] {
        assert_eq!(read_bytes(bytes, None).as_ref(), Ok(&expected));
    }
}

#[test]
fn a_file_that_is_not_one_whole_cluster_is_refused_at_its_line() {
    let line_of = |key: &str| 1 + CLUSTER.lines().position(|line| line.contains(key)).unwrap();
    let dns = format!("FILE:{}: networkProfile.dnsServiceIp: \"ten\"", line_of("dnsServiceIp"));
    let table = "Name  Location  ResourceGroup\n----  --------  -------------\nshop  eastus    clusters\n";
    for (text, start) in [
        (String::new(), "FILE: is empty"),
        ("[]".into(), "FILE: is empty"),
        (table.into(), "FILE:1: has no nodeResourceGroup"),
        ("apiVersion: v1\nkind: Config\n".into(), "FILE:1: has no nodeResourceGroup"),
        (CLUSTER.repeat(2), &format!("FILE:{}: a second cluster", CLUSTER.lines().count() + 1)),
        (CLUSTER.replace("10.96.0.10", "ten"), &dns),
    ] {
        let error = read_bytes(text, None).unwrap_err();
        assert!(error.starts_with(start), "{start}: {error}");
    }
    for (path, value, field) in [
        ("fqdn", json!(null), "fqdn"),
        ("fqdn", json!("a b"), "fqdn"),
        ("id", json!("/subscriptions/x"), "id"),
        ("identityProfile", json!(null), "identityProfile.kubeletidentity.resourceId"),
        ("name", json!("@secret.txt"), "name"),
        ("nodeResourceGroup", json!("a\nb"), "nodeResourceGroup"),
        ("nodeProvisioningProfile", json!("Auto"), "nodeProvisioningProfile"),
        ("networkProfile.networkPluginMode", json!("novel"), "networkProfile.networkPluginMode"),
        ("agentPoolProfiles", json!([]), "agentPoolProfiles"),
        // As YAML reads a bare `n` or `1e3`.
        ("name", json!(false), "name"),
        ("tags", json!({"order": 1e3}), "tags.order"),
        ("pool.enableFips", json!("on"), "agentPoolProfiles[0].enableFips"),
        ("pool.maxPods", json!(1000), "agentPoolProfiles[0].maxPods"),
        ("pool.vnetSubnetId", json!(subnet("g", "a/b")), "agentPoolProfiles[0].vnetSubnetId"),
    ] {
        let error = read(json!({path: value})).unwrap_err();
        assert_eq!(error.split(": ").nth(1), Some(field), "{error}");
    }
}

#[test]
fn each_network_gives_the_class_its_settings() {
    for (plugin, mode, dataplane, expected) in [
        ("azure", Some("overlay"), Some("cilium"), ["Overlay", "Cilium"]),
        ("azure", Some("overlay"), Some("azure"), ["Overlay", "Azure"]),
        ("azure", None, Some("cilium"), ["NodeSubnet", "Cilium"]),
        ("azure", None, None, ["NodeSubnet", "Azure"]),
        ("none", None, None, ["None", "Azure"]),
    ] {
        let network = json!({
            "networkPlugin": plugin, "networkPluginMode": mode, "networkDataplane": dataplane, "dnsServiceIp": "10.2.0.10",
        });
        let aks = &class(json!({"networkProfile": network}))["bootstrap"]["aks"];
        assert_eq!([&aks["networkPlugin"], &aks["networkDataplane"]], expected);
        assert_eq!(aks["clusterDNS"], "10.2.0.10");
    }
}

#[test]
fn the_class_encrypts_os_disks_with_the_clusters_key() {
    let set = format!("{SUBSCRIPTION}/resourceGroups/keys/providers/Microsoft.Compute/diskEncryptionSets/a");
    assert_eq!(class(json!({"diskEncryptionSetId": set}))["diskEncryptionSetID"], set);
    assert_eq!(class(json!({})).get("diskEncryptionSetID"), None);
}

#[test]
fn nodes_of_a_private_cluster_use_the_name_that_resolves() {
    for (is_private, zone, public_name, expected) in [
        (true, "system", Some("public"), "private:443"),
        (true, "system", None, "private:443"),
        (true, "None", Some("public"), "public:443"),
        (false, "system", Some("public"), "public:443"),
    ] {
        let access = json!({"enablePrivateCluster": is_private, "privateDnsZone": zone});
        let class =
            class(json!({"apiServerAccessProfile": access, "fqdn": public_name, "privateFqdn": "private"}));
        assert_eq!(class["bootstrap"]["apiServerEndpoint"], expected);
    }
}

#[test]
fn the_system_pool_gives_the_subnet_unless_another_is_named() {
    let pool = |name: &str, mode: &str, os: &str| json!({"name": name, "mode": mode, "osType": os, "vnetSubnetId": subnet("network", name)});
    let pools =
        [pool("win", "User", "Windows"), pool("apps", "User", "Linux"), pool("system", "System", "Linux")];
    let text = changed(json!({"agentPoolProfiles": pools})).to_string();
    let chosen = |name| read_bytes(&text, name).map(|cluster| cluster.agent_pool.subnet.unwrap().text);
    assert_eq!(chosen(None), Ok(subnet("network", "system")));
    assert_eq!(chosen(Some("apps")), Ok(subnet("network", "apps")));
    assert!(chosen(Some("win")).unwrap_err().ends_with("apps, system"));
}

#[test]
fn a_refusal_names_every_setting_that_causes_it() {
    let refused = |changes| {
        let error = read(changes).unwrap_err();
        error.lines().skip(1).map(|line| line.trim().split_once(':').unwrap().0).collect::<Vec<_>>().join(" ")
    };
    let settings = [
        ("nodeProvisioningProfile.mode", "Auto"),
        ("nodeResourceGroupProfile.restrictionLevel", "ReadOnly"),
        ("networkProfile.networkPlugin", "kubenet"),
        ("networkProfile.loadBalancerSku", "Basic"),
        ("httpProxyConfig.httpProxy", "http://proxy.example.com"),
        ("httpProxyConfig.httpsProxy", "https://proxy.example.com"),
        ("bootstrapProfile.artifactSource", "Cache"),
        ("extendedLocation.name", "losangeles"),
        ("currentKubernetesVersion", "1.29.15"),
        ("servicePrincipalProfile.clientId", "88888888-8888-8888-8888-888888888888"),
    ];
    for (path, value) in settings {
        assert_eq!(refused(json!({path: value})), path);
    }
    let mut all: Value = settings.into_iter().collect();
    assert_eq!(refused(all.clone()), settings.map(|(path, _)| path).join(" "));
    all["sku.name"] = json!("Automatic");
    assert_eq!(refused(all), "sku.name");
    assert_eq!(
        refused(json!({"pool.podSubnetId": subnet("network", "pods")})),
        "agentPoolProfiles[0].podSubnetId"
    );
    assert_eq!(
        refused(json!({"networkProfile.ipFamilies": ["IPv4", "IPv6"]})),
        "networkProfile.ipFamilies[1]"
    );
    read(json!({"nodeResourceGroupProfile.restrictionLevel": "Unrestricted", "httpProxyConfig": {}}))
        .unwrap();
}

#[test]
fn a_warning_names_its_setting() {
    assert_eq!(read(json!({})).unwrap().warnings, []);
    for (path, value) in [
        ("networkProfile.networkPlugin", json!("none")),
        ("networkProfile.networkPolicy", json!("calico")),
        ("networkProfile.outboundType", json!("userDefinedRouting")),
        ("securityProfile.customCaTrustCertificates", json!(["cGVt"])),
        ("enableRbac", json!(false)),
        ("location", json!("chinanorth3")),
        ("agentPoolProfiles", json!([{"name": "apps", "enableAutoScaling": true}])),
    ] {
        let cluster = read(json!({path: value})).unwrap();
        assert_eq!(cluster.warnings.iter().map(FieldError::field_name).collect::<Vec<_>>(), [path]);
    }
}
