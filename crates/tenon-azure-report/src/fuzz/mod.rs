//! Valid files with a few values or bytes changed, taken through all that the offline commands do.

use std::{fs, path::PathBuf, sync::LazyLock};

use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};
use tempfile::TempDir;
use tenon_planner::disruption::{self, DisruptionOptions};
use tenon_report::{
    cluster::{CatalogSource, Cluster, Kinds, Reader, read_files},
    explain::Explainer,
    input::catalog_file::{self, CatalogFile},
    output::{Page, Report},
    plan::{PlanReport, plan_workloads},
    savings::SavingsReport,
    status::StatusReport,
};

use crate::{OfflineAzure, aks, migration::Migration, setup::Setup};

const CLUSTER_TEXT: &str = include_str!("cluster.yaml");
const CATALOG_TEXT: &str = include_str!("catalog.yaml");
static CLUSTER: LazyLock<Value> =
    LazyLock::new(|| serde_saphyr::from_multiple::<Value>(CLUSTER_TEXT).unwrap().into());
static CATALOG: LazyLock<Value> = LazyLock::new(|| serde_saphyr::from_str(CATALOG_TEXT).unwrap());

const ODD_TEXT: &str = "|-1|0|0s|1n|7Ei|1e30|-?9223372036854775807m?|2562047h|Never|[-+]?(0|100|99999999999)%|\
                        (9999-12-30|0000-01-01)T00:00:00Z|0 0 30 2 \\*|In|NotIn|Exists|DoesNotExist|Gt|Lt|\\PC{1,3}|é{300}";

#[derive(Clone, Debug)]
enum Change {
    /// An extreme number in place of a number, or odd text in place of text. Both still deserialize.
    Extreme(Value, String),
    Replace(Value),
    /// Another part of the same input.
    Graft(Index),
    /// Serde reads a struct from a list of its fields too.
    DropKeys,
}

fn changes() -> impl Strategy<Value = Vec<(Index, Change)>> {
    // No count lies between 7 and the limit on replicas, where a case would only be slow.
    let numbers =
        json!([0, -1, 7, 0.5, 1e-300, 1e300, i32::MAX, i32::MIN, u32::MAX, i64::MAX, i64::MIN, u64::MAX]);
    let others = json!([null, null, true, 1, "a", [], {}, [null], [[]], {"a": {}}]);
    let one_of = |values: Value| prop::sample::select(values.as_array().unwrap().clone());
    let change = prop_oneof![
        12 => (one_of(numbers), ODD_TEXT).prop_map(|(number, text)| Change::Extreme(number, text)),
        3 => one_of(others).prop_map(Change::Replace),
        2 => any::<Index>().prop_map(Change::Graft),
        1 => Just(Change::DropKeys),
    ];
    prop::collection::vec((any::<Index>(), change), 1..4)
}

/// The JSON pointer of the value, and of all within it.
fn pointers(value: &Value, own: String) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, field)| (key.replace('/', "~1"), field));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(at, item)| (at.to_string(), item));
    let mut all: Vec<_> =
        fields.chain(items).flat_map(|(step, child)| pointers(child, format!("{own}/{step}"))).collect();
    all.push(own);
    all
}

fn changed(valid: &Value, changes: &[(Index, Change)]) -> String {
    let (mut value, all) = (valid.clone(), pointers(valid, String::new()));
    let mut leaves = all.clone();
    leaves.retain(|pointer| valid.pointer(pointer).is_some_and(|leaf| leaf.is_number() || leaf.is_string()));
    for (at, change) in changes {
        let among = if matches!(change, Change::Extreme(..)) { &leaves } else { &all };
        let Some(part) = value.pointer_mut(at.get::<String>(among)) else { continue };
        *part = match change {
            Change::Extreme(number, _) if part.is_number() => number.clone(),
            Change::Extreme(_, text) => json!(text),
            Change::Replace(other) => other.clone(),
            Change::Graft(from) => json!(valid.pointer(from.get::<String>(&all))),
            Change::DropKeys => {
                part.as_object().into_iter().flat_map(|fields| fields.values().cloned()).collect()
            }
        };
    }
    format!("{value:#}")
}

struct Files {
    dir: TempDir,
    cluster: [PathBuf; 1],
    catalog: PathBuf,
}

impl Files {
    fn new(cluster: impl AsRef<[u8]>, catalog: impl AsRef<[u8]>) -> Self {
        let dir = TempDir::new().unwrap();
        let files = Self { cluster: [dir.path().join("cluster")], catalog: dir.path().join("catalog"), dir };
        fs::write(&files.cluster[0], cluster).unwrap();
        fs::write(&files.catalog, catalog).unwrap();
        files
    }

