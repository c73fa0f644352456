//! Exponential back-off for writes that the API server keeps refusing, as under an admission policy.

use std::{
    hash::{BuildHasher, Hash},
    time::Duration,
};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tenon_api::Backoff;
use tokio::time::Instant;

use crate::{Error, Result};

const LONGEST_WAIT: Duration = Duration::from_secs(120);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), LONGEST_WAIT);

#[derive(Default)]
pub(crate) struct Refusals(FxHashMap<u64, Refusal>);

struct Refusal {
    message: String,
    retries: u32,
    until: Instant,
}

pub(crate) fn key(what: impl Hash) -> u64 {
    FxBuildHasher.hash_one(what)
}

impl Refusals {
    pub fn check(&self, key: u64, now: Instant) -> Result<()> {
        match self.0.get(&key).filter(|refusal| now < refusal.until) {
            Some(refusal) => Err(Error::RefusedBefore(refusal.message.clone())),
            None => Ok(()),
        }
    }

    pub fn record(&mut self, key: u64, error: Option<&Error>, now: Instant, random: fn() -> f64) {
        let message = match error {
            // Not found, a conflict and a spent PodDisruptionBudget are for the caller to handle.
            Some(Error::Refused(status)) if !matches!(status.code, 404 | 409 | 429) => status.message.clone(),
            // An admission webhook that hangs.
            Some(Error::Timeout) => "it did not answer in time".to_owned(),
            Some(Error::Blocked(_) | Error::Unreachable(_)) => return,
            _ => return drop(self.0.remove(&key)),
        };
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, refusal| now < refusal.until + LONGEST_WAIT);
            self.0.reserve(self.0.len());
        }
        let retries = self.0.get(&key).map_or(0, |last| last.retries.saturating_add(1));
        self.0.insert(key, Refusal { message, retries, until: now + BACKOFF.jittered(retries, random()) });
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    fn refusal(code: u16) -> Error {
        Error::Refused(Status::failure("change freeze", "").with_code(code).boxed())
    }

    #[test]
    fn a_refused_write_is_sent_less_and_less_often_until_it_succeeds() {
        let (mut refusals, start, mut sent) = (Refusals::default(), Instant::now(), Vec::new());
        for second in 0..500 {
            let now = start + Duration::from_secs(second);
            match refusals.check(1, now) {
                Ok(()) => {
                    sent.push(second);
                    refusals.record(1, Some(&refusal(403)), now, || 0.0);
                }
                Err(error) => assert_eq!(error.to_string(), refusal(403).to_string()),
            }
        }
        assert_eq!(sent, [0, 1, 2, 3, 5, 9, 17, 33, 65, 129, 249, 369, 489]);
        assert!(refusals.check(2, start).is_ok());
        refusals.record(1, None, start, || 0.0);
        assert!(refusals.check(1, start).is_ok());
    }

    #[test]
    fn a_conflict_or_a_budget_is_no_refusal() {
        let (mut refusals, now) = (Refusals::default(), Instant::now());
        for code in [404, 409, 429] {
            refusals.record(1, Some(&refusal(code)), now, || 0.0);
            assert!(refusals.check(1, now).is_ok());
        }
    }
}
