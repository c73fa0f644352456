//! The same scenarios in the simulator and in the sandbox, under the same auditor. A model that is wrong in
//! Tenon's favour shows as a different outcome.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::StreamExt;
use jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde_json::json;
use tenon_sandbox::LoggedRequest;
use tenon_sim::{
    Auditor, Kind, Object, Outcome,
    scenario::{Action, Scenario, Step, Target, named},
};
use tokio::task::JoinSet;

use crate::harness::{Cluster, wait_for};

/// Longer than the scenarios' `--consolidation-validation` and `--disruption-backoff`.
const QUIET: Duration = Duration::from_secs(6);
const SEEDS: u64 = 3;

/// Longer than a watch lags, and shorter than a VM takes to boot.
const WATCH_LAG: Duration = Duration::from_secs(1);

enum Seen {
    Object(Kind, String, Option<Arc<Object>>),
    Write(LoggedRequest),
}

/// Watches and request logs arrive apart, and the auditor must have them in the order in which things happened.
type Timeline = Arc<Mutex<Vec<(Timestamp, Seen)>>>;

/// Shows the auditor all that happened before `until`.
fn replay(timeline: &Timeline, until: Timestamp, auditor: &mut Auditor) {
    let mut due: Vec<_> = timeline.lock().unwrap().extract_if(.., |(time, _)| *time < until).collect();
    due.sort_by_key(|(time, _)| *time);
    for (_, seen) in due {
        match seen {
            Seen::Object(kind, name, object) => auditor.saw_object(kind, &name, object),
            Seen::Write(write) => auditor.saw_write(&write),
        }
    }
}

async fn mirror(cluster: kube::Client, kind: Kind, timeline: Timeline) {
    let (group, version) = kind.api_version().rsplit_once('/').unwrap_or(("", kind.api_version()));
    let resource = ApiResource::from_gvk_with_plural(
        &kube::api::GroupVersionKind::gvk(group, version, kind.name()),
        kind.plural(),
    );
    let api = Api::<DynamicObject>::all_with(cluster, &resource);
    let mut events = watcher::watcher(api, watcher::Config::default()).default_backoff().boxed();
    let (mut known, mut listed) = (BTreeSet::new(), BTreeSet::new());
    let see =
        |name, object| timeline.lock().unwrap().push((Timestamp::now(), Seen::Object(kind, name, object)));
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => known.append(&mut listed),
            Ok(Event::Apply(object) | Event::InitApply(object)) => {
                listed.insert(object.name_any());
                see(object.name_any(), Some(Object::new(kind, json!(object))));
            }
            Ok(Event::Delete(object)) => {
                listed.remove(&object.name_any());
                see(object.name_any(), None);
            }
            Ok(Event::InitDone) => {
                std::mem::take(&mut known).difference(&listed).for_each(|name| see(name.clone(), None));
            }
            Err(_) => {}
        }
    }
}

async fn act(cluster: &Cluster, auditor: &mut Auditor, mut action: Action) {
    if let Some((kind, target)) = action.target() {
        assert!(auditor.resolve(kind, target));
    }
    auditor.saw_action(&action);
    match action {
        Action::Apply(object) => cluster.create(&[object]),
        Action::Patch(kind, Target::Named(name), patch) => {
            cluster.patch(&format!("{}/{name}", kind.plural()), &patch)
        }
        Action::Delete(kind, Target::Named(name)) => {
            drop(cluster.run(&format!("delete {}/{name} --wait=false", kind.plural())))
        }
        Action::Azure(fault) => cluster.fault(fault).await,
        other => panic!("the sandbox cannot {other}"),
    }
}

async fn run_in_sandbox(Scenario { setup, steps }: Scenario) -> Outcome {
    let flags: Vec<_> = setup.flags.iter().map(String::as_str).collect();
    let cluster =
        Cluster::with(&["--api-proxy", "--boot-delay", &format!("{:?}", setup.boot_delay)], &flags).await;
    let (mut auditor, timeline, mut watches) = (Auditor::new(&setup), Timeline::default(), JoinSet::new());
    for kind in
        [Kind::Pod, Kind::Node, Kind::NodeClaim, Kind::NodePool, Kind::Deployment, Kind::PodDisruptionBudget]
    {
        watches.spawn(mirror(cluster.client(), kind, timeline.clone()));
    }
    let (mut read, mut outcome) = ((0, 0), Outcome::default());
    for step in steps {
        match step {
            Step::Do(action) => act(&cluster, &mut auditor, action).await,
            Step::Heal => {}
            Step::Settle => {
                let began = std::time::Instant::now();
                outcome = wait_for("the cluster to come to rest", async || {
                    let asked = Timestamp::now();
                    let (azure, kubernetes) = (
                        cluster.requests_from(read.0).await.unwrap(),
                        cluster.cluster_writes_from(read.1).await.unwrap(),
                    );
                    read = (read.0 + azure.len(), read.1 + kubernetes.len());
                    let resources = cluster.resources().await.unwrap();
                    let writes = azure.into_iter().chain(kubernetes).filter(|it| it.is_write());
                    timeline.lock().unwrap().extend(writes.map(|it| (it.time + WATCH_LAG, Seen::Write(it))));
                    replay(&timeline, asked, &mut auditor);
                    auditor.check().unwrap_or_else(|breach| panic!("{breach}"));
                    auditor.check_rest(&resources, QUIET).map_err(|breach| breach.message)?;
                    // The last step may not have caused its first write yet.
                    (began.elapsed() > QUIET
                        && !timeline.lock().unwrap().iter().any(|(_, it)| matches!(it, Seen::Write(_))))
                    .then(|| auditor.outcome(&resources))
                    .ok_or(String::new())
                })
                .await;
            }
            other => panic!("the sandbox cannot {other:?}"),
        }
    }
    outcome
}

async fn compare(name: &str) {
    let scenario = |seed| named::scenario(name, seed).unwrap();
    let reports = (0..SEEDS).map(|seed| tenon_sim::run(scenario(seed)).unwrap());
    let simulated: Vec<_> =
        reports.map(|report| report.breach.map_or(report.outcome, |breach| panic!("{breach}"))).collect();
    let real = run_in_sandbox(scenario(0)).await;
    println!("{name}\n  sandbox: {}\n  simulator: {}", json!(real), json!(simulated));

    // The way there depends on races, which the two need not decide alike. The fleet at the end does not.
    let is_alike =
        |outcome: &Outcome| outcome.vms == real.vms && (outcome.hourly_cost - real.hourly_cost).abs() < 1e-6;
    assert!(simulated.iter().any(is_alike), "the fleets differ");
    let counts: [fn(&Outcome) -> usize; 2] = [|it| it.vms_bought, |it| it.evictions];
    for count in counts {
        let (least, most) =
            (simulated.iter().map(count).min().unwrap(), simulated.iter().map(count).max().unwrap());
        assert!((least / 2..=most * 2).contains(&count(&real)), "the purchases or the evictions differ");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_scale_up_ends_alike_in_the_simulator_and_the_sandbox() {
    compare("scale-up").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_scale_down_ends_alike_in_the_simulator_and_the_sandbox() {
    compare("scale-down").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rollout_ends_alike_in_the_simulator_and_the_sandbox() {
    compare("rollout").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_deleted_node_ends_alike_in_the_simulator_and_the_sandbox() {
    compare("deleted-node").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_shortage_ends_alike_in_the_simulator_and_the_sandbox() {
    compare("no-capacity").await;
}
