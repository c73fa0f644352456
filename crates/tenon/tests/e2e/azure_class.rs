//! AzureNodeClass from creation to deletion, and `tenon doctor`.

use serde_json::{Value, json};
use tenon_api::NodeClaim;
use tenon_cloud::{ClassState, Drift, MachineRef};
use tenon_sandbox::{Chaos, Fault, LoggedRequest, Role};

use crate::{
    azure_rig::{GROUP, Rig, example, local_dns},
    harness::{TENON, objects::*, wait_for, wait_until},
};

#[tokio::test]
async fn a_class_is_checked_followed_and_kept() {
    let rig = Rig::start().await;
    the_api_server_refuses_what_cannot_work(&rig);
    conditions_name_what_is_wrong(&rig).await;
    let claim = rig.launch("node", "default").await;
    tags_change_in_place(&rig, &claim).await;
    a_policy_that_undoes_a_tag_is_not_fought_for_ever(&rig).await;
    an_outage_changes_nothing(&rig, &claim).await;
    drift_says_what_changed(&rig, &claim).await;
    doctor_says_how_to_fix_each_failure(&rig).await;
    a_class_outlives_its_claims(&rig, claim).await;
}

fn the_api_server_refuses_what_cannot_work(rig: &Rig) {
    let imageless = example("sandbox", "refused").with("spec", json!({"bootstrap": {"mode": "Kubeadm"}}));
    assert!(String::from_utf8(rig.try_create(&[imageless]).stderr).unwrap().contains("images is required"));
    for (field, value, complaint) in [
        ("tags", json!({"Karpenter.sh_nodepool": "a"}), "reserved"),
        ("tags", json!({r"a\b": "a"}), "a tag's key"),
        ("imageFamily", json!("Ubuntu"), "not both"),
        ("images", json!([]), "spec.images"),
        ("bootstrap.mode", json!("Custom"), "go together"),
        ("osDiskSizeGB", json!(10), "spec.osDiskSizeGB"),
        ("kubelet.imageGCHighThresholdPercent", json!(50), "must be below"),
        ("images", json!([{"id": "Canonical:../other:server"}]), "spec.images[0].id"),
        ("artifactStreaming.enabled", json!(true), "needs bootstrap.mode AKS"),
        ("linuxOSConfig.swapFileSize", json!("1Gi"), "failSwapOn"),
        ("linuxOSConfig.sysctls.vmSwappiness", json!(101), "vmSwappiness"),
        (
            "linuxOSConfig.sysctls",
            json!({"netCoreRmemDefault": 400_000, "netCoreRmemMax": 300_000}),
            "not be above",
        ),
        ("linuxOSConfig.sysctls.netIPv4IPLocalPortRange", json!("80 40000"), "the first port"),
        ("localDNS.mode", json!("Required"), "needs vnetDNSOverrides"),
        ("localDNS", local_dns(&[("a {", "VnetDNS")]), "vnetDNSOverrides[0].zone"),
        ("localDNS", local_dns(&[(".", "VnetDNS")]), "are required"),
        ("localDNS", local_dns(&[(".", "VnetDNS"), (".", "VnetDNS")]), "duplicate"),
        ("localDNS", local_dns(&[("cluster.local", "VnetDNS")]), "cannot go to VnetDNS"),
        ("localDNS", local_dns(&[(".", "ClusterCoreDNS")]), "only zones of cluster.local"),
        ("kubelet.allowedUnsafeSysctls", json!(["a --b"]), "allowedUnsafeSysctls"),
    ] {
        let output = rig.try_create(&[example("sandbox", "refused").with(&format!("spec.{field}"), value)]);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(complaint), "{field}: {message}");
    }
}

