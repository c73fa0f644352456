//! `tenon cost`: the bill, by namespace or label.

use std::{path::PathBuf, process::ExitCode};

use jiff::Timestamp;
use tenon_report::{
    cost::{CostReport, Grouping},
    html::{Shared, SharedFormat},
    output,
};

use crate::{
    connection::{Connection, block_on},
    source::{Cluster, SizeArgs},
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
    Html,
}

#[derive(clap::Args)]
pub struct Args {
    /// A dump, and any Commitments, in place of the live cluster
    #[arg(short, long = "filename", alias = "dump", value_name = "PATH", num_args = 1.., conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// `namespace`, or `label:KEY` for a label of the pod or else of its namespace
    #[arg(long, value_name = "GROUPING", default_value = "namespace")]
    by: Grouping,
    /// How to print the result
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
    #[command(flatten)]
    sizes: SizeArgs,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster = match args.files.as_slice() {
        [] => block_on(async { Cluster::live(&args.connection.client().await?, output::warn).await })?,
        files => Cluster::from_files(files, "default", output::warn)?,
    };
    let report = CostReport::of(cluster, &args.sizes.source(), &args.by, Timestamp::now())?;
    match args.output {
        Format::Table => report.print_as(SharedFormat::Table),
        Format::Json => report.print_as(SharedFormat::Json),
        Format::Html => report.print_as(SharedFormat::Html),
        Format::Csv => report.print_csv(),
    }?;
    Ok(ExitCode::SUCCESS)
}
