//! `tenon pause`: the emergency stop.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use jiff::Timestamp;
use k8s_openapi::{
    api::{authentication::v1::SelfSubjectReview, coordination::v1::Lease, core::v1::Namespace},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PostParams},
};
use tenon_api::{Pause, PauseNote, names::annotation};
use tenon_controller::pause::{self, NAMESPACE, Request};
use tenon_report::output::say;

use crate::connection::{Connection, block_on};

const LONGEST_REASON: usize = 2000;

#[derive(clap::Args)]
pub struct Args {
    /// Stop launches too
    #[arg(long)]
    all: bool,
    /// Why, for `tenon status` to show beside who paused and when
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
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
        let earlier = read(&client).await;
        let earlier = if args.all { earlier.unwrap_or_default() } else { earlier? };
        let pause = if args.all || earlier == Pause::All { Pause::All } else { Pause::Disruption };
        let is_repeated = earlier == pause && args.reason.is_none();
        let note = if is_repeated { None } else { Some(note(&client, args.reason).await) };
        let request = write_with_note(&client, pause, note.as_ref()).await?;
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

/// The API server says who the user is, if it lets them ask.
async fn note(client: &Client, reason: Option<String>) -> PauseNote {
    let review = Api::<SelfSubjectReview>::all(client.clone())
        .create(&PostParams::default(), &Default::default())
        .await;
    let by = review.ok().and_then(|review| review.status?.user_info?.username);
    PauseNote { by, at: Some(Timestamp::now()), reason }
}

fn reason(text: &str) -> Result<String, String> {
    let fits = text.len() <= LONGEST_REASON;
    fits.then(|| text.to_owned()).ok_or_else(|| format!("a reason has at most {LONGEST_REASON} bytes"))
}

pub async fn read(client: &Client) -> anyhow::Result<Pause> {
    let namespace = Api::<Namespace>::all(client.clone()).get(NAMESPACE).await;
    let namespace = namespace.with_context(|| format!("cannot read Namespace {NAMESPACE}"))?;
    Ok(Pause::from_annotation(namespace.annotations().get(annotation::PAUSE).map(String::as_str)))
}

pub async fn write(client: &Client, pause: Pause) -> anyhow::Result<Request> {
    write_with_note(client, pause, None).await
}

async fn write_with_note(client: &Client, pause: Pause, note: Option<&PauseNote>) -> anyhow::Result<Request> {
    pause::request(client, pause, note)
        .await
        .with_context(|| format!("cannot annotate Namespace {NAMESPACE}"))
}
