//! Virtual machines.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::disks::{DISKS, Disk};
use super::extensions::Extension;
use super::guest::Guest;
use super::operations::preempted;
use super::protocol::{ArmError, Outcome, Reply, Request, Tags, bad, conflict, id, not_found};
use super::vm_spec::{VmSpec, nic_key};
use super::{LOCATION, RESOURCE_GROUP};
use crate::support::uuid;

pub(super) const VIRTUAL_MACHINES: &str = "Microsoft.Compute/virtualMachines";
const IMMUTABLE: [&str; 6] = [
    "/zones",
    "/properties/priority",
    "/properties/storageProfile/imageReference",
    "/properties/storageProfile/osDisk/name",
    "/properties/osProfile/customData",
    "/properties/osProfile/linuxConfiguration",
];

/// How the latest operation on a VM or an extension stands.
#[derive(Clone)]
pub(super) enum Provisioning {
    Creating,
    Updating,
    Succeeded,
    Failed(ArmError),
    Deleting,
}

pub(super) struct Vm {
    pub name: String,
    pub uid: String,
    pub spec: VmSpec,
    /// The body of the PUT that created it.
    body: Value,
    pub tags: Tags,
    pub created: Timestamp,
    pub provisioning: Provisioning,
    /// Absent until the VM is allocated.
    pub power: Option<&'static str>,
    pub extensions: BTreeMap<String, Extension>,
    pub guest: Guest,
}

impl Provisioning {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Creating => "Creating",
            Self::Updating => "Updating",
            Self::Succeeded => "Succeeded",
            Self::Failed(_) => "Failed",
            Self::Deleting => "Deleting",
        }
    }

    pub fn after(outcome: &Outcome<()>) -> Self {
        outcome.clone().map_or_else(Self::Failed, |()| Self::Succeeded)
    }

    /// The entry in an instance view.
    pub fn status(&self) -> Value {
        let state = self.name().to_lowercase();
        let mut status = json!({
            "code": format!("ProvisioningState/{state}"),
            "level": "Info",
            "displayStatus": format!("Provisioning {state}"),
        });
        if let Self::Failed(error) = self {
            status["code"] = format!("ProvisioningState/failed/{}", error.code).into();
            status["level"] = "Error".into();
            status["message"] = error.message.as_str().into();
        }
        status
    }
}

impl Vm {
    pub fn is_deleting(&self) -> bool {
        matches!(self.provisioning, Provisioning::Deleting)
    }

    pub fn check_not_deleting(&self) -> Outcome<()> {
        let message =
            || format!("The operation is not allowed on VM '{}', which is marked for deletion.", self.name);
        if self.is_deleting() { Err(conflict("OperationNotAllowed", message())) } else { Ok(()) }
    }

    pub fn document(&self) -> Value {
        let mut document = self.body.clone();
        document["id"] = id(VIRTUAL_MACHINES, &self.name).into();
        document["name"] = self.name.as_str().into();
        document["type"] = VIRTUAL_MACHINES.into();
        document["location"] = LOCATION.into();
        document["tags"] = json!(self.tags);
        let properties = &mut document["properties"];
        properties["vmId"] = self.uid.as_str().into();
        properties["timeCreated"] = json!(self.created);
        properties["provisioningState"] = self.provisioning.name().into();
        if let Some(profile) = properties["osProfile"].as_object_mut() {
            profile.retain(|key, _| key != "customData" && key != "adminPassword");
        }
        let (storage, disk) = (&mut properties["storageProfile"], &self.spec.os_disk);
        storage["imageReference"]["exactVersion"] = self.spec.image_version.as_str().into();
        storage["osDisk"]["name"] = disk.name.as_str().into();
        storage["osDisk"]["osType"] = "Linux".into();
        let managed = storage["osDisk"]["managedDisk"].take();
        let account = managed["storageAccountType"].as_str().unwrap_or("Standard_LRS");
        storage["osDisk"]["managedDisk"] =
            json!({"id": id(DISKS, &disk.name), "storageAccountType": account});
        if let Some(set) = managed.get("diskEncryptionSet") {
            storage["osDisk"]["managedDisk"]["diskEncryptionSet"] = set.clone();
        }
        if !self.extensions.is_empty() {
            document["resources"] = self.extension_documents().into();
        }
        document
    }

