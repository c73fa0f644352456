//! `tenon cost`: the bill for a cluster's nodes, split between those whose pods they run.

use std::{collections::HashMap, str::FromStr};

use jiff::Timestamp;
use serde::Serialize;
use tenon_api::text;
use tenon_planner::{
    Pod, Stage,
    bill::{Bill, Meter},
    bulk,
};

use crate::{
    OfflineCloud,
    bill::CommitmentUse,
    cluster::{CatalogSource, Cluster},
    html::{Cell, Document, Figure, NodeRow, Shared, Table, dollars},
    output::{self, BOLD, DIM, PLAIN, Page, Report, WARNING},
};

/// Neither is a valid namespace or label value.
const IDLE: &str = "(idle)";
const UNLABELLED: &str = "(none)";
const METHOD: &str = "Each node's part of the bill is split between its pods by what they request of its allocatable, with 8 GB counting \
    as one CPU and a GPU as 16. What no pod requests is idle, and so are unused commitments. Disks other than the OS disk, traffic and the control plane are left out.";

#[derive(Clone, Debug)]
pub enum Grouping {
    Namespace,
    /// A pod's label, or else its namespace's.
    Label(String),
}

impl FromStr for Grouping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':') {
            None if text == "namespace" => Ok(Self::Namespace),
            Some(("label", key)) if !key.is_empty() => Ok(Self::Label(key.to_owned())),
            _ => Err("expected namespace or label:KEY"),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CostReport {
    hourly_cost: f64,
    idle_hourly_cost: f64,
    /// The dearest first.
    groups: Vec<Group>,
    commitments: Vec<CommitmentUse>,
    warnings: Vec<String>,
    notes: Vec<String>,
    #[serde(skip)]
    nodes: Vec<NodeRow>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    name: String,
    hourly_cost: f64,
    pods: usize,
}

impl CostReport {
    pub fn of<C: OfflineCloud>(
        mut cluster: Cluster<C>,
        source: &CatalogSource,
        by: &Grouping,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        anyhow::ensure!(
            cluster.index.nodes().next().is_some(),
            "the input has no Nodes; for manifests, use `tenon plan`"
        );
        // Nodes that no pool made are priced from a pool's catalog.
        cluster.assume_pool()?;
        let snapshot = cluster.snapshot(source, now)?;
        let running = || snapshot.nodes.iter().filter(|node| node.stage != Stage::Planned);
        let priced: Vec<_> = running().filter_map(|node| Some((node, Meter::of_node(node)?))).collect();
        let mut bill = Bill::new(snapshot.commitments.clone());
        priced.iter().for_each(|(_, meter)| bill.add(*meter, 1));
        let settlement = bill.settle();

        let name_of = |pod: &Pod| match by {
            Grouping::Namespace => pod.shape.namespace.clone(),
            Grouping::Label(key) => {
                let of_namespace = || snapshot.namespaces.get(&pod.shape.namespace)?.get(key);
                pod.shape.labels.get(key).or_else(of_namespace).map_or(UNLABELLED, String::as_str).to_owned()
            }
        };
        let mut costs = HashMap::<String, (f64, usize)>::new();
        for (node, meter) in &priced {
            let pods = || node.pods.iter().filter(|pod| pod.node.as_ref() == Some(&node.name));
            let requested: f64 = pods().map(|pod| bulk(&pod.shape.requests)).sum();
            let rate = settlement.share_of(*meter)
                / bulk(&node.allocatable).max(requested).max(f64::MIN_POSITIVE.sqrt());
            for pod in pods() {
                let (cost, count) = costs.entry(name_of(pod)).or_default();
                (*cost, *count) = (*cost + rate * bulk(&pod.shape.requests), *count + 1);
            }
        }
        let group = |(name, (cost, pods))| Group { name, hourly_cost: output::rounded(cost), pods };
        let mut groups: Vec<_> = costs.into_iter().map(group).collect();
        groups.sort_by(|a, b| b.hourly_cost.total_cmp(&a.hourly_cost).then_with(|| a.name.cmp(&b.name)));

        let (hourly_cost, mut warnings) = (output::rounded(settlement.total()), cluster.warnings);
        let unpriced =
            text::list(running().filter(|node| Meter::of_node(node).is_none()).map(|node| &node.name), 5);
        warnings.extend((!unpriced.is_empty()).then(|| {
            format!("Nodes whose size has no known price are left out, with their pods: {unpriced}.")
        }));
        Ok(Self {
            hourly_cost,
            idle_hourly_cost: output::rounded(
                hourly_cost - groups.iter().map(|it| it.hourly_cost).sum::<f64>(),
            )
            .max(0.0),
            groups,
            commitments: CommitmentUse::all(&settlement),
            warnings,
            notes: [METHOD.to_owned()]
                .into_iter()
                .chain(crate::bill::note(&snapshot))
                .chain(cluster.notes)
                .collect(),
            nodes: NodeRow::all(running()),
        })
    }

