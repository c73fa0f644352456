//! A cluster as files or an API server describe it, held in the controller's own index so that a
//! preview is what the controller would do.

mod add;
mod class;
#[cfg(test)]
mod fuzz;
pub mod kinds;
mod sizes;
pub mod sources;
mod volumes;
mod workloads;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use anyhow::anyhow;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Client, api::ObjectMeta};
use tenon_api::{
    NodeClaim, NodeClassRef, Status,
    names::{condition, label},
    text,
};
use tenon_azure::CLASS_KIND;
use tenon_controller::index::{Index, View};
use tenon_planner::{Options, Plan, Pod, Snapshot};

use crate::connection::Connection;
pub use class::Class;
pub use sizes::{SizeArgs, Sizes};

/// A live cluster, or a dump of one.
#[derive(clap::Args)]
pub struct Source {
    #[command(flatten)]
    pub connection: Connection,
    /// Read the output of `kubectl get -o yaml` or `-o json` in place of a live cluster
    #[arg(long, value_name = "PATH", conflicts_with_all = ["kubeconfig", "context"], help_heading = "Cluster")]
    pub dump: Vec<PathBuf>,
}

impl Source {
    pub async fn load(&self) -> anyhow::Result<Cluster> {
        match self.dump.as_slice() {
            [] => Cluster::live(&self.connection.client().await?).await,
            paths => Cluster::from_files(paths, "default"),
        }
    }
}

#[derive(Default)]
pub struct Cluster {
    pub index: Index,
    pub classes: BTreeMap<NodeClassRef, Class>,
    /// What was assumed or left out, as sentences.
    pub notes: Vec<String>,
    workloads: workloads::Workloads,
    volumes: volumes::Volumes,
    /// A claim for each Node that names a pool, for dumps that leave the real ones out.
    stand_in_claims: Vec<NodeClaim>,
}

impl Cluster {
    pub async fn live(client: &Client) -> anyhow::Result<Self> {
        let mut cluster = Self::default();
        for api in kinds::STATE {
            sources::read_cluster(client, api, &mut |api, object, unknown| cluster.add(api, object, unknown))
                .await?;
        }
        cluster.stand_in_claims.clear();
        Ok(cluster)
    }

    /// Objects without a namespace go in `namespace`.
    pub fn from_files(paths: &[PathBuf], namespace: &str) -> anyhow::Result<Self> {
        let mut cluster = Self::default();
        cluster.apply_files(paths, namespace)?;
        if cluster.index.nodes().next().is_some() && cluster.index.pods().next().is_none() {
            cluster.note("The input has no Pods, so its nodes count as empty.");
        }
        Ok(cluster)
    }

    /// As `kubectl apply` would: an object replaces an earlier one of its name.
    pub fn apply_files(&mut self, paths: &[PathBuf], namespace: &str) -> anyhow::Result<()> {
        let skipped = sources::read_files(paths, namespace, &mut |api, object, unknown| {
            self.add(api, object, unknown)
        })?;
        self.notes.extend(skipped);
        self.apply_stand_in_claims()
    }