async fn conditions_name_what_is_wrong(rig: &Rig) {
    let subnet = format!("{GROUP}/providers/Microsoft.Network/virtualNetworks/nodes/subnets/missing");
    let template = json!({"mode": "Custom", "custom": {"template": "{{ tokn }}"}});
    for (field, value, kind, complaint) in [
        ("vnetSubnetID", json!(subnet), "SubnetsReady", "subnets/missing"),
        ("imageVersion", json!("9.9.9"), "ImagesReady", "has no version 9.9.9"),
        ("kubernetesVersion", json!("1.99.0"), "KubernetesVersionReady", "is ahead of"),
        ("kubelet.kubeReserved", json!({"cpu": "lots"}), "ValidationSucceeded", "kubeReserved.cpu"),
        ("bootstrap", template, "ValidationSucceeded", "undefined"),
    ] {
        rig.create(&[example("sandbox", "broken").with(&format!("spec.{field}"), value)]);
        wait_for(complaint, async || {
            let conditions = rig.class("broken")["status"]["conditions"].take();
            let says = |kind: &str| {
                let mut all = conditions.as_array().into_iter().flatten();
                all.any(|c| {
                    c["type"] == kind
                        && c["status"] == "False"
                        && c["message"].to_string().contains(complaint)
                })
            };
            if says(kind) && says("Ready") { Ok(()) } else { Err(conditions) }
        })
        .await;
        assert!(matches!(rig.class_state("broken"), ClassState::NotReady { .. }));
    }
    // The provider shares this thread, so kubectl must not wait for its finalizer.
    rig.run("delete azurenodeclass broken --wait=false");
    wait_until("the class to go", async || rig.class_state("broken") == ClassState::NotFound).await;
}

async fn change(rig: &Rig, spec: Value) {
    rig.patch("azurenodeclass/default", &json!({"spec": spec}));
    rig.ready("default").await;
}

async fn tags_change_in_place(rig: &Rig, claim: &NodeClaim) {
    for (patch, expected) in
        [(json!({"team": "a \"b\" $c", "old": "x"}), 2), (json!({"old": null}), 1), (Value::Null, 0)]
    {
        change(rig, json!({"tags": patch})).await;
        wait_for("the tags of the VM, NIC and disk", async || {
            let found = rig.resources().await.unwrap();
            let tags = [&found.vms[0].tags, &found.nics[0].tags, &found.disks[0].tags];
            let counts = tags.map(|tags| tags.keys().filter(|key| !key.starts_with("tenon.dev_")).count());
            if counts == [expected; 3] { Ok(()) } else { Err(found) }
        })
        .await;
    }
    assert_eq!(rig.cloud.classes.drift(claim), Drift::None);
    assert!(rig.cloud.machines.get(MachineRef::named("node")).await.unwrap().is_some());
}

async fn a_policy_that_undoes_a_tag_is_not_fought_for_ever(rig: &Rig) {
    let has_tag = async || rig.resources().await.unwrap().disks[0].tags.contains_key("team");
    let is_remembered = || !rig.class("default")["status"]["tagKeys"].is_null();
    let writes_for = async |tags: Value| {
        let earlier = rig.requests().await.unwrap().len();
        change(rig, json!({"tags": tags})).await;
        wait_for("two whole passes without a write", async || {
            let requests = rig.requests().await.unwrap().split_off(earlier);
            let is_write = |request: &&LoggedRequest| request.method == "PATCH";
            let since = requests.iter().rev().take_while(|request| !is_write(request));
            let passes = since.filter(|request| request.path.ends_with("/disks")).count();
            let writes = requests.iter().filter(is_write).count();
            if passes > 2 && writes > 0 { Ok(writes) } else { Err(writes) }
        })
        .await
    };
    assert_eq!(writes_for(json!({"team": "ours"})).await, 3);
    rig.fault(Fault::TagPolicy { tags: vec![("team".into(), "theirs".into())] }).await;
    assert_eq!(writes_for(Value::Null).await, 9, "three tries for each of the VM, NIC and disk");
    assert!(has_tag().await && is_remembered());

    rig.fault(Fault::TagPolicy { tags: vec![] }).await;
    change(rig, json!({"tags": {}})).await;
    wait_until("the dropped tag to go", async || !has_tag().await && !is_remembered()).await;
}

async fn an_outage_changes_nothing(rig: &Rig, claim: &NodeClaim) {
    let (state, earlier) = (rig.class_state("default"), rig.requests().await.unwrap().len());
    rig.fault(Fault::ArmChaos(Chaos { error: 1.0, ..Chaos::default() })).await;
    wait_until("a whole check to fail, and the next to start", async || {
        let requests = rig.requests().await.unwrap();
        requests[earlier..].iter().filter(|r| r.status >= 500 && r.path.contains("/subnets/")).count() > 4
    })
    .await;
    assert_eq!((rig.class_state("default"), rig.cloud.classes.drift(claim)), (state, Drift::None));
    assert!(rig.cloud.machines.get(MachineRef::named("node")).await.is_err(), "no answer is not an absence");
    rig.fault(Fault::ArmChaos(Chaos::default())).await;
}

