//! ProvisioningRequests: all of a job's nodes or none.

use std::collections::BTreeSet;

use crate::support::*;

const GATE: &str = "--feature-gates=ProvisioningRequest=true";
const NO_ROOM: (&str, &str, &str) = ("Provisioned", "False", "CapacityIsNotFound");
const PROVISIONED: (&str, &str, &str) = ("Provisioned", "True", "CapacityIsProvisioned");

/// Each pod needs a [`SMALL`] node to itself.
fn workers(name: &str, pods: usize) -> Value {
    job(name, pods, "1500m", 3600)
}

fn ask(sim: &Simulation, name: &str, pods: usize, parameters: Value) {
    let request = provisioning_request(name, &[(name, pods)]).with("spec.parameters", parameters);
    sim.apply([pod_template(name, &workers(name, pods)), request]);
}

/// Only Tenon's giving back, and not consolidation, can remove its nodes.
fn lasting_pool(sizes: &[&str]) -> Value {
    pool("default", sizes).with("spec.disruption.consolidateAfter", json!("Never"))
}

fn capacity_for(size: &str, count: u32) -> Azure {
    Azure::LimitCapacity { size: size.into(), count }
}

#[test]
fn nothing_is_bought_for_a_request_that_quota_or_a_limit_cannot_hold_whole() {
    script(&[GATE], |sim| {
        sim.begin(Fault::Quota(14));
        sim.apply([lasting_pool(&[SMALL]).with("spec.limits", json!({"cpu": "14"}))]);
        ask(sim, "train", 8, json!({}));
        // Pods that come before their request has room buy nothing either.
        sim.apply([consuming(workers("train", 8), "train")]);
        let cause = || sim.wait_for_condition(ProvisioningRequest, "train", NO_ROOM);
        sim.wait(2 * MINUTE);
        sim.patch(NodePool, "default", json!({"spec": {"limits": null}}));
        sim.wait_until("quota to be the cause", || names(message(&cause()), "cores"));
        sim.patch(NodePool, "default", json!({"spec": {"limits": {"cpu": "14"}}}));
        sim.heal();
        sim.wait_until("the limit to be the cause", || message(&cause()).contains("limit"));
        assert_eq!(sim.vms_bought(), 0);

        sim.patch(NodePool, "default", json!({"spec": {"limits": {"cpu": "16"}}}));
        sim.wait_for_pods("train", 8);
        assert_eq!(sim.vms_bought(), 8);
    });
}

#[test]
fn seven_nodes_of_eight_are_given_back_and_the_request_backs_off() {
    script(&[GATE], |sim| {
        sim.inject(capacity_for(SMALL, 7));
        sim.apply([lasting_pool(&[SMALL])]);
        ask(sim, "train", 8, json!({}));
        let cause = sim.wait_for_condition(ProvisioningRequest, "train", NO_ROOM);
        assert!(names(message(&cause), "AllocationFailed"), "{cause}");
        sim.wait(Duration::from_secs(55));
        assert!(sim.vms_bought() >= 7);
        assert_eq!(sim.resources().vms.len(), 0);

        sim.wait(60 * MINUTE);
        let attempts = sim.get(ProvisioningRequest, "train").unwrap().json["status"]["provisioningClassDetails"]["attempt"].clone();
        assert!(attempts.as_str().unwrap().parse::<u32>().unwrap() <= 9, "{attempts}");
        sim.inject(Azure::ResetAllocation);
        sim.wait(30 * MINUTE);
        sim.wait_for_condition(ProvisioningRequest, "train", PROVISIONED);
    });
}

#[test]
fn another_offering_makes_up_for_the_one_that_ran_out() {
    script(&[GATE], |sim| {
        sim.inject(capacity_for(SMALL, 5));
        sim.apply([lasting_pool(&[SMALL, OTHER_SMALL]), queued(workers("train", 8), json!({}))]);
        sim.wait_for_pods("train", 8);
        sim.wait_for_claims(8);
        assert_eq!(sim.events(&event("CapacityIsNotFound")), []);
    });
}

