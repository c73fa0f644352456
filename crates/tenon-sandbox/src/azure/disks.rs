//! Managed disks.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::LOCATION;
use super::cloud::Cloud;
use super::protocol::{Outcome, Reply, Request, Tags, conflict, id, not_found};
use super::vms::VIRTUAL_MACHINES;

pub(super) const DISKS: &str = "Microsoft.Compute/disks";

pub(super) struct Disk {
    pub name: String,
    pub tags: Tags,
    pub size_gib: u64,
    pub holds_os: bool,
    pub created: Timestamp,
    /// The name of the VM that it is attached to.
    pub vm: Option<String>,
}

impl Disk {
    pub fn document(&self) -> Value {
        let mut document = json!({
            "id": id(DISKS, &self.name),
            "name": self.name,
            "type": DISKS,
            "location": LOCATION,
            "tags": self.tags,
            "properties": {
                "provisioningState": "Succeeded",
                "timeCreated": self.created,
                "diskSizeGB": self.size_gib,
                "diskState": if self.vm.is_some() { "Attached" } else { "Unattached" },
                "creationData": {"createOption": if self.holds_os { "FromImage" } else { "Empty" }},
            },
        });
        if self.holds_os {
            document["properties"]["osType"] = "Linux".into();
        }
        if let Some(vm) = &self.vm {
            document["managedBy"] = id(VIRTUAL_MACHINES, vm).into();
        }
        document
    }
}

impl Cloud {
    pub fn disk(&mut self, key: &str) -> Outcome<&mut Disk> {
        self.disks.get_mut(key).ok_or_else(|| not_found(DISKS, key))
    }

    pub fn list_disks(&self, request: &Request) -> Reply {
        request.page(&self.disks, |disk| request.sees(disk.created).then(|| disk.document()))
    }

    pub fn update_disk(&mut self, request: &Request, key: &str) -> Outcome {
        let tags = request.tags(&self.faults.forced_tags);
        let disk = self.disk(key)?;
        if let Some(tags) = tags? {
            disk.tags = tags;
        }
        Ok(Reply::ok(disk.document()))
    }

    pub fn delete_disk(&mut self, key: &str) -> Outcome {
        let Some(disk) = self.disks.get(key) else { return Ok(Reply::new(204, None)) };
        if let Some(vm) = &disk.vm {
            return Err(conflict("OperationNotAllowed", format!("Disk {key} is attached to VM {vm}.")));
        }
        let key = key.to_owned();
        Ok(self.operate(Reply::new(202, None), move |cloud| {
            cloud.disks.retain(|it, disk| *it != key || disk.vm.is_some());
            Ok(())
        }))
    }
}
