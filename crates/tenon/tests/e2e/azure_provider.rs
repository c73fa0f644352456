//! The Azure provider against the emulator, with no controller in between.

use std::{fs, process::Output, time::Duration};

use serde_json::{Value, json};
use tenon_api::{Effect, NodeClaim, Taint};
use tenon_azure::vm_name;
use tenon_cloud::{
    Claimed, Cloud, CloudError, Deletion, MachineRef,
    conformance::{self, Event, World},
};
use tenon_sandbox::{AllocationError, Chaos, Eviction, Fault, ResourceKind, Switch};

use crate::{
    azure_rig::{GROUP, Rig, SMALL, choice, example, local_dns, provider},
    harness::{objects::With, wait_for, wait_until},
};

#[async_trait::async_trait]
impl World for Rig {
    async fn happen(&self, event: Event<'_>) {
        let fault = match event {
            Event::Retire(size) => Fault::RetireSize { size: size.into() },
            Event::Restore(size) => Fault::RestoreSize { size: size.into() },
            Event::Exhaust(size) => Fault::fail_allocation(size),
            Event::Limit(name, limit) => Fault::SetQuota { name: name.into(), limit },
            Event::FailNextBootstrap => Fault::FailCse { count: 1 },
            Event::Vanish(claim) => Fault::DeleteVm { vm: vm_name(claim) },
            Event::Deallocate(claim) => {
                Fault::EvictSpot { vm: vm_name(claim), policy: Some(Eviction::Deallocate) }
            }
            Event::ChangeClass => {
                return self.patch("azurenodeclass/default", &json!({"spec": {"maxPods": 50}}));
            }
        };
        self.fault(fault).await;
    }

    async fn machines(&self) -> usize {
        self.resources().await.unwrap().vms.len()
    }

    async fn new_provider(&self) -> Cloud {
        provider(self, &self.gate, &[]).await
    }
}

#[tokio::test]
async fn the_azure_provider_conforms() {
    let rig = Rig::start().await;
    conformance::check(&rig.cloud, &rig.gate, &rig, [SMALL, "Standard_D2s_v5", "Standard_E2s_v5"]).await;
}

#[tokio::test]
async fn each_example_class_joins_a_node() {
    let rig = Rig::start().await;
    let endpoint = json!(rig.endpoint());
    let aks = example("aks", "aks").with("spec.bootstrap.apiServerEndpoint", endpoint.clone());
    rig.add_class(example("kubeadm", "kubeadm")).await;
    rig.add_class(example("k3s", "k3s").with("spec.bootstrap.apiServerEndpoint", endpoint)).await;
    rig.add_class(aks.clone()).await;
    let tuned = (aks.clone().with("metadata.name", json!("tuned")))
        .with("spec.localDNS", local_dns(&[(".", "VnetDNS"), ("cluster.local", "ClusterCoreDNS")]))
        .with("spec.linuxOSConfig.swapFileSize", json!("1Gi"))
        .with("spec.linuxOSConfig.sysctls.netIPv4IPLocalPortRange", json!("2000 40000"))
        .with("spec.kubelet.failSwapOn", json!(false))
        .with("spec.artifactStreaming.enabled", json!(true));
    rig.add_class(tuned).await;
    rig.add_class(
        aks.with("metadata.name", json!("flat"))
            .with("spec.bootstrap.aks.networkPlugin", json!("NodeSubnet")),
    )
    .await;

    let classes = ["default", "kubeadm", "k3s", "aks", "flat"];
    let claims = futures::future::join_all(classes.map(|class| joins(&rig, class))).await;
    let tokens = || {
        rig.run("get secrets -n kube-system -l app.kubernetes.io/managed-by=tenon -o name").lines().count()
    };
    assert_eq!(tokens(), claims.len());
    for claim in &claims {
        rig.cloud.machines.registered(claim).await.unwrap();
    }
    assert_eq!(tokens(), 0);

    let addresses = async |claim| {
        rig.vm(&vm_name(claim)).await.unwrap().unwrap().nic["properties"]["ipConfigurations"].take()
    };
    let pools = addresses("aks").await[0]["properties"]["loadBalancerBackendAddressPools"].take();
    assert_eq!((pools.as_array().unwrap().len(), addresses("flat").await.as_array().unwrap().len()), (3, 30));
    let aks = rig.vm(&vm_name("aks")).await.unwrap().unwrap();
    assert!(aks.vm["identity"].to_string().contains("userAssignedIdentities/agentpool"), "{}", aks.vm);
    only_aks_nodes_are_marked_for_its_billing(&rig).await;
    let labels = rig.run("get node tenon-aks --show-labels");
    assert!(
        labels.contains("kubernetes.azure.com/cluster=tenon-sandbox")
            && labels.contains("ebpf-dataplane=cilium"),
        "{labels}"
    );

    let tuned = rig.try_launch("tuned", "tuned", "Standard_D4as_v5").await.unwrap();
    assert_eq!(rig.cloud.machines.bootstrap(&tuned).await, Ok(()));
    assert!(rig.run("get node tenon-tuned --show-labels").contains("localdns-state=enabled"));

    the_real_kubeadm_accepts_the_join(&rig).await;
}

