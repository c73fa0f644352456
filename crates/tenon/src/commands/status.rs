//! `tenon status`: pools and nodes at a glance.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tenon_report::{
    output::{self, Format, Report},
    status::StatusReport,
};

use super::Query;
use crate::connection::block_on;

const SHORTEST_REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Keep printing the status as it changes
    #[arg(short, long, conflicts_with = "dump")]
    watch: bool,
    /// Count only this namespace's pending pods [default: all namespaces]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    query: Query,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let mut shown = None;
        loop {
            let started = Instant::now();
            match report(&args).await {
                Ok(report) => show(&args, &report, &mut shown)?,
                // `--watch` carries on through an error, such as a restart of the API server.
                Err(error) if shown.is_some() => output::warn(format_args!("{error:#}")),
                Err(error) => return Err(error),
            }
            if !args.watch {
                return Ok(ExitCode::SUCCESS);
            }
            // Each refresh lists the whole cluster, so a large one is asked less often.
            tokio::time::sleep(SHORTEST_REFRESH.max(started.elapsed() * 4)).await;
        }
    })
}

async fn report(args: &Args) -> anyhow::Result<StatusReport> {
    let cluster = args.query.source.load().await?;
    StatusReport::of(cluster, &args.query.sizes.source(), args.namespace.as_deref(), Timestamp::now())
}

/// A terminal is redrawn. A pipe gets the status again only when it has changed.
fn show(args: &Args, report: &StatusReport, shown: &mut Option<String>) -> anyhow::Result<()> {
    let state = Some(serde_json::to_string(report)?);
    if args.watch && args.query.output == Format::Table && io::stdout().is_terminal() {
        io::Write::write_all(&mut io::stdout(), CLEAR_SCREEN.as_bytes())?;
    } else if state == *shown {
        return Ok(());
    }
    *shown = state;
    Ok(report.print(args.query.output)?)
}
