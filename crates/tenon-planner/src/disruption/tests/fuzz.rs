//! Annotations that anyone can edit. Whatever they say, nothing panics, the budget holds, and no halt is lost.

use proptest::{prelude::*, string::string_regex};
use tenon_api::{HaltReason, Stored};

use super::{rollouts::TIMEOUTS, *};
use crate::{
    Stage,
    disruption::{CapReason, Progress, RunningCommand, progress, rollout},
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
    fn fuzz_no_stored_record_breaks_the_budget_or_lifts_a_halt(
        rollout in stored(concat!(
            r#"\{("replaced":#,)?("lastReplacedAt":@,)?("failures":#,)?"#,
            r#"("halt":\{"fault":"PodsNotReady","message":"é","until":@,"generation":[12]\},)?"#,
            r#"("moves":\{"(a|b|gone)":\{"since":@,"ready":\{"default/web":#\}\}\},)?"#,
            r#"("drained":\{"a":@\},)?"#,
            r#"("consolidating":\{"since":@,"demand":\[6000,6442450944\],"cost":-?#\},)?"#,
            r#"("setback":\{"demand":\[6000,6442450944\],"count":#,"until":@\},)?"revision":"[12]"\}"#,
        )),
        record in stored(concat!(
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
        cluster.annotate("a", annotation::DISRUPTION, record);
        cluster.node("a").stage = Stage::Leaving;
        let (decision, is_damaged) = (cluster.decide(), matches!(cluster.pool().rollout(), Stored::Unreadable(_)));
        prop_assert!(decision.commands.len() <= 1);
        // A damaged record may have had a halt, so it must keep every node as a halt does.
        let is_halted = cluster.pool().rollout().or_default().halt(at(0)).is_some();
        let must_keep = is_damaged || is_halted;
        prop_assert!(!must_keep || decision.commands.is_empty());
        for name in ["b", "c"] {
            let blames_record = matches!(
                decision.kept.get(name),
                Some(KeepReason::Limited { limit: CapReason::Unreadable { .. }, .. })
            );
            prop_assert_eq!(blames_record, is_damaged);
        }

        let (snapshot, now) = (cluster.snapshot.clone(), cluster.now);
        for started in RunningCommand::all(&snapshot) {
            let step = progress(&snapshot, &cluster.options, &started, TIMEOUTS.timeout, now);
            prop_assert!(!is_damaged || matches!(step, Progress::Abort(_)));
            cluster.annotate("a", annotation::DISRUPTION, started.record.to_json());
            prop_assert_eq!(cluster.node("a").disruption(), Some(started.record));
        }
        let pool = cluster.pool();
        let mut rollout = pool.rollout().or_default();
        rollout::begin_drain(&mut rollout, &snapshot, pool, &snapshot.nodes[0], Drifted, now);
        rollout::advance(&mut rollout, &snapshot, pool, Some("1"), &TIMEOUTS, now);
        rollout::fail(&mut rollout, pool, HaltReason::ReplacementFailed, "no", &TIMEOUTS, now);
        prop_assert!(rollout.halt(now).is_some());
        rollout.write(&mut pool.metadata);
        prop_assert_eq!(pool.rollout().or_default(), rollout);
    }
}
