//! Pending pods get nodes, and only the pods that should.

use std::collections::BTreeSet;

use tenon_sandbox::Chaos;

use crate::support::*;

#[test]
fn a_failed_bootstrap_deletes_the_vm_at_once_and_repeats_back_off() {
    script(&["--launch-backoff=30s"], |sim| {
        // The auditor does not know of the failures, which make the pod wait.
        sim.waive_promise(5);
        sim.waive_promise(8);
        let began = now();
        sim.inject(Azure::FailCse { count: 3 });
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
        // 50 is the script's exit code.
        sim.wait_for_event(warning("BootstrapFailed").naming("50"));
        sim.wait_for_event(warning("FailedScheduling").on(Pod, &sim.pods("web")[0].name).naming("default"));
        sim.wait_for_event(
            warning("NodeRegistrationHealthy").on(NodePool, "default").naming("BootstrapFailed"),
        );
        sim.wait_for_pods("web", 1);
        assert!(now() < began + 15 * MINUTE, "a claim waited for --registration-timeout");
        let claim = sim.wait_for_claims(1).remove(0);
        sim.wait_until("the failed VMs to go", || {
            (sim.resources().vms.len(), sim.resources().nics.len()) == (1, 1)
        });
        assert_eq!(sim.vms_bought(), 4);

        // A restart reads every VM's state afresh.
        sim.inject(Azure::FailVmUpdate { vm: sim.resources().vms[0].name.clone() });
        sim.start_controller(&[]);
        sim.scale("web", 2);
        sim.wait(10 * MINUTE);
        assert!(sim.wait_for_claims(2).iter().any(|kept| kept.uid() == claim.uid()));
    });
}

#[test]
fn a_deadline_counts_from_the_start_of_its_step_and_not_the_wait_before_it() {
    const FLAGS: &[&str] = &["--launch-timeout=3m", "--registration-timeout=2m"];
    script(FLAGS, |sim| {
        let pool = pool("default", &[SMALL]);
        sim.apply([pool.clone()]);
        sim.wait(MINUTE);
        sim.inject(Azure::BootDelay { delay: 60 * MINUTE, jitter: Duration::ZERO });
        sim.stop_controller();
        sim.apply([claim_in(&pool, "waited")]);
        sim.wait(4 * MINUTE);
        sim.start_controller(FLAGS);
        sim.wait_for_event(warning("RegistrationFailed").on(NodeClaim, "waited").naming("2m"));
        let launch = sim.azure_requests().into_iter().find(|request| request.is_vm_put()).unwrap();
        assert!(now() > launch.time + 2 * MINUTE, "given up at {} after {launch:?}", now());
        sim.wait_until_empty();

        sim.inject(Azure::ArmChaos(Chaos { error: 1.0, ..Chaos::default() }));
        sim.apply([claim_in(&pool, "refused")]);
        sim.wait_for_event(warning("LaunchFailed").on(NodeClaim, "refused").naming("3m"));
        sim.inject(Azure::ArmChaos(Chaos::default()));
        sim.wait_until_empty();
        assert_eq!(sim.vms_bought(), 1);
    });
}

#[test]
fn foreign_nodes_are_capacity_and_are_never_changed() {
    script(&[], |sim| {
        let group =
            "azure:///subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox";
        let member =
            format!("{group}/providers/Microsoft.Compute/virtualMachineScaleSets/system/virtualMachines/0");
        let foreign =
            [("on-premises", ""), ("kind", "kind://docker/a/b"), ("odd", "azure://odd"), ("member", &member)];
        sim.apply(foreign.map(|(name, id)| ready_foreign_node(name, id, "1")));
        sim.apply([deployment("web", 4, "1", "1Gi")]);
        sim.wait_for_pods("web", 4);
        sim.start_controller(&[]);

        sim.apply([pool("default", &[SMALL])]);
        sim.scale("web", 5);
        sim.wait_for_pods("web", 5);
        sim.scale("web", 0);
        sim.wait(15 * MINUTE);

        assert_eq!((sim.vms_bought(), sim.all(Node).len(), sim.resources().is_empty()), (1, 4, true));
        let writes = sim.writes();
        let touched: BTreeSet<_> = writes
            .iter()
            .filter_map(|write| write.path.strip_prefix("/api/v1/nodes/")?.split('/').next())
            .collect();
        assert!(touched.len() == 1 && foreign.iter().all(|(name, _)| !touched.contains(name)), "{touched:?}");
        assert_no_errors_logged(sim);
    });
}

