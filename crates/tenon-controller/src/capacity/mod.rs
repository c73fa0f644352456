//! The controllers behind feature gates: static pools, node repair, overlays and buffers.

mod buffers;
mod overlays;
mod repair;
mod replicas;
pub(crate) mod templates;

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, task::JoinSet, time::Instant};

use crate::{Context, Result, index::Change};

/// Back-offs and quotas end without any change in the cluster.
const RECHECK: Duration = Duration::from_secs(5);
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// A pass may be busy for one part in this many.
const REST_FACTOR: u32 = 10;

pub fn spawn(context: &Arc<Context>, controllers: &mut JoinSet<()>) {
    let gates = context.settings.feature_gates;
    if gates.static_capacity {
        controllers.spawn(replicas::run(context.clone()));
    }
    if gates.node_repair {
        controllers.spawn(repair::run(context.clone()));
    }
    if gates.node_overlay {
        controllers.spawn(overlays::run(context.clone()));
    }
    if gates.capacity_buffer {
        controllers.spawn(buffers::run(context.clone()));
    }
}

/// Paces a controller that looks at all of its objects at once.
struct Passes {
    context: Arc<Context>,
    controller: &'static str,
    changed: Arc<Notify>,
    started: Instant,
}

impl Passes {
    fn new(context: &Arc<Context>, controller: &'static str, matters: fn(&Change) -> bool) -> Self {
        Self {
            context: context.clone(),
            controller,
            changed: context.waker(matters),
            started: Instant::now(),
        }
    }

    /// One object's failure is logged, and stops no other.
    fn note(&self, name: &str, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.context.report(self.controller, Some(name), &error);
        }
    }

    /// Returns when it is time for the next pass.
    async fn rest(&mut self) {
        tokio::time::sleep((self.started.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, RECHECK)).await;
        let _ = tokio::time::timeout(RECHECK, self.changed.notified()).await;
        self.started = Instant::now();
    }
}
