//! Which pool launches, what it may launch, and what its claims say.

use tenon_api::Operator;

use super::*;
use crate::MinValuesPolicy;

fn tainted(effect: &str) -> Value {
    json!({"weight": 50, "template": {"spec": {"taints": [{"key": "special", "effect": effect}]}}})
}

fn pools_used(plan: &Plan) -> Vec<&str> {
    plan.new_nodes.iter().map(|node| node.pool.as_str()).collect()
}

#[test]
fn weight_beats_price_and_price_beats_name() {
    let dear = |weight: Value| {
        let mut spec =
            requiring(json!([is_in("family", &["e"]), is_in(label::CAPACITY_TYPE, &[names::ON_DEMAND])]));
        spec["weight"] = weight;
        pool("z-dear", spec)
    };
    let scenario = |weight| {
        Scenario::new([pool("a", json!({})), pool("b", json!({})), dear(weight)]).pending(
            "web",
            1,
            100,
            json!({}),
        )
    };
    assert_eq!(pools_used(&scenario(json!(1)).plan()), ["z-dear"]);
    assert_eq!(pools_used(&scenario(Value::Null).plan()), ["b"]);
}

#[test]
fn a_soft_taint_is_tolerated_only_as_a_last_resort() {
    let scenario = |pools: Vec<Pool>| Scenario::new(pools).pending("web", 1, 100, json!({}));
    let (hard, soft) = (pool("hard", tainted("NoSchedule")), pool("soft", tainted("PreferNoSchedule")));
    assert_eq!(pools_used(&scenario(vec![pool("plain", json!({})), soft.clone()]).plan()), ["plain"]);
    assert_eq!(pools_used(&scenario(vec![hard.clone(), soft]).plan()), ["soft"]);
    let tolerant = Scenario::new([hard]).pending(
        "web",
        1,
        100,
        json!({"tolerations": [{"key": "special", "operator": "Exists"}]}),
    );
    assert_eq!(pools_used(&tolerant.plan()), ["hard"]);
}

#[test]
fn each_pool_names_what_ruled_out_its_last_size() {
    let pools = [
        Pool { blocked: Some("its class is not ready".into()), ..pool("a", json!({})) },
        pool("b", json!({"replicas": 2})),
        pool("c", tainted("NoSchedule")),
        pool("d", requiring(json!([is_in("family", &["f"])]))),
        pool("e", json!({"limits": {"cpu": "1"}})),
        pool("f", requiring(json!([is_in("family", &["none"])]))),
    ];
    let plan =
        Scenario::new(pools).pending("web", 1, 100, json!({"nodeSelector": {label::ARCH: "arm64"}})).plan();
    let expected = [
        "NodePool e: any size that fits would exceed the pool's limit on cpu",
        "NodePool a: its class is not ready",
        "NodePool d: needs kubernetes.io/arch In [arm64]; the pool offers amd64",
        "NodePool f: spec.template.spec.requirements[0]: no size meets family In [none]; on offer are d, e, f, p",
        "NodePool b: it has a fixed number of nodes",
        "NodePool c: does not tolerate the taint special:NoSchedule",
    ];
    assert_eq!(plan.unplaced[0].reason, expected.join(". "));
}

#[test]
fn a_limit_holds_within_one_batch_and_the_rest_overflows_to_the_next_pool() {
    let pools = [pool("first", json!({"weight": 1, "limits": {"cpu": "20"}})), pool("second", json!({}))];
    let plan = Scenario::new(pools).pending("web", 60, 900, json!({})).plan();
    let first = plan.new_nodes.iter().filter(|node| node.pool == "first");
    assert_eq!(
        (first.map(|node| node.instance_type.capacity.cpu).sum::<i64>(), unplaced(&plan)),
        (20_000, 0)
    );
}

#[test]
fn a_limit_on_nodes_makes_them_larger() {
    let plan = Scenario::new([pool("one", json!({"limits": {"nodes": "1"}}))])
        .pending("web", 17, 1000, json!({}))
        .plan();
    assert_eq!((bought(&plan), unplaced(&plan)), (vec!["f32"], 0));
}

#[test]
fn a_burst_goes_from_spot_to_on_demand_and_over_families_as_quotas_run_out() {
    let mut scenario =
        Scenario::new([pool("any", requiring(json!([])))]).pending("web", 10, 31_000, json!({}));
    scenario.snapshot.quota =
        [(names::SPOT, 96), ("f", 64), ("p", 32), ("d", 40)].map(|(k, v)| (k.to_owned(), v)).into();
    let plan = scenario.plan();
    let on = |quota| plan.new_nodes.iter().filter(|node| node.offering.quotas[0] == quota).count();
    assert_eq!([names::SPOT, "f", "p", "d", "e"].map(on), [3, 2, 1, 1, 3]);
}

#[test]
fn the_cap_on_spending_binds_the_plan_and_each_fallback() {
    let mut scenario = default_scenario().pending("web", 2, 3000, host_port(80));
    scenario.snapshot.spend_left = Some(0.19);
    let plan = scenario.plan();
    assert_eq!(allowed(&plan.new_nodes[0], label::INSTANCE_TYPE), ["f4", "p4"]);
    assert!(plan.unplaced[0].reason.ends_with("the cap on spending"));
}

