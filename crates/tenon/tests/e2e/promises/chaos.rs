//! Storms of seeded changes and faults, each followed by a calm in which all must come right.

use std::{
    fs,
    time::{Duration, Instant},
};

use fastrand::Rng;
use kube::ResourceExt;
use serde_json::{Value, json};
use tenon_api::names::{annotation, label};
use tenon_sandbox::{CatalogMode, Chaos, Eviction, Fault, NodeHealth};

use super::{
    auditor::{Auditor, budgeted_pool},
    setting,
    sightings::{BUDGETED, PROTECTED},
};
use crate::harness::{Cluster, objects::*, wait_until};

/// `hack/soak` draws its own.
const SEED: u64 = 1;
/// Longer than the ten seconds by which a claim's last pod event may be written late.
const QUIET: Duration = Duration::from_secs(12);
const OTHER_SMALL: &str = "Standard_D2s_v5";
/// A real cluster's waits, cut so that every deadline passes within a calm.
const FLAGS: &str = "--catalog-refresh 2s --azure-request-timeout 3s --azure-poll-interval 1s \
    --garbage-collection-interval 3s --orphan-grace 5s --batch-max-duration 3s --reservation-timeout 20s \
    --disruption-backoff 1s --disruption-timeout 45s --rollout-ready-timeout 20s --unavailable-size-ttl 5s";

