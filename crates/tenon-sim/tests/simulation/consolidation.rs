//! A steady workload reaches a cheap and steady cluster.

use tenon_sim::scenario::all_sizes;

use crate::support::*;

fn whole_catalog() -> Setup {
    Setup { sizes: all_sizes(), ..setup(&[]) }
}

fn wait_for_services(sim: &Simulation, manifests: &[Value]) {
    for service in manifests.iter().filter(|object| object["kind"] == "Deployment") {
        let replicas = service["spec"]["replicas"].as_u64().unwrap();
        sim.wait_for_pods(service["metadata"]["name"].as_str().unwrap(), replicas as usize);
    }
}

/// The pool comes last, so that all pods are planned at once. Nothing is consolidated.
fn launch(sim: &Simulation, manifests: &[Value]) {
    sim.apply(manifests[1..].to_vec());
    sim.wait(Duration::from_secs(5));
    sim.apply([manifests[0].clone().with("spec.disruption.consolidateAfter", json!("Never"))]);
    wait_for_services(sim, manifests);
}

fn planned_cost(sim: &Simulation) -> f64 {
    sim.all(NodeClaim).iter().map(|claim| claim.record(PLAN)["price"].as_f64().unwrap()).sum()
}

#[test]
fn a_thinned_out_workload_settles_near_the_cost_of_a_fresh_plan_and_stays_there() {
    let fresh = tenon_sim::script(whole_catalog(), |sim| {
        launch(sim, &mixed_services(true));
        planned_cost(sim)
    });
    tenon_sim::script(whole_catalog(), move |sim| {
        launch(sim, &mixed_services(false));
        let thinned = mixed_services(true);
        sim.apply(thinned[1..].to_vec());
        wait_for_services(sim, &thinned);
        let witness = Witness::of(sim, "agent");
        sim.apply([thinned[0].clone()]);
        sim.wait(MINUTE);
        sim.settle(5 * MINUTE);
        wait_for_services(sim, &thinned);
        let cost = planned_cost(sim);
        assert!(cost <= 1.10 * fresh, "{cost} against {fresh}");
        assert_eq!(witness.seen().most_disrupted, 1);
    });
}
