//! Which savings are found, and which are left alone.

use super::*;
use crate::disruption::{preview, savings};

#[test]
fn the_emptiest_node_goes_first_whatever_its_name() {
    for names in [["n-9", "n-23", "odd"], ["odd", "n-9", "n-23"], ["n-23", "odd", "n-9"]] {
        let mut cluster = Cluster::new();
        cluster.disruption(json!({"budgets": [{"nodes": "1"}]}));
        names
            .iter()
            .zip([5, 1, 3])
            .for_each(|(name, pods)| cluster.add(name, "d8", vec![pod("web", 1); pods]));
        assert_eq!(cluster.commands(), [format!("Underutilized: {}", names[1])]);
    }
}

#[test]
fn a_large_node_is_split_where_no_single_size_is_cheaper() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d16", vec![pod("web", 2); 5]);
    assert_eq!(cluster.commands(), ["Underutilized: a → d2, d8"]);
}

#[test]
fn nodes_that_gain_nothing_alone_are_repacked_together_within_the_budget() {
    let mut cluster = Cluster::selling([size("d4", 4, 16, 0.2), size("d9", 9, 36, 0.45)]);
    (1..=6).for_each(|number| cluster.add(&format!("n{number}"), "d4", [pod("web", 3)]));
    assert_eq!(cluster.commands(), ["Underutilized: n1 n2 n3 n4 n5 n6 → 2 × d9"]);
    cluster.disruption(json!({"budgets": [{"nodes": "4"}]}));
    assert_eq!(cluster.commands(), ["Underutilized: n1 n2 n3 → d9"]);
    cluster.disruption(json!({"budgets": [{"nodes": "1"}]}));
    assert_eq!(cluster.commands(), ["Underutilized: n1 n2 n3 → d9"]);
    assert_eq!(cluster.candidates().validate(&cluster.decide().commands)[0].as_ref().unwrap().queued, 2);
    cluster.options.max_disrupted_nodes = Some(2);
    assert_eq!(
        cluster.kept("n1").to_string(),
        "it costs $0.2000/h, and the cheapest replacement, d4, costs $0.2000/h"
    );
}

#[test]
fn a_saving_under_the_least_is_left_and_no_fallback_size_can_undo_one() {
    let sizes = [
        size("old", 4, 16, 0.2),
        size("cheap", 4, 16, 0.16),
        size("fair", 4, 16, 0.18),
        size("close", 4, 16, 0.195),
    ];
    let mut cluster = Cluster::selling(sizes);
    cluster.add("a", "old", [pod("web", 3)]);
    let replacement = &cluster.decide().commands[0].replacements[0];
    let sizes: Vec<_> = replacement.requirements.iter().filter(|r| r.key == label::INSTANCE_TYPE).collect();
    assert_eq!(sizes.last().unwrap().values, ["cheap", "fair"]);
    cluster.policy(json!({"minSavings": {"percent": 25}}));
    assert!(matches!(cluster.kept("a"), KeepReason::SmallSaving { .. }));
}

#[test]
fn when_empty_removes_only_empty_nodes_and_a_static_pool_none() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [pod("web", 1)]);
    cluster.add("b", "d8", []);
    cluster.disruption(json!({"consolidationPolicy": "WhenEmpty", "budgets": []}));
    assert_eq!(cluster.commands(), ["Empty: b"]);
    assert!(matches!(cluster.kept("a"), KeepReason::NotEmpty { .. }));
    cluster.pool().spec.replicas = Some(2);
    assert_eq!(cluster.kept("b"), KeepReason::Static("default".into()));
}

#[test]
fn balanced_weighs_the_saving_against_the_pods_moved() {
    let mut cluster =
        Cluster::selling([size("dear", 8, 32, 0.5), size("d8", 8, 32, 0.4), size("d2", 2, 8, 0.1)]);
    cluster.add("a", "dear", vec![pod("web", 1); 8]);
    assert_eq!(cluster.commands(), ["Underutilized: a → d8"]);
    cluster.disruption(json!({"consolidationPolicy": "Balanced"}));
    assert!(matches!(cluster.kept("a"), KeepReason::Unbalanced { score, .. } if (score - 0.2).abs() < 1e-6));
    cluster.node("a").pods.truncate(2);
    assert_eq!(cluster.commands(), ["Underutilized: a → d2"]);
}

#[test]
fn one_spot_node_needs_the_gate_and_fifteen_cheaper_sizes() {
    let with_sizes = |cheaper: i32| {
        let sizes = (0..cheaper).map(|n| size(&format!("s{n:02}"), 2, 8, 0.1 + f64::from(n) / 1000.0));
        let mut cluster = Cluster::selling(sizes.chain([size("big", 16, 64, 0.8)]));
        cluster.pool().spec.template.spec.requirements[0].values = vec![names::SPOT.into()];
        cluster.add("a", "big", [pod("web", 1)]);
        cluster.options.spot_to_spot = true;
        cluster
    };
    assert_eq!(with_sizes(14).kept("a"), KeepReason::FewSpotSizes { found: 14, needed: 15 });
    let mut cluster = with_sizes(20);
    let requirements = &cluster.decide().commands[0].replacements[0].requirements;
    assert_eq!(requirements.iter().rfind(|r| r.key == label::INSTANCE_TYPE).unwrap().values.len(), 15);
    cluster.options.spot_to_spot = false;
    assert_eq!(cluster.kept("a"), KeepReason::SpotToSpotOff);
}

