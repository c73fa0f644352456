//! Checks the body of a VM PUT.

use base64::prelude::*;
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::nics::NETWORK_INTERFACES;
use super::protocol::{
    Outcome, Reply, Request, bad, check_name, conflict, id, invalid, items, key_of, not_found, text,
};
use super::{LOCATION, Size, ZONES};
use crate::Eviction;

const IMAGE_GIB: u64 = 30;
const LARGEST_EPHEMERAL_GIB: u64 = 2040;
const DISK_ENCRYPTION_SETS: &str = "Microsoft.Compute/diskEncryptionSets";
/// The name of the only one.
const DISK_ENCRYPTION_SET: &str = "nodes";

/// What cannot change in a VM's life.
#[derive(Clone)]
pub(super) struct VmSpec {
    pub size: Size,
    pub zone: Option<String>,
    /// Set for spot VMs only.
    pub eviction: Option<Eviction>,
    /// Whether it is associated with the capacity reservation group.
    pub is_reserved: bool,
    pub image_version: String,
    pub computer_name: String,
    pub custom_data: Option<String>,
    pub nic: String,
    pub delete_nic: bool,
    pub os_disk: OsDisk,
}

#[derive(Clone)]
pub(super) struct OsDisk {
    pub name: String,
    pub size_gib: u64,
    pub ephemeral: bool,
    pub delete: bool,
}

/// The key of the NIC that a VM PUT names.
pub(super) fn nic_key(request: &Request) -> Option<String> {
    key_of(NETWORK_INTERFACES, request.text("/properties/networkProfile/networkInterfaces/0/id")?)
}

impl Cloud {
    pub fn vm_spec(&self, request: &Request, name: &str) -> Outcome<VmSpec> {
        check_name(name, 64)?;
        request.check_location()?;
        check_identity(&request.body["identity"])?;
        let properties = &request.body["properties"];
        let wanted = text(properties, "/hardwareProfile/vmSize").unwrap_or_default();
        let size =
            self.size(wanted).ok_or_else(|| invalid("vmSize", format!("'{wanted}' is not a VM size")))?;
        let zone = match items(&request.body, "/zones") {
            [] => None,
            [Value::String(zone)] if ZONES.contains(&zone.as_str()) => Some(zone.clone()),
            _ => {
                return Err(bad(
                    "InvalidAvailabilityZone",
                    "A VM takes at most one of the zones '1', '2' and '3'.",
                ));
            }
        };
        let image_version = self.resolve_image(&request.body, size)?;
        let os_disk = os_disk(properties, name, size)?;
        let eviction = eviction(properties)?;
        if os_disk.ephemeral && eviction == Some(Eviction::Deallocate) {
            return Err(invalid(
                "evictionPolicy",
                "a spot VM with an ephemeral OS disk needs the policy Delete",
            ));
        }
        let (computer_name, custom_data) = os_profile(&properties["osProfile"])?;
        Ok(VmSpec {
            nic: self.attachable_nic(request, name, size)?,
            delete_nic: text(properties, "/networkProfile/networkInterfaces/0/properties/deleteOption")
                == Some("Delete"),
            is_reserved: self.faults.check_association(properties, &(size.name.clone(), zone.clone()))?,
            size: size.clone(),
            zone,
            eviction,
            image_version,
            computer_name,
            custom_data,
            os_disk,
        })
    }

    fn attachable_nic(&self, request: &Request, vm: &str, size: &Size) -> Outcome<String> {
        let key =
            nic_key(request).ok_or_else(|| invalid("networkProfile", "it names no NIC in this group"))?;
        let nic = self.nics.get(&key).filter(|nic| !nic.deleting);
        let nic =
            nic.ok_or_else(|| bad("InvalidResourceReference", format!("The NIC {key} was not found.")))?;
        if let Some(other) = nic.vm.as_ref().filter(|other| !other.eq_ignore_ascii_case(vm)) {
            return Err(bad(
                "NicInUse",
                format!("Network Interface {key} is used by the virtual machine {other}."),
            ));
        }
        if nic.properties["enableAcceleratedNetworking"] == true && !size.accelerated_networking {
            let message =
                format!("The size {} is not compatible with accelerated networking on {key}.", size.name);
            return Err(bad("VMSizeIsNotPermittedToEnableAcceleratedNetworking", message));
        }
        Ok(key)
    }
}

pub(super) fn disk_encryption_set(request: &Request, name: &str) -> Outcome {
    request.check_api_version(&["2023-04-02", "2023-10-02", "2024-03-02"])?;
    if name != DISK_ENCRYPTION_SET {
        return Err(not_found(DISK_ENCRYPTION_SETS, name));
    }
    Ok(Reply::ok(json!({"id": id(DISK_ENCRYPTION_SETS, name), "name": name, "location": LOCATION})))
}

fn check_identity(identity: &Value) -> Outcome<()> {
    if !text(identity, "/type").is_some_and(|kind| kind.contains("UserAssigned")) {
        return Ok(());
    }
    let well_formed =
        |id: &String| id.to_lowercase().contains("/microsoft.managedidentity/userassignedidentities/");
    match identity["userAssignedIdentities"].as_object() {
        Some(ids) if !ids.is_empty() && ids.keys().all(well_formed) => Ok(()),
        _ => Err(invalid("identity", "the type UserAssigned needs the resource ids of identities")),
    }
}

