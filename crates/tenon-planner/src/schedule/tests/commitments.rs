//! Plans under commitments, against an exhaustive search that has its own sum of the bill.

use fastrand::Rng;

use super::*;
use crate::bill::{
    Bill,
    tests::{commitments, discounted, reserved},
};

fn committed(mut scenario: Scenario, specs: &[Value]) -> Scenario {
    scenario.snapshot.commitments = commitments(specs, &scenario.snapshot.pools);
    scenario
}

fn added_bill(scenario: &Scenario, plan: &Plan) -> f64 {
    Bill::of(&scenario.snapshot).add_each(&plan.new_nodes).iter().sum()
}

#[test]
fn an_idle_commitment_is_used_before_a_cheaper_family_and_before_spot() {
    let any = || Scenario::new([pool("any", requiring(json!([])))]);
    let scenario = committed(any(), &[reserved("e8", 1, true)]).pending("web", 11, 1000, json!({}));
    let plan = scenario.plan();
    let kinds: Vec<_> =
        plan.new_nodes.iter().map(|it| (&*it.instance_type.name, it.offering.capacity_type())).collect();
    assert!(
        kinds.contains(&("e8", names::ON_DEMAND))
            && kinds.iter().all(|it| it.0 == "e8" || it.1 == names::SPOT),
        "{kinds:?}"
    );

    let mut in_use = scenario.node(Node {
        price: Some(0.52),
        size: Some(Arc::new(sizes().remove(12))),
        ..node("old", "e8", "a", pods("old", 1, 7900, json!({})))
    });
    assert!(in_use.plan().new_nodes.iter().all(|it| it.offering.capacity_type() == names::SPOT));
    Arc::make_mut(&mut in_use.snapshot.nodes[0]).stage = crate::Stage::Leaving;
    assert!(bought(&in_use.plan()).contains(&"e8"), "a leaving node gives its share back");
}

#[test]
fn a_pod_that_is_placed_by_itself_and_a_fallback_take_an_idle_commitment_too() {
    let scenario = committed(default_scenario(), &[reserved("e4", 1, false), reserved("d4", 1, false)]);
    let scenario =
        scenario.pending("mpi", 2, 500, required("podAffinity", json!([term(label::HOSTNAME, "mpi")])));
    let plan = scenario.plan();
    assert_eq!(bought(&plan), ["d4"]);
    let pool = &scenario.snapshot.pools[0];
    let claim = launch::unchecked_claim("c", &pool.object, &plan.new_nodes[0], &PlanRecord::default());
    let mut order: Vec<_> = launch::choices(&claim, &pool.catalog, &Ledger::new(&scenario.snapshot))
        .into_iter()
        .map(|it| it.instance_type)
        .collect();
    order.dedup();
    assert_eq!(order[..3], ["d4", "e4", "f2"]);
}

/// A size's family, CPUs, room and price.
type Vm = (char, f64, [i64; 2], f64);

struct Case {
    /// The CPUs that are reserved in each family.
    reserved: Vec<(char, f64)>,
    /// The list price that a savings plan covers.
    planned: f64,
    on_sale: Vec<Vm>,
    pods: Vec<[i64; 2]>,
}

impl Case {
    fn bill(&self, vms: &[Vm]) -> f64 {
        let unreserved = ['f', 'd', 'e', 'p'].map(|family| {
            let (cpus, price) = vms
                .iter()
                .filter(|vm| vm.0 == family)
                .fold((0.0, 0.0), |sum, vm| (sum.0 + vm.1, sum.1 + vm.3));
            let held: f64 = self.reserved.iter().filter(|it| it.0 == family).map(|it| it.1).sum();
            if cpus > held { price * (1.0 - held / cpus) } else { 0.0 }
        });
        let spot: f64 = vms.iter().filter(|vm| vm.0 == '*').map(|vm| vm.3).sum();
        spot + (unreserved.iter().sum::<f64>() - self.planned).max(0.0)
    }

