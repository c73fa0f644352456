//! The emulator refuses what Azure refuses, and fails as Azure fails.

use tempfile::TempDir;

use super::*;
use crate::{AllocationError, CatalogMode, Chaos, Emulator, Eviction, Fault, ResourceKind, Role};

async fn start() -> (Emulator, Arm, TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let azure = Emulator::start(dir.path(), emulator_options()).await.unwrap();
    let arm = Arm::sign_in(azure.environment()).await;
    (azure, arm, dir)
}

/// The names in every page of a list, and the number of pages.
async fn names(arm: &Arm, path: &str) -> (Vec<String>, usize) {
    let (mut names, mut pages, mut next) = (Vec::new(), 0, Some(path.to_owned()));
    while let Some(url) = next {
        let page = arm.get(&url).await.body;
        names.extend(
            page["value"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()),
        );
        (pages, next) = (pages + 1, page["nextLink"].as_str().map(str::to_owned));
    }
    (names, pages)
}

async fn status_codes(arm: &Arm, vm: &str) -> Vec<Value> {
    let view = arm.get(&format!("{}/instanceView", vm_id(vm))).await.body;
    view["statuses"].as_array().unwrap().iter().map(|status| status["code"].clone()).collect()
}

fn spot(name: &str) -> Value {
    with(vm_body(name), "/properties/priority", json!("Spot"))
}

#[tokio::test]
async fn a_vm_takes_its_nic_and_disk_with_it() {
    let (azure, arm, _dir) = start().await;
    assert_eq!(arm.finish(arm.launch("a", &vm_body("a")).await).await["status"], "Succeeded");
    assert_eq!(azure.resources().disks[0].tags["team"], "a");
    assert_eq!(arm.get(&vm_id("A").to_uppercase()).await.body["name"], "a");
    assert_eq!(arm.delete(&nic_id("a")).await.refusal(), (400, "NicInUse"));
    assert_eq!(arm.delete(&id("Compute/disks/a")).await.status, 409);
    let moved = with(vm_body("a"), "/zones", json!(["1"]));
    assert_eq!(arm.put(&vm_id("a"), &moved).await.refusal(), (409, "PropertyChangeNotAllowed"));
    assert_eq!(arm.put(&vm_id("a"), &vm_body("a")).await.status, 200);

    arm.finish(arm.delete(&vm_id("a")).await).await;
    assert!(azure.resources().is_empty());
    assert_eq!(arm.delete(&vm_id("a")).await.status, 204);
}

#[tokio::test]
async fn a_wrong_vm_is_refused() {
    let (azure, arm, _dir) = start().await;
    let (size, image) =
        ("/properties/hardwareProfile/vmSize", "/properties/storageProfile/imageReference/id");
    let disk = "/properties/storageProfile/osDisk";
    let ephemeral = |gib: u32| {
        let settings = json!({"option": "Local", "placement": "ResourceDisk"});
        json!({"createOption": "FromImage", "caching": "ReadOnly", "diffDiskSettings": settings, "diskSizeGB": gib})
    };
    let gallery = |name: &str| json!(id(&format!("Compute/galleries/images/images/{name}")));
    let aks = |name: &str| {
        let id = format!("/CommunityGalleries/AKSUbuntu-38d80f77-467a-481f-a8d4-09b6d4220bd2/images/{name}");
        ("/properties/storageProfile/imageReference", json!({"communityGalleryImageId": id}))
    };
    let trusted_launch = json!({"securityType": "TrustedLaunch"});
    let unknown_keys = json!({"diskEncryptionSet": {"id": id("Compute/diskEncryptionSets/other")}});
    let cases = [
        (vec![(size, json!("Standard_Z9"))], "InvalidParameter"),
        (vec![(size, json!("Standard_D2pds_v5"))], "BadRequest"),
        (vec![(size, json!("Standard_D2_v2"))], "BadRequest"),
        (vec![(size, json!("Standard_D2s_v6")), (image, gallery("kubeadm-gen1"))], "BadRequest"),
        (vec![(image, gallery("kubeadm/versions/9.9.9"))], "GalleryImageNotFound"),
        (vec![(image, gallery("paid"))], "VMMarketplaceInvalidInput"),
        (vec![("/plan", json!({"name": "paid"}))], "VMMarketplaceInvalidInput"),
        (vec![(image, gallery("specialized"))], "InvalidParameter"),
        (vec![(image, gallery("windows"))], "InvalidParameter"),
        (vec![aks("2404gen2containerd"), ("/properties/securityProfile", trusted_launch)], "BadRequest"),
        (vec![aks("2404gen2TLcontainerd")], "BadRequest"),
        (vec![("/properties/storageProfile/osDisk/managedDisk", unknown_keys)], "ResourceNotFound"),
        (vec![("/zones", json!(["eastus-1"]))], "InvalidAvailabilityZone"),
        (vec![("/location", json!("westus"))], "LocationNotAvailableForResourceType"),
        (vec![("/tags", json!({"a/b": "c"}))], "InvalidTagNameCharacters"),
        (vec![("/tags", json!({"a": "", "A": ""}))], "DuplicateTagName"),
        (
            vec![("/identity", json!({"type": "UserAssigned", "userAssignedIdentities": {}}))],
            "InvalidParameter",
        ),
        (vec![(disk, ephemeral(76))], "NotSupported"),
        (vec![(disk, ephemeral(75)), ("/properties/priority", json!("Spot"))], "InvalidParameter"),
        (vec![("/properties/evictionPolicy", json!("Delete"))], "InvalidParameter"),
        (vec![("/properties/osProfile/linuxConfiguration/ssh", Value::Null)], "InvalidParameter"),
        (vec![("/properties/osProfile/customData", json!("AAAA".repeat(21_846)))], "InvalidParameter"),
        (
            vec![("/properties/storageProfile/osDisk/managedDisk", json!(7)), (size, json!(7))],
            "InvalidParameter",
        ),
        (vec![("/properties", json!([]))], "InvalidParameter"),
    ];
    for (index, (changes, code)) in cases.into_iter().enumerate() {
        let name = format!("vm-{index}");
        let body =
            changes.into_iter().fold(vm_body(&name), |body, (pointer, value)| with(body, pointer, value));
        assert_eq!(arm.launch(&name, &body).await.refusal().1, code, "case {index}");
    }
    assert_eq!(azure.resources().vms, []);

    arm.finish(arm.launch("fits", &with(vm_body("fits"), disk, ephemeral(75))).await).await;
    assert_eq!((azure.resources().vms.len(), azure.resources().disks.len()), (1, 0));
}