async fn only_aks_nodes_are_marked_for_its_billing(rig: &Rig) {
    let marks = async |claim| {
        let vm = rig.vm(&vm_name(claim)).await.unwrap().unwrap().vm;
        let mut extensions = vm["resources"].as_array().into_iter().flatten();
        let has_extension = extensions.any(|it| it["properties"]["type"] == "Compute.AKS.Linux.Billing");
        (vm["tags"]["compute.aks.billing"] == "linux", has_extension)
    };
    assert!(marks("aks").await.0, "the VM has the billing tag");
    wait_until("the billing extension", async || marks("aks").await.1).await;
    assert_eq!(marks("kubeadm").await, (false, false));
}

async fn joins(rig: &Rig, class: &str) -> NodeClaim {
    let mut claim = rig.claim(class, class);
    claim.metadata.labels =
        Some([("team".into(), "yes".into()), ("node-role.kubernetes.io/worker".into(), "".into())].into());
    claim.spec.node.taints = Some(vec![Taint::new("dedicated", "null", Effect::NoSchedule)]);
    let instance = rig.cloud.machines.create(&claim, &choice(SMALL)).await.unwrap();
    let claim = conformance::launch(&rig.cloud, claim, &choice(SMALL)).await.unwrap();
    assert_eq!(rig.cloud.machines.bootstrap(&claim).await, Ok(()), "{class}");

    let node = wait_for("the node", async || {
        rig.nodes().await.into_iter().find(|node| node.metadata.name == Some(vm_name(class))).ok_or(class)
    })
    .await;
    let (spec, labels) = (node.spec.unwrap(), node.metadata.labels.unwrap());
    assert_eq!(
        (spec.provider_id.as_deref(), labels["team"].as_str()),
        (claim.provider_id(), "yes"),
        "{class}"
    );
    assert_eq!(labels["karpenter.sh/do-not-sync-taints"], "true", "{class}");
    let taints: Vec<_> =
        spec.taints.iter().flatten().filter_map(Taint::from_core).map(|taint| taint.to_string()).collect();
    for taint in ["dedicated=null:NoSchedule", "karpenter.sh/unregistered:NoExecute"] {
        assert!(taints.iter().any(|found| found == taint), "{class}: {taints:?}");
    }
    let real = tenon_api::Resources::parse(node.status.unwrap().allocatable.as_ref()).unwrap();
    assert!(
        instance.allocatable.fits_in(&real) && instance.allocatable.cpu == real.cpu,
        "{class}: {instance:?} {real:?}"
    );
    claim
}

/// The preflight phase ends with token discovery, and without root it changes nothing on the host.
async fn the_real_kubeadm_accepts_the_join(rig: &Rig) {
    let dir = tempfile::tempdir().unwrap();
    let socket = json!(format!("unix://{}/cri.sock", dir.path().display()));
    rig.add_class(example("kubeadm", "real").with("spec.bootstrap.kubeadm.criSocket", socket)).await;
    rig.cloud.machines.bootstrap(&rig.launch("real", "real").await).await.unwrap();
    let vm = rig.vm(&vm_name("real")).await.unwrap().unwrap();
    assert_eq!(vm.custom_data, None, "the token travels in protected settings only");

    let kubeadm = |arguments: &str, configuration: &str| -> Output {
        let file = dir.path().join("join.yaml");
        fs::write(&file, configuration).unwrap();
        let mut kubeadm = rig.kubeadm(dir.path()).unwrap();
        kubeadm.args(arguments.split(' ')).arg("--config").arg(file).output().unwrap()
    };
    let complaint =
        |output: Output| (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap());
    let rendered = &vm.files["/etc/tenon/join.yaml"];
    assert_eq!(complaint(kubeadm("config validate", rendered)), None);

    // kubeadm refuses the name of a node that is Ready, as the simulated one now is.
    let join = serde_json::from_str::<Value>(rendered).unwrap().with("nodeRegistration.name", json!("probe"));
    let discover = |join: &Value| {
        complaint(kubeadm("join phase preflight --ignore-preflight-errors=all", &join.to_string()))
    };
    assert_eq!(discover(&join), None);
    let wrong_pin =
        join.with("discovery.bootstrapToken.caCertHashes", json!([format!("sha256:{}", "0".repeat(64))]));
    assert!(discover(&wrong_pin).unwrap().contains("pinned"));
}

