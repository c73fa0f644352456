//! `tenon catalog`: the sizes that can be bought, filtered, as a table or as a `--catalog` file.

use std::{path::PathBuf, process::ExitCode};

use tenon_api::{
    Quantity,
    names::{ON_DEMAND, SPOT},
};
use tenon_report::{
    catalog::{CatalogReport, Filter},
    output::{self, Format, Report},
};

use crate::source::{Cluster, SizeArgs};

#[derive(clap::Args)]
pub struct Args {
    /// Only sizes whose name contains one of these, in any case
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Only these families, such as D,E
    #[arg(long, value_delimiter = ',')]
    family: Vec<String>,
    /// Only this architecture
    #[arg(long, value_parser = ["amd64", "arm64"])]
    arch: Option<String>,
    /// Only offerings of this capacity type
    #[arg(long, value_name = "TYPE", value_parser = [ON_DEMAND, SPOT])]
    capacity_type: Option<String>,
    /// Only sizes with this much CPU left for pods
    #[arg(long, value_name = "QUANTITY")]
    min_cpu: Option<Quantity>,
    /// Only sizes with this much memory left for pods, such as 32Gi
    #[arg(long, value_name = "QUANTITY")]
    min_memory: Option<Quantity>,
    /// Only sizes with a GPU
    #[arg(long)]
    gpu: bool,
    /// Only what the NodePool in these files allows, with the settings of its class
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Which NodePool, if the files have several
    #[arg(long, value_name = "NAME", requires = "files")]
    pool: Option<String>,
    /// How to print the result; json is the format of --catalog
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    sizes: SizeArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster = match args.files.as_slice() {
        [] => Cluster::default(),
        files => Cluster::from_files(files, "default", output::warn)?,
    };
    let filter = Filter {
        names: args.names,
        families: args.family,
        arch: args.arch,
        capacity_type: args.capacity_type,
        min_cpu: args.min_cpu,
        min_memory: args.min_memory,
        needs_gpu: args.gpu,
        pool: args.pool,
    };
    let report = CatalogReport::of(&cluster, &args.sizes.source(), &filter)?;
    report.warning.iter().for_each(output::warn);
    report.print(args.output)?;
    Ok(ExitCode::SUCCESS)
}
