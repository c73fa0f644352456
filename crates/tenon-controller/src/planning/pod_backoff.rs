//! Slows the launches for a pod that gets node after node and never runs.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{Backoff, names::condition::INITIALIZED, time};
use tenon_planner::Pod;
use tenon_state::Index;

/// Up to this many launches, the pod is not taken for the cause, and only the pool's brake slows them.
const LAUNCHES_BEFORE_BACKOFF: u32 = 5;
/// As many as the pool's brake has, so that a pod waits no longer than its pool once an outage is over.
const DOUBLINGS_AFTER_FAILURES: u32 = 6;
const DOUBLINGS_AFTER_UNUSED_NODES: u32 = 8;

pub struct PodBackoff {
    after_failures: Backoff,
    after_unused_nodes: Backoff,
    /// By pod UID.
    launches: HashMap<String, Launches>,
}

/// The claims that were made for one pod.
#[derive(Default)]
struct Launches {
    /// Those that became a node, on which the pod still did not run.
    unused: u32,
    /// Those since the last one that became a node.
    failed: u32,
    last_at: Timestamp,
    /// The last one, until it is seen to be a node. It counts as failed until then.
    starting: Option<String>,
}

impl PodBackoff {
    pub fn new(first_wait: Duration) -> Self {
        Self {
            after_failures: Backoff::doubling(first_wait, DOUBLINGS_AFTER_FAILURES),
            after_unused_nodes: Backoff::doubling(first_wait, DOUBLINGS_AFTER_UNUSED_NODES),
            launches: HashMap::new(),
        }
    }

    pub fn count_launch(&mut self, claim: &str, pods: &[Arc<Pod>], now: Timestamp) {
        for pod in pods {
            let launches = self.launches.entry(pod.uid.clone()).or_default();
            launches.failed = launches.failed.saturating_add(1);
            (launches.last_at, launches.starting) = (now, Some(claim.to_owned()));
        }
    }

    /// Forgets all but the pods with these UIDs, and notes which of their claims have become nodes.
    pub fn update<'a>(&mut self, index: &Index, uids: impl Iterator<Item = &'a str>) {
        let mut known = std::mem::take(&mut self.launches);
        self.launches = uids.filter_map(|uid| known.remove_entry(uid)).collect();
        let is_node =
            |name: &mut String| index.claim(name).is_some_and(|it| it.conditions().is_true(INITIALIZED));
        for launches in self.launches.values_mut() {
            if launches.starting.take_if(is_node).is_some() {
                (launches.unused, launches.failed) = (launches.unused.saturating_add(1), 0);
            }
        }
    }

    /// If the pod must wait before its next launch, how many it has had.
    pub fn launches_if_waiting(&self, pod: &Pod, now: Timestamp) -> Option<u32> {
        let Launches { unused, failed, last_at, .. } = *self.launches.get(&pod.uid)?;
        let excess = |count: u32| count.checked_sub(LAUNCHES_BEFORE_BACKOFF);
        let after_failures = excess(failed).map(|count| self.after_failures.delay(count));
        // An unused node is paid for, and other pods land on it only to be evicted, so each doubles the wait twice.
        let after_unused = excess(unused).map(|count| self.after_unused_nodes.delay(count.saturating_mul(2)));
        let wait = after_failures.max(after_unused)?;
        time::left(last_at, wait, now).map(|_| unused.saturating_add(failed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{World, at, running_claim};

    /// The seconds that a pod waits after each of these claims. Only `node` has initialized.
    fn waits(claims: &[&str]) -> Vec<usize> {
        let (mut backoff, pods) = (PodBackoff::new(Duration::from_secs(5)), [Arc::new(Pod::default())]);
        let world = World::new().with(running_claim("node"));
        let wait_after = |claim: &&str| {
            backoff.count_launch(claim, &pods, at(0));
            backoff.update(&world.index, [pods[0].uid.as_str()].into_iter());
            (0..).take_while(|second| backoff.launches_if_waiting(&pods[0], at(*second)).is_some()).count()
        };
        claims.iter().map(wait_after).collect()
    }

    #[test]
    fn a_pod_waits_only_after_its_fifth_launch_and_then_four_times_as_long_each_time() {
        assert_eq!(waits(&["node"; 10]), [0, 0, 0, 0, 5, 20, 80, 320, 1280, 1280]);
    }

    #[test]
    fn failed_launches_hold_a_pod_no_longer_than_its_pool_and_only_until_one_succeeds() {
        let claims = [["failed"; 14].as_slice(), &["node", "failed"]].concat();
        assert_eq!(waits(&claims)[9..], [160, 320, 320, 320, 320, 0, 0]);
    }
}
