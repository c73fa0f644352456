//! Network interfaces.

use std::net::Ipv4Addr;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome, Reply, Request, Tags, bad, check_name, id, items, not_found, text};
use super::vms::VIRTUAL_MACHINES;
use super::{LOCATION, network};

pub(super) const NETWORK_INTERFACES: &str = "Microsoft.Network/networkInterfaces";

pub(super) struct Nic {
    pub name: String,
    pub tags: Tags,
    pub properties: Value,
    pub address: Ipv4Addr,
    pub created: Timestamp,
    /// The name of the VM that it is attached to.
    pub vm: Option<String>,
    pub reserved_until: Option<Instant>,
    pub deleting: bool,
}

impl Nic {
    pub fn document(&self) -> Value {
        let mut properties = self.properties.clone();
        properties["provisioningState"] = if self.deleting { "Deleting" } else { "Succeeded" }.into();
        if let Some(Value::Object(first)) = properties.pointer_mut("/ipConfigurations/0/properties") {
            first.insert("privateIPAddress".to_owned(), json!(self.address));
        }
        if let Some(vm) = &self.vm {
            properties["virtualMachine"] = json!({"id": id(VIRTUAL_MACHINES, vm)});
        }
        json!({
            "id": id(NETWORK_INTERFACES, &self.name),
            "name": self.name,
            "type": NETWORK_INTERFACES,
            "location": LOCATION,
            "tags": self.tags,
            "properties": properties,
        })
    }
}

impl Cloud {
    pub fn nic(&mut self, key: &str) -> Outcome<&mut Nic> {
        self.nics.get_mut(key).ok_or_else(|| not_found(NETWORK_INTERFACES, key))
    }

    pub fn list_nics(&self, request: &Request) -> Reply {
        request.page(&self.nics, |nic| request.sees(nic.created).then(|| nic.document()))
    }

    /// Finishes at once, with no operation to poll.
    pub fn put_nic(&mut self, request: &Request, name: &str) -> Outcome {
        check_name(name, 80)?;
        request.check_location()?;
        let tags = request.tags(&self.faults.forced_tags)?.unwrap_or_default();
        let properties = request.body["properties"].clone();
        self.check_nic(name, &properties)?;
        match self.nics.get_mut(&name.to_lowercase()) {
            Some(nic) if nic.deleting => {
                let cause = bad("RetryableErrorDueToAnotherOperation", format!("{name} is being deleted."));
                let error = ArmError::new(429, "RetryableError", "A retryable error occurred.");
                Err(ArmError { retry_after: Some(1), ..error.with("details", json!([cause.document()])) })
            }
            Some(nic) => {
                (nic.tags, nic.properties) = (tags, properties);
                Ok(Reply::ok(nic.document()))
            }
            None => Ok(Reply::new(201, Some(self.add_nic(name, tags, properties).document()))),
        }
    }

    pub fn add_nic(&mut self, name: &str, tags: Tags, properties: Value) -> &mut Nic {
        self.addresses_given += 1;
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 224, 0, 4).to_bits() + self.addresses_given);
        let (name, created) = (name.to_owned(), tenon_runtime::now());
        let nic =
            Nic { name, tags, properties, address, created, vm: None, reserved_until: None, deleting: false };
        self.nics.entry(nic.name.to_lowercase()).or_insert(nic)
    }

    fn check_nic(&self, name: &str, properties: &Value) -> Outcome<()> {
        let dangling = |target: &str| {
            let nic = id(NETWORK_INTERFACES, name);
            bad(
                "InvalidResourceReference",
                format!("Resource {target} referenced by resource {nic} was not found."),
            )
        };
        let group = text(properties, "/networkSecurityGroup/id");
        if let Some(group) = group.filter(|it| !it.eq_ignore_ascii_case(&network::security_group_id())) {
            return Err(dangling(group));
        }
        let configurations = items(properties, "/ipConfigurations");
        let primaries = configurations.iter().filter(|it| it["properties"]["primary"] == true).count();
        if configurations.len() > 256 || (configurations.len() != 1 && primaries != 1) {
            return Err(bad(
                "InvalidRequestFormat",
                "A NIC needs 1 to 256 IP configurations, one of them primary.",
            ));
        }
        for configuration in configurations {
            let (Some(_), Some(subnet)) =
                (text(configuration, "/name"), text(configuration, "/properties/subnet/id"))
            else {
                return Err(bad("InvalidRequestFormat", "An IP configuration needs a name and a subnet."));
            };
            if !subnet.eq_ignore_ascii_case(&network::subnet_id()) {
                return Err(dangling(subnet));
            }
            for reference in items(configuration, "/properties/loadBalancerBackendAddressPools") {
                let wanted = text(reference, "/id").unwrap_or_default();
                let pool = self.pools.iter().find(|pool| pool.id().eq_ignore_ascii_case(wanted));
                if !pool.ok_or_else(|| dangling(wanted))?.takes_nics() {
                    return Err(bad(
                        "InvalidRequestFormat",
                        format!("An IPv4 NIC cannot join the pool {wanted}."),
                    ));
                }
            }
        }
        Ok(())
    }

    pub fn update_nic(&mut self, request: &Request, key: &str) -> Outcome {
        let tags = request.tags(&self.faults.forced_tags);
        let nic = self.nic(key)?;
        if let Some(tags) = tags? {
            nic.tags = tags;
        }
        Ok(Reply::ok(nic.document()))
    }

    pub fn delete_nic(&mut self, key: &str) -> Outcome {
        let Some(nic) = self.nics.get_mut(key) else { return Ok(Reply::new(204, None)) };
        if let Some(vm) = &nic.vm {
            return Err(bad(
                "NicInUse",
                format!("Network Interface {key} is used by the virtual machine {vm}."),
            ));
        }
        if nic.reserved_until.is_some_and(|until| Instant::now() < until) {
            let message =
                format!("Nic(s) in request is reserved for another Virtual Machine for 180 seconds: {key}.");
            return Err(bad("NicReservedForAnotherVm", message));
        }
        nic.deleting = true;
        let key = key.to_owned();
        Ok(self.operate(Reply::new(202, None), move |cloud| {
            cloud.nics.retain(|it, nic| *it != key || !nic.deleting);
            Ok(())
        }))
    }

    /// Detaches a NIC, which then stays reserved for a while.
    pub fn release_nic(&mut self, key: &str) {
        if let Some(nic) = self.nics.get_mut(key) {
            nic.vm = None;
            nic.reserved_until = Some(Instant::now() + self.options.nic_reservation);
        }
    }
}