#[test]
fn only_pods_that_the_scheduler_refused_and_that_have_no_room_buy_nodes() {
    script(&[], |sim| {
        let elsewhere = |name| deployment(name, 1, "1", "1Gi").with_pod("schedulerName", json!("absent"));
        let gated = deployment("gated", 1, "1500m", "1Gi")
            .with_pod("schedulingGates", json!([{"name": "example.com/wait"}]));
        let roomy = ready_foreign_node("roomy", "", "1");
        sim.apply([pool("default", &[SMALL]), roomy, gated, elsewhere("untried"), elsewhere("stale")]);
        sim.wait(MINUTE);
        let [gated, stale] = ["gated", "stale"].map(|app| sim.pods(app).remove(0));
        for (pod, reason) in [(&gated, "SchedulingGated"), (&stale, "Unschedulable")] {
            let condition = json!({"type": "PodScheduled", "status": "False", "reason": reason});
            sim.patch(Pod, &pod.name, json!({"status": {"conditions": [condition]}}));
        }
        sim.wait_for_event(normal("Nominated").on(Pod, &stale.name).naming("roomy"));

        // The pass that buys for this pod has seen all the others.
        sim.apply([deployment("refused", 1, "1500m", "1Gi")]);
        sim.wait_for_pods("refused", 1);
        assert_eq!((sim.all(NodeClaim).len(), sim.vms_bought()), (1, 1));
    });
}

#[test]
fn slow_boots_and_a_controller_kill_buy_no_extra_vm() {
    tenon_sim::script(Setup { boot_delay: 3 * MINUTE, ..setup(&[]) }, |sim| {
        let apps = [("big", 5, "3100m"), ("medium", 7, "1700m"), ("small", 11, "450m")];
        sim.apply(apps.map(|(name, replicas, cpu)| deployment(name, replicas, cpu, "1Gi")));
        sim.wait(MINUTE);
        sim.apply([pool("default", &[LARGE, "Standard_D8as_v5"])]);
        let pods_of = |claim: &Object| claim.record(PLAN)["pods"].as_array().cloned().unwrap_or_default();
        let planned = sim.wait_for("every pod to have a launched claim", || {
            let claims = sim.all(NodeClaim);
            let launched = claims.iter().filter(|claim| claim.true_since("Launched").is_some());
            (launched.map(|claim| pods_of(claim).len()).sum::<usize>() == 23).then_some(claims)
        });
        sim.act(Action::Crash);

        for pod in apps.into_iter().flat_map(|(name, replicas, _)| sim.wait_for_pods(name, replicas)) {
            let claim = planned.iter().find(|claim| pods_of(claim).contains(&json!(pod.uid()))).unwrap();
            // It need not run there: the scheduler may find it spare room on a node that opened sooner.
            let reserved = pod.list("/spec/tolerations").iter().filter(|it| it["key"] == RESERVED);
            assert_eq!(reserved.map(|it| &it["value"]).collect::<Vec<_>>(), [claim.uid()], "{}", pod.name);
        }
        assert_eq!(sim.vms_bought(), planned.len());
        sim.wait_until("the reservations to end", || {
            !sim.all(Node).iter().any(|node| node.has_taint(RESERVED))
        });
    });
}

