//! Random clusters that mix every constraint.

use fastrand::Rng;
use proptest::prelude::*;
use tenon_api::{Operator, Requirement};

use super::*;
use crate::{Effort, Stage};

const APPS: [&str; 4] = ["w", "x", "y", "z"];

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn random_constraint(rng: &mut Rng, own: &str) -> Value {
    let app = if rng.bool() { own } else { pick(rng, &["w", "x", "y", "z", "logs"]) };
    let key = pick(
        rng,
        &[label::ZONE, label::ZONE, label::HOSTNAME, label::HOSTNAME, label::CAPACITY_TYPE, "team"],
    );
    let mut spread = spread(key, app);
    spread["maxSkew"] = rng.u8(1..3).into();
    spread["minDomains"] = pick(rng, &[None, None, Some(3)]).into();
    spread["whenUnsatisfiable"] = pick(rng, &["DoNotSchedule", "DoNotSchedule", "ScheduleAnyway"]).into();
    spread["nodeAffinityPolicy"] = pick(rng, &["Honor", "Honor", "Ignore"]).into();
    spread["nodeTaintsPolicy"] = pick(rng, &["Honor", "Ignore"]).into();
    let zone = json!({"matchExpressions": [is_in(label::ZONE, &[pick(rng, &ZONES)])]});
    let large = json!({"matchExpressions": [{"key": "cpu", "operator": "Gt", "values": ["4"]}]});
    match rng.u8(..16) {
        0 => json!({"nodeSelector": {label::ARCH: pick(rng, &["amd64", "arm64"])}}),
        1 => json!({"nodeSelector": {"team": pick(rng, &["red", "blue"])}}),
        2 => required("nodeAffinity", json!({"nodeSelectorTerms": [zone, large]})),
        3 => preferred("nodeAffinity", json!([{"weight": 1, "preference": zone}])),
        4 => required("podAffinity", json!([term(key, app)])),
        5 | 6 => required("podAntiAffinity", json!([term(key, app)])),
        7 => {
            let kind = pick(rng, &["podAffinity", "podAntiAffinity"]);
            preferred(kind, json!([{"weight": 1, "podAffinityTerm": term(key, app)}]))
        }
        8 => json!({"tolerations": [{"operator": "Exists"}]}),
        9 => host_port(rng.i32(80..82)),
        10 => json!({"priority": rng.u8(..3)}),
        11 => required("podAffinity", json!([term(label::HOSTNAME, app)])),
        12 => {
            let name =
                json!({"key": "metadata.name", "operator": pick(rng, &["In", "NotIn"]), "values": [own]});
            required("nodeAffinity", json!({"nodeSelectorTerms": [{"matchFields": [name]}]}))
        }
        _ => json!({"topologySpreadConstraints": [spread]}),
    }
}

fn random_pods(rng: &mut Rng, most: usize) -> Vec<Arc<Pod>> {
    let (app, mut patch) = (pick(rng, &APPS), json!({}));
    for _ in 0..rng.u8(..3) {
        merge(&mut patch, random_constraint(rng, app));
    }
    pods(app, rng.usize(1..=most), pick(rng, &[100, 500, 1500, 3000, 9000]), patch)
}

fn random_pool(rng: &mut Rng, name: &str) -> Pool {
    let mut diverse = json!({"key": "family", "operator": "Exists"});
    diverse["minValues"] = rng.u8(1..5).into();
    let requirements = [
        is_in(label::CAPACITY_TYPE, &[names::ON_DEMAND]),
        is_in(label::ZONE, &ZONES[rng.usize(..3)..]),
        is_in("team", &["red", "blue"]),
        json!({"key": "cpu", "operator": "Lt", "values": ["17"]}),
        diverse,
    ];
    let mut spec = requiring(requirements.into_iter().filter(|_| rng.u8(..3) == 0).collect());
    let taint = json!({"key": "k", "effect": pick(rng, &["NoSchedule", "PreferNoSchedule"])});
    let extras = [
        json!({"weight": 10}),
        json!({"limits": {"cpu": rng.u8(..100).to_string()}}),
        json!({"limits": {"nodes": rng.u8(..9).to_string()}}),
        json!({"template": {"spec": {"taints": [taint]}}}),
    ];
    extras.into_iter().filter(|_| rng.u8(..5) == 0).for_each(|extra| merge(&mut spec, extra));
    let mut sizes = sizes();
    for size in &mut sizes {
        size.offerings.retain(|_| rng.u8(..10) > 0);
        if rng.u8(..30) == 0 {
            size.offerings.iter_mut().for_each(|offering| offering.price = Some(0.0));
        }
        size.offerings.iter_mut().for_each(|offering| offering.available = rng.u8(..10) > 0);
        if rng.u8(..10) == 0 {
            size.offerings.push(Offering::new(names::NO_ZONE, names::ON_DEMAND, rng.bool().then_some(0.01)));
        }
    }
    Pool { catalog: Arc::new(Catalog::new(sizes)), ..pool(name, spec) }
}

