//! The network that VMs join: a VNet, a security group and two load balancers, named as AKS names them.

use serde_json::{Value, json};

use super::LOCATION;
use super::cloud::Cloud;
use super::protocol::{Outcome, Reply, id, not_found};

const VIRTUAL_NETWORKS: &str = "Microsoft.Network/virtualNetworks";
const LOAD_BALANCERS: &str = "Microsoft.Network/loadBalancers";
const NETWORK: &str = "nodes";
const SUBNET: &str = "default";
const SECURITY_GROUP: &str = "aks-agentpool-12345678-nsg";
const BALANCERS: [&str; 2] = ["kubernetes", "kubernetes-internal"];

/// A load balancer's backend pool.
pub(super) struct Pool {
    balancer: &'static str,
    pub name: &'static str,
    /// Its members are addresses, not NICs.
    ip_based: bool,
}

impl Pool {
    pub fn id(&self) -> String {
        id(LOAD_BALANCERS, &format!("{}/backendAddressPools/{}", self.balancer, self.name))
    }

    pub fn takes_nics(&self) -> bool {
        !self.ip_based && !self.name.ends_with("-ipv6")
    }

    fn document(&self) -> Value {
        let address =
            self.ip_based.then(|| json!({"name": "member", "properties": {"ipAddress": "10.224.0.4"}}));
        json!({"id": self.id(), "name": self.name, "properties": {"loadBalancerBackendAddresses": address.as_slice()}})
    }
}

pub(super) fn initial_pools() -> Vec<Pool> {
    let [public, internal] = BALANCERS;
    [
        (public, "kubernetes", false),
        (public, "aksOutboundBackendPool", false),
        (public, "aksOutboundBackendPool-ipv6", false),
        (internal, "kubernetes", false),
        (internal, "by-address", true),
    ]
    .map(|(balancer, name, ip_based)| Pool { balancer, name, ip_based })
    .into()
}

pub(super) fn subnet_id() -> String {
    id(VIRTUAL_NETWORKS, &format!("{NETWORK}/subnets/{SUBNET}"))
}

pub(super) fn security_group_id() -> String {
    id("Microsoft.Network/networkSecurityGroups", SECURITY_GROUP)
}

pub(super) fn subnet(network: &str, name: &str) -> Outcome<Value> {
    if (network, name) != (NETWORK, SUBNET) {
        return Err(not_found(VIRTUAL_NETWORKS, &format!("{network}/subnets/{name}")));
    }
    let properties = json!({"provisioningState": "Succeeded", "addressPrefix": "10.224.0.0/12"});
    Ok(json!({"id": subnet_id(), "name": SUBNET, "properties": properties}))
}

pub(super) fn virtual_network(name: &str) -> Outcome {
    let subnet = subnet(name, SUBNET).map_err(|_| not_found(VIRTUAL_NETWORKS, name))?;
    Ok(Reply::ok(json!({
        "id": id(VIRTUAL_NETWORKS, NETWORK),
        "name": NETWORK,
        "location": LOCATION,
        "properties": {"resourceGuid": "33333333-3333-3333-3333-333333333333", "subnets": [subnet]},
    })))
}

pub(super) fn security_groups() -> Reply {
    Reply::list([json!({"id": security_group_id(), "name": SECURITY_GROUP, "location": LOCATION})])
}

impl Cloud {
    pub fn load_balancers(&self) -> Reply {
        Reply::list(BALANCERS.map(|name| {
            let pools: Vec<Value> = self.pools.iter().filter(|it| it.balancer == name).map(Pool::document).collect();
            let properties = json!({"backendAddressPools": pools});
            json!({"id": id(LOAD_BALANCERS, name), "name": name, "location": LOCATION, "properties": properties})
        }))
    }
}
