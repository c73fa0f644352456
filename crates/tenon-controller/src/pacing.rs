//! The pace of a controller that looks at all of its objects in each pass.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

/// A pass comes this often even without a change in the cluster, since back-offs end and quotas grow without one.
const RECHECK: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_secs(2);
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// The rest after a pass is this many times the length of the pass, which bounds the controller's share of the CPU.
const REST_FACTOR: u32 = 10;

pub struct Passes {
    changed: Arc<Notify>,
    started: Instant,
}

impl Passes {
    pub fn new(changed: Arc<Notify>) -> Self {
        Self { changed, started: Instant::now() }
    }

    /// Returns when it is time for the next pass.
    pub async fn rest(&mut self) {
        tokio::time::sleep((self.started.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, RECHECK)).await;
        let _ = tokio::time::timeout(RECHECK, self.changed.notified()).await;
        self.started = Instant::now();
    }
}

/// Waits for the next pass of a controller that no change wakes. `started` is when the last one began.
pub async fn poll(started: Instant) {
    tokio::time::sleep((started.elapsed() * REST_FACTOR).clamp(POLL, 2 * RECHECK)).await;
}
