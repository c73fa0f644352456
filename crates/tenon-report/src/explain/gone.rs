//! Who removed a node that is gone, and why, from the events that are left of it.

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client};
use tenon_api::names::REMOVING_EVENT;

use super::{Explainer, Explanation};

impl Explainer<'_> {
    pub(super) async fn gone_node(
        &self,
        client: &Client,
        kind: &'static str,
        name: &str,
    ) -> anyhow::Result<Explanation> {
        let mut explanation = self.explanation(kind, name, "is gone".to_owned());
        // A Node has its claim's name, perhaps after a provider's prefix.
        let claims =
            [name].into_iter().chain(name.split_once('-').filter(|_| kind == "Node").map(|(_, rest)| rest));
        let objects = claims.map(|claim| ("NodeClaim", claim)).chain([("Node", name)]);
        explanation.involved_objects = objects.map(|(kind, name)| (kind, name.to_owned())).collect();
        let events = explanation.list_events(Api::namespaced(client.clone(), "default")).await;
        let events =
            events.with_context(|| format!("there is no {kind} {name}, and its events cannot be listed"))?;
        ensure!(!events.is_empty(), "there is no {kind} {name}, and no event is left of one");
        explanation.add("Who removed it, and why", [removal(&events)]);
        explanation.set_events(events, self.now);
        Ok(explanation)
    }
}

fn removal(events: &[core::Event]) -> String {
    let find = |reason: &str| events.iter().find(|event| event.reason.as_deref() == Some(reason));
    let someone = "The API server's audit log says who.";
    match find(REMOVING_EVENT).or_else(|| find("Orphaned")) {
        Some(event) => {
            let time = event.last_timestamp.as_ref().map(|time| format!("At {:.0}: ", time.0));
            format!("{}{}", time.unwrap_or_default(), event.message.as_deref().unwrap_or_default())
        }
        None if find("Finalized").is_some() => format!(
            "No event says that Tenon chose to. Someone deleted its NodeClaim or its NodePool, and Tenon drained it. {someone}"
        ),
        None => format!("No event says that Tenon removed it. {someone}"),
    }
}
