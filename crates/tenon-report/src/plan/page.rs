//! A plan as a page.

use tenon_api::{Resources, text};

use super::{PlanReport, summary, total};
use crate::{
    bill::CommitmentUse,
    html::{Cell, Document, Figure, NodeRow, Shared, Table, dollars},
    output,
};

impl Shared for PlanReport {
    fn document(&self) -> Document {
        let pods: usize = self.node_claims.iter().map(|node| total(&node.pods)).sum();
        let unplaced: usize = self.unschedulable.iter().map(|it| it.count).sum();
        let (nodes, added) =
            (text::count(self.node_claims.len(), "new node"), dollars(output::monthly(self.added_bill)));
        let mut headline =
            format!("{nodes} for {} would add {added} a month to the bill.", text::count(pods, "pod"));
        headline
            .extend((unplaced > 0).then(|| format!(" {} cannot be placed.", text::count(unplaced, "pod"))));

        let mut figures =
            Vec::from_iter((self.bill_before > 0.0).then(|| Figure::monthly("Bill now", self.bill_before)));
        figures.push(Figure::monthly("Bill with Tenon", self.bill_before + self.added_bill));
        figures.push(Figure::new(
            "New nodes",
            self.node_claims.len(),
            format!("for {}", text::count(pods, "pod")),
        ));
        if let Some(range) = &self.autoscaled {
            figures.push(Figure::monthly("List price at minReplicas", range.hourly_cost_at_min_replicas));
            figures.extend(
                range
                    .hourly_cost_at_max_replicas
                    .map(|cost| Figure::monthly("List price at maxReplicas", cost)),
            );
        }
        let rows = self.node_claims.iter().map(|node| NodeRow {
            name: node.name.clone(),
            size: NodeRow::size_name(&node.instance_type, &node.capacity_type),
            price: node.price,
            requests: Resources::from(&node.requests),
            allocatable: Resources::from(&node.allocatable),
            pods: summary(&node.pods),
        });
        let unschedulable = self
            .unschedulable
            .iter()
            .map(|it| [Cell::text(&it.workload), Cell::text(it.count), Cell::text(&it.reason)]);
        let mut tables = vec![Table::new("Cannot be placed", ["Workload", ">Pods", "Why"], unschedulable)];
        tables.extend(Table::of_nodes("New nodes", &rows.collect::<Vec<_>>()));
        let existing =
            self.existing_nodes.iter().map(|node| [Cell::text(&node.name), Cell::text(summary(&node.pods))]);
        let left_out =
            self.left_out.iter().map(|it| [it.kind.as_str(), it.name.as_str(), it.reason].map(Cell::text));
        tables.extend([
            Table::new("Existing nodes that take pods", ["Node", "New pods"], existing),
            CommitmentUse::table("Commitments", &self.commitments),
            Table::new("Not in the cost", ["Kind", "Name", "Why"], left_out),
        ]);
        Document {
            title: "Plan",
            headline,
            figures,
            warnings: self.warnings.clone(),
            tables,
            assumptions: self.notes.clone(),
            ..Document::default()
        }
    }
}
