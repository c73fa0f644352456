//! The two ways out, for a cluster whose controller is gone. Each can be run again after it was cut short.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, future::select_all, stream};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams},
};
use tenon_api::{
    NodeClaim, NodePool,
    names::{self, condition, taint},
    text,
};
use tenon_cloud::{Write, WriteGate};
use tokio::task::JoinSet;

use crate::{
    Context, Error, Result, clock,
    index::{Index, NodeInfo},
    leader::Election,
    termination, watch,
};

const POLL: Duration = Duration::from_millis(500);
const RELEASES_AT_ONCE: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the controller is still running ({holder} renews Lease {lease}); remove it first")]
    ControllerRuns { holder: String, lease: String },
    #[error("lost the controller's Lease, so a controller may be running")]
    LostLease,
    #[error(transparent)]
    Failed(#[from] Error),
}

/// The cluster's pools, claims and nodes that are Tenon's.
#[derive(Default)]
pub struct Holdings {
    pub pools: Vec<Arc<NodePool>>,
    /// The claims whose Node has joined and is not being deleted.
    pub working: Vec<Arc<NodeClaim>>,
    /// The other claims. Their nodes cannot be kept.
    pub doomed: Vec<Arc<NodeClaim>>,
    /// Nodes that have lost their claim.
    pub strays: Vec<Arc<NodeInfo>>,
}

pub struct Uninstaller {
    context: Arc<Context>,
    _watches: JoinSet<()>,
}

impl Uninstaller {
    /// Reads the cluster, and writes nothing.
    pub async fn new(context: Arc<Context>) -> Self {
        let mut watches = JoinSet::new();
        for listing in watch::start(&context, &mut watches) {
            let _ = listing.await;
        }
        context.update(Index::track_changes);
        Self { context, _watches: watches }
    }

    pub fn holdings(&self) -> Holdings {
        let (context, index, marker) = (&self.context, self.context.index(), self.context.node_marker());
        let works = |claim: &Arc<NodeClaim>| {
            claim.deleted_at().is_none()
                && claim.node_name().is_some()
                && index.node_of(claim).is_some_and(|node| node.deleted_at.is_none())
        };
        let (working, doomed) =
            index.claims().filter(|c| context.manages(c.class())).cloned().partition(works);
        let is_stray =
            |node: &&Arc<NodeInfo>| node.label(&marker).is_some() && index.claim_of(node).is_none();
        Holdings {
            pools: index.pools().filter(|pool| context.manages(pool.class())).cloned().collect(),
            working,
            doomed,
            strays: index.nodes().filter(is_stray).cloned().collect(),
        }
    }

    /// Runs `work` while holding the controller's Lease, so that a controller that starts meanwhile waits.
    pub async fn alone<T>(&self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        let (context, mut elections) = (&self.context, Vec::new());
        let named =
            ListParams::default().fields(&format!("metadata.name={}", context.settings.leader_election_name));
        for lease in context.client.read(Api::<Lease>::all(context.client.kube()).list(&named)).await? {
            let mut settings = context.settings.clone();
            settings.leader_election_namespace = lease.namespace().unwrap_or_default();
            let identity = format!("tenon-uninstall_{:08x}", fastrand::u32(..));
            let mut election =
                Election::new(context.client.kube(), &settings, identity, WriteGate::default());
            if let Some(holder) = election.take_if_abandoned().await? {
                let lease = format!("{}/{}", settings.leader_election_namespace, lease.name_any());
                return Err(Refusal::ControllerRuns { holder, lease });
            }
            elections.push(election);
        }
        context.gate.lead();
        let holds =
            elections.iter_mut().map(|election| Box::pin(election.hold()) as futures::future::BoxFuture<()>);
        let outcome = tokio::select! {
            done = work => Ok(done),
            _ = select_all(holds.chain([Box::pin(std::future::pending()) as _])) => Err(Refusal::LostLease),
        };
        context.gate.resign();
        for election in &mut elections {
            election.release().await;
        }
        outcome
    }

