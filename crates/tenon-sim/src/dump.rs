//! A cluster and its VMs as they were read out of a sandbox, from which a simulation can go on.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use base64::prelude::*;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tenon_sandbox::Fault;

use crate::{Kind, Simulation, azure::Azure, scenario::Setup};

/// What `tests/fixtures/capture` prints.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dump {
    time: Timestamp,
    kubernetes_version: String,
    objects: Vec<Value>,
    vms: Vec<Vm>,
}

#[derive(Deserialize)]
struct Vm {
    /// As Azure returns it, with its extensions.
    vm: Value,
    nic: Value,
    /// What its bootstrap script writes, by path.
    files: BTreeMap<String, String>,
}

impl Dump {
    /// The time and the Kubernetes version of the dump.
    pub fn setup(&self) -> Setup {
        Setup { start: self.time, kubernetes_version: self.kubernetes_version.clone(), ..Setup::default() }
    }

    /// Call it before any wait. Objects keep their UIDs and times. A VM without a Node still has to boot.
    pub fn restore(&self, simulation: &Simulation) -> Result<()> {
        for object in &self.objects {
            let kind = object["kind"].as_str().and_then(Kind::named).context("a kind is not simulated")?;
            simulation.world.with(|world| world.store.restore(kind, object.clone()));
        }
        let has_node =
            |vm: &&Vm| vm.vm["name"].as_str().is_some_and(|it| simulation.get(Kind::Node, it).is_some());
        let (joined, booting): (Vec<_>, Vec<_>) = self.vms.iter().partition(has_node);
        let (azure, usual) = (&simulation.azure, self.setup());
        simulation.runtime.block_on(async {
            azure.emulator.inject(Fault::OperationTime { time: Duration::ZERO })?;
            for (vms, delay) in [(joined, Duration::ZERO), (booting, usual.boot_delay)] {
                azure.emulator.inject(Fault::BootDelay { delay, jitter: Duration::ZERO })?;
                for vm in vms {
                    vm.create(azure).await?;
                }
                // The emulator's operations end in tasks of their own.
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            azure.emulator.inject(Fault::OperationTime { time: usual.operation_time })
        })
    }
}

impl Vm {
    async fn create(&self, azure: &Azure) -> Result<()> {
        let write = |(path, text)| format!("echo '{}' | base64 -d > {path}\n", BASE64_STANDARD.encode(text));
        let script: String = self.files.iter().map(write).collect();
        let mut vm = self.vm.clone();
        let extensions = vm.as_object_mut().and_then(|fields| fields.remove("resources")).unwrap_or_default();
        azure.put(&self.nic).await?;
        azure.put(&vm).await?;
        for mut extension in extensions.as_array().cloned().unwrap_or_default() {
            extension["properties"]["protectedSettings"] = json!({"script": BASE64_STANDARD.encode(&script)});
            azure.put(&extension).await?;
        }
        Ok(())
    }
}
