//! The command lines of the control plane, tuned to use little CPU.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::binaries::Binaries;
use crate::process::Process;
use crate::support::write_private;

/// The scheduler scores at least 100 nodes whatever the percentage, so only large clusters feel it.
const SCHEDULER_CONFIG: &str = "
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: kube-scheduler.kubeconfig, qps: 1000, burst: 2000}
leaderElection: {leaderElect: false}
enableProfiling: false
parallelism: 2
percentageOfNodesToScore: 5
";

const CONTROLLERS: &[&str] = &[
    "bootstrapsigner",
    "clusterrole-aggregation",
    "cronjob",
    "csrapproving",
    "csrsigning",
    "daemonset",
    "deployment",
    "disruption",
    "ephemeral-volume",
    "garbagecollector",
    "job",
    "namespace",
    "nodelifecycle",
    "attachdetach",
    "persistentvolume-binder",
    "podgc",
    "pv-protection",
    "pvc-protection",
    "replicaset",
    "replicationcontroller",
    "resourceclaim-controller",
    "serviceaccount",
    "statefulset",
    "taint-eviction-controller",
    "tokencleaner",
];

/// Where the control plane's programs, files and ports are. Each program runs in `dir`.
pub(super) struct Layout {
    pub binaries: Binaries,
    pub dir: PathBuf,
    pub api_port: u16,
    pub etcd_port: u16,
    pub peer_port: u16,
    pub audit_log: Option<PathBuf>,
    pub feature_gates: Option<String>,
}

impl Layout {
    fn feature_gates(&self) -> Option<String> {
        self.feature_gates.as_ref().map(|gates| format!("--feature-gates={gates}"))
    }

    pub fn etcd_data(&self) -> PathBuf {
        self.dir.join("etcd")
    }

    pub fn etcd(&self) -> Result<Process> {
        let clients = format!("http://127.0.0.1:{}", self.etcd_port);
        let peers = format!("http://127.0.0.1:{}", self.peer_port);
        let mut command = Command::new(&self.binaries.etcd);
        command.arg("--data-dir").arg(self.etcd_data()).args([
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
        ]);
        command.args(["--logger=zap", "--log-level=error", "--snapshot-count=10000"]);
        let mut probe = Command::new(&self.binaries.etcd);
        probe.args(["--unsafe-no-fsync", "--version"]).stdout(Stdio::null()).stderr(Stdio::null());
        if probe.status().is_ok_and(|status| status.success()) {
            command.arg("--unsafe-no-fsync");
        }
        self.spawn("etcd", command)
    }

    pub fn api_server(&self) -> Result<Process> {
        let mut command = Command::new(&self.binaries.api_server);
        command.arg(format!("--etcd-servers=http://127.0.0.1:{}", self.etcd_port));
        command.arg(format!("--secure-port={}", self.api_port)).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--client-ca-file=ca.crt",
            "--service-account-key-file=service-accounts.pub",
            "--service-account-signing-key-file=service-accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--enable-bootstrap-token-auth",
            "--allow-privileged",
            "--enable-priority-and-fairness=false",
            "--max-requests-inflight=0",
            "--max-mutating-requests-inflight=0",
            "--profiling=false",
        ]);
        command.args(self.feature_gates());
        if let Some(log) = &self.audit_log {
            command.args(["--audit-policy-file=audit-policy.yaml", "--audit-log-maxsize=10000"]);
            command.arg("--audit-log-path").arg(log);
        }
        self.spawn("kube-apiserver", command)
    }

    pub fn scheduler(&self) -> Result<Process> {
        write_private(&self.dir.join("kube-scheduler.yaml"), SCHEDULER_CONFIG)?;
        let mut command = Command::new(&self.binaries.scheduler);
        command.args(["--config=kube-scheduler.yaml", "--secure-port=0"]).args(self.feature_gates());
        self.spawn("kube-scheduler", command)
    }

    pub fn controller_manager(&self, has_real_nodes: bool) -> Result<Process> {
        // A real kubelet starts no pod until it can mount the cluster's CA in it.
        let publisher = if has_real_nodes { ",root-ca-cert-publisher" } else { "" };
        let mut command = Command::new(&self.binaries.controller_manager);
        command.arg(format!("--controllers={}{publisher}", CONTROLLERS.join(","))).args([
            "--cluster-signing-cert-file=ca.crt",
            "--cluster-signing-key-file=ca.key",
            "--root-ca-file=ca.crt",
            "--node-monitor-period=2s",
            "--node-monitor-grace-period=40s",
            "--node-eviction-rate=100",
            "--pvclaimbinder-sync-period=2s",
            "--kubeconfig=kube-controller-manager.kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
            "--profiling=false",
            "--kube-api-qps=1000",
            "--kube-api-burst=2000",
        ]);
        command.args(self.feature_gates());
        self.spawn("kube-controller-manager", command)
    }

    fn spawn(&self, name: &'static str, mut command: Command) -> Result<Process> {
        // A clean environment keeps proxies and ETCD_* settings out.
        command.current_dir(&self.dir).env_clear().env("GOGC", "200");
        Process::spawn(name, command, &self.dir.join(format!("{name}.log")))
    }
}
