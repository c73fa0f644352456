use serde_json::{Value, json};
use tenon_planner::{Catalog, InstanceType};

use super::*;
use crate::{labels, offline};

fn inputs(mut spec: Value) -> CatalogInputs {
    spec["bootstrap"] = json!({"mode": "Kubeadm"});
    CatalogInputs::from_class(&serde_json::from_value(spec).unwrap()).unwrap()
}

fn item(name: &str, capabilities: &[(&str, &str)]) -> Value {
    let usual =
        [("vCPUs", "4"), ("MemoryGB", "16"), ("HyperVGenerations", "V1,V2"), ("LowPriorityCapable", "False")];
    let capabilities =
        capabilities.iter().chain(&usual).map(|(name, value)| json!({"name": name, "value": value}));
    json!({
        "resourceType": "virtualMachines", "name": name, "family": "Family", "restrictions": null,
        "locationInfo": [{"location": "EastUS", "zones": ["2", "1"]}],
        "capabilities": capabilities.collect::<Vec<_>>(),
    })
}

fn with(mut item: Value, key: &str, value: Value) -> Value {
    item[key] = value;
    item
}

fn catalog(items: &[Value], inputs: &CatalogInputs) -> Catalog {
    offline::catalog_of_reply(&json!({"value": items}).to_string(), inputs, "eastus").unwrap()
}

fn available(size: &InstanceType) -> Vec<String> {
    let offerings = size.offerings.iter().filter(|offering| offering.available);
    offerings.map(|offering| format!("{} {}", offering.zone(), offering.capacity_type())).collect()
}

#[test]
fn restrictions_remove_exactly_their_offerings() {
    let restricted = |name, kind, region| {
        let restriction = json!({"type": kind, "values": [region], "reasonCode": "Novel", "restrictionInfo": {"zones": ["1"]}});
        with(item(name, &[]), "restrictions", json!([restriction]))
    };
    let items = [
        restricted("Standard_A4", "Location", "eastus"),
        restricted("Standard_B4", "Zone", "eastus"),
        restricted("Standard_D4", "Location", "westus"),
        restricted("Standard_E4", "Novel", "eastus"),
        with(
            item("Standard_F4", &[("LowPriorityCapable", "True")]),
            "locationInfo",
            json!([{"location": "eastus", "zones": null}]),
        ),
    ];
    let offered: Vec<_> = catalog(&items, &CatalogInputs::default())
        .instance_types()
        .iter()
        .map(|size| available(size).join(", "))
        .collect();
    let everywhere = "eastus-1 on-demand, eastus-2 on-demand, 0 on-demand";
    assert_eq!(
        offered,
        ["", "eastus-2 on-demand, 0 on-demand", everywhere, everywhere, "0 on-demand, 0 spot"]
    );
}

#[test]
fn an_unreadable_or_unusable_size_costs_only_itself_and_keeps_its_name() {
    let garbled = with(item("Standard_D8", &[]), "capabilities", json!("?"));
    let items = [
        json!(7),
        with(item("Premium_LRS", &[]), "resourceType", json!("disks")),
        garbled.clone(),
        item("Standard_D2", &[("MemoryGB", "1e300"), ("vCPUs", "-2")]),
        item("Standard_D16", &[("CpuArchitectureType", "RiscV")]),
        item("Standard_DC4s_v3", &[]),
        item("Standard_B1s", &[("vCPUs", "1")]),
        item("Standard_D4", &[]),
    ];
    let catalog = catalog(&items, &CatalogInputs::default());
    assert_eq!(catalog.instance_types().iter().map(|size| &size.name).collect::<Vec<_>>(), ["Standard_D4"]);
    assert_eq!(Sku::parse(&garbled.to_string(), "eastus").unwrap().name, "Standard_D8");
}

