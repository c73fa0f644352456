//! Today's controller carries on with a cluster that release 6d6d258 left in the middle of its work.
//!
//! `fixtures/capture` read the cluster out of that release's sandbox. It is under `tenon pause --all`, and each of
//! its pools has one pod:
//!
//! | Pool | State |
//! |---|---|
//! | `steady` | Nothing to do |
//! | `halted` | Its node is drifted, and the rollout is halted for an hour |
//! | `replacing` | Its node is drifted, and the replacement is booting |
//! | `draining` | Its node is replaced and deleted, and do-not-disrupt holds up the drain |
//! | `booting` | Its first node is booting |

use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

use parking_lot::Mutex;
use tenon_sim::Dump;

use crate::support::*;

const RELEASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/6d6d258");

fn with_condition(claims: &[Arc<Object>], condition: &str) -> BTreeSet<String> {
    claims
        .iter()
        .filter(|claim| claim.true_since(condition).is_some())
        .map(|claim| claim.name.clone())
        .collect()
}

fn halt(sim: &Simulation) -> Value {
    let pool = sim.get(NodePool, "halted").unwrap();
    assert!(pool.true_since("RolloutHalted").is_some());
    pool.record("tenon.dev/rollout")["halt"]["until"].clone()
}

/// Restores the cluster and takes `steps`. Meanwhile nothing may drift, and nothing may be bought.
fn after_the_upgrade(steps: impl FnOnce(&Simulation) + Send + 'static) {
    let dump: Dump =
        serde_json::from_slice(&fs::read(Path::new(RELEASE).join("cluster.json")).unwrap()).unwrap();
    tenon_sim::script(Setup { seed: seed(), ..dump.setup() }, move |sim| {
        dump.restore(sim).unwrap();
        let claims = sim.all(NodeClaim);
        let drifted = with_condition(&claims, "Drifted");
        assert_eq!((claims.len(), drifted.len(), with_condition(&claims, "Initialized").len()), (7, 3, 5));
        assert_eq!(sim.resources().vms.len(), 7);
        let ever = Arc::new(Mutex::new((BTreeSet::new(), BTreeSet::new())));
        let seen = ever.clone();
        sim.observe(move |objects| {
            let claims: Vec<_> = objects.all(NodeClaim).filter(|it| it.name != THEIRS).cloned().collect();
            let (names, drifted) = &mut *seen.lock();
            names.extend(name_set(&claims));
            drifted.extend(with_condition(&claims, "Drifted"));
        });

        steps(sim);
        assert_eq!(*ever.lock(), (name_set(&claims), drifted), "a claim was made, or drifted");
        assert_eq!(sim.vms_bought(), 0);
        assert_eq!(sim.events(&event("Unreadable")), []);
        assert_no_errors_logged(sim);
    });
}

#[test]
fn the_pause_and_the_halt_of_6d6d258_hold_and_its_work_is_finished_after_a_resume() {
    after_the_upgrade(|sim| {
        let (claims, until) = (sim.all(NodeClaim), halt(sim));
        let pods = ["steady", "halted"].map(|app| sim.pods(app).remove(0));
        // From here on, only the pause holds up the drain.
        sim.patch(Pod, "draining-0", json!({"metadata": {"annotations": {DO_NOT_DISRUPT: null}}}));
        sim.wait_for_event(warning("Paused").on(NodePool, "steady"));
        sim.wait(6 * MINUTE);
        assert_eq!((removals(sim), halt(sim)), (Vec::new(), until.clone()));

        sim.act(Action::Pause(Pause::Off));
        sim.wait(20 * MINUTE);
        sim.settle(5 * MINUTE);
        let mut staying = &name_set(&claims) - &with_condition(&claims, "Drifted");
        staying.extend(name_set(&claims_of(sim, "halted")));
        assert_eq!(with_condition(&sim.wait_for_claims(5), "Initialized"), staying);
        for pool in ["steady", "halted", "replacing", "draining", "booting"] {
            assert_eq!(sim.wait_for_pods(pool, 1)[0].node_name(), claims_of(sim, pool)[0].node_name());
        }
        assert!(pods.iter().all(|pod| sim.get(Pod, &pod.name).unwrap().uid() == pod.uid()));
        assert_eq!((halt(sim), sim.outcome().evictions), (until, 2));
    });
}

fn without_descriptions(schema: Value) -> Value {
    match schema {
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(key, value)| key != "description" || !value.is_string());
            kept.map(|(key, value)| (key, without_descriptions(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_descriptions).collect(),
        other => other,
    }
}

/// The simulator has no schemas, so the test above speaks for a cluster with the old CRDs only while this holds.
#[test]
fn the_crds_of_6d6d258_accept_and_keep_what_todays_do() {
    let schemas = |root: &str| {
        let mut paths: Vec<_> =
            fs::read_dir(Path::new(root).join("crds")).unwrap().map(|it| it.unwrap().path()).collect();
        paths.sort();
        let read =
            |path| without_descriptions(serde_saphyr::from_str(&fs::read_to_string(path).unwrap()).unwrap());
        paths.into_iter().map(read).collect::<Vec<_>>()
    };
    let (old, new) = (schemas(RELEASE), schemas(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")));
    assert!(!old.is_empty());
    for crd in old {
        assert!(
            new.contains(&crd),
            "{} has changed: test today's controller against the old one",
            crd["metadata"]["name"]
        );
    }
}
