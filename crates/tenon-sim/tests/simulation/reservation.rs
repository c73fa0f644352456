//! A DaemonSet keeps its room, and a wrong prediction is not bought twice.

use tenon_sandbox::kubelet_rules::millis;

use crate::support::*;

#[test]
fn a_pod_that_takes_a_daemon_sets_room_is_evicted() {
    daemon_set_gets_its_room_back(daemon_set("agent", "500m", "64Mi"));
}

#[test]
fn a_daemon_set_that_tolerates_the_reservation_can_be_late_too() {
    daemon_set_gets_its_room_back(tolerating_all(daemon_set("agent", "500m", "64Mi")));
}

fn daemon_set_gets_its_room_back(agent: Value) {
    script(&[], |sim| {
        // The scheduling gate stands in for a DaemonSet's pod that loses the race once the reservation ends.
        let agent = agent.with_pod("schedulingGates", json!([{"name": "example.com/late"}]));
        sim.apply([pool("default", &[SMALL]), agent, deployment("planned", 1, "1200m", "64Mi")]);
        let planned = sim.wait_for_pods("planned", 1).remove(0);
        sim.wait_until("the reservation to end", || !sim.all(Node)[0].has_taint(RESERVED));
        let late = sim.wait_for("the DaemonSet's pod", || sim.pods("agent").pop());
        // A pod that stopped at once would leave the room to its successor, while the DaemonSet's is in back-off.
        let intruder = deployment("intruder", 1, "600m", "64Mi");
        sim.apply([annotated(intruder, "pod-delete.stage.kwok.x-k8s.io/delay", "5s")]);
        let intruder = sim.wait_for_pods("intruder", 1).remove(0);
        assert_eq!(intruder.node_name(), planned.node_name());

        sim.patch(Pod, &late.name, json!({"spec": {"schedulingGates": null}}));
        sim.wait_for_event(normal("Evicted").on(Pod, &intruder.name));
        sim.wait_until("the DaemonSet's pod to be bound", || {
            sim.pods("agent").iter().any(|pod| pod.node_name() == planned.node_name())
        });
        assert_eq!(sim.pods("planned")[0].uid(), planned.uid());
    });
}

#[test]
fn a_pod_that_a_size_only_seemed_to_hold_gets_a_larger_one() {
    const ROOMY: &str = "Standard_E2as_v5";
    tenon_sim::script(Setup { memory_overhead_percent: 30, ..setup(&[]) }, |sim| {
        sim.apply([pool("default", &[SMALL, ROOMY]), deployment("borderline", 1, "100m", "5Gi")]);
        sim.wait_for_pods("borderline", 1);
        let kept = sim.wait_for_claims(1).remove(0);
        assert_eq!((kept.label(INSTANCE_TYPE), sim.vms_bought()), (Some(ROOMY), 2));
        assert!(kept.json["status"]["allocatable"]["memory"].as_str().and_then(millis) > millis("5Gi"));
        sim.wait_for_event(warning("FailedConsistencyCheck").naming("memory"));

        // The small node is gone by now, and its real memory is still known.
        sim.scale("borderline", 2);
        sim.wait_for_pods("borderline", 2);
        assert_eq!(sim.vms_bought(), 3);
    });
}
