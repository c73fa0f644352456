//! Voluntary disruption: what was decided, what it saves, and what failed.

use std::{sync::atomic::AtomicU64, time::Duration};

use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use tenon_api::DisruptionReason::{self, Drifted, Empty, Underutilized};
use tenon_planner::disruption::{Command, Decision, RunningCommand};

use super::families::{Builder, Labelled};

pub struct DisruptionMetrics {
    decisions: Labelled<Counter, 3>,
    failures: Labelled<Counter, 3>,
    searches: Labelled<Histogram, 2>,
    savings: Labelled<Counter<f64, AtomicU64>, 1>,
}

impl DisruptionMetrics {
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
        let metrics = Self {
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
        metrics.savings.with([reason_label(Empty)]);
        metrics.savings.with([reason_label(Underutilized)]);
        metrics
    }
}

pub fn reason_label(reason: DisruptionReason) -> &'static str {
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

impl DisruptionMetrics {
    pub fn searched(&self, took: Duration, decision: &Decision) {
        let [_, reason, consolidation_type] = decision.commands.first().map(labels_of).unwrap_or_default();
        self.searches.with([reason, consolidation_type]).observe(took.as_secs_f64());
    }

    pub fn began(&self, command: &Command) {
        self.decisions.with(labels_of(command)).inc();
        if command.reason != Drifted {
            self.savings.with([reason_label(command.reason)]).inc_by(command.savings().max(0.0));
        }
    }

    pub fn aborted(&self, RunningCommand { record, waiting, .. }: &RunningCommand) {
        // A record lacks its list only while replacements are being created.
        let replacements = record.replacements.as_ref().map_or(1, Vec::len);
        self.failures.with(labels(record.reason, record.place + waiting.len(), replacements)).inc();
    }
}
