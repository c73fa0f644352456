//! A sandbox for one test, driven as a user would: `tenon sandbox up`, kubectl and the API.

mod reads;
pub mod tools;
pub mod witness;

use std::{
    fmt::Debug,
    fs::{self, File},
    io::Write,
    ops::Deref,
    path::Path,
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;
use tenon_sandbox::{Fault, Handle};

pub use reads::{is_ready, node_name};
pub use tenon_sim::scenario::manifests as objects;

pub const TENON: &str = env!("CARGO_BIN_EXE_tenon");
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(250);

/// Shorter waits than a real cluster wants. A test's own flags override them.
const QUICK: &[(&str, &str)] = &[
    ("BATCH_IDLE_DURATION", "500ms"),
    ("MIN_DRAIN_DURATION", "0"),
    ("DELETION_POLL_INTERVAL", "300ms"),
    ("LAUNCH_BACKOFF", "1s"),
    ("DISRUPTION_INTERVAL", "1s"),
    ("CONSOLIDATION_VALIDATION", "500ms"),
    ("DISRUPTION_SETTLE", "300ms"),
    // A busy test machine can starve the controller for longer than the usual lease.
    ("LEADER_ELECTION_LEASE_DURATION", "60s"),
];

pub struct Cluster {
    handle: Handle,
    sandbox: Sandbox,
}

struct Sandbox {
    process: Child,
    dir: TempDir,
}

impl Deref for Cluster {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Cluster {
    pub async fn start() -> Self {
        Self::with(&[], &[]).await
    }

    /// `sandbox` are flags of `tenon sandbox up`, and `run` those of `tenon run`.
    pub async fn with(sandbox: &[&str], run: &[&str]) -> Self {
        #[expect(deprecated, reason = "the provider that the product uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let dir = TempDir::with_prefix("tenon-e2e-").unwrap();
        let output = File::create(dir.path().join("sandbox.log")).unwrap();
        let mut command = Command::new(TENON);
        command.args(["sandbox", "up", "--dir"]).arg(dir.path()).args(sandbox).envs(QUICK.iter().copied());
        if !sandbox.contains(&"--boot-delay") {
            command.args(["--boot-delay", "300ms"]);
        }
        command.arg("--").args(run).stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        let mut sandbox = Sandbox { process: command.spawn().unwrap(), dir };
        while !sandbox.dir.path().join("sandbox.json").exists() {
            assert_eq!(sandbox.process.try_wait().unwrap(), None, "the sandbox did not start");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Self { handle: Handle::open(sandbox.dir.path()).await.unwrap(), sandbox }
    }

    pub fn dir(&self) -> &Path {
        self.sandbox.dir.path()
    }

    pub async fn fault(&self, fault: Fault) {
        self.inject(fault).await.unwrap();
    }

    /// Applies objects, in order, with the real kubectl.
    pub fn create(&self, objects: &[Value]) {
        let output = self.try_create(objects);
        assert!(output.status.success(), "kubectl apply: {}", String::from_utf8_lossy(&output.stderr));
    }

    pub fn try_create(&self, objects: &[Value]) -> Output {
        let mut command = self.kubectl();
        command.args(["apply", "--server-side", "--force-conflicts", "-f", "-"]);
        let mut kubectl =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": objects});
        kubectl.stdin.take().unwrap().write_all(list.to_string().as_bytes()).unwrap();
        kubectl.wait_with_output().unwrap()
    }

    /// Runs kubectl with arguments separated by spaces, and returns its output.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        let output = self.kubectl().args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "kubectl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs helm in the checkout, with arguments separated by spaces.
    #[track_caller]
    pub fn helm(&self, namespace: &str, arguments: &str) {
        let mut helm = self.command("helm");
        helm.env("KUBECONFIG", &self.info().kubeconfig).env("KUBECACHEDIR", self.dir().join("helm"));
        tools::outcome(helm.args(["--namespace", namespace]).args(arguments.split(' '))).unwrap();
    }

    /// Merge-patches an object, named as `kind/name`.
    pub fn patch(&self, object: &str, patch: &Value) {
        let output = self
            .kubectl()
            .args(["patch", object, "--type=merge", "-p", &patch.to_string()])
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "kubectl patch {object}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    pub fn scale(&self, deployment: &str, replicas: usize) {
        self.run(&format!("scale deployment/{deployment} --replicas={replicas}"));
    }

    /// Drifts every node of a pool.
    pub fn relabel(&self, pool: &str, team: &str) {
        self.patch(&format!("nodepool/{pool}"), &objects::relabel(team));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.info().controller_log).unwrap()
    }

    #[track_caller]
    pub fn assert_no_errors_logged(&self) {
        self.assert_no_errors_logged_with(|_| true);
    }

    /// An error has the field `fault` when the checker has rejected a plan. The log outlives a restart, which
    /// the metric does not.
    #[track_caller]
    pub fn assert_no_bug_logged(&self) {
        self.assert_no_errors_logged_with(|line| line.get("fault").is_some());
    }

    /// A panic always fails. Rust prints it as plain text.
    #[track_caller]
    fn assert_no_errors_logged_with(&self, counts: fn(&Value) -> bool) {
        let log = self.log();
        let is_error =
            |line| serde_json::from_str::<Value>(line).is_ok_and(|it| it["level"] == "ERROR" && counts(&it));
        let errors: Vec<_> = log.lines().filter(|line| is_error(line) || line.contains("panicked")).collect();
        assert!(errors.is_empty(), "the controller logged errors:\n{}", errors.join("\n"));
    }
}

/// Polls until `probe` gives `Ok`. Its `Err` describes the state: a new one is progress, which renews
/// the patience, and the last one is shown in the failure.
pub async fn wait_for<T, E: Debug>(what: &str, probe: impl AsyncFnMut() -> Result<T, E>) -> T {
    wait_within(PATIENCE, what, probe).await
}

pub async fn wait_within<T, E: Debug>(
    patience: Duration,
    what: &str,
    mut probe: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let (started, mut last) = (Instant::now(), (Instant::now(), String::new()));
    loop {
        let state = match probe().await {
            Ok(found) => return found,
            Err(state) => format!("{state:?}"),
        };
        if state != last.1 {
            last = (Instant::now(), state);
        }
        let has_time = last.0.elapsed() < patience && started.elapsed() < patience * 3;
        assert!(has_time, "gave up waiting for {what}; last saw {}", last.1);
        // A large listing is not repeated so often that it starves what it waits for.
        tokio::time::sleep(POLL.max(started.elapsed() / 30).min(POLL * 8)).await;
    }
}

pub async fn wait_until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    wait_for(what, async || holds().await.then_some(()).ok_or("nothing")).await;
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.process.try_wait().is_ok_and(|status| status.is_none()) {
            let _ = kill(Pid::from_raw(self.process.id().cast_signed()), Signal::SIGTERM);
            let _ = self.process.wait();
        }
        if std::thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("the sandbox's logs are kept in {}", self.dir.path().display());
            for name in ["sandbox.log", "controller.log"] {
                let log = fs::read_to_string(self.dir.path().join(name)).unwrap_or_default();
                let lines: Vec<_> = log.lines().collect();
                eprintln!("--- end of {name}\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
            }
        }
    }
}
