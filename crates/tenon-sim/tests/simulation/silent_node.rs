//! Nodes whose kubelet falls silent while their VM runs. The NodeRepair gate is off.

use std::sync::Arc;

use tenon_sandbox::{LoggedRequest, NodeHealth};

use crate::support::*;

/// Its temporary disk has room for the OS disk.
const EPHEMERAL: &str = "Standard_D4ds_v5";

/// Three nodes, each with one pod, that have been Ready for a while.
fn three_nodes(sim: &Simulation, size: &str, workload: Value) -> Vec<Arc<Object>> {
    // Otherwise a silent node goes as empty, once Kubernetes has deleted its pods.
    let pool = pool("default", &[size]).with("spec.disruption.consolidateAfter", json!("Never"));
    sim.apply([pool, workload]);
    sim.wait_for_pods("web", 3);
    sim.wait(11 * MINUTE);
    sim.wait_for_claims(3)
}

fn web() -> Value {
    deployment("web", 3, "3", "1Gi")
}

fn wipe(sim: &Simulation, claim: &Object) {
    sim.act(Action::Reprovision(node_of(claim).into()));
}

fn is_deleted(sim: &Simulation, claim: &Object) -> bool {
    sim.get(NodeClaim, &claim.name).is_none_or(|claim| claim.deleted_at.is_some())
}

#[track_caller]
fn assert_kept(sim: &Simulation, claims: &[Arc<Object>]) {
    for claim in claims {
        sim.wait_for_event(warning("SilentNodeKept").on(NodeClaim, &claim.name));
    }
    sim.wait(5 * MINUTE);
    assert!(!claims.iter().any(|claim| is_deleted(sim, claim)));
}

#[test]
fn a_node_whose_ephemeral_disk_was_wiped_is_replaced() {
    script(&[], |sim| {
        let claims = three_nodes(sim, EPHEMERAL, web());
        wipe(sim, &claims[0]);
        sim.wait(10 * MINUTE);
        assert!(!is_deleted(sim, &claims[0]));
        sim.wait_for_event(warning("SilentNodeRemoved").on(NodeClaim, &claims[0].name));
        sim.settle(5 * MINUTE);
        sim.wait_for_pods("web", 3);
        assert_eq!((sim.resources().vms.len(), sim.vms_bought()), (3, 4));
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_pause_keeps_a_silent_node_and_a_budget_holds_its_drain() {
    script(&[], |sim| {
        // Kubernetes leaves these pods on a node that is unreachable.
        let claims = three_nodes(sim, EPHEMERAL, tolerating_all(web()));
        sim.apply([disruption_budget("web", 0)]);
        sim.act(Action::Pause(Pause::Disruption));
        wipe(sim, &claims[0]);
        sim.wait(15 * MINUTE);
        assert_eq!(removals(sim), [""; 0]);

        sim.act(Action::Pause(Pause::Off));
        sim.wait_for_event(warning("FailedDraining").on(Node, node_of(&claims[0])));
        sim.settle(5 * MINUTE);
        assert_eq!((sim.outcome().evictions, sim.get(Node, node_of(&claims[0])).is_some()), (0, true));
        sim.delete(PodDisruptionBudget, "web");
        sim.wait_until_gone(NodeClaim, &claims[0].name);
    });
}

#[test]
fn a_node_that_came_back_unseen_is_kept() {
    script(&[], |sim| {
        let claims = three_nodes(sim, EPHEMERAL, tolerating_all(web()));
        sim.begin(Fault::Node(node_of(&claims[0]).into(), NodeHealth::Unreachable));
        sim.wait(10 * MINUTE + MINUTE / 2);
        sim.heal();
        sim.begin(Fault::WatchLags(Node, MINUTE));
        sim.wait(5 * MINUTE);
        let vm = format!("/virtualMachines/{}", node_of(&claims[0]));
        let was_due = |it: &LoggedRequest| it.path.ends_with(&vm) && it.time > now() - 5 * MINUTE;
        assert!(sim.azure_requests().iter().any(was_due), "the controller took it for silent");
        assert!(!is_deleted(sim, &claims[0]));
    });
}

#[test]
fn many_silent_nodes_are_kept_and_the_cluster_comes_to_rest() {
    script(&[], |sim| {
        let claims = three_nodes(sim, EPHEMERAL, web());
        claims.iter().for_each(|claim| wipe(sim, claim));
        assert_kept(sim, &claims);
        sim.settle(5 * MINUTE);
        assert_eq!(sim.pods("web").iter().filter(|pod| pod.is_ready).count(), 3);
    });
}

#[test]
fn a_silent_node_with_a_managed_disk_is_kept() {
    script(&[], |sim| {
        let claims = three_nodes(sim, SMALL, deployment("web", 3, "1200m", "1Gi"));
        sim.begin(Fault::Node(node_of(&claims[0]).into(), NodeHealth::Unreachable));
        assert_kept(sim, &claims[..1]);
    });
}
