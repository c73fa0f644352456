//! Looks at the resource group, and adds to it, from outside Azure's API.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::disks::Disk;
use super::network::subnet_id;
use super::nics::NETWORK_INTERFACES;
use super::protocol::{Tags, check_name, check_tags, id};
use super::vm_spec::{OsDisk, VmSpec};
use super::vms::{Provisioning, Vm};
use crate::ResourceKind;
use crate::script::written_files;

/// Everything in the resource group that can cost money or leak, in order of name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub vms: Vec<VmInfo>,
    pub nics: Vec<NicInfo>,
    pub disks: Vec<DiskInfo>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VmInfo {
    pub name: String,
    pub size: String,
    /// `1`, `2` or `3`.
    pub zone: Option<String>,
    /// `Regular` or `Spot`.
    pub priority: String,
    /// USD an hour, without the disk.
    pub price: Option<f64>,
    pub image_version: String,
    pub provisioning_state: String,
    pub power_state: Option<String>,
    pub created: Timestamp,
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NicInfo {
    pub name: String,
    pub vm: Option<String>,
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DiskInfo {
    pub name: String,
    pub vm: Option<String>,
    pub size_gib: u64,
    pub tags: BTreeMap<String, String>,
}

/// All that a VM was given, secrets included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmDetails {
    /// The VM as Azure returns it.
    pub vm: Value,
    /// Its NIC as Azure returns it.
    pub nic: Value,
    pub custom_data: Option<String>,
    /// The script or command of its custom script extension.
    pub script: Option<String>,
    /// The files that those two write, by path.
    pub files: BTreeMap<String, String>,
}

impl Resources {
    pub fn is_empty(&self) -> bool {
        self.vms.is_empty() && self.nics.is_empty() && self.disks.is_empty()
    }

    /// USD an hour for the VMs that have a price.
    pub fn hourly_cost(&self) -> f64 {
        self.vms.iter().filter_map(|vm| vm.price).fold(0.0, |sum, price| sum + price)
    }
}

fn describe(vm: &Vm) -> VmInfo {
    let (size, spot) = (&vm.spec.size, vm.spec.eviction.is_some());
    VmInfo {
        name: vm.name.clone(),
        size: size.name.clone(),
        zone: vm.spec.zone.clone(),
        priority: if spot { "Spot" } else { "Regular" }.to_owned(),
        price: if spot { size.spot_price() } else { size.price },
        image_version: vm.spec.image_version.clone(),
        provisioning_state: vm.provisioning.name().to_owned(),
        power_state: vm.power.map(str::to_owned),
        created: vm.created,
        tags: vm.tags.clone(),
    }
}

impl Cloud {
    pub fn resources(&self) -> Resources {
        let nics = self.nics.values().map(|it| NicInfo {
            name: it.name.clone(),
            vm: it.vm.clone(),
            tags: it.tags.clone(),
        });
        let disks = self.disks.values().map(|it| DiskInfo {
            name: it.name.clone(),
            vm: it.vm.clone(),
            size_gib: it.size_gib,
            tags: it.tags.clone(),
        });
        Resources {
            vms: self.vms.values().map(describe).collect(),
            nics: nics.collect(),
            disks: disks.collect(),
        }
    }

    pub fn vm_details(&self, name: &str) -> Option<VmDetails> {
        let vm = self.vms.get(&name.to_lowercase())?;
        let custom_data = vm.spec.custom_data.clone();
        let script = vm.extensions.values().find_map(|extension| extension.script.clone());
        let files = custom_data.iter().chain(&script).flat_map(|text| written_files(text)).collect();
        Some(VmDetails {
            vm: vm.document(),
            nic: self.nics.get(&vm.spec.nic)?.document(),
            custom_data,
            script,
            files,
        })
    }

    pub fn create_foreign(
        &mut self,
        kind: ResourceKind,
        name: &str,
        tags: Tags,
        created: Timestamp,
    ) -> Result<()> {
        check_name(name, 64)?;
        check_tags(&tags)?;
        let key = name.to_lowercase();
        let (nic_taken, disk_taken) = (self.nics.contains_key(&key), self.disks.contains_key(&key));
        let taken = match kind {
            ResourceKind::Vm => self.vms.contains_key(&key) || nic_taken || disk_taken,
            ResourceKind::Nic => nic_taken,
            ResourceKind::Disk | ResourceKind::OsDisk => disk_taken,
        };
        ensure!(!taken, "the name {name:?} is taken");
        let nic =
            json!({"ipConfigurations": [{"name": "primary", "properties": {"subnet": {"id": subnet_id()}}}]});
        match kind {
            ResourceKind::Nic => self.add_nic(name, tags, nic).created = created,
            ResourceKind::Disk | ResourceKind::OsDisk => {
                let holds_os = kind == ResourceKind::OsDisk;
                self.disks.insert(
                    key,
                    Disk { name: name.to_owned(), tags, size_gib: 128, holds_os, created, vm: None },
                );
            }
            ResourceKind::Vm => {
                let (spec, body) = self.foreign_vm(name)?;
                self.add_nic(name, tags.clone(), nic).created = created;
                let vm = self.add_vm(name, spec, body, tags);
                (vm.created, vm.provisioning, vm.power) = (created, Provisioning::Succeeded, Some("running"));
                self.disk(&key)?.created = created;
            }
        }
        Ok(())
    }

    fn foreign_vm(&self, name: &str) -> Result<(VmSpec, Value)> {
        let size =
            self.size("Standard_D2s_v5").or(self.options.sizes.first()).context("there are no VM sizes")?;
        let body = json!({"properties": {
            "hardwareProfile": {"vmSize": size.name},
            "osProfile": {"computerName": name},
            "storageProfile": {"osDisk": {"createOption": "FromImage", "deleteOption": "Delete"}},
            "networkProfile": {"networkInterfaces": [{"id": id(NETWORK_INTERFACES, name)}]},
        }});
        let spec = VmSpec {
            size: size.clone(),
            zone: None,
            eviction: None,
            image_version: "1.0.0".to_owned(),
            computer_name: name.to_owned(),
            custom_data: None,
            nic: name.to_lowercase(),
            delete_nic: true,
            is_reserved: false,
            os_disk: OsDisk { name: name.to_owned(), size_gib: 128, ephemeral: false, delete: true },
        };
        Ok((spec, body))
    }
}
