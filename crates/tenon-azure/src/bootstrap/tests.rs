use std::process::Command;

use serde_json::{Value, json};
use tenon_api::Effect;

use super::*;

const AWKWARD: &str = "a'b\"c $(touch made) `touch made`\n{{ token }}";

pub(super) fn rendered(bootstrap: Value, taint: Taint) -> Result<String, String> {
    rendered_class(json!({"bootstrap": bootstrap}), taint, "pem")
}

pub(super) fn rendered_class(spec: Value, taint: Taint, ca_pem: &str) -> Result<String, String> {
    let class = serde_json::from_value(spec).unwrap();
    let labels = [
        ("team", "yes"),
        ("awkward", AWKWARD),
        ("node-role.kubernetes.io/worker", ""),
        ("notkubernetes.io/fine", "1"),
        ("node.kubernetes.io/instance-type", "Standard_D2s_v5"),
    ];
    let aks = AksCluster {
        tenant_id: "tenant".into(),
        subscription_id: "s".into(),
        resource_group: "MC_g".into(),
        location: "eastus".into(),
        subnet_id:
            "/subscriptions/s/resourceGroups/net/providers/Microsoft.Network/virtualNetworks/v/subnets/n"
                .into(),
        vnet_guid: "guid".into(),
        security_group_id:
            "/subscriptions/s/resourceGroups/g/providers/p/networkSecurityGroups/aks-agentpool-1-nsg".into(),
    };
    let join = Join {
        class: &class,
        node_name: "tenon-a",
        provider_id: "azure:///a",
        vm_size: "Standard_D2s_v5",
        kubernetes_version: "1.34.1",
        nvidia_gpu: true,
        labels: &labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        taints: &[taint],
        kubelet_flags: [("max-pods", "30".into())].into(),
        api_server: &ApiServer {
            endpoint: "api.example:443".into(),
            ca_pem: ca_pem.into(),
            ca_pins: vec!["sha256:00".into()],
        },
        token: &"abcdef.0123456789abcdef".into(),
        aks: Some(&aks),
        secrets: &[("password".into(), AWKWARD.into())].into(),
    };
    render(&join).map(|script| script.secret().to_owned())
}

pub(super) fn file(script: &str, path: &str) -> String {
    let line = script.lines().find(|line| line.ends_with(&format!("| base64 -d > {path}"))).unwrap();
    String::from_utf8(BASE64_STANDARD.decode(line.split('\'').nth(1).unwrap()).unwrap()).unwrap()
}

/// Runs a script in an empty folder, which it must leave empty.
fn shell(flags: &str, script: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    let output = Command::new("sh").args([flags, script]).current_dir(&dir).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 0);
    String::from_utf8(output.stdout).unwrap()
}

pub(super) fn aks(plugin: &str) -> Value {
    json!({"mode": "AKS", "aks": {"kubeletIdentity": {"resourceID": "id", "clientID": "client"}, "networkPlugin": plugin}})
}

/// The bootstrap of a class in config/examples.
pub(super) fn example(name: &str) -> Value {
    let path = format!("{}/../../config/examples/{name}-class.yaml", env!("CARGO_MANIFEST_DIR"));
    serde_saphyr::from_str::<Value>(&std::fs::read_to_string(path).unwrap()).unwrap()["spec"]["bootstrap"]
        .take()
}

fn custom(template: &str) -> Value {
    json!({"mode": "Custom", "custom": {"template": template}})
}

#[test]
fn a_kubelet_gets_only_the_labels_that_it_may_set() {
    let script =
        rendered(json!({"mode": "Kubeadm", "kubeadm": {"preJoin": AWKWARD}}), Taint::unregistered()).unwrap();
    shell("-nc", &script);
    assert_eq!(file(&script, "/etc/tenon/pre-join.sh"), AWKWARD);
    assert!(script.contains("KUBERNETES_VERSION='1.34.1' INSTALL_GPU_DRIVER=true bash"));
    let join: Value = serde_json::from_str(&file(&script, "/etc/tenon/join.yaml")).unwrap();
    let labels = "karpenter.sh/do-not-sync-taints=true,node.kubernetes.io/instance-type=Standard_D2s_v5,\
                  notkubernetes.io/fine=1,team=yes";
    assert_eq!(
        join["nodeRegistration"]["kubeletExtraArgs"][1],
        json!({"name": "node-labels", "value": labels})
    );
}

#[test]
fn a_taint_that_is_not_plain_text_is_refused_in_every_mode() {
    for bootstrap in [json!({"mode": "Kubeadm"}), aks("Overlay"), custom("x")] {
        let error = rendered(bootstrap, Taint::new("key", AWKWARD, Effect::NoSchedule)).unwrap_err();
        assert!(error.starts_with("the taint"), "{error}");
    }
}

