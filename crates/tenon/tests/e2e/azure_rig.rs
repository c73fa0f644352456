//! The Azure provider inside the test, in the controller's place and with the controller's rights.

use std::{ops::Deref, sync::Arc};

use kube::config::{Config, Kubeconfig};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tenon_api::{Choice, NodeClaim, names::ON_DEMAND};
use tenon_azure::{CLASS_KIND, Options};
use tenon_cloud::{ClassState, Cloud, CloudError, Deletion, MachineRef, conformance};
use tenon_planner::Catalog;
use tenon_runtime::{Client, ClientLimits, ReconcileErrors, WriteGate};
use tenon_sandbox::LoggedRequest;
use tokio::task::JoinHandle;

use crate::harness::{Cluster, objects::With, wait_for, wait_until};

pub const SMALL: &str = "Standard_D2as_v5";
pub const GROUP: &str = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox";
const QUICK: [&str; 6] = [
    "--catalog-refresh=1s",
    "--quota-refresh=1s",
    "--price-refresh=1h",
    "--node-class-refresh=2s",
    "--azure-poll-interval=1s",
    "--orphan-grace=1s",
];

pub struct Rig {
    cluster: Cluster,
    pub gate: WriteGate,
    pub cloud: Cloud,
    running: JoinHandle<()>,
}

impl Deref for Rig {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Rig {
    pub async fn start() -> Self {
        let cluster = Cluster::with(&["--no-controller", "--no-throttling"], &[]).await;
        let gate = WriteGate::open();
        let cloud = provider(&cluster, &gate, &[]).await;
        let rig = Self { running: tokio::spawn(cloud.clone().run()), cluster, gate, cloud };
        rig.ready("default").await;
        rig
    }

    /// A provider that remembers nothing, as after a crash.
    pub async fn restart(&mut self, flags: &[&str]) {
        self.running.abort();
        self.cloud = provider(&self.cluster, &self.gate, flags).await;
        self.running = tokio::spawn(self.cloud.clone().run());
        self.ready("default").await;
    }

    /// Waits until the provider is ready to launch the class as it now is.
    pub async fn ready(&self, class: &str) {
        let current: i64 = self.class(class)["metadata"]["generation"].as_i64().unwrap();
        wait_for("the class to be ready", async || match self.class_state(class) {
            ClassState::Ready { generation, .. }
                if generation == current && self.catalog(class).is_some() =>
            {
                Ok(())
            }
            other => Err(other),
        })
        .await;
    }

    pub fn class_state(&self, class: &str) -> ClassState {
        self.cloud.classes.state(&CLASS_KIND.named(class))
    }

    pub fn catalog(&self, class: &str) -> Option<Arc<Catalog>> {
        self.cloud.market.catalog(&CLASS_KIND.named(class))
    }

    pub fn class(&self, name: &str) -> Value {
        serde_json::from_str(&self.run(&format!("get azurenodeclass {name} -o json"))).unwrap()
    }

    pub async fn add_class(&self, class: Value) {
        self.create(std::slice::from_ref(&class));
        self.ready(class["metadata"]["name"].as_str().unwrap()).await;
    }

    pub fn claim(&self, name: &str, class: &str) -> NodeClaim {
        let mut claim = conformance::claim(&self.cloud, name);
        claim.spec.node.node_class_ref.name = class.into();
        claim
    }

    pub async fn try_launch(&self, name: &str, class: &str, size: &str) -> Result<NodeClaim, CloudError> {
        conformance::launch(&self.cloud, self.claim(name, class), &choice(size)).await
    }

    pub async fn launch(&self, name: &str, class: &str) -> NodeClaim {
        self.try_launch(name, class, SMALL).await.unwrap()
    }

    pub async fn remove(&self, name: &str) {
        let is_gone =
            async || self.cloud.machines.delete(MachineRef::named(name)).await == Ok(Deletion::Gone);
        wait_until("the machine to be gone", is_gone).await;
    }

    /// Azure's requests about one claim's resources.
    pub async fn requests_for(&self, claim: &str) -> Vec<LoggedRequest> {
        let name = tenon_azure::vm_name(claim);
        let mut requests = self.requests().await.unwrap();
        requests.retain(|request| request.path.split('/').any(|part| part == name));
        requests
    }

    /// `host:port` of the API server.
    pub fn endpoint(&self) -> String {
        self.run("config view -o jsonpath={.clusters[0].cluster.server}").replace("https://", "")
    }
}

pub async fn provider(cluster: &Cluster, gate: &WriteGate, flags: &[&str]) -> Cloud {
    let environment = &cluster.info().environment;
    let azure = environment.iter().filter(|(name, _)| name.starts_with("AZURE_"));
    let azure = azure.map(|(name, value)| format!("--{}={value}", name.to_lowercase().replace('_', "-")));
    let options =
        Options::from_flags(azure.chain(QUICK.iter().chain(flags).map(|flag| flag.to_string()))).unwrap();
    let kubeconfig = Kubeconfig::read_from(&environment["KUBECONFIG"]).unwrap();
    let kube =
        Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap().try_into().unwrap();
    let client = Client::new(kube, gate.clone(), ClientLimits::default());
    tenon_azure::provider(client, options, &mut Registry::default(), ReconcileErrors::default())
        .await
        .unwrap()
}

pub fn choice(size: &str) -> Choice {
    Choice { instance_type: size.into(), zone: "eastus-1".into(), capacity_type: ON_DEMAND.into() }
}

/// A class of config/examples, under another name and with the sandbox's IDs for its placeholders.
pub fn example(file: &str, name: &str) -> Value {
    let path = format!("{}/../../config/examples/{file}-class.yaml", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path)
        .unwrap()
        .replace("/subscriptions/SUBSCRIPTION/resourceGroups/GROUP", GROUP)
        .replace("GALLERY/images/IMAGE", "images/images/kubeadm")
        .replace("VNET/subnets/SUBNET", "nodes/subnets/default");
    serde_saphyr::from_str::<Value>(&text).unwrap().with("metadata.name", json!(name))
}

/// A class's `localDNS` with these zones and their destinations.
pub fn local_dns(zones: &[(&str, &str)]) -> Value {
    let zone = |(zone, destination): &(&str, &str)| {
        json!({
            "zone": zone, "forwardDestination": destination, "queryLogging": "Error", "protocol": "PreferUDP",
            "forwardPolicy": "Sequential", "maxConcurrent": 1000, "cacheDuration": "1h",
            "serveStaleDuration": "1h", "serveStale": "Verify",
        })
    };
    let zones: Vec<_> = zones.iter().map(zone).collect();
    json!({"mode": "Required", "vnetDNSOverrides": zones, "kubeDNSOverrides": zones})
}
