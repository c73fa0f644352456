//! Drift commands, their progress, and the caps on them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tenon_api::{HaltReason, RolloutRecord};

use super::*;
use crate::{
    Stage,
    disruption::{
        AbortReason, CapReason, CheckedCommand, Command, DisruptionTimeouts, Progress, RunningCommand,
        progress, rollout,
    },
    pod::Protection,
};

pub(super) const TIMEOUTS: DisruptionTimeouts = DisruptionTimeouts {
    timeout: Duration::from_secs(600),
    ready_timeout: Duration::from_secs(300),
    backoff: Duration::from_secs(60),
};

pub(super) fn drifted(count: usize) -> Cluster {
    let mut cluster = Cluster::new();
    for name in (1..=count).map(|number| format!("n{number}")) {
        cluster.add(&name, "d2", [pod("web", 2)]);
        cluster.drift(&name, "ImageDrift");
    }
    cluster.advance("1");
    cluster
}

impl Cluster {
    /// Every change goes through the annotation, as after a restart.
    fn rollout(&mut self, change: impl FnOnce(&mut RolloutRecord, &Snapshot, &NodePool, Timestamp)) {
        let pool = &self.snapshot.pools[0].object;
        let mut rollout = pool.rollout().or_default();
        change(&mut rollout, &self.snapshot, pool, self.now);
        rollout.write(&mut self.pool().metadata);
    }

    fn advance(&mut self, revision: &str) {
        self.rollout(|rollout, snapshot, pool, now| {
            rollout::advance(rollout, snapshot, pool, Some(revision), &TIMEOUTS, now)
        });
    }

    fn halt(&mut self) -> Option<(HaltReason, Timestamp)> {
        let now = self.now;
        self.pool().rollout().or_default().halt(now).map(|halt| (halt.fault, halt.until))
    }

    /// Drains a node and removes it. Its pod's successor runs on a new node.
    fn replace(&mut self, name: &str, ready: bool) {
        let node = self.node(name).clone();
        self.rollout(|rollout, snapshot, pool, now| {
            rollout::begin_drain(rollout, snapshot, pool, &node, Drifted, now)
        });
        self.remove(name);
        let new = format!("new-{name}");
        self.add(
            &new,
            "d2",
            [Pod { ready, created_at: Some(self.now), node: Some(new.clone()), ..pod("web", 2) }],
        );
        let record = tenon_api::PlanRecord { replaces: vec![name.into()], ..Default::default() };
        self.annotate(&new, annotation::PLAN, record.to_json());
        self.advance("1");
    }

    pub(super) fn step(&self) -> Progress {
        progress(
            &self.snapshot,
            &self.options,
            &RunningCommand::all(&self.snapshot)[0],
            TIMEOUTS.timeout,
            self.now,
        )
    }
}

#[test]
fn a_drifted_node_is_replaced_rather_than_emptied_onto_another() {
    let mut cluster = Cluster::new();
    cluster.disruption(json!({"budgets": [{"nodes": "1"}]}));
    for name in ["old", "newer"] {
        cluster.add(name, "d4", [pod("web", 2)]);
        cluster.drift(name, "ImageDrift");
        cluster.wait(1);
    }
    assert_eq!(cluster.commands(), ["Drifted: old → d2"]);
    cluster.snapshot.pools[0].blocked = Some("its class is not ready".into());
    let kept = cluster.candidates().explain("old").unwrap_err().to_string();
    assert!(
        kept.starts_with("nothing can replace it: pod default/web-old-0")
            && kept.contains("class is not ready"),
        "{kept}"
    );
}

#[test]
fn at_the_spending_cap_a_replacement_may_cost_what_its_node_does() {
    let commands = |spend_left: f64| {
        let mut cluster = Cluster::new();
        cluster.disruption(json!({"budgets": [{"nodes": "2"}]}));
        for name in ["a", "b"] {
            cluster.add(name, "d2", [pod("web", 2)]);
            cluster.drift(name, "ImageDrift");
        }
        cluster.snapshot.spend_left = Some(spend_left);
        cluster.commands()
    };
    assert_eq!(commands(0.0), ["Drifted: a → d2", "Drifted: b → d2"]);
    // One d4 for both nodes would save $0.03.
    assert_eq!(commands(-0.04), [""; 0]);
}

