//! The scenarios that run in both the simulator and the sandbox, with the sandbox's catalog and short times.

use std::time::Duration;

use serde_json::{Value, json};
use tenon_sandbox::{AllocationError, Fault};

use super::{Named, drift, from_rest, scale};
use crate::{
    Kind,
    scenario::{Action, Scenario, Setup, Step, Target, all_sizes, manifests::*},
};

pub const ALL: &[Named] = &[
    ("scale-up", || {
        let apps = [deployment("web", 0, "700m", "1Gi"), apart(deployment("cache", 0, "300m", "2Gi"))];
        short([general(), agent()].into_iter().chain(apps), [scale("web", 12), scale("cache", 3)])
    }),
    ("scale-down", || short([general(), agent(), deployment("web", 16, "700m", "1Gi")], [scale("web", 2)])),
    ("rollout", || {
        let pool = pool("general", &["Standard_D8ds_v5"]).with(
            "spec.disruption",
            json!({"consolidationPolicy": "WhenEmpty", "budgets": [{"nodes": "2"}]}),
        );
        let app = |name| {
            [spread(deployment(name, 3, "1500m", "512Mi"), ZONE, "DoNotSchedule"), disruption_budget(name, 1)]
        };
        short([pool].into_iter().chain(["a", "b", "c", "d"].into_iter().flat_map(app)), [drift("b")])
    }),
    ("deleted-node", || {
        let objects = [general(), apart(deployment("web", 3, "1", "1Gi")), disruption_budget("web", 1)];
        short(objects, [Step::Do(Action::Delete(Kind::NodeClaim, Target::Any(0)))])
    }),
    ("no-capacity", || {
        let shortage =
            Fault::FailAllocation { size: SMALL.into(), zone: None, error: AllocationError::Capacity };
        let pool = pool("general", &[SMALL, "Standard_D2s_v5"]);
        short([pool, deployment("web", 0, "1", "1Gi")], [Step::Do(Action::Azure(shortage)), scale("web", 1)])
    }),
];

fn general() -> Value {
    pool("general", &[SMALL, LARGE, "Standard_D8as_v5"])
}

fn agent() -> Value {
    tolerating_all(daemon_set("agent", "100m", "128Mi"))
}

fn short(objects: impl IntoIterator<Item = Value>, steps: impl IntoIterator<Item = Step>) -> Scenario {
    let setup = Setup {
        sizes: all_sizes(),
        operation_time: Duration::from_millis(100),
        boot_delay: Duration::from_secs(2),
        boot_jitter: Duration::ZERO,
        node_startup: Duration::ZERO,
        ..Setup::default()
    };
    Scenario { setup, ..from_rest(objects, steps) }.with_flags(&[
        "--batch-idle-duration=1s",
        "--disruption-interval=1s",
        "--disruption-settle=1s",
        "--disruption-backoff=2s",
        "--consolidation-validation=2s",
        "--min-drain-duration=1s",
        "--deletion-poll-interval=1s",
    ])
}
