//! `tenon run`: the controller.

use std::{path::Path, process::ExitCode};

use anyhow::Context;
use k8s_openapi::api::core::v1::TopologySpreadConstraint;
use prometheus_client::registry::Registry;
use serde::Deserialize;
use tenon_controller::Settings;
use tenon_planner::pod::Spread;

use crate::{inert_flags::InertFlags, logging, wiring};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten, next_help_heading = "Controller")]
    settings: Settings,
    #[command(flatten, next_help_heading = "Azure")]
    azure: tenon_azure::Options,
    #[command(flatten, next_help_heading = "Logging")]
    logging: logging::Args,
    #[command(flatten, next_help_heading = "Accepted from Karpenter, without effect")]
    inert: InertFlags,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.logging.install()?;
    args.inert.warn();
    // One worker keeps memory low, and is enough: planning and scrapes run on blocking threads.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(control(args.settings, args.azure));
    // Do not wait for planning that is still running on a blocking thread: it writes nothing.
    runtime.shutdown_background();
    outcome.map(|()| ExitCode::SUCCESS)
}

async fn control(settings: Settings, azure: tenon_azure::Options) -> anyhow::Result<()> {
    let shutdown = crate::signals::interruption()?;
    let planner = tenon_planner::Options {
        default_spreads: settings
            .scheduler_config
            .as_deref()
            .filter(|path| !path.as_os_str().is_empty())
            .map(default_spreads)
            .transpose()?
            .unwrap_or_default(),
        ..settings.planner_options()
    };
    let config = kube::Config::infer().await.context("cannot find a cluster: set KUBECONFIG")?;
    let (client, mut registry) = (wiring::client_without_retries(config)?, Registry::default());
    let dependencies = wiring::dependencies(client, settings, planner, azure, &mut registry).await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    Ok(tenon_controller::run(dependencies, registry, Box::pin(shutdown)).await?)
}

fn default_spreads(path: &Path) -> anyhow::Result<Vec<Spread>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct SchedulerConfig {
        pod_topology_spread: PodTopologySpread,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct PodTopologySpread {
        default_constraints: Vec<TopologySpreadConstraint>,
    }
    let read = || anyhow::Ok(serde_saphyr::from_str::<SchedulerConfig>(&std::fs::read_to_string(path)?)?);
    let config = read().with_context(|| format!("cannot read --scheduler-config {}", path.display()))?;
    let constraints = config.pod_topology_spread.default_constraints;
    Ok(constraints.iter().map(|constraint| Spread::new(constraint, &Default::default())).collect())
}
