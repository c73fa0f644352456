//! Asks for the emergency stop, with a user's own client, and waits for the leader's acknowledgement.

use std::time::Duration;

use k8s_openapi::api::core::v1::{self as core, Namespace};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tenon_api::{Pause, PauseNote, Record, names::annotation};

/// The Namespace that has the annotation. No chart or GitOps tool manages it, so none reverts a pause.
pub const NAMESPACE: &str = "kube-system";
/// Where the events of cluster-scoped objects are stored.
pub(crate) const EVENT_NAMESPACE: &str = "default";

const POLL: Duration = Duration::from_millis(200);

/// A pause that is stored, and that a leader may or may not have seen.
pub struct Request {
    client: Client,
    id: String,
}

/// Without a `note`, that of an earlier pause stays.
pub async fn request(client: &Client, pause: Pause, note: Option<&PauseNote>) -> kube::Result<Request> {
    let id = format!("{:016x}", fastrand::u64(..));
    let mut annotations = json!({annotation::PAUSE: pause.annotation(), annotation::PAUSE_REQUEST: pause.annotation().map(|_| &id)});
    if note.is_some() || pause == Pause::Off {
        annotations[annotation::PAUSE_NOTE] = json!(note.map(Record::to_json));
    }
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    Api::<Namespace>::all(client.clone()).patch(NAMESPACE, &PatchParams::default(), &patch).await?;
    Ok(Request { client: client.clone(), id })
}

impl Request {
    /// Whether the leader says within `timeout` that it obeys. An error says why that cannot be known.
    pub async fn is_acknowledged(&self, timeout: Duration) -> kube::Result<bool> {
        let (events, name) =
            (Api::<core::Event>::namespaced(self.client.clone(), EVENT_NAMESPACE), event_name(&self.id));
        let poll = async {
            while events.get_opt(&name).await?.is_none() {
                tokio::time::sleep(POLL).await;
            }
            Ok(true)
        };
        tokio::time::timeout(timeout, poll).await.unwrap_or(Ok(false))
    }
}

/// Anyone who may annotate the Namespace chooses the request's ID, so only plain letters of it are used.
pub(crate) fn event_name(id: &str) -> String {
    let plain = id.chars().filter(|c| c.is_ascii_lowercase() || c.is_ascii_digit()).take(32);
    format!("tenon-pause.r{}", plain.collect::<String>())
}
