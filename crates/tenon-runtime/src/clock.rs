//! The wall clock and the planning threads.
//!
//! Tokio's clock and `fastrand`'s generator belong to the thread that runs the controllers, and a
//! simulation can set both. This module does the same for the two other things that differ between runs.

use std::{
    any::Any,
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

#[derive(Clone, Copy)]
struct Simulation {
    /// One moment, on the wall clock and on Tokio's.
    origin: (Timestamp, Instant),
    longest_computation: Duration,
}

thread_local! {
    static SIMULATION: Cell<Option<Simulation>> = const { Cell::new(None) };
}

/// From now on, this thread's wall clock starts at `start` and follows Tokio's clock. [`compute`] runs
/// its work in place, and then takes a random time of up to `longest_computation`.
pub fn simulate(start: Timestamp, longest_computation: Duration) {
    SIMULATION.set(Some(Simulation { origin: (start, Instant::now()), longest_computation }));
}

pub fn now() -> Timestamp {
    match SIMULATION.get() {
        Some(Simulation { origin: (start, instant), .. }) => start + instant.elapsed(),
        None => Timestamp::now(),
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("Tenon panicked, which is a bug: {0}")]
pub struct Panic(String);

impl From<Box<dyn Any + Send>> for Panic {
    fn from(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        Self(text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message").to_owned())
    }
}

/// Runs CPU-bound work off the thread that serves the watches and the Lease.
pub async fn compute<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Panic> {
    let guarded = || catch_unwind(AssertUnwindSafe(work)).map_err(Panic::from);
    let Some(simulation) = SIMULATION.get() else {
        let joined = tokio::task::spawn_blocking(guarded).await;
        return joined.unwrap_or_else(|error| Err(Panic(error.to_string())));
    };
    let result = guarded();
    tokio::time::sleep(simulation.longest_computation.mul_f64(fastrand::f64())).await;
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_simulated_wall_clock_follows_tokios() {
        simulate(Timestamp::UNIX_EPOCH, Duration::ZERO);
        tokio::time::sleep(Duration::from_hours(24)).await;
        assert_eq!(now().to_string(), "1970-01-02T00:00:00Z");
    }

    #[tokio::test]
    async fn a_panic_in_a_computation_is_an_error_with_its_message() {
        assert_eq!(
            compute(|| panic!("out of {}", "range")).await,
            Err::<(), _>(Panic("out of range".into()))
        );
    }
}