#[test]
fn booked_room_is_kept_from_other_pods_and_from_consolidation() {
    script(&[GATE], |sim| {
        sim.apply([
            pool("default", &[SMALL]).with("spec.limits", json!({"cpu": "16"})),
            daemon_set("logs", "50m", "64Mi"),
        ]);
        ask(sim, "train", 8, json!({}));
        sim.wait_for_condition(ProvisioningRequest, "train", PROVISIONED);
        let claims = sim.all(NodeClaim);
        assert!(claims.len() == 8 && claims.iter().all(|claim| claim.true_since("Initialized").is_some()));

        sim.apply([deployment("rival", 8, "1500m", "128Mi")]);
        sim.wait(8 * MINUTE);
        sim.apply([consuming(workers("train", 8), "train")]);
        sim.wait_for_pods("train", 8);
        sim.wait_for_pods("logs", 8);
        sim.wait_for_condition(ProvisioningRequest, "train", ("BookingExpired", "True", "PodsAreBound"));
        assert!(sim.pods("rival").iter().all(|pod| pod.node_name().is_none()));
        assert_eq!(name_set(&sim.all(NodeClaim)), name_set(&claims));
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_booking_whose_pods_never_come_expires() {
    script(&[GATE], |sim| {
        sim.apply([pool("default", &[SMALL])]);
        ask(sim, "train", 3, json!({}));
        sim.wait_for_condition(
            ProvisioningRequest,
            "train",
            ("BookingExpired", "True", "CapacityReservationTimeExpired"),
        );
        sim.wait_until_empty();
        assert_eq!(sim.vms_bought(), 3);
    });
}

#[test]
fn small_pods_do_not_take_the_room_of_large_ones() {
    script(&[GATE], |sim| {
        let (large, small) = (job("large", 3, "3", 3600), job("small", 4, "1500m", 3600));
        let request = provisioning_request("train", &[("large", 3), ("small", 4)]);
        sim.apply([
            lasting_pool(&[LARGE]),
            pod_template("large", &large),
            pod_template("small", &small),
            request,
        ]);
        sim.wait_for_condition(ProvisioningRequest, "train", PROVISIONED);
        sim.apply([consuming(small, "train")]);
        sim.wait_for_pods("small", 4);
        sim.apply([consuming(large, "train")]);
        sim.wait_for_pods("large", 3);
        assert_eq!(sim.vms_bought(), 5);
    });
}

#[test]
fn two_requests_never_each_hold_half() {
    for shortage in [Azure::SetQuota { name: "cores".into(), limit: 16 }, capacity_for(SMALL, 8)] {
        script(&[GATE], |sim| {
            sim.inject(shortage);
            sim.apply([pool("default", &[SMALL])]);
            sim.apply(["first", "second"].map(|name| queued(job(name, 6, "1500m", 300), json!({}))));
            sim.wait_for_pods("first", 6);
            let failed = |name| sim.events(&event("CapacityIsNotFound").on(ProvisioningRequest, name));
            assert_eq!(failed("first-1"), []);
            sim.wait_for_pods("second", 6);
        });
    }
}

#[test]
fn a_request_for_one_zone_moves_whole_to_a_zone_that_has_room() {
    script(&[GATE], |sim| {
        sim.begin(Fault::DeadZone(1));
        sim.apply([lasting_pool(&[SMALL]), queued(workers("train", 4), json!({"singleZone": "true"}))]);
        sim.wait_for_pods("train", 4);
        let zones: BTreeSet<_> =
            sim.wait_for_claims(4).iter().map(|claim| claim.label(ZONE).map(str::to_owned)).collect();
        assert_eq!(zones.len(), 1);
    });
}

#[test]
fn a_check_of_capacity_books_running_nodes_and_buys_none() {
    script(&[GATE], |sim| {
        sim.apply([lasting_pool(&[SMALL]), apart(deployment("web", 2, "100m", "128Mi"))]);
        sim.wait_for_pods("web", 2);
        sim.wait(2 * MINUTE);
        let check = |name: &str| {
            let request = provisioning_request(name, &[("worker", 2)])
                .with("spec.parameters", json!({"noRetry": "true"}));
            request.with("spec.provisioningClassName", json!("check-capacity.autoscaling.x-k8s.io"))
        };
        sim.apply([pod_template("worker", &workers("worker", 2)), check("first")]);
        sim.wait_for_condition(ProvisioningRequest, "first", ("Provisioned", "True", "CapacityIsFound"));
        sim.apply([check("second")]);
        sim.wait_for_condition(ProvisioningRequest, "second", ("Failed", "True", "CapacityIsNotFound"));
        assert_eq!(sim.vms_bought(), 2);
    });
}

#[test]
fn a_request_that_is_deleted_while_its_nodes_start_leaves_none() {
    script(&[GATE], |sim| {
        sim.apply([lasting_pool(&[SMALL])]);
        ask(sim, "train", 4, json!({}));
        sim.wait_until("the VMs", || sim.vms_bought() == 4);
        sim.delete(ProvisioningRequest, "train");
        sim.wait_until_empty();
    });
}

#[test]
fn requests_are_left_alone_without_the_gate_and_turning_it_off_frees_booked_nodes() {
    script(&[], |sim| {
        sim.apply([pool("default", &[SMALL])]);
        ask(sim, "train", 2, json!({}));
        sim.wait(5 * MINUTE);
        assert!(
            sim.get(ProvisioningRequest, "train").unwrap().json["status"].is_null() && sim.vms_bought() == 0
        );
        sim.start_controller(&[GATE]);
        sim.wait_for_condition(ProvisioningRequest, "train", PROVISIONED);
        sim.start_controller(&[]);
        sim.wait_until_empty();
    });
}

#[test]
fn an_invalid_request_fails_with_its_cause() {
    script(&[GATE], |sim| {
        sim.apply([pool("default", &[SMALL])]);
        for (name, pods, parameters, cause) in [
            ("huge", 2_000_000_000, json!({}), "spec.podSets"),
            ("typo", 1, json!({"singleZone": "yes"}), "singleZone"),
        ] {
            ask(sim, name, pods, parameters);
            let failure =
                sim.wait_for_condition(ProvisioningRequest, name, ("Failed", "True", "InvalidRequest"));
            assert!(names(message(&failure), cause), "{failure}");
        }
        assert_eq!(sim.vms_bought(), 0);
    });
}

/// Once with room for all, and once with capacity for all but one.
#[test]
fn a_crash_at_any_write_leaks_nothing() {
    for (capacity, takes_effect) in [(3, false), (3, true), (2, false), (2, true)] {
        let crashes_at = |after| {
            tenon_sim::script(setup(&[GATE]), move |sim| {
                sim.inject(capacity_for(SMALL, capacity));
                sim.apply([lasting_pool(&[SMALL])]);
                sim.wait(MINUTE);
                sim.act(Action::CrashAtWrite { after, takes_effect });
                ask(sim, "train", 3, json!({"noRetry": "true"}));
                if capacity == 3 {
                    sim.wait_for_condition(ProvisioningRequest, "train", PROVISIONED);
                    sim.apply([consuming(workers("train", 3), "train")]);
                    sim.wait_for_pods("train", 3);
                } else {
                    sim.wait_for_condition(
                        ProvisioningRequest,
                        "train",
                        ("Failed", "True", "CapacityIsNotFound"),
                    );
                }
                sim.settle(MINUTE);
                assert_eq!(sim.resources().vms.len(), if capacity == 3 { 3 } else { 0 }, "write {after}");
                sim.has_reached("the leader crashed at a write")
            })
        };
        let writes = (0..).take_while(|after| crashes_at(*after)).count();
        assert!(writes > 20, "only {writes} writes");
    }
}

#[test]
fn a_request_that_is_deleted_with_only_some_nodes_ready_leaves_none() {
    script(&[GATE], |sim| {
        sim.apply([lasting_pool(&[SMALL])]);
        ask(sim, "train", 8, json!({}));
        let ready = || sim.all(NodeClaim).iter().filter(|it| it.true_since("Initialized").is_some()).count();
        sim.wait_until("some of the nodes", || (1..8).contains(&ready()));
        sim.delete(ProvisioningRequest, "train");
        sim.wait_until_empty();
    });
}

#[test]
fn the_oldest_request_gets_the_room_that_comes_free() {
    for seconds in [1, 4, 7] {
        script(&[GATE], move |sim| {
            sim.apply([lasting_pool(&[SMALL]).with("spec.limits", json!({"cpu": "2"}))]);
            for name in ["older", "newer"] {
                ask(sim, name, 2, json!({}));
                sim.wait_for_condition(ProvisioningRequest, name, NO_ROOM);
                sim.wait(Duration::from_secs(5));
            }
            sim.wait(Duration::from_secs(seconds));
            sim.patch(NodePool, "default", json!({"spec": {"limits": {"cpu": "4"}}}));
            sim.wait_for_condition(ProvisioningRequest, "older", PROVISIONED);
            assert!(sim.get(ProvisioningRequest, "newer").unwrap().true_since("Provisioned").is_none());
        });
    }
}

#[test]
fn other_pods_get_nodes_while_requests_may_not_be_read() {
    script(&[], |sim| {
        sim.begin(Fault::WatchFails(ProvisioningRequest));
        sim.start_controller(&[GATE]);
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
        sim.wait_for_pods("web", 1);
    });
}

#[test]
fn a_booking_ends_although_its_pods_were_gone_at_once() {
    script(&[GATE], |sim| {
        sim.apply([lasting_pool(&[SMALL])]);
        ask(sim, "train", 3, json!({}));
        sim.wait_for_condition(ProvisioningRequest, "train", PROVISIONED);
        sim.apply([consuming(job("train", 3, "1500m", 0), "train")]);
        sim.wait_for_condition(ProvisioningRequest, "train", ("BookingExpired", "True", "PodsAreBound"));
    });
}

#[test]
fn a_request_for_one_zone_names_the_shortage_while_every_zone_is_avoided() {
    script(&[GATE], |sim| {
        sim.inject(capacity_for(SMALL, 3));
        sim.apply([lasting_pool(&[SMALL])]);
        ask(sim, "train", 4, json!({"singleZone": "true"}));
        sim.wait(5 * MINUTE);
        let cause = sim.wait_for_condition(ProvisioningRequest, "train", NO_ROOM);
        assert!(names(message(&cause), "AllocationFailed"), "{cause}");
    });
}

#[test]
fn no_pod_is_sent_to_a_booked_node_that_is_leaving() {
    script(&[GATE], |sim| {
        sim.apply([lasting_pool(&[SMALL])]);
        ask(sim, "train", 3, json!({}));
        sim.wait_until("the VMs", || sim.vms_bought() == 3);
        let lost = sim.all(NodeClaim)[0].name.clone();
        let hold = |finalizers| sim.patch(NodeClaim, &lost, json!({"metadata": {"finalizers": finalizers}}));
        hold(json!(["karpenter.sh/termination", "example.com/hold"]));
        sim.delete(NodeClaim, &lost);
        sim.wait_for_condition(ProvisioningRequest, "train", PROVISIONED);
        sim.apply([consuming(workers("train", 3), "train")]);
        sim.wait_for_condition(ProvisioningRequest, "train", ("BookingExpired", "True", "PodsAreBound"));
        hold(json!([]));
    });
}
