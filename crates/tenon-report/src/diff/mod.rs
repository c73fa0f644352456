//! `tenon diff`: what applying a change to pools or classes would do to the nodes.

mod readiness;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::ensure;
use jiff::Timestamp;
use serde::Serialize;
use tenon_api::{
    NodeClaim, NodeClassRef, NodePool,
    names::{condition, label},
    text,
};
use tenon_planner::{
    Node, Snapshot, Stage,
    disruption::{self, DisruptionOptions, Preview},
    drift::{self, Drift},
};

use crate::{
    OfflineCloud,
    cluster::{CatalogSource, Cluster, Warn},
    output::{self, BAD, BOLD, DIM, GOOD, Page, Report, WARNING},
    plan::PlannedNode,
    savings::KeptNode,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DiffReport {
    drifted: Vec<DriftedNode>,
    /// Nodes that are drifted now, and would no longer be.
    cleared: Vec<String>,
    blocked: Vec<KeptNode>,
    replacements: Vec<PlannedNode>,
    pods_moved: usize,
    hourly_cost_before: f64,
    hourly_cost_after: f64,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DriftedNode {
    node: String,
    node_claim: String,
    node_pool: Option<String>,
    instance_type: Option<String>,
    pods: usize,
    reason: String,
    message: String,
}

impl DiffReport {
    /// Applies the files `changes` to the cluster in memory, and compares its nodes with the result. A change
    /// that would leave a class or a pool not Ready is an error.
    pub fn of<C: OfflineCloud>(
        mut cluster: Cluster<C>,
        changes: &[PathBuf],
        source: &CatalogSource,
        now: Timestamp,
        warn: Warn,
    ) -> anyhow::Result<Self> {
        let (before, old_classes) = (cluster.snapshot(source, now)?, cluster.classes.clone());
        let baseline = readiness::Baseline::of(&cluster);
        let applied = cluster.apply_files(changes, "default", warn)?;
        let after = cluster.snapshot(source, now)?;
        for pool in &after.pools {
            match before.pool(pool.name()) {
                Some(old) => check_update(&old.object, &pool.object)?,
                None => cluster.note(format!("NodePool {} is new, and so has no nodes.", pool.name())),
            }
        }
        baseline.check(&mut cluster, &applied)?;

        let (mut drifted, mut cleared) = (Vec::new(), Vec::new());
        for node in after.nodes.iter().filter(|node| !matches!(node.stage, Stage::Planned | Stage::Leaving)) {
            let Some(claim) = &node.claim else { continue };
            let was = drift_of::<C>(claim, &before, &old_classes, &old_classes);
            match drift_of::<C>(claim, &after, &old_classes, &cluster.classes) {
                Some(drift) => drifted.push((&**node, drift)),
                None if was.is_some() && claim.conditions().is_true(condition::DRIFTED) => {
                    cleared.push(node.name.clone())
                }
                None => {}
            }
        }
        let names: Vec<_> = drifted.iter().map(|(node, _)| node.name.as_str()).collect();
        let preview = disruption::preview(&after, &DisruptionOptions::default(), now, &names);
        if !preview.replacements.is_empty() {
            cluster.note("A rollout goes node by node; the new nodes are where it and consolidation end up.");
        }
        Ok(Self::new(&before, &drifted, cleared, &preview, cluster.notes))
    }

    fn new(
        snapshot: &Snapshot,
        drifted: &[(&Node, Drift)],
        mut cleared: Vec<String>,
        preview: &Preview,
        mut notes: Vec<String>,
    ) -> Self {
        if snapshot.commitments.has_any() {
            notes.push("The costs are list prices. Nodes that leave the sizes of a commitment can raise the bill while these fall.".to_owned());
        }
        let describe = |(node, drift): &(&Node, Drift)| DriftedNode {
            node: node.name.clone(),
            node_claim: node.claim_name().to_owned(),
            node_pool: node.pool().map(str::to_owned),
            instance_type: node.label(label::INSTANCE_TYPE).map(str::to_owned),
            pods: node.movable_pods().count(),
            reason: drift.reason().to_owned(),
            message: drift.to_string(),
        };
        let mut drifted: Vec<_> = drifted.iter().map(describe).collect();
        drifted.sort_by(|a, b| text::natural_order(&a.node, &b.node));
        cleared.sort_by(|a, b| text::natural_order(a, b));
        let before: f64 = snapshot
            .nodes
            .iter()
            .filter(|node| node.stage != Stage::Leaving)
            .filter_map(|node| node.price)
            .sum();
        Self {
            drifted,
            cleared,
            blocked: KeptNode::all(&preview.blocked),
            replacements: PlannedNode::all(&preview.replacements),
            pods_moved: preview.pods_moved,
            hourly_cost_before: output::rounded(before),
            hourly_cost_after: output::rounded(before - preview.price_before + preview.price_after),
            notes,
        }
    }
}

/// Rejects the changes that the API server would reject, since a preview of them would mislead.
fn check_update(old: &NodePool, new: &NodePool) -> anyhow::Result<()> {
    let (name, was, is) = (new.name(), old.class(), new.class());
    ensure!(
        (&was.group, &was.kind) == (&is.group, &is.kind),
        "NodePool {name}: the group and kind of nodeClassRef cannot change; `tenon migrate` makes a new pool"
    );
    ensure!(old.is_static() == new.is_static(), "NodePool {name}: spec.replicas cannot be added or removed");
    Ok(())
}

/// How a claim differs from its pool in `snapshot`, else from its class once `old` has become `new`.
fn drift_of<C: OfflineCloud>(
    claim: &NodeClaim,
    snapshot: &Snapshot,
    old: &BTreeMap<NodeClassRef, C::Class>,
    new: &BTreeMap<NodeClassRef, C::Class>,
) -> Option<Drift> {
    let pool = claim.pool().and_then(|name| snapshot.pool(name));
    pool.and_then(|pool| drift::from_pool(claim, &pool.object))
        .or_else(|| C::class_drift(claim, old.get(claim.class())?, new.get(claim.class())?))
}

impl Report for DiffReport {
    fn write(&self, page: &mut Page) {
        let causes = self
            .drifted
            .iter()
            .map(|node| (node.node.as_str(), format!("{}: {}", node.reason, node.message)));
        page.section(WARNING, "Would drift", output::grouped(causes));
        page.section(
            GOOD,
            "Would no longer be drifted",
            (!self.cleared.is_empty()).then(|| text::list(&self.cleared, 5)),
        );
        page.section(BAD, "Blocked", KeptNode::lines(&self.blocked));
        PlannedNode::write_all(&self.replacements, page);
        if self.drifted.is_empty() {
            page.gap().line(BOLD, "No node would drift.");
        } else {
            output::before_and_after(page, self.hourly_cost_before, self.hourly_cost_after);
            let (nodes, pods) =
                (text::count(self.drifted.len(), "node"), text::count(self.pods_moved, "pod"));
            page.line(BOLD, format_args!("{nodes} would drift, and {pods} would move."));
        }
        page.section(DIM, "Notes", &self.notes);
    }
}