    pub fn instance_view(&self) -> Value {
        let power = self.power.map(|state| {
            json!({"code": format!("PowerState/{state}"), "level": "Info", "displayStatus": format!("VM {state}")})
        });
        json!({
            "computerName": self.spec.computer_name,
            "statuses": std::iter::once(self.provisioning.status()).chain(power).collect::<Vec<_>>(),
            "extensions": self.extensions.values().map(Extension::instance_view).collect::<Vec<_>>(),
        })
    }
}

impl Cloud {
    pub fn vm(&mut self, key: &str) -> Outcome<&mut Vm> {
        self.vms.get_mut(key).ok_or_else(|| not_found(VIRTUAL_MACHINES, key))
    }

    /// The VM that an operation began on, unless it was deleted since.
    pub fn same_vm(&mut self, key: &str, uid: &str) -> Outcome<&mut Vm> {
        self.vms.get_mut(key).filter(|vm| vm.uid == uid && !vm.is_deleting()).ok_or_else(preempted)
    }

    pub fn list_vms(&self, request: &Request) -> Outcome {
        if request.parameter("$expand").is_some() {
            return Err(bad("BadRequest", "$expand=instanceView is supported only with a scale set filter."));
        }
        Ok(request.page(&self.vms, |vm| {
            // Azure's lists spell the group in capitals.
            let id =
                id(VIRTUAL_MACHINES, &vm.name).replacen(RESOURCE_GROUP, &RESOURCE_GROUP.to_uppercase(), 1);
            let mut document = request.sees(vm.created).then(|| vm.document())?;
            document["id"] = id.into();
            Some(document)
        }))
    }

    pub fn get_vm(&mut self, request: &Request, key: &str) -> Outcome {
        let vm = self.vm(key)?;
        if !request.sees(vm.created) {
            return Err(not_found(VIRTUAL_MACHINES, key));
        }
        let mut document = vm.document();
        if request.parameter("$expand") == Some("instanceView") {
            document["properties"]["instanceView"] = vm.instance_view();
        }
        Ok(Reply::ok(document))
    }

    pub fn put_vm(&mut self, request: &Request, name: &str) -> Outcome {
        let key = name.to_lowercase();
        if let Some(vm) = self.vms.get(&key) {
            vm.check_not_deleting()?;
            let size = "/properties/hardwareProfile/vmSize";
            let changed = |pointer: &&str| vm.body.pointer(pointer) != request.body.pointer(pointer);
            if let Some(pointer) = IMMUTABLE.into_iter().chain([size]).find(changed) {
                let property = pointer.trim_start_matches("/properties")[1..].replace('/', ".");
                return Err(conflict(
                    "PropertyChangeNotAllowed",
                    format!("Changing property '{property}' is not allowed."),
                ));
            }
            return self.update_vm(request, &key);
        }
        self.create_vm(request, name).inspect_err(|_| {
            let unattached = |nic: &String| self.nics.get(nic).is_some_and(|nic| nic.vm.is_none());
            if let Some(nic) = nic_key(request).filter(unattached) {
                self.release_nic(&nic);
            }
        })
    }