    /// The class for a pool that the input lacks: the one named `default`, else the first.
    pub fn default_class(&self) -> NodeClassRef {
        let mut classes = self.classes.keys();
        let named_default = classes.clone().find(|class| class.name == "default");
        let found = named_default.or(classes.next()).cloned();
        found.unwrap_or_else(|| NodeClassRef::new(CLASS_KIND.group, CLASS_KIND.kind, "default"))
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn apply_stand_in_claims(&mut self) -> anyhow::Result<()> {
        let stand_ins = std::mem::take(&mut self.stand_in_claims);
        if self.index.claims().next().is_some() {
            return Ok(());
        }
        for mut claim in stand_ins {
            if let Some(pool) = claim.pool().and_then(|pool| self.index.pool(pool)) {
                claim.spec.node = pool.spec.template.spec.clone();
                self.index.apply(claim)?;
            }
        }
        if self.index.claims().next().is_some() {
            self.note("The input has no NodeClaims, so a node's labels say which pool it is in.");
        }
        Ok(())
    }

    /// Every pool and claim counts, whoever manages it. The notes say where the sizes came from.
    pub fn snapshot(&mut self, sizes: &SizeArgs, now: Timestamp) -> anyhow::Result<Snapshot> {
        self.note_absent_daemon_sets();
        let region = self.index.nodes().find_map(|node| node.label(label::REGION));
        let sizes = RefCell::new(Sizes::new(sizes, region)?);
        let catalog = |class: &NodeClassRef| Some(sizes.borrow_mut().of_class(class, &self.classes));
        let mut snapshot = self.index.snapshot(&View { manages: &|_| true, catalog: &catalog, now });
        // Only the pool's own controller knows whether its class can launch.
        for pool in &mut snapshot.pools {
            let (object, conditions) = (&pool.object, pool.object.conditions());
            // A bad budget makes a pool not Ready too, and stops no launch.
            let has_bad_budget = conditions.is_true(condition::NODE_CLASS_READY)
                && object.problems() != object.launch_problems();
            let unready = conditions
                .get(condition::READY)
                .filter(|ready| ready.status == Status::False && !has_bad_budget);
            pool.blocked =
                pool.blocked.take().or(unready.map(|ready| format!("it is not ready: {}", ready.message)));
        }
        sizes.into_inner().notes().into_iter().for_each(|note| self.note(note));
        let unpriced = snapshot.nodes.iter().filter(|node| node.claim.is_some() && node.price.is_none());
        let names = text::list(unpriced.map(|node| &node.name), 3);
        if !names.is_empty() {
            self.note(format!("No price is known for {names}, so the costs leave them out."));
        }
        Ok(snapshot)
    }

    /// The snapshot, with every pod that has no node pending, and every replica that has no pod.
    pub fn snapshot_with_all_demand(&mut self, sizes: &SizeArgs, now: Timestamp) -> anyhow::Result<Snapshot> {
        let mut demand = self.workloads.missing_pods(&self.index, &mut self.volumes);
        if !demand.is_empty() {
            self.note("Manifests lack what admission adds to pods, such as injected sidecars.");
        }
        let pinned = text::list(self.workloads.pinned(), 3);
        if !pinned.is_empty() {
            self.note(format!("Left out workloads that set nodeName, and so are never scheduled: {pinned}."));
        }
        self.notes.extend(self.volumes.apply_to(&mut self.index)?);
        let assigned = self.index.assignments(now).pods;
        let untried =
            self.index.unbound_pods().filter(|pod| !pod.unschedulable && !assigned.contains(&pod.uid));
        demand.extend(untried.filter(|pod| pod.is_reschedulable() && pod.deleted_at.is_none()).cloned());
        demand.extend(self.pods_of_absent_nodes());
        self.add_namespaces(&demand)?;

        let mut snapshot = self.snapshot(sizes, now)?;
        snapshot.pending.append(&mut demand);
        Ok(snapshot)
    }

    /// Someone who gives running pods and no nodes is asking what those pods would need.
    fn pods_of_absent_nodes(&mut self) -> Vec<Arc<Pod>> {
        let is_adrift =
            |pod: &&Arc<Pod>| pod.node.as_ref().is_some_and(|node| self.index.node(node).is_none());
        let adrift = self.index.pods().filter(is_adrift).filter(|pod| pod.is_reschedulable());
        let mut pods: Vec<_> = adrift.map(|pod| Arc::new(Pod { node: None, ..Pod::clone(pod) })).collect();
        pods.sort_by_cached_key(|pod| pod.id());
        if pods.is_empty() {
            return pods;
        }
        let count = text::count(pods.len(), "bound pod");
        if self.index.nodes().next().is_none() {
            self.note(format!("The input has no Nodes, so the plan finds new ones for {count}."));
            return pods;
        }
        self.note(format!("Left out {count} on Nodes that are not in the input."));
        Vec::new()
    }

    /// Affinity can select a namespace by the label that the API server gives it.
    fn add_namespaces(&mut self, demand: &[Arc<Pod>]) -> anyhow::Result<()> {
        let used: BTreeSet<_> =
            demand.iter().chain(self.index.pods()).map(|pod| &pod.shape.namespace).collect();
        let absent: Vec<_> =
            used.into_iter().filter(|name| self.index.namespace_labels(name).is_none()).cloned().collect();
        for name in absent {
            let metadata = ObjectMeta { name: Some(name), ..ObjectMeta::default() };
            self.index.apply(add::with_name_label(Namespace { metadata, ..Namespace::default() }))?;
        }
        Ok(())
    }

    fn note_absent_daemon_sets(&mut self) {
        let mut absent: BTreeSet<_> = self.index.pods().filter_map(|pod| pod.shape.daemon_set()).collect();
        self.index.daemon_sets().for_each(|known| _ = absent.remove(&known.id));
        if !absent.is_empty() {
            let names = text::list(absent, 3);
            self.note(format!("New nodes keep no room for DaemonSets that are not in the input: {names}."));
        }
    }
}

pub fn checked_plan(snapshot: &Snapshot, options: &Options) -> anyhow::Result<Plan> {
    let plan = tenon_planner::plan(snapshot, options);
    tenon_planner::check(snapshot, options, &plan).map_err(|violation| {
        anyhow!("the plan failed its own check, which is a bug in Tenon: {violation}")
    })?;
    Ok(plan)
}
