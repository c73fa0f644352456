//! A steady workload reaches a steady cluster.

use super::simulation::Simulation;

#[test]
fn a_thinned_out_cluster_settles_near_the_cost_of_a_fresh_plan() {
    for (seed, budget) in [(1, "10%"), (2, "10%"), (3, "10%"), (4, "100%")] {
        let mut cluster = Simulation::new(seed, 40, budget);
        cluster.scale(|_, full| full);
        cluster.thin_out();
        let decisions = (0..40).take_while(|_| cluster.consolidate()).count();
        let (cost, fresh) = cluster.costs();
        assert!(decisions < 40, "seed {seed} never settles");
        assert!(cost <= 1.10 * fresh, "seed {seed}: {cost} against {fresh}");
        assert!(cluster.evicted < 2 * cluster.created, "seed {seed}: {} evictions", cluster.evicted);
    }
}
