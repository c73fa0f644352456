//! From a class to a VM that the emulator accepts.

use std::sync::Arc;

use axum::{Json, Router, routing::get};
use base64::{Engine, prelude::BASE64_STANDARD};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tenon_api::{Choice, NodeClaim, NodeClaimSpec, NodeSpec, names::ON_DEMAND};
use tenon_cloud::Drift;
use tenon_runtime::{Client, ClientLimits, Write, WriteGate};
use tenon_sandbox::{Emulator, EmulatorOptions, Fault, Size, VmDetails};

use super::{
    Address,
    request::{self, Machine},
    resource::Resource,
};
use crate::{
    AzureNodeClass, CLASS_KIND, Options,
    arm::{Arm, ArmError, Kind, network},
    bootstrap::ScriptFailure,
    catalog::Sku,
    class::{
        self, CheckFailure, Resolved, Resolver,
        annotation::{HASH, HASH_VERSION, KUBERNETES_VERSION},
    },
    metrics::Metrics,
    sizes,
};

const GROUP: &str =
    "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox/providers";
const SIZE: &str = "Standard_D4ds_v5";

struct Rig {
    azure: Emulator,
    resolver: Resolver,
    _dir: tempfile::TempDir,
}

/// Answers what a class's checks ask of the cluster.
fn api_server() -> Client {
    let ca = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
    let cluster =
        json!({"server": "https://api.example", "certificate-authority-data": BASE64_STANDARD.encode(ca)});
    let kubeconfig = json!({"clusters": [{"name": "", "cluster": cluster}]}).to_string();
    let info =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {}, "data": {"kubeconfig": kubeconfig}});
    let routes = Router::new()
        .route("/version", get(Json(json!({"gitVersion": "v1.34.2"}))))
        .route("/api/v1/namespaces/kube-public/configmaps/cluster-info", get(Json(info)));
    Client::new(kube::Client::new(routes, "default"), WriteGate::open(), ClientLimits::default())
}

impl Rig {
    async fn start() -> Self {
        let size = Size {
            name: SIZE.into(),
            family: "standardDDSv5Family".into(),
            vcpus: 4,
            arch: "amd64".into(),
            hyper_v_generations: "V1,V2".into(),
            temp_disk_mib: 150 * 1024,
            premium_storage: true,
            accelerated_networking: true,
            ..Size::default()
        };
        let dir = tempfile::tempdir().unwrap();
        let settings = EmulatorOptions { throttling: false, ..EmulatorOptions::new(vec![size]) };
        let azure = Emulator::start(dir.path(), settings).await.unwrap();
        let flags = azure.environment().iter();
        let flags = flags.map(|(name, value)| format!("--{}={value}", name.to_lowercase().replace('_', "-")));
        let subnet =
            format!("--azure-subnet-id={GROUP}/Microsoft.Network/virtualNetworks/nodes/subnets/default");
        let options = Arc::new(Options::from_flags(flags.chain([subnet])).unwrap());
        let metrics = Metrics::new(&mut Registry::default());
        let arm = Arm::new(options.clone(), network(&options).unwrap(), WriteGate::open(), metrics).unwrap();
        Self { azure, resolver: Resolver { arm: arm.into(), client: api_server(), options }, _dir: dir }
    }

    async fn check(&self, spec: Value) -> Result<Arc<Resolved>, CheckFailure> {
        let class = AzureNodeClass::new("default", serde_json::from_value(spec).unwrap());
        let checks = self.resolver.check(&class, &Default::default(), false).await;
        checks.resolved.clone().ok_or_else(|| checks.definite_failure().expect("a definite failure").clone())
    }

    async fn launch(&self, name: &str, spec: Value) -> VmDetails {
        let (class, arm) = (self.check(spec).await.unwrap(), &self.resolver.arm);
        let sku = sizes::builtin().iter().map(Sku::from).find(|sku| sku.name == SIZE).unwrap();
        let machine = Machine {
            reservation_group: None,
            scope: &arm.scope,
            name,
            class: &class,
            sku: &sku,
            choice: &Choice {
                instance_type: SIZE.into(),
                zone: "eastus-1".into(),
                capacity_type: ON_DEMAND.into(),
            },
            image: class.catalog_inputs.image_for(&sku).unwrap(),
            placement: class.catalog_inputs.ephemeral_placement(&sku),
            tags: Default::default(),
            custom_data: None,
        };
        for (kind, body) in [(Kind::Nic, machine.nic(&[])), (Kind::Vm, machine.vm().unwrap())] {
            arm.put(&arm.scope.id(kind, name), &body, Write::Launch).await.unwrap();
        }
        self.azure.vm(name).unwrap()
    }
}

