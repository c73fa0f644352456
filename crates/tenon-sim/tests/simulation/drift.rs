//! Nodes that no longer match their pool say why, and are replaced without harm.

use std::collections::BTreeSet;

use tenon_sandbox::CatalogMode;

use crate::support::*;

/// Nodes leave it only through drift, or when they are empty.
fn drifting_pool(sizes: &[&str], budget: &str) -> Value {
    with_budget(pool("default", sizes), budget)
        .with("spec.disruption.consolidationPolicy", json!("WhenEmpty"))
}

#[track_caller]
fn wait_until_replaced(sim: &Simulation, old: &BTreeSet<String>) {
    sim.wait_until("the old claims to go", || name_set(&sim.all(NodeClaim)).is_disjoint(old));
}

#[track_caller]
fn wait_until_called_off(sim: &Simulation) {
    let is_chosen = |claim: &Object| {
        claim.annotation(DISRUPTION).is_some() || claim.true_since("DisruptionReason").is_some()
    };
    sim.wait_until("every disruption to be called off", || {
        !sim.all(NodeClaim).iter().any(|claim| is_chosen(claim))
            && !sim.all(Node).iter().any(|node| node.has_taint(DISRUPTED))
    });
}

#[track_caller]
fn wait_for_halt(sim: &Simulation, reason: &str) -> Value {
    sim.wait_for_event(warning("RolloutHalted").on(NodePool, "default").naming(reason));
    sim.wait_for_condition(NodePool, "default", ("RolloutHalted", "True", reason))
}

