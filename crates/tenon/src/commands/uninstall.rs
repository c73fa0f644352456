//! `tenon uninstall`: removes Tenon's objects, and either deletes its nodes or leaves them running.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use clap::{Args as _, FromArgMatches};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use prometheus_client::registry::Registry;
use serde_json::json;
use tenon_api::{NodeClaim, Pause, parse_duration, text};
use tenon_azure::{AzureNodeClass, class};
use tenon_cloud::Machines;
use tenon_controller::{
    Dependencies, Settings,
    settings::interval,
    uninstall::{ManagedObjects, Uninstaller},
};
use tenon_report::output::say;
use tenon_runtime::WriteGate;
use tokio::time::timeout;

use super::pause;
use crate::{
    connection::{Connection, block_on},
    wiring,
};

const READ_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("exit").required(true).args(["delete_nodes", "keep_nodes"]))]
pub struct Args {
    /// Drain every node of Tenon's at once, and delete it with its VM
    #[arg(long)]
    delete_nodes: bool,
    /// Leave the nodes, their VMs and their pods running, with nothing of Tenon's on them
    #[arg(long)]
    keep_nodes: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// End the drains by then, deleting pods that a PodDisruptionBudget or do-not-disrupt still holds
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    force_after: Option<Duration>,
    /// Give up after this long. Running the command again carries on
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = interval)]
    timeout: Duration,
    /// The name of the controller's Lease, in any namespace
    #[arg(long, env, value_name = "NAME", default_value = "tenon-leader-election")]
    leader_election_name: String,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten, next_help_heading = "Azure")]
    azure: tenon_azure::Options,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let config = args.connection.config().await?;
        let (server, client) = (config.cluster_url.to_string(), wiring::client_without_retries(config)?);
        let dependencies = dependencies(&args, &client).await?;
        let (gate, machines) = (dependencies.client.gate().clone(), dependencies.cloud.machines.clone());
        let claims = Api::<NodeClaim>::all(client.clone());
        let reading = async {
            claims.list_metadata(&ListParams::default().limit(1)).await.context("cannot list NodeClaims")?;
            anyhow::Ok(Uninstaller::new(dependencies).await)
        };
        let uninstaller =
            timeout(READ_TIMEOUT, reading).await.context("cannot list and watch the cluster")??;

        let (objects, pause) = (uninstaller.objects(), gate.pause());
        ensure!(
            pause == Pause::Off || (args.keep_nodes && objects.unfinished.is_empty()),
            "Tenon is paused, and this would delete nodes; run `tenon resume` first"
        );
        check_machines(&*machines, &objects).await?;
        say(summary(&args, &server, &objects));
        confirm(&args)?;

        say("Making sure that no controller runs...");
        let work = async {
            let Ok(outcome) = timeout(args.timeout, uninstall(&args, &client, &gate, &uninstaller)).await
            else {
                bail!("not done after {}; run the command again to carry on", text::duration(args.timeout));
            };
            outcome.context("the uninstall is not complete; run the command again to carry on")
        };
        uninstaller.with_lease(work).await??;
        say("Done. The CRDs stay, since Karpenter may share them.");
        Ok(ExitCode::SUCCESS)
    })
}

/// What the controller would run on, with its default settings.
async fn dependencies(args: &Args, client: &Client) -> anyhow::Result<Dependencies> {
    let defaults = Settings::augment_args(clap::Command::new("tenon")).try_get_matches_from(["tenon"])?;
    let settings = Settings {
        leader_election_name: args.leader_election_name.clone(),
        observe: false,
        feature_gates: Default::default(),
        ..Settings::from_arg_matches(&defaults)?
    };
    // The grace protects a VM whose claim is too new to be seen. With no controller running, there is none.
    let azure = tenon_azure::Options { orphan_grace: Duration::ZERO, ..args.azure.clone() };
    wiring::dependencies(client.clone(), settings, Default::default(), azure, &mut Registry::default()).await
}

/// Fails if the flags name the wrong subscription or resource group. Every VM would then seem to be gone, and the
/// claims would be removed while their VMs keep running.
async fn check_machines(machines: &dyn Machines, objects: &ManagedObjects) -> anyhow::Result<()> {
    machines.list().await.context("cannot list the VMs in Azure")?;
    for claim in objects.working.iter().chain(&objects.unfinished) {
        if let Some(id) = claim.provider_id() {
            ensure!(
                machines.is_in_scope(id),
                "the VM of {} is not in this subscription and resource group: {id}",
                claim.name()
            );
        }
    }
    Ok(())
}

fn summary(args: &Args, server: &str, objects: &ManagedObjects) -> String {
    let nodes = |claims: &[_]| text::count(claims.len(), "node");
    let effect = match (args.keep_nodes, objects.unfinished.as_slice()) {
        (false, unfinished) => {
            format!("drains and deletes {}", nodes(&[&objects.working, unfinished].concat()))
        }
        (true, []) => format!("leaves {} running", nodes(&objects.working)),
        (true, unfinished) => format!(
            "leaves {} running, deletes {} that had not joined or were already being deleted ({})",
            nodes(&objects.working),
            nodes(unfinished),
            text::list(unfinished.iter().map(|claim| claim.name()), 5)
        ),
    };
    let pools = text::count(objects.pools.len(), "NodePool");
    format!("On {server} this {effect}, and deletes {pools} and every AzureNodeClass.")
}

fn confirm(args: &Args) -> anyhow::Result<()> {
    if args.yes {
        return Ok(());
    }
    ensure!(
        io::stdin().is_terminal(),
        "nothing was changed: there is no terminal to confirm on, so pass --yes"
    );
    eprint!("Type yes to go on: ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(answer.trim() == "yes", "nothing was changed");
    Ok(())
}

async fn uninstall(
    args: &Args,
    client: &Client,
    gate: &WriteGate,
    uninstaller: &Uninstaller,
) -> anyhow::Result<()> {
    let progress = |line: String| say(format_args!("  {line}"));
    if args.keep_nodes {
        // A controller that runs without leader election cannot be detected, but it does obey a pause.
        let earlier = gate.pause();
        pause::write(client, Pause::All).await?;
        uninstaller.release(&progress).await?;
        pause::write(client, earlier).await?;
    }
    uninstaller.drain(args.force_after, &progress).await?;
    if args.delete_nodes {
        uninstaller.sweep(&progress).await?;
    }
    delete_classes(client, &progress).await?;
    // Otherwise a later install would start out paused.
    if gate.pause() != Pause::Off {
        pause::write(client, Pause::Off).await?;
    }
    Ok(())
}

async fn delete_classes(client: &Client, progress: &impl Fn(String)) -> anyhow::Result<()> {
    let api = Api::<AzureNodeClass>::all(client.clone());
    let ignore_not_found = |reply: kube::Result<()>| match reply {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => other,
    };
    let classes = match api.list_metadata(&ListParams::default()).await {
        Ok(classes) => classes,
        Err(error) => return Ok(ignore_not_found(Err(error))?),
    };
    for found in classes {
        let name = found.name_any();
        let others: Vec<_> = found.finalizers().iter().filter(|one| *one != class::FINALIZER).collect();
        let patch = json!({"metadata": {"finalizers": others, "resourceVersion": found.resource_version()}});
        ignore_not_found(
            api.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop),
        )?;
        ignore_not_found(api.delete(&name, &DeleteParams::default()).await.map(drop))?;
        progress(format!("deleted AzureNodeClass {name}"));
    }
    Ok(())
}
