//! `tenon setup`: the files that install Tenon on a cluster. It runs nothing and contacts nothing.

use std::{path::PathBuf, process::ExitCode};

use tenon_api::validation::is_label_value;
use tenon_azure_report::{
    aks::{AutoProvisioning, ManagedCluster},
    setup::{Existing, Setup},
};
use tenon_report::output;

#[derive(clap::Subcommand)]
pub enum Platform {
    /// Write the chart's values, a class, a first pool, and a script of az commands for Tenon's identity
    Aks(AksArgs),
}

#[derive(clap::Args)]
pub struct AksArgs {
    /// What `az aks show` prints, or - for standard input
    #[arg(long, value_name = "FILE")]
    cluster: PathBuf,
    /// The folder to write to
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The agent pool whose subnet, system and security settings the class takes [default: the first system pool]
    #[arg(long, value_name = "NAME")]
    agent_pool: Option<String>,
    /// The namespace that the chart will be installed in
    #[arg(short, long, default_value = "tenon-system", value_parser = namespace)]
    namespace: String,
    /// Overwrite files in the folder that differ
    #[arg(long)]
    force: bool,
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_valid = is_label_value(text) && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    if is_valid && !text.is_empty() {
        Ok(text.to_owned())
    } else {
        Err("not a namespace, such as tenon-system")
    }
}

pub fn run(Platform::Aks(args): Platform) -> anyhow::Result<ExitCode> {
    let cluster = ManagedCluster::read(&args.cluster, args.agent_pool.as_deref(), AutoProvisioning::Refuse)?;
    let setup = Setup::new(&cluster, &args.namespace)?;
    setup.write(&args.out, if args.force { Existing::Overwrite } else { Existing::Refuse })?;
    setup.warnings.iter().for_each(output::warn);
    setup.instructions(&args.out)?.print()?;
    Ok(ExitCode::SUCCESS)
}
