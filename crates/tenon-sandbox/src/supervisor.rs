//! Keeps the controller running.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::cluster::START_TIMEOUT;
use crate::process::{Process, log_tail};
use crate::support::loopback_client;

const POLL: Duration = Duration::from_millis(100);
/// The least time between two starts, which paces a crash loop.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ControllerStatus {
    /// Absent while it is stopped, or between a death and the restart.
    pub pid: Option<u32>,
    /// How often it was started.
    pub starts: u32,
}

pub(crate) struct Supervisor {
    pub program: PathBuf,
    pub environment: BTreeMap<String, String>,
    pub log: PathBuf,
    pub health_url: String,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    flags: Vec<String>,
    process: Option<Process>,
    /// When it was last started, if it should be running.
    started: Option<Instant>,
    starts: u32,
}

impl State {
    pub fn new(flags: Vec<String>) -> Self {
        Self { flags, ..Self::default() }
    }
}

impl Supervisor {
    /// Starts the controller and waits until it is ready. If it exits first, it stays stopped.
    pub async fn start(&self, flags: Option<Vec<String>>) -> Result<()> {
        {
            let mut state = self.state.lock();
            ensure!(state.started.is_none() && state.process.is_none(), "the controller is already running");
            if let Some(flags) = flags {
                state.flags = flags;
            }
            self.spawn(&mut state)?;
        }
        let ready = self.ready().await;
        let mut state = self.state.lock();
        match ready {
            Ok(()) => state.started = Some(Instant::now()),
            Err(_) => state.process = None,
        }
        ready
    }

    async fn ready(&self) -> Result<()> {
        let (http, start) = (loopback_client()?, Instant::now());
        loop {
            let probe = http.get(format!("{}/readyz", self.health_url)).timeout(Duration::from_secs(5));
            let ready = probe.send().await.is_ok_and(|reply| reply.status().is_success());
            self.state.lock().process.as_mut().context("the controller was stopped")?.check()?;
            if ready {
                return Ok(());
            }
            ensure!(start.elapsed() < START_TIMEOUT, "the controller is not ready; {}", log_tail(&self.log));
            tokio::time::sleep(POLL).await;
        }
    }

    fn spawn(&self, state: &mut State) -> Result<()> {
        let mut command = command(&self.program, &self.environment);
        command.arg("run").args(&state.flags);
        state.process = Some(Process::spawn("the controller", command, &self.log)?);
        state.starts += 1;
        Ok(())
    }

    pub async fn restart_when_dead(&self) {
        loop {
            tokio::time::sleep(POLL).await;
            let mut state = self.state.lock();
            let due = state.started.is_some_and(|started| started.elapsed() >= RESTART_INTERVAL);
            if due && !state.process.as_mut().is_some_and(Process::is_running) {
                state.started = Some(Instant::now());
                if let Err(error) = self.spawn(&mut state) {
                    tracing::warn!("cannot restart the controller: {error:#}");
                }
            }
        }
    }

    /// Sends SIGKILL, and returns when the process is gone.
    pub fn kill(&self) -> Result<()> {
        let mut state = self.state.lock();
        ensure!(state.started.is_some(), "the controller is not running");
        state.process = None;
        Ok(())
    }

    /// Ends supervision. The process dies when the result is dropped.
    pub fn release(&self) -> Option<Process> {
        let mut state = self.state.lock();
        state.started = None;
        state.process.take()
    }

    pub async fn stop(&self) {
        let Some(mut process) = self.release() else { return };
        process.terminate();
        let start = Instant::now();
        while process.is_running() && start.elapsed() < STOP_TIMEOUT {
            tokio::time::sleep(POLL).await;
        }
    }

    pub fn status(&self) -> ControllerStatus {
        let mut state = self.state.lock();
        let pid = state.process.as_mut().and_then(|process| process.is_running().then(|| process.id()));
        ControllerStatus { pid, starts: state.starts }
    }
}

/// A command that sees the sandbox's cluster and cloud, and none that this process was told about.
pub(crate) fn command(program: impl AsRef<OsStr>, environment: &BTreeMap<String, String>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("AZURE_") || upper.starts_with("KUBERNETES_") || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.envs(environment);
    command
}