#[test]
fn a_static_node_gets_its_like_within_the_node_limit() {
    let mut cluster = Cluster::new();
    cluster.pool().spec.replicas = Some(2);
    for name in ["a", "b"] {
        cluster.add(name, "d8", []);
        cluster.drift(name, "ImageDrift");
    }
    cluster.pool().spec.limits = serde_json::from_value(json!({"nodes": "3"})).unwrap();
    assert_eq!(cluster.commands(), ["Drifted: a → d8"]);
    assert!(cluster.kept("b").to_string().contains("limits.nodes: 3"));
    cluster
        .pool()
        .spec
        .template
        .spec
        .requirements
        .push(tenon_api::Requirement::equals(label::INSTANCE_TYPE, "d4"));
    assert_eq!(cluster.commands(), ["Drifted: a → d4"]);
}

#[test]
fn a_rollout_starts_narrow_and_widens_as_pods_come_back() {
    let mut cluster = drifted(20);
    assert_eq!(cluster.commands().len(), 3);
    cluster.replace("n1", true);
    cluster.replace("n2", true);
    assert_eq!(cluster.commands().len(), 5);
    cluster.replace("n3", false);
    assert_eq!(cluster.commands().len(), 4);
}

#[test]
fn empty_drifted_nodes_need_no_slow_start() {
    let mut cluster = drifted(5);
    cluster.disruption(json!({"consolidateAfter": "Never", "budgets": []}));
    cluster.snapshot.nodes.iter_mut().for_each(|node| Arc::make_mut(node).pods.clear());
    assert_eq!(cluster.commands().len(), 5);
}

#[test]
fn pods_that_stay_unready_halt_the_rollout_but_a_scale_down_does_not() {
    let mut cluster = drifted(5);
    cluster.replace("n1", false);
    cluster.wait(299);
    cluster.advance("1");
    assert_eq!(cluster.halt(), None);
    cluster.wait(1);
    let broken = cluster.snapshot.clone();
    cluster.advance("1");
    assert_eq!(cluster.halt(), Some((HaltReason::PodsNotReady, at(360))));
    assert!(cluster.kept("n2").to_string().contains("pod default/web-new-n1-0 is not Ready 5m after"));

    cluster.snapshot = broken;
    cluster.node("new-n1").pods.clear();
    cluster.advance("1");
    assert_eq!((cluster.halt(), cluster.pool().rollout().or_default().replaced), (None, 1));
}

#[test]
fn a_halt_doubles_its_wait_and_ends_with_a_change_of_spec() {
    let mut cluster = drifted(5);
    let fail = |cluster: &mut Cluster| {
        cluster.rollout(|rollout, _, pool, now| {
            rollout::fail(rollout, pool, HaltReason::ReplacementFailed, "no", &TIMEOUTS, now)
        });
    };
    fail(&mut cluster);
    fail(&mut cluster);
    assert_eq!(cluster.halt(), Some((HaltReason::ReplacementFailed, at(60))));
    assert!(cluster.commands().is_empty());
    cluster.wait(60);
    cluster.advance("1");
    assert_eq!(cluster.commands().len(), 1);
    fail(&mut cluster);
    assert_eq!(cluster.halt(), Some((HaltReason::ReplacementFailed, at(180))));

    // A pool that is created anew has another generation and the same spec.
    cluster.pool().metadata.generation = Some(2);
    cluster.advance("1");
    assert!(cluster.commands().is_empty());
    cluster.pool().spec.weight = Some(7);
    cluster.advance("1");
    assert_eq!(cluster.commands().len(), 1);
    fail(&mut cluster);
    cluster.advance("2");
    assert_eq!(cluster.commands().len(), 3);

    cluster.snapshot.nodes.clear();
    cluster.advance("2");
    assert!(cluster.pool().rollout().is_absent());
}

#[test]
fn a_node_that_is_merely_deleted_is_no_canary() {
    let mut cluster = drifted(6);
    cluster.policy(json!({"canary": {"nodes": 1, "soak": "10m"}}));
    let node = cluster.node("n1").clone();
    cluster.rollout(|rollout, snapshot, pool, now| {
        rollout::begin_drain(rollout, snapshot, pool, &node, Drifted, now)
    });
    cluster.remove("n1");
    cluster.add("other", "d2", [Pod { ready: true, created_at: Some(cluster.now), ..pod("web", 2) }]);
    cluster.advance("1");
    cluster.wait(600);
    assert_eq!(cluster.commands().len(), 1);
}

