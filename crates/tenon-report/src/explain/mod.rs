//! `tenon explain`: why a pod, node or pool is as it is, from the cluster's state and the planner's own reasons.

mod gone;
mod node;
mod pod;
mod pool;
mod request;

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, api::ListParams};
use serde::Serialize;
use tenon_api::{Condition, text};
use tenon_planner::{Snapshot, disruption::DisruptionOptions};
use tenon_state::Index;

use crate::{
    OfflineCloud,
    cluster::{CatalogSource, Cluster, Leader},
    output::{self, BOLD, DIM, PLAIN, Page, Report, WARNING},
    problems,
    status::pause_notice,
};

const MAX_EVENTS: usize = 10;

/// The object to explain.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Pod { namespace: &'a str, name: &'a str },
    Node(&'a str),
    NodeClaim(&'a str),
    NodePool(&'a str),
    ProvisioningRequest { namespace: &'a str, name: &'a str },
}

/// The state that explanations are drawn from.
pub struct Explainer<'a> {
    pub index: &'a Index,
    pub snapshot: &'a Snapshot,
    pub options: &'a DisruptionOptions,
    pub now: Timestamp,
    /// Whether no replica leads, as far as is known.
    pub lacks_leader: bool,
}

#[derive(Serialize)]
pub struct Explanation {
    kind: &'static str,
    name: String,
    summary: String,
    sections: Vec<Section>,
    events: Vec<Event>,
    notes: Vec<String>,
    /// The kind and name of each object whose events are shown.
    #[serde(skip)]
    involved_objects: Vec<(&'static str, String)>,
}

#[derive(Serialize)]
struct Section {
    title: &'static str,
    lines: Vec<String>,
}

#[derive(Serialize)]
struct Event {
    time: Option<Timestamp>,
    #[serde(rename = "type")]
    kind: String,
    reason: String,
    message: String,
    #[serde(skip)]
    age: String,
}

impl Explainer<'_> {
    fn explanation(&self, kind: &'static str, name: &str, summary: String) -> Explanation {
        let involved_objects = vec![(kind, name.rsplit('/').next().unwrap_or(name).to_owned())];
        let (sections, events, notes) = Default::default();
        let mut explanation =
            Explanation { kind, name: name.to_owned(), summary, sections, events, notes, involved_objects };
        explanation.add("No leader", self.lacks_leader.then(|| problems::NO_LEADER.to_owned()));
        let note = self.index.pause_note().map(|note| note.to_string());
        explanation.add("Pause", self.index.pause().annotation().map(pause_notice).into_iter().chain(note));
        explanation
    }

    /// `Registered=Unknown for 20s (NodeNotFound): …`.
    fn describe(&self, condition: &Condition) -> String {
        let Condition { kind, status, reason, message, .. } = condition;
        let age = output::age(Some(condition.last_transition_time), self.now);
        let reason = if reason == kind || reason.is_empty() { String::new() } else { format!(" ({reason})") };
        format!("{kind}={status:?} for {age}{reason}{}{message}", if message.is_empty() { "" } else { ": " })
    }
}

impl Explanation {
    /// With a `client`, it also has the subject's latest events.
    pub async fn of<C: OfflineCloud>(
        mut cluster: Cluster<C>,
        subject: Subject<'_>,
        source: &CatalogSource,
        options: &DisruptionOptions,
        client: Option<Client>,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let snapshot = cluster.snapshot(source, now)?;
        let explainer = Explainer {
            index: &cluster.index,
            snapshot: &snapshot,
            options,
            now,
            lacks_leader: cluster.leader == Leader::Missing,
        };
        if let (Subject::Node(name) | Subject::NodeClaim(name), Some(client)) = (subject, &client)
            && explainer.find_node(name).is_none()
        {
            let kind = if matches!(subject, Subject::Node(_)) { "Node" } else { "NodeClaim" };
            return explainer.gone_node(client, kind, name).await;
        }
        // The events of a cluster-scoped object are in the namespace `default`.
        let (mut explanation, namespace) = match subject {
            Subject::Pod { namespace, name } => (explainer.pod(&format!("{namespace}/{name}"))?, namespace),
            Subject::ProvisioningRequest { namespace, name } => {
                (explainer.request(&format!("{namespace}/{name}"))?, namespace)
            }
            Subject::Node(name) => (explainer.node("Node", name)?, "default"),
            Subject::NodeClaim(name) => (explainer.node("NodeClaim", name)?, "default"),
            Subject::NodePool(name) => (explainer.pool(name)?, "default"),
        };
        let unknown =
            || "The controller has published no status, so quota and capacity are not known here.".to_owned();
        explanation.notes.push(format!("Sizes and list prices are from {}.", source.name()));
        explanation.notes.push(cluster.status_note(now).unwrap_or_else(unknown));
        if let Some(client) = client {
            match explanation.list_events(Api::namespaced(client, namespace)).await {
                Ok(events) => explanation.set_events(events, now),
                Err(error) => explanation.notes.push(format!("Cannot list events: {error}")),
            }
        }
        Ok(explanation)
    }

    async fn list_events(&self, api: Api<core::Event>) -> kube::Result<Vec<core::Event>> {
        let mut events = Vec::new();
        for (kind, name) in &self.involved_objects {
            let selector = format!("involvedObject.kind={kind},involvedObject.name={name}");
            events.extend(api.list(&ListParams::default().fields(&selector)).await?);
        }
        Ok(events)
    }

    fn add(&mut self, title: &'static str, lines: impl IntoIterator<Item = String>) {
        let lines: Vec<_> = lines.into_iter().collect();
        if !lines.is_empty() {
            self.sections.push(Section { title, lines });
        }
    }

    /// Keeps the latest [`MAX_EVENTS`] distinct events, oldest first.
    fn set_events(&mut self, events: Vec<core::Event>, now: Timestamp) {
        let brief = |event: core::Event| {
            let latest = event.series.and_then(|series| series.last_observed_time).or(event.event_time);
            let time = event.last_timestamp.map(|time| time.0).or(latest.map(|time| time.0));
            let [kind, reason, message] =
                [event.type_, event.reason, event.message].map(Option::unwrap_or_default);
            Event { time, kind, reason, message: text::shorten(&message, 1024), age: output::age(time, now) }
        };
        self.events = events.into_iter().map(brief).collect();
        self.events.sort_by_key(|event| event.time);
        self.events.reverse();
        let mut seen = BTreeSet::new();
        self.events.retain(|event| seen.insert((event.reason.clone(), event.message.clone())));
        self.events.truncate(MAX_EVENTS);
        self.events.reverse();
    }
}

impl Report for Explanation {
    fn write(&self, page: &mut Page) {
        page.span(BOLD, format_args!("{} {}", self.kind, self.name))
            .line(PLAIN, format_args!(" {}.", self.summary));
        self.sections.iter().for_each(|section| page.section(BOLD, section.title, &section.lines));
        let rows = self.events.iter().map(|event| {
            let style = if event.kind == "Warning" { WARNING } else { PLAIN };
            (style, [event.age.clone(), event.reason.clone(), event.message.clone()])
        });
        page.table(["AGE", "EVENT", "MESSAGE"], rows);
        page.section(DIM, "Notes", &self.notes);
    }
}
