//! Quantities and annotations as anyone may write them, carried through a plan and its check.

use jiff::Timestamp;
use proptest::{prelude::*, string::string_regex};
use tenon_api::{Quantity, names::annotation};

use super::*;
use crate::Effort;

/// Mostly an amount that fits a node, and else one at some extreme.
fn quantity() -> impl Strategy<Value = String> {
    let extreme = r"-?([0-9]{1,20}(\.[0-9]{1,20})?([KGE]i|[nmE]|e-?[0-9]{1,9})?|922337203685477580[67]m?|0)";
    prop_oneof![3 => string_regex("[0-9]{1,3}m|[0-2]").unwrap(), 1 => string_regex(extreme).unwrap()]
}

fn amounts() -> impl Strategy<Value = Value> {
    let name = prop::sample::select(&["cpu", "memory", "x/gpu"][..]);
    prop::collection::btree_map(name, quantity(), 0..3).prop_map(|amounts| json!(amounts))
}

proptest! {
    #[test]
    fn fuzz_any_quantities_give_a_plan_that_passes_the_checker(
        [first, second, daemon, limits] in prop::array::uniform4(amounts()),
        gpus in quantity(),
    ) {
        let asking = |amounts| json!({"containers": [{"name": "c", "resources": {"requests": amounts}}]});
        let mut sold = [2, 8].map(|cpu| size("d", cpu, 4, "amd64", 0.05));
        let gpus = gpus.parse::<Quantity>().unwrap().amount("x/gpu").max(0);
        sold[1].allocatable.set("x/gpu", gpus);
        sold[1].capacity.set("x/gpu", gpus);
        let catalog = Arc::new(Catalog::new(sold));
        let mut scenario = Scenario::new([Pool { catalog, ..pool("default", json!({"limits": limits})) }])
            .node(node("old", "d2", "a", pods("old", 1, 0, asking(&second))))
            .daemon_set("logs", 0, asking(&daemon))
            .pending("a", 2, 0, asking(&first))
            .pending("b", 1, 0, asking(&second));
        scenario.options.effort = Effort::Quick;
        scenario.plan();
    }

    #[test]
    fn fuzz_only_true_or_a_duration_protects_a_pod(
        text in string_regex(r"true|[-+]?([0-9]{0,25}(\.[0-9]{0,9})?(ns|s|m|h|[dé ])?){1,2}").unwrap(),
        (started, age) in any::<(u32, u32)>(),
    ) {
        let annotations = json!({annotation::DO_NOT_DISRUPT: text, annotation::POD_DELETION_COST: text});
        let started = Timestamp::from_second(started.into()).unwrap();
        let object = json!({"metadata": {"annotations": annotations}, "status": {"startTime": started}});
        let pod = Shapes::default().pod(&serde_json::from_value(object).unwrap()).unwrap();
        let protects = text == "true" || tenon_api::parse_duration(&text).is_ok_and(|time| !time.is_zero());
        prop_assert_eq!(pod.is_protected(started), protects);
        prop_assert!(protects || !pod.is_protected(started + std::time::Duration::from_secs(age.into())));
        let node = Node { pods: vec![Arc::new(pod)], ..Node::new("n", crate::Stage::Running) };
        prop_assert!((1.0..=11.0).contains(&crate::disruption::disruption_cost(&node)));
    }
}
