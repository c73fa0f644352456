//! What keeps a node: annotations, budgets and policies.

use super::*;
use crate::{
    PodBudget, Stage,
    disruption::CapReason,
    drift::reason,
    pod::{Protection, Selector},
};

pub(super) fn pod_budget(name: &str, app: &str, allowed: i32) -> Arc<PodBudget> {
    let selector = Selector(Some(vec![tenon_api::Requirement::equals("app", app)]));
    Arc::new(PodBudget {
        namespace: "default".into(),
        name: name.into(),
        selector,
        allowed,
        ..PodBudget::default()
    })
}

fn empties(count: usize) -> Cluster {
    let mut cluster = Cluster::new();
    (1..=count).for_each(|number| cluster.add(&format!("n-{number}"), "d2", []));
    cluster
}

#[test]
fn a_protected_pod_keeps_its_node_until_its_time_is_up() {
    let mut cluster = Cluster::new();
    let job = reshaped(pod("job", 1), |shape| shape.protection = Protection::For(Duration::from_secs(60)));
    cluster.add("a", "d8", [Pod { started_at: Some(at(0)), ..job }]);
    assert_eq!(
        cluster.kept("a").to_string(),
        "pod default/job-a-0 has the annotation karpenter.sh/do-not-disrupt until 2027-01-15T08:01:00Z"
    );
    cluster.wait(60);
    assert_eq!(cluster.commands(), ["Underutilized: a → d2"]);
    cluster.node("a").do_not_disrupt = true;
    assert_eq!(cluster.kept("a"), KeepReason::NodeProtected);
}

#[test]
fn a_pod_budget_keeps_a_node_unless_it_allows_an_eviction() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [Pod { ready: false, ..pod("db", 1) }]);
    cluster.snapshot.pod_budgets = vec![pod_budget("db", "db", 0)];
    assert_eq!(
        cluster.kept("a").to_string(),
        "PodDisruptionBudget default/db allows no eviction of pod default/db-a-0"
    );
    Arc::make_mut(&mut cluster.snapshot.pod_budgets[0]).exempts_unready = true;
    assert_eq!(cluster.commands().len(), 1);
    cluster.snapshot.pod_budgets = vec![pod_budget("one", "db", 1), pod_budget("two", "db", 1)];
    assert!(matches!(cluster.kept("a"), KeepReason::SeveralPodBudgets { .. }));
}

#[test]
fn a_grace_period_lets_drift_past_a_protected_pod_but_not_old_age() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d2", [reshaped(pod("job", 2), |shape| shape.protection = Protection::Always)]);
    cluster.drift("a", reason::NODE_POOL);
    assert!(matches!(cluster.kept("a"), KeepReason::PodProtected { .. }));
    cluster.claim("a").spec.node.termination_grace_period = Some("1h".parse().unwrap());
    assert_eq!(cluster.commands(), ["Drifted: a → d2"]);
    cluster.drift("a", reason::EXPIRING);
    assert!(matches!(cluster.kept("a"), KeepReason::PodProtected { .. }));
}

#[test]
fn the_strictest_active_budget_binds_and_unhealthy_or_leaving_nodes_use_it() {
    let mut cluster = empties(11);
    cluster.disruption(json!({"budgets": [
        {"nodes": "0", "reasons": ["Drifted"]},
        {"nodes": "30%"},
        {"nodes": "0", "schedule": "0 9 * * *", "duration": "1h"},
    ]}));
    assert_eq!(cluster.commands().len(), 4);
    assert_eq!(
        cluster.kept("n-11").to_string(),
        "spec.disruption.budgets[1] of NodePool default (nodes: 30%) is used up, so no node is disrupted as Empty"
    );
    cluster.node("n-10").ready = false;
    cluster.node("n-11").stage = Stage::Leaving;
    assert_eq!(cluster.commands().len(), 2);
    cluster.wait(3600);
    assert!(cluster.commands().is_empty());
}

