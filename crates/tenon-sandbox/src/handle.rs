//! Drives a running sandbox, from this process or another.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use kube::Client;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::{apply, connect, read_audit_log};
use crate::control::Call;
use crate::support::loopback_client;
use crate::{
    AuditEntry, ControllerStatus, Fault, LoggedRequest, Resources, ScriptOutput, VmDetails, supervisor,
};

pub(crate) const INFO_FILE: &str = "sandbox.json";

/// The content of `sandbox.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    /// The process that runs the sandbox.
    pub pid: u32,
    /// The administrator's kubeconfig.
    pub kubeconfig: PathBuf,
    pub kubectl: PathBuf,
    pub kubeadm: Option<PathBuf>,
    /// The full URL of the controller's metrics.
    pub metrics_url: String,
    /// The base of the controller's `/healthz` and `/readyz`.
    pub health_url: String,
    pub control_url: String,
    pub controller_log: PathBuf,
    pub audit_log: Option<PathBuf>,
    /// The variables that the controller runs with.
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Handle {
    info: Info,
    client: Client,
    http: reqwest::Client,
}

impl Handle {
    /// Opens the sandbox that runs in `dir`.
    pub async fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(INFO_FILE);
        let text = fs::read_to_string(&path)
            .with_context(|| format!("no sandbox is ready in {}: cannot read {INFO_FILE}", dir.display()))?;
        let info: Info =
            serde_json::from_str(&text).with_context(|| format!("cannot parse {}", path.display()))?;
        let kubeconfig = fs::read_to_string(&info.kubeconfig)
            .with_context(|| format!("cannot read {}", info.kubeconfig.display()))?;
        Ok(Self { client: connect(&kubeconfig).await?, http: loopback_client()?, info })
    }

    pub fn info(&self) -> &Info {
        &self.info
    }

    /// A client with the administrator's rights.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// kubectl, as the administrator.
    pub fn kubectl(&self) -> Command {
        let mut command = self.command(&self.info.kubectl);
        command.env("KUBECONFIG", &self.info.kubeconfig);
        command.env("KUBECACHEDIR", self.info.kubeconfig.with_file_name("kubectl-cache"));
        command
    }

    /// The real kubeadm, which without root changes nothing on the host. Root runs a copy in `dir` as
    /// `nobody`, who may be unable to enter the folder of the original.
    pub fn kubeadm(&self, dir: &Path) -> Result<Command> {
        const NOBODY: u32 = 65_534;
        let (original, copy) =
            (self.info.kubeadm.as_ref().context("kubeadm is missing")?, dir.join("kubeadm"));
        // Written by a child: one that another thread forks would inherit our open file, and keep it busy.
        ensure!(Command::new("cp").arg(original).arg(&copy).status()?.success(), "cannot copy kubeadm");
        for path in [dir, &copy] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
        }
        let mut command = Command::new(copy);
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.env_clear().env("PATH", "");
        Ok(command)
    }

    /// A command with the controller's environment. A second controller needs ports of its own.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        supervisor::command(program, &self.info.environment)
    }

    /// Applies the documents of a YAML stream, server-side.
    pub async fn apply(&self, yaml: &str) -> Result<()> {
        apply(&self.client, yaml).await
    }

    /// Returns when the fault is in effect.
    pub async fn inject(&self, fault: Fault) -> Result<()> {
        self.call(Call::Inject(fault)).await
    }

    pub async fn resources(&self) -> Result<Resources> {
        self.call(Call::Resources).await
    }

    pub async fn vm(&self, name: &str) -> Result<Option<VmDetails>> {
        self.call(Call::Vm(name.to_owned())).await
    }

    /// Runs a script as root in a VM's QEMU guest.
    pub async fn run_in_guest(&self, vm: &str, script: &str) -> Result<ScriptOutput> {
        self.call(Call::RunInGuest { vm: vm.to_owned(), script: script.to_owned() }).await
    }

    /// The requests that Azure got, oldest first.
    pub async fn requests(&self) -> Result<Vec<LoggedRequest>> {
        self.requests_from(0).await
    }

    /// As [`Self::requests`], without the first `first` that were ever made.
    pub async fn requests_from(&self, first: usize) -> Result<Vec<LoggedRequest>> {
        self.call(Call::Requests(first)).await
    }

    /// The same for the writes that went through `--api-proxy`, other than events and Leases.
    pub async fn cluster_writes_from(&self, first: usize) -> Result<Vec<LoggedRequest>> {
        self.call(Call::ClusterWrites(first)).await
    }

    pub async fn controller(&self) -> Result<ControllerStatus> {
        self.call(Call::Controller).await
    }

    /// The writes that a user, such as [`CONTROLLER_USER`](crate::CONTROLLER_USER), sent to the API server.
    pub fn writes_by(&self, user: &str) -> Result<Vec<AuditEntry>> {
        let log = self.info.audit_log.as_ref().context("the sandbox was started without --audit-log")?;
        Ok(read_audit_log(log)?.into_iter().filter(|entry| entry.user == user).collect())
    }

    async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        let reply = self.http.post(&self.info.control_url).json(&call).send().await;
        let reply = reply.map_err(reqwest::Error::without_url).context("the sandbox does not answer")?;
        if !reply.status().is_success() {
            bail!("{}", reply.text().await?);
        }
        Ok(reply.json().await?)
    }
}
