//! Runs a scenario.

use std::{
    io::Write,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::Duration,
};

use anyhow::{Result, bail};
use jiff::Timestamp;
use tenon_runtime::now;
use tenon_sandbox::azure::CLIENT_SECRET;
use tokio::runtime::{Builder, RngSeed};

use crate::{
    Breach, Outcome,
    azure::Azure,
    logs, model,
    replica::{self, Config},
    scenario::{Scenario, Step},
    trace::Trace,
    user::User,
    world::Shared,
};

/// A Monday, 00:00 UTC.
const START: Timestamp = Timestamp::constant(1_799_020_800, 0);
const AUDIT_INTERVAL: Duration = Duration::from_secs(5);
/// How long the controller must write nothing for the cluster to be at rest.
const QUIET: Duration = Duration::from_mins(5);
/// Longer than the longest back-off, and than the hour for which a failed offering is avoided.
const LONGEST_SETTLING: Duration = Duration::from_mins(150);
/// Under [`Step::HoldStill`], the time that activity has to die away, and the time over which it is then counted.
const DYING_AWAY: (Duration, Duration) = (Duration::from_mins(30), Duration::from_mins(15));

/// The real time after which five virtual minutes are taken never to end.
const STANDSTILL: Duration = Duration::from_mins(3);

pub struct Report {
    /// The first broken promise, at which the run stopped.
    pub breach: Option<Breach>,
    pub outcome: Outcome,
    pub simulated: Duration,
    pub trace: Trace,
}

/// Runs on a thread of its own, so that nothing of an earlier run is left in a thread's state.
pub fn run(scenario: Scenario) -> Result<Report> {
    let (progress, audits) = mpsc::channel();
    let thread = std::thread::spawn(move || run_here(&scenario, progress));
    loop {
        match audits.recv_timeout(STANDSTILL) {
            Ok(()) => {}
            Err(RecvTimeoutError::Timeout) => {
                bail!("virtual time stands still, so a task spins or is deadlocked")
            }
            Err(RecvTimeoutError::Disconnected) => {
                return thread.join().unwrap_or_else(|_| bail!("the simulator panicked"));
            }
        }
    }
}

fn run_here(Scenario { setup, steps }: &Scenario, progress: Sender<()>) -> Result<Report> {
    let mut secret = tempfile::NamedTempFile::new()?;
    secret.write_all(CLIENT_SECRET.as_bytes())?;
    let config = Config::new(&setup.flags, secret.path().to_owned())?;
    fastrand::seed(setup.seed);
    let seed = RngSeed::from_bytes(&setup.seed.to_le_bytes());
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).rng_seed(seed).build()?;
    runtime.block_on(async {
        tenon_runtime::simulate(START, setup.longest_computation);
        let world = Shared::new(setup);
        let _logs = tracing::subscriber::set_default(logs::subscriber(&world));
        let azure = Azure::start(&world, setup);
        let user = User::install(&world, &azure, setup)?;
        let mut models = model::start(&world);

        let names = (1..=setup.replicas).map(|number| format!("replica-{number}"));
        let replicas =
            futures::future::join_all(names.map(|name| replica::supervise(&world, &azure, &config, name)));
        let director = Director { world: &world, azure: &azure, user, progress };
        let breach = tokio::select! {
            _ = replicas => bail!("no replica is left"),
            _ = models.join_next() => bail!("a model panicked"),
            played = director.play(steps) => played.err(),
        };
        let simulated = now().duration_since(START).unsigned_abs();
        Ok(world.with(|world| Report {
            breach,
            outcome: world.auditor.outcome(&azure.emulator.resources()),
            simulated,
            trace: std::mem::replace(&mut world.trace, Trace::new()),
        }))
    })
}

struct Director<'a> {
    world: &'a Shared,
    azure: &'a Azure,
    user: User,
    progress: Sender<()>,
}

impl Director<'_> {
    async fn play(&self, steps: &[Step]) -> Result<(), Breach> {
        for step in steps {
            match step {
                Step::Do(action) => self.user.act(action),
                Step::Break(fault, time) => self.user.begin(fault, now() + *time),
                Step::Heal => self.user.end_faults(Timestamp::MAX),
                Step::Wait(time) => self.wait(*time).await?,
                Step::HoldStill => {
                    self.wait(DYING_AWAY.0).await?;
                    self.world.with(|world| world.auditor.begin_counting());
                    self.wait(DYING_AWAY.1).await?;
                    self.world.with(|world| world.auditor.check_died_away());
                }
                Step::Settle => self.settle().await?,
                Step::Expect(promise, what, holds) => self.world.with(|world| {
                    let outcome = world.auditor.outcome(&self.azure.emulator.resources());
                    if !holds(&outcome) {
                        world.auditor.breach(
                            *promise,
                            format!("expected {what}, and got {outcome:?}"),
                            &["Chose", "going to"],
                        );
                    }
                }),
            }
        }
        self.wait(AUDIT_INTERVAL).await
    }

    async fn wait(&self, time: Duration) -> Result<(), Breach> {
        let end = now() + time;
        while now() < end {
            tokio::time::sleep(AUDIT_INTERVAL.min(end.duration_since(now()).unsigned_abs())).await;
            self.user.end_faults(now());
            if now().as_second() % 300 < 5 {
                let _ = self.progress.send(());
            }
            self.world.with(|world| world.auditor.check())?;
        }
        Ok(())
    }

    async fn settle(&self) -> Result<(), Breach> {
        let end = now() + LONGEST_SETTLING;
        loop {
            self.wait(6 * AUDIT_INTERVAL).await?;
            let resources = self.azure.emulator.resources();
            match self.world.with(|world| world.auditor.check_rest(&resources, QUIET)) {
                Err(_) if now() < end => {}
                outcome => return outcome,
            }
        }
    }
}
