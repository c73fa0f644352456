//! Nothing is bought twice for a command that a crash or a deadline cut short.

use tenon_api::PlanRecord;

use super::{rollouts::drifted, *};
use crate::{
    Stage,
    disruption::{AbortReason, Progress, drop_pods_of_failed_commands},
};

const UNFINISHED_RECORD: &str =
    r#"{"command": "x", "reason": "Drifted", "since": "2027-01-15T08:00:00Z", "place": 0}"#;

fn add_replacement(cluster: &mut Cluster) {
    cluster.add("new", "d2", []);
    let record = PlanRecord { replaces: vec!["n1".into()], ..PlanRecord::default() };
    cluster.annotate("new", annotation::PLAN, record.to_json());
}

#[test]
fn a_command_that_was_cut_short_goes_on_only_if_it_has_bought_something() {
    let mut cluster = drifted(1);
    cluster.start_command(Drifted, &["n1"], &[]);
    cluster.annotate("n1", annotation::DISRUPTION, UNFINISHED_RECORD.into());
    assert_eq!(cluster.step(), Progress::Abort(AbortReason::Interrupted));
    let mut seen_by_provisioning = cluster.snapshot.clone();
    seen_by_provisioning.pending = cluster.node("n1").pods.clone();
    drop_pods_of_failed_commands(&mut seen_by_provisioning);
    assert!(seen_by_provisioning.pending.is_empty());

    add_replacement(&mut cluster);
    assert_eq!(cluster.step(), Progress::Drain(1));
}

#[test]
fn a_node_gets_no_second_replacement_while_its_first_is_starting() {
    let mut cluster = drifted(1);
    let command = cluster.decide().commands.remove(0);
    assert!(!command.repeats_a_purchase(&cluster.snapshot));
    add_replacement(&mut cluster);
    cluster.node("new").stage = Stage::Booting;
    assert!(command.repeats_a_purchase(&cluster.snapshot));
    assert!(matches!(cluster.kept("n1"), KeepReason::NoReplacement(_)));
    cluster.drift("new", "ImageDrift");
    assert!(!command.repeats_a_purchase(&cluster.snapshot));
}
