//! Voluntary disruption: what was decided, what it saves, and what failed.

use std::{
    fmt,
    sync::{LazyLock, atomic::AtomicU64},
    time::Instant,
};

use jiff::Timestamp;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, histogram::Histogram},
    registry::Registry,
};
use tenon_api::DisruptionReason::{self, Drifted, Empty, Underutilized};
use tenon_planner::{
    Snapshot,
    disruption::{Command, Decision, Started, Survey},
};

use super::{
    Page,
    families::{Builder, Labelled},
};
use crate::{Context, disruption::rules};

static RECORDED: LazyLock<Recorded> = LazyLock::new(Recorded::new);

struct Recorded {
    decisions: Labelled<Counter, 3>,
    failures: Labelled<Counter, 3>,
    searches: Labelled<Histogram, 2>,
    savings: Labelled<Counter<f64, AtomicU64>, 1>,
    registry: Registry,
}

impl Recorded {
    fn new() -> Self {
        let mut add = Builder::default();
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
            registry: add.0,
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

pub fn searched(started: Instant, decision: &Decision) {
    let [_, reason, consolidation_type] = decision.commands.first().map(labels_of).unwrap_or_default();
    RECORDED.searches.with([reason, consolidation_type]).observe(started.elapsed().as_secs_f64());
}

pub fn disruption_began(command: &Command) {
    RECORDED.decisions.with(labels_of(command)).inc();
    if command.reason != Drifted {
        RECORDED.savings.with([reason_label(command.reason)]).inc_by(command.savings().max(0.0));
    }
}

pub fn disruption_called_off(Started { mark, waiting, .. }: &Started) {
    // A mark lacks its list only while replacements are being created.
    let replacements = mark.replacements.as_ref().map_or(1, Vec::len);
    RECORDED.failures.with(labels(mark.reason, mark.place + waiting.len(), replacements)).inc();
}

pub(super) fn write(out: &mut impl fmt::Write, context: &Context, snapshot: &Snapshot) -> fmt::Result {
    prometheus_text::encode(out, &RECORDED.registry)?;
    let (page, rules) = (&mut Page::new(out), rules(context));
    let survey = Survey::new(snapshot, &rules, Timestamp::now());
    page.gauge(
        "karpenter_voluntary_disruption_eligible_nodes",
        "Nodes that may be disrupted, budgets aside",
    )?;
    [Empty, Drifted, Underutilized].into_iter().try_for_each(|reason| {
        page.sample(&[("reason", reason_label(reason))], survey.eligible(reason) as f64)
    })
}
