//! The emergency stop: asking for it, and the leader's answer. The write gate is what enforces it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{self as core, Namespace};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tenon_api::names::annotation;
use tenon_cloud::{Pause, Write};

use crate::{Context, Result, events::Event, index::Change, watch};

/// The Namespace that has the annotation. No chart or GitOps tool manages it, so none reverts a pause.
pub const HOLDER: &str = "kube-system";
/// Where the events of cluster-scoped objects are stored.
const EVENTS: &str = "default";
/// How often the leader reads the pause while its watch fails, and tries an acknowledgement again.
const LEADER_POLL: Duration = Duration::from_secs(2);
const REQUESTER_POLL: Duration = Duration::from_millis(200);

/// A pause that is stored, and that a leader may or may not have seen.
pub struct Request {
    client: Client,
    word: String,
}

pub async fn request(client: &Client, pause: Pause) -> kube::Result<Request> {
    let word = format!("{:016x}", fastrand::u64(..));
    let annotations = json!({annotation::PAUSE: pause.annotation(), annotation::PAUSE_REQUEST: pause.annotation().map(|_| &word)});
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    Api::<Namespace>::all(client.clone()).patch(HOLDER, &PatchParams::default(), &patch).await?;
    Ok(Request { client: client.clone(), word })
}

impl Request {
    /// Whether the leader says within `patience` that it obeys. An error says why that cannot be known.
    pub async fn is_acknowledged(&self, patience: Duration) -> kube::Result<bool> {
        let (events, name) =
            (Api::<core::Event>::namespaced(self.client.clone(), EVENTS), event_name(&self.word));
        let poll = async {
            while events.get_opt(&name).await?.is_none() {
                tokio::time::sleep(REQUESTER_POLL).await;
            }
            Ok(true)
        };
        tokio::time::timeout(patience, poll).await.unwrap_or(Ok(false))
    }
}

/// Anyone who may annotate the Namespace chooses the word, so only plain letters of it are used.
fn event_name(word: &str) -> String {
    let plain = word.chars().filter(|c| c.is_ascii_lowercase() || c.is_ascii_digit()).take(32);
    format!("tenon-pause.r{}", plain.collect::<String>())
}

pub(crate) async fn run(context: Arc<Context>) {
    let changed = context.waker(|change| *change == Change::Other);
    let (mut told, mut acknowledged) = (Pause::Off, None);
    loop {
        if context.gate.watch_health().get("Namespace") == Some(&false) {
            // The watch logs why it fails. If this does too, the last known pause stays.
            let _ = watch::read_one::<Namespace>(&context, HOLDER).await;
        }
        let (pause, request) = {
            let index = context.index();
            (index.pause(), index.pause_request().map(str::to_owned))
        };
        if pause != std::mem::replace(&mut told, pause) {
            tell(&context, pause);
        }
        if let Some(word) = request.filter(|word| pause != Pause::Off && acknowledged.as_ref() != Some(word))
        {
            match acknowledge(&context, pause, &word).await {
                Ok(()) => acknowledged = Some(word),
                Err(error) => context.report("pause", None, &error),
            }
        }
        let _ = tokio::time::timeout(LEADER_POLL, changed.notified()).await;
    }
}

async fn acknowledge(context: &Context, pause: Pause, word: &str) -> Result<()> {
    let holder = core::ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Namespace".into()),
        name: Some(HOLDER.into()),
        ..Default::default()
    };
    let mut event = Event::normal(&holder, "PauseAcknowledged", pause.describe()).to_object();
    event.metadata.name = Some(event_name(word));
    let events = Api::namespaced(context.client.kube(), EVENTS);
    match context.client.change(Write::Upkeep, word, events.create(&Default::default(), &event)).await {
        Err(error) if error.code() != Some(409) => Err(error),
        _ => Ok(()),
    }
}

fn tell(context: &Context, pause: Pause) {
    let message = pause.describe();
    tracing::warn!("{message}");
    for pool in context.index().pools().filter(|pool| context.manages(pool.class())) {
        let event = match pause {
            Pause::Off => Event::normal(pool, "Resumed", message),
            Pause::Disruption | Pause::All => Event::warning(pool, "Paused", message),
        };
        context.events.publish(event.every(Duration::ZERO));
    }
}
