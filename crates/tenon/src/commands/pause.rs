//! `tenon pause` and `tenon resume`: the emergency stop.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::Namespace},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client, ResourceExt, api::ListParams};
use tenon_api::{Pause, names::annotation};
use tenon_controller::pause::{self, NAMESPACE, Request};
use tenon_report::output::say;

use crate::connection::{Connection, block_on};

#[derive(clap::Args)]
pub struct Args {
    /// Stop launches too
    #[arg(long)]
    all: bool,
    /// How long to wait for the leader to acknowledge the pause. With 0, store it and do not wait
    #[arg(long, default_value = "20s", value_parser = tenon_api::parse_duration, value_name = "DURATION")]
    wait: Duration,
    /// The name of the controller's Lease
    #[arg(long, env, default_value = "tenon-leader-election")]
    leader_election_name: String,
    #[command(flatten)]
    connection: Connection,
}

pub fn pause(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let client = args.connection.client().await?;
        // A plain `tenon pause` must not weaken an earlier `tenon pause --all`.
        let pause =
            if args.all || read(&client).await? == Pause::All { Pause::All } else { Pause::Disruption };
        let request = write(&client, pause).await?;
        if args.wait.is_zero() {
            say(format_args!("The pause is stored. No leader has acknowledged it yet."));
            return Ok(ExitCode::SUCCESS);
        }
        let renewals_before = renewals(&client, &args.leader_election_name).await.ok();
        let is_acknowledged = request.is_acknowledged(args.wait).await;
        if !is_acknowledged
            .context("the pause is stored, but whether a leader obeys it cannot be read from the events")?
        {
            let (wait, lease) = (tenon_api::text::duration(args.wait), &args.leader_election_name);
            let renewals_now = renewals(&client, lease).await.ok();
            if renewals_before.is_none() || renewals_now != renewals_before {
                bail!(
                    "the pause is stored, but no leader has acknowledged it within {wait}, so Tenon may still be acting. \
                     To stop it for certain, scale its Deployment to 0"
                );
            }
            say(format_args!(
                "The pause is stored, but no leader has acknowledged it: nobody renewed the Lease {lease} in {wait}. \
                 A controller that starts later obeys it. One that runs without that Lease may still be acting."
            ));
            return Ok(ExitCode::SUCCESS);
        }
        say(format_args!("{}. `tenon resume` carries on.", pause.describe()));
        Ok(ExitCode::SUCCESS)
    })
}

/// When each Lease of this name was last renewed.
async fn renewals(client: &Client, name: &str) -> kube::Result<Vec<Option<MicroTime>>> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let leases = Api::<Lease>::all(client.clone()).list(&named).await?;
    Ok(leases.into_iter().map(|lease| lease.spec?.renew_time).collect())
}

pub fn resume(connection: Connection) -> anyhow::Result<ExitCode> {
    block_on(async {
        write(&connection.client().await?, Pause::Off).await?;
        say(format_args!("{}.", Pause::Off.describe()));
        Ok(ExitCode::SUCCESS)
    })
}

pub async fn read(client: &Client) -> anyhow::Result<Pause> {
    let namespace = Api::<Namespace>::all(client.clone()).get(NAMESPACE).await;
    let namespace = namespace.with_context(|| format!("cannot read Namespace {NAMESPACE}"))?;
    Ok(Pause::from_annotation(namespace.annotations().get(annotation::PAUSE).map(String::as_str)))
}

pub async fn write(client: &Client, pause: Pause) -> anyhow::Result<Request> {
    pause::request(client, pause).await.with_context(|| format!("cannot annotate Namespace {NAMESPACE}"))
}
