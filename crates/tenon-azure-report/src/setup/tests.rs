use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use tenon_api::NodePool;
use tenon_azure::{labels, offline};

use super::*;
use crate::aks::tests::{SUBSCRIPTION, read, subnet};

fn setup(changes: Value) -> Setup {
    Setup::new(&read(changes).unwrap(), "tenon-system").unwrap()
}

fn yaml(setup: &Setup, name: &str) -> Value {
    serde_saphyr::from_str(&setup.files.iter().find(|file| file.name == name).unwrap().text).unwrap()
}

#[test]
fn the_class_takes_after_the_agent_pool_and_the_clusters_tags() {
    let own = setup(json!({
        "pool.vnetSubnetId": subnet("network", "nodes"),
        "pool.osSku": "AzureLinux",
        "pool.maxPods": 50,
        "pool.enableEncryptionAtHost": true,
        "pool.securityProfile.enableVtpm": true,
        "pool.enableFips": true,
        "pool.kubeletConfig": {"cpuManagerPolicy": "static"},
        "tags": {"CostCenter": "0123", "hidden-link:/a": "b", "karpenter.sh_nodepool": "c"},
    }));
    let mut spec = yaml(&own, CLASS)["spec"].take();
    spec.as_object_mut().unwrap().remove("bootstrap").unwrap();
    let security = json!({"encryptionAtHost": true, "trustedLaunch": {"vtpm": true, "secureBoot": false}});
    let expected = json!({
        "vnetSubnetID": subnet("network", "nodes"), "imageFamily": "AzureLinux", "maxPods": 50, "security": security,
        "tags": {"CostCenter": "0123"},
    });
    assert_eq!(spec, expected);
    let warned: Vec<_> = own.warnings.iter().map(|warning| warning.split_once(':').unwrap().0).collect();
    assert_eq!(warned, ["tags", "agentPoolProfiles", "agentPoolProfiles"]);

    let unsuitable = read(json!({"pool.vnetSubnetId": subnet("network", "nodes_")})).unwrap();
    assert!(Setup::new(&unsuitable, "a").err().unwrap().to_string().contains("network-subnet"));
    let withdrawn = read(json!({"pool.osSku": "AzureLinux", "currentKubernetesVersion": "1.31.9"})).unwrap();
    assert!(Setup::new(&withdrawn, "a").err().unwrap().to_string().contains("V2"));
}

#[test]
fn the_pool_is_limited_and_allows_only_ordinary_sizes() {
    let setup = setup(json!({}));
    let pool: NodePool = serde_json::from_value(yaml(&setup, POOL)).unwrap();
    assert_eq!([pool.problems(), labels::pool_problems(&pool)].concat(), []);
    assert_eq!(yaml(&setup, CLASS)["metadata"]["name"], pool.class().name);
    assert!(pool.spec.limits.len() == 2 && pool.spec.disruption.budgets[0].allowance(100).unwrap() == 1);

    let catalog = offline::catalog(&offline::Settings::default(), "eastus");
    let requirements = &pool.spec.template.spec.requirements;
    let of_sizes = requirements.iter().filter(|requirement| requirement.key != "karpenter.sh/capacity-type");
    let allowed: Vec<_> = catalog
        .instance_types()
        .iter()
        .filter(|size| of_sizes.clone().all(|it| it.allows(size.labels.get(&it.key).map(String::as_str))))
        .map(|size| size.name.as_str())
        .collect();
    assert!(allowed.len() > 30 && allowed.contains(&"Standard_D4ds_v5"), "{allowed:?}");
    for unsafe_size in ["B2s_v2", "NC4as_T4_v3", "D2_v3", "D2ps_v5", "D32s_v5"] {
        let name = format!("Standard_{unsafe_size}");
        assert!(catalog.instance_types().iter().any(|size| size.name == name), "{name}");
        assert!(!allowed.contains(&name.as_str()), "{name}");
    }
}

#[test]
fn only_a_cilium_cluster_gets_the_startup_taint() {
    let taints = |changes| yaml(&setup(changes), POOL)["spec"]["template"]["spec"]["startupTaints"].take();
    assert_eq!(taints(json!({})), json!([{"key": CILIUM_TAINT, "value": "true", "effect": "NoExecute"}]));
    let azure = json!({"networkProfile.networkDataplane": "azure", "networkProfile.networkPolicy": "none"});
    assert_eq!(taints(azure), Value::Null);
}

#[test]
fn the_values_name_the_cloud_and_the_tenant_where_the_file_has_it() {
    let azure = |changes| yaml(&setup(changes), VALUES)["azure"].take();
    for (location, cloud, audience) in [
        ("westeurope", "public", ""),
        ("usgovvirginia", "us-government", "USGov"),
        ("chinanorth3", "china", "China"),
    ] {
        let azure = azure(json!({"location": location}));
        let audience = format!("api://AzureADTokenExchange{audience}");
        assert_eq!(
            [&azure["location"], &azure["cloud"], &azure["tokenAudience"]],
            [location, cloud, &audience]
        );
    }
    assert_eq!(azure(json!({"identity.tenantId": null}))["tenantID"], "11111111-1111-1111-1111-111111111111");
    assert_eq!(azure(json!({"identity.tenantId": null, "oidcIssuerProfile": null})).get("tenantID"), None);
}

#[test]
fn roles_reach_outside_the_node_resource_group_only_for_what_is_there() {
    let roles = |changes| script::roles(&read(changes).unwrap());
    let group = format!("{SUBSCRIPTION}/resourceGroups/tenon-sandbox");
    let always = [
        ("Virtual Machine Contributor", group.clone()),
        ("Network Contributor", group),
        ("Managed Identity Operator", read(json!({})).unwrap().kubelet_identity.resource_id),
    ];
    assert_eq!(roles(json!({})), always);
    assert_eq!(roles(json!({"pool.vnetSubnetId": subnet("TENON-SANDBOX", "nodes")})), always);

    let own = subnet("network", "nodes");
    let (join, read_vnet) =
        (("Network Contributor", own.clone()), ("Reader", own.replace("/subnets/nodes", "")));
    assert_eq!(roles(json!({"pool.vnetSubnetId": own}))[3..], [join.clone(), read_vnet]);
    assert_eq!(
        roles(json!({"pool.vnetSubnetId": own, "networkProfile.networkPluginMode": null}))[3..],
        [join]
    );
    let set =
        format!("{SUBSCRIPTION}/resourceGroups/keys/providers/Microsoft.Compute/diskEncryptionSets/disks");
    assert_eq!(roles(json!({"diskEncryptionSetId": set}))[3..], [("Reader", set)]);
}

#[test]
fn an_edited_file_stops_every_write_unless_overwriting_is_asked_for() {
    let (setup, dir) = (setup(json!({})), TempDir::new().unwrap());
    let (pool, values) = (dir.path().join(POOL), dir.path().join(VALUES));
    setup.write(dir.path(), Existing::Refuse).unwrap();
    setup.write(dir.path(), Existing::Refuse).unwrap();

    fs::write(&pool, "edited").unwrap();
    fs::remove_file(&values).unwrap();
    assert!(setup.write(dir.path(), Existing::Refuse).unwrap_err().to_string().contains(POOL));
    assert!(fs::read(&pool).unwrap() == b"edited" && !values.exists());
    setup.write(dir.path(), Existing::Overwrite).unwrap();
    assert!(fs::read(&pool).unwrap() != b"edited" && values.exists());
}
