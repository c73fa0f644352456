//! Counts the controller's writes to Azure and to Kubernetes together, for `kill-at-write`.

use parking_lot::Mutex;

/// The code of a logged request at which the controller was killed.
pub const CONTROLLER_KILLED: &str = "ControllerKilled";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kill {
    BeforeEffect,
    AfterEffect,
}

#[derive(Default)]
pub(crate) struct Tripwire(Mutex<Option<(u32, Kill)>>);

impl Tripwire {
    pub fn arm(&self, nth: u32, after: bool) {
        *self.0.lock() = Some((nth, if after { Kill::AfterEffect } else { Kill::BeforeEffect }));
    }

    pub fn disarm(&self) {
        *self.0.lock() = None;
    }

    /// Counts a write, and says whether it is the fatal one.
    pub fn count(&self) -> Option<Kill> {
        let mut armed = self.0.lock();
        let (nth, kill) = armed.take()?;
        if nth > 1 {
            *armed = Some((nth - 1, kill));
        }
        (nth <= 1).then_some(kill)
    }
}
