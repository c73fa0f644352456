//! A benchmark: 40 services swing between 250 and 500 pods over a day, and their pool rolls once.

use std::f64::consts::TAU;

use super::{drift, from_rest, minutes, scale};
use crate::scenario::{Scenario, all_sizes, manifests::*};

const SERVICES: usize = 40;
const STEPS: usize = 24 * 6;

pub fn scenario() -> Scenario {
    let name = |service: usize| format!("service{service}");
    let replicas = |service: usize, step: usize| {
        let load = 0.75 + 0.25 * (TAU * step as f64 / STEPS as f64).cos();
        (load * (5 + 5 * (service % 4)) as f64).round() as usize
    };
    let mut objects =
        vec![pool("general", &[]).with("spec.disruption", serde_json::json!({"consolidateAfter": "1m"}))];
    objects.push(tolerating_all(daemon_set("agent", "100m", "128Mi")));
    for service in 0..SERVICES {
        let (cpu, memory) =
            (["100m", "250m", "500m", "1", "2"][service % 5], ["256Mi", "1Gi", "2Gi"][service % 3]);
        let workload = deployment(&name(service), replicas(service, 0), cpu, memory);
        objects.push(if service % 3 == 0 { spread(workload, ZONE, "DoNotSchedule") } else { workload });
        objects.extend((service % 2 == 0).then(|| disruption_budget(&name(service), 2)));
    }
    let mut steps = Vec::new();
    for step in 1..=STEPS {
        let changed =
            (0..SERVICES).filter(|service| replicas(*service, step) != replicas(*service, step - 1));
        steps.extend(changed.map(|service| scale(&name(service), replicas(service, step))));
        steps.extend((step == STEPS / 3).then(|| drift("b")));
        steps.push(minutes(10));
    }
    let mut day = from_rest(objects, steps);
    day.setup.sizes = all_sizes();
    day
}
