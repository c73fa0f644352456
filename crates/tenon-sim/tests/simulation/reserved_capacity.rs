//! Capacity reservation groups.

use crate::support::*;

const RESERVATION: &str = "tenon.dev/capacity-reservation";

/// The reserved size is the dearer of the pool's two.
fn reserve(sim: &Simulation, count: u16) {
    sim.inject(Azure::ReserveCapacity { size: OTHER_SMALL.into(), count, zone: Some("2".into()) });
    sim.patch(AzureNodeClass, "default", using_reservations());
    sim.apply([pool("default", &[SMALL, OTHER_SMALL])]);
}

fn web(replicas: usize) -> Value {
    deployment("web", replicas, "1500m", "128Mi")
}

/// The claims in the reservation, and those of the cheaper size.
fn fleet(sim: &Simulation) -> [usize; 2] {
    let claims = sim.all(NodeClaim);
    [
        claims
            .iter()
            .filter(|it| it.annotation(RESERVATION).is_some() && it.label(ZONE) == Some("eastus-2"))
            .count(),
        claims.iter().filter(|it| it.label(INSTANCE_TYPE) == Some(SMALL)).count(),
    ]
}

#[test]
fn free_units_are_used_first_and_given_up_last() {
    script(&[], |sim| {
        reserve(sim, 2);
        sim.apply([web(5)]);
        sim.wait_for_pods("web", 5);
        sim.settle(5 * MINUTE);
        assert_eq!((fleet(sim), sim.vms_bought()), ([2, 3], 5));

        sim.scale("web", 2);
        sim.wait_until("only reserved nodes", || fleet(sim) == [2, 0]);
        assert_no_errors_logged(sim);
    });
}

#[test]
fn reserved_units_need_neither_quota_nor_the_zones_capacity() {
    for fault in [Fault::Quota(4), Fault::DeadZone(2)] {
        script(&[], |sim| {
            reserve(sim, 2);
            sim.begin(fault);
            for replicas in 1..=2 {
                sim.apply([web(replicas)]);
                sim.wait_for_pods("web", replicas);
                assert_eq!(fleet(sim), [replicas, 0]);
            }
        });
    }
}

#[test]
fn naming_a_group_drifts_no_node_and_dropping_it_drifts_those_in_it() {
    script(&[], |sim| {
        sim.apply([pool("default", &[SMALL]), web(2)]);
        sim.wait_for_pods("web", 2);
        reserve(sim, 1);
        // Consolidation moves a pod to the unit that is paid for.
        sim.wait_until("the unit to be used", || fleet(sim) == [1, 1]);
        assert_eq!(sim.events(&event("Drifted")), []);
        sim.settle(MINUTE);

        sim.patch(AzureNodeClass, "default", json!({"spec": {"capacityReservation": null}}));
        sim.wait_for_event(event("Drifted").naming("CapacityReservationDrift"));
        sim.wait_until("the node to be replaced", || fleet(sim) == [0, 2]);
    });
}

#[test]
fn a_group_that_cannot_be_read_stops_no_launch() {
    script(&[], |sim| {
        let missing = using_reservations().to_string().replace("/reserved", "/missing");
        sim.patch(AzureNodeClass, "default", serde_json::from_str(&missing).unwrap());
        sim.apply([pool("default", &[SMALL]), web(1)]);
        sim.wait_for_pods("web", 1);
        let class = sim.get(AzureNodeClass, "default").unwrap();
        let condition = class.condition("CapacityReservationGroupReady").unwrap();
        assert!(condition["status"] == "False" && names(message(condition), "missing"), "{condition}");
    });
}
