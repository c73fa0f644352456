//! The little that Tenon reads of a VM, NIC or disk. Everything is optional, so no reply fails to parse.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use tenon_api::Choice;
use tenon_cloud::{Instance, InstanceState};

use super::{Address, tags::Tags};
use crate::{
    arm::{Refusal, Scope},
    catalog::{capacity_type, zone_label},
};

pub(super) const EXTENSION: &str = "tenon-bootstrap";
pub(super) const EXTENSION_FAILED: &str = "VMExtensionProvisioningError";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Resource {
    #[serde(deserialize_with = "or_default")]
    pub name: String,
    #[serde(deserialize_with = "tags")]
    pub tags: Option<Tags>,
    zones: Option<Vec<String>>,
    /// The VM that a disk is attached to.
    managed_by: Option<String>,
    /// A VM's extensions.
    resources: Option<Vec<Resource>>,
    #[serde(deserialize_with = "or_default")]
    properties: Properties,
}

/// One null in a stranger's resource must not fail a whole listing.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

fn tags<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Tags>, D::Error> {
    let tags = Option::<BTreeMap<String, Option<String>>>::deserialize(input)?;
    Ok(tags.map(|tags| tags.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect()))
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Properties {
    provisioning_state: Option<String>,
    time_created: Option<String>,
    priority: Option<String>,
    capacity_reservation: Option<serde_json::Value>,
    hardware_profile: Option<HardwareProfile>,
    storage_profile: Option<StorageProfile>,
    instance_view: Option<View>,
    /// The VM that a NIC is attached to.
    virtual_machine: Option<Reference>,
    /// Set on OS disks only.
    os_type: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HardwareProfile {
    vm_size: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StorageProfile {
    image_reference: Option<Reference>,
    os_disk: Option<OsDisk>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct OsDisk {
    /// Set on an ephemeral disk only.
    diff_disk_settings: Option<serde::de::IgnoredAny>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    id: Option<String>,
    community_gallery_image_id: Option<String>,
    publisher: Option<String>,
    offer: Option<String>,
    sku: Option<String>,
    version: Option<String>,
}

impl Reference {
    fn image_id(&self) -> Option<String> {
        let urn = [&self.publisher, &self.offer, &self.sku, &self.version].map(Option::as_deref);
        let urn = urn.into_iter().collect::<Option<Vec<_>>>().map(|parts| parts.join(":"));
        self.community_gallery_image_id.clone().or_else(|| self.id.clone()).or(urn)
    }
}

/// The instance view of a VM, or of one of its extensions.
#[derive(Debug, Deserialize)]
struct View {
    name: Option<String>,
    statuses: Option<Vec<Status>>,
    extensions: Option<Vec<View>>,
}

#[derive(Debug, Deserialize)]
struct Status {
    code: Option<String>,
    message: Option<String>,
}

impl View {
    /// The rest of the first status code with this prefix, and the status's message.
    fn status(&self, prefix: &str) -> Option<(&str, &str)> {
        self.statuses.iter().flatten().find_map(|status| {
            Some((status.code.as_ref()?.strip_prefix(prefix)?, status.message.as_deref().unwrap_or_default()))
        })
    }
}

/// How far Tenon's own extension has got.
#[derive(Debug, PartialEq)]
pub(super) enum Script {
    Absent,
    Running,
    Succeeded,
    Failed(String),
}

impl Resource {
    pub fn reservation_group(&self) -> Option<&str> {
        self.properties.capacity_reservation.as_ref()?["capacityReservationGroup"]["id"].as_str()
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags
            .iter()
            .flatten()
            .find(|(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.as_str())
    }

    pub fn is(&self, state: &str) -> bool {
        self.properties.provisioning_state.as_ref().is_some_and(|actual| actual.eq_ignore_ascii_case(state))
    }

    /// The ID of the VM, or of whatever else manages the resource.
    pub fn attached_to(&self) -> Option<&str> {
        let vm = self.properties.virtual_machine.as_ref().and_then(|vm| vm.id.as_deref());
        vm.or(self.managed_by.as_deref()).filter(|id| !id.is_empty())
    }

    pub fn is_os_disk(&self) -> bool {
        self.properties.os_type.is_some()
    }

    fn power(&self) -> Option<&str> {
        Some(self.properties.instance_view.as_ref()?.status("PowerState/")?.0)
    }

    pub fn runs_on_ephemeral_disk(&self) -> bool {
        let disk = self.properties.storage_profile.as_ref().and_then(|profile| profile.os_disk.as_ref());
        self.power() == Some("running") && disk.is_some_and(|disk| disk.diff_disk_settings.is_some())
    }

    /// Why the VM never came up. `Failed` alone describes the last operation, which may have been a
    /// tag update on a healthy VM.
    pub fn failed_create(&self) -> Option<Refusal> {
        let view = self.properties.instance_view.as_ref().filter(|_| self.is("Failed"))?;
        let (code, message) =
            view.status("ProvisioningState/failed/").unwrap_or(("Failed", "no cause given"));
        (!matches!(self.power(), Some("running" | "starting"))).then(|| Refusal::new(code, message))
    }

    pub fn script(&self) -> Script {
        let views = self.properties.instance_view.iter().flat_map(|view| view.extensions.iter().flatten());
        let view = views
            .into_iter()
            .find(|view| view.name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(EXTENSION)));
        let declared =
            self.resources.iter().flatten().find(|extension| extension.name.eq_ignore_ascii_case(EXTENSION));
        match (view.and_then(|view| view.status("ProvisioningState/")), declared) {
            (Some((state, message)), _) if state.starts_with("failed") => Script::Failed(message.into()),
            (Some(("succeeded", _)), _) => Script::Succeeded,
            (_, Some(extension)) if extension.is("Failed") => {
                Script::Failed("the extension failed and gave no cause".into())
            }
            (_, Some(extension)) if extension.is("Succeeded") => Script::Succeeded,
            (_, None) if view.is_none() => Script::Absent,
            _ => Script::Running,
        }
    }

    pub fn choice(&self, scope: &Scope) -> Choice {
        let Properties { hardware_profile, priority, .. } = &self.properties;
        Choice {
            instance_type: hardware_profile
                .as_ref()
                .and_then(|profile| profile.vm_size.clone())
                .unwrap_or_default(),
            zone: zone_label(&scope.location, self.zones.iter().flatten().next().map(String::as_str)),
            capacity_type: capacity_type(priority.as_deref() == Some("Spot")).into(),
        }
    }

    pub fn instance(&self, address: &Address<'_>) -> Instance {
        let image =
            self.properties.storage_profile.as_ref().and_then(|profile| profile.image_reference.as_ref());
        Instance {
            claim: address.claim.into(),
            provider_id: address.provider_id(),
            choice: self.choice(&address.scope),
            state: match self.power() {
                _ if self.is("Deleting") => InstanceState::Deleting,
                Some("deallocated" | "deallocating") => InstanceState::Stopped,
                _ => InstanceState::Alive,
            },
            created_at: self.properties.time_created.as_ref().and_then(|time| time.parse().ok()),
            image_id: image.and_then(Reference::image_id),
            ..Instance::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn failed_vm(view: Value) -> Resource {
        serde_json::from_value(json!({"properties": {"provisioningState": "Failed", "instanceView": view}}))
            .unwrap()
    }

    #[test]
    fn nulls_read_as_empty() {
        let odd = json!({"name": null, "properties": null, "tags": {"team": null}});
        assert_eq!(serde_json::from_value::<Resource>(odd).unwrap().tag("team"), Some(""));
    }

    #[test]
    fn a_failed_vm_is_a_failed_create_only_if_it_is_not_running() {
        let failure = json!({"code": "ProvisioningState/failed/AllocationFailed", "level": "Novel"});
        let stillborn = failed_vm(json!({"statuses": [failure]}));
        assert_eq!(stillborn.failed_create().unwrap().code, "AllocationFailed");
        for power in ["PowerState/running", "PowerState/starting"] {
            assert!(failed_vm(json!({"statuses": [failure, {"code": power}]})).failed_create().is_none());
        }
        assert!(failed_vm(Value::Null).failed_create().is_none());
    }

    #[test]
    fn a_vm_runs_on_an_ephemeral_disk_only_if_azure_says_both() {
        let ephemeral = json!({"diffDiskSettings": {"option": "Local"}});
        for (power, disk, expected) in [
            ("PowerState/running", &ephemeral, true),
            ("PowerState/starting", &ephemeral, false),
            ("ProvisioningState/updating", &ephemeral, false),
            ("PowerState/running", &json!({"diffDiskSettings": null}), false),
            ("PowerState/running", &Value::Null, false),
        ] {
            let properties =
                json!({"instanceView": {"statuses": [{"code": power}]}, "storageProfile": {"osDisk": disk}});
            let vm: Resource = serde_json::from_value(json!({"properties": properties})).unwrap();
            assert_eq!(vm.runs_on_ephemeral_disk(), expected, "{power} {disk}");
        }
    }

    #[test]
    fn only_tenons_own_extension_can_fail_the_bootstrap() {
        let with = |name| {
            failed_vm(
                json!({"extensions": [{"name": name, "statuses": [{"code": "ProvisioningState/failed/0", "message": "m"}]}]}),
            )
        };
        assert_eq!(with("Tenon-Bootstrap").script(), Script::Failed("m".into()));
        assert_eq!(with("AzureMonitorLinuxAgent").script(), Script::Absent);
    }
}
