//! Token buckets that keep Tenon's requests under Azure's limits.

use std::time::Duration;

use parking_lot::Mutex;
use reqwest::Method;
use tokio::time::Instant;

const SHORTEST_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Throttle {
    reads: Bucket,
    writes: Bucket,
    deletes: Bucket,
    network_writes: Bucket,
    compute_deletes: Bucket,
}

impl Throttle {
    /// `share` is the fraction of each documented limit to use.
    pub fn new(share: f64) -> Self {
        let bucket = |size: f64, per_second: f64| Bucket::new(size * share, per_second * share);
        Self {
            reads: bucket(250.0, 25.0),
            writes: bucket(200.0, 10.0),
            deletes: bucket(200.0, 10.0),
            // 1,000 in any five minutes.
            network_writes: bucket(400.0, 2.0),
            compute_deletes: bucket(1500.0, 500.0 / 60.0),
        }
    }

    pub async fn admit(&self, method: &Method, network: bool) {
        if network && method != Method::GET {
            self.network_writes.take().await;
        } else if method == Method::DELETE {
            self.compute_deletes.take().await;
        }
        self.subscription(method).take().await;
    }

    /// Holds back every request of this kind, as a subscription-wide `Retry-After` asks.
    pub fn hold(&self, method: &Method, wait: Duration) {
        let mut state = self.subscription(method).state.lock();
        state.held_until = state.held_until.max(Instant::now() + wait);
    }

    pub fn held_for(&self, method: &Method) -> Duration {
        self.subscription(method).held_for()
    }

    /// Whether half of the burst of reads is left.
    pub fn has_spare_reads(&self) -> bool {
        self.reads.tokens(&self.reads.state.lock(), Instant::now()) >= self.reads.size / 2.0
    }

    fn subscription(&self, method: &Method) -> &Bucket {
        match *method {
            Method::GET => &self.reads,
            Method::DELETE => &self.deletes,
            _ => &self.writes,
        }
    }
}

struct Bucket {
    size: f64,
    per_second: f64,
    /// Waiters line up here, so a cancelled one has spent nothing.
    queue: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

struct State {
    tokens: f64,
    counted_at: Instant,
    held_until: Instant,
}

impl Bucket {
    fn new(size: f64, per_second: f64) -> Self {
        let (size, now) = (size.max(1.0), Instant::now());
        let state = Mutex::new(State { tokens: size, counted_at: now, held_until: now });
        Self { size, per_second, queue: tokio::sync::Mutex::default(), state }
    }

    async fn take(&self) {
        let _turn = self.queue.lock().await;
        while let Some(wait) = self.try_take(Instant::now()) {
            tokio::time::sleep(wait).await;
        }
    }

    /// Takes a token, or says how long to wait for one.
    fn try_take(&self, now: Instant) -> Option<Duration> {
        let mut state = self.state.lock();
        if now < state.held_until {
            return Some(state.held_until - now);
        }
        state.tokens = self.tokens(&state, now);
        state.counted_at = now;
        if state.tokens < 1.0 {
            // A rounding error must not leave a wait of zero, in which no token would come.
            return Some(Duration::from_secs_f64((1.0 - state.tokens) / self.per_second).max(SHORTEST_WAIT));
        }
        state.tokens -= 1.0;
        None
    }

    fn tokens(&self, state: &State, now: Instant) -> f64 {
        (state.tokens + (now - state.counted_at).as_secs_f64() * self.per_second).min(self.size)
    }

    fn held_for(&self) -> Duration {
        self.state.lock().held_until.saturating_duration_since(Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_admits_its_size_at_once_and_then_its_rate() {
        let bucket = Bucket::new(10.0, 2.0);
        let start = Instant::now();
        let admitted =
            |at: Instant| std::iter::repeat_with(|| bucket.try_take(at)).take_while(Option::is_none).count();
        assert_eq!(admitted(start), 10);
        assert_eq!(bucket.try_take(start), Some(Duration::from_millis(500)));
        assert_eq!(admitted(start + Duration::from_secs(3)), 6);
        assert_eq!(admitted(start + Duration::from_secs(3600)), 10);
    }

    #[test]
    fn a_bucket_that_is_a_rounding_error_short_of_a_token_still_waits() {
        let bucket = Bucket::new(1.0, 2.0);
        bucket.state.lock().tokens = 1.0 - f64::EPSILON;
        let now = bucket.state.lock().counted_at;
        assert_eq!(bucket.try_take(now), Some(SHORTEST_WAIT));
    }

    #[test]
    fn a_hold_stops_only_its_kind_of_request() {
        let throttle = Throttle::new(1.0);
        throttle.hold(&Method::PUT, Duration::from_secs(60));
        assert!(throttle.writes.try_take(Instant::now()) > Some(Duration::from_secs(50)));
        assert_eq!(throttle.reads.try_take(Instant::now()), None);
    }
}
