//! The load balancer backend pools that new NICs join.

use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::sync::Mutex;

use crate::{
    arm::{Arm, ArmError},
    class::{AzureNodeClassSpec, BootstrapMode},
};

const AKS_LOAD_BALANCERS: [&str; 2] = ["kubernetes", "kubernetes-internal"];

pub(crate) struct Pools {
    lifetime: Duration,
    /// Held during a listing, so that a burst of launches makes one.
    cached: Mutex<Option<(Instant, Vec<Pool>)>>,
}

struct Pool {
    load_balancer: String,
    id: String,
}

impl Pools {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, cached: Mutex::default() }
    }

    /// A cached listing from before `not_before` is not used.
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
        let mut cached = self.cached.lock().await;
        cached.take_if(|(at, _)| at.elapsed() > self.lifetime || Some(*at) < not_before);
        if cached.is_none() {
            let asked = Instant::now();
            let balancers: Vec<Value> =
                arm.list(&arm.scope.in_group("Microsoft.Network/loadBalancers")).await?;
            *cached = Some((asked, balancers.iter().flat_map(joinable).collect()));
        }
        let pools = cached.iter().flat_map(|(_, pools)| pools);
        let wanted =
            pools.filter(|pool| names.iter().any(|name| name.eq_ignore_ascii_case(&pool.load_balancer)));
        Ok(wanted.map(|pool| pool.id.clone()).collect())
    }
}

/// An IPv4 NIC can join neither an IPv6 pool nor one that lists addresses in place of NICs.
fn joinable(balancer: &Value) -> impl Iterator<Item = Pool> {
    let items = |value| Value::as_array(value).into_iter().flatten();
    items(&balancer["properties"]["backendAddressPools"]).filter_map(move |pool| {
        let id = pool["id"].as_str().filter(|id| !id.to_lowercase().ends_with("-ipv6"))?;
        let by_address = items(&pool["properties"]["loadBalancerBackendAddresses"])
            .any(|address| address["properties"]["ipAddress"].as_str().is_some_and(|ip| !ip.is_empty()));
        (!by_address).then_some(Pool { load_balancer: balancer["name"].as_str()?.into(), id: id.into() })
    })
}