#[test]
fn canaries_go_first_and_soak() {
    let mut cluster = drifted(6);
    cluster.policy(json!({"canary": {"nodes": 1, "soak": "10m"}}));
    assert_eq!(cluster.commands().len(), 1);
    cluster.replace("n1", true);
    let limit = CapReason::Soak { policy: "careful".into(), until: at(600) };
    assert_eq!(cluster.kept("n2"), KeepReason::Limited { reason: Drifted, limit });
    cluster.wait(600);
    assert_eq!(cluster.commands().len(), 4);
}

#[test]
fn a_drain_that_is_held_stops_blocking_consolidation_but_still_uses_the_budget() {
    // A new revision forgets the move, so the drain may or may not be on record.
    for revision in ["1", "2"] {
        let mut cluster = drifted(1);
        cluster.add("roomy", "d8", [pod("api", 1)]);
        cluster.start_command(Drifted, &["n1"], &[]);
        let node = cluster.node("n1").clone();
        cluster.rollout(|rollout, snapshot, pool, now| {
            rollout::begin_drain(rollout, snapshot, pool, &node, Drifted, now)
        });
        cluster.claim("n1").metadata.deletion_timestamp = Some(Time(at(0)));
        cluster.wait(600);
        cluster.advance(revision);
        let rolling_out = KeepReason::Limited { reason: Underutilized, limit: CapReason::RollingOut };
        assert_eq!(cluster.kept("roomy"), rolling_out);
        cluster.wait(1);
        assert_eq!(cluster.commands(), ["Underutilized: roomy → d2"]);

        cluster.policy(json!({"canary": {"nodes": 1, "soak": "10m"}}));
        assert_eq!(cluster.kept("roomy"), rolling_out);
        cluster.disruption(json!({"budgets": [{"nodes": "1"}]}));
        assert!(matches!(cluster.kept("roomy"), KeepReason::Limited { limit: CapReason::Budget { .. }, .. }));
    }
}

#[test]
fn a_command_is_confirmed_beside_its_peers_but_not_past_a_budget_that_has_shrunk() {
    let mut cluster = Cluster::selling([size("d4", 4, 16, 0.2), size("d9", 9, 36, 0.45)]);
    ["a", "b", "c"].into_iter().for_each(|name| cluster.add(name, "d4", [pod("web", 3)]));
    let command = cluster.candidates().validate(&cluster.decide().commands).remove(0).unwrap();
    cluster.rollout(|rollout, snapshot, _, now| rollout::begin_consolidation(rollout, snapshot, now));
    let whole = [command.clone()];
    assert_eq!(cluster.candidates().confirm(&whole), [Ok(())]);

    cluster.disruption(json!({"budgets": [{"nodes": "2"}]}));
    let refusal = cluster.candidates().confirm(&whole);
    assert!(
        matches!(refusal[..], [Err(KeepReason::Limited { limit: CapReason::Budget { .. }, .. })]),
        "{refusal:?}"
    );
    assert_eq!(cluster.candidates().confirm(&[command.clone().with_queued(1)]), [Ok(())]);
    let singles: Vec<_> = command
        .nodes
        .iter()
        .map(|node| {
            CheckedCommand::new(Command { nodes: vec![node.clone()], ..Command::clone(&command) }, Vec::new())
        })
        .collect();
    assert!(matches!(cluster.candidates().confirm(&singles)[..], [Ok(()), Ok(()), Err(_)]));
}

#[test]
fn nodes_per_hour_counts_those_gone_and_those_chosen() {
    let mut cluster = drifted(6);
    cluster.policy(json!({"maxNodesPerHour": 3}));
    cluster.replace("n1", true);
    cluster.start_command(Drifted, &["n2"], &[]);
    assert_eq!(cluster.commands().len(), 1);
    cluster.wait(3600);
    assert_eq!(cluster.commands().len(), 2);
}

