//! Consolidation under commitments, and while demand keeps changing.

use super::*;
use crate::{
    bill::tests::{commitments, reserved},
    disruption::{DemandHistory, Trend},
};

fn commit(cluster: &mut Cluster, specs: &[Value]) {
    cluster.snapshot.commitments = commitments(specs, &cluster.snapshot.pools);
}

#[test]
fn a_saving_is_what_comes_off_the_bill() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [pod("web", 1)]);
    commit(&mut cluster, &[reserved("d8", 1, false)]);
    assert!(matches!(cluster.kept("a"), KeepReason::NoCheaper { price: 0.0, .. }));

    commit(&mut cluster, &[reserved("d16", 1, false)]);
    let command = cluster.decide().commands.remove(0);
    assert_eq!((command.replacement_sizes().as_str(), command.savings(), command.cost()), ("d16", 0.4, 0.8));
    let sizes =
        command.replacements[0].requirements.iter().find(|it| it.key == label::INSTANCE_TYPE).unwrap();
    assert_eq!(sizes.values, ["d16", "d2", "d4"], "an uncovered d8 would save nothing");
}

#[test]
fn the_nodes_of_an_expired_commitment_go_over_hours() {
    let mut cluster = Cluster::new();
    (0..40).for_each(|number| cluster.add(&format!("n{number}"), "d8", [pod("web", 1)]));
    let mut spec = reserved("d8", 40, false);
    spec["expires"] = json!(at(0));
    commit(&mut cluster, &[spec]);
    let released = [0, 3600, 3600, 7200].map(|seconds| {
        cluster.wait(seconds);
        cluster.candidates().eligible(Underutilized)
    });
    assert!(
        released[0] == 0 && (4..=16).contains(&released[1]) && released[2] < 30 && released[3] == 40,
        "{released:?}"
    );
}

#[test]
fn an_unreadable_commitment_stops_moves_and_lets_empty_nodes_go() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [pod("web", 1)]);
    cluster.add("empty", "d2", []);
    commit(&mut cluster, &[json!({})]);
    assert_eq!(cluster.commands(), ["Empty: empty"]);
}

#[test]
fn a_move_must_pay_for_itself_before_demand_changes_again() {
    let moves = |minutes, policy: Value| {
        let mut cluster = Cluster::new();
        cluster.add("a", "d4", [pod("web", 1), pod("web", 1)]);
        cluster.snapshot.pools[0].trend = Some(Trend { minutes, is_shrinking: false });
        cluster.policy(policy);
        !cluster.commands().is_empty()
    };
    assert_eq!([moves(4, json!({})), moves(64, json!({}))], [false, true]);
    assert_eq!([moves(4, json!({"evictionCost": 0})), moves(64, json!({"evictionCost": 1}))], [true, false]);
}

#[test]
fn one_jump_is_no_trend_and_a_trend_fades() {
    let trend_after = |cpus: &[i64], minutes_later: i64| {
        let mut history = DemandHistory::default();
        for (minute, cpu) in (0..).zip(cpus) {
            let mut cluster = Cluster::new();
            cluster.add("a", "d16", [pod("web", *cpu)]);
            history.observe(&cluster.snapshot, at(minute * 60));
        }
        history.trend("default", at((cpus.len() as i64 + minutes_later) * 60))
    };
    assert_eq!(trend_after(&[16, 16, 4, 4], 0), None);
    let falling = [16, 15, 14, 13, 12, 11, 10];
    assert!(matches!(trend_after(&falling, 0), Some(Trend { minutes: ..=8, is_shrinking: true })));
    assert!(matches!(trend_after(&falling, 60), Some(Trend { minutes: 128.., .. })));
    assert_eq!(trend_after(&falling, 360), None);
}
