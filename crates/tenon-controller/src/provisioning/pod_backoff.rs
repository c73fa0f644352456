//! Slows the launches for a pod that gets node after node and never runs.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tenon_planner::Pod;
use tokio::time::Instant;

use crate::{Context, events::Event};

/// Failed launches are chance up to here, and the pool's back-off paces them.
const FREE_LAUNCHES: u32 = 5;
const LONGEST_DOUBLING: u32 = 8;

/// By pod UID: how many claims were made for it, and when the last was.
#[derive(Default)]
pub struct PodBackoff(HashMap<String, (u32, Instant)>);

impl PodBackoff {
    pub fn count_launch(&mut self, pods: &[Arc<Pod>]) {
        for pod in pods {
            let launches = self.0.get(&pod.uid).map_or(0, |(launches, _)| *launches);
            self.0.insert(pod.uid.clone(), (launches + 1, Instant::now()));
        }
    }

    /// Takes the pods that must wait out of `pending`, and tells them why.
    pub fn hold_back(&mut self, context: &Context, pending: &mut Vec<Arc<Pod>>) {
        let mut counted = std::mem::take(&mut self.0);
        let index = context.index();
        self.0 = index
            .unbound_pods()
            .chain(pending.iter())
            .filter_map(|pod| counted.remove_entry(&pod.uid))
            .collect();
        pending.retain(|pod| {
            let Some(launches) = self.launches_if_held(pod, context.settings.launch_backoff) else {
                return true;
            };
            let message = format!(
                "{launches} nodes were launched for this pod and it ran on none; waiting before the next"
            );
            context.events.publish(Event::warning(pod, "FailedScheduling", message));
            false
        });
    }

    pub fn forget_unless(&mut self, is_waiting: impl Fn(&str) -> bool) {
        self.0.retain(|uid, _| is_waiting(uid));
    }

    pub fn launches_if_held(&self, pod: &Pod, first_wait: Duration) -> Option<u32> {
        let (launches, last) = self.0.get(&pod.uid)?;
        let doublings = launches.checked_sub(FREE_LAUNCHES)?.min(LONGEST_DOUBLING);
        (last.elapsed() < first_wait.saturating_mul(1 << doublings)).then_some(*launches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_held_only_after_its_free_launches() {
        let (mut backoff, pods) = (PodBackoff::default(), [Arc::new(Pod::default())]);
        let held: Vec<_> = (0..6)
            .map(|_| {
                backoff.count_launch(&pods);
                backoff.launches_if_held(&pods[0], Duration::from_secs(3600))
            })
            .collect();
        assert_eq!(held, [None, None, None, None, Some(5), Some(6)]);
    }
}