#[tokio::test]
async fn quota_refuses_a_vm_and_leaves_its_nic_reserved() {
    let (azure, arm, _dir) = start().await;
    azure.inject(Fault::NicReservation { time: PATIENCE }).unwrap();
    azure.inject(Fault::SetQuota { name: "standardDDSv5Family".into(), limit: 3 }).unwrap();
    assert_eq!(arm.launch("a", &vm_body("a")).await.status, 201);
    let refused = arm.launch("b", &vm_body("b")).await;
    assert_eq!(refused.refusal(), (409, "OperationNotAllowed"));
    assert!(refused.body.to_string().contains("Family Cores quota"));
    assert_eq!(arm.delete(&nic_id("b")).await.refusal(), (400, "NicReservedForAnotherVm"));
    assert_eq!(arm.put(&vm_id("b"), &spot("b")).await.status, 201, "spot takes no family quota");
}

#[tokio::test]
async fn a_failed_allocation_comes_through_the_operation_and_leaves_a_vm() {
    let (azure, arm, _dir) = start().await;
    let zone = Some("2".to_owned());
    azure
        .inject(Fault::FailAllocation { size: SIZE.into(), zone, error: AllocationError::Capacity })
        .unwrap();
    let operation = arm.finish(arm.launch("a", &vm_body("a")).await).await;
    assert_eq!(operation["error"]["code"], "ZonalAllocationFailed");
    assert_eq!(status_codes(&arm, "a").await, ["ProvisioningState/failed/ZonalAllocationFailed"]);
    let elsewhere = with(vm_body("b"), "/zones", json!(["1"]));
    assert_eq!(arm.finish(arm.launch("b", &elsewhere).await).await["status"], "Succeeded");
}

#[tokio::test]
async fn a_failed_script_leaves_the_vm_running() {
    let (azure, arm, _dir) = start().await;
    azure.inject(Fault::FailCse { count: 1 }).unwrap();
    for (name, status) in [("a", "Failed"), ("b", "Succeeded")] {
        arm.finish(arm.launch(name, &vm_body(name)).await).await;
        assert_eq!(arm.run_script(name, "secret").await["status"], status);
    }
    let failed = ["ProvisioningState/failed/VMExtensionProvisioningError", "PowerState/running"];
    assert_eq!(status_codes(&arm, "a").await, failed);
    assert!(!arm.get(&vm_id("b")).await.body.to_string().contains("protectedSettings"));
}

#[tokio::test]
async fn eviction_follows_the_policy_and_spares_regular_vms() {
    let (azure, arm, _dir) = start().await;
    arm.finish(arm.launch("spot", &spot("spot")).await).await;
    arm.finish(arm.launch("regular", &vm_body("regular")).await).await;
    let evict = |vm: &str, policy| azure.inject(Fault::EvictSpot { vm: vm.into(), policy });
    assert!(evict("regular", None).is_err());
    evict("spot", None).unwrap();
    assert_eq!(status_codes(&arm, "spot").await[1], "PowerState/deallocated");
    evict("spot", Some(Eviction::Delete)).unwrap();
    assert_eq!(arm.get(&vm_id("spot")).await.refusal(), (404, "ResourceNotFound"));
}

