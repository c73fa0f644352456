//! `tenon plan --consolidate`: what consolidation would save.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use tenon_api::{names::label, text};
use tenon_planner::{
    Node, Snapshot,
    bill::Bill,
    disruption::{self, DisruptionOptions, KeepReason, Savings},
};

use crate::{
    OfflineCloud,
    bill::CommitmentUse,
    cluster::{CatalogSource, Cluster},
    html::{Cell, Document, Figure, NodeRow, Shared, Table, dollars},
    output::{self, BOLD, DIM, GOOD, PLAIN, Page, Report, WARNING},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SavingsReport {
    removed: Vec<NodeSummary>,
    added: Vec<NodeSummary>,
    kept: Vec<KeptNode>,
    pods_moved: usize,
    hourly_cost_before: f64,
    hourly_cost_after: f64,
    hourly_savings: f64,
    monthly_savings: f64,
    /// Their use afterwards.
    commitments: Vec<CommitmentUse>,
    warnings: Vec<String>,
    #[serde(skip)]
    nodes: [Vec<NodeRow>; 2],
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeSummary {
    name: String,
    node_pool: String,
    instance_type: String,
    zone: String,
    capacity_type: String,
    price: Option<f64>,
    /// Not counting DaemonSets' pods.
    pods: usize,
}

impl NodeSummary {
    fn all(nodes: &[Arc<Node>]) -> Vec<Self> {
        let summary = |node: &Arc<Node>| {
            let keys = [label::NODE_POOL, label::INSTANCE_TYPE, label::ZONE, label::CAPACITY_TYPE];
            let [node_pool, instance_type, zone, capacity_type] =
                keys.map(|key| node.label(key).unwrap_or_default().to_owned());
            let (name, pods) = (node.name.clone(), node.movable_pods().count());
            Self { name, node_pool, instance_type, zone, capacity_type, price: node.price, pods }
        };
        let mut all: Vec<_> = nodes.iter().map(summary).collect();
        all.sort_by(|a, b| text::natural_order(&a.name, &b.name));
        all
    }

    fn write_all(heading: &str, nodes: &[Self], page: &mut Page) {
        let rows = nodes.iter().map(|node| {
            let (pods, price) = (node.pods.to_string(), output::price(node.price));
            (
                PLAIN,
                [&node.name, &node.instance_type, &node.zone, &node.capacity_type, &pods, &price]
                    .map(String::clone),
            )
        });
        page.table([heading, "SIZE", "ZONE", "CAPACITY", ">PODS", ">HOURLY"], rows);
    }
}

/// Why a node stays.
#[derive(Serialize)]
pub(crate) struct KeptNode {
    node: String,
    reason: &'static str,
    message: String,
}

impl KeptNode {
    pub fn all<'a>(kept: impl IntoIterator<Item = (&'a String, &'a KeepReason)>) -> Vec<Self> {
        let describe = |(node, kept): (&String, &KeepReason)| Self {
            node: node.clone(),
            reason: kept.code(),
            message: kept.to_string(),
        };
        let mut all: Vec<_> = kept.into_iter().map(describe).collect();
        all.sort_by(|a, b| text::natural_order(&a.node, &b.node));
        all
    }

    /// Nodes with the same message share a line.
    pub fn lines(all: &[Self]) -> Vec<String> {
        output::grouped(all.iter().map(|kept| (kept.node.as_str(), kept.message.clone())))
    }
}

impl SavingsReport {
    pub fn of<C: OfflineCloud>(
        mut cluster: Cluster<C>,
        source: &CatalogSource,
        options: &DisruptionOptions,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let snapshot = cluster.snapshot(source, now)?;
        let unmanaged = snapshot.nodes.iter().filter(|node| node.claim.is_none()).count();
        if unmanaged > 0 && !snapshot.commitments.has_any() {
            cluster.note(format!(
                "The costs leave out {} that no NodePool made.",
                text::count(unmanaged, "node")
            ));
        }
        Ok(Self::new(
            &snapshot,
            &disruption::savings(&snapshot, options, now),
            cluster.warnings,
            cluster.notes,
        ))
    }

    fn percent_saved(&self) -> f64 {
        100.0 * self.hourly_savings / self.hourly_cost_before.max(f64::MIN_POSITIVE)
    }

    pub fn new(
        snapshot: &Snapshot,
        savings: &Savings,
        warnings: Vec<String>,
        mut notes: Vec<String>,
    ) -> Self {
        notes.extend(crate::bill::note(snapshot));
        let after = Snapshot { nodes: savings.nodes.clone(), ..snapshot.clone() };
        notes.push(
            "This is where consolidation ends; budgets, windows and consolidateAfter only set its pace."
                .to_owned(),
        );
        if !savings.is_complete {
            notes.push("The search stopped at its limit of work, so more may be saved.".to_owned());
        }
        let hourly_savings = output::rounded(savings.price_before - savings.price_after);
        Self {
            removed: NodeSummary::all(&savings.removed),
            added: NodeSummary::all(&savings.added),
            kept: KeptNode::all(&savings.kept),
            pods_moved: savings.removed.iter().map(|node| node.movable_pods().count()).sum(),
            hourly_cost_before: output::rounded(savings.price_before),
            hourly_cost_after: output::rounded(savings.price_after),
            hourly_savings,
            monthly_savings: output::monthly(hourly_savings),
            commitments: CommitmentUse::all(&Bill::of(&after).settle()),
            warnings,
            nodes: [snapshot, &after]
                .map(|it| NodeRow::all(it.nodes.iter().filter(|node| node.claim.is_some()))),
            notes,
        }
    }
}

impl Report for SavingsReport {
    fn write(&self, page: &mut Page) {
        NodeSummary::write_all("REMOVE", &self.removed, page);
        NodeSummary::write_all("ADD", &self.added, page);
        page.section(BOLD, "Kept", KeptNode::lines(&self.kept));
        output::before_and_after(page, self.hourly_cost_before, self.hourly_cost_after);
        if self.removed.is_empty() {
            page.line(BOLD, "Consolidation would change nothing.");
        } else {
            let share = self.percent_saved();
            let (saving, pods) = (output::cost(self.hourly_savings), text::count(self.pods_moved, "pod"));
            page.span(GOOD.bold(), format_args!("Saves   {saving} ({share:.0}%)"))
                .line(PLAIN, format_args!(", by moving {pods}."));
        }
        CommitmentUse::write_all("COMMITMENT", &self.commitments, page);
        page.section(WARNING, "Warnings", &self.warnings);
        page.section(DIM, "Notes", &self.notes);
    }
}

impl Shared for SavingsReport {
    fn document(&self) -> Document {
        let (saved, pods) = (dollars(self.monthly_savings), text::count(self.pods_moved, "pod"));
        let headline = match self.removed.len() {
            0 => "Consolidation would change nothing.".to_owned(),
            _ => format!(
                "Tenon would take {saved} a month ({:.0}%) off the bill, by moving {pods}.",
                self.percent_saved()
            ),
        };
        let moves = format!("{} go, and {} come", text::count(self.removed.len(), "node"), self.added.len());
        let figures = vec![
            Figure::monthly("Bill now", self.hourly_cost_before),
            Figure::monthly("Bill with Tenon", self.hourly_cost_after),
            Figure::new("Pods moved", self.pods_moved, moves),
        ];
        let changed =
            [("goes", &self.removed), ("comes", &self.added)].into_iter().flat_map(|(change, nodes)| {
                nodes.iter().map(move |node| {
                    let size = NodeRow::size_name(&node.instance_type, &node.capacity_type);
                    [
                        node.name.clone(),
                        change.to_owned(),
                        size,
                        node.pods.to_string(),
                        output::price(node.price),
                    ]
                    .map(Cell::text)
                })
            });
        let ([now_by_size, now], [after_by_size, after]) = (
            Table::of_nodes("Nodes now", &self.nodes[0]),
            Table::of_nodes("Nodes with Tenon", &self.nodes[1]),
        );
        let tables = vec![
            now_by_size,
            after_by_size,
            Table::new("What would move", ["Node", "Change", "Size", ">Pods", ">An hour"], changed),
            CommitmentUse::table("Commitments", &self.commitments),
            Table::new(
                "Why the others stay",
                ["Nodes"],
                KeptNode::lines(&self.kept).into_iter().map(|line| [Cell::text(line)]),
            ),
            now,
            after,
        ];
        Document {
            title: "Consolidation",
            headline,
            figures,
            warnings: self.warnings.clone(),
            tables,
            assumptions: self.notes.clone(),
            ..Document::default()
        }
    }
}
