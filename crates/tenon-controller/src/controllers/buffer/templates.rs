//! Reads each CapacityBuffer's template into the index. It writes nothing, so a standby and an observer run it too.

use std::{sync::Arc, time::Duration};

use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use tenon_runtime::{Client, ReconcileErrors, Requeue, Result};
use tenon_state::{Change, Unresolved};
use tokio::{task::JoinSet, time::Instant};

use super::spare_pods::{Source, failed, source, spare_pods};
use crate::store::Store;

const AT_ONCE: usize = 4;
/// One buffer that cannot be read must not stop start-up for longer than this.
const FIRST_READ: Duration = Duration::from_secs(30);
const FIRST_READ_POLL: Duration = Duration::from_millis(50);

pub struct Templates {
    pub store: Arc<Store>,
    pub client: Client,
    pub errors: ReconcileErrors,
    pub refresh: Duration,
}

impl Templates {
    /// Reads every buffer, and goes on doing so in `tasks`. Until a buffer is read, the nodes that hold its room
    /// would look empty.
    pub async fn start(self, tasks: &mut JoinSet<()>) {
        let store = self.store.clone();
        let queue = store.queue(|change| if let Change::Buffer(key) = change { Some(key) } else { None });
        store.index().buffers().for_each(|(key, _)| queue.add(key));
        tasks.spawn(
            async move { queue.run(&self.errors, "buffer", AT_ONCE, |key| self.reconcile(key)).await },
        );
        let started = Instant::now();
        while started.elapsed() < FIRST_READ
            && store.index().buffers().any(|(_, buffer)| buffer.resolution.is_none())
        {
            tokio::time::sleep(FIRST_READ_POLL).await;
        }
    }

    async fn reconcile(&self, key: String) -> Result<Requeue> {
        let Some(buffer) = self.store.index().buffer(&key).map(|buffer| buffer.object.clone()) else {
            return Ok(None);
        };
        let resolution = match source(&buffer) {
            Err(unresolved) => Err(unresolved),
            Ok(Source { kind, name, absent }) => {
                let namespace = buffer.namespace().unwrap_or_default();
                match self
                    .client
                    .dynamic::<DynamicObject>(&ApiResource::from_gvk(&kind), Some(&namespace))
                    .get_opt(name)
                    .await
                {
                    Ok(Some(object)) => {
                        spare_pods(&buffer, &object, self.store.index().admission()).map_err(failed)
                    }
                    Ok(None) => Err(Unresolved {
                        reason: absent,
                        message: format!("{} {name} does not exist", kind.kind),
                    }),
                    // A failed read says nothing about the template, so the pods of the last one stay.
                    Err(error)
                        if self.store.index().buffer(&key).is_some_and(|known| !known.pods().is_empty()) =>
                    {
                        return Err(error);
                    }
                    Err(error) if matches!(error.code(), Some(400 | 403)) => Err(failed(error.to_string())),
                    Err(error) => return Err(error),
                }
            }
        };
        self.store.update(|index| index.resolve_buffer(&key, resolution));
        Ok(Some(self.refresh))
    }
}
