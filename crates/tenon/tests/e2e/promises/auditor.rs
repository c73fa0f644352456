//! Holds a running controller to the promises that must be true at every moment.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use kube::Api;
use serde_json::{Value, json};
use tenon_sandbox::{CONTROLLER_KILLED, Fault, LoggedRequest, ResourceKind};
use tokio::task::JoinSet;

use super::{
    rest,
    sightings::{BUDGETED, PROTECTED, Sightings},
};
use crate::{
    harness::{Cluster, objects::*, tools::get, wait_for, witness::follow},
    safety_beside::{THEIRS, add_karpenter},
};

/// A watch can show a pod go before the proxy has logged its eviction.
const LOG_LAG: Duration = Duration::from_secs(20);

pub struct Auditor<'a> {
    cluster: &'a Cluster,
    seen: Arc<Mutex<Sightings>>,
    _watches: JoinSet<()>,
    /// How many requests of Azure's log, and of the proxy's, have been read.
    read: (usize, usize),
    evicted: BTreeSet<String>,
    bought: BTreeSet<String>,
    /// When the controller last wrote or was down, and what it wrote.
    last_stir: (Timestamp, String),
    /// Requests for a VM, other than those that a kill kept from Azure.
    pub vm_requests: usize,
    /// The writes at which the controller was killed.
    pub kills: Vec<String>,
}

/// A pool with a budget that the auditor can hold it to.
pub fn budgeted_pool(name: &str, sizes: &[&str], budget: usize) -> Value {
    pool(name, sizes).with("spec.disruption.budgets", json!([{"nodes": budget.to_string()}]))
}

impl<'a> Auditor<'a> {
    /// Adds things that are not Tenon's, applies the [`budgeted_pool`]s, and starts to watch.
    pub async fn start(cluster: &'a Cluster, pools: &[Value]) -> Self {
        add_karpenter(cluster).await;
        add_another_clusters_orphans(cluster).await;
        cluster.create(pools);
        let budget = |pool: &Value| {
            let nodes = pool["spec"]["disruption"]["budgets"][0]["nodes"].as_str().unwrap();
            (pool["metadata"]["name"].as_str().unwrap().to_owned(), nodes.parse().unwrap())
        };
        let seen = Arc::<Mutex<Sightings>>::default();
        seen.lock().unwrap().budgets = pools.iter().map(budget).collect();

        let (mut watches, client) = (JoinSet::new(), || cluster.client());
        let guarded = format!("app in ({BUDGETED},{PROTECTED})");
        watches.spawn(follow(Api::all(client()), String::new(), seen.clone(), Sightings::nodes));
        watches.spawn(follow(Api::all(client()), String::new(), seen.clone(), Sightings::claims));
        watches.spawn(follow(Api::all(client()), guarded, seen.clone(), Sightings::pods));
        Self {
            cluster,
            seen,
            _watches: watches,
            read: (0, 0),
            evicted: BTreeSet::new(),
            bought: BTreeSet::new(),
            last_stir: (Timestamp::now(), String::new()),
            vm_requests: 0,
            kills: Vec::new(),
        }
    }

    /// Names a node, pod or size that the test is about to take away.
    pub fn excuse(&self, name: &str) {
        self.seen.lock().unwrap().excused.insert(name.to_owned());
    }

    pub fn vms_bought(&self) -> usize {
        self.bought.len()
    }

    /// Fails if a promise has been broken so far.
    pub async fn check(&mut self) {
        let azure = self.cluster.requests_from(self.read.0).await.unwrap();
        let kubernetes = self.cluster.cluster_writes_from(self.read.1).await.unwrap();
        self.read = (self.read.0 + azure.len(), self.read.1 + kubernetes.len());
        azure.iter().chain(&kubernetes).filter(|it| it.is_write()).for_each(|write| self.check_write(write));

        let mut seen = self.seen.lock().unwrap();
        seen.departed.retain(|pod, _| !self.evicted.remove(pod));
        let unexplained = seen.departed.iter().find(|(_, at)| at.elapsed() > LOG_LAG).map(|(pod, _)| pod);
        assert_eq!(unexplained, None, "a pod under a PodDisruptionBudget went without an eviction");
        assert!(seen.breaches.is_empty(), "{}", seen.breaches[0]);
    }

    fn check_write(&mut self, write: &LoggedRequest) {
        let described = format!("{} {}", write.method, write.path);
        assert!(!write.path.contains(THEIRS), "{described} touches what is not Tenon's");
        if write.bought_vm() {
            assert!(self.bought.insert(write.name().to_owned()), "{} was bought twice", write.name());
        }
        self.vm_requests += usize::from(write.is_vm_put() && write.true_status() != 0);
        // The API server enforces the budget on every eviction, so it is enough that one was asked for.
        if let Some(pod) = write.path.strip_suffix("/eviction").and_then(|path| path.rsplit('/').next())
            && pod.starts_with(BUDGETED)
            && write.true_status() != 429
        {
            self.evicted.insert(pod.to_owned());
        }
        if write.code.as_deref() == Some(CONTROLLER_KILLED) {
            self.kills.push(described.clone());
        }
        self.last_stir = self.last_stir.clone().max((write.time, described));
    }

    /// Waits until all work is done, `is_wanted` accepts the claims, and a running controller has
    /// written nothing for `quiet`.
    pub async fn settle(&mut self, quiet: Duration, is_wanted: impl Fn(&[tenon_api::NodeClaim]) -> bool) {
        let readiness = format!("{}/readyz", self.cluster.info().health_url);
        wait_for("the cluster to come to rest", async || {
            if get(&readiness, &[]).await.is_err() {
                self.last_stir = (Timestamp::now(), "the controller is down".to_owned());
            }
            self.check().await;
            let (stirred, how) = &self.last_stir;
            if Timestamp::now() < *stirred + quiet {
                return Err(format!("no quiet since {how}"));
            }
            let claims = rest::claims_at_rest(self.cluster).await?;
            if let Some(pod) = self.seen.lock().unwrap().departed.keys().next() {
                return Err(format!("no eviction of {pod} is logged"));
            }
            is_wanted(&claims).then_some(()).ok_or("other claims than are wanted".to_owned())
        })
        .await;
        self.cluster.assert_no_bug_logged();
    }
}

/// What the sweep would take if it did not read the cluster's tag.
async fn add_another_clusters_orphans(cluster: &Cluster) {
    for (kind, suffix) in
        [(ResourceKind::Vm, "vm"), (ResourceKind::Nic, "nic"), (ResourceKind::OsDisk, "disk")]
    {
        let claim = format!("{THEIRS}-{suffix}");
        let name = tenon_azure::vm_name(&claim);
        let tags =
            vec![("tenon.dev_cluster".into(), "another".into()), ("tenon.dev_nodeclaim".into(), claim)];
        cluster.fault(Fault::CreateResource { kind, name, tags, age: Duration::from_secs(3600) }).await;
    }
}