#[test]
fn a_size_without_a_price_is_usable_and_ranked_last() {
    let scenario = default_scenario().selling(|size| {
        let is_priced = size.name == "e8";
        size.offerings.iter_mut().for_each(|offering| offering.price = offering.price.filter(|_| is_priced));
    });
    let plan = scenario.clone().pending("web", 1, 100, json!({})).plan();
    assert_eq!(allowed(&plan.new_nodes[0], label::INSTANCE_TYPE)[..2], ["e8", "f2"]);
    assert_eq!(bought(&scenario.pending("web", 1, 9000, json!({})).plan()), ["f16"]);
}

#[test]
fn nodes_that_could_be_anywhere_take_turns_over_real_zones() {
    let scenario = default_scenario().selling(|size| {
        size.offerings.insert(0, Offering::new(names::NO_ZONE, names::ON_DEMAND, size.offerings[0].price));
    });
    assert_eq!(per_zone(&scenario.pending("web", 6, 100, host_port(80)).plan(), "web"), [2, 2, 2]);
}

#[test]
fn whatever_a_pool_requires_is_a_label_of_its_nodes() {
    let requirements = json!([
        is_in("team", &["red", "blue"]),
        {"key": "any", "operator": "Exists"},
        {"key": "rank", "operator": "Gt", "values": ["3"]},
        {"key": "banned", "operator": "NotIn", "values": ["x"]},
    ]);
    let scenario = Scenario::new([pool("default", requiring(requirements))]);
    let scenario = scenario.pending("a", 1, 100, json!({"nodeSelector": {"team": "blue", "any": "thing"}}));
    let plan = scenario.pending("b", 1, 100, json!({"nodeSelector": {"team": "red"}})).plan();
    let labels = |app| {
        ["team", "any", "rank", "banned"]
            .map(|key| homes(&plan, app)[0].0.labels.get(key).map(String::as_str))
    };
    assert_eq!(labels("a"), [Some("blue"), Some("thing"), Some("4"), None]);
    assert_eq!(labels("b"), [Some("red"), Some("tenon"), Some("4"), None]);
}

#[test]
fn a_selectable_label_has_its_default_unless_a_pod_asks() {
    let mut scenario = default_scenario().pending("a", 1, 100, host_port(80));
    let mut asking = host_port(80);
    asking["nodeSelector"] = json!({"mode": "system"});
    scenario = scenario.pending("b", 1, 100, asking).pending(
        "c",
        1,
        100,
        json!({"nodeSelector": {"mode": "other"}}),
    );
    let catalog = Arc::make_mut(&mut scenario.snapshot.pools[0].catalog);
    catalog.selectable_labels.insert("mode".into(), vec!["user".into(), "system".into()]);
    let plan = scenario.plan();
    assert_eq!(["a", "b"].map(|app| homes(&plan, app)[0].0.labels["mode"].as_str()), ["user", "system"]);
    assert_eq!(unplaced(&plan), 1);
}

#[test]
fn a_claim_lists_sixty_sizes_and_more_only_for_min_values() {
    let many = (0..100)
        .map(|n| size(&format!("s{n}x"), 4, 4, if n == 99 { "arm64" } else { "amd64" }, 1.0 + f64::from(n)));
    let catalog = Arc::new(Catalog::new(many));
    let listed = |spec| {
        let scenario = Scenario::new([Pool { catalog: Arc::clone(&catalog), ..pool("default", spec) }]);
        allowed(&scenario.pending("web", 1, 100, json!({})).plan().new_nodes[0], label::INSTANCE_TYPE)
            .to_vec()
    };
    let mut cheapest: Vec<_> = (0..60).map(|n| format!("s{n}x4")).collect();
    assert_eq!(listed(json!({})), cheapest);
    cheapest.push("s99x4".into());
    assert_eq!(
        listed(requiring(json!([{"key": label::ARCH, "operator": "Exists", "minValues": 2}]))),
        cheapest
    );
}

#[test]
fn min_values_keeps_nodes_small_refuses_or_is_relaxed() {
    let spec = requiring(json!([{"key": "cpu", "operator": "Exists", "minValues": 3}]));
    let plan = Scenario::new([pool("default", spec.clone())]).pending("web", 30, 1000, json!({})).plan();
    assert!(
        unplaced(&plan) == 0 && plan.new_nodes.iter().all(|node| node.instance_type.capacity.cpu <= 8000)
    );

    let mut scenario = Scenario::new([pool("default", spec)]).pending("web", 1, 9000, json!({}));
    assert!(
        scenario.plan().unplaced[0]
            .reason
            .ends_with("minValues asks for 3 values of cpu; the sizes that fit have 2")
    );
    scenario.options.min_values_policy = MinValuesPolicy::BestEffort;
    let node = scenario.plan().new_nodes.remove(0);
    let kept = node.requirements.iter().find(|requirement| requirement.operator == Operator::Exists).unwrap();
    assert_eq!((node.min_values_relaxed, kept.min_values), (true, Some(2)));
}

#[test]
fn weight_holds_for_a_pod_that_only_the_last_of_many_sizes_fits() {
    let selling = |name, spec, cpus: std::ops::Range<i64>| Pool {
        catalog: Arc::new(Catalog::new(cpus.map(|cpu| size("f", cpu, 2, "amd64", 0.04)))),
        ..pool(name, spec)
    };
    let pools = [selling("heavy", json!({"weight": 1}), 100..500), selling("light", json!({}), 512..513)];
    assert_eq!(pools_used(&Scenario::new(pools).pending("huge", 1, 498_000, json!({})).plan()), ["heavy"]);
}
