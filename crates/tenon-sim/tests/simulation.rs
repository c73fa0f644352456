//! The simulator's share of `hack/test`: every named scenario, and a fixed set of seeds.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use serde_json::json;
use tenon_sandbox::LoggedRequest;
use tenon_sim::{
    Auditor, Kind, Object, Report,
    scenario::{Scenario, Setup, named},
};

fn run_well(name: &str, scenario: Scenario) -> Report {
    let report = tenon_sim::run(scenario).unwrap_or_else(|error| panic!("{name}: {error:#}"));
    if let Some(breach) = &report.breach {
        panic!("{name}: {breach}\n{}", report.trace.timeline(&breach.subjects));
    }
    report
}

/// Also fails if the seeds have stopped reaching the states that they are there for.
fn run_seeds(seeds: Range<u64>) {
    let mut reached = BTreeSet::new();
    for seed in seeds {
        let report = run_well(&format!("hack/sim --seed {seed}"), Scenario::from_seed(seed));
        assert!(report.simulated >= Duration::from_mins(30));
        reached.extend(report.trace.reached);
    }
    let wanted = [
        "ConsolidationApproved",
        "DisruptionStarted",
        "DisruptionCalledOff",
        "Evicted",
        "Expired",
        "FailedDraining",
        "RolloutHalted",
        "a pod was preempted",
        "a write met a conflict",
        "a local volume was bound",
    ];
    assert_eq!(wanted.into_iter().find(|state| !reached.contains(*state)), None);
}

#[test]
fn the_first_seeds_keep_every_promise() {
    run_seeds(0..40);
}

#[test]
fn the_next_seeds_keep_every_promise() {
    run_seeds(40..80);
}

#[test]
fn no_fault_that_was_found_has_come_back() {
    for (name, scenario) in named::REGRESSIONS {
        run_well(&format!("hack/sim --scenario {name}"), scenario());
    }
}

#[test]
fn a_seed_writes_the_same_trace_twice_and_another_seed_another() {
    let trace = |seed| run_well("a traced seed", Scenario::from_seed(seed)).trace.text();
    for seed in [2, 8, 18] {
        let (first, second) = (trace(seed), trace(seed));
        let difference = first.lines().zip(second.lines()).find(|(a, b)| a != b);
        assert!(first == second, "seed {seed} does not repeat: {difference:#?}");
    }
    assert!(trace(2) != trace(3));
}

#[test]
fn the_auditor_names_the_promise_and_the_objects_of_a_breach() {
    let mut auditor = Auditor::new(&Setup::default());
    let pod =
        json!({"metadata": {"name": "db"}, "spec": {"nodeName": "tenon-a"}, "status": {"phase": "Running"}});
    auditor.saw_object(Kind::Pod, "db", Some(Object::new(Kind::Pod, pod)));
    assert!(auditor.check().is_ok());
    auditor.saw_write(&LoggedRequest {
        time: jiff::Timestamp::UNIX_EPOCH,
        method: "DELETE".into(),
        path: "/providers/Microsoft.Compute/virtualMachines/tenon-a".into(),
        status: 202,
        lost_status: None,
        code: None,
        size: None,
    });
    let breach = auditor.check().unwrap_err();
    assert_eq!((breach.promise, breach.subjects), (6, vec!["a".to_owned(), "db".to_owned()]));
}
