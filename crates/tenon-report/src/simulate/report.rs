//! What `tenon simulate` prints.

use std::time::Duration;

use serde::Serialize;
use tenon_api::text;

use super::{
    Outcome,
    tally::{AllSeries, Series},
};
use crate::{
    bill::CommitmentUse,
    html::{Cell, Chart, Document, Figure, Shared, Table, dollars},
    output::{BOLD, DIM, PLAIN, Page, Report, WARNING},
};

const METHOD: [&str; 3] = [
    "Tenon's own controllers ran against models of Kubernetes and Azure, from the moment that the first pods ran. Pods start and stop at once, no spot VM is evicted, and Azure has capacity and quota for everything.",
    "A fresh plan is what Tenon would buy for the pods of the moment in an empty cluster.",
    "A workload has the replicas of its manifest until the load names it. Jobs and CronJobs have none until then, and bare Pods are left out.",
];

/// A chart's line: its name, and where a run has its values.
type Line = (&'static str, fn(&AllSeries) -> &Series);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SimulationReport {
    hours: f64,
    #[serde(flatten)]
    outcome: Outcome,
    /// The same load under the other configuration.
    #[serde(skip_serializing_if = "Option::is_none")]
    compared: Option<Outcome>,
    #[serde(skip)]
    span: Duration,
}

impl Outcome {
    fn above_fresh_plans(&self) -> String {
        format!("{:+.1}%", 100.0 * (self.cost / self.fresh_plan_cost.max(1e-9) - 1.0))
    }

    fn measures(&self) -> [(&'static str, String); 7] {
        [
            ("Cost", dollars(self.cost)),
            ("Cost of fresh plans", dollars(self.fresh_plan_cost)),
            ("Against fresh plans", self.above_fresh_plans()),
            ("Evictions", self.evictions.to_string()),
            (
                "Evictions a pod, of the peak",
                format!("{:.2}", self.evictions as f64 / self.peak_pods.max(1) as f64),
            ),
            ("Pod-seconds of waiting", self.pending_pod_seconds.to_string()),
            ("VMs bought", self.vms_bought.to_string()),
        ]
    }
}

impl SimulationReport {
    pub fn new(span: Duration, mut outcome: Outcome, compared: Option<Outcome>) -> Self {
        outcome.notes.splice(..0, METHOD.map(str::to_owned));
        for warning in compared.iter().flat_map(|it| &it.warnings) {
            if !outcome.warnings.contains(warning) {
                outcome.warnings.push(format!("In the compared run: {warning}"));
            }
        }
        Self { hours: span.as_secs_f64() / 3600.0, outcome, compared, span }
    }

    fn headline(&self) -> String {
        let (span, cost) = (text::duration(self.span), self.outcome.cost);
        match &self.compared {
            Some(other) => {
                let (change, word) = (other.cost - cost, if other.cost < cost { "less" } else { "more" });
                format!(
                    "Over {span}, the nodes cost {}, and {} {word} with the compared configuration.",
                    dollars(cost),
                    dollars(change.abs())
                )
            }
            None => format!(
                "Over {span}, the nodes cost {}: {} against fresh plans.",
                dollars(cost),
                self.outcome.above_fresh_plans()
            ),
        }
    }

    /// Each measure with both runs' values.
    fn side_by_side(&self, other: &Outcome) -> impl Iterator<Item = [String; 3]> {
        self.outcome
            .measures()
            .into_iter()
            .zip(other.measures())
            .map(|((name, own), (_, other))| [name.to_owned(), own, other])
    }

    fn chart(&self, heading: &'static str, unit: &str, lines: [Line; 2]) -> Chart {
        let mut all: Vec<_> = lines
            .iter()
            .map(|(name, of)| ((*name).to_owned(), of(&self.outcome.series).means.clone()))
            .collect();
        all.extend(
            self.compared
                .iter()
                .map(|other| (format!("{}, compared", lines[0].0), lines[0].1(&other.series).means.clone())),
        );
        Chart::new(heading, unit, self.span, all)
    }
}

impl Report for SimulationReport {
    fn write(&self, page: &mut Page) {
        page.line(BOLD, self.headline());
        match &self.compared {
            Some(other) => page.table(
                ["MEASURE", ">AS GIVEN", ">COMPARED"],
                self.side_by_side(other).map(|row| (PLAIN, row)),
            ),
            None => page.table(
                ["MEASURE", ">VALUE"],
                self.outcome.measures().map(|(name, value)| (PLAIN, [name.to_owned(), value])),
            ),
        }
        CommitmentUse::write_all("COMMITMENT", &self.outcome.commitments, page);
        self.compared
            .iter()
            .for_each(|other| CommitmentUse::write_all("COMMITMENT, COMPARED", &other.commitments, page));
        page.section(WARNING, "Warnings", &self.outcome.warnings);
        page.section(DIM, "Notes", &self.outcome.notes);
    }
}

impl Shared for SimulationReport {
    fn document(&self) -> Document {
        let outcome = &self.outcome;
        let a_month = |cost: f64| {
            format!("{} a month at this rate", dollars(crate::output::monthly(cost / self.hours)))
        };
        let second = match &self.compared {
            Some(other) => Figure::new("Compared", dollars(other.cost), a_month(other.cost)),
            None => {
                Figure::new("Fresh plans", dollars(outcome.fresh_plan_cost), a_month(outcome.fresh_plan_cost))
            }
        };
        let figures = vec![
            Figure::new("Bill with Tenon", dollars(outcome.cost), a_month(outcome.cost)),
            second,
            Figure::new(
                "Evictions",
                outcome.evictions,
                format!("with {} at the peak", text::count(outcome.peak_pods, "pod")),
            ),
            Figure::new(
                "Waiting",
                outcome.pending_pod_seconds,
                format!("pod-seconds, and {} bought", text::count(outcome.vms_bought, "VM")),
            ),
        ];
        let charts = vec![
            self.chart(
                "Cost an hour",
                "$",
                [("Tenon", |it| &it.hourly_cost), ("Fresh plans", |it| &it.fresh_plan_hourly_cost)],
            ),
            self.chart("Pods", "", [("Running", |it| &it.running_pods), ("Waiting", |it| &it.pending_pods)]),
            Chart::new(
                "Nodes",
                "",
                self.span,
                vec![("Nodes".to_owned(), outcome.series.nodes.means.clone())],
            ),
        ];
        let mut sizes = Vec::from_iter(&outcome.vm_hours);
        sizes.sort_by(|a, b| b.1.total_cmp(a.1));
        let all_hours: f64 = outcome.vm_hours.values().sum();
        let sizes = sizes.into_iter().map(|(size, hours)| {
            [Cell::text(size), Cell::bar(hours / all_hours), Cell::text(format!("{hours:.1}"))]
        });
        let mut tables = Vec::new();
        if let Some(other) = &self.compared {
            tables.push(Table::new(
                "Side by side",
                ["Measure", ">As given", ">Compared"],
                self.side_by_side(other).map(|row| row.map(Cell::text)),
            ));
            tables.push(CommitmentUse::table("Commitments, compared", &other.commitments));
        }
        tables.extend([
            CommitmentUse::table("Commitments", &outcome.commitments),
            Table::new("Sizes", ["Size", "Share", ">VM hours"], sizes),
        ]);
        Document {
            title: "Simulation",
            headline: self.headline(),
            figures,
            warnings: outcome.warnings.clone(),
            charts,
            tables,
            assumptions: outcome.notes.clone(),
        }
    }
}
