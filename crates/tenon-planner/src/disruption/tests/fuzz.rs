//! Annotations that anyone can edit. Whatever they say, nothing panics and the budget holds.

use proptest::{prelude::*, string::string_regex};

use super::{rollouts::PACE, *};
use crate::{
    Stage,
    disruption::{Fault, Mark, Rollout, Started, progress},
};

const COUNT: &str = "([0-3]|[0-3]|[1-9][0-9]{0,20}|18446744073709551615)";
const TIME: &str =
    r#""((2027-01-15T0[78]:[0-5]0:00|9999-12-30T22:00:00|-009999-01-02T01:59:59)(\.[0-9]{1,9})?Z)""#;

/// JSON of a pattern in which `#` is a count and `@` a time, or now and then any text.
fn stored(pattern: &str) -> impl Strategy<Value = String> + use<> {
    let pattern = pattern.replace('#', COUNT).replace('@', TIME);
    let anything = prop::collection::vec(any::<char>(), 0..24).prop_map(String::from_iter);
    prop_oneof![9 => string_regex(&pattern).unwrap(), 1 => anything]
}

proptest! {
    #[test]
    fn fuzz_no_stored_rollout_or_mark_breaks_the_budget(
        rollout in stored(concat!(
            r#"\{("replaced":#,)?("lastReplacedAt":@,)?("failures":#,)?"#,
            r#"("halt":\{"fault":"PodsNotReady","message":"é","until":@,"generation":[12]\},)?"#,
            r#"("moves":\{"(a|b|gone)":\{"since":@,"ready":\{"default/web":#\}\}\},)?"#,
            r#"("drained":\{"a":@\},)?"#,
            r#"("consolidating":\{"since":@,"demand":\[6000,6442450944\],"cost":-?#\},)?"#,
            r#"("setback":\{"demand":\[6000,6442450944\],"count":#,"until":@\},)?"revision":"[12]"\}"#,
        )),
        mark in stored(concat!(
            r#"\{"command":"x","reason":"(Drifted|Empty|Underutilized)","since":@,"place":#"#,
            r#"(,"queued":true)?(,"replacements":\[("(a|b|gone)")?\])?\}"#,
        )),
    ) {
        let mut cluster = Cluster::new();
        cluster.disruption(json!({"budgets": [{"nodes": "2"}]}));
        cluster.policy(json!({"maxNodesPerHour": 9, "canary": {"nodes": 3, "soak": "9999999h"}}));
        for name in ["a", "b", "c"] {
            cluster.add(name, "d2", [pod("web", 2)]);
            cluster.drift(name, "ImageDrift");
        }
        cluster.pool().metadata.annotations = Some([(annotation::ROLLOUT.into(), rollout)].into());
        cluster.annotate("a", annotation::DISRUPTION, mark);
        cluster.node("a").stage = Stage::Leaving;
        prop_assert!(cluster.decide().commands.len() <= 1);

        let (snapshot, now) = (cluster.snapshot.clone(), cluster.now);
        for started in Started::all(&snapshot) {
            progress(&snapshot, &cluster.rules, &started, PACE.timeout, now);
            cluster.annotate("a", annotation::DISRUPTION, started.mark.to_json());
            prop_assert_eq!(Mark::of(cluster.node("a")), Some(started.mark));
        }
        let pool = cluster.pool();
        let mut rollout = Rollout::of(pool);
        rollout.begin_drain(&snapshot, pool, &snapshot.nodes[0], Drifted, now);
        rollout.advance(&snapshot, pool, Some("1"), &PACE, now);
        rollout.fail(pool, Fault::ReplacementFailed, "no", &PACE, now);
        prop_assert!(rollout.halt(now).is_some());
        pool.metadata.annotations = rollout.to_json().map(|json| [(annotation::ROLLOUT.into(), json)].into());
        prop_assert_eq!(Rollout::of(pool), rollout);
    }
}
