//! What the simulated Azure sells, and the pools and classes that buy from it.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tenon_api::{
    Term,
    names::{ON_DEMAND, SPOT},
};
use tenon_planner::{InstanceType, Pool, launch};
use tenon_report::simulate::Scenario;
use tenon_sandbox::{Size, azure::OtherPrices};

/// The fields of a class that shape its sizes, and mean the same in an AKSNodeClass.
const SHAPING_FIELDS: [&str; 3] = ["osDiskSizeGB", "osDiskType", "ultraSSDEnabled"];

/// The built-in sizes that some pool allows, at their prices before any overlay.
pub fn sizes(scenario: &Scenario) -> Vec<Size> {
    let allowed: BTreeSet<_> = scenario
        .snapshot
        .pools
        .iter()
        .flat_map(launch::offerings)
        .map(|choice| choice.instance_type)
        .collect();
    let priced = |mut size: Size| {
        let listed: &InstanceType =
            scenario.list_catalogs.iter().find_map(|catalog| catalog.get(&size.name))?;
        let price = |kind| {
            let offering = listed.offerings.iter().find(|it| it.capacity_type() == kind)?;
            Some(offering.price? - listed.billing.disk_price)
        };
        let savings_plan =
            [Term::P1Y, Term::P3Y].map(|term| listed.billing.savings_plan_rates.get(&term).copied());
        (size.price, size.other_prices) =
            (price(ON_DEMAND), Some(OtherPrices { spot: price(SPOT), savings_plan }));
        Some(size)
    };
    let is_reserved = |name: &str| {
        scenario.objects.iter().any(|it| {
            it["spec"]["reservedInstances"]["size"].as_str().is_some_and(|it| it.eq_ignore_ascii_case(name))
        })
    };
    let wanted = tenon_sim::scenario::all_sizes()
        .into_iter()
        .filter(|size| allowed.contains(&size.name) || is_reserved(&size.name));
    wanted.filter_map(priced).collect()
}

/// Each pool, with the fields of its class.
pub fn pools(scenario: &Scenario) -> Vec<(Value, Value)> {
    let with_class = |(pool, (spec, is_own)): (&Pool, &(Value, bool))| {
        let mut fields =
            json!({"maxPods": pool.catalog.instance_types().first().map(|size| size.allocatable.pods)});
        for name in SHAPING_FIELDS.into_iter().chain(is_own.then_some("kubelet")) {
            fields[name] = spec[name].clone();
        }
        let metadata =
            json!({"name": pool.name(), "labels": pool.object.metadata.labels.clone().unwrap_or_default()});
        (json!({"kind": "NodePool", "metadata": metadata, "spec": pool.object.spec}), fields)
    };
    scenario.snapshot.pools.iter().zip(&scenario.class_specs).map(with_class).collect()
}
