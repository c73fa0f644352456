//! Exponential back-off.

use std::time::Duration;

/// The largest share of a delay that jitter takes off. Jitter only shortens, so a documented limit still holds.
const JITTER: f64 = 0.2;

/// A delay that doubles with each retry, up to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// A back-off that stops growing once it has doubled so many `times`.
    pub const fn doubling(first: Duration, times: u32) -> Self {
        Self::new(first, doubled(first, times))
    }

    /// The exact delay after `retries` earlier ones, for deadlines that are stored or shown.
    pub fn delay(&self, retries: u32) -> Duration {
        doubled(self.first, retries).min(self.longest)
    }

    /// The delay shortened by up to a fifth, so that what failed together is not retried together. `random` is
    /// between 0 and 1.
    pub fn jittered(&self, retries: u32, random: f64) -> Duration {
        let delay = self.delay(retries);
        let cut = Duration::try_from_secs_f64(delay.as_secs_f64() * JITTER * random.clamp(0.0, 1.0));
        delay.saturating_sub(cut.unwrap_or_default())
    }
}

const fn doubled(mut delay: Duration, mut times: u32) -> Duration {
    while times > 0 && !delay.is_zero() && delay.as_secs() < u64::MAX {
        (delay, times) = (delay.saturating_mul(2), times - 1);
    }
    delay
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_delay_doubles_up_to_its_limit() {
        for (backoff, seconds) in [
            (Backoff::new(SECOND, 5 * SECOND), [1, 2, 4, 5, 5]),
            (Backoff::doubling(3 * SECOND, 2), [3, 6, 12, 12, 12]),
            (Backoff::doubling(Duration::ZERO, u32::MAX), [0; 5]),
            (Backoff::doubling(SECOND, u32::MAX), [1, 2, 4, 8, u64::MAX]),
        ] {
            assert_eq!([0, 1, 2, 3, u32::MAX].map(|retries| backoff.delay(retries).as_secs()), seconds);
        }
    }

    #[test]
    fn jitter_takes_off_at_most_a_fifth() {
        let backoff = Backoff::new(5 * SECOND, 10 * SECOND);
        for (random, seconds) in [(0.0, 10), (0.5, 9), (1.0, 8), (7.0, 8), (-1.0, 10), (f64::NAN, 10)] {
            assert_eq!(backoff.jittered(9, random), seconds * SECOND, "{random}");
        }
    }
}
