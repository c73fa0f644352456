//! Which spot offerings are bought, and when pods return to them.

use std::collections::BTreeMap;

use crate::support::*;

fn mixed_pool(sizes: &[&str]) -> Value {
    with_capacity_types(pool("default", sizes), &["spot", "on-demand"])
}

/// The number of nodes of each capacity type, size and zone.
fn offerings(sim: &Simulation) -> BTreeMap<[String; 3], usize> {
    let mut counts = BTreeMap::new();
    for claim in sim.all(NodeClaim) {
        let key =
            [CAPACITY_TYPE, INSTANCE_TYPE, ZONE].map(|key| claim.label(key).unwrap_or_default().to_owned());
        *counts.entry(key).or_default() += 1;
    }
    counts
}

fn count(sim: &Simulation, value: &str) -> usize {
    offerings(sim).iter().filter(|(key, _)| key.iter().any(|it| it == value)).map(|(_, count)| count).sum()
}

#[test]
fn a_policy_caps_each_offering_and_keeps_a_share_on_demand_at_rest() {
    script(&[], |sim| {
        let shares = json!({"spot": {"maxOfferingPercent": 20, "minOnDemandPercent": 30}});
        sim.apply([
            policy("spot", shares),
            mixed_pool(&[SMALL, OTHER_SMALL]),
            deployment("web", 20, "1500m", "1Gi"),
        ]);
        sim.wait_for_pods("web", 20);
        sim.settle(10 * MINUTE);
        let found = offerings(sim);
        assert!(found.iter().all(|(key, nodes)| key[0] == "on-demand" || *nodes <= 4), "{found:?}");
        assert_eq!((count(sim, "on-demand"), count(sim, "spot")), (6, 14), "{found:?}");
    });
}

#[test]
fn a_price_cap_rules_spot_out_and_a_published_rate_counts_only_under_a_policy() {
    let bought = |spot: Value| {
        tenon_sim::script(setup(&[]), move |sim| {
            sim.inject(Azure::EvictionRate { size: SMALL.into(), band: "20+".into() });
            sim.apply([policy("spot", json!({"spot": spot}))]);
            sim.wait(MINUTE);
            sim.apply([mixed_pool(&[SMALL, OTHER_SMALL]), deployment("web", 1, "1", "1Gi")]);
            sim.wait_for_pods("web", 1);
            offerings(sim).pop_first().unwrap().0[..2].join(" ")
        })
    };
    assert_eq!(bought(Value::Null), format!("spot {SMALL}"));
    assert_eq!(bought(json!({})), format!("spot {OTHER_SMALL}"));
    assert_eq!(bought(json!({"maxPricePercent": 1})), format!("on-demand {SMALL}"));
}

#[test]
fn a_pod_returns_to_spot_once_that_has_stayed_back_and_later_after_each_eviction() {
    script(&[], |sim| {
        let web = deployment("web", 1, "1", "1Gi").with_pod("nodeSelector", json!({ZONE: "eastus-1"}));
        sim.apply([mixed_pool(&[SMALL]), web]);
        let minutes = [(); 2].map(|()| {
            sim.wait_until("only a spot node", || (count(sim, "spot"), sim.all(NodeClaim).len()) == (1, 1));
            let (pod, evicted) = (sim.wait_for_pods("web", 1).remove(0), now());
            sim.act(Action::EvictOffering(node_of(&pod).into(), Some(Duration::from_secs(30))));
            sim.wait(3 * MINUTE);
            assert_eq!((count(sim, "on-demand"), count(sim, "spot")), (1, 0));
            sim.start_controller(&[]);
            sim.wait(20 * MINUTE);
            sim.wait_until("a spot node", || count(sim, "spot") == 1);
            now().duration_since(evicted).as_mins()
        });
        assert_eq!(minutes, [30, 60]);
    });
}

#[test]
fn a_small_spot_pool_can_always_buy_and_replace_one_node_for_its_pod() {
    script(&[], |sim| {
        let spot = with_capacity_types(pool("default", &[]), &["spot"]);
        let shares = json!({"spot": {"maxOfferingPercent": 15}});
        sim.apply([policy("spot", shares), spot, deployment("web", 1, "500m", "30Gi")]);
        sim.wait_for_pods("web", 1);
        let old = sim.wait_for_claims(1).remove(0);
        sim.patch(NodePool, "default", relabel("a"));
        sim.wait_until_gone(NodeClaim, &old.name);
        sim.wait_for_pods("web", 1);
    });
}
