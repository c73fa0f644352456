//! One simulated world with Tenon in it, and the passing of its time.

use std::{
    cell::{Cell, RefCell},
    io::Write,
    rc::Rc,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use futures::future::{LocalBoxFuture, OptionFuture, join_all};
use tempfile::NamedTempFile;
use tenon_runtime::now;
use tenon_sandbox::azure::CLIENT_SECRET;
use tokio::{
    runtime::{Builder, RngSeed, Runtime},
    task::JoinSet,
};

use crate::{
    Breach,
    azure::Azure,
    logs, model,
    replica::{self, Config},
    scenario::Setup,
    user::User,
    world::Shared,
};

pub(crate) const AUDIT_INTERVAL: Duration = Duration::from_secs(5);
/// How long the controller must write nothing for the cluster to be at rest.
pub(crate) const QUIET: Duration = Duration::from_mins(5);
/// Longer than the longest back-off, and than the hour for which a failed offering is avoided.
const LONGEST_SETTLING: Duration = Duration::from_mins(150);
/// The real time without an audit after which virtual time is taken to stand still.
const STANDSTILL: Duration = Duration::from_mins(3);

/// Nothing in it moves but during a wait.
pub struct Simulation {
    pub(crate) world: Shared,
    pub(crate) azure: Azure,
    pub(crate) user: User,
    /// `None` while the controller is stopped.
    replicas: RefCell<Option<LocalBoxFuture<'static, ()>>>,
    replica_count: usize,
    models: RefCell<JoinSet<()>>,
    secret: NamedTempFile,
    progress: Sender<()>,
    last_progress: Cell<Instant>,
    pub(crate) runtime: Rc<Runtime>,
}

/// Runs `work` on a thread of its own, so that nothing of an earlier run is left in a thread's state.
pub(crate) fn simulate<T: Send + 'static>(
    setup: Setup,
    work: impl FnOnce(&Simulation) -> T + Send + 'static,
) -> Result<T> {
    let (progress, audits) = mpsc::channel();
    let thread = std::thread::spawn(move || {
        fastrand::seed(setup.seed);
        let seed = RngSeed::from_bytes(&setup.seed.to_le_bytes());
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).rng_seed(seed).build()?;
        let runtime = Rc::new(runtime);
        let _context = runtime.enter();
        tenon_runtime::simulate(setup.start, setup.longest_computation);
        let world = Shared::new(&setup);
        let _logs = tracing::subscriber::set_default(logs::subscriber(&world));
        Ok(work(&Simulation::new(&setup, world, runtime.clone(), progress)?))
    });
    loop {
        match audits.recv_timeout(STANDSTILL) {
            Ok(()) => {}
            Err(RecvTimeoutError::Timeout) => {
                bail!("virtual time stands still, so a task spins or is deadlocked")
            }
            Err(RecvTimeoutError::Disconnected) => {
                return thread.join().unwrap_or_else(|panic| {
                    bail!(
                        "the simulation panicked: {}",
                        panic.downcast_ref::<String>().map_or("", String::as_str)
                    )
                });
            }
        }
    }
}

impl Simulation {
    fn new(setup: &Setup, world: Shared, runtime: Rc<Runtime>, progress: Sender<()>) -> Result<Self> {
        let mut secret = NamedTempFile::new()?;
        secret.write_all(CLIENT_SECRET.as_bytes())?;
        let azure = Azure::start(&world, setup);
        let user = User::install(&world, &azure, setup)?;
        let (models, replicas) = (RefCell::new(model::start(&world)), RefCell::default());
        let (replica_count, last_progress) = (setup.replicas, Cell::new(Instant::now()));
        let simulation = Self {
            world,
            azure,
            user,
            replicas,
            replica_count,
            models,
            secret,
            progress,
            last_progress,
            runtime,
        };
        simulation.start_replicas(&setup.flags)?;
        Ok(simulation)
    }

    pub(crate) fn start_replicas(&self, flags: &[String]) -> Result<()> {
        let config = Config::new(flags, self.secret.path().to_owned())?;
        let (world, azure) = (self.world.clone(), self.azure.clone());
        let names = (1..=self.replica_count).map(|number| format!("replica-{number}"));
        self.replicas.replace(Some(Box::pin(async move {
            join_all(names.map(|name| replica::supervise(&world, &azure, &config, name))).await;
        })));
        Ok(())
    }

    /// Kills the controller, and leaves it stopped.
    pub fn stop_controller(&self) {
        self.world.with(|world| {
            world.trace.step("stop the controller".to_owned());
            world.kill_leader();
        });
        self.replicas.take();
    }

    /// Lets time pass, up to the first broken promise.
    pub(crate) fn advance(&self, time: Duration) -> Result<(), Breach> {
        let (mut replicas, mut models) = (self.replicas.borrow_mut(), self.models.borrow_mut());
        let is_stopped = replicas.is_none();
        self.runtime.block_on(async {
            tokio::select! {
                Some(()) = OptionFuture::from(replicas.as_mut()) => unreachable!("a replica is always started again"),
                _ = models.join_next() => panic!("a model panicked"),
                audited = self.audit_for(time, is_stopped) => audited,
            }
        })
    }

    async fn audit_for(&self, time: Duration, is_stopped: bool) -> Result<(), Breach> {
        let end = now() + time;
        while now() < end {
            tokio::time::sleep(AUDIT_INTERVAL.min(end.duration_since(now()).unsigned_abs())).await;
            self.user.end_faults(now());
            // Waking the watchdog costs more than an audit does.
            if self.last_progress.get().elapsed() > STANDSTILL / 10 {
                self.last_progress.set(Instant::now());
                let _ = self.progress.send(());
            }
            self.world.with(|world| {
                if is_stopped {
                    world.auditor.saw_restart();
                }
                world.auditor.check()
            })?;
        }
        Ok(())
    }

    /// Lets time pass until all work is done, and the controller has written nothing for `quiet`.
    pub(crate) fn advance_to_rest(&self, quiet: Duration) -> Result<(), Breach> {
        let end = now() + LONGEST_SETTLING;
        loop {
            self.advance(6 * AUDIT_INTERVAL)?;
            let resources = self.azure.emulator.resources();
            match self.world.with(|world| world.auditor.check_rest(&resources, quiet)) {
                Err(_) if now() < end => {}
                outcome => return outcome,
            }
        }
    }
}
