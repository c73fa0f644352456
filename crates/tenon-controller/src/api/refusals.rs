//! Exponential back-off for writes that the API server keeps refusing, as under an admission policy.

use std::{
    hash::{BuildHasher, Hash},
    time::Duration,
};

use kube::core::Status;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tokio::time::Instant;

use crate::{Error, Result};

const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// HTTP's "Locked", for a refusal that is only repeated. Nothing was sent, so nothing needs reading back.
pub(crate) const HELD_BACK: u16 = 423;

#[derive(Default)]
pub(super) struct Refusals(FxHashMap<u64, Refusal>);

struct Refusal {
    message: String,
    wait: Duration,
    until: Instant,
}

pub(super) fn key(what: impl Hash) -> u64 {
    FxBuildHasher.hash_one(what)
}

impl Refusals {
    pub fn check(&self, key: u64, now: Instant) -> Result<()> {
        match self.0.get(&key).filter(|refusal| now < refusal.until) {
            Some(refusal) => {
                Err(Error::Refused(Status::failure(&refusal.message, "").with_code(HELD_BACK).boxed()))
            }
            None => Ok(()),
        }
    }

    pub fn record(&mut self, key: u64, error: Option<&Error>, now: Instant) {
        let message = match error {
            // These are answers about the object, which the caller has its own way with.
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
        let wait = self.0.get(&key).map_or(FIRST_WAIT, |last| (last.wait * 2).min(LONGEST_WAIT));
        self.0.insert(key, Refusal { message, wait, until: now + wait });
    }
}

#[cfg(test)]
mod tests {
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
                    refusals.record(1, Some(&refusal(403)), now);
                }
                Err(error) => assert_eq!(error.to_string(), refusal(403).to_string()),
            }
        }
        assert_eq!(sent, [0, 1, 2, 3, 5, 9, 17, 33, 65, 129, 249, 369, 489]);
        assert!(refusals.check(2, start).is_ok());
        refusals.record(1, None, start);
        assert!(refusals.check(1, start).is_ok());
    }

    #[test]
    fn a_conflict_or_a_budget_is_no_refusal() {
        let (mut refusals, now) = (Refusals::default(), Instant::now());
        for code in [404, 409, 429] {
            refusals.record(1, Some(&refusal(code)), now);
            assert!(refusals.check(1, now).is_ok());
        }
    }
}
