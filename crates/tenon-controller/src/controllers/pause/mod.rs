//! Announces and acknowledges the emergency stop. The write gate is what enforces it.

mod decision;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, ObjectReference};
use tenon_api::Pause;
use tenon_runtime::{Client, ReconcileErrors, Result, Write, WriteIntent};
use tenon_state::Change;

use self::decision::{Published, Step};
use crate::{
    cluster::Cluster,
    events::{Event, Recorder},
    pause::{EVENT_NAMESPACE, NAMESPACE, event_name},
    reader::Reader,
};

/// How often the pause is read while its watch fails, and an acknowledgement is tried again.
const POLL: Duration = Duration::from_secs(2);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub reader: Arc<Reader>,
    pub client: Client,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
}

impl Controller {
    pub async fn run(self) {
        let changed = self.cluster.store.waker(|change| *change == Change::Other);
        let mut published = Published::default();
        loop {
            if self.client.gate().watch_health().get("Namespace") == Some(&false) {
                // The watch logs why it fails. If this read fails too, the last known pause stays.
                let _ = self.reader.refresh::<Namespace>(NAMESPACE).await;
            }
            let steps = decision::next(&self.cluster.index(), &published);
            for step in steps {
                match step {
                    Step::Announce(pause) => {
                        self.announce(pause);
                        published.pause = pause;
                    }
                    Step::Acknowledge(pause, id) => match self.acknowledge(pause, &id).await {
                        Ok(()) => published.request = Some(id),
                        Err(error) => self.errors.report("pause", None, &error),
                    },
                }
            }
            let _ = tokio::time::timeout(POLL, changed.notified()).await;
        }
    }

    fn announce(&self, pause: Pause) {
        let message = pause.describe();
        tracing::warn!("{message}");
        for pool in self.cluster.ownership.pools(&self.cluster.index()) {
            let event = match pause {
                Pause::Off => Event::normal(pool, "Resumed", message),
                Pause::Disruption | Pause::All => Event::warning(pool, "Paused", message),
            };
            self.events.publish(event.repeat_after(Duration::ZERO));
        }
    }

    async fn acknowledge(&self, pause: Pause, id: &str) -> Result<()> {
        let namespace = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Namespace".into()),
            name: Some(NAMESPACE.into()),
            ..ObjectReference::default()
        };
        let mut event = Event::normal(&namespace, "PauseAcknowledged", pause.describe()).to_object();
        event.metadata.name = Some(event_name(id));
        match self
            .client
            .namespaced(EVENT_NAMESPACE)
            .create(WriteIntent::repeated(Write::Upkeep, id), &event)
            .await
        {
            Err(error) if error.code() != Some(409) => Err(error),
            _ => Ok(()),
        }
    }
}
