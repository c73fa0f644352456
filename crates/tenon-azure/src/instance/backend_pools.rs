//! The load balancer backend pools that new NICs join.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::{
    arm::{Arm, ArmError, Refusal},
    class::{AzureNodeClassSpec, BootstrapMode},
};

const AKS_LOAD_BALANCERS: [&str; 2] = ["kubernetes", "kubernetes-internal"];

pub(crate) struct BackendPoolCache {
    lifetime: Duration,
    /// Held during a listing, so that a burst of launches makes one.
    cached: Mutex<Option<(Instant, Vec<Balancer>)>>,
}

struct Balancer {
    name: String,
    pools: Vec<String>,
}

impl Balancer {
    fn read(listed: &Value) -> Option<Self> {
        Some(Self { name: listed["name"].as_str()?.into(), pools: joinable(listed).collect() })
    }

    fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

impl BackendPoolCache {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, cached: Mutex::default() }
    }

    /// A cached listing from before `not_before` is not used, nor one that lacks a name of the class's.
    pub(super) async fn of(
        &self,
        arm: &Arm,
        class: &AzureNodeClassSpec,
        not_before: Option<Instant>,
    ) -> Result<Vec<String>, ArmError> {
        let of_aks = AKS_LOAD_BALANCERS.into_iter().filter(|_| class.bootstrap.mode == BootstrapMode::Aks);
        let names: Vec<_> = class.load_balancers.iter().map(String::as_str).chain(of_aks).collect();
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let called = Instant::now();
        let mut cached = self.cached.lock().await;
        cached.take_if(|(at, balancers)| {
            let may_lack_one = *at < called && require(&class.load_balancers, balancers).is_err();
            at.elapsed() > self.lifetime || Some(*at) < not_before || may_lack_one
        });
        let (_, balancers) = match &mut *cached {
            Some(listing) => listing,
            empty => {
                let asked = Instant::now();
                let listed: Vec<Value> =
                    arm.list(&arm.scope.in_group("Microsoft.Network/loadBalancers")).await?;
                empty.insert((asked, listed.iter().filter_map(Balancer::read).collect()))
            }
        };
        require(&class.load_balancers, balancers)?;
        let wanted = balancers.iter().filter(|balancer| names.iter().any(|name| balancer.is(name)));
        Ok(wanted.flat_map(|balancer| balancer.pools.clone()).collect())
    }
}

/// AKS's own load balancers need not exist. One that the class names must.
fn require(names: &[String], listed: &[Balancer]) -> Result<(), ArmError> {
    let Some(name) = names.iter().find(|name| !listed.iter().any(|balancer| balancer.is(name))) else {
        return Ok(());
    };
    let message =
        format!("the class's loadBalancers names {name:?}, which is not in the nodes' resource group");
    let mut refusal = Refusal::new("LoadBalancerNotFound", &message);
    refusal.status = Some(404);
    Err(ArmError::Refused(refusal))
}

/// An IPv4 NIC can join neither an IPv6 pool nor one that lists addresses in place of NICs.
fn joinable(balancer: &Value) -> impl Iterator<Item = String> {
    let items = |value| Value::as_array(value).into_iter().flatten();
    items(&balancer["properties"]["backendAddressPools"]).filter_map(move |pool| {
        let id = pool["id"].as_str().filter(|id| !id.to_lowercase().ends_with("-ipv6"))?;
        let by_address = items(&pool["properties"]["loadBalancerBackendAddresses"])
            .any(|address| address["properties"]["ipAddress"].as_str().is_some_and(|ip| !ip.is_empty()));
        (!by_address).then(|| id.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_balancer_that_the_class_names_must_be_listed() {
        let listed = [Balancer::read(&serde_json::json!({"name": "Front"})).unwrap()];
        assert!(require(&["front".into()], &listed).is_ok());
        let error = require(&["front".into(), "back".into()], &listed).unwrap_err();
        assert!(error.is_definite() && error.to_string().contains("loadBalancers names \"back\""), "{error}");
    }
}
