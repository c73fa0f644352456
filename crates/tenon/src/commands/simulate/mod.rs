//! `tenon simulate`: a user's own manifests under a load, in the simulator.

mod azure;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use tenon_report::{
    html::{Shared, SharedFormat},
    output,
    simulate::{Load, Outcome, Sample, Scenario, SimulationReport, Vm},
};
use tenon_sim::{
    replay::{self, Replay},
    scenario::Setup,
};

use crate::source::{Cluster, SizeArgs};

/// Nothing in a simulated Azure changes, so these spare the run from reading it again and again.
const FLAGS: [&str; 6] = [
    "--disable-leader-election",
    "--feature-gates=NodeOverlay=true,StaticCapacity=true",
    "--catalog-refresh=24h",
    "--quota-refresh=24h",
    "--node-class-refresh=24h",
    "--price-refresh=24h",
];
const LONGEST_DELAY: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub struct Args {
    /// Manifests, pools, policies and commitments: files, folders, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
    /// The replicas over time: CSV with the columns time, workload and replicas
    #[arg(long, value_name = "CSV")]
    load: PathBuf,
    /// Also run the load with these objects added, or in place of those of the same name
    #[arg(long, value_name = "PATH", num_args = 1..)]
    compare: Vec<PathBuf>,
    /// Decides every delay and order in the run
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The namespace of objects and workloads that name none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// How long it takes to create or to delete a VM
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = tenon_api::parse_duration)]
    operation_time: Duration,
    /// The time from then until its node joins
    #[arg(long, value_name = "DURATION", default_value = "35s", value_parser = tenon_api::parse_duration)]
    boot_delay: Duration,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t)]
    output: SharedFormat,
    #[command(flatten)]
    sizes: SizeArgs,
    /// Flags for the simulated `tenon run`
    #[arg(last = true, value_name = "RUN FLAGS")]
    run_flags: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(
        args.operation_time + args.boot_delay <= LONGEST_DELAY,
        "--operation-time and --boot-delay may add up to 10m at most"
    );
    ensure!(
        args.run_flags.iter().all(|flag| !flag.starts_with("--azure")),
        "the simulated Azure takes no --azure flags"
    );
    let reads_stdin = args.files.iter().any(|path| path == "-");
    ensure!(
        args.compare.is_empty() || !reads_stdin,
        "--compare reads the files twice, so they cannot be standard input"
    );
    let (load, now) = (Load::read(&args.load, &args.namespace)?, Timestamp::now());
    let scenario = |cluster| Scenario::new(cluster, &load, &args.sizes.source(), now);
    let mut scenarios = vec![scenario(Cluster::from_files(&args.files, &args.namespace, output::warn)?)?];
    if !args.compare.is_empty() {
        let mut changed = Cluster::from_files(&args.files, &args.namespace, drop)?;
        changed.apply_files(&args.compare, &args.namespace, output::warn)?;
        scenarios.push(scenario(changed)?);
    }

    let progress = ProgressBar::new(load.span().as_secs() * scenarios.len() as u64);
    progress.set_style(ProgressStyle::with_template("Simulating {wide_bar} {percent}%, {eta} left")?);
    let outcomes: anyhow::Result<Vec<_>> =
        scenarios.iter().map(|scenario| simulate(scenario, &args, &progress)).collect();
    progress.finish_and_clear();
    let mut outcomes = outcomes?;
    SimulationReport::new(load.span(), outcomes.remove(0), outcomes.pop()).print_as(args.output)?;
    Ok(ExitCode::SUCCESS)
}

fn simulate(scenario: &Scenario, args: &Args, progress: &ProgressBar) -> anyhow::Result<Outcome> {
    let sizes = azure::sizes(scenario);
    ensure!(
        !sizes.is_empty(),
        "the pools allow none of Azure's sizes, which are all that can be simulated; `tenon plan` says why"
    );
    let setup = Setup {
        seed: args.seed,
        start: scenario.start,
        kubernetes_version: "v1.37.0".to_owned(),
        flags: FLAGS.map(str::to_owned).into_iter().chain(args.run_flags.clone()).collect(),
        sizes,
        operation_time: args.operation_time,
        boot_delay: args.boot_delay,
        boot_jitter: Duration::ZERO,
        node_startup: Duration::from_secs(1),
        ..Setup::default()
    };
    let changes = scenario.changes.clone().into_iter().map(|it| replay::Change {
        at: it.at,
        workload: Scenario::name_of(it.workload),
        replicas: it.replicas,
        version: it.version,
    });
    let replay = Replay {
        setup,
        pools: azure::pools(scenario),
        objects: scenario.objects.clone(),
        changes: Box::new(changes),
    };
    let done = progress.position();
    scenario.run(|tally| {
        replay.run(|replay::Sample { period, vms, running_pods, pending_pods, evictions, vms_bought }| {
            progress.set_position(done + period.end.as_secs());
            let vms = vms
                .into_iter()
                .map(|(pool, vm)| Vm { pool, is_spot: vm.priority == "Spot", size: vm.size })
                .collect();
            tally.add(Sample { period, vms, running_pods, pending_pods, evictions, vms_bought });
        })
    })
}
