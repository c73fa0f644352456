//! A cluster as files or an API server describe it. It is kept in the controller's own index, so that a command
//! plans from the same snapshot as the controller would.

mod add;
mod autoscalers;
mod catalogs;
mod kinds;
mod leader;
mod manifests;
mod patches;
mod skipped;
mod sources;
mod validation;
mod volumes;
pub(crate) mod workloads;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Client, api::ObjectMeta};
use serde_json::Value;
use tenon_api::{NodeClaim, NodeClassRef, NodePool, NodeSpec, text};
use tenon_planner::{Pod, Snapshot};
use tenon_state::{Assignments, Index};

use crate::{OfflineCloud, bill};
pub(crate) use autoscalers::Scale;
pub use catalogs::CatalogSource;
pub(crate) use catalogs::Catalogs;
pub use kinds::{Kind, Kinds};
pub(crate) use leader::Leader;
pub use manifests::read_files;
pub use skipped::LeftOut;
pub use sources::{Reader, Warn, read_cluster};

pub struct Cluster<C: OfflineCloud> {
    pub index: Index,
    pub(crate) classes: BTreeMap<NodeClassRef, C::Class>,
    pub(crate) class_objects: BTreeMap<NodeClassRef, ClassObject>,
    /// Only a live cluster tells.
    pub(crate) control_plane_version: Option<String>,
    pub(crate) leader: Leader,
    /// What was assumed or left out, as sentences.
    pub notes: Vec<String>,
    /// Why the prices of the last snapshot may mislead.
    pub(crate) warnings: Vec<String>,
    /// The `maxUnavailable` and `minAvailable` of each PodDisruptionBudget, which the index does not keep.
    pub(crate) budget_amounts: BTreeMap<String, [Value; 2]>,
    /// Its only pool is not the user's.
    pub(crate) has_assumed_pool: bool,
    /// Objects of other kinds that hold a pod template.
    unread_workloads: Vec<LeftOut>,
    pub(crate) workloads: workloads::Workloads,
    volumes: volumes::Volumes,
    /// A claim for each Node that has a pool's label. They are used only if the files have no NodeClaim.
    inferred_claims: Vec<NodeClaim>,
}

/// What a class of any kind has.
#[derive(Clone)]
pub(crate) struct ClassObject {
    pub spec: Value,
    pub is_deleted: bool,
    /// The message of its Ready condition, if that is false.
    pub why_not_ready: Option<String>,
}

impl<C: OfflineCloud> Default for Cluster<C> {
    fn default() -> Self {
        let (index, classes, notes, workloads, volumes, inferred_claims) = Default::default();
        let (class_objects, control_plane_version) = Default::default();
        Self {
            index,
            classes,
            class_objects,
            control_plane_version,
            leader: Leader::Unknown,
            notes,
            warnings: Vec::new(),
            budget_amounts: BTreeMap::new(),
            has_assumed_pool: false,
            unread_workloads: Vec::new(),
            workloads,
            volumes,
            inferred_claims,
        }
    }
}

impl<C: OfflineCloud> Cluster<C> {
    pub async fn live(client: &Client, warn: Warn) -> anyhow::Result<Self> {
        let mut cluster = Self::default();
        let reader: &mut Reader = &mut |kind, object, unknown| cluster.add(kind, object, unknown);
        for kind in Kinds::of::<C>().watched() {
            read_cluster(client, kind, reader, warn).await?;
        }
        cluster.inferred_claims.clear();
        cluster.index.apply_templates();
        cluster.control_plane_version = client.apiserver_version().await.ok().map(|info| info.git_version);
        cluster.leader = Leader::of(client, cluster.index.published()).await;
        Ok(cluster)
    }

    /// Objects without a namespace go in `namespace`.
    pub fn from_files(paths: &[PathBuf], namespace: &str, warn: Warn) -> anyhow::Result<Self> {
        let mut cluster = Self::default();
        cluster.apply_files(paths, namespace, warn)?;
        if cluster.index.nodes().next().is_some() && cluster.index.pods().next().is_none() {
            cluster.note("The input has no Pods, so its nodes count as empty.");
        }
        Ok(cluster)
    }

    /// An object replaces an earlier one of the same name, as with `kubectl apply`. Returns the kind and name of each
    /// pool and class in the files.
    pub fn apply_files(
        &mut self,
        paths: &[PathBuf],
        namespace: &str,
        warn: Warn,
    ) -> anyhow::Result<BTreeSet<(String, String)>> {
        let mut applied = BTreeSet::new();
        let reader: &mut Reader = &mut |kind, object, unknown| {
            if kind.is_class() || kind.name == "NodePool" {
                let name = object["metadata"]["name"].as_str().unwrap_or_default();
                applied.insert((kind.name.clone(), name.to_owned()));
            }
            self.add(kind, object, unknown)
        };
        let skipped = read_files(&Kinds::of::<C>(), paths, namespace, reader, warn)?;
        self.notes.extend(skipped.notes());
        self.unread_workloads.extend(skipped.workloads);
        self.index.apply_templates();
        self.apply_inferred_claims()?;
        Ok(applied)
    }