    /// Tries each pod on each open VM and on each new one. A VM never lowers the bill, which bounds the search.
    fn least(&self, next: usize, vms: &mut Vec<Vm>, best: &mut f64) {
        let Some(&[cpu, memory]) = self.pods.get(next) else { return *best = self.bill(vms) };
        for at in 0..vms.len() + self.on_sale.len() {
            let (open, is_new) = (vms.len(), at >= vms.len());
            vms.extend(at.checked_sub(open).map(|new| self.on_sale[new]));
            let (place, room) = (at.min(open), vms[at.min(open)].2);
            if cpu <= room[0] && memory <= room[1] && self.bill(vms) < *best - 1e-9 {
                vms[place].2 = [room[0] - cpu, room[1] - memory];
                self.least(next + 1, vms, best);
                vms[place].2 = room;
            }
            vms.truncate(vms.len() - usize::from(is_new));
        }
    }
}

fn vm(size: &InstanceType, offering: &Offering) -> Vm {
    let family =
        if offering.capacity_type() == names::SPOT { '*' } else { size.name.chars().next().unwrap() };
    (
        family,
        size.quota_units as f64,
        [size.allocatable.cpu, size.allocatable.memory],
        offering.price.unwrap(),
    )
}

#[test]
fn small_plans_are_within_two_percent_of_the_least_bill() {
    let mut ratios = Vec::new();
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let kinds = &[names::ON_DEMAND, names::SPOT][..rng.usize(1..=2)];
        let spec = requiring(json!([
            is_in(label::CAPACITY_TYPE, kinds),
            is_in(label::ZONE, &["a"]),
            is_in("family", &["f", "d", "e"])
        ]));
        let mut scenario = Scenario::new([pool("default", spec)]);
        let allowed = sizes().into_iter().filter(|size| !size.name.starts_with('p'));
        let on_sale = allowed.flat_map(|size| {
            Vec::from_iter([0, 3][..kinds.len()].iter().map(|at| vm(&size, &size.offerings[*at])))
        });
        let mut case =
            Case { reserved: Vec::new(), planned: 0.0, on_sale: on_sale.collect(), pods: Vec::new() };
        for number in 0..rng.usize(4..=8) {
            let (cpu, mib) = (rng.i64(3..70) * 100, rng.i64(1..40) * 512);
            let container = json!({"name": "c", "resources": {"requests": {"cpu": format!("{cpu}m"), "memory": format!("{mib}Mi")}}});
            scenario = scenario.pending(&format!("app-{number}"), 1, 1, json!({"containers": [container]}));
            case.pods.push([cpu, mib << 20]);
        }
        case.pods.sort_unstable_by(|a, b| b.cmp(a));
        // A reservation is paid for too, at 60% of the list price.
        let (mut specs, mut fixed) = (Vec::new(), 0.0);
        for _ in 0..rng.u8(..3) {
            let (size, count) = (&sizes()[rng.usize(..3) * 5 + rng.usize(..3)], rng.i32(1..3));
            let (family, cpus, _, price) = vm(size, &size.offerings[0]);
            specs.push(reserved(&size.name, count, true));
            case.reserved.push((family, cpus * f64::from(count)));
            fixed += 0.6 * price * f64::from(count);
        }
        if specs.is_empty() || rng.u8(..3) == 0 {
            let amount = 0.1 + rng.f64() * 0.5;
            specs.push(discounted(amount, 30.0));
            (case.planned, fixed) = (amount / 0.7, fixed + amount);
        }
        let scenario = committed(scenario, &specs);
        let plan = scenario.plan();
        let bill =
            case.bill(&Vec::from_iter(plan.new_nodes.iter().map(|it| vm(&it.instance_type, &it.offering))));
        assert!(unplaced(&plan) == 0 && (added_bill(&scenario, &plan) - bill).abs() < 1e-9, "seed {seed}");
        let mut least = bill;
        case.least(0, &mut Vec::new(), &mut least);
        ratios.push(((fixed + bill) / (fixed + least), seed));
    }
    ratios.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("the worst ratios and their seeds: {:.4?}", &ratios[..5]);
    assert!(ratios[0].0 <= 1.02);
}
