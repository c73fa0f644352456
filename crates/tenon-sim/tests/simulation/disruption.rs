//! Which nodes go first, and what keeps a node.

use crate::support::*;

fn bound_pod(name: &str, node: &str) -> Value {
    deployment("bare", 1, "500m", "64Mi")["spec"]["template"]
        .take()
        .with("kind", json!("Pod"))
        .with("metadata.name", json!(name))
        .with("metadata.namespace", json!("default"))
        .with("spec.nodeName", json!(node))
}

#[test]
fn the_emptiest_node_goes_first_whatever_it_is_called() {
    script(&[], |sim| {
        let pool = with_budget(pool("default", &[LARGE]), "0");
        let loads = [("default-9", 3), ("default-23", 1), ("0-odd", 0)];
        sim.apply([pool.clone()]);
        sim.apply(loads.map(|(name, _)| claim_in(&pool, name)));
        sim.wait_for_claims(3);
        let [full, light, empty] =
            loads.map(|(claim, _)| node_of(&sim.get(NodeClaim, claim).unwrap()).to_owned());
        for ((claim, pods), node) in loads.into_iter().zip([&full, &light, &empty]) {
            sim.apply((0..pods).map(|number| bound_pod(&format!("on-{claim}-{number}"), node)));
        }
        sim.wait_for_pods("bare", 4);
        sim.wait_for_event(
            normal("DisruptionBlocked").on(NodePool, "default").naming("spec.disruption.budgets[0]"),
        );

        let witness = Witness::of(sim, "bare");
        sim.apply([with_budget(pool, "1")]);
        assert_eq!(sim.wait_for_claims(1)[0].name, "default-9");
        let seen = witness.seen();
        assert_eq!((seen.disrupted, seen.most_disrupted), (vec![empty, light], 1));
        sim.wait_for_event(normal("Unconsolidatable").on(NodeClaim, "default-9"));
    });
}

#[test]
fn a_protected_job_that_lands_just_before_removal_keeps_the_node_until_it_is_done() {
    script(&["--disruption-settle=8s"], |sim| {
        let freeze = policy("freeze", json!({"paused": true}));
        sim.apply([freeze, pool("default", &[LARGE]), deployment("web", 1, "1", "1Gi")]);
        let node = node_of(&sim.wait_for_pods("web", 1)[0]).to_owned();
        let is_tainted = || sim.get(Node, &node).unwrap().has_taint(DISRUPTED);
        sim.scale("web", 0);
        sim.wait_for_event(
            normal("DisruptionBlocked").on(NodePool, "default").naming("freeze").naming("Empty"),
        );

        sim.delete(DisruptionPolicy, "freeze");
        sim.wait_until("the empty node to be tainted", is_tainted);
        sim.apply([bound_pod("job", &node).with("metadata.annotations", json!({DO_NOT_DISRUPT: "true"}))]);
        let blocked =
            || normal("DisruptionBlocked").on(Node, &node).naming("default/job").naming(DO_NOT_DISRUPT);
        sim.wait_for_event(event("DisruptionCalledOff").on(Node, &node));
        sim.wait_for_event(blocked());
        sim.wait_until("the taint to go", || !is_tainted());

        let earlier = sim.events(&blocked()).len();
        sim.patch(NodePool, "default", relabel("b"));
        sim.wait_until("the drift to be blocked too", || sim.events(&blocked()).len() > earlier);
        assert!(sim.all(NodeClaim)[0].true_since("Drifted").is_some());
        sim.wait_for_pods("bare", 1);
        sim.patch(Pod, "job", json!({"status": {"phase": "Succeeded"}}));
        sim.wait_until_empty();
        assert_eq!((sim.outcome().evictions, sim.vms_bought()), (0, 1));
    });
}
