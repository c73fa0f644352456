//! An emulator of Azure Resource Manager, its token service and the retail price API.
//! It refuses what Azure refuses.

mod authority;
mod authorization;
mod catalog;
mod cloud;
mod disks;
mod extensions;
mod faults;
mod gateway;
mod guest;
mod images;
mod inventory;
mod network;
mod nics;
mod operations;
mod protocol;
mod quota;
mod reprovision;
mod reservations;
mod routes;
mod scheduled_events;
mod script_output;
mod throttle;
mod vm_spec;
mod vms;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::catalog::{OtherPrices, PRICES_PATH, Size};
use self::cloud::Cloud;
pub use self::guest::Machine;
pub use self::inventory::{DiskInfo, NicInfo, Resources, VmDetails, VmInfo};

pub use self::reservations::reservation_group_id;
use crate::support::{spawn_until, write_private};
use crate::tripwire::Tripwire;
use crate::{Fault, LoggedRequest};

pub const SUBSCRIPTION: &str = "00000000-0000-0000-0000-000000000000";
pub const RESOURCE_GROUP: &str = "tenon-sandbox";
pub const LOCATION: &str = "eastus";
pub const TENANT: &str = "11111111-1111-1111-1111-111111111111";
pub const CLIENT_ID: &str = "22222222-2222-2222-2222-222222222222";
/// The token service takes this in place of the federated token.
pub const CLIENT_SECRET: &str = "sandbox-client-secret";
/// It is read with a POST.
pub const RESOURCE_GRAPH_PATH: &str = "/providers/Microsoft.ResourceGraph/resources";
const FEDERATED_TOKEN: &str = "sandbox-federated-token";
const ZONES: [&str; 3] = ["1", "2", "3"];

#[derive(Clone, Debug)]
pub struct EmulatorOptions {
    pub sizes: Vec<Size>,
    /// How long it takes to create, update or delete a VM.
    pub operation_time: Duration,
    /// The time from a VM's start to its bootstrap script.
    pub boot_delay: Duration,
    /// The most that is added to `boot_delay` at random.
    pub boot_jitter: Duration,
    /// How long a NIC stays reserved after its VM was refused or deleted.
    pub nic_reservation: Duration,
    /// Whether Azure's rate limits apply.
    pub throttling: bool,
}

impl EmulatorOptions {
    /// Short delays, and Azure's rate limits.
    pub fn new(sizes: Vec<Size>) -> Self {
        Self {
            sizes,
            operation_time: Duration::from_millis(100),
            boot_delay: Duration::ZERO,
            boot_jitter: Duration::ZERO,
            nic_reservation: Duration::from_secs(3),
            throttling: true,
        }
    }
}

/// The rest of the world, when the emulator does not run alone.
pub trait Hooks: Send + Sync {
    /// Does what `script` would do on `machine`, and ends when its node is registered.
    fn run_script(&self, machine: Machine, script: String) -> BoxFuture<'static, Result<()>>;

    /// The moment of a `kill-at-write` has come.
    fn kill_controller(&self) {}

    /// Whether the identity has a federated credential for a token that a cluster issued.
    fn accepts_token(&self, _token: &str) -> bool {
        false
    }
}

/// Serves until it is dropped. When it runs alone, a bootstrap script succeeds whatever it holds.
pub struct Emulator {
    cloud: Arc<Mutex<Cloud>>,
    environment: BTreeMap<String, String>,
    _stop: DropGuard,
}

impl Emulator {
    /// Listens on free loopback ports, and writes the CA bundle and the federated token into `dir`.
    pub async fn start(dir: &Path, options: EmulatorOptions) -> Result<Self> {
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        let cloud = Cloud::new(options, endpoint.clone(), stop.clone());
        let app = Router::new().fallback(gateway::receive).with_state(cloud.clone());
        spawn_until(&stop, axum::serve(listener, app).into_future());
        let (authority_host, ca) = authority::serve(cloud.clone(), &stop).await?;

        let (ca_file, token_file) = (dir.join("azure-ca.pem"), dir.join("azure-federated-token"));
        write_private(&ca_file, ca)?;
        write_private(&token_file, FEDERATED_TOKEN)?;
        let environment = [
            ("AZURE_SUBSCRIPTION_ID", SUBSCRIPTION),
            ("AZURE_RESOURCE_GROUP", RESOURCE_GROUP),
            ("AZURE_LOCATION", LOCATION),
            ("AZURE_CREDENTIAL", "workload-identity"),
            ("AZURE_TENANT_ID", TENANT),
            ("AZURE_CLIENT_ID", CLIENT_ID),
            ("AZURE_FEDERATED_TOKEN_FILE", &token_file.to_string_lossy()),
            ("AZURE_AUTHORITY_HOST", &authority_host),
            ("AZURE_CA_BUNDLE", &ca_file.to_string_lossy()),
            ("AZURE_RESOURCE_MANAGER_ENDPOINT", &endpoint),
            ("AZURE_PRICES_ENDPOINT", &format!("{endpoint}{PRICES_PATH}")),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
        Ok(Self { cloud, environment: environment.into(), _stop: guard })
    }

    /// Listens nowhere. The router answers for Resource Manager, prices and tokens, all at `endpoint`.
    pub fn in_memory(endpoint: &str, options: EmulatorOptions) -> (Self, Router) {
        let stop = CancellationToken::new();
        let cloud = Cloud::new(options, endpoint.to_owned(), stop.clone());
        let router = authority::routes().fallback(gateway::receive).with_state(cloud.clone());
        (Self { cloud, environment: BTreeMap::new(), _stop: stop.drop_guard() }, router)
    }

    pub fn connect(&self, hooks: Arc<dyn Hooks>) {
        self.cloud.lock().hooks = Some(hooks);
    }

    /// The `AZURE_*` variables that point a client at this emulator.
    pub fn environment(&self) -> &BTreeMap<String, String> {
        &self.environment
    }

    /// Fails for a fault that needs a cluster, or that names something unknown.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        self.cloud.lock().inject(fault)
    }

    /// What the VM's metadata service says.
    pub fn scheduled_events(&self, vm: &str) -> serde_json::Value {
        self.cloud.lock().scheduled_events(vm)
    }

    pub fn resources(&self) -> Resources {
        self.cloud.lock().resources()
    }

    pub fn vm(&self, name: &str) -> Option<VmDetails> {
        self.cloud.lock().vm_details(name)
    }

    /// The requests to Resource Manager and the price API, oldest first.
    pub fn requests(&self) -> Vec<LoggedRequest> {
        self.requests_from(0)
    }

    /// Frees the memory of the requests so far.
    pub fn forget_requests(&self) {
        self.cloud.lock().log.clear();
    }

    pub fn requests_from(&self, first: usize) -> Vec<LoggedRequest> {
        self.cloud.lock().log.starting_at(first)
    }

    pub(crate) fn tripwire(&self) -> Arc<Tripwire> {
        self.cloud.lock().faults.tripwire.clone()
    }
}
