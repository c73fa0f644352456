//! A node is emptied before the cloud stops its VM.

use tenon_sandbox::EventKind::{self, *};

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

/// Two nodes with one pod each, which no budget lets go. Returns the first pod's.
fn start(sim: &Simulation, capacity_type: &str, workload: fn(Value) -> Value) -> String {
    let pool = with_capacity_types(with_budget(pool("default", &[SMALL]), "0"), &[capacity_type]);
    sim.apply([pool, workload(deployment("web", 2, "1", "1Gi"))]);
    let node = node_of(&sim.wait_for_pods("web", 2)[0]).to_owned();
    sim.wait(MINUTE);
    node
}

fn give_notice(sim: &Simulation, node: &str, kind: EventKind, time: Duration) {
    sim.act(Action::Notice(node.into(), kind, time));
}

fn has_pod(sim: &Simulation, node: &str) -> bool {
    sim.pods("web").iter().any(|pod| pod.node_name() == Some(node) && pod.deleted_at.is_none())
}

#[test]
fn a_preempt_honours_a_budget_for_as_long_as_that_can_help_and_buys_another_offering_at_once() {
    script(&[], |sim| {
        let node = start(sim, "spot", |web| web.with_pod("terminationGracePeriodSeconds", json!(10)));
        let zone = sim.get(Node, &node).unwrap().label(ZONE).map(str::to_owned);
        sim.apply([disruption_budget("web", 0)]);
        let old = name_set(&sim.all(NodeClaim));
        give_notice(sim, &node, Preempt, 30 * SECOND);
        sim.wait(4 * SECOND);
        assert!(sim.get(Node, &node).unwrap().has_taint(DISRUPTED) && sim.vms_bought() == 3);
        sim.wait(13 * SECOND);
        assert!(has_pod(sim, &node));
        sim.wait(5 * SECOND);
        assert!(!has_pod(sim, &node));

        sim.wait_for_event(warning("SpotInterrupted").on(Node, &node).naming(SMALL));
        sim.wait_for_pods("web", 2);
        let new = sim.wait_for_claims(2).into_iter().find(|claim| !old.contains(&claim.name)).unwrap();
        assert_ne!(new.label(ZONE), zone.as_deref());
        assert_eq!((sim.vms_bought(), sim.events(&event("SpotEvicted"))), (3, vec![]));
    });
}

#[test]
fn a_pause_stops_it_and_a_vm_that_then_goes_is_an_eviction_without_notice() {
    script(&[], |sim| {
        let node = start(sim, "spot", |web| web);
        sim.act(Action::Pause(Pause::Disruption));
        sim.wait(5 * SECOND);
        give_notice(sim, &node, Preempt, 30 * SECOND);
        sim.wait(2 * MINUTE);
        assert_eq!(removals(sim), [""; 0]);
        sim.act(Action::Pause(Pause::Off));
        sim.wait_for_event(warning("SpotEvicted").naming(SMALL));
        sim.wait(3 * SECOND);
        assert_eq!(sim.vms_bought(), 3);
    });
}

#[test]
fn before_maintenance_the_replacement_is_ready_first_and_even_a_protected_pod_moves_in_time() {
    for (kind, workload) in
        [(Redeploy, (|web| web) as fn(Value) -> Value), (Reboot, protected), (Terminate, protected)]
    {
        script(&[], move |sim| {
            let node = start(sim, "on-demand", workload);
            let due = now() + 10 * MINUTE;
            give_notice(sim, &node, kind, 10 * MINUTE);
            sim.wait_until("the pod to go", || !has_pod(sim, &node));
            assert_eq!(sim.all(NodeClaim).iter().filter(|claim| claim.is_ready).count(), 3);
            sim.wait_for_pods("web", 2);
            assert!(now() < due);
            sim.wait_for_claims(2);
            assert_eq!(sim.vms_bought(), 3);
        });
    }
}

#[test]
fn a_cancelled_event_gives_the_node_back_and_a_distant_one_waits() {
    script(&[], |sim| {
        let node = start(sim, "on-demand", |web| web);
        give_notice(sim, &node, Reboot, 60 * MINUTE);
        sim.wait(29 * MINUTE);
        assert_eq!(sim.vms_bought(), 2);
        sim.wait_until("the taint", || sim.get(Node, &node).unwrap().has_taint(DISRUPTED));
        sim.act(Action::CancelNotice(node.as_str().into()));
        sim.wait(40 * MINUTE);
        assert!(has_pod(sim, &node) && !sim.get(Node, &node).unwrap().has_taint(DISRUPTED));
        assert_eq!(sim.outcome().evictions, 0);
    });
}

#[test]
fn a_freeze_moves_nothing_unless_a_policy_asks_and_a_protected_node_sits_out_a_reboot() {
    script(&[], |sim| {
        let node = start(sim, "on-demand", |web| web);
        give_notice(sim, &node, Freeze, 15 * MINUTE);
        sim.wait(16 * MINUTE);
        sim.patch(Node, &node, json!({"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}));
        give_notice(sim, &node, Reboot, 15 * MINUTE);
        sim.wait_for_event(warning("InterruptionIgnored"));
        sim.wait(16 * MINUTE);
        assert_eq!((has_pod(sim, &node), sim.vms_bought()), (true, 2));

        sim.patch(Node, &node, json!({"metadata": {"annotations": null}}));
        sim.apply([policy("frozen", json!({"drainBeforeFreeze": true}))]);
        give_notice(sim, &node, Freeze, 15 * MINUTE);
        sim.wait_until_gone(Node, &node);
    });
}

#[test]
fn a_node_that_is_protected_while_its_replacement_boots_sits_out_a_reboot() {
    script(&[], |sim| {
        let node = start(sim, "on-demand", |web| web);
        give_notice(sim, &node, Reboot, 15 * MINUTE);
        sim.wait_until("the taint", || sim.get(Node, &node).unwrap().has_taint(DISRUPTED));
        sim.patch(Node, &node, json!({"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}));
        sim.wait(20 * MINUTE);
        assert!(has_pod(sim, &node) && !sim.get(Node, &node).unwrap().has_taint(DISRUPTED));
    });
}
