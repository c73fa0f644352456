//! Purchases and consolidation follow the whole bill.

use crate::support::*;

/// So many nodes, of which a reservation of the dearer size covers `reserved`.
fn start(sim: &Simulation, nodes: usize, reserved: usize, expires: Option<Duration>) {
    let spec = json!({
        "reservedInstances": {"size": OTHER_SMALL, "count": reserved},
        "expires": expires.map(|time| now() + time),
    });
    sim.apply([commitment("reserved", spec), deployment("web", nodes, "1500m", "1Gi")]);
    sim.wait(Duration::from_secs(5));
    sim.apply([pool("default", &[SMALL, OTHER_SMALL])]);
    sim.wait_for_pods("web", nodes);
}

fn vms_of(sim: &Simulation, size: &str) -> usize {
    sim.resources().vms.iter().filter(|vm| vm.size == size).count()
}

#[test]
fn a_reservation_is_filled_before_a_cheaper_size_is_bought_and_its_nodes_stay() {
    script(&[], |sim| {
        start(sim, 5, 3, None);
        sim.wait(30 * MINUTE);
        assert_eq!((vms_of(sim, OTHER_SMALL), vms_of(sim, SMALL), sim.vms_bought()), (3, 2, 5));
        assert_eq!(sim.get(Commitment, "reserved").unwrap().json["status"]["usedPercent"], 100);

        sim.scale("web", 2);
        sim.wait_for_claims(2);
        sim.settle(5 * MINUTE);
        assert_eq!(vms_of(sim, OTHER_SMALL), 2);
        assert_eq!(sim.get(Commitment, "reserved").unwrap().json["status"]["usedPercent"], 67);
    });
}

#[test]
fn the_nodes_of_an_expired_reservation_are_replaced_over_hours() {
    script(&[], |sim| {
        start(sim, 12, 12, Some(10 * MINUTE));
        sim.wait(20 * MINUTE);
        sim.wait_for_condition(Commitment, "reserved", ("Ready", "False", "Expired"));
        assert!(vms_of(sim, OTHER_SMALL) > 8);
        sim.wait(250 * MINUTE);
        assert_eq!((vms_of(sim, OTHER_SMALL), vms_of(sim, SMALL), sim.vms_bought()), (0, 12, 24));
    });
}

/// A flexible reservation and a savings plan with a discount of 30%.
#[derive(Clone, Copy, Debug)]
struct Terms {
    /// As it ends the name of a size.
    series: &'static str,
    reserved_vcpus: usize,
    plan_amount: f64,
}

impl Terms {
    fn objects(self) -> [Value; 2] {
        let reserved =
            json!({"size": format!("Standard_D2{}", self.series), "count": self.reserved_vcpus / 2});
        let plan = json!({"hourlyAmount": self.plan_amount, "discountPercent": 30});
        [
            commitment("reserved", json!({"reservedInstances": reserved})),
            commitment("plan", json!({"savingsPlan": plan})),
        ]
    }

    /// What the VMs cost beyond the commitments, worked out without the planner.
    fn bill(self, sim: &Simulation) -> f64 {
        let (mut vcpus, mut in_series, mut compute) = (0.0, 0.0, 0.0);
        for vm in sim.resources().vms {
            let count = vm.size.strip_prefix("Standard_D").and_then(|it| it.strip_suffix(self.series));
            if let Some(count) = count.and_then(|it| it.parse::<f64>().ok()) {
                (vcpus, in_series) = (vcpus + count, in_series + vm.price.unwrap());
            }
            compute += vm.price.unwrap();
        }
        let with_disks: f64 =
            sim.all(NodeClaim).iter().map(|claim| claim.record(PLAN)["price"].as_f64().unwrap()).sum();
        let unreserved = compute - in_series * (self.reserved_vcpus as f64 / f64::max(vcpus, 1.0)).min(1.0);
        with_disks - compute + (unreserved - self.plan_amount / 0.7).max(0.0)
    }
}

#[test]
fn consolidation_leaves_a_new_fleet_alone_and_never_raises_the_bill() {
    for (series, reserved_vcpus, plan_amount) in
        [("s_v5", 64, 0.0), ("ds_v5", 400, 0.0), ("s_v3", 0, 3.0), ("ads_v5", 32, 1.0), ("s_v4", 100, 20.0)]
    {
        let terms = Terms { series, reserved_vcpus, plan_amount };
        script(&[], move |sim| {
            let (full, thinned) = (mixed_services(false), mixed_services(true));
            sim.apply(full[1..].iter().cloned().chain(terms.objects()));
            sim.wait(Duration::from_secs(5));
            let witness = Witness::of(sim, "agent");
            sim.apply([full[0].clone()]);
            sim.wait(3 * MINUTE);
            sim.settle(5 * MINUTE);
            assert_eq!(witness.seen().disrupted, [""; 0], "{terms:?}");

            let before = terms.bill(sim);
            sim.apply(thinned[1..].to_vec());
            sim.wait(MINUTE);
            sim.settle(10 * MINUTE);
            let after = terms.bill(sim);
            assert!(after <= before + 1e-6, "{terms:?}: from {before} to {after}");
        });
    }
}
