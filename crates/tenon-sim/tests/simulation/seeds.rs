//! The regressions and a fixed set of seeds, which the auditor alone judges.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use serde_json::json;
use tenon_sandbox::LoggedRequest;
use tenon_sim::{
    Auditor, Kind, Object, Report, names,
    scenario::{Scenario, Setup, named},
};

const SEEDS: Range<u64> = 0..40;
const THREADS: usize = 4;

fn run_well(name: &str, scenario: Scenario) -> Report {
    let report = tenon_sim::run(scenario).unwrap_or_else(|error| panic!("{name}: {error:#}"));
    if let Some(breach) = &report.breach {
        panic!("{name}: {breach}\n{}", report.trace.timeline(&breach.subjects));
    }
    report
}

fn states_reached_by(seed: u64) -> BTreeSet<String> {
    let report = run_well(&format!("hack/sim --seed {seed}"), Scenario::from_seed(seed));
    assert!(report.simulated >= Duration::from_mins(30));
    report.trace.reached
}

/// Also fails if the seeds have stopped reaching the states that they are there for.
#[test]
fn the_first_seeds_keep_every_promise() {
    let share = |first| SEEDS.skip(first).step_by(THREADS).flat_map(states_reached_by).collect::<Vec<_>>();
    let threads: Vec<_> = (0..THREADS).map(|first| std::thread::spawn(move || share(first))).collect();
    let reached: BTreeSet<_> = threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect();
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
        "a GPU was allocated",
        "a queued Job was admitted",
    ];
    assert_eq!(wanted.into_iter().find(|state| !reached.contains(*state)), None);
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
    let traces = [2, 8, 18].map(|seed| {
        let (first, second) = (trace(seed), trace(seed));
        let difference = first.lines().zip(second.lines()).find(|(a, b)| a != b);
        assert!(first == second, "seed {seed} does not repeat: {difference:#?}");
        first
    });
    assert!(traces[0] != traces[1]);
}

#[test]
fn a_message_names_only_whole_names() {
    let message = "PodDisruptionBudget web holds pod default/web-10.";
    assert!(["web", "web-10", "default/web-10"].iter().all(|name| names(message, name)));
    assert!(!["web-1", "eb", "10"].iter().any(|name| names(message, name)));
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
