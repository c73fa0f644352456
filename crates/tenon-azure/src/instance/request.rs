//! The bodies of the requests that make a machine.

use azure_core::auth::Secret;
use azure_mgmt_compute::models as compute;
use base64::{Engine, prelude::BASE64_STANDARD};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};
use tenon_api::{Choice, names::SPOT};
use tenon_cloud::CloudError;

use super::tags::Tags;
use crate::{
    arm::{Kind, Scope},
    catalog::{Placement, Sku},
    class::{NetworkPlugin, Resolved, ResolvedImage, Urn},
};

const ADMIN: &str = "azureuser";

pub(super) struct Machine<'a> {
    pub scope: &'a Scope,
    pub name: &'a str,
    pub class: &'a Resolved,
    pub sku: &'a Sku,
    pub choice: &'a Choice,
    pub image: &'a ResolvedImage,
    /// `None` for a managed OS disk.
    pub placement: Option<Placement>,
    pub tags: Tags,
    pub custom_data: Option<Secret>,
    /// The ID of the capacity reservation group to associate it with.
    pub reservation_group: Option<&'a str>,
}

impl Machine<'_> {
    pub fn nic(&self, pools: &[String]) -> Value {
        let spec = &self.class.spec;
        let plugin = spec.bootstrap.aks.as_ref().and_then(|aks| aks.network_plugin);
        // With that plugin each pod takes one of the NIC's addresses.
        let addresses = if plugin == Some(NetworkPlugin::NodeSubnet) { spec.pods_per_node() } else { 1 };
        let configuration = |index: i32| {
            let pools = pools.iter().filter(|_| index == 0).map(|id| json!({"id": id}));
            json!({"name": format!("ipconfig{index}"), "properties": {
                "primary": index == 0,
                "privateIPAllocationMethod": "Dynamic",
                "subnet": {"id": self.class.subnet_id},
                "loadBalancerBackendAddressPools": pools.collect::<Vec<_>>(),
            }})
        };
        without_nulls(json!({"location": self.scope.location, "tags": self.tags, "properties": {
            "enableAcceleratedNetworking": self.sku.accelerated_networking,
            "enableIPForwarding": spec.enable_ip_forwarding,
            "networkSecurityGroup": self.class.security_group().map(|id| json!({"id": id})),
            "ipConfigurations": (0..addresses).map(configuration).collect::<Vec<_>>(),
        }}))
    }

    pub fn vm(&self) -> Result<Value, CloudError> {
        let spec = &self.class.spec;
        let spot = self.choice.capacity_type == SPOT;
        let nic = compute::NetworkInterfaceReference {
            sub_resource: compute::SubResource { id: Some(self.scope.id(Kind::Nic, self.name)) },
            properties: Some(compute::NetworkInterfaceReferenceProperties {
                primary: Some(true),
                delete_option: Some(compute::network_interface_reference_properties::DeleteOption::Delete),
            }),
        };
        let size = compute::hardware_profile::VmSize::UnknownValue(self.sku.name.clone());
        let properties = compute::VirtualMachineProperties {
            hardware_profile: Some(compute::HardwareProfile { vm_size: Some(size), ..Default::default() }),
            storage_profile: Some(self.storage()),
            os_profile: Some(self.operating_system()?),
            network_profile: Some(compute::NetworkProfile {
                network_interfaces: vec![nic],
                ..Default::default()
            }),
            security_profile: self.security(),
            // Without a storage account, Azure keeps the log itself.
            diagnostics_profile: (spec.boot_diagnostics == Some(true)).then_some(
                compute::DiagnosticsProfile {
                    boot_diagnostics: Some(compute::BootDiagnostics {
                        enabled: Some(true),
                        storage_uri: None,
                    }),
                },
            ),
            additional_capabilities: (spec.ultra_ssd_enabled.filter(|enabled| *enabled)).map(|_| {
                compute::AdditionalCapabilities { ultra_ssd_enabled: Some(true), ..Default::default() }
            }),
            priority: Some(if spot { compute::Priority::Spot } else { compute::Priority::Regular }),
            capacity_reservation: self.reservation_group.map(|id| compute::CapacityReservationProfile {
                capacity_reservation_group: Some(compute::SubResource { id: Some(id.to_owned()) }),
            }),
            eviction_policy: spot.then_some(compute::EvictionPolicy::Delete),
            billing_profile: spot.then_some(compute::BillingProfile { max_price: Some(-1.0) }),
            ..Default::default()
        };
        let zone = self.choice.zone.rsplit_once('-').map(|(_, number)| [number]);
        // The SDK's model of an identity cannot hold user-assigned ones.
        let kubelet =
            spec.bootstrap.aks.iter().filter_map(|aks| Some(&aks.kubelet_identity.as_ref()?.resource_id));
        let mut identities: Vec<_> = spec.identities.iter().chain(kubelet).collect();
        identities.sort_by_key(|id| id.to_lowercase());
        identities.dedup_by_key(|id| id.to_lowercase());
        let identities: serde_json::Map<_, _> =
            identities.into_iter().map(|id| (id.clone(), json!({}))).collect();
        Ok(without_nulls(json!({
            "location": self.scope.location,
            "zones": zone,
            "plan": self.image.plan,
            "tags": self.tags,
            "identity": (!identities.is_empty()).then(|| json!({"type": "UserAssigned", "userAssignedIdentities": identities})),
            "properties": properties,
        })))
    }

    fn storage(&self) -> compute::StorageProfile {
        let mut disk = compute::OsDisk::new(compute::CreateOption::FromImage);
        disk.name = Some(self.name.into());
        disk.disk_size_gb = Some(self.class.spec.os_disk_gib());
        disk.delete_option = Some(compute::DeleteOption::Delete);
        if let Some(placement) = self.placement {
            disk.caching = Some(compute::Caching::ReadOnly);
            disk.diff_disk_settings = Some(compute::DiffDiskSettings {
                option: Some(compute::DiffDiskOption::Local),
                placement: Some(match placement {
                    Placement::Nvme => compute::DiffDiskPlacement::NvmeDisk,
                    Placement::Cache => compute::DiffDiskPlacement::CacheDisk,
                    Placement::Resource => compute::DiffDiskPlacement::ResourceDisk,
                }),
            });
        } else {
            use compute::StorageAccountType::{PremiumLrs, StandardSsdLrs};
            let storage_account_type =
                Some(if self.sku.premium_storage { PremiumLrs } else { StandardSsdLrs });
            disk.caching = Some(compute::Caching::ReadWrite);
            disk.managed_disk =
                Some(compute::ManagedDiskParameters { storage_account_type, ..Default::default() });
        }
        if let Some(id) = &self.class.spec.disk_encryption_set_id {
            // An ephemeral disk takes its key here too.
            disk.managed_disk.get_or_insert_default().disk_encryption_set =
                Some(compute::DiskEncryptionSetParameters {
                    sub_resource: compute::SubResource { id: Some(id.clone()) },
                });
        }
        compute::StorageProfile {
            image_reference: Some(image_reference(self.image)),
            os_disk: Some(disk),
            disk_controller_type: self.sku.needs_nvme.then_some(compute::DiskControllerType::NvMe),
            ..Default::default()
        }
    }

    fn operating_system(&self) -> Result<compute::OsProfile, CloudError> {
        let mut keys = self.class.spec.ssh_public_keys.clone();
        if keys.is_empty() {
            keys.push(unusable_key()?);
        }
        let path = format!("/home/{ADMIN}/.ssh/authorized_keys");
        let public_keys = keys
            .into_iter()
            .map(|key| compute::SshPublicKey { path: Some(path.clone()), key_data: Some(key) });
        Ok(compute::OsProfile {
            computer_name: Some(self.name.into()),
            admin_username: Some(ADMIN.into()),
            custom_data: self.custom_data.as_ref().map(|data| BASE64_STANDARD.encode(data.secret())),
            linux_configuration: Some(compute::LinuxConfiguration {
                disable_password_authentication: Some(true),
                ssh: Some(compute::SshConfiguration { public_keys: public_keys.collect() }),
                ..Default::default()
            }),
            ..Default::default()
        })
    }

    fn security(&self) -> Option<compute::SecurityProfile> {
        let spec = &self.class.spec;
        let profile = compute::SecurityProfile {
            encryption_at_host: spec.encrypts_at_host().then_some(true),
            security_type: spec
                .trusted_launch()
                .map(|_| compute::security_profile::SecurityType::TrustedLaunch),
            uefi_settings: spec.trusted_launch().map(|features| compute::UefiSettings {
                secure_boot_enabled: Some(features.secure_boot == Some(true)),
                v_tpm_enabled: Some(features.vtpm == Some(true)),
            }),
            ..Default::default()
        };
        (profile != compute::SecurityProfile::default()).then_some(profile)
    }
}

