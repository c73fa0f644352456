//! `tenon resume`: ends the emergency stop, or the halt of a rollout.

use std::process::ExitCode;

use anyhow::{Context, bail};
use jiff::Timestamp;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tenon_api::{NodePool, Pause, Record, RolloutRecord, Stored, names::annotation::ROLLOUT};
use tenon_report::output::say;

use super::pause;
use crate::connection::{Connection, block_on};

/// The controller writes to a pool too.
const RETRIES_AFTER_CONFLICT: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Resume this NodePool's halted rollout, and leave a pause as it is
    #[arg(long, value_name = "NODEPOOL")]
    rollout: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let client = args.connection.client().await?;
        match &args.rollout {
            Some(pool) if end_halt(client.clone(), pool).await? => {
                say(format_args!(
                    "The rollout of NodePool {pool} goes on, one node at a time until one works."
                ));
            }
            Some(pool) => say(format_args!("The rollout of NodePool {pool} is not halted.")),
            None => {
                pause::write(&client, Pause::Off).await?;
                say(format_args!("{}.", Pause::Off.describe()));
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Returns whether there was one.
async fn end_halt(client: Client, name: &str) -> anyhow::Result<bool> {
    let (api, mut retries) = (Api::<NodePool>::all(client), 0);
    loop {
        let mut pool = api.get(name).await.with_context(|| format!("cannot read NodePool {name}"))?;
        let record = match pool.rollout() {
            Stored::Unreadable(error) => {
                bail!("the annotation {ROLLOUT} of NodePool {name} cannot be read ({error}); remove it")
            }
            Stored::Valid(record) if record.halt(Timestamp::now()).is_some() => record,
            _ => return Ok(false),
        };
        RolloutRecord { halt: None, ..record }.write(&mut pool.metadata);
        let record = pool.metadata.annotations.as_ref().and_then(|all| all.get(ROLLOUT));
        let patch = json!({"metadata": {"resourceVersion": pool.metadata.resource_version, "annotations": {ROLLOUT: record}}});
        match api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.code == 409 && retries < RETRIES_AFTER_CONFLICT => {
                retries += 1
            }
            outcome => {
                return outcome.map(|_| true).with_context(|| format!("cannot annotate NodePool {name}"));
            }
        }
    }
}