fn with(mut spec: Value, fields: Value) -> Value {
    spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    spec
}

fn aks(fields: Value) -> Value {
    let id = format!("{GROUP}/Microsoft.ManagedIdentity/userAssignedIdentities/kubelet");
    let settings = json!({"kubeletIdentity": {"resourceID": id, "clientID": "client"}});
    with(json!({"bootstrap": {"mode": "AKS", "aks": settings}}), fields)
}

fn trusted(family: &str) -> Value {
    aks(json!({"imageFamily": family, "security": {"trustedLaunch": {"vtpm": true}}}))
}

fn kubeadm(image: &str) -> Value {
    let private = format!("{GROUP}/Microsoft.Compute/galleries/images/images/{image}");
    json!({"bootstrap": {"mode": "Kubeadm"}, "images": [{"id": if image.contains(':') { image } else { &private }}]})
}

fn image_reference(vm: &VmDetails) -> &Value {
    &vm.vm["properties"]["storageProfile"]["imageReference"]
}

fn claim_on(image: &str) -> NodeClaim {
    let node = NodeSpec::new(CLASS_KIND.named("default"), Vec::new());
    let mut claim = NodeClaim::new("node", NodeClaimSpec { node, resources: None });
    claim.status.get_or_insert_default().image_id = Some(image.into());
    claim
}

fn drift(image: &str, class: &Resolved) -> Option<String> {
    match class::drift(&claim_on(image), class) {
        Drift::Drifted { message, .. } => Some(message),
        _ => None,
    }
}

#[tokio::test]
async fn trusted_launch_boots_the_images_that_aks_builds_for_it() {
    let rig = Rig::start().await;
    for (family, image) in [
        ("Ubuntu", "2204gen2TLcontainerd"),
        ("Ubuntu2404", "2404gen2TLcontainerd"),
        ("AzureLinux", "V3gen2TL"),
    ] {
        let vm = rig.launch(family, trusted(family)).await;
        let id = image_reference(&vm)["communityGalleryImageId"].as_str().unwrap();
        assert!(id.ends_with(&format!("/{image}/versions/202608.01.0")), "{id}");
    }
}

/// The hashes and images are those that release 6d6d258 gives these classes. The simulator's upgrade test has a kubeadm
/// class only.
#[tokio::test]
async fn no_aks_node_of_an_earlier_release_drifts() {
    let rig = Rig::start().await;
    let ubuntu = "AKSUbuntu-38d80f77-467a-481f-a8d4-09b6d4220bd2/images";
    let azure_linux = "AKSAzureLinux-f7c7cda5-1c9a-4bdc-a222-9614c968580b/images";
    let no_driver = json!({"imageFamily": "Ubuntu2204", "gpu": {"mode": "None"}});
    for (spec, hash, gallery, image) in [
        (aks(json!({})), "da99dc7425facf70", ubuntu, "2404gen2containerd"),
        (aks(json!({})), "da99dc7425facf70", ubuntu, "2404containerd"),
        (aks(json!({"imageFamily": "AzureLinux"})), "da99dc7425facf70", azure_linux, "V3gen2arm64"),
        (aks(no_driver), "e9fdf55a5c8802e1", ubuntu, "2204gen2containerd"),
        (trusted("Ubuntu"), "30f54c6022a4b16e", ubuntu, "2404gen2containerd"),
        (trusted("AzureLinux"), "30f54c6022a4b16e", azure_linux, "V3gen2"),
    ] {
        let mut claim = claim_on(&format!("/CommunityGalleries/{gallery}/{image}/versions/202608.01.0"));
        let recorded = [(HASH, hash), (HASH_VERSION, "v1"), (KUBERNETES_VERSION, "1.34.2")];
        claim.metadata.annotations = Some(recorded.map(|(key, value)| (key.into(), value.into())).into());
        let class = rig.check(spec).await.unwrap();
        assert_eq!(class::drift(&claim, &class), Drift::None, "{image}");
        assert_eq!(class::predicted_drift(&claim, &class.spec, &class.spec), None, "{image}");
    }
}

