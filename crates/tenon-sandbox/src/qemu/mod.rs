//! Real nodes: a QEMU guest for each VM, which runs the script that the VM was given.

mod agent;
mod command;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::net::TcpListener;

use self::agent::Agent;
pub use self::agent::ScriptOutput;
use crate::azure::Machine;
use crate::process::{Process, log_tail};
use crate::script::ScriptFailure;

/// How long a guest may take to boot, under emulation on a busy machine.
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct GuestOptions {
    /// A folder with the files `kernel` and `disk`.
    pub image: PathBuf,
    /// A file that each guest can read as `/dev/nvme0n2`.
    pub data_disk: Option<PathBuf>,
    /// Without KVM, QEMU emulates the processor.
    pub kvm: bool,
}

impl GuestOptions {
    /// Checks that the files exist, and makes their paths absolute.
    pub(crate) fn resolve(self) -> Result<Self> {
        let find =
            |path: &Path| path.canonicalize().with_context(|| format!("cannot find {}", path.display()));
        let image = find(&self.image)?;
        for name in ["kernel", "disk"] {
            ensure!(image.join(name).is_file(), "the guest image {} has no file {name}", image.display());
        }
        Ok(Self { image, data_disk: self.data_disk.as_deref().map(find).transpose()?, ..self })
    }
}

/// The ports of the host's loopback that a guest can reach. It can reach nothing else.
pub(crate) struct Ports {
    pub api_server: u16,
    pub azure: Vec<u16>,
}

pub(crate) struct Guests {
    options: GuestOptions,
    ports: Ports,
    /// Holds each guest's disk while it runs, and its console's log.
    dir: PathBuf,
    /// By host name.
    running: Mutex<HashMap<String, Arc<Guest>>>,
}

struct Guest {
    process: Mutex<Option<Process>>,
    agent: Agent,
    disk: PathBuf,
    log: PathBuf,
}

impl Guests {
    pub fn new(options: GuestOptions, ports: Ports, dir: PathBuf) -> Result<Arc<Self>> {
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Ok(Arc::new(Self { options, ports, dir, running: Mutex::default() }))
    }

    /// Runs a VM's bootstrap script, after booting its guest if need be.
    pub async fn bootstrap(self: Arc<Self>, machine: Machine, script: &str) -> Result<()> {
        if !self.running.lock().contains_key(&machine.hostname) {
            self.clone().boot(&machine).await?;
        }
        let ScriptOutput { exit_code, stdout, stderr } = self.run(&machine.hostname, script).await?;
        if exit_code != 0 {
            bail!(ScriptFailure { exit_code, stdout, message: stderr });
        }
        Ok(())
    }

    /// Runs a script as root in a guest.
    pub async fn run(&self, name: &str, script: &str) -> Result<ScriptOutput> {
        let guest = self.running.lock().get(name).cloned();
        let guest = guest.with_context(|| format!("no guest named {name:?} is running"))?;
        guest.agent.run(script).await.with_context(|| guest.silence())
    }

    /// Returns when every guest is gone.
    pub fn stop(&self) {
        self.running.lock().drain().for_each(|(_, guest)| guest.power_off());
    }

    async fn boot(self: Arc<Self>, machine: &Machine) -> Result<()> {
        let name = machine.hostname.clone();
        let (disk, log) = (self.dir.join(format!("{name}.qcow2")), self.dir.join(format!("{name}.log")));
        command::create_disk(&self.options, machine, &disk).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let qemu = command::qemu(&self.options, &self.ports, machine, &disk, listener.local_addr()?.port())?;
        let mut process = Process::spawn("QEMU", qemu, &log)?;
        let stream = loop {
            match tokio::time::timeout(Duration::from_millis(200), listener.accept()).await {
                Ok(accepted) => break accepted?.0,
                Err(_) => process.check()?,
            }
        };
        let guest =
            Arc::new(Guest { process: Mutex::new(Some(process)), agent: Agent::new(stream), disk, log });
        self.running.lock().insert(name, guest.clone());

        let (power, powered) = (machine.power.clone(), guest.clone());
        tokio::spawn(async move {
            power.cancelled().await;
            self.running.lock().retain(|_, other| !Arc::ptr_eq(other, &powered));
            powered.power_off();
        });
        let answer = tokio::time::timeout(BOOT_TIMEOUT, guest.agent.ping()).await;
        answer.map_err(anyhow::Error::from).flatten().with_context(|| guest.silence())
    }
}

impl Guest {
    fn power_off(&self) {
        if self.process.lock().take().is_some() {
            let _ = fs::remove_file(&self.disk);
        }
    }

    fn silence(&self) -> String {
        format!("the guest does not answer; {}", log_tail(&self.log))
    }
}
