//! Static pools, node repair, claims without a pool, and quota.

use tenon_sandbox::NodeHealth;

use crate::support::*;

const STATIC: &str = "--feature-gates=StaticCapacity=true";
const HEALTHY: &str = "kubernetes.azure.com/NodeHealthy";

fn fixed(replicas: usize) -> Value {
    pool("fixed", &[SMALL]).with("spec.replicas", json!(replicas))
}

fn set_replicas(sim: &Simulation, replicas: usize) {
    sim.patch(NodePool, "fixed", json!({"spec": {"replicas": replicas}}));
}

/// Waits until the pool `fixed` says that it lacks nodes, in a message with these names and numbers.
#[track_caller]
fn wait_for_shortfall(sim: &Simulation, parts: &[&str]) -> Value {
    sim.wait_for(&format!("a shortfall with {parts:?}"), || {
        let found = sim.get(NodePool, "fixed")?.condition("ReplicasLaunched").cloned();
        found.filter(|it| it["status"] == "False" && parts.iter().all(|part| names(message(it), part)))
    })
}

#[test]
fn a_static_pool_holds_its_replicas_through_scaling_and_drift() {
    script(&[], |sim| {
        sim.apply([fixed(2).with("spec.limits", json!({"nodes": 3}))]);
        sim.wait(MINUTE);
        let refusal = sim.get(NodePool, "fixed").unwrap().condition("Ready").cloned().unwrap();
        assert!(refusal["status"] == "False" && names(message(&refusal), "StaticCapacity=true"), "{refusal}");
        assert_eq!(sim.vms_bought(), 0);

        sim.start_controller(&[STATIC]);
        sim.wait_for_claims(2);
        set_replicas(sim, 5);
        wait_for_shortfall(sim, &["3", "5", "limits.nodes"]);
        sim.wait_for_claims(3);

        let app = |name, cpu| deployment(name, 1, cpu, "1Gi");
        sim.apply([protected(app("kept", "1200m")), app("web", "1200m"), app("big", "3")]);
        let (kept, web) = (sim.wait_for_pods("kept", 1), sim.wait_for_pods("web", 1));
        sim.wait_for_event(warning("FailedScheduling").on(Pod, &sim.pods("big")[0].name).naming("fixed"));
        for (replicas, pods) in [(2, vec![&kept[0], &web[0]]), (1, vec![&kept[0]])] {
            set_replicas(sim, replicas);
            let claims = sim.wait_for_claims(replicas);
            assert!(pods.iter().all(|pod| claims.iter().any(|claim| claim.node_name() == pod.node_name())));
        }

        ["kept", "web", "big"].into_iter().for_each(|name| sim.delete(Deployment, name));
        let old = sim.all(NodeClaim).remove(0);
        sim.patch(NodePool, "fixed", relabel("a"));
        sim.wait_until_gone(NodeClaim, &old.name);
        assert_eq!(sim.wait_for_claims(1)[0].label("team"), Some("a"));
        assert_eq!(sim.vms_bought(), 4, "the drifted node gets one replacement");
        set_replicas(sim, 0);
        sim.wait_until_empty();
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_static_pool_backs_off_and_obeys_the_spending_cap() {
    script(&[STATIC, "--max-hourly-spend=0.3", "--launch-backoff=1h"], |sim| {
        sim.inject(Azure::FailCse { count: 2 });
        sim.apply([fixed(1)]);
        sim.wait(10 * MINUTE);
        wait_for_shortfall(sim, &["0", "1"]);
        assert!(sim.resources().is_empty());
        assert_eq!(sim.vms_bought(), 2);

        // A change to the pool ends its back-off.
        set_replicas(sim, 5);
        sim.wait_for_claims(2);
        wait_for_shortfall(sim, &["2", "5"]);
        assert!(sim.resources().hourly_cost() <= 0.3);

        sim.start_controller(&[STATIC]);
        set_replicas(sim, 0);
        sim.wait_until_empty();
        sim.begin(Fault::NoCapacity(SMALL.into()));
        set_replicas(sim, 1);
        wait_for_shortfall(sim, &["0", "1"]);
        sim.wait_until_empty();
    });
}

#[test]
fn an_unhealthy_node_is_replaced_unless_too_many_are() {
    script(&["--feature-gates=NodeRepair=true", "--node-repair-toleration=2m"], |sim| {
        // The auditor knows of no sickness but NotReady.
        sim.waive_promise(3);
        let web = protected(deployment("web", 3, "1200m", "1Gi"));
        sim.apply([with_budget(pool("default", &[SMALL]), "0"), web, disruption_budget("web", 0)]);
        sim.wait_for_pods("web", 3);
        let claims = sim.wait_for_claims(3);

        sim.stop_controller();
        claims[..2].iter().for_each(|claim| report(sim, node_of(claim), HEALTHY, "False"));
        sim.start_controller(&["--feature-gates=NodeRepair=true", "--node-repair-toleration=2m"]);
        for claim in &claims[..2] {
            sim.wait_for_event(warning("NodeRepairBlocked").on(NodeClaim, &claim.name));
        }
        sim.wait(MINUTE);
        assert_eq!(removals(sim), [""; 0]);

        report(sim, node_of(&claims[1]), HEALTHY, "True");
        sim.wait_until_gone(NodeClaim, &claims[0].name);
        let failed_at = now();
        sim.begin(Fault::Node(node_of(&claims[2]).into(), NodeHealth::NotReady));
        sim.wait_for_event(warning("NodeRepairing").on(NodeClaim, &claims[2].name).naming("Ready=False"));
        assert!(now() + Duration::from_secs(1) >= failed_at + 2 * MINUTE, "the toleration was cut short");
        sim.wait_until_gone(NodeClaim, &claims[2].name);
        sim.wait_for_pods("web", 3);
        assert!(name_set(&sim.wait_for_claims(3)).contains(&claims[1].name));
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_claim_without_a_pool_gets_a_node_that_only_its_deletion_removes() {
    script(&[], |sim| {
        let claim = lone_claim("lone")
            .with("spec.requirements", json!([requirement(INSTANCE_TYPE, &[SMALL, LARGE])]))
            .with("spec.resources.requests.cpu", json!("3"))
            .with("metadata.labels.team", json!("a"));
        sim.apply([claim, deployment("web", 1, "1", "1Gi").with_pod("nodeSelector", json!({"team": "a"}))]);
        sim.wait_for_pods("web", 1);
        let claim = sim.wait_for_claims(1).remove(0);
        assert_eq!((claim.label(POOL), claim.label(INSTANCE_TYPE)), (None, Some(LARGE)));

        // It stays while consolidation removes an empty node beside it, and repair is off by default.
        sim.scale("web", 0);
        report(sim, node_of(&claim), "kubernetes.azure.com/NodeHealthy", "False");
        sim.apply([pool("p", &[SMALL]), in_pool(deployment("pooled", 1, "1", "1Gi"), "p")]);
        sim.wait_for_pods("pooled", 1);
        sim.scale("pooled", 0);
        sim.wait(15 * MINUTE);
        assert_eq!(sim.wait_for_claims(1)[0].name, "lone");
        sim.delete(NodeClaim, "lone");
        sim.wait_until_empty();
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_burst_twice_the_size_of_a_familys_quota_is_never_refused() {
    script(&[], |sim| {
        sim.inject(Azure::SetQuota { name: "standardDASv5Family".into(), limit: 200 });
        sim.wait(2 * MINUTE);
        let pool = pool("burst", &[SMALL, OTHER_SMALL])
            .with("spec.disruption.consolidationPolicy", json!("WhenEmpty"));
        sim.apply([pool, deployment("burst", 200, "1200m", "1Gi")]);
        sim.wait_for_pods("burst", 200);

        let mut refused = sim.azure_requests();
        refused.retain(|request| request.status == 429 || (request.is_vm_put() && request.status != 201));
        assert!(refused.is_empty(), "{refused:?}");
        let vms = sim.resources().vms;
        let cheap = vms.iter().filter(|vm| vm.size == SMALL).count();
        assert!((90..=100).contains(&cheap) && vms.len() == 200, "{cheap} of {}", vms.len());
    });
}