    fn create_vm(&mut self, request: &Request, name: &str) -> Outcome {
        // Policy is evaluated before Compute sees the request.
        let size = request.text("/properties/hardwareProfile/vmSize").unwrap_or_default();
        self.faults.check_size_policy(name, size)?;
        let spec = self.vm_spec(request, name)?;
        let tags = request.tags(&self.faults.forced_tags)?.unwrap_or_default();
        if self.disks.contains_key(&spec.os_disk.name.to_lowercase()) {
            return Err(conflict(
                "Conflict",
                format!("Disk {} already exists in the group.", spec.os_disk.name),
            ));
        }
        self.faults.check_offered(&spec)?;
        let allocation = if self.has_unit_for(&spec) {
            Ok(())
        } else {
            self.check_quota(&spec.size, spec.eviction.is_some())?;
            self.check_capacity(&spec)
        };
        let vm = self.add_vm(name, spec, request.body.clone(), tags);
        let (reply, key, uid) = (Reply::new(201, Some(vm.document())), name.to_lowercase(), vm.uid.clone());
        Ok(self.operate(reply, move |cloud| {
            let vm = cloud.same_vm(&key, &uid)?;
            vm.provisioning = Provisioning::after(&allocation);
            match allocation {
                Ok(()) => cloud.boot(&key),
                Err(_) => vm.guest.power_off(),
            }
            allocation
        }))
    }

    /// Records a VM, attaches its NIC and creates its OS disk, which takes the VM's tags.
    pub fn add_vm(&mut self, name: &str, spec: VmSpec, body: Value, tags: Tags) -> &mut Vm {
        let (name, created) = (name.to_owned(), tenon_runtime::now());
        self.nics.entry(spec.nic.clone()).and_modify(|nic| nic.vm = Some(name.clone()));
        if !spec.os_disk.ephemeral {
            let disk = Disk {
                name: spec.os_disk.name.clone(),
                tags: tags.clone(),
                size_gib: spec.os_disk.size_gib,
                holds_os: true,
                created,
                vm: Some(name.clone()),
            };
            self.disks.insert(disk.name.to_lowercase(), disk);
        }
        self.vms.entry(name.to_lowercase()).or_insert(Vm {
            name,
            uid: uuid(),
            spec,
            body,
            tags,
            created,
            provisioning: Provisioning::Creating,
            power: None,
            extensions: BTreeMap::new(),
            guest: Guest::new(&self.stop),
        })
    }

    /// Replaces the tags. As the latest operation, it clears any failure but that of the allocation.
    pub fn update_vm(&mut self, request: &Request, key: &str) -> Outcome {
        let tags = request.tags(&self.faults.forced_tags);
        let vm = self.vm(key)?;
        vm.check_not_deleting()?;
        if let Some(tags) = tags? {
            vm.tags = tags;
        }
        let (reply, key, uid) = (Reply::ok(vm.document()), key.to_owned(), vm.uid.clone());
        Ok(self.operate(reply, move |cloud| {
            let vm = cloud.same_vm(&key, &uid)?;
            match &vm.provisioning {
                Provisioning::Failed(error) if vm.power.is_none() => return Err(error.clone()),
                Provisioning::Failed(_) => vm.provisioning = Provisioning::Succeeded,
                _ => {}
            }
            Ok(())
        }))
    }

    pub fn delete_vm(&mut self, key: &str) -> Reply {
        let Some(vm) = self.vms.get_mut(key) else { return Reply::new(204, None) };
        vm.provisioning = Provisioning::Deleting;
        vm.guest.power_off();
        let (key, uid) = (key.to_owned(), vm.uid.clone());
        self.operate(Reply::new(202, None), move |cloud| {
            if cloud.vms.get(&key).is_some_and(|vm| vm.uid == uid) {
                cloud.remove_vm(&key);
            }
            Ok(())
        })
    }

    /// Removes a VM at once, with the NIC and disk that are marked to go with it.
    pub fn remove_vm(&mut self, key: &str) {
        let Some(Vm { spec, guest, .. }) = self.vms.remove(key) else { return };
        guest.power_off();
        self.release_nic(&spec.nic);
        if spec.delete_nic {
            self.nics.remove(&spec.nic);
        }
        let disk = spec.os_disk.name.to_lowercase();
        if spec.os_disk.delete {
            self.disks.remove(&disk);
        }
        self.disks.entry(disk).and_modify(|disk| disk.vm = None);
    }
}