#[test]
fn a_move_to_spot_cannot_fall_back_to_on_demand() {
    let mut cluster = Cluster::new();
    cluster.pool().spec.template.spec.requirements[0].values.push(names::SPOT.into());
    cluster.add("a", "d2", [pod("web", 2)]);
    let requirements = &cluster.decide().commands[0].replacements[0].requirements;
    let allows =
        |value| requirements.iter().filter(|r| r.key == label::CAPACITY_TYPE).all(|r| r.allows(Some(value)));
    assert!(allows(names::SPOT) && !allows(names::ON_DEMAND));
}

#[test]
fn room_counts_only_on_nodes_that_may_receive_pods() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d2", [pod("web", 2)]);
    cluster.add("other", "d8", []);
    cluster.node("other").do_not_disrupt = true;
    assert_eq!(cluster.commands(), ["Underutilized: a"]);

    cluster.disruption(json!({"consolidateAfter": "1m"}));
    cluster.claim("other").status.as_mut().unwrap().last_pod_event_time = Some(at(0));
    assert!(cluster.commands().is_empty());

    cluster.node("other").claim = None;
    assert_eq!(cluster.commands(), ["Underutilized: a"]);
    cluster.policy(json!({"useForeignNodes": false}));
    assert!(cluster.commands().is_empty());
}

#[test]
fn validation_refuses_what_the_cluster_has_outgrown() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [pod("web", 1)]);
    let proposed = cluster.decide().commands;
    let checked = cluster.candidates().validate(&proposed).remove(0).unwrap();
    cluster.node("a").pods.push(Arc::new(Pod { uid: "late".into(), node: Some("a".into()), ..pod("db", 7) }));
    assert!(matches!(cluster.candidates().validate(&proposed)[0], Err(KeepReason::NoCheaper { .. })));
    assert_eq!(cluster.candidates().confirm(&[checked]), [Err(KeepReason::Nominated)]);
}

#[test]
fn the_reachable_savings_ignore_budgets_but_not_protection() {
    let mut cluster = Cluster::new();
    cluster.disruption(json!({"consolidateAfter": "24h", "budgets": [{"nodes": "0"}]}));
    (1..=4).for_each(|number| cluster.add(&format!("n{number}"), "d8", [pod("web", 2)]));
    cluster.add("held", "d2", [pod("db", 2)]);
    cluster.node("held").do_not_disrupt = true;
    let found = savings(&cluster.snapshot, &cluster.options, cluster.now);
    assert!(found.is_complete && (found.price_before - found.price_after - 1.2).abs() < 1e-9, "{found:?}");
    assert_eq!(found.kept["held"], KeepReason::NodeProtected);
}

#[test]
fn a_preview_prices_the_replacements_and_names_what_blocks_them() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d2", [pod("db", 2)]);
    cluster.add("b", "d2", [pod("web", 2)]);
    cluster.add("huge", "d16", [pod("train", 16)]);
    cluster.snapshot.pod_budgets = vec![guards::pod_budget("db", "db", 0)];
    cluster
        .pool()
        .spec
        .template
        .spec
        .requirements
        .push(tenon_api::Requirement::equals(label::INSTANCE_TYPE, "d4"));
    let seen = preview(&cluster.snapshot, &cluster.options, cluster.now, &["a", "b", "huge"]);
    assert_eq!((seen.pods_moved, seen.price_before, seen.price_after), (2, 0.24, 0.21));
    let codes: Vec<_> = seen.blocked.iter().map(|(name, kept)| (name.as_str(), kept.code())).collect();
    assert_eq!(codes, [("a", "PodDisruptionBudget"), ("huge", "NoReplacement")]);
}

#[test]
fn a_buffer_keeps_an_empty_node_only_while_no_other_has_its_room() {
    let spare = |cpu| {
        let owner = crate::pod::Owner { kind: crate::pod::SPARE_OWNER.into(), name: "room".into() };
        vec![std::sync::Arc::new(reshaped(pod("room", cpu), |shape| shape.owner = Some(owner)))]
    };
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", []);
    cluster.add("b", "d8", [pod("web", 5)]);
    cluster.disruption(json!({"consolidationPolicy": "WhenEmpty", "budgets": []}));
    cluster.snapshot.spare = spare(4);
    assert_eq!(cluster.kept("a"), KeepReason::Buffer("default/room".into()));
    cluster.snapshot.spare = spare(2);
    assert_eq!(cluster.commands(), ["Empty: a"]);
}

#[test]
fn a_replacement_is_bought_with_only_the_fallbacks_that_keep_the_saving() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [pod("web", 1)]);
    let checked = cluster.candidates().validate(&cluster.decide().commands).remove(0).unwrap();
    let sizes = checked.purchases()[0].requirements.iter().find(|r| r.key == label::INSTANCE_TYPE);
    assert_eq!(sizes.unwrap().values, ["d2", "d4"]);
}
