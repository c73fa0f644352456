//! Runs a scenario.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tenon_runtime::now;

use crate::{
    Breach, Outcome,
    kube::Kind,
    scenario::{Scenario, Step},
    simulation::{AUDIT_INTERVAL, QUIET, Simulation, simulate},
    trace::Trace,
    world::World,
};

/// Under [`Step::HoldStill`], the time that activity has to die away, and the time over which it is then counted.
const DYING_AWAY: (Duration, Duration) = (Duration::from_mins(30), Duration::from_mins(15));

pub struct Report {
    /// The first broken promise, at which the run stopped.
    pub breach: Option<Breach>,
    pub outcome: Outcome,
    pub simulated: Duration,
    pub trace: Trace,
}

pub fn run(Scenario { setup, steps }: Scenario) -> Result<Report> {
    simulate(setup, move |simulation| {
        let start = now();
        let played = steps.iter().try_for_each(|step| take(step, simulation));
        Report {
            breach: played.and_then(|()| simulation.advance(AUDIT_INTERVAL)).err(),
            outcome: simulation.outcome(),
            simulated: now().duration_since(start).unsigned_abs(),
            trace: simulation.world.with(|world| std::mem::replace(&mut world.trace, Trace::new(true))),
        }
    })
}

fn images_set_aside(world: &World) -> usize {
    let versions =
        world.store.all(Kind::AzureNodeClass).flat_map(|class| class.list("/status/imageVersions"));
    versions.filter(|version| version["state"] == "Failed").count()
}

fn take(step: &Step, simulation: &Simulation) -> Result<(), Breach> {
    let Simulation { world, user, .. } = simulation;
    match step {
        Step::Do(action) => user.act(action),
        Step::Break(fault, time) => user.begin(fault, now() + *time),
        Step::Heal => user.end_faults(Timestamp::MAX),
        Step::Wait(time) => simulation.advance(*time)?,
        Step::HoldStill => {
            // Setting an image aside ends every back-off, so the dying away starts anew. Each image is set aside once.
            let set_aside = || world.with(|world| images_set_aside(world));
            loop {
                simulation.advance(DYING_AWAY.0)?;
                let before = set_aside();
                world.with(|world| world.auditor.begin_counting());
                simulation.advance(DYING_AWAY.1)?;
                if set_aside() <= before {
                    break;
                }
            }
            world.with(|world| world.auditor.check_died_away());
        }
        Step::Settle => simulation.advance_to_rest(QUIET)?,
        Step::Expect(promise, what, holds) => {
            let outcome = simulation.outcome();
            if !holds(&outcome) {
                let message = format!("expected {what}, and got {outcome:?}");
                world.with(|world| world.auditor.breach(*promise, message, &["Chose", "going to"]));
            }
        }
    }
    Ok(())
}