#[derive(Clone, Copy, Debug)]
enum Step {
    Scale(&'static str, usize),
    Relabel(&'static str, u16),
    AddPool,
    DeletePool,
    RetireSize,
    Catalog(CatalogMode),
    FailScripts(u32),
    DisturbAzure(Chaos),
    FailClusterWrites(u64),
    /// The number picks among whatever nodes there are.
    EvictSpot(usize, Eviction),
    NotReady(usize),
    ExpireTokens,
    ExpireWatches,
    RestartApiServer,
    Kill,
    KillAtWrite(u32, bool),
}

/// Each kind of step at least once, in a random order, with the milliseconds to wait after it.
fn storm(dice: &mut Rng) -> Vec<(Step, u64)> {
    let outage = [CatalogMode::Error, CatalogMode::Empty, CatalogMode::Broken][dice.usize(..3)];
    let mut steps = vec![
        Step::Scale("web", dice.usize(5..10)),
        Step::Scale("web", dice.usize(..4)),
        Step::Scale("batch", dice.usize(1..7)),
        Step::Relabel("default", dice.u16(..)),
        Step::Relabel("spot", dice.u16(..)),
        Step::AddPool,
        Step::DeletePool,
        Step::RetireSize,
        Step::Catalog(outage),
        Step::Catalog(CatalogMode::Partial),
        Step::FailScripts(dice.u32(1..3)),
        Step::DisturbAzure(Chaos { seed: dice.u64(..), throttle: 0.1, error: 0.1, hang: 0.03, stale: 0.2 }),
        Step::FailClusterWrites(dice.u64(..)),
        Step::EvictSpot(dice.usize(..100), if dice.bool() { Eviction::Delete } else { Eviction::Deallocate }),
        Step::NotReady(dice.usize(..100)),
        Step::ExpireTokens,
        Step::ExpireWatches,
        Step::ExpireWatches,
        Step::RestartApiServer,
        Step::Kill,
        Step::KillAtWrite(dice.u32(1..30), dice.bool()),
        Step::KillAtWrite(dice.u32(1..30), dice.bool()),
    ];
    dice.shuffle(&mut steps);
    // Every storm begins with more empty nodes than their budget lets go at once.
    steps.insert(0, Step::Scale("batch", 1));
    steps.push(Step::Scale("batch", dice.usize(4..7)));
    let wait = |step, dice: &mut Rng| match step {
        // Long enough for three listings, after which a missing size is gone.
        Step::Catalog(CatalogMode::Partial) => 8000,
        Step::Scale("batch", 1) => 4000,
        _ => dice.u64(..3000),
    };
    steps.into_iter().map(|step| (step, wait(step, dice))).collect()
}

#[tokio::test]
#[ignore = "hack/soak runs it"]
async fn seeded_chaos_breaks_no_promise() {
    let seed = setting("TENON_CHAOS_SEED").unwrap_or(SEED);
    let length = Duration::from_mins(setting("TENON_CHAOS_MINUTES").unwrap_or(0));
    println!("chaos with seed {seed}; repeat it with: hack/soak chaos {} {seed}", length.as_secs() / 60);
    let flags: Vec<_> = FLAGS.split_whitespace().collect();
    let cluster = Cluster::with(&["--api-proxy", "--boot-jitter", "2s"], &flags).await;
    let spot = [
        requirement(label::CAPACITY_TYPE, &["spot"]),
        requirement(label::INSTANCE_TYPE, &[SMALL, OTHER_SMALL]),
    ];
    let pools = [
        budgeted_pool("default", &[SMALL, OTHER_SMALL, LARGE], 2),
        budgeted_pool("spot", &[], 1).with("spec.template.spec.requirements", json!(spot)),
    ];
    let mut auditor = Auditor::start(&cluster, &pools).await;
    cluster.create(&workloads());
    auditor.settle(Duration::ZERO, |_| true).await;

    let (mut dice, started, mut memory) = (Rng::with_seed(seed), Instant::now(), Vec::new());
    loop {
        // A kill hides a leak, so one process lives through the second half of a long run.
        let may_kill = length.is_zero() || started.elapsed() < length / 2;
        let mut unready = Vec::new();
        for (step, wait) in storm(&mut dice) {
            if may_kill || !matches!(step, Step::Kill | Step::KillAtWrite(..)) {
                println!("{:>5} s  {step:?}", started.elapsed().as_secs());
                take(step, &cluster, &auditor, &mut unready).await;
            }
            // The schedule's own spacing, not a wait for anything.
            tokio::time::sleep(Duration::from_millis(wait)).await;
            auditor.check().await;
        }
        calm(&cluster, &unready).await;
        auditor.settle(QUIET, |_| true).await;
        let controller = cluster.controller().await.unwrap();
        let heap = heap_kib(controller.pid.unwrap());
        memory.extend(heap.filter(|_| !may_kill).map(|heap| (controller.starts, heap)));
        let (seconds, vms, starts) = (started.elapsed().as_secs(), auditor.vms_bought(), controller.starts);
        println!("{seconds:>5} s  at rest: {vms} VMs bought, {starts} controller starts, heap {heap:?} KiB");
        if started.elapsed() >= length {
            break;
        }
    }
    assert_flat(&memory);
}

fn workloads() -> Vec<Value> {
    let protection = json!({annotation::DO_NOT_DISRUPT: "true"});
    vec![
        daemon_set("agent", "100m", "64Mi"),
        in_pool(deployment("web", 4, "1100m", "1Gi"), "default"),
        in_pool(deployment("batch", 4, "1200m", "1Gi"), "spot"),
        in_pool(deployment(BUDGETED, 4, "500m", "256Mi"), "default"),
        disruption_budget(BUDGETED, 1),
        in_pool(deployment(PROTECTED, 1, "300m", "256Mi"), "default")
            .with("spec.template.metadata.annotations", protection),
    ]
}

async fn take(step: Step, cluster: &Cluster, auditor: &Auditor<'_>, unready: &mut Vec<String>) {
    match step {
        Step::Scale(app, replicas) => cluster.scale(app, replicas),
        Step::Relabel(pool, team) => cluster.relabel(pool, &format!("team-{team}")),
        Step::AddPool => {
            cluster.create(&[pool("extra", &[SMALL]), in_pool(deployment("guest", 2, "1", "1Gi"), "extra")]);
        }
        Step::DeletePool => _ = cluster.run("delete nodepool/extra deployment/guest --ignore-not-found"),
        Step::RetireSize => {
            auditor.excuse(LARGE);
            cluster.fault(Fault::RetireSize { size: LARGE.into() }).await;
        }
        Step::Catalog(mode) => cluster.fault(Fault::Catalog { mode }).await,
        Step::FailScripts(count) => cluster.fault(Fault::FailCse { count }).await,
        Step::DisturbAzure(chaos) => cluster.fault(Fault::ArmChaos(chaos)).await,
        Step::FailClusterWrites(seed) => cluster.fault(Fault::ApiChaos { seed, error: 0.1 }).await,
        Step::EvictSpot(pick, policy) => {
            let vms = cluster.resources().await.unwrap().vms.into_iter();
            let spot: Vec<_> = vms.filter(|vm| vm.priority == "Spot").map(|vm| vm.name).collect();
            let Some(vm) = spot.into_iter().cycle().nth(pick) else { return };
            auditor.excuse(&vm);
            // Here and below, the controller may have removed it meanwhile.
            let _ = cluster.inject(Fault::EvictSpot { vm, policy: Some(policy) }).await;
        }
        Step::NotReady(pick) => {
            let nodes = cluster.nodes().await;
            let ours = nodes.iter().filter(|node| node.labels().contains_key("tenon.dev/azurenodeclass"));
            let Some(node) = ours.cycle().nth(pick).map(ResourceExt::name_any) else { return };
            unready.push(node.clone());
            let _ = cluster.inject(Fault::NodeHealth { node, health: NodeHealth::NotReady }).await;
        }
        Step::ExpireTokens => cluster.fault(Fault::ExpireTokens).await,
        Step::ExpireWatches => cluster.fault(Fault::ExpireWatches).await,
        Step::RestartApiServer => cluster.fault(Fault::RestartApiServer).await,
        Step::Kill => cluster.fault(Fault::KillController).await,
        Step::KillAtWrite(nth, after) => cluster.fault(Fault::KillAtWrite { nth, after }).await,
    }
}

async fn calm(cluster: &Cluster, unready: &[String]) {
    for fault in [
        Fault::CancelKill,
        Fault::ArmChaos(Chaos::default()),
        Fault::ApiChaos { seed: 0, error: 0.0 },
        Fault::Catalog { mode: CatalogMode::Ok },
        Fault::RestoreSize { size: LARGE.into() },
        Fault::FailCse { count: 0 },
    ] {
        cluster.fault(fault).await;
    }
    for node in unready {
        wait_until("the node to be healed or gone", async || {
            cluster.inject(Fault::NodeHealth { node: node.clone(), health: NodeHealth::Ready }).await.is_ok()
                || cluster.nodes().await.iter().all(|other| other.name_any() != *node)
        })
        .await;
    }
}

/// The resident memory that is not the mapped binary. Only Linux tells.
fn heap_kib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok())
}

/// The first storm of a process's life fills its caches. After that its heap may grow by a tenth.
fn assert_flat(memory: &[(u32, u64)]) {
    if let [(starts, _), (_, warm), .., (last_starts, last)] = memory {
        assert_eq!(starts, last_starts, "the controller died by itself");
        assert!(last * 10 <= warm * 11, "the heap grew, in KiB by start: {memory:?}");
    }
}
