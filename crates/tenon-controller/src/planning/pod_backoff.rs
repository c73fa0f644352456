//! Slows the launches for a pod that gets node after node and never runs.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{Backoff, time};
use tenon_planner::Pod;

/// Up to this many launches, the pod is not taken for the cause, and only the pool's brake slows them.
const LAUNCHES_BEFORE_BACKOFF: u32 = 5;
const MOST_DOUBLINGS: u32 = 8;

pub struct PodBackoff {
    backoff: Backoff,
    /// By pod UID: how many claims were made for it, and when the last was.
    launches: HashMap<String, (u32, Timestamp)>,
}

impl PodBackoff {
    pub fn new(first_wait: Duration) -> Self {
        Self { backoff: Backoff::doubling(first_wait, MOST_DOUBLINGS), launches: HashMap::new() }
    }

    pub fn count_launch(&mut self, pods: &[Arc<Pod>], now: Timestamp) {
        for pod in pods {
            let (launches, last) = self.launches.entry(pod.uid.clone()).or_insert((0, now));
            (*launches, *last) = (launches.saturating_add(1), now);
        }
    }

    /// Forgets all other pods.
    pub fn retain<'a>(&mut self, uids: impl Iterator<Item = &'a str>) {
        let mut known = std::mem::take(&mut self.launches);
        self.launches = uids.filter_map(|uid| known.remove_entry(uid)).collect();
    }

    /// If the pod must wait before its next launch, how many it has had.
    pub fn launches_if_waiting(&self, pod: &Pod, now: Timestamp) -> Option<u32> {
        let (launches, last) = *self.launches.get(&pod.uid)?;
        let wait = self.backoff.delay(launches.checked_sub(LAUNCHES_BEFORE_BACKOFF)?);
        time::left(last, wait, now).map(|_| launches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::at;

    #[test]
    fn a_pod_waits_only_after_its_fifth_launch_and_then_twice_as_long_each_time() {
        let (mut backoff, pods) = (PodBackoff::new(Duration::from_secs(5)), [Arc::new(Pod::default())]);
        let waits = [(); 7].map(|()| {
            backoff.count_launch(&pods, at(0));
            (0..60).take_while(|second| backoff.launches_if_waiting(&pods[0], at(*second)).is_some()).count()
        });
        assert_eq!(waits, [0, 0, 0, 0, 5, 10, 20]);
    }
}