#[tokio::test]
async fn a_trusted_launch_node_on_the_plain_image_drifts_only_when_it_would_have() {
    let rig = Rig::start().await;
    let plain = rig.check(aks(json!({}))).await.unwrap().catalog_inputs.images[0].id.clone();
    assert_eq!(drift(&plain, &rig.check(trusted("Ubuntu")).await.unwrap()), None);
    assert!(drift(&plain, &rig.check(trusted("AzureLinux")).await.unwrap()).is_some());
    let pinned = with(trusted("Ubuntu"), json!({"imageVersion": "202607.01.0"}));
    assert!(drift(&plain, &rig.check(pinned).await.unwrap()).is_some());
    rig.azure.inject(Fault::PublishImage { version: "202609.01.0".into() }).unwrap();
    assert!(drift(&plain, &rig.check(trusted("Ubuntu")).await.unwrap()).is_some());
}

#[tokio::test]
async fn the_definition_says_that_the_arm64_image_has_nvme() {
    let class = Rig::start().await.check(aks(json!({}))).await.unwrap();
    let features: Vec<_> =
        class.catalog_inputs.images.iter().map(|it| (it.nvme, it.trusted_launch)).collect();
    assert_eq!(features, [(true, false), (false, false), (true, false)]);
}

#[tokio::test]
async fn a_class_on_azure_linux_v2_learns_that_it_is_withdrawn() {
    let spec = aks(json!({"imageFamily": "AzureLinux", "kubernetesVersion": "1.31.9"}));
    let failure = Rig::start().await.check(spec).await.unwrap_err();
    assert_eq!(failure.reason.as_deref(), Some("ImageNotFound"));
    assert!(failure.message.contains("1.32"), "{failure:?}");
}

#[tokio::test]
async fn a_vm_names_the_purchase_plan_of_its_gallery_image() {
    assert_eq!(Rig::start().await.launch("a", kubeadm("paid")).await.vm["plan"]["name"], "paid");
}

#[tokio::test]
async fn specialized_and_windows_images_make_a_class_unready() {
    let rig = Rig::start().await;
    for image in ["specialized", "windows"] {
        assert_eq!(rig.check(kubeadm(image)).await.unwrap_err().reason.as_deref(), Some("ImageUnsuitable"));
    }
}

#[tokio::test]
async fn a_marketplace_image_is_launched_adopted_and_followed() {
    let rig = Rig::start().await;
    for (name, urn, version) in [
        ("newest", "vendor:linux:paid", "1.10.0"),
        ("pinned", "vendor:linux:paid:1.9.0", "1.9.0"),
        ("free", "canonical:ubuntu-24_04-lts:server:latest", "24.04.202608010"),
    ] {
        assert_eq!(image_reference(&rig.launch(name, kubeadm(urn)).await)["version"], version);
    }
    for urn in ["vendor:linux:other", "vendor:linux:paid:9.9.9"] {
        assert_eq!(rig.check(kubeadm(urn)).await.unwrap_err().reason.as_deref(), Some("ImageNotFound"));
    }

    let vm: Resource = serde_json::from_value(rig.azure.vm("newest").unwrap().vm).unwrap();
    let address = Address::of(&rig.resolver.arm.scope, tenon_cloud::MachineRef::named("newest")).unwrap();
    let booted = vm.instance(&address).image_id.unwrap();
    let drift = async || drift(&booted, &rig.check(kubeadm("vendor:linux:paid")).await.unwrap());
    assert_eq!(drift().await, None);
    rig.azure.inject(Fault::PublishImage { version: "1.11.0".into() }).unwrap();
    assert_eq!(drift().await.unwrap(), "image: vendor:linux:paid 1.10.0 → vendor:linux:paid 1.11.0");
}