#[test]
fn a_size_that_leaves_the_catalog_is_drift_and_an_outage_is_not() {
    const FLAGS: &[&str] = &["--catalog-refresh=1m"];
    script(FLAGS, |sim| {
        sim.apply([drifting_pool(&[SMALL], "1"), deployment("web", 2, "1", "1Gi")]);
        let pods = sim.wait_for_pods("web", 2);
        let old = name_set(&sim.wait_for_claims(2));
        let witness = Witness::of(sim, "web");

        for mode in [CatalogMode::Empty, CatalogMode::Error, CatalogMode::Partial] {
            sim.begin(Fault::Catalog(mode));
            if mode == CatalogMode::Partial {
                // A new process has no earlier listing to hold a partial one against.
                sim.start_controller(FLAGS);
            }
            sim.wait(6 * MINUTE);
            sim.heal();
        }
        sim.wait(2 * MINUTE);
        assert_eq!(sim.events(&event("Drifted")), []);

        sim.begin(Fault::SizeRetired(SMALL.into()));
        for claim in &old {
            sim.wait_for_condition(NodeClaim, claim, ("Drifted", "True", "InstanceTypeNotFound"));
            sim.wait_for_event(warning("InstanceTypeNotFound").on(NodeClaim, claim).naming(SMALL));
        }
        sim.wait_for_event(warning("DisruptionBlocked").on(Node, node_of(&pods[0])).naming(&pods[0].name));
        assert_eq!((witness.seen().most_disrupted, sim.vms_bought()), (0, 2));

        sim.heal();
        sim.wait_until("the drift to end", || {
            sim.all(NodeClaim).iter().all(|it| it.condition("Drifted").is_none())
        });

        sim.apply([drifting_pool(&[SMALL, OTHER_SMALL], "1")]);
        sim.begin(Fault::SizeRetired(SMALL.into()));
        wait_until_replaced(sim, &old);
        sim.wait_for_pods("web", 2);
        assert!(sim.wait_for_claims(2).iter().all(|claim| claim.label(INSTANCE_TYPE) == Some(OTHER_SMALL)));
        let seen = witness.seen();
        assert_eq!((seen.most_disrupted, seen.fewest_ready, sim.vms_bought()), (1, Some(1), 4));
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_change_says_what_changed_and_reverting_it_calls_the_work_off() {
    const FIELD: &str = "spec.template.metadata.labels.team";
    script(&[], |sim| {
        let original = drifting_pool(&[SMALL], "1").with(FIELD, json!("red"));
        sim.apply([original.clone(), deployment("web", 1, "1", "1Gi")]);
        let pod = sim.wait_for_pods("web", 1).remove(0);
        let old = sim.wait_for_claims(1).remove(0);

        // Nothing removes the startup taint, so the replacement is never ready.
        let taints = json!([{"key": "wait", "effect": "NoSchedule"}]);
        sim.apply([original
            .clone()
            .with(FIELD, json!("blue"))
            .with("spec.template.spec.startupTaints", taints)]);
        let drift = sim.wait_for_condition(NodeClaim, &old.name, ("Drifted", "True", "NodePoolDrifted"));
        assert!([FIELD, "red", "blue"].iter().all(|part| names(message(&drift), part)), "{drift}");
        sim.wait_for_event(
            normal("Drifted").on(NodeClaim, &old.name).naming(FIELD).naming("red").naming("blue"),
        );
        sim.wait_for_event(normal("DisruptionWaitingReadiness").naming(node_of(&old)));

        sim.apply([original]);
        sim.wait_for_event(event("DisruptionCalledOff").on(NodeClaim, &old.name));
        wait_until_called_off(sim);
        sim.wait_until("the drift to end", || {
            sim.get(NodeClaim, &old.name).unwrap().true_since("Drifted").is_none()
        });
        assert_eq!(sim.wait_for_pods("web", 1)[0].uid(), pod.uid());
        assert_eq!(sim.events(&event("RolloutHalted")), []);
    });
}

#[test]
fn a_daemon_set_that_has_outgrown_a_node_gets_a_larger_one() {
    script(&[], |sim| {
        let web = deployment("web", 1, "1500m", "1Gi");
        sim.apply([drifting_pool(&[SMALL, LARGE], "1"), daemon_set("agent", "100m", "64Mi"), web]);
        sim.wait_for_pods("web", 1);
        let (agent, old) = (sim.wait_for_pods("agent", 1).remove(0), sim.wait_for_claims(1).remove(0));

        // The model of a DaemonSet updates a pod only when it is deleted.
        sim.apply([daemon_set("agent", "1", "64Mi")]);
        sim.delete(Pod, &agent.name);
        let drift = normal("Drifted").on(NodeClaim, &old.name).naming("DaemonSetDoesNotFit");
        sim.wait_for_event(drift.naming("default/agent").naming("cpu"));
        sim.wait_until_gone(NodeClaim, &old.name);
        sim.wait_for_pods("web", 1);
        sim.wait_for_pods("agent", 1);
        assert_eq!(sim.wait_for_claims(1)[0].label(INSTANCE_TYPE), Some(LARGE));
    });
}

#[test]
fn a_node_is_replaced_before_it_expires() {
    script(&[], |sim| {
        let brief = drifting_pool(&[SMALL], "1").with("spec.template.spec.expireAfter", json!("30m"));
        sim.apply([brief, deployment("web", 1, "1", "1Gi")]);
        let old = sim.wait_for_claims(1).remove(0);
        sim.wait_for_condition(NodeClaim, &old.name, ("Drifted", "True", "Expiring"));
        sim.wait_for_event(normal("Drifted").on(NodeClaim, &old.name).naming("Expiring"));
        sim.wait_for_event(normal("DisruptionLaunching").naming(node_of(&old)));
        assert!(now() < old.created_at() + 30 * MINUTE);
    });
}

#[test]
fn a_class_moves_to_a_marketplace_image_and_its_own_disk_key_and_then_rests() {
    script(&["--node-class-refresh=10s"], |sim| {
        sim.apply([drifting_pool(&[SMALL], "100%"), deployment("web", 1, "1", "1Gi")]);
        sim.wait_for_pods("web", 1);
        for variant in 0..2 {
            let old = name_set(&sim.wait_for_claims(1));
            sim.patch(AzureNodeClass, "default", class_change(variant));
            wait_until_replaced(sim, &old);
            sim.start_controller(&[]);
            sim.settle(5 * MINUTE);
        }
        assert_eq!(sim.wait_for_claims(1)[0].json["status"]["imageID"], "vendor:linux:paid:1.10.0");
        assert_eq!(sim.vms_bought(), 3);
    });
}

#[test]
fn a_broken_image_that_was_promoted_by_hand_halts_the_rollout_and_a_fixed_one_completes_it() {
    const FLAGS: &[&str] = &["--node-class-refresh=10s", "--disruption-backoff=1h"];
    script(FLAGS, |sim| {
        sim.apply([
            drifting_pool(&[SMALL], "30%"),
            deployment("web", 50, "1", "1Gi"),
            disruption_budget("web", 10),
        ]);
        sim.wait_for_pods("web", 50);
        let old = name_set(&sim.wait_for_claims(50));
        let witness = Witness::of(sim, "web");

        sim.inject(Azure::BreakImage { version: "1.2.0".into() });
        sim.inject(Azure::PublishImage { version: "1.2.0".into() });
        sim.patch(AzureNodeClass, "default", json!({"spec": {"imagePolicy": {"promote": "1.2.0"}}}));
        let halt = wait_for_halt(sim, "ReplacementFailed");
        assert!(names(message(&halt), "34"), "the script's exit code is not in {halt}");
        sim.start_controller(FLAGS);
        sim.wait(10 * MINUTE);
        wait_until_called_off(sim);
        for claim in &old {
            sim.wait_for_event(event("DisruptionBlocked").on(NodeClaim, claim));
        }
        assert_eq!(name_set(&sim.wait_for_claims(50)), old);
        assert_eq!((witness.seen().fewest_ready, sim.vms_bought()), (Some(50), 53));

        sim.inject(Azure::PublishImage { version: "1.3.0".into() });
        sim.patch(AzureNodeClass, "default", json!({"spec": {"imagePolicy": {"promote": "1.3.0"}}}));
        wait_until_replaced(sim, &old);
        sim.wait_for_pods("web", 50);
        for claim in sim.wait_for_claims(50) {
            assert!(claim.json["status"]["imageID"].as_str().unwrap().ends_with("/1.3.0"), "{}", claim.name);
        }
        let seen = witness.seen();
        assert!(seen.most_disrupted <= 15 && seen.fewest_ready >= Some(40), "{seen:?}");
        assert_eq!(sim.get(NodePool, "default").unwrap().condition("RolloutHalted"), None);
    });
}

#[test]
fn replacements_that_are_born_drifted_or_break_pods_halt_the_rollout() {
    script(&["--disruption-backoff=1h"], |sim| {
        // The model of a StatefulSet leaves its running pods alone when its template changes.
        let web = deployment("web", 2, "1", "1Gi").with("kind", json!("StatefulSet"));
        sim.apply([
            drifting_pool(&[SMALL], "1").with("spec.disruption.consolidateAfter", json!("Never")),
            web,
        ]);
        sim.wait_for_pods("web", 2);
        let old = name_set(&sim.wait_for_claims(2));

        // As another controller might, something rewrites the new claim so that it never matches.
        sim.patch(NodePool, "default", relabel("a"));
        let new = sim.wait_for("a replacement", || (&name_set(&sim.all(NodeClaim)) - &old).pop_first());
        sim.patch(NodeClaim, &new, json!({"metadata": {"annotations": {"karpenter.sh/nodepool-hash": "1"}}}));
        let halt = wait_for_halt(sim, "ReplacementDrifted");
        assert!(names(message(&halt), &new), "{halt}");
        wait_until_called_off(sim);
        assert!(name_set(&sim.wait_for_claims(3)).is_superset(&old));

        let unhealthy =
            json!({}).with("spec.template.metadata.labels", json!({"kwok.x-k8s.io/stage": "unhealthy"}));
        sim.patch(StatefulSet, "web", unhealthy);
        sim.patch(NodePool, "default", relabel("b"));
        let halt = wait_for_halt(sim, "PodsNotReady");
        assert!(
            sim.pods("web").iter().any(|pod| !pod.is_ready && names(message(&halt), &pod.name)),
            "{halt}"
        );
        sim.wait(5 * MINUTE);
        assert_eq!((&name_set(&sim.all(NodeClaim)) & &old).len(), 1);
    });
}