fn random_world(seed: u64) -> Scenario {
    let rng = &mut Rng::with_seed(seed);
    let mut scenario = Scenario::new(APPS[..rng.usize(1..4)].iter().map(|name| random_pool(rng, name)));
    for name in &APPS[..rng.usize(..4)] {
        let stage = pick(rng, &[Stage::Running, Stage::Booting, Stage::Leaving]);
        let (size, zone) = (pick(rng, &["d8", "p16"]), pick(rng, &ZONES));
        scenario = scenario.node(Node { stage, ..node(name, size, zone, random_pods(rng, 2)) });
    }
    for name in &["logs", "mesh"][..rng.usize(..3)] {
        let patches = [
            json!({"nodeSelector": {label::ZONE: "a"}}),
            json!({"nodeSelector": {"family": "f"}}),
            host_port(80),
        ];
        scenario = scenario.daemon_set(name, 400, patches[rng.usize(..3)].clone());
    }
    for _ in 0..rng.u8(1..7) {
        scenario.snapshot.pending.extend(random_pods(rng, 12));
    }
    let quotas = ["f", "p", names::SPOT].map(|name| (name.to_owned(), rng.i64(..).rem_euclid(40)));
    scenario.snapshot.quota = quotas.into_iter().filter(|_| rng.u8(..3) == 0).collect();
    scenario.snapshot.spend_left = (rng.u8(..6) == 0).then(|| rng.f64() * 3.0);
    scenario.options.effort = Effort::Quick;
    scenario
}

fn requirement() -> impl Strategy<Value = (Operator, Vec<String>)> {
    use Operator::{DoesNotExist, Exists, Gt, Gte, In, Lt, Lte, NotIn};
    let operators = prop::sample::select(vec![In, NotIn, Exists, DoesNotExist, Gt, Lt, Gte, Lte]);
    (operators, prop::collection::vec(0..10_u8, 1..4)).prop_map(|(operator, values)| {
        let count =
            if matches!(operator, In | NotIn) { values.len() } else { operator.is_comparison().into() };
        (operator, values[..count].iter().map(u8::to_string).collect())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    /// One test, since planning is most of what each of these costs.
    #[test]
    fn every_plan_is_repeatable_and_passes_the_checker_only_with_each_pod_once(seed: u64, repeats: bool) {
        let outline = |plan: &Plan| -> Vec<_> {
            let nodes = plan.new_nodes.iter();
            nodes.map(|node| (node.choice(), node.requirements.clone(), node.pods.clone())).collect()
        };
        let (scenario, twin) = (random_world(seed), random_world(seed));
        let mut plan = scenario.plan();
        prop_assert_eq!(outline(&plan), outline(&crate::plan(&twin.snapshot, &twin.options)));

        let lists = plan.new_nodes.iter_mut().map(|node| &mut node.pods);
        let lists = lists.chain(plan.existing.iter_mut().map(|on| &mut on.pods));
        let pods = lists.chain(plan.unplaced.iter_mut().map(|unplaced| &mut unplaced.pods)).next().unwrap();
        let pod = pods.pop().unwrap();
        pods.extend(vec![pod; if repeats { 2 } else { 0 }]);
        prop_assert!(check(&scenario.snapshot, &scenario.options, &plan).is_err());
    }

    /// Requirements of a pool and of a pod intersect: a pod is placed exactly when some value meets both.
    #[test]
    fn a_pod_is_placed_if_and_only_if_a_label_value_meets_every_requirement(
        key in prop::sample::select(vec!["cpu", "rank"]),
        of_pool in prop::collection::vec(requirement(), 1..3),
        of_pod in prop::collection::vec(requirement(), 1..3),
    ) {
        let on_key = |all: &[(Operator, Vec<String>)]| -> Vec<_> {
            all.iter().map(|(operator, values)| Requirement::new(key, *operator, values)).collect()
        };
        let (of_pool, of_pod) = (on_key(&of_pool), on_key(&of_pod));
        let mut values: Vec<_> = [2, 4, 8, 16, 32].map(|cpu| Some(cpu.to_string())).into();
        if key == "rank" {
            values = (0..20).map(|rank| Some(rank.to_string())).chain([None]).collect();
        }
        let meets = |value: Option<&str>| of_pool.iter().chain(&of_pod).all(|r| r.allows(value));
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": of_pod}]});
        let scenario = Scenario::new([pool("default", requiring(json!(of_pool)))]);
        let plan = scenario.pending("web", 1, 100, required("nodeAffinity", terms)).plan();
        prop_assert_eq!(plan.new_nodes.len() == 1, values.iter().any(|value| meets(value.as_deref())));
    }

    #[test]
    fn the_checker_rejects_a_cheaper_size_than_the_planned_one(count in 1..40_usize, millicores in 100..9000_i64) {
        let mut scenario = default_scenario().pending("web", count, millicores, json!({}));
        scenario.options.effort = Effort::Quick;
        let mut plan = scenario.plan();
        let node = &mut plan.new_nodes[0];
        let is_cheaper = |size: &InstanceType| size.offerings[0].price < node.offering.price;
        if let Some(cheaper) = sizes().into_iter().filter(is_cheaper).max_by_key(|size| size.capacity.cpu) {
            node.requirements[0].values.push(cheaper.name);
            prop_assert!(check(&scenario.snapshot, &scenario.options, &plan).is_err());
        }
    }
}
