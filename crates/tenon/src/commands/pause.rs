//! `tenon pause` and `tenon resume`: the emergency stop.

use std::process::ExitCode;

use anyhow::Context;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tenon_api::names::annotation;
use tenon_cloud::Pause;

use crate::{
    connection::{Connection, block_on},
    output::say,
};

/// No chart or GitOps tool manages this object, so none reverts a pause.
const HOLDER: &str = "kube-system";

#[derive(clap::Args)]
pub struct Args {
    /// Stop launches too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn pause(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let client = args.connection.client().await?;
        // A second person who pulls the stop must not loosen what the first has set.
        let pause =
            if args.all || read(&client).await? == Pause::All { Pause::All } else { Pause::Disruption };
        write(&client, pause).await?;
        say(format_args!("{}. `tenon resume` carries on.", pause.describe()));
        Ok(ExitCode::SUCCESS)
    })
}

pub fn resume(connection: Connection) -> anyhow::Result<ExitCode> {
    block_on(async {
        write(&connection.client().await?, Pause::Off).await?;
        say(format_args!("{}.", Pause::Off.describe()));
        Ok(ExitCode::SUCCESS)
    })
}

pub async fn read(client: &Client) -> anyhow::Result<Pause> {
    let namespace = Api::<Namespace>::all(client.clone()).get(HOLDER).await;
    let namespace = namespace.with_context(|| format!("cannot read Namespace {HOLDER}"))?;
    Ok(Pause::from_annotation(namespace.annotations().get(annotation::PAUSE).map(String::as_str)))
}

pub async fn write(client: &Client, pause: Pause) -> anyhow::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {annotation::PAUSE: pause.annotation()}}}));
    let written = Api::<Namespace>::all(client.clone()).patch(HOLDER, &PatchParams::default(), &patch).await;
    written.map(drop).with_context(|| format!("cannot annotate Namespace {HOLDER}"))
}
