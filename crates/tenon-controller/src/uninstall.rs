//! The two ways out, for a cluster whose controller is gone. Each can be run again after it was cut short.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, future::select_all, stream};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams},
};
use tenon_api::{
    NodeClaim, NodePool,
    names::{condition, taint},
    text, time,
};
use tenon_runtime::{Election, Error, LeaseSettings, Result, Write, WriteGate};
use tenon_state::{Indexed, NodeInfo};
use tokio::task::JoinSet;

use crate::{
    machines::claimed,
    watch,
    wiring::{Dependencies, Handles},
    writer::remove_finalizer,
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
pub struct ManagedObjects {
    pub pools: Vec<Arc<NodePool>>,
    /// The claims whose Node has joined and is not being deleted.
    pub working: Vec<Arc<NodeClaim>>,
    /// The other claims. Their nodes cannot be kept.
    pub unfinished: Vec<Arc<NodeClaim>>,
    /// Nodes that have lost their claim.
    pub orphaned_nodes: Vec<Arc<NodeInfo>>,
}

pub struct Uninstaller {
    handles: Handles,
    _watches: JoinSet<()>,
}

impl Uninstaller {
    /// Reads the cluster, and writes nothing.
    pub async fn new(dependencies: Dependencies) -> Self {
        let (handles, mut watches) = (Handles::new(dependencies), JoinSet::new());
        watch::start(&handles.client, &handles.reader, handles.settings.feature_gates, &mut watches).await;
        Self { handles, _watches: watches }
    }

    pub fn objects(&self) -> ManagedObjects {
        let (index, ownership) = (&self.handles.cluster.index(), &self.handles.cluster.ownership);
        let is_working = |claim: &Arc<NodeClaim>| {
            let phase = index.phase(claim);
            claim.node_name().is_some()
                && !phase.is_deleted()
                && index.node_of(claim).is_some_and(|node| node.deleted_at.is_none())
        };
        let (working, unfinished) = ownership.claims(index).cloned().partition(is_working);
        ManagedObjects {
            pools: ownership.pools(index).cloned().collect(),
            working,
            unfinished,
            orphaned_nodes: index
                .nodes()
                .filter(|node| ownership.is_orphaned(index, node))
                .cloned()
                .collect(),
        }
    }

    /// Runs `work` while holding the controller's Lease, so that a controller that starts meanwhile waits.
    pub async fn with_lease<T>(&self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        let (handles, mut elections) = (&self.handles, Vec::new());
        let named =
            ListParams::default().fields(&format!("metadata.name={}", handles.settings.leader_election_name));
        for lease in handles.client.all::<Lease>().list(&named).await? {
            let namespace = lease.namespace().unwrap_or_default();
            let settings = LeaseSettings { namespace: namespace.clone(), ..handles.settings.lease() };
            let identity = format!("tenon-uninstall_{:08x}", fastrand::u32(..));
            let mut election = Election::new(&handles.client, settings, identity, WriteGate::default());
            if let Some(holder) = election.take_if_abandoned().await? {
                let lease = format!("{namespace}/{}", lease.name_any());
                return Err(Refusal::ControllerRuns { holder, lease });
            }
            elections.push(election);
        }
        handles.client.gate().lead();
        let renewals = elections
            .iter_mut()
            .map(|election| Box::pin(election.renew_until_lost()) as futures::future::BoxFuture<()>);
        let outcome = tokio::select! {
            done = work => Ok(done),
            _ = select_all(renewals.chain([Box::pin(std::future::pending()) as _])) => Err(Refusal::LostLease),
        };
        handles.client.gate().resign();
        for election in &mut elections {
            election.release().await;
        }
        outcome
    }

    /// Lets every working node go on without Tenon.
    pub async fn release(&self, progress: &impl Fn(String)) -> Result<()> {
        let ManagedObjects { working, orphaned_nodes, .. } = self.objects();
        // A machine that has lost its claim may still run pods.
        let claimed = self.handles.cluster.index().claim_names();
        for instance in self.handles.machines.list().await?.iter().filter(|vm| !claimed.contains(&vm.claim)) {
            self.handles.machines.release(instance.into()).await?;
            progress(format!("released the VM of {}, which has no claim", instance.claim));
        }
        for node in orphaned_nodes.iter().filter(|node| node.deleted_at.is_none()) {
            self.release_node(&node.name).await?;
        }
        let releases = stream::iter(&working).map(async |claim| {
            self.release_claim(claim)
                .await
                .map(|()| progress(format!("released {}", claim.node_name().unwrap_or_default())))
        });
        let outcomes: Vec<_> = releases.buffer_unordered(RELEASES_AT_ONCE).collect().await;
        outcomes.into_iter().collect::<Result<()>>()?;
        while working.iter().any(|claim| self.handles.cluster.claim(claim.name()).is_some()) {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// The claim goes last: until then it protects the machine from a sweep, and owns the Node.
    async fn release_claim(&self, claim: &NodeClaim) -> Result<()> {
        let handles = &self.handles;
        handles.machines.release(claim.into()).await?;
        self.release_node(claim.node_name().unwrap_or_default()).await?;
        handles
            .writer
            .edit_claim(claim.name(), |claim| claim.metadata.finalizers.iter_mut().for_each(remove_finalizer))
            .await?;
        self.delete_object::<NodeClaim>(claim.name()).await
    }

    async fn release_node(&self, name: &str) -> Result<()> {
        let labels = self.handles.cluster.ownership.node_labels();
        let free = |node: &mut NodeInfo| {
            remove_finalizer(&mut node.finalizers);
            node.owners.retain(|owner| owner.kind != "NodeClaim");
            node.taints.retain(|one| ![taint::RESERVED, taint::DISRUPTED].contains(&one.key.as_str()));
            Arc::make_mut(&mut node.labels).retain(|key, _| !labels.contains(key));
        };
        self.handles.writer.edit_node(name, free).await.map(drop)
    }

    /// Deletes an object that no machine depends on any more, which a pause need not stop.
    async fn delete_object<K: Indexed>(&self, name: &str) -> Result<()> {
        match self.handles.client.all::<K>().delete(Write::Upkeep, name, &DeleteParams::background()).await {
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes the pools, and drains and deletes whatever nodes are left. After `force_after`, pods are
    /// deleted whatever protects them.
    pub async fn drain(&self, force_after: Option<Duration>, progress: &impl Fn(String)) -> Result<()> {
        let deadline = force_after.map(|wait| time::after(tenon_runtime::now(), wait));
        let mut workers = JoinSet::new();
        self.handles.spawn_termination(&mut workers);
        let mut reported = BTreeSet::new();
        loop {
            let objects = self.objects();
            let remaining = remaining(&objects);
            remaining.difference(&reported).cloned().for_each(progress);
            if remaining.is_empty() {
                return Ok(());
            }
            reported = remaining;
            match self.delete(&objects, deadline).await {
                Ok(()) | Err(Error::Blocked(_) | Error::Contended | Error::Timeout) => {}
                Err(error) => return Err(error),
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn delete(&self, objects: &ManagedObjects, deadline: Option<Timestamp>) -> Result<()> {
        let handles = &self.handles;
        if objects.working.len() + objects.unfinished.len() > 0 {
            handles.client.gate().check(Write::Removal)?;
        }
        for pool in objects.pools.iter().filter(|pool| pool.metadata.deletion_timestamp.is_none()) {
            self.delete_object::<NodePool>(pool.name()).await?;
        }
        for claim in objects.working.iter().chain(&objects.unfinished) {
            if claim.deleted_at().is_none() {
                handles.writer.delete_claim(claim, "`tenon uninstall` was run").await?;
            }
            if let Some(deadline) = deadline {
                handles.writer.end_drain_by(claim.name(), deadline).await?;
            }
        }
        for node in objects.orphaned_nodes.iter().filter(|node| node.deleted_at.is_none()) {
            handles.writer.delete_node(node).await?;
        }
        Ok(())
    }

    /// Deletes this cluster's cloud resources that no claim names. The provider must allow them no grace.
    pub async fn sweep(&self, progress: &impl Fn(String)) -> Result<()> {
        loop {
            let claimed = claimed(&self.handles.cluster.index());
            let machines = self.handles.machines.list().await?;
            let deleted = self.handles.machines.sweep(&claimed).await?;
            if deleted.is_empty() && machines.iter().all(|vm| claimed.names.contains(&vm.claim)) {
                return Ok(());
            }
            deleted.iter().for_each(|resource| progress(format!("deleting {resource}, which has no claim")));
            tokio::time::sleep(self.handles.settings.deletion_poll_interval).await;
        }
    }
}

/// A line for each thing that is not gone yet.
fn remaining(objects: &ManagedObjects) -> BTreeSet<String> {
    let claims = objects.working.iter().chain(&objects.unfinished).map(|claim| {
        let conditions = claim.conditions();
        let steps = [condition::INSTANCE_TERMINATING, condition::VOLUMES_DETACHED, condition::DRAINED];
        let step = steps.iter().find_map(|kind| conditions.get(kind).filter(|c| !c.message.is_empty()));
        format!("{}: {}", claim.name(), step.map_or("draining".into(), |step| text::printable(&step.message)))
    });
    let pools = objects.pools.iter().map(|pool| format!("deleting NodePool {}", pool.name()));
    let orphaned_nodes =
        objects.orphaned_nodes.iter().map(|node| format!("deleting Node {}, which has no claim", node.name));
    pools.chain(claims).chain(orphaned_nodes).collect()
}
