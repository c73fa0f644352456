//! What applying a change would do to the nodes.

use serde::Serialize;
use tenon_api::{names::label, text};
use tenon_planner::{Node, Snapshot, Stage, disruption::Preview, drift::Drift};

use super::{plan::PlannedNode, savings::Held};
use crate::output::{self, BAD, BOLD, DIM, GOOD, Page, Report, WARNING};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DiffReport {
    drifted: Vec<DriftedNode>,
    /// Nodes that are drifted now, and would no longer be.
    cleared: Vec<String>,
    blocked: Vec<Held>,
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
    pub fn new(
        snapshot: &Snapshot,
        drifted: &[(&Node, Drift)],
        mut cleared: Vec<String>,
        preview: &Preview,
        notes: Vec<String>,
    ) -> Self {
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
            blocked: Held::all(&preview.blocked),
            replacements: PlannedNode::all(&preview.replacements),
            pods_moved: preview.pods_moved,
            hourly_cost_before: output::rounded(before),
            hourly_cost_after: output::rounded(before - preview.price_before + preview.price_after),
            notes,
        }
    }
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
        page.section(BAD, "Blocked", Held::lines(&self.blocked));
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
