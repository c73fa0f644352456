//! A work queue of object names: each has one reconcile at a time, and is retried with back-off.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    panic::AssertUnwindSafe,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tenon_api::Backoff;
use tokio::{sync::Notify, time::Instant};

use tracing::{Instrument, Span};

use crate::{Error, ReconcileErrors, Result};

/// When to look at the object again if nothing changes.
pub type Requeue = Option<Duration>;

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));
/// Looking at a shut gate costs no request.
const BLOCKED_RETRY: Duration = Duration::from_secs(1);
/// A reconcile that asks to run again at once must not spin.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// Longer waits are split, so that no deadline overflows and a stepped clock is noticed.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    wake: Notify,
}

#[derive(Default)]
struct State {
    due: HashMap<String, Instant>,
    /// The entries of `due` that are not running.
    order: BTreeSet<(Instant, String)>,
    running: HashSet<String>,
    /// Failures in a row, and the end of the back-off, which a change does not cut short.
    failing: HashMap<String, (u32, Instant)>,
}

impl State {
    fn schedule(&mut self, name: &str, at: Instant) {
        let at = self.failing.get(name).map_or(at, |(_, until)| at.max(*until));
        let earlier = self.due.get(name).copied();
        if earlier.is_some_and(|earlier| earlier <= at) {
            return;
        }
        if let Some(earlier) = earlier {
            self.order.remove(&(earlier, name.to_owned()));
        }
        self.due.insert(name.to_owned(), at);
        if !self.running.contains(name) {
            self.order.insert((at, name.to_owned()));
        }
    }

    /// A name that is due, or else when the next one will be.
    fn start(&mut self) -> Result<String, Option<Instant>> {
        let (at, name) = self.order.first().cloned().ok_or(None)?;
        if at > Instant::now() {
            return Err(Some(at));
        }
        self.order.pop_first();
        self.due.remove(&name);
        self.running.insert(name.clone());
        Ok(name)
    }

    fn finish(&mut self, name: &str, outcome: &Result<Requeue>) {
        let now = Instant::now();
        let failures = self.failing.remove(name).map_or(0, |(count, _)| count);
        let wait = match outcome {
            Ok(requeue) => *requeue,
            Err(Error::Blocked(_)) => Some(BLOCKED_RETRY),
            Err(error) => {
                let wait = match error {
                    Error::Cloud { retry_after: Some(after), .. } => (*after).min(LONGEST_WAIT),
                    _ => RETRY.jittered(failures, fastrand::f64()),
                };
                self.failing.insert(name.to_owned(), (failures + 1, now + wait));
                Some(wait)
            }
        };
        self.running.remove(name);
        let changed_meanwhile = self.due.remove(name);
        for at in changed_meanwhile
            .into_iter()
            .chain(wait.map(|wait| now + wait.clamp(SHORTEST_WAIT, LONGEST_WAIT)))
        {
            self.schedule(name, at);
        }
    }
}

/// Everything that is logged inside this span, a cloud request included, names the controller and the object.
pub fn reconcile_span(controller: &'static str, object: &str) -> Span {
    tracing::info_span!("reconcile", controller, object)
}

impl Queue {
    pub fn add(&self, name: &str) {
        self.add_after(name, Duration::ZERO);
    }

    /// The earliest time asked for wins, so this also folds a burst of changes into one run.
    pub fn add_after(&self, name: &str, wait: Duration) {
        self.state.lock().schedule(name, Instant::now() + wait.min(LONGEST_WAIT));
        self.wake.notify_one();
    }

    /// Runs for ever. Dropping the future cancels every reconcile.
    pub async fn run<F>(
        &self,
        errors: &ReconcileErrors,
        controller: &'static str,
        at_once: usize,
        reconcile: impl Fn(String) -> F,
    ) where
        F: Future<Output = Result<Requeue>>,
    {
        errors.counter(controller);
        // Not Tokio's tasks: those are over-aligned, and one for each change fragments glibc's heap.
        let mut tasks = FuturesUnordered::new();
        loop {
            let mut next = None;
            while tasks.len() < at_once {
                let started = self.state.lock().start();
                match started {
                    Ok(name) => {
                        let work = reconcile(name.clone()).instrument(reconcile_span(controller, &name));
                        let work = AssertUnwindSafe(work).catch_unwind();
                        tasks.push(work.map(|outcome| (name, outcome)));
                    }
                    Err(at) => {
                        next = at;
                        break;
                    }
                }
            }
            tokio::select! {
                Some((name, outcome)) = tasks.next() => {
                    // A bug that one object triggers must not stop the others.
                    let outcome = outcome.unwrap_or_else(|panic| Err(Error::Panic(panic.into())));
                    if let Err(error) = &outcome {
                        errors.report(controller, Some(&name), error);
                    }
                    self.state.lock().finish(&name, &outcome);
                }
                () = self.wake.notified() => {}
                () = tokio::time::sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_during_a_reconcile_runs_it_again_afterwards() {
        let mut state = State::default();
        state.schedule("a", Instant::now());
        assert_eq!(state.start().unwrap(), "a");
        state.schedule("a", Instant::now());
        assert_eq!(state.start(), Err(None));
        state.finish("a", &Ok(Some(LONGEST_WAIT)));
        assert_eq!(state.start().unwrap(), "a");
    }

    #[test]
    fn a_change_does_not_cut_a_back_off_short() {
        let mut state = State::default();
        let throttled = Error::Cloud { message: String::new(), retry_after: Some(LONGEST_WAIT) };
        state.finish("a", &Err(throttled));
        state.schedule("a", Instant::now());
        assert!(matches!(state.start(), Err(Some(_))));
    }
}