#[tokio::test]
async fn launches_survive_faults_and_leak_nothing() {
    let mut rig = Rig::start().await;
    an_os_disk_that_does_not_fit_is_managed(&rig).await;
    a_deleted_load_balancer_pool_is_dropped(&mut rig).await;
    a_reserved_nic_is_removed_later(&rig).await;
    a_half_made_machine_is_adopted_or_removed(&mut rig).await;
    an_unavailable_offering_returns(&mut rig).await;
    a_price_outage_keeps_the_last_prices_or_the_built_in_ones(&mut rig).await;
    throttling_errors_and_expired_tokens_only_delay(&rig).await;
    rig.wait_until_empty().await;
    a_recorded_id_wins_over_the_derived_name(&rig).await;
    a_sweep_spares_all_that_is_not_this_clusters(&rig).await;
}

async fn an_os_disk_that_does_not_fit_is_managed(rig: &Rig) {
    for (size, placement) in [
        ("Standard_D4ads_v6", json!("NvmeDisk")),
        ("Standard_D8s_v3", json!("CacheDisk")),
        ("Standard_D4ds_v4", json!("ResourceDisk")),
        ("Standard_D2ds_v4", Value::Null),
    ] {
        let name = size[9..].to_lowercase();
        rig.try_launch(&name, "default", size).await.unwrap();
        let vm = rig.vm(&vm_name(&name)).await.unwrap().unwrap().vm;
        assert_eq!(
            vm["properties"]["storageProfile"]["osDisk"]["diffDiskSettings"]["placement"], placement,
            "{size}"
        );
        assert_eq!(rig.requests_for(&name).await.iter().filter(|request| request.is_vm_put()).count(), 1);
        rig.remove(&name).await;
    }
}

async fn a_deleted_load_balancer_pool_is_dropped(rig: &mut Rig) {
    rig.restart(&["--node-class-refresh=1h"]).await;
    rig.add_class(example("kubeadm", "balanced")).await;
    rig.launch("before", "balanced").await;
    rig.remove("before").await;
    rig.fault(Fault::DeleteLbPool { pool: "aksOutboundBackendPool".into() }).await;
    rig.launch("after", "balanced").await;
    let codes: Vec<_> =
        rig.requests_for("after").await.into_iter().filter(|r| r.is_write()).map(|r| r.code).collect();
    assert_eq!(codes, [Some("InvalidResourceReference".into()), None, None]);
    rig.remove("after").await;
}

async fn a_reserved_nic_is_removed_later(rig: &Rig) {
    let size = "Standard_F2s_v2";
    rig.fault(Fault::NicReservation { time: Duration::from_secs(8) }).await;
    rig.fault(Fault::FailAllocation {
        size: size.into(),
        zone: None,
        error: AllocationError::SkuNotAvailable,
    })
    .await;
    let refused = rig.try_launch("refused", "default", size).await;
    assert!(
        matches!(&refused, Err(CloudError::Unavailable { code, .. }) if code == "SkuNotAvailable"),
        "{refused:?}"
    );
    assert_eq!(
        rig.cloud.machines.delete(MachineRef::named("refused")).await,
        Ok(Deletion::Gone),
        "the claim need not wait"
    );
    assert_eq!(rig.resources().await.unwrap().nics.len(), 1);
    wait_until("the NIC to be swept", async || {
        rig.cloud.machines.sweep(&Claimed::default()).await.unwrap();
        rig.resources().await.unwrap().is_empty()
    })
    .await;
    rig.fault(Fault::NicReservation { time: Duration::ZERO }).await;
}