    /// Lets every working node go on without Tenon.
    pub async fn release(&self, tell: &impl Fn(String)) -> Result<()> {
        let Holdings { working, strays, .. } = self.holdings();
        // A machine that has lost its claim may still run pods.
        let claimed = self.context.index().claimed().names;
        for instance in self.context.cloud.list().await?.iter().filter(|vm| !claimed.contains(&vm.claim)) {
            self.context.cloud.release(&instance.claim).await?;
            tell(format!("released the VM of {}, which has no claim", instance.claim));
        }
        for node in strays.iter().filter(|node| node.deleted_at.is_none()) {
            self.release_node(&node.name).await?;
        }
        let releases = stream::iter(&working).map(async |claim| {
            self.release_claim(claim)
                .await
                .map(|()| tell(format!("released {}", claim.node_name().unwrap_or_default())))
        });
        let outcomes: Vec<_> = releases.buffer_unordered(RELEASES_AT_ONCE).collect().await;
        outcomes.into_iter().collect::<Result<()>>()?;
        while working.iter().any(|claim| self.context.claim(claim.name()).is_some()) {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// The claim goes last: until then it protects the machine from a sweep, and owns the Node.
    async fn release_claim(&self, claim: &NodeClaim) -> Result<()> {
        let context = &self.context;
        context.cloud.release(claim.name()).await?;
        self.release_node(claim.node_name().unwrap_or_default()).await?;
        let unhold = |claim: &mut NodeClaim| {
            claim.metadata.finalizers.iter_mut().for_each(|all| all.retain(|one| one != names::FINALIZER));
        };
        context.edit_claim(claim.name(), unhold).await?;
        self.delete_record(Api::<NodeClaim>::all(context.client.kube()), claim.name()).await
    }

    async fn release_node(&self, name: &str) -> Result<()> {
        let marker = self.context.node_marker();
        let free = |node: &mut NodeInfo| {
            node.finalizers.retain(|finalizer| finalizer != names::FINALIZER);
            node.owners.retain(|owner| owner.kind != "NodeClaim");
            node.taints.retain(|one| ![taint::RESERVED, taint::DISRUPTED].contains(&one.key.as_str()));
            Arc::make_mut(&mut node.labels).remove(&marker);
        };
        self.context.edit_node(name, free).await.map(drop)
    }

    /// Deletes an object that no machine depends on any more, which a pause need not stop.
    async fn delete_record<K: crate::index::Indexed>(&self, api: Api<K>, name: &str) -> Result<()> {
        match self.context.client.write(Write::Upkeep, api.delete(name, &DeleteParams::background())).await {
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes the pools, and drains and deletes whatever nodes are left. After `force_after`, pods are
    /// deleted whatever protects them.
    pub async fn drain(&self, force_after: Option<Duration>, tell: &impl Fn(String)) -> Result<()> {
        let deadline = force_after.map(|wait| clock::after(tenon_runtime::now(), wait));
        let mut workers = JoinSet::new();
        let sender = self.context.clone();
        workers.spawn(async move { sender.events.run(&sender.client).await });
        workers.spawn(termination::run(self.context.clone()));
        let mut told = BTreeSet::new();
        loop {
            let holdings = self.holdings();
            let waits = waits(&holdings);
            waits.difference(&told).cloned().for_each(tell);
            if waits.is_empty() {
                return Ok(());
            }
            told = waits;
            match self.delete(&holdings, deadline).await {
                Ok(()) | Err(Error::Blocked(_) | Error::Contended | Error::Timeout) => {}
                Err(error) => return Err(error),
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn delete(&self, holdings: &Holdings, deadline: Option<Timestamp>) -> Result<()> {
        let context = &self.context;
        if holdings.working.len() + holdings.doomed.len() > 0 {
            context.gate.check(Write::Removal)?;
        }
        for pool in holdings.pools.iter().filter(|pool| pool.metadata.deletion_timestamp.is_none()) {
            self.delete_record(Api::<NodePool>::all(context.client.kube()), pool.name()).await?;
        }
        for claim in holdings.working.iter().chain(&holdings.doomed) {
            if claim.deleted_at().is_none() {
                context.delete_claim(claim).await?;
            }
            if let Some(deadline) = deadline {
                context.end_drain_at(claim.name(), deadline).await?;
            }
        }
        for node in holdings.strays.iter().filter(|node| node.deleted_at.is_none()) {
            context.delete_node(node).await?;
        }
        Ok(())
    }

    /// Deletes this cluster's cloud resources that no claim names. The provider must allow them no grace.
    pub async fn sweep(&self, tell: &impl Fn(String)) -> Result<()> {
        loop {
            let claimed = self.context.index().claimed();
            let machines = self.context.cloud.list().await?;
            let deleted = self.context.cloud.sweep(&claimed).await?;
            if deleted.is_empty() && machines.iter().all(|vm| claimed.names.contains(&vm.claim)) {
                return Ok(());
            }
            deleted.iter().for_each(|resource| tell(format!("deleting {resource}, which has no claim")));
            tokio::time::sleep(self.context.settings.deletion_poll_interval).await;
        }
    }
}

/// A line for each thing that is not gone yet.
fn waits(holdings: &Holdings) -> BTreeSet<String> {
    let claims = holdings.working.iter().chain(&holdings.doomed).map(|claim| {
        let conditions = claim.conditions();
        let steps = [condition::INSTANCE_TERMINATING, condition::VOLUMES_DETACHED, condition::DRAINED];
        let step = steps.iter().find_map(|kind| conditions.get(kind).filter(|c| !c.message.is_empty()));
        format!("{}: {}", claim.name(), step.map_or("draining".into(), |step| text::printable(&step.message)))
    });
    let pools = holdings.pools.iter().map(|pool| format!("deleting NodePool {}", pool.name()));
    let strays =
        holdings.strays.iter().map(|node| format!("deleting Node {}, which has no claim", node.name));
    pools.chain(claims).chain(strays).collect()
}
