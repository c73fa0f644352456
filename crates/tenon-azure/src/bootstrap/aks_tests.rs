//! What aks-node-controller is told. The names are those of its configuration's protobuf schema.

use serde_json::{Value, json};
use tenon_api::Taint;

use super::tests::{aks, file, rendered_class};

fn config(mut spec: Value) -> Result<Value, String> {
    spec["bootstrap"] = aks("Overlay");
    spec["bootstrap"]["aks"]["clusterDNS"] = "10.2.0.10".into();
    let script = rendered_class(spec, Taint::unregistered(), "pem")?;
    Ok(serde_json::from_str(&file(&script, "/opt/azure/containers/aks-node-controller-config.json")).unwrap())
}

#[test]
fn the_simulated_kubelet_accepts_the_payload() {
    let script = rendered_class(json!({"bootstrap": aks("Overlay")}), Taint::unregistered(), "pem").unwrap();
    tenon_sandbox::kubelet_rules::check_script(&script).unwrap();
}

#[test]
fn gpu_mode_none_makes_it_no_gpu_node() {
    let gpu = |mode| config(json!({"gpu": {"mode": mode}})).unwrap()["gpu_config"].take();
    assert_eq!(gpu("None"), json!({"enable_nvidia": false, "config_gpu_driver": false}));
    assert_eq!(gpu("Driver"), json!({"enable_nvidia": true, "config_gpu_driver": true}));
}

#[test]
fn a_node_tests_its_outbound_route() {
    let command = config(json!({})).unwrap()["outbound_command"].take();
    assert!(command.as_str().is_some_and(|it| it.ends_with(" https://mcr.microsoft.com/v2/")), "{command}");
}

#[test]
fn linux_settings_and_artifact_streaming_are_passed_on() {
    let sysctls = json!({
        "netIPv4TCPKeepaliveIntvl": 30, "netIPv4TCPTwReuse": true, "netIPv4IPLocalPortRange": "2000 40000",
        "vmSwappiness": 0,
    });
    let linux = json!({
        "sysctls": sysctls, "swapFileSize": "2Gi",
        "transparentHugePageEnabled": "never", "transparentHugePageDefrag": "defer+madvise",
    });
    let found = config(json!({"linuxOSConfig": linux, "artifactStreaming": {"enabled": true}})).unwrap();
    let expected = json!({
        "sysctl_config": {
            "net_ipv4_tcpkeepalive_intvl": 30, "net_ipv4_tcp_tw_reuse": true,
            "net_ipv4_ip_local_port_range": "2000 40000", "vm_swappiness": 0,
        },
        "enable_swap_config": true, "swap_file_size": 2048,
        "transparent_hugepage_support": "never", "transparent_defrag": "defer+madvise",
    });
    assert_eq!(found["custom_linux_os_config"], expected);
    assert_eq!(found["enable_artifact_streaming"], true);
    for size in ["0Mi", "1Ki", "9Ei", "99999999999999999999999999Gi"] {
        let error = config(json!({"linuxOSConfig": {"swapFileSize": size}})).unwrap_err();
        assert!(error.starts_with("linuxOSConfig.swapFileSize"), "{size}: {error}");
    }
}

#[test]
fn local_dns_stands_between_pods_and_the_clusters_dns() {
    let local_dns = |mode, cache| {
        let zones = json!([{
            "zone": "cluster.local", "queryLogging": "Error", "protocol": "ForceTCP",
            "forwardDestination": "ClusterCoreDNS", "forwardPolicy": "Sequential", "maxConcurrent": 1000,
            "cacheDuration": cache, "serveStaleDuration": "0s", "serveStale": "Immediate",
        }]);
        config(json!({"localDNS": {"mode": mode, "vnetDNSOverrides": zones, "kubeDNSOverrides": zones}}))
    };
    let on = local_dns("Required", "30m1h").unwrap();
    let zones = json!({"cluster.local": {
        "query_logging": "Error", "protocol": "ForceTCP", "forward_destination": "ClusterCoreDNS",
        "forward_policy": "Sequential", "max_concurrent": 1000, "cache_duration_in_seconds": 5400,
        "serve_stale_duration_in_seconds": 0, "serve_stale": "Immediate",
    }});
    assert_eq!(
        on["local_dns_profile"],
        json!({"enable_local_dns": true, "vnet_dns_overrides": zones, "kube_dns_overrides": zones})
    );
    assert_eq!(on["kubelet_config"]["kubelet_flags"]["--cluster-dns"], "169.254.10.11");
    assert_eq!(on["cluster_config"]["cluster_network_config"]["core_dns_service_ip"], "10.2.0.10");
    for mode in ["Disabled", "Preferred"] {
        assert_eq!(local_dns(mode, "1h"), config(json!({})));
    }
    assert!(local_dns("Required", "999999h").unwrap_err().contains("cacheDuration"));
}
