//! Sends a request to its service. Paths match whatever their case.

use serde_json::json;

use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome, Reply, Request, bad, check_location};
use super::{LOCATION, RESOURCE_GROUP, SUBSCRIPTION, network, vm_spec};

impl Cloud {
    pub fn route(&mut self, request: &Request) -> Outcome {
        let lower = request.uri.path().to_ascii_lowercase();
        let path: Vec<&str> = lower.split('/').filter(|part| !part.is_empty()).collect();
        let ["subscriptions", subscription, rest @ ..] = path.as_slice() else {
            return Err(unknown(request));
        };
        if *subscription != SUBSCRIPTION {
            let message = format!("The subscription '{subscription}' could not be found.");
            return Err(ArmError::new(404, "SubscriptionNotFound", message));
        }
        let method = request.method.as_str();
        let remaining = self.throttle(method, rest)?;
        let mut reply = match (method, rest) {
            ("GET", ["providers", "microsoft.compute", "skus"]) => self.skus(request),
            ("GET", ["providers", _, "locations", location, rest @ ..]) => {
                check_location(location)?;
                self.regional(request, rest)
            }
            (_, ["resourcegroups", group, ..]) if *group != RESOURCE_GROUP => {
                let message = format!("Resource group '{group}' could not be found.");
                Err(ArmError::new(404, "ResourceGroupNotFound", message))
            }
            ("GET", ["resourcegroups", _]) => Ok(Reply::ok(json!({
                "id": format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{RESOURCE_GROUP}"),
                "name": RESOURCE_GROUP,
                "location": LOCATION,
                "properties": {"provisioningState": "Succeeded"},
            }))),
            ("GET", ["resourcegroups", .., "providers", "microsoft.authorization", "permissions"]) => {
                self.faults.permissions(request)
            }
            ("GET", ["resourcegroups", _, "providers", "microsoft.authorization", "denyassignments"]) => {
                self.faults.deny_assignments(request)
            }
            (_, ["resourcegroups", _, "providers", "microsoft.compute", rest @ ..]) => {
                self.compute(request, rest)
            }
            (_, ["resourcegroups", _, "providers", "microsoft.network", rest @ ..]) => {
                self.network(request, rest)
            }
            _ => Err(unknown(request)),
        }?;
        reply.headers.extend(remaining);
        Ok(reply)
    }

    fn regional(&mut self, request: &Request, path: &[&str]) -> Outcome {
        match path {
            ["usages"] => Ok(self.usages()),
            ["operations", id] => self.poll(request, id),
            ["publishers", rest @ ..] => self.marketplace_image(request, rest),
            ["communitygalleries", gallery, "images", image, rest @ ..] => {
                self.image(true, gallery, image, rest)
            }
            _ => Err(unknown(request)),
        }
    }

    fn compute(&mut self, request: &Request, path: &[&str]) -> Outcome {
        match (request.method.as_str(), path) {
            ("GET", ["virtualmachines"]) => self.list_vms(request),
            ("GET", ["virtualmachines", vm]) => self.get_vm(request, vm),
            ("GET", ["virtualmachines", vm, "instanceview"]) => Ok(Reply::ok(self.vm(vm)?.instance_view())),
            ("PUT", ["virtualmachines", _]) => self.put_vm(request, name_as_sent(request)),
            ("PATCH", ["virtualmachines", vm]) => self.update_vm(request, vm),
            ("DELETE", ["virtualmachines", vm]) => Ok(self.delete_vm(vm)),
            ("GET", ["virtualmachines", vm, "extensions"]) => {
                Ok(Reply::list(self.vm(vm)?.extension_documents()))
            }
            ("GET", ["virtualmachines", vm, "extensions", name]) => self.get_extension(request, vm, name),
            ("PUT", ["virtualmachines", vm, "extensions", _]) => {
                self.put_extension(request, vm, name_as_sent(request))
            }
            ("GET", ["disks"]) => Ok(self.list_disks(request)),
            ("GET", ["disks", disk]) => Ok(Reply::ok(self.disk(disk)?.document())),
            ("PATCH", ["disks", disk]) => self.update_disk(request, disk),
            ("DELETE", ["disks", disk]) => self.delete_disk(disk),
            ("GET", ["capacityreservationgroups", group, rest @ ..]) => {
                self.reservation_group(request, group, rest)
            }
            ("GET", ["diskencryptionsets", name]) => vm_spec::disk_encryption_set(request, name),
            ("GET", ["galleries", gallery, "images", image, rest @ ..]) => {
                self.image(false, gallery, image, rest)
            }
            _ => Err(unknown(request)),
        }
    }

    fn network(&mut self, request: &Request, path: &[&str]) -> Outcome {
        match (request.method.as_str(), path) {
            ("GET", ["networkinterfaces"]) => Ok(self.list_nics(request)),
            ("GET", ["networkinterfaces", nic]) => Ok(Reply::ok(self.nic(nic)?.document())),
            ("PUT", ["networkinterfaces", _]) => self.put_nic(request, name_as_sent(request)),
            ("PATCH", ["networkinterfaces", nic]) => self.update_nic(request, nic),
            ("DELETE", ["networkinterfaces", nic]) => self.delete_nic(nic),
            ("GET", ["virtualnetworks", name]) => network::virtual_network(name),
            ("GET", ["virtualnetworks", name, "subnets", subnet]) => {
                network::subnet(name, subnet).map(Reply::ok)
            }
            ("GET", ["networksecuritygroups"]) => Ok(network::security_groups()),
            ("GET", ["loadbalancers"]) => Ok(self.load_balancers()),
            _ => Err(unknown(request)),
        }
    }
}

fn name_as_sent(request: &Request) -> &str {
    request.uri.path().trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// Not a 404, which a client would take to mean that a resource is gone.
fn unknown(request: &Request) -> ArmError {
    bad(
        "InvalidResourceType",
        format!("The sandbox does not emulate {} {}.", request.method, request.uri.path()),
    )
}
