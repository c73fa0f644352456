//! Scenarios that are written out. The seed still decides their timing.

mod compared;
mod day;
mod regressions;

use std::time::Duration;

use serde_json::Value;

use super::{Action, Scenario, Setup, Step, manifests::relabel};
use crate::Kind;

pub type Named = (&'static str, fn() -> Scenario);

/// These also run in the sandbox, so they use only what it has.
use compared::ALL as COMPARED;
/// Each shows a fault that Tenon once had.
pub use regressions::ALL as REGRESSIONS;

fn all() -> impl Iterator<Item = &'static Named> {
    const BENCHMARKS: &[Named] = &[("day", day::scenario)];
    [COMPARED, REGRESSIONS, BENCHMARKS].into_iter().flatten()
}

pub fn names() -> Vec<&'static str> {
    all().map(|(name, _)| *name).collect()
}

pub fn scenario(name: &str, seed: u64) -> Option<Scenario> {
    let mut scenario = all().find(|(known, _)| *known == name)?.1();
    scenario.setup.seed = seed;
    Some(scenario)
}

/// Applies `objects`, lets the cluster come to rest, takes `steps`, and lets it come to rest again.
fn from_rest(objects: impl IntoIterator<Item = Value>, steps: impl IntoIterator<Item = Step>) -> Scenario {
    let start = objects.into_iter().map(apply).chain([Step::Settle]);
    Scenario {
        setup: Setup::default(),
        steps: start.chain(steps).chain([Step::Heal, Step::Settle]).collect(),
    }
}

impl Scenario {
    fn with_flags(mut self, flags: &[&str]) -> Self {
        self.setup.flags.extend(flags.iter().map(|flag| (*flag).to_owned()));
        self
    }
}

fn apply(object: Value) -> Step {
    Step::Do(Action::Apply(object))
}

fn scale(deployment: &str, replicas: usize) -> Step {
    Step::Do(Action::Patch(
        Kind::Deployment,
        deployment.into(),
        serde_json::json!({"spec": {"replicas": replicas}}),
    ))
}

/// Drifts every node of the pool `general`.
fn drift(team: &str) -> Step {
    Step::Do(Action::Patch(Kind::NodePool, "general".into(), relabel(team)))
}

fn minutes(count: u64) -> Step {
    Step::Wait(Duration::from_mins(count))
}
