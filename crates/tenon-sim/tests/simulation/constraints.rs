//! Pods that depend on a neighbour, a disk's type or admission run, and still run after a rollout.

use tenon_sim::scenario::constraints::add_sizes_without_premium_storage;

use crate::support::*;

fn roll(sim: &Simulation) {
    let old = name_set(&sim.all(NodeClaim));
    sim.patch(NodePool, "default", relabel("next"));
    sim.wait_until("new nodes only", || name_set(&sim.all(NodeClaim)).is_disjoint(&old));
}

#[test]
fn pairs_that_share_a_host_start_and_roll_together() {
    script(&[], |sim| {
        sim.apply([with_budget(pool("default", &[LARGE]), "1")]);
        for name in ["a", "b", "c"] {
            let cache = format!("cache-{name}");
            sim.apply([deployment(&cache, 1, "1", "1Gi"), beside(deployment(name, 1, "1", "1Gi"), &cache)]);
        }
        let all_run = || ["a", "b", "c"].iter().for_each(|name| _ = sim.wait_for_pods(name, 1));
        all_run();
        roll(sim);
        all_run();
    });
}

#[test]
fn a_pod_that_needs_a_daemon_gets_one_node_whether_or_not_the_daemon_tolerates_taints() {
    for daemon in [daemon_set("proxy", "100m", "64Mi"), tolerating_all(daemon_set("proxy", "100m", "64Mi"))] {
        script(&[], move |sim| {
            sim.apply([pool("default", &[]), daemon, beside(deployment("web", 2, "500m", "1Gi"), "proxy")]);
            sim.wait_for_pods("web", 2);
            assert_eq!(sim.vms_bought(), 1);
        });
    }
}

#[test]
fn a_daemon_set_has_room_for_what_admission_and_the_nodes_labels_will_give_it() {
    let defaulted = without_requests(daemon_set("agent", "0", "0"));
    let selecting = daemon_set("agent", "1", "64Mi")
        .with_pod("nodeSelector", json!({"beta.kubernetes.io/arch": "amd64"}));
    for daemon in [defaulted, selecting] {
        script(&[], move |sim| {
            sim.apply([
                pool("default", &[SMALL, LARGE]),
                limit_range("1"),
                daemon,
                deployment("web", 1, "1500m", "1Gi"),
            ]);
            sim.wait_for_pods("web", 1);
            sim.wait_for_pods("agent", 1);
            assert_eq!(sim.vms_bought(), 1);
        });
    }
}

#[test]
fn a_premium_disk_never_gets_the_cheaper_size_that_cannot_attach_it() {
    let mut setup = setup(&[]);
    add_sizes_without_premium_storage(&mut setup);
    tenon_sim::script(setup, |sim| {
        sim.apply([
            pool("default", &[]),
            storage_class(PREMIUM_CLASS),
            stateful_set("db", 1, "1", "1Gi", PREMIUM_CLASS),
        ]);
        sim.wait_for_pods("db", 1);
        roll(sim);
        sim.wait_for_pods("db", 1);
        sim.settle(5 * MINUTE);
        assert_eq!(sim.vms_bought(), 2);
    });
}

#[test]
fn a_pool_at_its_limit_serves_the_higher_priority_and_still_rolls() {
    script(&[], |sim| {
        let vital = deployment("vital", 1, "1200m", "1Gi").with_pod("priority", json!(1000));
        sim.apply([
            pool("default", &[SMALL]).with("spec.limits.cpu", json!("2")),
            deployment("filler", 1, "1800m", "1Gi"),
            vital,
        ]);
        sim.wait_for_pods("vital", 1);
        roll(sim);
        sim.wait_for_pods("vital", 1);
        assert!(!sim.has_reached("a pod was preempted"));
    });
}

#[test]
fn a_bare_zone_number_shows_in_the_pools_conditions_until_it_is_put_right() {
    script(&[], |sim| {
        let in_zone = |zone| {
            pool("default", &[]).with("spec.template.spec.requirements", json!([requirement(ZONE, &[zone])]))
        };
        sim.apply([in_zone("1")]);
        let condition =
            sim.wait_for_condition(NodePool, "default", ("RequirementsRecognized", "False", "NotOnOffer"));
        assert!(names(message(&condition), "eastus-1"), "{condition}");
        sim.apply([in_zone("eastus-1")]);
        sim.wait_until("no warning", || {
            sim.get(NodePool, "default").unwrap().true_since("RequirementsRecognized").is_some()
        });
    });
}