fn image_reference(image: &ResolvedImage) -> compute::ImageReference {
    let mut reference = compute::ImageReference::default();
    if let Some(Urn { publisher, offer, sku, version }) = Urn::parse(&image.id) {
        reference.publisher = Some(publisher.into());
        reference.offer = Some(offer.into());
        reference.sku = Some(sku.into());
        reference.version = version.map(Into::into);
    } else if image.is_community() {
        reference.community_gallery_image_id = Some(image.id.clone());
    } else {
        reference.sub_resource.id = Some(image.id.clone());
    }
    reference
}

pub(super) fn extension(location: &str, protected_settings: Value) -> Value {
    let properties = compute::VirtualMachineExtensionProperties {
        publisher: Some("Microsoft.Azure.Extensions".into()),
        type_: Some("CustomScript".into()),
        type_handler_version: Some("2.0".into()),
        auto_upgrade_minor_version: Some(true),
        settings: Some(json!({})),
        protected_settings: Some(protected_settings),
        ..Default::default()
    };
    json!({"location": location, "properties": properties})
}

/// Azure insists on a key or a password. Nobody keeps this key's private half.
fn unusable_key() -> Result<String, CloudError> {
    let pair =
        Ed25519KeyPair::from_seed_unchecked(&crate::random_bytes::<32>()?).map_err(CloudError::retry)?;
    let blob = [b"\0\0\0\x0bssh-ed25519\0\0\0\x20", pair.public_key().as_ref()].concat();
    Ok(format!("ssh-ed25519 {}", BASE64_STANDARD.encode(blob)))
}

fn without_nulls(mut value: Value) -> Value {
    if let Value::Object(object) = &mut value {
        object.retain(|_, field| !field.is_null());
        object.values_mut().for_each(|field| *field = without_nulls(field.take()));
    }
    value
}
