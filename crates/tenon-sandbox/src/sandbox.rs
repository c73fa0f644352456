//! Starts and stops the whole sandbox.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::BoxFuture;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::azure::{Hooks, Machine};
use crate::cluster::{ControlPlane, Credential, FederatedCredential, apply, service_account_token};
use crate::handle::INFO_FILE;
use crate::kubelet::Fleet;
use crate::process::{free_ports, log_tail};
use crate::proxy::Proxy;
use crate::qemu::{GuestOptions, Guests, Ports};
use crate::supervisor::{State, Supervisor};
use crate::support::{retry, spawn_until, write_private};
use crate::{Emulator, EmulatorOptions, Fault, Handle, Info, binaries, control};

/// The controller's user name in the audit log.
pub const CONTROLLER_USER: &str = "system:serviceaccount:tenon-system:tenon";
const NAMESPACE: &str = "tenon-system";
const SERVICE_ACCOUNT: &str = "tenon";
const CLASS_TIMEOUT: Duration = Duration::from_secs(60);

/// What Tenon needs in a cluster, as YAML.
#[derive(Clone, Debug)]
pub struct Manifests {
    pub crds: Vec<String>,
    /// Holds the ServiceAccount `tenon-system/tenon` and its Namespace.
    pub roles: String,
    /// The AzureNodeClass `default`.
    pub default_class: String,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub dir: PathBuf,
    pub azure: EmulatorOptions,
    /// Without them the cluster is bare, and the controller's environment is the administrator's.
    pub manifests: Option<Manifests>,
    /// The `tenon` binary.
    pub controller: PathBuf,
    /// Flags for `tenon run`.
    pub controller_flags: Vec<String>,
    /// If false, the controller waits for [`Fault::StartController`].
    pub start_controller: bool,
    pub audit_log: bool,
    /// Of the Kubernetes programs.
    pub feature_gates: Option<String>,
    /// Whether the controller reaches the API server through a proxy. It needs `manifests`.
    pub api_proxy: bool,
    /// With these, each VM is a QEMU guest with a real kubelet.
    pub guests: Option<GuestOptions>,
}

/// A running sandbox. Dropping it, or the future that starts it, stops all of its processes.
pub struct Sandbox {
    handle: Handle,
    running: Running,
}

pub(crate) struct Parts {
    pub azure: Emulator,
    pub supervisor: Arc<Supervisor>,
    fleet: Arc<Fleet>,
    plane: ControlPlane,
    proxy: Option<Arc<Proxy>>,
    guests: Option<Arc<Guests>>,
}

struct Running {
    parts: Arc<Parts>,
    directory: Directory,
}

/// The sandbox's directory, locked against a second sandbox.
struct Directory {
    path: PathBuf,
    stop: CancellationToken,
    _lock: File,
}

