//! Who is served when not all can be, and what is bought when prices do not decide.

use super::*;

#[test]
fn higher_priority_is_served_first_under_a_limit_a_quota_and_a_cap() {
    let only_f4 = |limits: Value| {
        let on_demand = is_in(label::CAPACITY_TYPE, &[names::ON_DEMAND]);
        let mut spec = requiring(json!([is_in(label::INSTANCE_TYPE, &["f4"]), on_demand]));
        spec["limits"] = limits;
        Scenario::new([pool("default", spec)])
    };
    let (mut by_quota, mut by_cap) = (only_f4(json!({})), only_f4(json!({})));
    by_quota.snapshot.quota = [("f".to_owned(), 4)].into();
    by_cap.snapshot.spend_left = Some(0.2);
    for scenario in [only_f4(json!({"cpu": "4"})), by_quota, by_cap] {
        let plan = scenario
            .pending("filler", 2, 3800, json!({"priority": -5}))
            .pending("vital", 1, 3000, json!({"priority": 9}))
            .pending("tiny", 1, 500, json!({}))
            .plan();
        assert_eq!((homes(&plan, "vital").len(), homes(&plan, "tiny").len(), unplaced(&plan)), (1, 1, 2));
    }
}

#[test]
fn a_vital_pod_that_fits_nowhere_does_not_change_the_packing() {
    let scenario = || {
        default_scenario().pending("low", 1, 900, json!({})).pending("high", 1, 900, json!({"priority": 5}))
    };
    let plan = scenario().pending("huge", 1, 99_000, json!({"priority": 9})).plan();
    assert_eq!(bought(&plan), bought(&scenario().plan()));
}

#[test]
fn among_equal_prices_the_least_capacity_wins() {
    for price in [0.0, 0.5] {
        let scenario = || {
            default_scenario().selling(|size| size.offerings.iter_mut().for_each(|it| it.price = Some(price)))
        };
        assert_eq!(bought(&scenario().pending("web", 1, 100, json!({})).plan()), ["f2"], "{price}");
        assert_eq!(bought(&scenario().pending("web", 7, 1000, json!({})).plan()), ["f8"], "{price}");
    }
}

#[test]
fn of_many_pools_those_meant_for_the_pod_give_their_reasons() {
    let pools = (0..20).map(|number| pool(&format!("p{number:02}"), json!({"limits": {"cpu": "1"}})));
    let plan = Scenario::new(pools)
        .pending("web", 1, 100, json!({"nodeSelector": {label::NODE_POOL: "p17"}}))
        .plan();
    assert_eq!(
        plan.unplaced[0].reason,
        "NodePool p17: any size that fits would exceed the pool's limit on cpu. 19 other NodePools: not meant for this pod"
    );
}

#[test]
fn pods_of_many_pools_each_get_their_own_and_share_with_pods_of_any() {
    let names: Vec<_> = (0..40).map(|number| format!("p{number}")).collect();
    let scenario =
        names.iter().fold(Scenario::new(names.iter().map(|name| pool(name, json!({})))), |scenario, name| {
            scenario.pending(name, 1, 900, json!({"nodeSelector": {label::NODE_POOL: name}}))
        });
    let plan = scenario.pending("anywhere", 10, 900, json!({})).plan();
    assert_eq!((bought(&plan), unplaced(&plan)), (vec!["f2"; 40], 0));
}
