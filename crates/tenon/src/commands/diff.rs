//! `tenon diff`: which nodes a change would replace, before it is applied.

use std::{path::PathBuf, process::ExitCode};

use jiff::Timestamp;
use tenon_report::{
    diff::DiffReport,
    output::{self, Report},
};

use super::Query;
use crate::connection::block_on;

#[derive(clap::Args)]
pub struct Args {
    /// The NodePools and classes as they would be applied: files, folders, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    query: Query,
}

pub fn run(Args { files, query }: Args) -> anyhow::Result<ExitCode> {
    let cluster = block_on(query.source.load())?;
    DiffReport::of(cluster, &files, &query.sizes.source(), Timestamp::now(), output::warn)?
        .print(query.output)?;
    Ok(ExitCode::SUCCESS)
}