#[test]
fn a_replacement_does_not_raise_the_budget_it_was_launched_under() {
    let mut cluster = empties(11);
    cluster.disruption(json!({"budgets": [{"nodes": "10%"}]}));
    cluster.start_command(Drifted, &["n-1"], &["n-11"]);
    cluster.annotate("n-11", annotation::PLAN, r#"{"replaces": ["n-1"]}"#.into());
    assert!(cluster.commands().is_empty());
}

#[test]
fn a_budget_or_window_that_cannot_be_read_allows_nothing() {
    let mut cluster = empties(1);
    cluster.disruption(json!({"budgets": [{"nodes": "1", "schedule": "61 * * * *", "duration": "1h"}]}));
    assert!(matches!(cluster.kept("n-1"), KeepReason::Limited { limit: CapReason::Unreadable { .. }, .. }));
    let mut cluster = empties(1);
    cluster
        .policy(json!({"windows": [{"schedule": "@hourly", "duration": "1h", "timeZone": "Mars/Olympus"}]}));
    assert!(cluster.kept("n-1").to_string().contains("\"Mars/Olympus\" is not a known time zone"));
}

#[test]
fn a_policy_pauses_or_confines_the_pools_that_it_selects() {
    let mut cluster = empties(1);
    cluster.policy(json!({"paused": true, "nodePools": {"names": ["other"]}}));
    assert_eq!(cluster.commands(), ["Empty: n-1"]);
    cluster.policy(json!({"paused": true}));
    assert_eq!(
        cluster.kept("n-1"),
        KeepReason::Limited { reason: Empty, limit: CapReason::Paused("careful".into()) }
    );

    // It is 09:00 in Oslo.
    let night = |reason| json!({"windows": [{"schedule": "0 22 * * *", "duration": "4h", "timeZone": "Europe/Oslo", "reasons": [reason]}]});
    cluster.policy(night("Drifted"));
    assert_eq!(cluster.commands(), ["Empty: n-1"]);
    cluster.policy(night("Empty"));
    assert!(cluster.commands().is_empty());
    cluster.wait(13 * 3600);
    assert_eq!(cluster.commands(), ["Empty: n-1"]);
}

#[test]
fn the_cluster_wide_cap_counts_nodes_that_are_already_leaving() {
    let mut cluster = empties(4);
    cluster.options.max_disrupted_nodes = Some(2);
    cluster.node("n-1").stage = Stage::Leaving;
    assert_eq!(cluster.commands(), ["Empty: n-2"]);
    assert_eq!(cluster.kept("n-3"), KeepReason::Limited { reason: Empty, limit: CapReason::Cluster(2) });
}

#[test]
fn consolidate_after_delays_a_node_and_never_keeps_even_an_empty_one() {
    let mut cluster = empties(1);
    cluster.disruption(json!({"consolidateAfter": "2h"}));
    assert_eq!(cluster.kept("n-1"), KeepReason::Settling(at(3600)));
    let before = cluster.candidates().fingerprint();
    cluster.wait(3599);
    assert_eq!(cluster.candidates().fingerprint(), before);
    cluster.wait(1);
    assert_ne!(cluster.candidates().fingerprint(), before);
    assert_eq!(cluster.commands(), ["Empty: n-1"]);
    cluster.disruption(json!({"consolidateAfter": "Never"}));
    assert_eq!(cluster.kept("n-1"), KeepReason::NeverConsolidated("default".into()));
}

#[test]
fn a_node_that_a_waiting_pod_needs_is_not_empty() {
    let mut cluster = empties(1);
    cluster.snapshot.pending.push(Arc::new(Pod { uid: "new".into(), ..pod("web", 1) }));
    assert_eq!(cluster.kept("n-1"), KeepReason::Nominated);
}

#[test]
fn a_node_is_not_deleted_as_empty_only_to_be_bought_back_for_its_placeholder() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d2", [reshaped(pod("placeholder", 2), |shape| shape.priority = i32::MIN)]);
    assert!(matches!(cluster.kept("a"), KeepReason::NoPlace { .. }));
    cluster.add("b", "d4", [pod("web", 2)]);
    assert_eq!(cluster.commands(), ["Empty: a"]);
}

