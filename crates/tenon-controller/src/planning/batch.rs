//! When to plan: once a burst of pending pods has settled, or when the room for waiting ones may have changed.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use tenon_state::Change;

use crate::{cluster::Cluster, settings::Settings};

/// After any other change than a new pod, the next pass waits this many times the length of the last one.
const REST_FACTOR: u32 = 10;
const SHORTEST_REST: Duration = Duration::from_millis(500);

pub struct Batches {
    new_pod: Arc<Notify>,
    other_change: Arc<Notify>,
    cloud: watch::Receiver<()>,
    idle: Duration,
    longest: Duration,
}

impl Batches {
    pub fn new(cluster: &Cluster, settings: &Settings) -> Self {
        let new_pod = cluster.store.waker(|change| *change == Change::NewPending);
        let other_change = cluster.store.waker(|change| *change != Change::NewPending);
        let (idle, longest) = (settings.batch_idle_duration, settings.batch_max_duration);
        Self { new_pod, other_change, cloud: cluster.cloud_changes(), idle, longest }
    }

    /// Returns when it is time for another pass. `last_pass` is how long the last one took.
    pub async fn next(&mut self, pods_may_wait: bool, last_pass: Duration) {
        let rest = (last_pass * REST_FACTOR).max(SHORTEST_REST).min(self.longest);
        let (other_change, cloud, longest) = (&self.other_change, &mut self.cloud, self.longest);
        let recheck = async {
            tokio::select! {
                () = other_change.notified() => sleep(rest).await,
                Ok(()) = cloud.changed() => sleep(rest).await,
                () = sleep(longest), if pods_may_wait => {}
            }
        };
        tokio::select! {
            biased;
            () = self.new_pod.notified() => {
                let settle = async { while timeout(self.idle, self.new_pod.notified()).await.is_ok() {} };
                let _ = timeout_at(Instant::now() + self.longest, settle).await;
            }
            () = recheck => {}
        }
    }
}