    /// Runs each command, and returns the plan's report.
    fn report(&self, is_builtin: bool) -> anyhow::Result<Value> {
        let source = if is_builtin {
            CatalogSource::Builtin { region: None, retail: None }
        } else {
            CatalogSource::File(self.catalog.clone())
        };
        let (now, options, page) =
            ("2026-01-02T00:00:00Z".parse()?, DisruptionOptions::default(), &mut Page::default());
        let mut cluster = Cluster::<OfflineAzure>::from_files(&self.cluster, "default", drop)?;
        let (mut snapshot, plan) = plan_workloads(&mut cluster, &source, &options.planner, now)?;
        let plan = PlanReport::of(&mut cluster, &snapshot, &plan, &source, &options.planner, now)?;
        plan.write(page);

        snapshot.pending.clear();
        StatusReport::new(&cluster.index, &snapshot, None, now, Vec::new()).write(page);
        SavingsReport::new(&snapshot, &disruption::savings(&snapshot, &options, now), Vec::new(), Vec::new())
            .write(page);
        let explainer = Explainer {
            index: &cluster.index,
            snapshot: &snapshot,
            options: &options,
            lacks_leader: false,
            now,
        };
        let explanations =
            [explainer.pod("default/running"), explainer.node("Node", "a"), explainer.pool("main")];
        explanations.iter().flatten().for_each(|explanation| explanation.write(page));
        Ok(json!(plan))
    }

    fn migrate(&self) -> anyhow::Result<usize> {
        let mut migration = Migration::new("-tenon".into(), None);
        let reader: &mut Reader = &mut |kind, object, unknown| migration.add(kind, object, unknown);
        read_files(&Kinds::of::<OfflineAzure>(), &self.cluster, "default", reader, drop)?;
        Ok(migration.finish().manifests.len())
    }

    /// Only reading may fail, and its error names the file. Any other error, such as a plan that fails its check,
    /// fails the test.
    fn assert_ok_or_names_file<T>(&self, outcome: anyhow::Result<T>) {
        if let Err(error) = outcome {
            assert!(error.to_string().starts_with(self.dir.path().to_str().unwrap()), "{error}");
        }
    }
}

#[test]
fn the_undamaged_files_reach_the_planner() {
    let files = Files::new(CLUSTER_TEXT, CATALOG_TEXT);
    let plan = files.report(false).unwrap();
    assert!(plan["unschedulable"] == json!([]) && plan["nodeClaims"] != json!([]), "{plan:#}");
    assert_eq!(files.migrate().unwrap(), 2);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn fuzz_odd_values_in_manifests(changes in changes(), is_builtin in prop::bool::weighted(0.03)) {
        let files = Files::new(changed(&CLUSTER, &changes), CATALOG.to_string());
        files.assert_ok_or_names_file(files.report(is_builtin));
        files.assert_ok_or_names_file(files.migrate());
    }

    #[test]
    fn fuzz_odd_bytes_in_manifests(at: Index, length in 0..4_usize, bytes in r#"[-:#&*!|>{}\[\]"', \t\r\n]{0,3}|(?s:.)"#) {
        let mut text = CLUSTER_TEXT.as_bytes().to_vec();
        let start = at.index(text.len() - length);
        text.splice(start..start + length, bytes.into_bytes());
        let files = Files::new(text, CATALOG.to_string());
        files.assert_ok_or_names_file(files.report(false));
    }

    #[test]
    fn fuzz_odd_values_in_an_aks_cluster(changes in changes()) {
        match aks::tests::read_bytes(changed(&aks::tests::changed(json!({})), &changes), None) {
            Ok(cluster) => drop(Setup::new(&cluster, "tenon-system")),
            Err(error) => prop_assert!(error.starts_with("FILE:"), "{error}"),
        }
    }

    #[test]
    fn fuzz_odd_values_in_a_catalog(changes in changes()) {
        let files = Files::new(CLUSTER.to_string(), changed(&CATALOG, &changes));
        let export = || catalog_file::read(&files.catalog).map(|(catalog, source)| json!(CatalogFile::new(&catalog, source)));
        match export() {
            Ok(exported) => {
                files.report(false).unwrap();
                fs::write(&files.catalog, exported.to_string()).unwrap();
                prop_assert_eq!(export().unwrap(), exported);
            }
            refused => files.assert_ok_or_names_file(refused),
        }
    }
}
