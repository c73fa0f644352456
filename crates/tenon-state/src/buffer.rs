//! CapacityBuffers, and the spare pods that each stands for.

use std::sync::Arc;

use tenon_api::CapacityBuffer;
use tenon_planner::Pod;

#[derive(Clone, Debug)]
pub struct Buffer {
    pub object: Arc<CapacityBuffer>,
    /// `None` until its template has been read. After a change to the buffer it is stale for a moment.
    pub resolution: Option<Result<BufferPods, Unresolved>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BufferPods {
    pub pods: Vec<Arc<Pod>>,
    pub template_generation: Option<i64>,
}

/// Why a buffer has no pods, for its condition `ReadyForProvisioning`.
#[derive(Clone, Debug, PartialEq)]
pub struct Unresolved {
    pub reason: &'static str,
    pub message: String,
}

impl Buffer {
    pub fn pods(&self) -> &[Arc<Pod>] {
        self.resolution.as_ref().and_then(|found| found.as_ref().ok()).map_or(&[], |spare| &spare.pods)
    }
}