#[tokio::test]
async fn a_nic_forwards_ip_traffic_if_the_class_asks() {
    let rig = Rig::start().await;
    let on = rig.launch("on", with(kubeadm("kubeadm"), json!({"enableIPForwarding": true}))).await;
    let off = rig.launch("off", kubeadm("kubeadm")).await;
    assert_eq!([on, off].map(|vm| vm.nic["properties"]["enableIPForwarding"] == true), [true, false]);
}

#[tokio::test]
async fn a_vm_has_boot_diagnostics_if_the_class_asks() {
    let vm =
        Rig::start().await.launch("a", with(kubeadm("kubeadm"), json!({"bootDiagnostics": true}))).await.vm;
    assert_eq!(vm["properties"]["diagnosticsProfile"], json!({"bootDiagnostics": {"enabled": true}}));
}

#[tokio::test]
async fn either_kind_of_os_disk_takes_a_disk_encryption_set_that_exists() {
    let rig = Rig::start().await;
    let set = |name| format!("{GROUP}/Microsoft.Compute/diskEncryptionSets/{name}");
    for kind in ["Auto", "Managed"] {
        let spec = with(kubeadm("kubeadm"), json!({"osDiskType": kind, "diskEncryptionSetID": set("nodes")}));
        let vm = rig.launch(kind, spec).await.vm;
        let disk = &vm["properties"]["storageProfile"]["osDisk"];
        assert_eq!(disk["managedDisk"]["diskEncryptionSet"]["id"], set("nodes"));
        assert_eq!(disk["diffDiskSettings"].is_null(), kind == "Managed");
    }
    let missing = rig.check(with(kubeadm("kubeadm"), json!({"diskEncryptionSetID": set("missing")}))).await;
    assert_eq!(missing.unwrap_err().reason.as_deref(), Some("DiskEncryptionSetNotFound"));
}

#[tokio::test]
async fn an_aks_class_refuses_a_port_that_its_nodes_would_not_use() {
    let rig = Rig::start().await;
    for (endpoint, is_ready) in
        [("api.example:443", true), ("api.example:6443", false), ("127.0.0.1:6443", true)]
    {
        let mut spec = aks(json!({}));
        spec["bootstrap"]["apiServerEndpoint"] = endpoint.into();
        assert_eq!(rig.check(spec).await.is_ok(), is_ready, "{endpoint}");
    }
}

#[tokio::test]
async fn aks_nodes_are_labelled_with_their_system_and_its_features() {
    let rig = Rig::start().await;
    let keys = ["os-sku-requested", "os-sku-effective", "localdns-state", "artifactstreaming-enabled"];
    let features = json!({
        "imageFamily": "AzureLinux", "localDNS": {"mode": "Required"}, "artifactStreaming": {"enabled": true},
    });
    for (spec, expected) in [
        (aks(json!({})), ["Ubuntu", "Ubuntu2404", "disabled", ""]),
        (trusted("Ubuntu"), ["Ubuntu", "Ubuntu2204", "disabled", ""]),
        (aks(features), ["AzureLinux", "AzureLinux3", "enabled", "true"]),
    ] {
        let labels = &rig.check(spec).await.unwrap().catalog_inputs.labels;
        let value = |key| labels.get(&format!("kubernetes.azure.com/{key}")).cloned().unwrap_or_default();
        assert_eq!(keys.map(value), expected);
    }
}

#[tokio::test]
async fn a_failed_aks_bootstrap_is_reported_by_its_cause() {
    let rig = Rig::start().await;
    rig.azure.inject(Fault::BreakImage { version: "202608.01.0".into() }).unwrap();
    rig.launch("a", aks(json!({}))).await;
    let arm = &rig.resolver.arm;
    let id = format!("{}/extensions/join", arm.scope.id(Kind::Vm, "a"));
    let body =
        request::extension("eastus", json!({"commandToExecute": "aks-node-controller provision-wait"}));
    let outcome = arm.put(&id, &body, Write::Upkeep).await.unwrap().finish(arm).await;
    let Err(ArmError::Refused(refusal)) = outcome else { panic!("{outcome:?}") };
    assert!(!refusal.message.contains("\"ExitCode\""), "the report is not cut: {}", refusal.message);
    let failure = ScriptFailure::parse(&refusal.message);
    assert_eq!(failure.exit_code, Some(34), "{failure:?}");
    assert!(failure.output.contains("202608.01.0 failed to start"), "{failure:?}");
}
