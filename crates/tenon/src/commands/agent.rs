//! `tenon agent`: reports its own VM's Scheduled Events on its own Node.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api,
    api::{Patch, PatchParams},
    core::PartialObjectMeta,
};
use serde_json::json;
use tenon_api::Notice;
use tenon_azure::scheduled_events::ScheduledEvents;
use tokio::time::Instant;

use crate::{connection::block_on, logging, wiring};

/// As Azure advises. A Preempt may give only seconds.
const POLL: Duration = Duration::from_secs(1);
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
const LOG_AGAIN: Duration = Duration::from_mins(1);

#[derive(clap::Args)]
pub struct Args {
    /// The VM's metadata service, as an http URL
    #[arg(long, env, value_name = "URL")]
    metadata_endpoint: String,
    /// The name of this Node, which is its VM's
    #[arg(long, env, value_name = "NAME")]
    node_name: String,
    /// How long to wait for one whole reply
    #[arg(long, env, default_value = "5s", value_parser = tenon_api::parse_duration, value_name = "DURATION")]
    metadata_timeout: Duration,
    #[command(flatten, next_help_heading = "Logging")]
    logging: logging::Args,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.logging.install()?;
    block_on(async {
        let shutdown = crate::signals::interruption()?;
        let events = ScheduledEvents::new(&args.metadata_endpoint, &args.node_name, args.metadata_timeout);
        let events = events.map_err(|cause| anyhow!("cannot use --metadata-endpoint: {cause}"))?;
        let config = kube::Config::infer().await.context("cannot find a cluster: set KUBECONFIG")?;
        let nodes = Api::all(wiring::client_without_retries(config)?);
        tokio::select! { () = shutdown => {}, () = follow(&events, &nodes, &args.node_name) => {} }
        Ok(ExitCode::SUCCESS)
    })
}

async fn follow(events: &ScheduledEvents, nodes: &Api<PartialObjectMeta<Node>>, name: &str) {
    // The first answer is always written, which clears what was reported before a reboot.
    let (mut reported, mut logged) = (None, None::<(String, Instant)>);
    loop {
        let outcome = match events.notice().await {
            Ok(notice) if reported == Some(notice) => Ok(()),
            Ok(notice) => {
                // A write without an answer may have been carried out.
                reported = None;
                report(nodes, name, notice).await.map(|()| reported = Some(notice))
            }
            Err(cause) => Err(format!("cannot read Scheduled Events: {cause}")),
        };
        if let Err(cause) = outcome
            && logged.as_ref().is_none_or(|(last, at)| *last != cause || at.elapsed() > LOG_AGAIN)
        {
            tracing::warn!("{cause}");
            logged = Some((cause, Instant::now()));
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn report(
    nodes: &Api<PartialObjectMeta<Node>>,
    name: &str,
    notice: Option<Notice>,
) -> Result<(), String> {
    let (status, reason, message) = match notice {
        Some(notice) => ("True", notice.kind.to_string(), notice.to_string()),
        None => ("False", "NoEvent".to_owned(), "Nothing is scheduled for this VM.".to_owned()),
    };
    let time = format!("{:.0}", Timestamp::now());
    let condition = json!({"type": Notice::CONDITION, "status": status, "reason": reason, "message": message, "lastTransitionTime": time});
    let (params, patch) =
        (PatchParams::default(), Patch::Strategic(json!({"status": {"conditions": [condition]}})));
    let sent = tokio::time::timeout(REPORT_TIMEOUT, nodes.patch_status(name, &params, &patch)).await;
    let sent =
        sent.map_err(|late| late.to_string()).and_then(|reply| reply.map_err(|error| error.to_string()));
    sent.map(|_| tracing::info!("{message}"))
        .map_err(|cause| format!("cannot report on Node {name}: {cause}"))
}
