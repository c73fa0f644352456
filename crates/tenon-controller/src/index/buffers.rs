//! CapacityBuffers, and the spare pods that each stands for.

use std::sync::Arc;

use tenon_api::{CapacityBuffer, QuantityError};
use tenon_planner::Pod;

use super::{Change, Index, Indexed};

#[derive(Clone, Debug)]
pub struct Buffer {
    pub object: Arc<CapacityBuffer>,
    /// `None` until its template has been read. After a change to the buffer it is stale for a moment.
    pub resolution: Option<Result<Spare, Unresolved>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spare {
    pub pods: Vec<Arc<Pod>>,
    pub template_generation: Option<i64>,
}

/// The reason and message of `ReadyForProvisioning`.
#[derive(Clone, Debug, PartialEq)]
pub struct Unresolved(pub &'static str, pub String);

impl Buffer {
    pub fn pods(&self) -> &[Arc<Pod>] {
        self.resolution.as_ref().and_then(|found| found.as_ref().ok()).map_or(&[], |spare| &spare.pods)
    }
}

impl Indexed for CapacityBuffer {
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Result<(), QuantityError> {
        let old = index.buffers.remove(key);
        let is_same = object.as_ref().map(|new| &new.spec) == old.as_ref().map(|old| &old.object.spec);
        let resolution = old.and_then(|old| old.resolution);
        index
            .buffers
            .extend(object.map(|new| (key.to_owned(), Buffer { object: Arc::new(new), resolution })));
        index.note(if is_same { Change::Other } else { Change::Buffer(key.to_owned()) });
        Ok(())
    }
}

impl Index {
    /// Each with its `namespace/name`.
    pub fn buffers(&self) -> impl Iterator<Item = (&String, &Buffer)> {
        self.buffers.iter()
    }

    pub fn buffer(&self, key: &str) -> Option<&Buffer> {
        self.buffers.get(key)
    }

    pub fn resolve_buffer(&mut self, key: &str, resolution: Result<Spare, Unresolved>) {
        let changed = |buffer: &&mut Buffer| buffer.resolution.as_ref() != Some(&resolution);
        if let Some(buffer) = self.buffers.get_mut(key).filter(changed) {
            buffer.resolution = Some(resolution);
            self.note(Change::Other);
        }
    }
}
