//! Voluntary disruption: what was decided, what it saves, and what failed.

use std::{fmt, sync::atomic::AtomicU64};

use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use tenon_api::DisruptionReason::{self, Drifted, Empty, Underutilized};
use tenon_planner::{
    Snapshot,
    disruption::{Command, Decision, Started, Survey},
};
use tokio::time::Instant;

use super::{
    Page, Recorded,
    families::{Builder, Labelled},
};
use crate::{Context, disruption::rules};

pub(super) struct Counts {
    decisions: Labelled<Counter, 3>,
    failures: Labelled<Counter, 3>,
    searches: Labelled<Histogram, 2>,
    savings: Labelled<Counter<f64, AtomicU64>, 1>,
}

impl Counts {
    pub fn new(add: &mut Builder) -> Self {
        let name = |suffix| format!("karpenter_voluntary_disruption_{suffix}");
        let labels = ["decision", "reason", "consolidation_type"];
        let timeouts = add.counter(
            &name("consolidation_timeouts"),
            "Always 0, since a search is bounded by work and not by time",
            ["consolidation_type"],
        );
        timeouts.with(["single"]);
        timeouts.with(["multi"]);
        let recorded = Self {
            decisions: add.counter(&name("decisions"), "Disruptions that began", labels),
            failures: add.counter(&name("queue_failures"), "Disruptions that were called off", labels),
            searches: add.histogram(
                &name("decision_evaluation_duration_seconds"),
                "The time of a search, by what it found first",
                ["reason", "consolidation_type"],
            ),
            savings: add.add(
                "tenon_consolidation_hourly_savings_dollars",
                "What the consolidations that began were planned to save",
                ["reason"],
                Counter::default,
            ),
        };
        // Without a zero, Prometheus would miss the first saving.
        recorded.savings.with([reason_label(Empty)]);
        recorded.savings.with([reason_label(Underutilized)]);
        recorded
    }
}

pub(super) fn reason_label(reason: DisruptionReason) -> &'static str {
    match reason {
        Empty => "empty",
        Drifted => "drifted",
        Underutilized => "underutilized",
    }
}

fn labels(reason: DisruptionReason, nodes: usize, replacements: usize) -> [&'static str; 3] {
    let consolidation_type = match (reason, nodes) {
        (Drifted, _) => "",
        (Empty, _) => "empty",
        (Underutilized, 1) => "single",
        (Underutilized, _) => "multi",
    };
    [if replacements == 0 { "delete" } else { "replace" }, reason_label(reason), consolidation_type]
}

fn labels_of(command: &Command) -> [&'static str; 3] {
    labels(command.reason, command.nodes.len(), command.replacements.len())
}

impl Recorded {
    pub fn searched(&self, started: Instant, decision: &Decision) {
        let [_, reason, consolidation_type] = decision.commands.first().map(labels_of).unwrap_or_default();
        self.disruption.searches.with([reason, consolidation_type]).observe(started.elapsed().as_secs_f64());
    }

    pub fn disruption_began(&self, command: &Command) {
        self.disruption.decisions.with(labels_of(command)).inc();
        if command.reason != Drifted {
            self.disruption.savings.with([reason_label(command.reason)]).inc_by(command.savings().max(0.0));
        }
    }

    pub fn disruption_called_off(&self, Started { mark, waiting, .. }: &Started) {
        // A mark lacks its list only while replacements are being created.
        let replacements = mark.replacements.as_ref().map_or(1, Vec::len);
        self.disruption.failures.with(labels(mark.reason, mark.place + waiting.len(), replacements)).inc();
    }
}

pub(super) fn write(out: &mut impl fmt::Write, context: &Context, snapshot: &Snapshot) -> fmt::Result {
    let (page, rules) = (&mut Page::new(out), rules(context));
    let survey = Survey::new(snapshot, &rules, tenon_runtime::now());
    page.gauge(
        "karpenter_voluntary_disruption_eligible_nodes",
        "Nodes that may be disrupted, budgets aside",
    )?;
    [Empty, Drifted, Underutilized].into_iter().try_for_each(|reason| {
        page.sample(&[("reason", reason_label(reason))], survey.eligible(reason) as f64)
    })
}