async fn drift_says_what_changed(rig: &Rig, claim: &NodeClaim) {
    let drifts = async |reason: &str, message: &str| {
        let expected = Drift::Drifted { reason: reason.into(), message: message.into() };
        wait_for(reason, async || {
            Some(rig.cloud.classes.drift(claim)).filter(|drift| *drift != expected).map_or(Ok(()), Err)
        })
        .await;
    };
    rig.fault(Fault::PublishImage { version: "1.2.0".into() }).await;
    drifts("ImageDrift", "image: kubeadm 1.1.0 → kubeadm 1.2.0").await;

    let version = rig.class("default")["status"]["kubernetesVersion"].as_str().unwrap().to_owned();
    change(rig, json!({"imageVersion": "1.1.0", "kubernetesVersion": version, "osDiskSizeGB": 128})).await;
    assert_eq!(rig.cloud.classes.drift(claim), Drift::None, "pinning what a node has is no change");
    change(rig, json!({"kubernetesVersion": "1.33.0"})).await;
    drifts("K8sVersionDrift", &format!("Kubernetes version: {version} → 1.33.0")).await;
    change(rig, json!({"osDiskSizeGB": 256})).await;
    drifts("NodeClassDrift", "AzureNodeClass default changed: osDiskSizeGB: default → 256").await;
}

async fn doctor_says_how_to_fix_each_failure(rig: &Rig) {
    // As the controller, or as the administrator. Returns the findings that are not "ok".
    let doctor = |as_administrator: bool| {
        let mut command = rig.command(TENON);
        if as_administrator {
            command.env("KUBECONFIG", &rig.info().kubeconfig);
        }
        let output = command.args(["doctor", "-o", "json"]).output().unwrap();
        let mut report: Value = serde_json::from_slice(&output.stdout).expect("doctor prints JSON");
        let mut findings: Vec<Value> = serde_json::from_value(report["findings"].take()).unwrap();
        findings.retain(|finding| finding["outcome"] != "ok");
        assert!(findings.iter().all(|finding| finding["fix"].is_string()));
        let lines = findings
            .iter()
            .map(|f| ["outcome", "check", "message"].map(|key| f[key].as_str().unwrap()).join(" "));
        (output.status.code(), lines.collect::<Vec<_>>())
    };
    let writes = async || rig.requests().await.unwrap().iter().filter(|request| request.is_write()).count();
    let before = writes().await;
    assert_eq!(doctor(false), (Some(0), Vec::new()));

    let tolerant =
        daemon_set("tolerant", "1m", "1Mi").with_pod("tolerations", json!([{"operator": "Exists"}]));
    let lost = example("sandbox", "lost").with("spec.imageVersion", json!("9.9.9"));
    rig.create(&[daemon_set("late", "1m", "1Mi"), tolerant, lost]);
    rig.run("delete rolebinding tenon-bootstrap-tokens -n kube-system");
    rig.run("delete crd disruptionpolicies.tenon.dev");
    rig.run("delete clusterrolebinding kubeadm:kubelet-bootstrap");
    rig.fault(Fault::AzureRole { role: Role::Reader }).await;
    rig.fault(Fault::SetQuota { name: "cores".into(), limit: 2 }).await;
    let expected = [
        ("failed crds", "DisruptionPolicy"),
        ("failed rbac", "may not create secrets, delete secrets"),
        ("warning daemonsets", "reserved: default/late"),
        ("failed bootstrap-token", "create certificatesigningrequests"),
        ("failed azure-roles", "virtualMachines/write"),
        ("failed quota", "0 regional"),
        ("failed class lost", "has no version 9.9.9"),
        ("failed azure-access", "subnets/join/action"),
    ];
    wait_for("each failure", async || {
        let (code, lines) = doctor(true);
        let named = lines
            .iter()
            .zip(expected)
            .all(|(line, (start, part))| line.starts_with(start) && line.contains(part));
        if code == Some(1) && lines.len() == expected.len() && named { Ok(()) } else { Err(lines) }
    })
    .await;
    assert_eq!(writes().await, before);
}

async fn a_class_outlives_its_claims(rig: &Rig, claim: NodeClaim) {
    rig.create(&[json!(NodeClaim::new("node", claim.spec))]);
    rig.run("delete azurenodeclass default lost --wait=false");
    wait_until("the unused class to go", async || rig.class_state("lost") == ClassState::NotFound).await;
    wait_until("the used class to stay", async || rig.class_state("default") == ClassState::Terminating)
        .await;
    assert!(rig.catalog("default").is_some(), "its nodes still have sizes and prices");
    rig.run("delete nodeclaim node");
    wait_until("the class to go", async || rig.class_state("default") == ClassState::NotFound).await;
}