#[test]
fn aks_is_told_its_network() {
    let config = |plugin| -> Value {
        let script = rendered(aks(plugin), Taint::unregistered()).unwrap();
        shell("-nc", &script);
        serde_json::from_str(&file(&script, "/opt/azure/containers/aks-node-controller-config.json")).unwrap()
    };
    let overlay = config("Overlay");
    assert_eq!(overlay["network_config"]["network_plugin"], "NETWORK_PLUGIN_NONE");
    assert_eq!(config("NodeSubnet")["network_config"]["network_plugin"], "NETWORK_PLUGIN_AZURE");
    assert_eq!(overlay["api_server_config"]["api_server_name"], "api.example");
    for (section, key, file) in [
        ("network_config", "cni_plugins_url", "/cni-plugins-linux-amd64-v"),
        ("network_config", "vnet_cni_plugins_url", "/azure-vnet-cni-linux-amd64-v"),
        (
            "kube_binary_config",
            "linux_credential_provider_url",
            "/azure-acr-credential-provider-linux-amd64-v",
        ),
    ] {
        assert!(overlay[section][key].as_str().unwrap().contains(file), "{key}");
    }
    let network = json!({
        "vnet_name": "v", "vnet_resource_group": "net", "subnet": "n", "core_dns_service_ip": "10.0.0.10",
        "security_group_name": "aks-agentpool-1-nsg", "route_table": "aks-agentpool-1-routetable",
    });
    assert_eq!(overlay["cluster_config"]["cluster_network_config"], network);
    assert_eq!(
        overlay["kubelet_config"]["kubelet_flags"]["--register-with-taints"],
        "karpenter.sh/unregistered:NoExecute"
    );
}

#[test]
fn a_templates_filters_keep_text_as_text() {
    let render = |template| rendered(custom(template), Taint::unregistered()).unwrap();
    assert_eq!(shell("-c", &render("printf %s {{ secrets.password | quote }}")), AWKWARD);
    assert_eq!(shell("-c", &render("echo '{{ secrets.password | base64 }}' | base64 -d")), AWKWARD);
    let yaml: Value = serde_saphyr::from_str(&render("key: {{ secrets.password | tojson }}\n")).unwrap();
    assert_eq!(yaml["key"], AWKWARD);
}

#[test]
fn a_mistake_in_a_template_shows_before_any_launch() {
    let problem =
        |bootstrap| rehearse(&serde_json::from_value(json!({"bootstrap": bootstrap})).unwrap()).err();
    assert_eq!(problem(custom("{{ token }}")), None);
    assert!(problem(custom("\n{{ tokn }}")).unwrap().contains("template:2"));
    assert!(problem(custom("{% for %}")).unwrap().contains("syntax error"));
    for endless in [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% set s = namespace(t='a') %}{% for _ in range(60) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
    ] {
        assert!(problem(custom(endless)).unwrap().contains("loops too long"), "{endless}");
    }
    let long =
        json!({"mode": "Custom", "custom": {"template": "{{ token * 3000 }}", "delivery": "CustomData"}});
    assert!(problem(long).unwrap().contains("at most 65535"));
}

#[test]
fn a_kubelet_that_is_given_its_taints_says_that_they_need_no_syncing() {
    let render = |bootstrap| rendered(bootstrap, Taint::unregistered()).unwrap();
    let says_so = |text: String| text.contains(tenon_api::names::label::DO_NOT_SYNC_TAINTS);
    assert!(says_so(file(&render(aks("Overlay")), "/opt/azure/containers/aks-node-controller-config.json")));
    assert!(says_so(file(&render(example("k3s")), "/etc/rancher/k3s/config.yaml")));
    assert!(!says_so(render(custom("{{ labels }}"))), "registration is this node's only source of taints");
}

#[test]
fn the_k3s_token_pins_a_lone_certificate_as_text_and_a_bundle_by_its_root() {
    use rcgen::{CertificateParams, CertifiedIssuer, DnType, KeyPair};
    let params = |name: &str| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let key = || KeyPair::generate().unwrap();
    let other = CertifiedIssuer::self_signed(params("other root"), key()).unwrap();
    let root = CertifiedIssuer::self_signed(params("root"), key()).unwrap();
    let middle = CertifiedIssuer::signed_by(params("intermediate"), key(), &root).unwrap();
    let server = CertifiedIssuer::signed_by(params("server CA"), key(), &middle).unwrap();
    let bundle = [server.pem(), root.pem(), middle.pem(), other.pem()].concat();
    for (ca, hashed) in [(root.pem(), root.pem().into_bytes()), (bundle, root.der().to_vec())] {
        let script =
            rendered_class(json!({"bootstrap": example("k3s")}), Taint::unregistered(), &ca).unwrap();
        let config: Value = serde_json::from_str(&file(&script, "/etc/rancher/k3s/config.yaml")).unwrap();
        assert_eq!(config["token"], format!("K10{}::abcdef.0123456789abcdef", crate::sha256_hex(&hashed)));
    }
}