#[test]
fn a_consolidation_that_is_bought_back_is_not_repeated_at_once() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [pod("web", 1)]);
    for wait in [60, 120, 240] {
        assert_eq!(cluster.commands().len(), 1);
        cluster.rollout(|rollout, snapshot, _, now| rollout::begin_consolidation(rollout, snapshot, now));
        cluster.advance("1");
        cluster.wait(wait - 1);
        assert!(matches!(cluster.kept("a"), KeepReason::Limited { limit: CapReason::Setback(_), .. }));
        cluster.wait(1);
    }
}

#[test]
fn after_a_setback_the_same_pods_move_only_to_reserved_room() {
    let mut cluster = Cluster::new();
    cluster.add("a", "d8", [pod("web", 1)]);
    cluster.add("roomy", "d8", []);
    cluster.node("roomy").do_not_disrupt = true;
    assert_eq!(cluster.commands(), ["Underutilized: a"]);
    cluster.rollout(|rollout, snapshot, _, now| rollout::begin_consolidation(rollout, snapshot, now));
    cluster.advance("1");
    cluster.wait(60);
    assert_eq!(cluster.commands(), ["Underutilized: a → d2"]);
    cluster.node("roomy").pods.push(Arc::new(pod("db", 1)));
    assert_eq!(cluster.commands(), ["Underutilized: a"]);
}

#[test]
fn a_setback_is_seen_while_a_moved_pod_is_missing_or_not_yet_resized() {
    let resized = crate::Pod { successor_shape: Some(pod("web", 3).shape), ..pod("web", 1) };
    for (successors, is_setback) in
        [(vec![pod("web", 3)], true), (vec![], true), (vec![pod("web", 4)], false)]
    {
        let mut cluster = Cluster::new();
        cluster.add("a", "d8", [resized.clone()]);
        cluster.rollout(|rollout, snapshot, _, now| rollout::begin_consolidation(rollout, snapshot, now));
        cluster.remove("a");
        cluster.add("b", "d8", successors);
        cluster.advance("1");
        assert_eq!(cluster.pool().rollout().or_default().setback.is_some(), is_setback);
    }
}

#[test]
fn a_node_stays_if_a_waiting_pod_would_take_its_pods_place() {
    let one_in_each_zone = super::reshaped(pod("web", 1), |shape| {
        shape.anti_affinities = vec![crate::pod::AffinityTerm {
            topology_key: label::ZONE.into(),
            selector: crate::pod::Selector(Some(vec![tenon_api::Requirement::equals("app", "web")])),
            namespaces: ["default".into()].into(),
            namespace_selector: crate::pod::Selector(None),
            weight: None,
        }];
    });
    let mut cluster = Cluster::new();
    cluster.add("a", "d2", [one_in_each_zone.clone()]);
    cluster.drift("a", "ImageDrift");
    cluster.add("roomy", "d8", []);
    cluster.node("roomy").do_not_disrupt = true;
    assert_eq!(cluster.commands(), ["Drifted: a"]);
    cluster.snapshot.pending.push(Arc::new(one_in_each_zone));
    assert!(matches!(cluster.kept("a"), KeepReason::NoPlace { .. }));
}

#[test]
fn a_command_waits_for_its_replacement_and_drains_one_node_at_a_time() {
    let mut cluster = Cluster::new();
    ["a", "b"].into_iter().for_each(|name| cluster.add(name, "d4", [pod("web", 1)]));
    cluster.add("new", "d2", []);
    cluster.start_command(Underutilized, &["a", "b"], &["new"]);
    cluster.node("new").stage = Stage::Booting;
    assert_eq!(cluster.step(), Progress::Wait("replacement new to be ready".into()));
    cluster.node("new").stage = Stage::Running;
    assert_eq!(cluster.step(), Progress::Drain(1));

    cluster.claim("a").metadata.deletion_timestamp = Some(Time(at(0)));
    assert_eq!(cluster.step(), Progress::Wait("a to be drained".into()));
    cluster.node("a").pods.clear();
    cluster.snapshot.pod_budgets = vec![guards::pod_budget("web", "web", 0)];
    assert_eq!(cluster.step(), Progress::Wait("PodDisruptionBudget default/web to allow an eviction".into()));
    cluster.snapshot.pod_budgets.clear();
    cluster.snapshot.pending = cluster.node("b").pods.clone();
    assert_eq!(cluster.step(), Progress::Drain(1));
    cluster.node("new").pods.push(Arc::new(pod("intruder", 2)));
    assert_eq!(cluster.step(), Progress::Wait("room for pod default/web-b-0".into()));
    cluster.wait(601);
    assert!(matches!(cluster.step(), Progress::Abort(AbortReason::Stuck { .. })));
}

