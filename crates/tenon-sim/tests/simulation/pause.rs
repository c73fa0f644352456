//! The emergency stop.

use tenon_sandbox::ResourceKind;

use crate::support::*;

#[track_caller]
fn pause(sim: &Simulation, pause: Pause) {
    let announcements = || sim.events(&warning("Paused").on(NodePool, "default")).len();
    let earlier = announcements();
    sim.act(Action::Pause(pause));
    sim.wait_until("the pause to be announced", || announcements() > earlier);
}

/// A VM with this cluster's tags and no claim.
fn create_orphan(sim: &Simulation) {
    let cluster = sim.get(Namespace, "kube-system").unwrap().uid().to_owned();
    let tags = vec![("tenon.dev_cluster".into(), cluster), ("tenon.dev_nodeclaim".into(), "orphan".into())];
    sim.inject(Azure::CreateResource {
        kind: ResourceKind::Vm,
        name: "tenon-orphan".into(),
        tags,
        age: 60 * MINUTE,
    });
}

#[test]
fn a_pause_stops_a_rollout_and_all_other_removals_across_a_kill() {
    const FLAGS: &[&str] = &["--feature-gates=NodeRepair=true"];
    script(FLAGS, |sim| {
        // The auditor knows of no sickness but NotReady. What a pause forbids is asserted here.
        sim.waive_promise(3);
        let slow = with_budget(pool("default", &[SMALL]), "1")
            .with("spec.template.spec.terminationGracePeriod", json!("1h"));
        sim.apply([slow, deployment("web", 2, "1200m", "1Gi"), disruption_budget("web", 1)]);
        let (pods, old) = (sim.wait_for_pods("web", 2), sim.wait_for_claims(2));
        let witness = Witness::of(sim, "web");
        let protect = |value: Value| {
            let patch = json!({"metadata": {"annotations": {DO_NOT_DISRUPT: value}}});
            pods.iter().for_each(|pod| sim.patch(Pod, &pod.name, patch.clone()));
        };

        // The annotation keeps the first drain open until the pause is in force.
        protect(json!("true"));
        sim.patch(NodePool, "default", relabel("a"));
        sim.wait_for_event(warning("FailedDraining").naming(DO_NOT_DISRUPT));
        pause(sim, Pause::Disruption);
        let before = removals(sim);
        protect(Value::Null);
        create_orphan(sim);
        let lone =
            |name| lone_claim(name).with("spec.taints", json!([{"key": "lone", "effect": "NoSchedule"}]));
        sim.apply([lone("expired").with("spec.expireAfter", json!("3m")), lone("sick")]);
        let sick =
            sim.wait_for("a launch while paused", || sim.get(NodeClaim, "sick").filter(|it| it.is_ready));
        report(sim, node_of(&sick), "kubernetes.azure.com/NodeHealthy", "False");

        pause(sim, Pause::All);
        let bought = sim.vms_bought();
        sim.apply([lone("late")]);
        sim.start_controller(FLAGS);
        sim.wait(15 * MINUTE);
        assert_eq!(sim.events(&warning("Paused")).len(), 3, "the new process announces the pause again");
        assert_eq!((removals(sim), sim.vms_bought()), (before, bought));

        sim.act(Action::Pause(Pause::Off));
        sim.wait_for_event(normal("Resumed").on(NodePool, "default"));
        for claim in old.iter().map(|claim| claim.name.as_str()).chain(["expired", "sick"]) {
            sim.wait_until_gone(NodeClaim, claim);
        }
        sim.wait_for_pods("web", 2);
        sim.wait_for_claims(3);
        sim.wait_until("the orphan to go", || sim.resources().vms.len() == 3);
        assert_eq!(witness.seen().fewest_ready, Some(1));
    });
}

#[test]
fn a_claim_that_fails_under_a_pause_frees_its_pods_and_waits_for_the_resume() {
    script(&[], |sim| {
        sim.apply([pool("default", &[SMALL])]);
        sim.wait(MINUTE);
        pause(sim, Pause::Disruption);
        sim.inject(Azure::FailCse { count: 1 });
        sim.apply([deployment("web", 1, "1", "1Gi")]);
        sim.wait_for_pods("web", 1);
        assert_eq!(sim.resources().vms.len(), 2);

        sim.act(Action::Pause(Pause::Off));
        sim.wait_for_claims(1);
        assert_eq!(sim.resources().vms.len(), 1);
    });
}