#[test]
fn registration_does_not_put_back_a_startup_taint_that_was_removed() {
    const TAINT: &str = "example.com/agent-not-ready";
    // The node's agent is done before the controller hears of the node.
    tenon_sim::script(Setup { node_startup: Duration::ZERO, ..setup(&[]) }, |sim| {
        sim.begin(Fault::WatchLags(Node, Duration::from_secs(5)));
        let states = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
        let seen = states.clone();
        sim.observe(move |objects| {
            let nodes = objects.all(Node).filter(|node| node.label(POOL) == Some("default"));
            let mut seen = seen.lock();
            seen.extend(
                nodes.map(|node| (node.has_taint(TAINT), node.has_taint("karpenter.sh/unregistered"))),
            );
            seen.dedup();
        });
        let taints = json!([{"key": TAINT, "effect": "NoSchedule"}]);
        sim.apply([
            pool("default", &[SMALL]).with("spec.template.spec.startupTaints", taints),
            deployment("web", 1, "1", "1Gi"),
        ]);
        sim.wait_for_pods("web", 1);
        assert_eq!(*states.lock(), [(true, true), (false, true), (false, false)]);
    });
}

#[test]
fn roles_that_do_not_allow_reading_csi_drivers_stop_neither_launches_nor_removals() {
    script(&[], |sim| {
        sim.begin(Fault::WatchFails(CSIDriver));
        sim.start_controller(&[]);
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
        sim.wait_for_pods("web", 1);
        sim.scale("web", 0);
        sim.wait_until_empty();
    });
}

#[test]
fn a_node_is_bought_for_a_pod_only_if_its_kubelet_will_declare_the_pods_feature() {
    for (version, bought) in [("v1.35.0", 0), ("v1.36.0", 1)] {
        tenon_sim::script(Setup { kubernetes_version: version.into(), ..setup(&[]) }, move |sim| {
            sim.apply([pool("default", &[SMALL]), restarting_together(deployment("web", 1, "1", "1Gi"))]);
            sim.wait(MINUTE);
            sim.settle(MINUTE);
            let running = sim.pods("web").iter().filter(|pod| pod.is_ready).count();
            assert_eq!((sim.vms_bought(), running), (bought, bought), "{version}");
        });
    }
}

#[test]
fn a_gt_toleration_chooses_the_pool_whose_taint_is_greater() {
    script(&[], |sim| {
        let rated = |name, sla: &str| {
            let taint = json!({"key": "sla", "value": sla, "effect": "NoSchedule"});
            pool(name, &[SMALL]).with("spec.template.spec.taints", json!([taint]))
        };
        let tolerations = json!([{"key": "sla", "operator": "Gt", "value": "900"}]);
        let web = deployment("web", 1, "1", "1Gi").with_pod("tolerations", tolerations);
        sim.apply([rated("equal", "900").with("spec.weight", json!(9)), rated("greater", "950"), web]);
        sim.wait_for_pods("web", 1);
        assert_eq!((claims_of(sim, "greater").len(), sim.vms_bought()), (1, 1));
    });
}

#[test]
fn a_cilium_taint_that_the_pool_does_not_declare_buys_no_second_node() {
    const CILIUM: &str = "node.cilium.io/agent-not-ready";
    tenon_sim::script(Setup { node_startup: MINUTE, ..setup(&[]) }, |sim| {
        // The auditor does not know what the pod waits for.
        sim.waive_promise(5);
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
        let node = sim.wait_for("a Node", || sim.all(Node).pop());
        assert!(!node.is_ready);
        let mut taints = node.list("/spec/taints").to_vec();
        taints.push(json!({"key": CILIUM, "effect": "NoSchedule"}));
        sim.patch(Node, &node.name, json!({"spec": {"taints": taints}}));
        sim.wait(4 * MINUTE);

        let mut taints = sim.get(Node, &node.name).expect("the node is kept").list("/spec/taints").to_vec();
        taints.retain(|taint| taint["key"] != CILIUM);
        sim.patch(Node, &node.name, json!({"spec": {"taints": taints}}));
        sim.wait_for_pods("web", 1);
        assert_eq!(sim.vms_bought(), 1);
    });
}