#[test]
fn a_queued_node_waits_until_the_budget_has_room_for_it() {
    let mut cluster = Cluster::new();
    cluster.disruption(json!({"budgets": [{"nodes": "1"}]}));
    ["a", "b", "new"].into_iter().for_each(|name| cluster.add(name, "d4", []));
    cluster.start_command(Underutilized, &["a", "b"], &["new"]);
    let record = DisruptionRecord { queued: true, ..cluster.node("b").disruption().unwrap() };
    cluster.annotate("b", annotation::DISRUPTION, record.to_json());
    assert_eq!(RunningCommand::all(&cluster.snapshot)[0].admitted().len(), 1);

    cluster.claim("a").metadata.deletion_timestamp = Some(Time(at(0)));
    assert!(matches!(cluster.step(), Progress::Wait(what) if what.contains("(nodes: 1) is used up")));
    cluster.remove("a");
    assert_eq!(cluster.step(), Progress::Admit);
    cluster.disruption(json!({"budgets": [{"nodes": "0"}]}));
    assert!(matches!(cluster.step(), Progress::Wait(_)));
}

#[test]
fn a_command_is_aborted_when_its_grounds_are_gone() {
    let abort = |change: fn(&mut Cluster)| {
        let mut cluster = drifted(1);
        cluster.add("new", "d2", []);
        cluster.start_command(Drifted, &["n1"], &["new"]);
        assert_eq!(cluster.step(), Progress::Drain(1));
        change(&mut cluster);
        let Progress::Abort(abort) = cluster.step() else { panic!("it goes on") };
        (abort.halt_reason(), abort.to_string())
    };
    assert_eq!(abort(|c| c.remove("new")).0, Some(HaltReason::ReplacementFailed));
    assert_eq!(abort(|c| c.drift("new", "ImageDrift")).0, Some(HaltReason::ReplacementDrifted));
    let late = abort(|c| {
        c.node("new").ready = false;
        c.wait(601);
    });
    assert_eq!(
        late,
        (Some(HaltReason::ReplacementFailed), "replacement new was not ready within 10m".into())
    );
    let reverted = abort(|c| c.claim("n1").status.as_mut().unwrap().conditions.remove(condition::DRIFTED));
    assert_eq!(reverted, (None, "it is no longer Drifted".into()));
    assert!(abort(|c| c.policy(json!({"paused": true}))).1.contains("DisruptionPolicy careful is paused"));
    let protected = abort(|c| {
        c.node("n1").pods.push(Arc::new(reshaped(pod("job", 0), |s| s.protection = Protection::Always)))
    });
    assert!(protected.1.starts_with("pod default/job"));
}

#[test]
fn a_halt_of_release_1_still_ends_with_an_edit_and_a_new_one_outlasts_a_new_generation() {
    let mut cluster = Cluster::new();
    let (snapshot, now) = (cluster.snapshot.clone(), cluster.now);
    let released =
        json!({"halt": {"fault": "ReplacementFailed", "message": "", "until": at(600), "generation": 1}});
    let (mut old, mut new): (RolloutRecord, _) =
        (serde_json::from_value(released).unwrap(), RolloutRecord::default());
    rollout::fail(&mut new, cluster.pool(), HaltReason::ReplacementFailed, "no", &TIMEOUTS, now);
    let mut are_halted = |pool: &NodePool| {
        [&mut old, &mut new].map(|rollout| {
            rollout::advance(rollout, &snapshot, pool, None, &TIMEOUTS, now);
            rollout.halt(now).is_some()
        })
    };
    assert_eq!(are_halted(cluster.pool()), [true, true]);
    cluster.pool().metadata.generation = Some(2);
    assert_eq!(are_halted(cluster.pool()), [false, true]);
    cluster.pool().spec.weight = Some(5);
    assert_eq!(are_halted(cluster.pool()), [false, false]);
}
