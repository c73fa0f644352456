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
fn after_the_upgrade(has_old_crds: bool, steps: impl FnOnce(&Simulation) + Send + 'static) {
    let dump: Dump =
        serde_json::from_slice(&fs::read(Path::new(RELEASE).join("cluster.json")).unwrap()).unwrap();
    tenon_sim::script(Setup { seed: seed(), ..dump.setup() }, move |sim| {
        if has_old_crds {
            sim.begin(Fault::OldCrds);
        }
        dump.restore(sim).unwrap();
        // The auditor does not know of the pause that the dump holds.
        sim.waive_promise(8);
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
    carry_on(false);
}

#[test]
fn the_same_holds_with_the_crds_of_6d6d258() {
    carry_on(true);
}

fn carry_on(has_old_crds: bool) {
    after_the_upgrade(has_old_crds, |sim| {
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

/// Adds to `problems` each way in which `new` is more than `old` with optional fields outside the status. A stored
/// object is then still valid. And the controller writes no status that an old CRD would prune, again and again.
fn compare(path: &str, old: &Value, new: &Value, problems: &mut Vec<String>) {
    match (old, new) {
        (Value::Object(old_fields), Value::Object(new_fields)) => {
            let is_properties = path.ends_with(".properties");
            for key in old_fields.keys().chain(new_fields.keys()).collect::<BTreeSet<_>>() {
                let (path, was, is) = (format!("{path}.{key}"), &old[key], &new[key]);
                let is_harmless = match key.as_str() {
                    // `required` is compared like any keyword, so a new field is optional.
                    _ if is_properties => {
                        let is_modelled = path.ends_with(".status.properties.imageVersions");
                        // It is written only for `spec.capacityReservation`, which the old CRDs do not store.
                        let is_never_written = path.ends_with(".status.properties.capacityReservations");
                        was.is_null()
                            && is.get("default").is_none()
                            && (is_modelled || is_never_written || !path.contains(".status."))
                    }
                    "description" => true,
                    "pattern" => was
                        .as_str()
                        .zip(is.as_str())
                        .is_some_and(|(was, is)| is.starts_with(&format!("{was}|"))),
                    "x-kubernetes-validations" => rules_concern_only_new_fields(was, is, &old["properties"]),
                    _ => false,
                };
                if !is_harmless {
                    compare(&path, was, is, problems);
                }
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| compare(path, old, new, problems));
        }
        _ if old == new => {}
        _ => problems.push(path.to_owned()),
    }
}

fn rules_concern_only_new_fields(old: &Value, new: &Value, old_fields: &Value) -> bool {
    let [old, new] = [old, new].map(|rules| rules.as_array().cloned().unwrap_or_default());
    let passes_without_a_new_field = |rule: &Value| {
        let guard =
            rule["rule"].as_str().and_then(|rule| rule.strip_prefix("!has(self.")?.split_once(") || "));
        guard.is_some_and(|(field, _)| !field.contains('.') && old_fields.get(field).is_none())
    };
    old.iter().all(|rule| new.contains(rule))
        && new.iter().all(|rule| old.contains(rule) || passes_without_a_new_field(rule))
}

/// The simulator has no schemas. `Fault::OldCrds` prunes one field, and stands for the old CRDs only while this holds.
#[test]
fn todays_crds_only_add_optional_fields_to_those_of_6d6d258() {
    let read = |path: &Path| -> Value { serde_saphyr::from_str(&fs::read_to_string(path).unwrap()).unwrap() };
    let today = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crds");
    let files: Vec<_> = fs::read_dir(Path::new(RELEASE).join("crds")).unwrap().map(Result::unwrap).collect();
    assert!(!files.is_empty());
    let mut problems = Vec::new();
    for file in files {
        let name = file.file_name();
        compare(&name.to_string_lossy(), &read(&file.path()), &read(&today.join(&name)), &mut problems);
    }
    assert_eq!(problems, [""; 0], "test today's controller against the old CRDs");
}

#[test]
fn any_other_change_to_a_crd_is_noticed() {
    let crd = |spec: &Value, status: &Value| json!({"properties": {"spec": spec, "status": status}});
    let with_a = |a: Value| json!({"properties": {"a": a}});
    let plain = with_a(json!({"pattern": "^a$"}));
    let ruled =
        |rule| json!({"properties": plain["properties"], "x-kubernetes-validations": [{"rule": rule}]});
    let with_b = |b| json!({"properties": {"a": {"pattern": "^a$"}, "b": b}});
    for (spec, status, is_harmless) in [
        (with_b(json!({})), &plain, true),
        (with_a(json!({"pattern": "^a$|^b$"})), &plain, true),
        (ruled("!has(self.b) || false"), &plain, true),
        (plain.clone(), &with_b(json!({})), false),
        (with_b(json!({"default": 1})), &plain, false),
        (json!({"properties": with_b(json!({}))["properties"], "required": ["b"]}), &plain, false),
        (json!({"properties": {}}), &plain, false),
        (with_a(json!({"pattern": "^b$"})), &plain, false),
        (ruled("!has(self.a) || false"), &plain, false),
    ] {
        let mut problems = Vec::new();
        compare("crd", &crd(&plain, &plain), &crd(&spec, status), &mut problems);
        assert_eq!(problems.is_empty(), is_harmless, "{spec} {status}: {problems:?}");
    }
}
