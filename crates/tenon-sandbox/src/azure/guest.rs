//! What happens inside a VM: it boots, and runs its custom data and its custom script.

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};
use tokio_util::sync::CancellationToken;

use super::cloud::Cloud;
use super::protocol::id;
use super::vms::VIRTUAL_MACHINES;
use super::{LOCATION, Size};
use crate::script::{ScriptFailure, configures_node};
use crate::support::spawn_until;

type ScriptOutcome = Result<(), ScriptFailure>;

/// What a VM can learn about itself.
#[derive(Clone)]
pub struct Machine {
    pub hostname: String,
    pub provider_id: String,
    pub size: Size,
    /// As Kubernetes labels it: `eastus-1`, or `0` outside any zone.
    pub zone: String,
    pub address: Ipv4Addr,
    pub disk_gib: u64,
    /// Cancelled when the VM stops.
    pub power: CancellationToken,
}

#[derive(Clone)]
enum Stage {
    Booting,
    /// With the outcome of the custom data, if that set up a node.
    Booted(Option<ScriptOutcome>),
}

#[derive(Clone)]
pub(super) struct Guest {
    power: CancellationToken,
    stage: watch::Sender<Stage>,
    joined: Arc<OnceCell<()>>,
}

impl Guest {
    pub fn new(stop: &CancellationToken) -> Self {
        Self { power: stop.child_token(), stage: watch::Sender::new(Stage::Booting), joined: Arc::default() }
    }

    pub fn power_off(&self) {
        self.power.cancel();
    }

    /// Runs an extension once the VM has booted. Returns nothing if the VM stops first.
    pub async fn run_extension(
        self,
        cloud: Weak<Mutex<Cloud>>,
        vm: String,
        script: Option<String>,
    ) -> Option<ScriptOutcome> {
        let work = async {
            let mut stages = self.stage.subscribe();
            let stage = stages.wait_for(|stage| matches!(stage, Stage::Booted(_))).await.ok()?.clone();
            Some(match (script, stage) {
                (None, _) => Ok(()),
                (Some(_), Stage::Booted(Some(outcome))) => outcome,
                (Some(script), _) => self.joined.get_or_try_init(|| run(&cloud, &vm, &script)).await.copied(),
            })
        };
        self.power.run_until_cancelled(work).await.flatten()
    }
}

impl Cloud {
    pub fn boot(&mut self, key: &str) {
        let Some(vm) = self.vms.get_mut(key) else { return };
        vm.power = Some("running");
        let delay = self.options.boot_delay + self.options.boot_jitter.mul_f64(fastrand::f64());
        let custom_data = vm.spec.custom_data.clone().filter(|script| configures_node(script));
        let (cloud, key, stage) = (self.this.clone(), key.to_owned(), vm.guest.stage.clone());
        spawn_until(&vm.guest.power, async move {
            tokio::time::sleep(delay).await;
            let outcome = match custom_data {
                Some(script) => Some(run(&cloud, &key, &script).await),
                None => None,
            };
            stage.send_replace(Stage::Booted(outcome));
        });
    }

    /// The machine that a script is about to run on, unless a fault fails the script.
    fn prepare_script(&mut self, key: &str) -> anyhow::Result<Machine> {
        let vm = self.vm(key)?;
        let (spec, name, power) = (vm.spec.clone(), vm.name.clone(), vm.guest.power.clone());
        self.faults.check_script(&spec.image_version)?;
        Ok(Machine {
            hostname: spec.computer_name.to_lowercase(),
            provider_id: format!("azure://{}", id(VIRTUAL_MACHINES, &name)),
            zone: spec.zone.map_or("0".to_owned(), |zone| format!("{LOCATION}-{zone}")),
            address: self.nic(&spec.nic)?.address,
            disk_gib: spec.os_disk.size_gib,
            size: spec.size,
            power,
        })
    }
}

async fn run(cloud: &Weak<Mutex<Cloud>>, vm: &str, script: &str) -> ScriptOutcome {
    let Some(cloud) = cloud.upgrade() else { return Ok(()) };
    let (machine, hooks) = {
        let mut cloud = cloud.lock();
        (cloud.prepare_script(vm)?, cloud.hooks.clone())
    };
    match hooks {
        Some(hooks) => Ok(hooks.run_script(machine, script.to_owned()).await?),
        None => Ok(()),
    }
}
