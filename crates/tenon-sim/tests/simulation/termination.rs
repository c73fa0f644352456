//! Removing nodes: by hand, by age, and past whatever holds their pods and volumes.

use tenon_sim::scenario::all_sizes;

use crate::support::*;

/// Only what the script deletes is removed.
fn frozen_pool(name: &str, size: &str) -> Value {
    with_budget(pool(name, &[size]), "0")
}

#[test]
fn a_deleted_node_drains_in_tiers_under_budgets_and_a_deleted_pool_takes_its_nodes() {
    script(&[], |sim| {
        let (agent, web) = (daemon_set("agent", "10m", "10Mi"), deployment("web", 1, "100m", "64Mi"));
        sim.apply([frozen_pool("default", SMALL), agent, web, disruption_budget("web", 0)]);
        let [web, agent] = ["web", "agent"].map(|app| sim.wait_for_pods(app, 1).remove(0));
        let node = node_of(&web);

        sim.delete(Node, node);
        sim.wait_for_event(warning("FailedDraining").on(Node, node).naming("web").naming(&web.name));
        sim.wait(2 * MINUTE);
        let draining = sim.get(Node, node).unwrap();
        assert_eq!(
            draining.label("node.kubernetes.io/exclude-from-external-load-balancers"),
            Some("karpenter")
        );
        assert!(draining.has_taint(DISRUPTED));
        for pod in [&web, &agent] {
            assert!(
                sim.get(Pod, &pod.name).is_some_and(|it| it.is_ready && it.deleted_at.is_none()),
                "{}",
                pod.name
            );
        }

        sim.apply([disruption_budget("web", 1)]);
        sim.wait_until_gone(Node, node);
        sim.wait_for_pods("web", 1);
        sim.wait_for_claims(1);
        assert_eq!(sim.vms_bought(), 2);

        sim.delete(NodePool, "default");
        sim.wait_until_empty();
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_node_whose_finalizer_was_removed_is_still_drained_under_its_budget() {
    script(&[], |sim| {
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi"), disruption_budget("web", 0)]);
        let (web, claim) = (sim.wait_for_pods("web", 1).remove(0), sim.wait_for_claims(1).remove(0));
        sim.patch(Node, node_of(&claim), json!({"metadata": {"finalizers": null}}));
        sim.delete(NodeClaim, &claim.name);
        sim.wait_for_event(warning("FailedDraining").on(Node, node_of(&claim)).naming("web"));
        sim.wait(5 * MINUTE);
        assert_eq!(sim.wait_for_pods("web", 1)[0].uid(), web.uid());
    });
}

#[test]
fn expiry_waits_for_a_protected_job_unless_a_grace_period_says_otherwise() {
    script(&[], |sim| {
        let expiring = |name| frozen_pool(name, SMALL).with("spec.template.spec.expireAfter", json!("5m"));
        sim.apply([
            expiring("patient"),
            expiring("strict").with("spec.template.spec.terminationGracePeriod", json!("2m")),
            protected(in_pool(job("job", 1, "100m", 900), "patient")),
            protected(in_pool(deployment("stubborn", 1, "100m", "64Mi"), "strict")),
            disruption_budget("stubborn", 0),
        ]);
        let [worker, stubborn] = ["job", "stubborn"].map(|app| sim.wait_for_pods(app, 1).remove(0));

        sim.wait_for_event(normal("Disrupted").on(Pod, &stubborn.name));
        sim.wait_until_gone(Node, node_of(&stubborn));
        let held = warning("FailedDraining").on(Node, node_of(&worker)).naming(&worker.name);
        sim.wait_for_event(held.naming(DO_NOT_DISRUPT));
        sim.wait_until_gone(Node, node_of(&worker));
        assert!(sim.has_reached("a Job finished"));
        assert!(!removals(sim).iter().any(|path| path.contains(&worker.name)));
    });
}

#[test]
fn a_stateful_set_moves_with_slow_and_with_stuck_detachment() {
    script(&[], |sim| {
        let database = stateful_set("db", 1, "100m", "64Mi", DISK_CLASS);
        sim.apply([storage_class(DISK_CLASS), frozen_pool("default", SMALL), database]);
        sim.wait_for_pods("db", 1);

        for is_stuck in [false, true] {
            let old = sim.wait_for_claims(1).remove(0);
            let mut outcome = normal("VolumesDetached").naming("True");
            if is_stuck {
                sim.begin(Fault::DetachStuck);
                outcome = warning("VolumesDetached").naming("DetachTimeoutElapsed");
            }
            sim.delete(NodeClaim, &old.name);
            sim.wait_for_event(normal("AwaitingVolumeDetachment").on(Node, node_of(&old)));
            sim.wait_for_event(outcome.on(NodeClaim, &old.name));
            sim.wait_until_gone(Node, node_of(&old));

            let pod = sim.wait_for_pods("db", 1).remove(0);
            assert_eq!(sim.wait_for_claims(1)[0].label(ZONE), old.label(ZONE));
            assert!(
                sim.all(VolumeAttachment).iter().any(|attachment| attachment.node_name() == pod.node_name())
            );
        }
        assert_eq!(sim.vms_bought(), 3);
    });
}

#[test]
fn a_node_that_never_advertises_its_gpu_is_replaced_at_a_slowing_pace() {
    const GPU: &str = "nvidia.com/gpu";
    const SIZE: &str = "Standard_NC4as_T4_v3";
    let mut setup = setup(&["--initialization-timeout=1m", "--launch-backoff=1m"]);
    setup.sizes.extend(all_sizes().into_iter().filter(|size| size.name == SIZE));
    tenon_sim::script(setup, |sim| {
        sim.apply([frozen_pool("default", SIZE), needing(deployment("train", 1, "0", "0"), GPU)]);
        sim.wait_for_event(warning("InitializationFailed").naming(GPU));
        sim.wait_for_event(warning("FailedScheduling").on(Pod, &sim.pods("train")[0].name).naming("default"));
        sim.wait_until("a fourth purchase", || sim.vms_bought() == 4);
        let times: Vec<_> =
            sim.writes().iter().filter(|write| write.bought_vm()).map(|write| write.time).collect();
        let gaps: Vec<_> = times.windows(2).map(|pair| pair[1].duration_since(pair[0]).as_secs()).collect();
        assert!(gaps[2] > gaps[0] + 60, "seconds between purchases: {gaps:?}");

        let node =
            sim.wait_for("its node", || sim.all(Node).into_iter().find(|node| node.created_at() > times[3]));
        advertise(sim, &node.name, GPU, "1");
        sim.wait_for_pods("train", 1);
        sim.wait_until("the failed VMs to go", || sim.resources().vms.len() == 1);
        assert_eq!(sim.vms_bought(), 4);
    });
}