#[test]
fn pods_that_tolerate_the_drain_need_their_budget_all_at_once() {
    let mut cluster = Cluster::new();
    let tolerant = reshaped(pod("db", 1), |shape| shape.tolerations = vec![tenon_api::Toleration::default()]);
    cluster.add("a", "d8", [tolerant.clone(), tolerant]);
    cluster.snapshot.pod_budgets = vec![pod_budget("db", "db", 0)];
    assert!(matches!(cluster.kept("a"), KeepReason::PodBudget { .. }));
    cluster.snapshot.pod_budgets = vec![pod_budget("db", "db", 1)];
    assert_eq!(cluster.kept("a"), KeepReason::TolerantPods { pods: 2, budget: "default/db".into() });
    cluster.snapshot.pod_budgets = vec![pod_budget("db", "db", 2)];
    assert_eq!(cluster.commands(), ["Underutilized: a → d2"]);
}

#[test]
fn a_local_volume_keeps_its_node_even_without_a_pod_unless_it_is_ephemeral() {
    for (key, owner, is_kept) in [
        (label::HOSTNAME, "StatefulSet", true),
        ("topolvm.io/node", "StatefulSet", true),
        (label::HOSTNAME, "Pod", false),
        (label::ZONE, "StatefulSet", false),
    ] {
        let mut cluster = empties(1);
        let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": ["n-1"]}]});
        let volume = json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}});
        let claim = json!({"metadata": {"ownerReferences": [{"kind": owner}]}, "spec": {"volumeName": "pv"}});
        let storage = Arc::make_mut(&mut cluster.snapshot.storage);
        storage.set_volume("pv", Some(&serde_json::from_value(volume).unwrap()));
        storage.set_claim("default/data", Some(&serde_json::from_value(claim).unwrap()));
        assert_eq!(
            cluster.decide().kept.get("n-1"),
            is_kept.then_some(&KeepReason::LocalVolume("default/data".into())),
            "{key} {owner}"
        );
    }
}

#[test]
fn a_rollout_record_that_cannot_be_read_allows_nothing() {
    let mut cluster = empties(1);
    let of_a_later_release =
        r#"{"halt": {"fault": "Unknown", "message": "", "until": "2030-01-01T00:00:00Z"}}"#;
    cluster.pool().metadata.annotations =
        Some([(annotation::ROLLOUT.into(), of_a_later_release.into())].into());
    assert!(matches!(cluster.kept("n-1"), KeepReason::Limited { limit: CapReason::Unreadable { .. }, .. }));
}

#[test]
fn guessed_prices_move_no_pod_for_a_saving_and_still_let_an_empty_node_go() {
    let mut cluster = empties(1);
    cluster.add("a", "d8", [pod("web", 1)]);
    Arc::make_mut(&mut cluster.snapshot.pools[0].catalog).prices_are_guessed = true;
    assert_eq!(cluster.commands(), ["Empty: n-1"]);
    assert_eq!(
        cluster.kept("a"),
        KeepReason::Limited { reason: Underutilized, limit: CapReason::GuessedPrices }
    );
}

#[test]
fn a_resized_pod_needs_room_for_the_size_that_its_successor_starts_with() {
    let mut cluster = Cluster::new();
    let mut resized = pod("java", 1);
    resized.remember_size_of(&pod("java", 3));
    resized.size_successor(None, &mut Default::default());
    cluster.add("a", "d8", [resized]);
    assert_eq!(cluster.commands(), ["Underutilized: a → d4"]);
}

#[test]
fn a_trickle_of_pods_keeps_one_idle_node_and_no_more() {
    let mut cluster = empties(3);
    cluster.disruption(json!({"consolidateAfter": "1m", "budgets": []}));
    let trickle = |cluster: &mut Cluster, seconds| {
        cluster.wait(seconds);
        for name in ["n-1", "n-2", "n-3"] {
            cluster.node(name).idle_since = Some(at(0));
            cluster.claim(name).status.get_or_insert_default().last_pod_event_time = Some(at(seconds as i64));
        }
    };
    trickle(&mut cluster, 119);
    assert!(cluster.commands().is_empty());
    cluster.wait(1);
    assert_eq!(cluster.commands(), ["Underutilized: n-2 n-3"]);
    assert!(matches!(cluster.kept("n-1"), KeepReason::Settling(_)));
}
