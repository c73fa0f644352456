use base64::prelude::*;
use serde_json::{Value, json};

use super::payload::{Payload, Trust};
use crate::script::{AKS_CONFIG, K3S_CONFIG};
use crate::tests::{join_configuration, kubeadm_script, script_writing, with};

const TOKEN: &str = "abcdef.0123456789abcdef";

fn error(script: &str) -> String {
    format!("{:#}", Payload::parse(script).unwrap_err())
}

fn join() -> Value {
    join_configuration("127.0.0.1:6443", TOKEN, "sha256:00")
}

#[test]
fn reads_kubeadm() {
    let payload = Payload::parse(&kubeadm_script(&join())).unwrap();
    assert_eq!((payload.server.as_str(), payload.token.as_str()), ("127.0.0.1:6443", TOKEN));
    assert_eq!(payload.trust, Trust::Pins(vec!["sha256:00".into()]));
    assert_eq!(payload.labels["karpenter.sh/nodepool"], "default");
    assert_eq!(payload.taints[0]["key"], "dedicated");
    assert_eq!(payload.flags["kube-reserved"], "cpu=100m,memory=1Gi");
}

#[test]
fn refuses_labels_that_a_kubelet_may_not_set() {
    let labelled = |label: &str| {
        kubeadm_script(&with(
            join(),
            "/nodeRegistration/kubeletExtraArgs/0/value",
            json!(format!("{label}=x")),
        ))
    };
    for label in ["node-role.kubernetes.io/worker", "node-restriction.kubernetes.io/a", "k8s.io/a"] {
        assert!(error(&labelled(label)).ends_with(label));
    }
    for label in ["node.kubernetes.io/a", "topology.kubernetes.io/zone", "notkubernetes.io/a"] {
        assert_eq!(Payload::parse(&labelled(label)).unwrap().labels[label], "x");
    }
}

#[test]
fn names_what_is_wrong_with_a_script() {
    assert!(error("#!/bin/sh\ntrue").contains("writes none of"));
    assert!(error(&kubeadm_script(&join()).replace("echo", "# echo")).contains("writes none of"));
    let changed = |pointer, value| error(&kubeadm_script(&with(join(), pointer, value)));
    assert!(changed("/discovery/bootstrapToken/token", json!("short")).contains("not a bootstrap token"));
    assert!(changed("/discovery", Value::Null).contains("apiServerEndpoint is missing"));
    assert!(changed("/nodeRegistration/kubeletExtraArgs", json!({"a": "b"})).contains("not a list"));
}

#[test]
fn reads_aks_only_if_the_script_starts_the_node_controller() {
    let config = json!({
        "version": "v1",
        "kubernetes_version": "1.33.2",
        "kubernetes_ca_cert": BASE64_STANDARD.encode("PEM"),
        "api_server_config": {"api_server_name": "localhost"},
        "bootstrapping_config": {"tls_bootstrapping_token": TOKEN},
        "kube_binary_config": {"pod_infra_container_image_url": "pause"},
        "auth_config": {"subscription_id": "s"},
        "cluster_config": {
            "resource_group": "g",
            "location": "eastus",
            "cluster_network_config": {"vnet_name": "nodes", "route_table": "t"},
        },
        "kubelet_config": {
            "kubelet_node_labels": {"team": "a"},
            "kubelet_flags": {"--register-with-taints": "a=b:NoSchedule,c:NoExecute", "--max-pods": "250"},
        },
    });
    assert!(error(&script_writing(AKS_CONFIG, &config)).contains("nothing starts"));
    let started =
        |config: &Value| script_writing(AKS_CONFIG, config) + "systemctl start aks-node-controller.service";
    let payload = Payload::parse(&started(&config)).unwrap();
    assert_eq!(payload.trust, Trust::Certificate("PEM".into()));
    assert_eq!(payload.version.as_deref(), Some("v1.33.2"));
    assert_eq!((payload.labels["team"].as_str(), payload.flags["max-pods"].as_str()), ("a", "250"));
    assert_eq!(payload.taints[1], json!({"key": "c", "value": "", "effect": "NoExecute"}));
    assert!(error(&started(&with(config.clone(), "/auth_config", Value::Null))).contains("subscription_id"));
    assert!(error(&started(&with(config.clone(), "/kube_binary_config", Value::Null))).contains("pod_infra"));
}

#[test]
fn reads_k3s() {
    let config = json!({
        "server": "https://127.0.0.1:6443",
        "token": format!("K10abc::{TOKEN}"),
        "node-name": "edge-1",
        "node-label": ["team=a"],
        "node-taint": "a=b:NoSchedule",
        "kubelet-arg": ["provider-id=azure:///a=b"],
    });
    let payload = Payload::parse(&script_writing(K3S_CONFIG, &config)).unwrap();
    assert_eq!((payload.token.as_str(), &payload.trust), (TOKEN, &Trust::Digest(Some("abc".into()))));
    assert_eq!(payload.node_name.as_deref(), Some("edge-1"));
    assert_eq!((payload.labels.len(), payload.taints.len()), (1, 1));
    assert_eq!(payload.flags["provider-id"], "azure:///a=b");
}
