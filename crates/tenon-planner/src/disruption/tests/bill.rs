//! Consolidation under commitments, and while demand keeps changing.

use super::*;
use crate::{
    bill::tests::{commitments, reserved},
    disruption::{
        DemandHistory,
        Direction::{self, *},
        Trend,
    },
    growth::with_room_to_grow,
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
        cluster.snapshot.pools[0].trend = Some(Trend { minutes, direction: Wavering, least_load: 0 });
        cluster.policy(policy);
        !cluster.commands().is_empty()
    };
    assert_eq!([moves(4, json!({})), moves(512, json!({}))], [false, true]);
    assert_eq!([moves(4, json!({"evictionCost": 0})), moves(512, json!({"evictionCost": 1}))], [true, false]);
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
    assert!(matches!(
        trend_after(&falling, 0),
        Some(Trend { minutes: ..=8, direction: Shrinking, least_load: 0 })
    ));
    assert!(matches!(trend_after(&falling, 60), Some(Trend { minutes: 128.., .. })));
    assert_eq!(trend_after(&falling, 360), None);
    let rising = [10, 11, 12, 13, 14, 15, 16];
    assert!(matches!(trend_after(&rising, 0), Some(Trend { direction: Growing, least_load: 4.., .. })));
    assert!(matches!(trend_after(&rising, 60), Some(Trend { direction: Wavering, least_load: 0, .. })));
}

#[test]
fn a_jump_that_spans_several_samples_is_no_trend() {
    let mut history = DemandHistory::default();
    let samples = [(0, 4), (10, 10), (20, 16), (200, 13), (210, 10), (220, 7), (230, 5), (240, 4)];
    for (second, cpu) in samples {
        let mut cluster = Cluster::new();
        cluster.add("a", "d16", [pod("web", cpu)]);
        history.observe(&cluster.snapshot, at(second));
    }
    assert_eq!(history.trend("default", at(250)), None);
}

#[test]
fn room_is_given_up_while_demand_shrinks_and_kept_while_it_grows() {
    let is_removed = |direction: Direction| {
        let mut cluster = Cluster::new();
        cluster.add("a", "d4", [pod("web", 1)]);
        cluster.add("b", "d4", [pod("web", 1), pod("web", 1)]);
        cluster.snapshot.pools[0].trend = Some(Trend { minutes: 2, direction, least_load: 0 });
        !cluster.commands().is_empty()
    };
    assert_eq!([Shrinking, Wavering, Growing].map(is_removed), [true, false, false]);
}

#[test]
fn a_growing_pool_buys_room_for_the_next_pods_unless_a_limit_or_a_policy_forbids_it() {
    let size = |least_load, policy: Value, limit: &str| {
        let mut cluster = Cluster::new();
        cluster.add("a", "d16", [pod("web", 16)]);
        cluster.policy(policy);
        cluster.pool().spec.limits.insert("cpu".into(), limit.parse().unwrap());
        cluster.snapshot.pools[0].trend = Some(Trend { minutes: 2, direction: Growing, least_load });
        cluster.snapshot.pending.push(pod("web", 1).into());
        let (snapshot, options) = (&cluster.snapshot, &crate::Options::default());
        let plan = with_room_to_grow(snapshot, options, crate::checked_plan(snapshot, options).unwrap());
        assert_eq!((plan.new_nodes.len(), plan.new_nodes[0].pods.len()), (1, 1));
        plan.new_nodes[0].instance_type.name.clone()
    };
    assert_eq!([size(0, json!({}), "99"), size(7, json!({}), "99")], ["d2", "d8"]);
    assert_eq!([size(7, json!({"evictionCost": 0}), "99"), size(7, json!({}), "20")], ["d2", "d2"]);
}
