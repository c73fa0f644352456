//! `cargo bench -p tenon-planner --bench consolidation [-- decision|settle|day]`

#[path = "../src/disruption/tests/simulation.rs"]
mod simulation;

use std::{f64::consts::TAU, sync::Arc, time::Instant};

use jiff::Timestamp;
use serde_json::{Value, json};
use simulation::Simulation;
use tenon_api::{
    DisruptionPolicy,
    DisruptionReason::{Drifted, Empty, Underutilized},
    Requirement,
    names::label,
};
use tenon_planner::{
    disruption::{Candidates, DisruptionOptions},
    pod::{Selector, Spread},
    *,
};

fn main() {
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    for (name, run) in [("decision", decision as fn()), ("settle", apply_plan), ("day", day)] {
        if only.as_deref().is_none_or(|only| only == name) {
            run();
        }
    }
}

/// 5,000 nodes and 150,000 pods of 2,000 services. A fifth of the services spread over zones and a
/// fifth have a PodDisruptionBudget. Each node is the cheapest that holds its 30 pods or, unless
/// `is_tight`, twice their CPU.
fn large_cluster(is_tight: bool) -> Snapshot {
    let mut model = Simulation::new(7, 2000, "10%");
    for (number, (shape, _)) in model.services.iter_mut().enumerate() {
        let selector = Selector(Some(vec![Requirement::equals("app", &shape.labels["app"])]));
        if number % 5 == 0 {
            let spread =
                Spread { topology_key: label::ZONE.into(), selector, max_skew: 1, ..Spread::default() };
            Arc::make_mut(shape).spreads.push(spread);
        } else if number % 5 == 1 {
            let (namespace, name) = (shape.namespace.clone(), number.to_string());
            model.snapshot.pod_budgets.push(Arc::new(PodBudget {
                namespace,
                name,
                selector,
                allowed: 1,
                ..PodBudget::default()
            }));
        }
    }
    let pool = model.snapshot.pools[0].clone();
    for number in 0..5000 {
        let pods: Vec<_> = (0..30)
            .map(|place| {
                let name = format!("p{number}-{place}");
                let shape = model.services[model.rng.usize(..2000)].0.clone();
                Arc::new(Pod { uid: name.clone(), name, shape, ready: true, ..Pod::default() })
            })
            .collect();
        let mut requests: tenon_api::Resources = pods.iter().map(|pod| &pod.shape.requests).sum();
        if !is_tight {
            requests.cpu *= 2;
        }
        let fitting = pool.catalog.instance_types().iter().filter(|size| requests.fits_in(&size.allocatable));
        let price = |size: &InstanceType| size.offerings[0].price.unwrap_or(f64::INFINITY);
        let Some(size) = fitting.min_by(|a, b| price(a).total_cmp(&price(b))) else { continue };
        let new = NewNode {
            pool: pool.name().into(),
            instance_type: size.clone(),
            offering: size.offerings[number % 3].clone(),
            labels: pool.object.node_labels(),
            requirements: Vec::new(),
            requests,
            daemon_overhead: Default::default(),
            pods,
            min_values_relaxed: false,
            drivers: Default::default(),
        };
        let purchase = disruption::Command {
            bill_change: None,
            reason: Empty,
            nodes: Vec::new(),
            queued: 0,
            replacements: vec![new],
            moves: Vec::new(),
        };
        purchase.apply(&mut model.snapshot, &number.to_string(), Timestamp::UNIX_EPOCH);
    }
    model.snapshot
}

fn min_savings(least: Value) -> Option<Arc<DisruptionPolicy>> {
    serde_json::from_value(json!({"metadata": {}, "spec": {"minSavings": least}})).map(Arc::new).ok()
}

fn decision() {
    let mut stuck = large_cluster(true);
    stuck.policies.extend(min_savings(json!({"perHour": 1000})));
    for (name, snapshot) in
        [("half empty", large_cluster(false)), ("tight", large_cluster(true)), ("no saving is enough", stuck)]
    {
        let (options, began) = (DisruptionOptions::default(), Instant::now());
        let candidates = Candidates::new(&snapshot, &options, Timestamp::UNIX_EPOCH);
        std::hint::black_box(candidates.fingerprint());
        let surveyed = began.elapsed();
        let commands = candidates.decide(&[Empty, Drifted, Underutilized], 0).commands;
        println!(
            "decision, {name}: {} nodes, {} pods: {:.2?} (survey {surveyed:.2?}); removes {} nodes and saves ${:.2}/h",
            snapshot.nodes.len(),
            snapshot.nodes.iter().map(|node| node.pods.len()).sum::<usize>(),
            began.elapsed(),
            commands.iter().map(|command| command.nodes.len()).sum::<usize>(),
            commands.iter().fold(0.0, |sum, command| sum + command.savings()),
        );
    }
}

/// Forty services lose a random 60% of their pods, on twenty seeds.
fn apply_plan() {
    for budget in ["10%", "100%"] {
        let (mut ratios, mut evicted, mut pods) = (Vec::new(), 0, 0);
        for seed in 1..=20 {
            let mut cluster = Simulation::new(seed, 40, budget);
            cluster.scale(|_, full| full);
            cluster.thin_out();
            pods += cluster.snapshot.nodes.iter().map(|node| node.pods.len()).sum::<usize>();
            let decisions = (0..100).take_while(|_| cluster.consolidate()).count();
            assert!(decisions < 100, "seed {seed} never settles");
            let (cost, fresh) = cluster.costs();
            ratios.push(cost / fresh);
            evicted += cluster.evicted;
        }
        ratios.sort_by(f64::total_cmp);
        println!(
            "settle, budget {budget}: {:.3} × a fresh plan in the median, {:.3} × at worst; {:.2} evictions a pod",
            ratios[10],
            ratios[19],
            evicted as f64 / pods as f64
        );
    }
}

/// Each service swings between 30% and 100% of its replicas once a day, peaking within three hours
/// of noon. Replicas change each 15 minutes, and consolidation decides each 5.
fn day() {
    for (budget, percent) in [("10%", 5), ("10%", 15), ("100%", 5), ("0", 5)] {
        let mut cluster = Simulation::new(1, 80, budget);
        cluster.snapshot.policies.extend(min_savings(json!({"percent": percent})));
        let peaks: Vec<_> =
            cluster.services.clone().iter().map(|_| 0.375 + cluster.rng.f64() / 4.0).collect();
        let (mut spent, mut ideal) = (0.0, 0.0);
        for step in 0..96 {
            let load = |service: usize| 0.65 + 0.35 * ((f64::from(step) / 96.0 - peaks[service]) * TAU).cos();
            cluster.scale(|service, full| (full as f64 * load(service)).ceil() as usize);
            let fresh = cluster.costs().1;
            let mut is_moving = true;
            for _ in 0..3 {
                spent += cluster.snapshot.nodes.iter().filter_map(|node| node.price).sum::<f64>() / 12.0;
                ideal += fresh / 12.0;
                is_moving = is_moving && cluster.consolidate();
            }
        }
        println!(
            "day, budget {budget}, minimum saving {percent}%: ${spent:.2} against ${ideal:.2} for fresh plans ({:.3} ×); {} pods, {:.2} evictions a pod",
            spent / ideal,
            cluster.created,
            cluster.evicted as f64 / cluster.created as f64
        );
    }
}