#[test]
fn a_size_without_a_price_stays_usable() {
    let catalog = catalog(&[item("Standard_D4s_v99", &[])], &CatalogInputs::default());
    assert!(
        catalog.instance_types()[0]
            .offerings
            .iter()
            .all(|offering| offering.available && offering.price.is_none())
    );
}

#[test]
fn figures_and_labels_come_from_capabilities() {
    let catalog = offline::catalog(&CatalogInputs::default(), "WestEurope");
    let constrained = catalog.get("Standard_E8-4s_v5").unwrap();
    assert_eq!(
        (constrained.capacity.cpu, constrained.allocatable.cpu, constrained.quota_units),
        (4000, 3860, 8)
    );
    assert_eq!(constrained.volume_slots["disk.csi.azure.com"], 16);
    assert_eq!(*constrained.offerings[0].quotas, ["standardesv5family", "cores"]);
    assert_eq!(constrained.offerings[0].zone(), "westeurope-1");

    let gpu = catalog.get("Standard_NC4as_T4_v3").unwrap();
    let keys = [
        labels::SKU_FAMILY,
        labels::SKU_SERIES,
        labels::SKU_VERSION,
        labels::GPU_NAME,
        labels::GPU_MANUFACTURER,
        labels::EPHEMERAL_OS_SIZE,
    ];
    assert_eq!(keys.map(|key| gpu.labels[key].as_str()), ["N", "NCas_v3", "3", "T4", "nvidia", "94"]);
    assert_eq!(gpu.allocatable.get("nvidia.com/gpu"), 1);
    assert_eq!(catalog.get("Standard_NV4as_v4").unwrap().capacity.get("amd.com/gpu"), 1);
    assert_eq!(catalog.get("Standard_D2ps_v6").unwrap().labels["kubernetes.io/arch"], "arm64");
    assert!(std::sync::Arc::ptr_eq(&gpu.offerings[0].labels, &constrained.offerings[0].labels));
}

#[test]
fn the_kubelet_is_told_to_reserve_what_the_catalog_predicts() {
    let sku = Sku::parse(&item("Standard_D4", &[]).to_string(), "eastus").unwrap();
    let inputs = inputs(json!({"maxPods": 30, "kubelet": {"systemReserved": {"cpu": "0.5"}}}));
    let flags = inputs.kubelet_flags(&sku);
    assert_eq!([&flags["kube-reserved"], &flags["system-reserved"]], ["cpu=140m,memory=650Mi", "cpu=500m"]);
    let left = inputs.allocatable(&sku);
    assert_eq!((left.cpu, left.memory >> 20, left.pods), (3360, 15155 - 650 - 100, 30));
}

#[test]
fn an_os_disk_takes_the_first_placement_that_it_fits_and_else_is_managed_and_priced() {
    let capabilities = [
        ("EphemeralOSDiskSupported", "True"),
        ("SupportedEphemeralOSDiskPlacements", "NvmeDisk,CacheDisk,ResourceDisk"),
        ("NvmeDiskSizeInMiB", "51200"),
        ("CachedDiskBytes", "107374182400"),
        ("MaxResourceVolumeMB", "153600"),
    ];
    let item = item("Standard_D4s_v3", &capabilities);
    let sku = Sku::parse(&item.to_string(), "eastus").unwrap();
    let placement = |spec| inputs(spec).ephemeral_placement(&sku);
    let by_size = [50, 100, 101, 151].map(|gib| placement(json!({"osDiskSizeGB": gib})));
    assert_eq!(by_size, [Some(Placement::Nvme), Some(Placement::Cache), Some(Placement::Resource), None]);
    assert_eq!(placement(json!({"osDiskSizeGB": 150, "security": {"trustedLaunch": {"vtpm": true}}})), None);
    assert_eq!(placement(json!({"osDiskType": "Managed"})), None);

    let price = |gib| {
        catalog(std::slice::from_ref(&item), &inputs(json!({"osDiskSizeGB": gib}))).instance_types()[0]
            .offerings[0]
            .price
    };
    assert_eq!([price(150), price(151)], [Some(0.192), Some(0.218301)]);
}

