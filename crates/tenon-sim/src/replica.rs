//! Tenon's processes: each is started as `tenon run` starts it, and again whenever it dies.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use clap::{Args, FromArgMatches};
use prometheus_client::registry::Registry;
use tenon_controller::{Dependencies, Settings};
use tenon_runtime::{Client, ReconcileErrors, WriteGate};
use tokio_util::sync::CancellationToken;

use crate::{
    azure::{Azure, Connection},
    kube::{Kind, server},
    scenario::Fault,
    world::{Shared, World},
};

/// One run of one replica, from its start until it dies.
#[derive(Clone, Debug)]
pub(crate) struct Process {
    replica: String,
    killed: CancellationToken,
}

#[derive(Default)]
pub(crate) struct Replicas {
    running: Vec<Process>,
    /// How many more writes until a crash, and whether the last one takes effect.
    pub crash: Option<(u32, bool)>,
    /// The replica that [`Fault::LeaderCutOff`] is about.
    pub cut_off: Option<String>,
}

impl Process {
    /// Waits for the one-way network latency. It never returns if the process is dead or cut off.
    pub async fn travel(&self, world: &Shared) {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..15))).await;
        if self.killed.is_cancelled() || world.with(|world| world.is_cut_off(self)) {
            std::future::pending::<()>().await;
        }
    }

    pub fn is_dead(&self) -> bool {
        self.killed.is_cancelled()
    }
}

impl World {
    pub fn leader(&self) -> Option<String> {
        Some(self.store.all(Kind::Lease).next()?.spec()["holderIdentity"].as_str()?.to_owned())
    }

    pub fn is_cut_off(&self, process: &Process) -> bool {
        self.replicas.cut_off.as_ref() == Some(&process.replica)
            && self.faults().any(|it| matches!(it, Fault::LeaderCutOff))
    }

    pub fn kill_leader(&mut self) {
        let leader = self.leader();
        self.replicas
            .running
            .iter()
            .filter(|it| Some(&it.replica) == leader.as_ref())
            .for_each(|it| it.killed.cancel());
    }

    /// Counts a write towards a crash, and says whether it reaches its server.
    pub fn survives_write(&mut self, process: &Process) -> bool {
        match &mut self.replicas.crash {
            Some((0, takes_effect)) => {
                let takes_effect = *takes_effect;
                self.replicas.crash = None;
                self.trace.reach("the leader crashed at a write");
                process.killed.cancel();
                takes_effect
            }
            Some((left, _)) => {
                *left -= 1;
                true
            }
            None => true,
        }
    }
}

pub(crate) struct Config {
    settings: Settings,
    azure: tenon_azure::Options,
}

impl Config {
    /// From the flags of `tenon run` alone, whatever the environment holds.
    pub fn new(flags: &[String], secret_file: PathBuf) -> Result<Self> {
        let command = tenon_azure::Options::augment_args(Settings::augment_args(clap::Command::new("run")));
        let command = command.mut_args(|arg| arg.env(None)).no_binary_name(true).args_override_self(true);
        let matches = command.try_get_matches_from(Azure::flags().iter().chain(flags))?;
        let mut azure = tenon_azure::Options::from_arg_matches(&matches)?;
        azure.client_secret_file = Some(secret_file);
        Ok(Self { settings: Settings::from_arg_matches(&matches)?, azure })
    }
}

pub(crate) async fn supervise(world: &Shared, azure: &Azure, config: &Config, replica: String) {
    loop {
        let process = Process { replica: replica.clone(), killed: CancellationToken::new() };
        world.with(|world| {
            world.replicas.running.retain(|other| other.replica != replica);
            world.replicas.running.push(process.clone());
        });
        let outcome = process.killed.run_until_cancelled(run(world, azure, config, &process)).await;
        process.killed.cancel();
        let cause = outcome
            .and_then(Result::err)
            .map_or_else(|| "it was killed".to_owned(), |error| error.to_string());
        world.with(|world| {
            if cause.contains("Lease") {
                world.trace.reach("the leader lost its Lease");
            }
            world.trace.note(format!("{replica} ended: {cause}"));
            if cause.contains("background task") && !world.faults().any(|it| matches!(it, Fault::Panics)) {
                world.auditor.breach(4, format!("the controller met a bug: {cause}"), &[]);
            }
            world.auditor.saw_restart();
        });
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..10_000))).await;
    }
}

async fn run(world: &Shared, azure: &Azure, config: &Config, process: &Process) -> Result<()> {
    let (settings, mut registry) = (config.settings.clone(), Registry::default());
    let kube = server::client(world, Some(process.clone()));
    let client = Client::new(kube, WriteGate::default(), settings.client_limits());
    let errors = ReconcileErrors::new(&mut registry);
    let transport = Arc::new(Connection::new(azure, process));
    let cloud = tenon_azure::provider_with_transport(
        transport,
        client.clone(),
        config.azure.clone(),
        &mut registry,
        errors.clone(),
    )
    .await?;
    let dependencies = Dependencies { planner: settings.planner_options(), settings, client, cloud, errors };
    let shutdown = Box::pin(std::future::pending());
    Ok(tenon_controller::run_without_servers(dependencies, process.replica.clone(), shutdown).await?)
}