async fn a_half_made_machine_is_adopted_or_removed(rig: &mut Rig) {
    let unavailable = "Standard_E2as_v5";
    rig.fault(Fault::fail_allocation(unavailable)).await;
    // The reply to the nth write is lost, and the provider dies waiting for it.
    for (name, nth, size) in [("nic-only", 1, SMALL), ("unrecorded", 2, SMALL), ("failed", 2, unavailable)] {
        rig.fault(Fault::KillAtWrite { nth, after: true }).await;
        let mut launch = std::pin::pin!(rig.try_launch(name, "default", size));
        while rig.requests_for(name).await.iter().all(|request| request.status != 0) {
            // Shorter than the pause before a retry, so the launch never gets past that write.
            tokio::time::timeout(Duration::from_millis(50), &mut launch).await.unwrap_err();
        }
    }
    rig.restart(&[]).await;
    let left = rig.resources().await.unwrap();
    assert_eq!((left.nics.len(), left.vms.len()), (3, 2));
    rig.remove("nic-only").await;
    let adopted = rig.try_launch("unrecorded", "default", "Standard_D4as_v5").await.unwrap();
    assert_eq!(adopted.label(tenon_api::names::label::INSTANCE_TYPE), Some(SMALL));
    rig.launch("failed", "default").await;
    let vms = rig.resources().await.unwrap().vms;
    let found: Vec<_> = vms.iter().map(|vm| (vm.name.as_str(), vm.size.as_str())).collect();
    assert_eq!(found, [("tenon-failed", SMALL), ("tenon-unrecorded", SMALL)]);
    tokio::join!(rig.remove("unrecorded"), rig.remove("failed"));
    rig.fault(Fault::ResetAllocation).await;
}