    /// The class for a pool that the input lacks: the one named `default`, else the first.
    pub(crate) fn default_class(&self) -> NodeClassRef {
        let mut classes = self.classes.keys();
        let named_default = classes.clone().find(|class| class.name == "default");
        let found = named_default.or(classes.next()).cloned();
        found.unwrap_or_else(|| {
            NodeClassRef::new(kinds::group(C::OWN_CLASS.api_version), C::OWN_CLASS.kind, "default")
        })
    }

    /// Adds a pool that allows the usual sizes if the input has none, and returns what it allows.
    pub(crate) fn assume_pool(&mut self) -> anyhow::Result<Option<&'static str>> {
        if self.index.pools().next().is_some() {
            return Ok(None);
        }
        let (requirements, description) = C::general_purpose_requirements();
        self.index
            .apply(NodePool::with_defaults("default", NodeSpec::new(self.default_class(), requirements)))?;
        self.has_assumed_pool = true;
        Ok(Some(description))
    }

    /// As [`Self::assume_pool`], for a command that buys from the pool, and so must say that it is assumed.
    pub(crate) fn assume_pool_to_buy_from(&mut self) -> anyhow::Result<()> {
        if let Some(description) = self.assume_pool()? {
            self.note(format!(
                "Assumed a general-purpose NodePool, since the input has none: {description}."
            ));
        }
        Ok(())
    }

    pub(crate) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn apply_inferred_claims(&mut self) -> anyhow::Result<()> {
        let inferred = std::mem::take(&mut self.inferred_claims);
        if self.index.claims().next().is_some() {
            return Ok(());
        }
        for mut claim in inferred {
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

    /// Includes every pool and claim, another provisioner's too. Adds notes on where the sizes came from.
    pub fn snapshot(&mut self, source: &CatalogSource, now: Timestamp) -> anyhow::Result<Snapshot> {
        self.note_absent_daemon_sets();
        let catalogs =
            Catalogs::<C>::new(source, &self.classes, &self.index)?.heeding(self.index.published(), now);
        let snapshot = tenon_state::snapshot(&self.index, &catalogs, now);
        self.warnings =
            catalogs.provenance.warning.iter().cloned().chain(bill::warnings(&snapshot)).collect();
        catalogs.into_notes().into_iter().for_each(|note| self.note(note));
        if let Some(note) = self.status_note(now) {
            self.note(note);
        }
        let unpriced = snapshot.nodes.iter().filter(|node| node.claim.is_some() && node.price.is_none());
        let names = text::list(unpriced.map(|node| &node.name), 3);
        if !names.is_empty() {
            self.note(format!("No price is known for {names}, so the costs leave them out."));
        }
        Ok(snapshot)
    }

    /// How old the controller's status is, if there is one.
    pub(crate) fn status_note(&self, now: Timestamp) -> Option<String> {
        Some(self.leader.note(self.index.published()?, now))
    }

    /// As [`Self::snapshot`], with more pods pending: those that the scheduler has not tried yet, and those that
    /// the workloads will create.
    pub(crate) fn snapshot_with_all_demand(
        &mut self,
        source: &CatalogSource,
        scale: Scale,
        now: Timestamp,
    ) -> anyhow::Result<Snapshot> {
        self.workloads.admit_bare_pods(&mut self.index)?;
        let mut demand = self.workloads.missing_pods(&self.index, &mut self.volumes, scale)?;
        if !demand.is_empty() {
            self.note("Manifests lack what webhooks add to pods, such as injected sidecars.");
        }
        let guessed = self.volumes.apply_to(&mut self.index, C::guess_storage_class)?;
        self.workloads.notes().into_iter().chain(guessed).for_each(|note| self.note(note));
        let assigned = Assignments::of(&self.index, now).pods;
        let not_yet_tried =
            self.index.unbound_pods().filter(|pod| !pod.unschedulable && !assigned.contains(&pod.uid));
        demand
            .extend(not_yet_tried.filter(|pod| pod.is_reschedulable() && pod.deleted_at.is_none()).cloned());
        demand.extend(self.pods_of_absent_nodes());
        demand.retain(|pod| self.index.requests().holding(pod).is_none());
        self.add_namespaces(&demand)?;

        let mut snapshot = self.snapshot(source, now)?;
        snapshot.pending.append(&mut demand);
        Ok(snapshot)
    }

    /// Everything that holds a pod template, and whose pods are in no plan.
    pub(crate) fn left_out(&self) -> Vec<LeftOut> {
        self.unread_workloads.iter().cloned().chain(self.workloads.left_out()).collect()
    }

    pub(crate) fn has_autoscalers(&self) -> bool {
        self.workloads.are_autoscaled()
    }

    /// Bound pods count as pending if the input has no Nodes at all: the question then is what they would need.
    fn pods_of_absent_nodes(&mut self) -> Vec<Arc<Pod>> {
        let lacks_node =
            |pod: &&Arc<Pod>| pod.node.as_ref().is_some_and(|node| self.index.node(node).is_none());
        let bound = self.index.pods().filter(lacks_node).filter(|pod| pod.is_reschedulable());
        let mut pods: Vec<_> = bound.map(|pod| Arc::new(Pod { node: None, ..Pod::clone(pod) })).collect();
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

    /// Creates the Namespaces that pods use and the input lacks, since pod affinity can select them by label.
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