impl Sandbox {
    /// Returns once `sandbox.json` is written and everything is ready.
    pub async fn start(options: Options) -> Result<Self> {
        let guest_options = options.guests.map(GuestOptions::resolve).transpose()?;
        let directory = Directory::claim(&options.dir)?;
        let (dir, stop) = (directory.path.clone(), directory.stop.clone());
        let binaries = binaries::locate().await?;
        let audit_log = options.audit_log.then(|| dir.join("audit.log"));
        let plane = ControlPlane::start(
            &binaries,
            &dir.join("control-plane"),
            audit_log.clone(),
            options.feature_gates.as_deref(),
        )
        .await?;

        let administrator = Credential::Certificate(plane.authority.administrator("admin")?);
        let account = match &options.manifests {
            Some(manifests) => Some(install(&plane.client, manifests).await?),
            None => None,
        };
        plane.start_controllers(guest_options.is_some())?;
        let controller_kubeconfig = dir.join("controller.kubeconfig");

        let azure = Emulator::start(&dir, options.azure).await?;
        let fleet = Fleet::start(&plane, &stop).await?;
        let [metrics_port, health_port] = free_ports()?;
        let mut environment = azure.environment().clone();
        environment.extend(controller_variables(&controller_kubeconfig, metrics_port, health_port));
        // An observer writes nothing, so it never marks the class as Ready.
        let observes =
            options.controller_flags.iter().any(|flag| flag == "--observe" || flag == "--observe=true");
        let supervisor = Arc::new(Supervisor {
            program: options.controller,
            environment,
            log: dir.join("controller.log"),
            health_url: format!("http://127.0.0.1:{health_port}"),
            state: Mutex::new(State::new(options.controller_flags)),
        });
        let ports = Ports { api_server: plane.access.port, azure: azure_ports(&azure) };
        let guests = guest_options.map(|it| Guests::new(it, ports, dir.join("guests"))).transpose()?;
        azure.connect(Arc::new(Surroundings {
            fleet: fleet.clone(),
            guests: guests.clone(),
            supervisor: supervisor.clone(),
            federated_credential: plane.federated_credential.clone(),
        }));
        let mut kubeconfig = plane.access.kubeconfig(account.as_ref().unwrap_or(&administrator));
        let mut proxy = None;
        if options.api_proxy {
            let started = Proxy::start(&plane.access, azure.tripwire(), supervisor.clone(), &stop).await?;
            kubeconfig = kubeconfig.replace(&plane.access.url(), &started.url);
            proxy = Some(started);
        }
        write_private(&controller_kubeconfig, kubeconfig)?;
        let running =
            Running { parts: Arc::new(Parts { azure, supervisor, fleet, plane, proxy, guests }), directory };
        let Parts { supervisor, plane, .. } = &*running.parts;

        let watched = supervisor.clone();
        spawn_until(&stop, async move { watched.restart_when_dead().await });
        if options.start_controller {
            supervisor.start(None).await?;
            if !observes {
                let ready = retry(CLASS_TIMEOUT, || default_class_ready(&plane.client)).await;
                ready.map_err(|error| anyhow!("{error:#}; {}", log_tail(&supervisor.log)))?;
            }
        }
        plane.controllers_ready().await?;

        let info = Info {
            pid: std::process::id(),
            kubeconfig: dir.join("kubeconfig"),
            kubectl: binaries.kubectl,
            kubeadm: binaries.kubeadm,
            metrics_url: format!("http://127.0.0.1:{metrics_port}/metrics"),
            health_url: supervisor.health_url.clone(),
            control_url: control::serve(&running.parts, &stop).await?,
            controller_log: supervisor.log.clone(),
            audit_log,
            environment: supervisor.environment.clone(),
        };
        write_private(&info.kubeconfig, plane.access.kubeconfig(&administrator))?;
        write_private(&dir.join(INFO_FILE), serde_json::to_string_pretty(&info)? + "\n")?;
        Ok(Self { handle: Handle::open(&dir).await?, running })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Resolves if a process of the control plane exits.
    pub async fn failure(&self) -> anyhow::Error {
        loop {
            if let Err(error) = self.running.parts.plane.check() {
                return error;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// Returns when every process is gone. The logs stay.
    pub fn stop(self) {
        drop(self);
    }
}

impl Parts {
    pub fn proxy(&self) -> Result<&Proxy> {
        self.proxy.as_deref().context("the sandbox was started without --api-proxy")
    }

    pub fn guests(&self) -> Result<&Guests> {
        self.guests.as_deref().context("the sandbox was started without --guest-image")
    }

    pub async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::KillController => self.supervisor.kill()?,
            Fault::StopController => self.supervisor.stop().await,
            Fault::StartController { flags } => self.supervisor.start(flags).await?,
            Fault::RestartApiServer => self.plane.restart_api_server().await?,
            Fault::ExpireWatches => self.proxy()?.expire_watches(),
            Fault::ApiChaos { seed, error } => self.proxy()?.fail_writes(error, seed),
            Fault::NodeHealth { node, health } => self.fleet.set_health(&node, health).await?,
            Fault::Gpus { state } => self.fleet.faults.lock().gpus = state,
            Fault::MemoryOverhead { percent } => self.fleet.faults.lock().memory_overhead_percent = percent,
            Fault::Detach { mode, time } => self.fleet.faults.lock().detach = (mode, time),
            fault => self.azure.inject(fault)?,
        }
        Ok(())
    }
}

struct Surroundings {
    fleet: Arc<Fleet>,
    guests: Option<Arc<Guests>>,
    supervisor: Arc<Supervisor>,
    federated_credential: FederatedCredential,
}

impl Hooks for Surroundings {
    fn run_script(&self, machine: Machine, script: String) -> BoxFuture<'static, Result<()>> {
        let (fleet, guests) = (self.fleet.clone(), self.guests.clone());
        Box::pin(async move {
            match guests {
                Some(guests) => guests.bootstrap(machine, &script).await,
                None => fleet.join(machine, &script).await,
            }
        })
    }

    fn accepts_token(&self, token: &str) -> bool {
        self.federated_credential.accepts(token)
    }

    fn kill_controller(&self) {
        // A controller that the sandbox did not start just loses the reply.
        let _ = self.supervisor.kill();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.directory.stop.cancel();
        drop(self.parts.supervisor.release());
        self.parts.guests.iter().for_each(|guests| guests.stop());
        self.parts.plane.stop();
    }
}

impl Directory {
    fn claim(path: &Path) -> Result<Self> {
        let shown = path.display();
        fs::create_dir_all(path).with_context(|| format!("cannot create {shown}"))?;
        let path = path.canonicalize()?;
        let lock =
            File::create(path.join("sandbox.lock")).with_context(|| format!("cannot write in {shown}"))?;
        ensure!(lock.try_lock().is_ok(), "a sandbox is already running in {shown}");
        for stale in [INFO_FILE, "controller.log", "audit.log"] {
            let _ = fs::remove_file(path.join(stale));
        }
        Ok(Self { path, stop: CancellationToken::new(), _lock: lock })
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        self.stop.cancel();
        let _ = fs::remove_file(self.path.join(INFO_FILE));
    }
}

/// Installs Tenon's manifests, and returns the controller's credential.
async fn install(client: &Client, manifests: &Manifests) -> Result<Credential> {
    for yaml in manifests.crds.iter().chain([&manifests.roles, &manifests.default_class]) {
        apply(client, yaml).await?;
    }
    Ok(Credential::Token(service_account_token(client, NAMESPACE, SERVICE_ACCOUNT).await?))
}

/// Where the emulator's token service and Resource Manager listen.
fn azure_ports(azure: &Emulator) -> Vec<u16> {
    let port = |name| reqwest::Url::parse(azure.environment().get(name)?).ok()?.port();
    ["AZURE_AUTHORITY_HOST", "AZURE_RESOURCE_MANAGER_ENDPOINT"].into_iter().filter_map(port).collect()
}

fn controller_variables(kubeconfig: &Path, metrics_port: u16, health_port: u16) -> BTreeMap<String, String> {
    [
        ("KUBECONFIG", kubeconfig.display().to_string()),
        ("LEADER_ELECTION_NAMESPACE", NAMESPACE.to_owned()),
        ("BIND_ADDRESS", "127.0.0.1".to_owned()),
        ("METRICS_PORT", metrics_port.to_string()),
        ("HEALTH_PROBE_PORT", health_port.to_string()),
    ]
    .map(|(name, value)| (name.to_owned(), value))
    .into()
}

async fn default_class_ready(client: &Client) -> Result<()> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("tenon.dev", "v1alpha1", "AzureNodeClass"));
    let class = Api::<DynamicObject>::all_with(client.clone(), &kind).get("default").await?;
    let conditions = &class.data["status"]["conditions"];
    let ready =
        conditions.as_array().into_iter().flatten().any(|it| it["type"] == "Ready" && it["status"] == "True");
    ensure!(ready, "the AzureNodeClass default is not Ready: {conditions}");
    Ok(())
}