    /// The name, pods and hourly cost of each group, and then of the idle part.
    fn rows(&self) -> impl Iterator<Item = (&str, usize, f64)> {
        let groups = self.groups.iter().map(|it| (it.name.as_str(), it.pods, it.hourly_cost));
        groups.chain([(IDLE, 0, self.idle_hourly_cost)])
    }

    fn share(&self, cost: f64) -> f64 {
        cost / self.hourly_cost.max(f64::MIN_POSITIVE)
    }

    /// The warnings and notes go to standard error, since a table has no place for them.
    pub fn print_csv(&self) -> anyhow::Result<()> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(["name", "pods", "hourlyCost", "monthlyCost"])?;
        for (name, pods, cost) in self.rows() {
            csv.write_record([
                as_text(name),
                pods.to_string(),
                cost.to_string(),
                format!("{:.2}", output::monthly(cost)),
            ])?;
        }
        self.warnings.iter().for_each(output::warn);
        self.notes.iter().for_each(output::note);
        Ok(Page::verbatim(String::from_utf8(csv.into_inner()?)?).print()?)
    }
}

/// A spreadsheet runs a cell that starts like a formula, and turns one that starts with a digit into a number or a
/// date. An apostrophe prevents both.
fn as_text(name: &str) -> String {
    let name = text::printable(name);
    if name.starts_with(|first: char| first.is_alphabetic() || first == '(') {
        name
    } else {
        format!("'{name}")
    }
}

impl Report for CostReport {
    fn write(&self, page: &mut Page) {
        let rows = self.rows().map(|(name, pods, cost)| {
            let amounts = [
                output::price(Some(cost)),
                format!("${:.2}", output::monthly(cost)),
                format!("{:.0}%", 100.0 * self.share(cost)),
            ];
            let [hourly, monthly, share] = amounts;
            (
                if name == IDLE { DIM } else { PLAIN },
                [name.to_owned(), pods.to_string(), hourly, monthly, share],
            )
        });
        page.table(["NAME", ">PODS", ">HOURLY", ">MONTHLY", ">SHARE"], rows);
        page.gap().line(
            BOLD,
            format_args!("{}: {}.", text::count(self.nodes.len(), "node"), output::cost(self.hourly_cost)),
        );
        CommitmentUse::write_all("COMMITMENT", &self.commitments, page);
        page.section(WARNING, "Warnings", &self.warnings);
        page.section(DIM, "Notes", &self.notes);
    }
}

impl Shared for CostReport {
    fn document(&self) -> Document {
        let (monthly, idle) =
            (dollars(output::monthly(self.hourly_cost)), 100.0 * self.share(self.idle_hourly_cost));
        let rows = self.rows().map(|(name, pods, cost)| {
            [
                Cell::text(name),
                Cell::text(pods),
                Cell::bar(self.share(cost)),
                Cell::text(dollars(output::monthly(cost))),
            ]
        });
        let mut tables = vec![
            Table::new("Who spends it", ["Name", ">Pods", "Share", ">A month"], rows),
            CommitmentUse::table("Commitments", &self.commitments),
        ];
        tables.extend(Table::of_nodes("Nodes", &self.nodes));
        let pods: usize = self.groups.iter().map(|group| group.pods).sum();
        Document {
            title: "Cost",
            headline: format!("The nodes cost {monthly} a month, and {idle:.0}% of that is idle."),
            figures: vec![
                Figure::monthly("Bill now", self.hourly_cost),
                Figure::monthly("Idle", self.idle_hourly_cost),
                Figure::new("Nodes", self.nodes.len(), format!("with {}", text::count(pods, "pod"))),
            ],
            warnings: self.warnings.clone(),
            tables,
            assumptions: self.notes.clone(),
            ..Document::default()
        }
    }
}