async fn an_unavailable_offering_returns(rig: &mut Rig) {
    rig.restart(&["--unavailable-capacity-ttl=10s"]).await;
    rig.fault(Fault::FailAllocation {
        size: SMALL.into(),
        zone: Some("1".into()),
        error: AllocationError::Capacity,
    })
    .await;
    rig.try_launch("zonal", "default", SMALL).await.unwrap_err();
    let unavailable = || {
        let catalog = rig.catalog("default").unwrap();
        let offerings = catalog.get(SMALL).unwrap().offerings.iter().filter(|offering| !offering.available);
        offerings.map(|offering| offering.zone().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(unavailable(), ["eastus-1"; 2]);
    wait_until("the offering to be available again", async || unavailable().is_empty()).await;
    rig.fault(Fault::ResetAllocation).await;
}

async fn a_price_outage_keeps_the_last_prices_or_the_built_in_ones(rig: &mut Rig) {
    // Its OS disk is ephemeral, and so free.
    const SIZE: &str = "Standard_D4ds_v5";
    let price = |rig: &Rig| rig.catalog("default").unwrap().find(&choice(SIZE)).unwrap().1.price;
    rig.fault(Fault::SetPrice { size: SIZE.into(), price: Some(9.0) }).await;
    rig.restart(&["--price-refresh=1s"]).await;
    rig.fault(Fault::Prices { state: Switch::Off }).await;
    // One read of the prices tries four times.
    wait_until("a second failed read of the prices", async || {
        rig.requests()
            .await
            .unwrap()
            .iter()
            .filter(|r| r.path.ends_with("/prices") && r.status != 200)
            .count()
            > 4
    })
    .await;
    assert_eq!(price(rig), Some(9.0));
    rig.restart(&[]).await;
    assert_eq!(price(rig), Some(0.226));
}

async fn throttling_errors_and_expired_tokens_only_delay(rig: &Rig) {
    let (before, earlier) = (rig.vms_bought().await, rig.requests().await.unwrap().len());
    rig.fault(Fault::ExpireTokens).await;
    rig.fault(Fault::ArmChaos(Chaos { seed: 1, throttle: 0.1, error: 0.2, ..Chaos::default() })).await;
    let cycle = async |name: &str| {
        let claim = wait_for("a launch", async || rig.try_launch(name, "default", SMALL).await).await;
        assert_eq!(rig.cloud.classes.drift(&claim), tenon_cloud::Drift::None);
        rig.remove(name).await;
    };
    futures::future::join_all(["a", "b", "c", "d"].map(cycle)).await;
    rig.fault(Fault::ArmChaos(Chaos::default())).await;
    assert!(rig.vms_bought().await - before <= 4);
    let statuses: Vec<_> =
        rig.requests().await.unwrap()[earlier..].iter().map(|request| request.status).collect();
    assert!([401, 429].iter().all(|status| statuses.contains(status)), "{statuses:?}");
}

async fn a_recorded_id_wins_over_the_derived_name(rig: &Rig) {
    let (machines, cluster) =
        (&rig.cloud.machines, rig.run("get namespace kube-system -o jsonpath={.metadata.uid}"));
    let add = async |kind, name: &str, claim: &str| {
        let tags =
            vec![("tenon.dev_cluster".into(), cluster.clone()), ("tenon.dev_nodeclaim".into(), claim.into())];
        rig.fault(Fault::CreateResource { kind, name: name.into(), tags, age: Duration::ZERO }).await;
    };
    let id = |vm: &str| format!("azure://{GROUP}/providers/Microsoft.Compute/virtualMachines/{vm}");
    fn recorded<'a>(claim: &'a str, id: &'a str) -> MachineRef<'a> {
        MachineRef { claim, provider_id: Some(id) }
    }
    let remove = async |machine: MachineRef<'_>| {
        wait_until("the machine to be gone", async || machines.delete(machine).await == Ok(Deletion::Gone))
            .await;
    };
    let vms = async || Vec::from_iter(rig.resources().await.unwrap().vms.into_iter().map(|vm| vm.name));
    add(ResourceKind::Vm, "aks-a", "a").await;
    add(ResourceKind::Vm, "tenon-a", "a").await;
    let renamed = id("aks-a").to_uppercase();
    assert!(
        machines
            .get(recorded("a", &renamed))
            .await
            .unwrap()
            .unwrap()
            .provider_id
            .eq_ignore_ascii_case(&renamed)
    );
    assert_eq!(machines.node_name(recorded("a", &renamed)).as_deref(), Some("aks-a"));

    let elsewhere = id("tenon-a").replace("tenon-sandbox", "elsewhere");
    for (id, cause) in [(elsewhere, "ResourceGroupNotFound"), (id("sets/0"), "is not of the form")] {
        let machine = recorded("a", &id);
        for error in [
            machines.get(machine).await.err(),
            machines.delete(machine).await.err(),
            machines.release(machine).await.err(),
        ] {
            assert!(error.as_ref().is_some_and(|error| error.to_string().contains(cause)), "{error:?}");
        }
    }
    // Another claim that records the ID does not get to delete the VM.
    assert_eq!(machines.delete(recorded("b", &renamed)).await, Ok(Deletion::Disowned));
    assert_eq!(vms().await, ["aks-a", "tenon-a"]);
    remove(recorded("a", &renamed)).await;
    assert_eq!(vms().await, ["tenon-a"]);
    rig.remove("a").await;

    // A NIC and a disk that have outlived their VM.
    add(ResourceKind::Nic, "aks-c", "c").await;
    add(ResourceKind::OsDisk, "aks-c", "c").await;
    remove(recorded("c", &id("aks-c"))).await;
    assert!(rig.resources().await.unwrap().is_empty());
}

async fn a_sweep_spares_all_that_is_not_this_clusters(rig: &Rig) {
    let cluster = rig.run("get namespace kube-system -o jsonpath={.metadata.uid}");
    let ours =
        |claim: &'static str| vec![("tenon.dev_cluster", cluster.as_str()), ("tenon.dev_nodeclaim", claim)];
    let add = async |kind, name: &str, tags: Vec<(&str, &str)>| {
        let tags = tags.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        rig.fault(Fault::CreateResource { kind, name: name.into(), tags, age: Duration::from_secs(86_400) })
            .await;
    };
    let karpenters =
        vec![("karpenter.sh_nodepool", "default"), ("karpenter.azure.com_cluster", cluster.as_str())];
    add(ResourceKind::Vm, "aks-default-abcde", karpenters).await;
    add(
        ResourceKind::Vm,
        "tenon-elsewhere",
        vec![("tenon.dev_cluster", "another"), ("tenon.dev_nodeclaim", "elsewhere")],
    )
    .await;
    add(ResourceKind::Vm, "tenon-untagged", Vec::new()).await;
    add(ResourceKind::Vm, "clone", ours("vm")).await;
    add(ResourceKind::Disk, "pvc-1234", ours("vm")).await;
    add(ResourceKind::Disk, "tenon-data", ours("data")).await;
    add(ResourceKind::Nic, "tenon-namesake", Vec::new()).await;
    let spared = rig.resources().await.unwrap();
    for claim in ["untagged", "namesake"] {
        let refusal = rig.try_launch(claim, "default", SMALL).await.unwrap_err().to_string();
        assert!(refusal.contains("exists and is not this cluster's"), "{refusal}");
    }

    add(ResourceKind::Vm, "tenon-vm", ours("vm")).await;
    add(ResourceKind::Nic, "tenon-nic", ours("nic")).await;
    add(ResourceKind::OsDisk, "tenon-disk", ours("disk")).await;
    for claim in ["elsewhere", "untagged", "data", "namesake"] {
        let has_vm = rig.resources().await.unwrap().vms.iter().any(|vm| vm.name == format!("tenon-{claim}"));
        let expected = if has_vm { Deletion::Disowned } else { Deletion::Gone };
        assert_eq!(rig.cloud.machines.delete(MachineRef::named(claim)).await, Ok(expected));
    }
    wait_for("only the orphans to go", async || {
        rig.cloud.machines.sweep(&Claimed::default()).await.unwrap();
        Some(rig.resources().await.unwrap()).filter(|left| *left != spared).map_or(Ok(()), Err)
    })
    .await;
}
