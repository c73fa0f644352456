//! `tenon uninstall`: removes Tenon's objects, and either deletes its nodes or lets them go.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, bail, ensure};
use clap::{Args as _, FromArgMatches};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use prometheus_client::registry::Registry;
use serde_json::json;
use tenon_api::{NodeClaim, parse_duration, text};
use tenon_azure::{AzureNodeClass, AzureProvider, class};
use tenon_cloud::{Pause, WriteGate};
use tenon_controller::{
    Context, Settings,
    settings::interval,
    uninstall::{Holdings, Uninstaller},
};
use tokio::time::timeout;

use super::pause;
use crate::{
    connection::{Connection, block_on},
    output::say,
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
        let mut config = args.connection.config().await?;
        // The client's own retries would sit on a refused eviction for minutes.
        config.default_retry = false;
        let (server, client) = (config.cluster_url.to_string(), Client::try_from(config)?);
        let context = context(&args, &client).await?;
        let claims = Api::<NodeClaim>::all(client.clone());
        let reading = async {
            claims.list_metadata(&ListParams::default().limit(1)).await.context("cannot list NodeClaims")?;
            anyhow::Ok(Uninstaller::new(context.clone()).await)
        };
        let uninstaller =
            timeout(READ_TIMEOUT, reading).await.context("cannot list and watch the cluster")??;

        let (holdings, was) = (uninstaller.holdings(), context.gate.pause());
        ensure!(
            was == Pause::Off || (args.keep_nodes && holdings.doomed.is_empty()),
            "Tenon is paused, and this would delete nodes; run `tenon resume` first"
        );
        check_machines(&context, &holdings).await?;
        say(summary(&args, &server, &holdings));
        confirm(&args)?;

        say("Making sure that no controller runs...");
        let work = timeout(args.timeout, leave(&args, &client, &context, &uninstaller));
        let Ok(outcome) = uninstaller.alone(work).await? else {
            bail!("not done after {}; run the command again to carry on", text::duration(args.timeout));
        };
        outcome.context("the uninstall is not complete; run the command again to carry on")?;
        say("Done. The CRDs stay, since Karpenter may share them.");
        Ok(ExitCode::SUCCESS)
    })
}

/// The controller's own parts, with its default settings.
async fn context(args: &Args, client: &Client) -> anyhow::Result<Arc<Context>> {
    let defaults = Settings::augment_args(clap::Command::new("tenon")).try_get_matches_from(["tenon"])?;
    let settings = Settings {
        leader_election_name: args.leader_election_name.clone(),
        observe: false,
        feature_gates: Default::default(),
        ..Settings::from_arg_matches(&defaults)?
    };
    // No launch is under way whose claim a sweep could miss.
    let (azure, gate) =
        (tenon_azure::Options { orphan_grace: Duration::ZERO, ..args.azure.clone() }, WriteGate::default());
    let cloud = AzureProvider::new(client.clone(), azure, &mut Registry::default(), gate.clone()).await?;
    Ok(Context::new(settings, Default::default(), client.clone(), Arc::new(cloud), gate))
}

/// In the wrong resource group every VM looks gone, and the claims would go while the real VMs stay.
async fn check_machines(context: &Context, holdings: &Holdings) -> anyhow::Result<()> {
    context.cloud.list().await.context("cannot list the VMs in Azure")?;
    for claim in holdings.working.iter().chain(&holdings.doomed) {
        if let Some(id) = claim.provider_id() {
            ensure!(
                id.eq_ignore_ascii_case(&context.cloud.provider_id(claim.name())),
                "the VM of {} is not in this subscription and resource group: {id}",
                claim.name()
            );
        }
    }
    Ok(())
}

fn summary(args: &Args, server: &str, holdings: &Holdings) -> String {
    let nodes = |claims: &[_]| text::count(claims.len(), "node");
    let fate = match (args.keep_nodes, holdings.doomed.as_slice()) {
        (false, doomed) => format!("drains and deletes {}", nodes(&[&holdings.working, doomed].concat())),
        (true, []) => format!("leaves {} running", nodes(&holdings.working)),
        (true, doomed) => format!(
            "leaves {} running, deletes {} that had not joined or were already being deleted ({})",
            nodes(&holdings.working),
            nodes(doomed),
            text::list(doomed.iter().map(|claim| claim.name()), 5)
        ),
    };
    let pools = text::count(holdings.pools.len(), "NodePool");
    format!("On {server} this {fate}, and deletes {pools} and every AzureNodeClass.")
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

async fn leave(
    args: &Args,
    client: &Client,
    context: &Context,
    uninstaller: &Uninstaller,
) -> anyhow::Result<()> {
    let tell = |line: String| say(format_args!("  {line}"));
    if args.keep_nodes {
        // A controller that holds no Lease cannot be seen, but it obeys this.
        let was = context.gate.pause();
        pause::write(client, Pause::All).await?;
        uninstaller.release(&tell).await?;
        pause::write(client, was).await?;
    }
    uninstaller.drain(args.force_after, &tell).await?;
    if args.delete_nodes {
        uninstaller.sweep(&tell).await?;
    }
    delete_classes(client, &tell).await?;
    // Or a later install would start out paused.
    if context.gate.pause() != Pause::Off {
        pause::write(client, Pause::Off).await?;
    }
    Ok(())
}

async fn delete_classes(client: &Client, tell: &impl Fn(String)) -> anyhow::Result<()> {
    let api = Api::<AzureNodeClass>::all(client.clone());
    let gone = |reply: kube::Result<()>| match reply {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => other,
    };
    let classes = match api.list_metadata(&ListParams::default()).await {
        Ok(classes) => classes,
        Err(error) => return Ok(gone(Err(error))?),
    };
    for found in classes {
        let name = found.name_any();
        let others: Vec<_> = found.finalizers().iter().filter(|one| *one != class::FINALIZER).collect();
        let patch = json!({"metadata": {"finalizers": others, "resourceVersion": found.resource_version()}});
        gone(api.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop))?;
        gone(api.delete(&name, &DeleteParams::default()).await.map(drop))?;
        tell(format!("deleted AzureNodeClass {name}"));
    }
    Ok(())
}