#[test]
fn a_size_is_offered_only_with_an_image_and_the_features_that_the_class_needs() {
    let offered = |inputs: &CatalogInputs| {
        let catalog = offline::catalog(inputs, "eastus");
        ["Standard_D2_v3", "Standard_D2s_v5", "Standard_D2s_v6", "Standard_D2ps_v6"]
            .map(|name| catalog.get(name).is_some())
    };
    assert_eq!(offered(&CatalogInputs::default()), [true; 4]);
    let mut scsi_gen2 = CatalogInputs::default();
    scsi_gen2.images.truncate(1);
    scsi_gen2.images[0].nvme = false;
    assert_eq!(offered(&scsi_gen2), [false, true, false, false]);
    assert_eq!(
        offered(&inputs(json!({"security": {"trustedLaunch": {"secureBoot": true}}}))),
        [false, true, true, false]
    );
    assert_eq!(offered(&inputs(json!({"security": {"encryptionAtHost": true}}))), [false, true, true, true]);
    assert_eq!(offered(&inputs(json!({"artifactStreaming": {"enabled": true}}))), [true, true, true, false]);
    let local_dns = inputs(json!({"localDNS": {"mode": "Required"}}));
    assert_eq!(offered(&local_dns), [false; 4]);
    assert!(offline::catalog(&local_dns, "eastus").get("Standard_D4s_v5").is_some());
}

#[test]
fn ultra_disks_narrow_a_class_to_the_zones_that_have_them() {
    let details = json!([{"Name": ["2"], "name": null, "capabilities": [{"name": "UltraSSDAvailable", "value": "True"}]}]);
    let item = with(
        item("Standard_D4", &[]),
        "locationInfo",
        json!([{"location": "eastus", "zones": ["1", "2"], "zoneDetails": details}]),
    );
    let catalog = catalog(&[item], &inputs(json!({"ultraSSDEnabled": true})));
    assert_eq!(available(&catalog.instance_types()[0]), ["eastus-2 on-demand"]);
}

#[test]
fn on_aks_a_gpu_size_is_launched_only_where_the_image_can_drive_it() {
    let gpus = [
        ("NC4as_T4_v3", "x64"),
        ("NV12s_v3", "x64"),
        ("NC36ds_xl_RTXPRO6000BSE_v6", "x64"),
        ("ND96isr_MI300X_v5", "x64"),
        ("ND128isr_NDR_GB200_v6", "Arm64"),
        ("NV8as_v4", "x64"),
        ("NG8ads_V620_v1", "x64"),
    ];
    let items = gpus.map(|(name, arch)| {
        item(&format!("Standard_{name}"), &[("GPUs", "1"), ("CpuArchitectureType", arch)])
    });
    for (mode, family, driver, launched) in [
        ("Kubeadm", "Ubuntu", "Driver", &[0, 1, 2, 3, 4, 5, 6][..]),
        ("AKS", "Ubuntu", "Driver", &[0, 1, 2, 3]),
        ("AKS", "Ubuntu", "None", &[0, 1, 2, 3, 4]),
        ("AKS", "AzureLinux", "Driver", &[0]),
        ("AKS", "AzureLinux", "None", &[0]),
    ] {
        let spec = json!({"bootstrap": {"mode": mode}, "imageFamily": family, "gpu": {"mode": driver}});
        let catalog =
            catalog(&items, &CatalogInputs::from_class(&serde_json::from_value(spec).unwrap()).unwrap());
        // Every size stays listed, so that a node which already has it keeps its price.
        let size = |at: &usize| catalog.get(&format!("Standard_{}", gpus[*at].0)).unwrap();
        let found: Vec<_> = (0..gpus.len()).filter(|at| !available(size(at)).is_empty()).collect();
        assert_eq!(found, launched, "{mode} {family} {driver}");
    }
}
