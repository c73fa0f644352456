//! Several replicas, with the lease that Tenon ships with.

use std::{fs, path::Path, process::ExitStatus, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::Api;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tenon_sandbox::{Fault, ResourceKind};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::harness::{
    Cluster, TENON,
    objects::*,
    tools::{Background, free_ports, get},
    wait_for, wait_until,
};

const BURST: usize = 12;

/// Each of Karpenter's variables, as a deployment might set it.
const KARPENTER: &[(&str, &str)] = &[
    ("BATCH_IDLE_DURATION", "1s"),
    ("BATCH_MAX_DURATION", "10s"),
    ("CPU_REQUESTS", "1000"),
    ("DISABLE_CLUSTER_STATE_OBSERVABILITY", "true"),
    ("DISABLE_CONTROLLER_WARMUP", "true"),
    ("DISABLE_LEADER_ELECTION", "false"),
    ("ENABLE_PROFILING", "false"),
    (
        "FEATURE_GATES",
        "ReservedCapacity=false,SpotToSpotConsolidation=false,NodeRepair=false,NodeOverlay=false",
    ),
    ("IGNORE_DRA_REQUESTS", "true"),
    ("KARPENTER_SERVICE", "karpenter"),
    ("KUBE_CLIENT_BURST", "300"),
    ("KUBE_CLIENT_QPS", "200"),
    ("LOG_ERROR_OUTPUT_PATHS", "stderr"),
    ("LOG_LEVEL", ""),
    ("LOG_OUTPUT_PATHS", "stdout"),
    ("MEMORY_LIMIT", "-1"),
    ("MIN_VALUES_POLICY", "Strict"),
    ("PREFERENCE_POLICY", "Respect"),
    ("SCHEDULER_CONFIG", ""),
];

#[tokio::test]
async fn one_replica_acts_through_a_kill_a_sigterm_and_a_partition() {
    let cluster = Cluster::with(&["--no-controller"], &[]).await;
    let direct = Path::new(&cluster.info().environment["KUBECONFIG"]);
    let first = Replica::start(&cluster, direct).await;
    first.leads(&cluster).await;
    let second = Replica::start(&cluster, direct).await;
    let standby = second.metrics().await;
    assert!(standby.contains("tenon_leader 0") && !standby.contains("karpenter_cluster_state_node_count"));
    a_kill_in_a_burst_buys_nothing_twice(&cluster, first, &second).await;

    let cut = CancellationToken::new();
    let third = Replica::start(&cluster, &through_proxy(direct, &cut).await).await;
    sigterm_hands_over(&cluster, second, &third).await;
    a_cut_off_leader_stops_within_its_lease(&cluster, third, &cut).await;
}

async fn a_kill_in_a_burst_buys_nothing_twice(cluster: &Cluster, leader: Replica, standby: &Replica) {
    // No VM finishes booting for the first leader.
    cluster.fault(Fault::BootDelay { delay: Duration::from_secs(10), jitter: Duration::ZERO }).await;
    cluster.create(&[pool("default", &["Standard_D2as_v5"]), deployment("web", BURST, "1", "1Gi")]);
    wait_until("the first VM", async || cluster.vms_bought().await > 0).await;
    let killed_at = Timestamp::now();
    drop(leader);
    assert!(cluster.nodes().await.len() < BURST, "the burst was over before the kill");
    cluster.fault(Fault::BootDelay { delay: Duration::ZERO, jitter: Duration::ZERO }).await;

    let takeover = standby.leads(cluster).await.acquire_time.unwrap().0.duration_since(killed_at);
    eprintln!("the takeover after a kill took {takeover:#}");
    assert!(takeover < SignedDuration::from_secs(20));
    cluster.wait_for_pods("web", BURST).await;
    cluster.wait_for_claims(BURST).await;
    let resources = cluster.resources().await.unwrap();
    assert_eq!([cluster.vms_bought().await, resources.vms.len(), resources.nics.len()], [BURST; 3]);

    let page = standby.metrics().await;
    assert!(page.contains(&format!("karpenter_cluster_state_node_count {BURST}")), "{page}");
    assert!(!page.contains("karpenter_pods_state"), "DISABLE_CLUSTER_STATE_OBSERVABILITY had no effect");
}

async fn sigterm_hands_over(cluster: &Cluster, mut leader: Replica, standby: &Replica) {
    let held = leader.leads(cluster).await;
    let stopped_at = Timestamp::now();
    kill(Pid::from_raw(leader.process.0.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert!(leader.exit().await.success());
    let taken_at = standby.leads(cluster).await.acquire_time.unwrap().0;
    eprintln!("the takeover after SIGTERM took {:#}", taken_at.duration_since(stopped_at));
    assert!(taken_at < end_of(&held), "the standby waited for the lease to run out");
}

/// Sweeping needs nothing from the API server, so a stream of orphans keeps the leader wanting to write.
async fn a_cut_off_leader_stops_within_its_lease(
    cluster: &Cluster,
    mut leader: Replica,
    cut: &CancellationToken,
) {
    let owner = cluster.run("get namespace kube-system -o jsonpath={.metadata.uid}");
    let orphans = async {
        for number in 0.. {
            let claim = format!("orphan-{number}");
            let name = format!("tenon-{claim}");
            let tags =
                vec![("tenon.dev_cluster".into(), owner.clone()), ("tenon.dev_nodeclaim".into(), claim)];
            let (kind, age) = (ResourceKind::Nic, Duration::from_secs(3600));
            cluster.fault(Fault::CreateResource { kind, name, tags, age }).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let last_write = async || {
        let requests = cluster.requests().await.unwrap();
        requests.iter().filter(|request| request.is_write()).map(|request| request.time).max().unwrap()
    };
    let partition = async {
        let began = Timestamp::now();
        wait_until("the first sweep", async || last_write().await > began).await;
        cut.cancel();
        let cut_at = Timestamp::now();
        assert!(!leader.exit().await.success());
        cut_at
    };
    let cut_at = tokio::select! { cut_at = partition => cut_at, () = orphans => unreachable!() };

    let (last, end) = (last_write().await, end_of(&leader.leads(cluster).await));
    eprintln!("the last write came {:#} before the end of the lease", end.duration_since(last));
    assert!(last > cut_at, "the leader had nothing to write once it was cut off");
    assert!(last < end, "a write at {last}, on a lease that ended at {end}");
}

fn end_of(lease: &LeaseSpec) -> Timestamp {
    lease.renew_time.as_ref().unwrap().0
        + SignedDuration::from_secs(lease.lease_duration_seconds.unwrap().into())
}

/// A kubeconfig that reaches the API server through a proxy, which falls silent when `cut` is cancelled.
async fn through_proxy(kubeconfig: &Path, cut: &CancellationToken) -> std::path::PathBuf {
    let text = fs::read_to_string(kubeconfig).unwrap();
    let server = text.split_once("https://").unwrap().1.split('"').next().unwrap().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxied = kubeconfig.with_file_name("proxied.kubeconfig");
    fs::write(&proxied, text.replace(&server, &listener.local_addr().unwrap().to_string())).unwrap();
    let cut = cut.clone();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let (mut far, cut) = (TcpStream::connect(&server).await.unwrap(), cut.clone());
            tokio::spawn(async move {
                if cut.run_until_cancelled(tokio::io::copy_bidirectional(&mut near, &mut far)).await.is_none()
                {
                    std::future::pending::<()>().await;
                }
            });
        }
    });
    proxied
}

struct Replica {
    process: Background,
    metrics_port: u16,
    health_port: u16,
}

impl Replica {
    async fn start(cluster: &Cluster, kubeconfig: &Path) -> Self {
        let [metrics_port, health_port] = free_ports();
        let mut command = cluster.command(TENON);
        command.args(["run", "--garbage-collection-interval=1s", "--orphan-grace=1s"]);
        command.envs(KARPENTER.iter().copied()).env("KUBECONFIG", kubeconfig);
        command
            .env("METRICS_PORT", metrics_port.to_string())
            .env("HEALTH_PROBE_PORT", health_port.to_string());
        let log = cluster.dir().join(format!("replica-{health_port}.log"));
        let mut process = Background::start(&mut command, &log);
        wait_for("a replica to be ready", async || {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            get(&format!("http://127.0.0.1:{health_port}/readyz"), &[]).await
        })
        .await;
        Self { process, metrics_port, health_port }
    }

    /// Waits until the Lease names this replica.
    async fn leads(&self, cluster: &Cluster) -> LeaseSpec {
        let leases = Api::<Lease>::namespaced(cluster.client(), "tenon-system");
        wait_for("a replica to lead", async || {
            let lease = leases.get_opt("tenon-leader-election").await.unwrap().and_then(|lease| lease.spec);
            let is_own = |holder: &String| holder.ends_with(&format!("_{}", self.health_port));
            lease.clone().filter(|lease| lease.holder_identity.as_ref().is_some_and(is_own)).ok_or(lease)
        })
        .await
    }

    async fn exit(&mut self) -> ExitStatus {
        wait_for("a replica to exit", async || self.process.0.try_wait().unwrap().ok_or("it runs")).await
    }

    async fn metrics(&self) -> String {
        get(&format!("http://127.0.0.1:{}/metrics", self.metrics_port), &[]).await.unwrap()
    }
}
