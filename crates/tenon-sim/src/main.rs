//! The command behind `hack/sim`.

use std::{
    collections::BTreeMap,
    io::{Write, stdout},
    ops::Range,
    path::PathBuf,
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use anyhow::{Context, Result};
use clap::Parser;
use parking_lot::Mutex;
use tenon_sim::scenario::{Scenario, named};

/// A quarter of a run is spent allocating with the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs Tenon in a simulated world, and checks its promises. Exits with 0 if all held.
#[derive(Parser)]
#[command(name = "hack/sim")]
struct Args {
    /// The seeds from A up to, but not including, B
    #[arg(long, value_name = "A..B", value_parser = seed_range, required_unless_present_any = ["seed", "scenario"])]
    seeds: Option<Range<u64>>,
    /// One seed
    #[arg(long, value_name = "N", conflicts_with = "seeds")]
    seed: Option<u64>,
    /// A named scenario, whose timing the seeds then vary
    #[arg(long, value_name = "NAME", value_parser = clap::builder::PossibleValuesParser::new(named::names()))]
    scenario: Option<String>,
    /// Write all that happened to this file
    #[arg(long, value_name = "FILE", conflicts_with = "seeds")]
    trace: Option<PathBuf>,
    /// Print in how many seeds each event and state was reached
    #[arg(long)]
    coverage: bool,
}

fn seed_range(text: &str) -> Result<Range<u64>, &'static str> {
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or("expected two numbers such as 0..100, the second larger")
}

#[derive(Default)]
struct Totals {
    seeds: usize,
    broken: usize,
    simulated_seconds: f64,
    reached: BTreeMap<String, usize>,
}

fn main() -> Result<ExitCode> {
    let (args, started) = (Args::parse(), Instant::now());
    let seed = args.seed.unwrap_or(0);
    let (first, last) = args.seeds.clone().map_or((seed, seed), |range| (range.start, range.end - 1));
    let (taken, totals) = (AtomicUsize::new(0), Mutex::new(Totals::default()));
    let work = || {
        while let Some(seed) = (first..=last).nth(taken.fetch_add(1, Relaxed)) {
            run_seed(&args, seed, &totals).with_context(|| format!("seed {seed}"))?;
        }
        anyhow::Ok(())
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().ok().context("a worker panicked")?)
    })?;

    let Totals { seeds, broken, simulated_seconds, reached } = totals.into_inner();
    for (state, count) in reached.iter().filter(|_| args.coverage) {
        writeln!(stdout(), "{count:6}  {state}")?;
    }
    let (hours, seconds) = (simulated_seconds / 3600.0, started.elapsed().as_secs_f64());
    writeln!(
        stdout(),
        r#"{{"seeds": {seeds}, "broken": {broken}, "simulatedHours": {hours:.1}, "seconds": {seconds:.1}}}"#
    )?;
    Ok(if broken == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_seed(args: &Args, seed: u64, totals: &Mutex<Totals>) -> Result<()> {
    let scenario = args.scenario.as_deref().and_then(|name| named::scenario(name, seed));
    let report = tenon_sim::run(scenario.unwrap_or_else(|| Scenario::from_seed(seed)))?;
    if let Some(path) = &args.trace {
        std::fs::write(path, report.trace.text())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let mut totals = totals.lock();
    if let Some(breach) = &report.breach {
        writeln!(stdout(), "seed {seed}: {breach}\n{}", report.trace.timeline(&breach.subjects))?;
    } else if args.seeds.is_none() {
        writeln!(stdout(), "{}", serde_json::to_string(&report.outcome)?)?;
    }
    totals.seeds += 1;
    totals.broken += usize::from(report.breach.is_some());
    totals.simulated_seconds += report.simulated.as_secs_f64();
    report.trace.reached.into_iter().for_each(|state| *totals.reached.entry(state).or_default() += 1);
    Ok(())
}