#[tokio::test]
async fn the_catalog_is_paged_and_shows_its_faults() {
    let (azure, arm, _dir) = start().await;
    let skus = format!("/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/skus");
    let listed = async || names(&arm, &skus).await.0.contains(&SIZE.to_owned());
    assert_eq!(names(&arm, &skus).await.1, 3);
    azure.inject(Fault::OmitSize { size: SIZE.into(), listings: 1 }).unwrap();
    assert_eq!([listed().await, listed().await], [false, true]);
    azure.inject(Fault::RetireSize { size: SIZE.into() }).unwrap();
    assert!(!listed().await);
    assert_eq!(arm.launch("a", &vm_body("a")).await.refusal(), (409, "SkuNotAvailable"));
    azure.inject(Fault::RestoreSize { size: SIZE.into() }).unwrap();
    assert!(listed().await);
    azure.inject(Fault::Catalog { mode: CatalogMode::Error }).unwrap();
    assert_eq!(arm.get(&skus).await.status, 500);
    assert!(azure.inject(Fault::RetireSize { size: "Standard_Z9".into() }).is_err());
}

#[tokio::test]
async fn long_lists_are_paged_and_stale_ones_miss_what_is_new() {
    let (azure, arm, _dir) = start().await;
    for index in 0..60 {
        let (name, age) = (format!("vm-{index}"), Duration::from_secs(if index < 20 { 3600 } else { 0 }));
        azure.inject(Fault::CreateResource { kind: ResourceKind::Vm, name, tags: vec![], age }).unwrap();
    }
    let vms = id("Compute/virtualMachines");
    let (all, pages) = names(&arm, &vms).await;
    assert_eq!((all.len(), pages), (60, 2));
    azure.inject(Fault::ArmChaos(Chaos { stale: 1.0, ..Chaos::default() })).unwrap();
    assert_eq!(names(&arm, &vms).await.0.len(), 20);
}

#[tokio::test]
async fn a_nic_cannot_join_a_deleted_pool() {
    let (azure, arm, _dir) = start().await;
    let pool =
        json!([{"id": id("Network/loadBalancers/kubernetes/backendAddressPools/aksOutboundBackendPool")}]);
    let nic =
        with(nic_body(), "/properties/ipConfigurations/0/properties/loadBalancerBackendAddressPools", pool);
    assert_eq!(arm.put(&nic_id("a"), &nic).await.status, 201);
    azure.inject(Fault::DeleteLbPool { pool: "aksOutboundBackendPool".into() }).unwrap();
    assert_eq!(arm.put(&nic_id("b"), &nic).await.refusal(), (400, "InvalidResourceReference"));
}

#[tokio::test]
async fn polling_one_vm_is_throttled() {
    let (_azure, arm, _dir) = start().await;
    for _ in 0..36 {
        assert_eq!(arm.get(&vm_id("a")).await.status, 404);
    }
    let mut answer = arm.get(&vm_id("a")).await;
    for _ in 0..10 {
        if answer.status != 429 {
            answer = arm.get(&vm_id("a")).await;
        }
    }
    assert!(answer.status == 429 && answer.headers.contains_key("retry-after"));
    assert_eq!(arm.get(&vm_id("b")).await.status, 404);
}

#[tokio::test]
async fn tokens_and_roles_are_checked() {
    let (azure, arm, _dir) = start().await;
    azure.inject(Fault::AzureRole { role: Role::Reader }).unwrap();
    assert_eq!(arm.get(&id("Compute/disks")).await.status, 200);
    assert_eq!(arm.put(&nic_id("a"), &nic_body()).await.refusal(), (403, "AuthorizationFailed"));
    azure.inject(Fault::ExpireTokens).unwrap();
    assert_eq!(arm.get(&id("Compute/disks")).await.refusal(), (401, "ExpiredAuthenticationToken"));
    assert_eq!(Arm::sign_in(azure.environment()).await.get(&id("Compute/disks")).await.status, 200);
}

#[tokio::test]
async fn the_nth_write_is_lost_before_or_after_its_effect() {
    for (after, nics) in [(false, 1), (true, 2)] {
        let (azure, arm, _dir) = start().await;
        azure.inject(Fault::KillAtWrite { nth: 2, after }).unwrap();
        assert_eq!(arm.put(&nic_id("a"), &nic_body()).await.status, 201);
        assert_eq!(arm.get(&nic_id("a")).await.status, 200);
        assert_eq!(arm.put(&nic_id("b"), &nic_body()).await.status, 504);
        assert_eq!(azure.resources().nics.len(), nics);
        assert_eq!(azure.requests()[2].code.as_deref(), Some("ControllerKilled"));
    }
}

#[tokio::test]
async fn chaos_repeats_with_its_seed() {
    let (azure, arm, _dir) = start().await;
    let mut runs = [Vec::new(), Vec::new()];
    for statuses in &mut runs {
        azure
            .inject(Fault::ArmChaos(Chaos { seed: 7, throttle: 0.3, error: 0.3, ..Chaos::default() }))
            .unwrap();
        for _ in 0..30 {
            statuses.push(arm.get(&id("Compute/disks")).await.status);
        }
    }
    assert_eq!(runs[0], runs[1]);
    assert!([200, 429, 500].iter().all(|status| runs[0].contains(status)));
}