fn eviction(properties: &Value) -> Outcome<Option<Eviction>> {
    match (text(properties, "/priority").unwrap_or("Regular"), text(properties, "/evictionPolicy")) {
        ("Regular", None) if properties["billingProfile"].is_null() => Ok(None),
        ("Regular", _) => Err(invalid("priority", "evictionPolicy and billingProfile are for spot VMs only")),
        ("Spot", Some("Delete")) => Ok(Some(Eviction::Delete)),
        ("Spot", None | Some("Deallocate")) => Ok(Some(Eviction::Deallocate)),
        _ => Err(invalid("priority", "it is Regular, or Spot with the policy Delete or Deallocate")),
    }
}

fn os_disk(properties: &Value, vm: &str, size: &Size) -> Outcome<OsDisk> {
    let disk = &properties["storageProfile"]["osDisk"];
    if disk["createOption"] != "FromImage" {
        return Err(invalid("osDisk.createOption", "it must be FromImage"));
    }
    let name = text(disk, "/name").map_or_else(|| format!("{vm}_OsDisk_1"), str::to_owned);
    check_name(&name, 80)?;
    let size_gib = disk["diskSizeGB"].as_u64().unwrap_or(IMAGE_GIB);
    if !(IMAGE_GIB..=4095).contains(&size_gib) {
        return Err(invalid(
            "osDisk.diskSizeGB",
            format!("{size_gib} is not from {IMAGE_GIB}, the image's, to 4095"),
        ));
    }
    let account = text(disk, "/managedDisk/storageAccountType").unwrap_or_default();
    if account.starts_with("Premium") && !size.premium_storage {
        let message =
            format!("The storage account type {account} is not supported for the VM size {}.", size.name);
        return Err(conflict("OperationNotAllowed", message));
    }
    if let Some(set) = text(disk, "/managedDisk/diskEncryptionSet/id")
        && !set.eq_ignore_ascii_case(&id(DISK_ENCRYPTION_SETS, DISK_ENCRYPTION_SET))
    {
        return Err(not_found(DISK_ENCRYPTION_SETS, set));
    }
    let ephemeral = !disk["diffDiskSettings"].is_null();
    if ephemeral {
        if disk["diffDiskSettings"]["option"] != "Local" || disk["caching"] != "ReadOnly" {
            return Err(invalid(
                "osDisk",
                "an ephemeral disk needs the option Local and the caching ReadOnly",
            ));
        }
        let placement = text(disk, "/diffDiskSettings/placement");
        let trusted_launch = properties["securityProfile"]["securityType"] == "TrustedLaunch";
        let room_gib = (size.placements())
            .find(|(name, _)| placement.map_or(*name != "NvmeDisk", |wanted| wanted == *name))
            .map_or(0, |(_, mib)| (mib / 1024 - u64::from(trusted_launch)).min(LARGEST_EPHEMERAL_GIB));
        if size_gib > room_gib {
            let message = format!(
                "OS disk of Ephemeral VM with size greater than {room_gib} GB is not allowed for VM size {} \
                 when the DiffDiskPlacement is {}.",
                size.name,
                placement.unwrap_or("CacheDisk")
            );
            return Err(bad("NotSupported", message));
        }
    }
    Ok(OsDisk { name, size_gib, ephemeral, delete: disk["deleteOption"] == "Delete" })
}

/// The computer's name, and the decoded custom data.
fn os_profile(profile: &Value) -> Outcome<(String, Option<String>)> {
    let name = text(profile, "/computerName").unwrap_or_default();
    if name.is_empty()
        || name.len() > 64
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
    {
        return Err(invalid("computerName", "a Linux host name has 1 to 64 letters, digits, '-' or '.'"));
    }
    let user = text(profile, "/adminUsername").unwrap_or_default();
    if ["", "admin", "administrator", "root"].contains(&user) {
        return Err(invalid("adminUsername", format!("'{user}' is not allowed")));
    }
    let keys = items(profile, "/linuxConfiguration/ssh/publicKeys");
    let passwords = profile["linuxConfiguration"]["disablePasswordAuthentication"] != true;
    if keys.is_empty() && !(passwords && profile["adminPassword"].is_string()) {
        return Err(invalid(
            "linuxConfiguration",
            "authentication by SSH key or by password must be enabled",
        ));
    }
    for key in keys {
        if key["path"] != format!("/home/{user}/.ssh/authorized_keys").as_str() {
            return Err(invalid(
                "linuxConfiguration.ssh.publicKeys.path",
                "it is not the user's authorized_keys",
            ));
        }
        if !text(key, "/keyData")
            .is_some_and(|data| data.starts_with("ssh-rsa ") || data.starts_with("ssh-ed25519 "))
        {
            return Err(invalid(
                "linuxConfiguration.ssh.publicKeys.keyData",
                "it is not an RSA or Ed25519 key",
            ));
        }
    }
    let custom_data =
        text(profile, "/customData").map(|data| decode("customData", data, 65_535)).transpose()?;
    Ok((name.to_owned(), custom_data))
}

pub(super) fn decode(parameter: &str, encoded: &str, most_bytes: usize) -> Outcome<String> {
    let bytes = BASE64_STANDARD.decode(encoded).ok().filter(|bytes| bytes.len() <= most_bytes);
    let bytes = bytes
        .ok_or_else(|| invalid(parameter, format!("it must be Base64 of at most {most_bytes} bytes")))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
