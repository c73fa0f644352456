//! `tenon plan`: the nodes that a set of workloads needs, with no cluster and no cloud.

use std::{path::PathBuf, process::ExitCode};

use anyhow::ensure;
use jiff::Timestamp;
use tenon_api::{
    NodePool, NodeSpec, Operator, Requirement,
    names::{ON_DEMAND, label},
    text,
};
use tenon_azure::labels;
use tenon_planner::{
    Options, PreferencePolicy,
    disruption::{self, Rules},
};

use crate::{
    cluster::{Cluster, SizeArgs, checked_plan},
    connection::{Connection, block_on},
    output::{Format, Report},
    reports::{plan::PlanReport, savings::SavingsReport},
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
    output: Format,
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
    let mut cluster = Cluster::from_files(&args.files, &args.namespace)?;
    if cluster.index.pools().next().is_none() {
        cluster.index.apply(general_purpose_pool(&cluster))?;
        let note = "Assumed a general-purpose NodePool, since the input has none: on-demand amd64 sizes of the D, E and F families.";
        cluster.note(note);
    }
    let fixed: Vec<_> =
        cluster.index.pools().filter(|pool| pool.is_static()).map(|pool| pool.name()).collect();
    if !fixed.is_empty() {
        let note =
            format!("Static pools buy nothing for pods, and are not in the cost: {}.", text::list(fixed, 5));
        cluster.note(note);
    }

    let snapshot = cluster.snapshot_with_all_demand(&args.sizes, Timestamp::now())?;
    let plan = checked_plan(&snapshot, &options)?;
    PlanReport::new(&snapshot, &plan, cluster.notes).print(args.output)?;
    let code = if plan.unplaced.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(SOME_PODS_UNPLACED) };
    // The process ends here, and freeing these piece by piece would take a tenth of its time.
    std::mem::forget((plan, snapshot));
    Ok(code)
}

fn consolidate(args: &Args, options: Options) -> anyhow::Result<ExitCode> {
    let mut cluster = match args.files.as_slice() {
        [] => block_on(async { Cluster::live(&args.connection.client().await?).await })?,
        files => Cluster::from_files(files, &args.namespace)?,
    };
    let has_pods = cluster.index.pods().next().is_some();
    ensure!(has_pods || args.files.is_empty(), "the dump has no Pods, so every node would seem empty");
    let now = Timestamp::now();
    let snapshot = cluster.snapshot(&args.sizes, now)?;
    let foreign = snapshot.nodes.iter().filter(|node| node.claim.is_none()).count();
    if foreign > 0 {
        cluster.note(format!("The costs leave out {} that no NodePool made.", text::count(foreign, "node")));
    }
    let rules = Rules { options, spot_to_spot: args.spot_to_spot, ..Rules::default() };
    SavingsReport::new(&disruption::savings(&snapshot, &rules, now), cluster.notes).print(args.output)?;
    Ok(ExitCode::SUCCESS)
}

fn general_purpose_pool(cluster: &Cluster) -> NodePool {
    let requirements = vec![
        Requirement::new(labels::SKU_FAMILY, Operator::In, ["D", "E", "F"]),
        Requirement::equals(label::ARCH, "amd64"),
        Requirement::equals(label::CAPACITY_TYPE, ON_DEMAND),
    ];
    NodePool::with_defaults("default", NodeSpec::new(cluster.default_class(), requirements))
}
