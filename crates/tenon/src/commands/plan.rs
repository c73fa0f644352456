//! `tenon plan`: the nodes that a set of workloads needs, with no cluster and no cloud.

use std::{path::PathBuf, process::ExitCode};

use anyhow::ensure;
use jiff::Timestamp;
use tenon_planner::{Options, PreferencePolicy, disruption::DisruptionOptions};
use tenon_report::{
    html::{Shared, SharedFormat},
    output,
    plan::{PlanReport, plan_workloads},
    savings::SavingsReport,
};

use crate::{
    connection::{Connection, block_on},
    source::{Cluster, SizeArgs},
};

const SOME_PODS_UNPLACED: u8 = 3;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 all pods placed, 1 bad input, 2 bad usage, 3 some pods cannot be placed."
)]
pub struct Args {
    /// Manifests or a dump: YAML or JSON files, folders, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH", num_args = 1.., required_unless_present = "consolidate", conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// Report what consolidating the nodes of a dump would save; without -f, of the live cluster
    #[arg(long)]
    consolidate: bool,
    /// Let cheaper spot nodes replace spot nodes, as the feature gate SpotToSpotConsolidation does
    #[arg(long, requires = "consolidate")]
    spot_to_spot: bool,
    /// The namespace of objects that name none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// Plan as if pods had no preferred affinity or ScheduleAnyway spread
    #[arg(long)]
    ignore_preferences: bool,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t)]
    output: SharedFormat,
    #[command(flatten)]
    sizes: SizeArgs,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let preference_policy =
        if args.ignore_preferences { PreferencePolicy::Ignore } else { PreferencePolicy::Respect };
    let options = Options { preference_policy, ..Options::default() };
    if args.consolidate {
        return consolidate(&args, options);
    }
    let mut cluster = Cluster::from_files(&args.files, &args.namespace, output::warn)?;
    let (source, now) = (args.sizes.source(), Timestamp::now());
    let (snapshot, plan) = plan_workloads(&mut cluster, &source, &options, now)?;
    PlanReport::of(&mut cluster, &snapshot, &plan, &source, &options, now)?.print_as(args.output)?;
    let code = if plan.unplaced.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(SOME_PODS_UNPLACED) };
    // The process ends here, and freeing these piece by piece would take a tenth of its time.
    std::mem::forget((plan, snapshot, cluster));
    Ok(code)
}

fn consolidate(args: &Args, planner: Options) -> anyhow::Result<ExitCode> {
    let cluster = match args.files.as_slice() {
        [] => block_on(async { Cluster::live(&args.connection.client().await?, output::warn).await })?,
        files => Cluster::from_files(files, &args.namespace, output::warn)?,
    };
    let has_pods = cluster.index.pods().next().is_some();
    ensure!(has_pods || args.files.is_empty(), "the dump has no Pods, so every node would seem empty");
    let options =
        DisruptionOptions { planner, spot_to_spot: args.spot_to_spot, ..DisruptionOptions::default() };
    SavingsReport::of(cluster, &args.sizes.source(), &options, Timestamp::now())?.print_as(args.output)?;
    Ok(ExitCode::SUCCESS)
}
