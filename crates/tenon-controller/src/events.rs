//! Kubernetes events: throttled, logged, and sent in the background so that none delays a decision.

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{self as core, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::Resource;
use parking_lot::Mutex;
use tenon_api::{Condition, Conditions, NodeClaim, NodePool, Status, names::condition, text};

use tenon_planner::Pod;
use tenon_runtime::{Client, Error, Write};
use tenon_state::NodeInfo;
use tokio::{sync::Notify, time::Instant};

/// Dashboards and alerts written for Karpenter select on this.
const SOURCE: &str = "karpenter";
const REPEAT_AFTER: Duration = Duration::from_secs(120);
const LONGEST_MESSAGE: usize = 1024;
const BACKLOG: usize = 2000;
/// There can be an event for every pod of a burst, so those have a short queue of their own.
const POD_BACKLOG: usize = 500;
const POD_SPACING: Duration = Duration::from_millis(40);

/// What an event is about.
pub trait Subject {
    fn reference(&self) -> ObjectReference;
}

impl Subject for NodeClaim {
    fn reference(&self) -> ObjectReference {
        self.object_ref(&())
    }
}

impl Subject for NodePool {
    fn reference(&self) -> ObjectReference {
        self.object_ref(&())
    }
}

impl Subject for NodeInfo {
    fn reference(&self) -> ObjectReference {
        core_reference("Node", &self.name, &self.uid)
    }
}

impl Subject for Pod {
    fn reference(&self) -> ObjectReference {
        ObjectReference {
            namespace: Some(self.shape.namespace.clone()),
            ..core_reference("Pod", &self.name, &self.uid)
        }
    }
}

impl Subject for ObjectReference {
    fn reference(&self) -> ObjectReference {
        self.clone()
    }
}

impl<T: Subject> Subject for std::sync::Arc<T> {
    fn reference(&self) -> ObjectReference {
        T::reference(self)
    }
}

fn core_reference(kind: &str, name: &str, uid: &str) -> ObjectReference {
    let [api_version, kind, name, uid] = ["v1", kind, name, uid].map(|text| Some(text.to_owned()));
    ObjectReference { api_version, kind, name, uid, ..ObjectReference::default() }
}

#[derive(Clone, Debug)]
pub struct Event {
    subject: ObjectReference,
    is_warning: bool,
    reason: String,
    message: String,
    /// The same message is not repeated within this time.
    repeat_after: Duration,
    at: Timestamp,
}

impl Event {
    pub fn normal(subject: &impl Subject, reason: &str, message: impl AsRef<str>) -> Self {
        Self {
            subject: subject.reference(),
            is_warning: false,
            reason: reason.to_owned(),
            message: text::shorten(message.as_ref(), LONGEST_MESSAGE),
            repeat_after: REPEAT_AFTER,
            at: tenon_runtime::now(),
        }
    }

    pub fn warning(subject: &impl Subject, reason: &str, message: impl AsRef<str>) -> Self {
        Self { is_warning: true, ..Self::normal(subject, reason, message) }
    }

    #[must_use]
    pub fn repeat_after(self, repeat_after: Duration) -> Self {
        Self { repeat_after, ..self }
    }

    fn key(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.subject.uid, &self.subject.name, &self.reason, &self.message).hash(&mut hasher);
        hasher.finish()
    }

    pub fn to_object(&self) -> core::Event {
        let name: String = self.subject.name.iter().flat_map(|name| name.chars()).take(200).collect();
        let name = format!("{}.{:x}", name.trim_end_matches(['.', '-']), self.at.as_nanosecond());
        core::Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: self.subject.clone(),
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(self.reason.clone()),
            message: Some(self.message.clone()),
            source: Some(core::EventSource { component: Some(SOURCE.to_owned()), host: None }),
            reporting_component: Some(SOURCE.to_owned()),
            first_timestamp: Some(Time(self.at)),
            last_timestamp: Some(Time(self.at)),
            count: Some(1),
            ..core::Event::default()
        }
    }
}

#[derive(Default)]
pub struct Recorder {
    /// When each event may be published again.
    quiet_until: Mutex<HashMap<u64, Instant>>,
    general: Backlog,
    pods: Backlog,
}

#[derive(Default)]
struct Backlog {
    events: Mutex<VecDeque<Event>>,
    wake: Notify,
}

impl Recorder {
    pub fn normal(&self, subject: &impl Subject, reason: &str, message: impl AsRef<str>) {
        self.publish(Event::normal(subject, reason, message));
    }

    pub fn warning(&self, subject: &impl Subject, reason: &str, message: impl AsRef<str>) {
        self.publish(Event::warning(subject, reason, message));
    }

    /// An event that finds its queue full is dropped, and may be published again at once.
    pub fn publish(&self, event: Event) {
        let is_about_pod = event.subject.kind.as_deref() == Some("Pod");
        let (queue, capacity) =
            if is_about_pod { (&self.pods, POD_BACKLOG) } else { (&self.general, BACKLOG) };
        let mut waiting = queue.events.lock();
        // Normal events leave half of the queue for warnings.
        if waiting.len() >= if event.is_warning { capacity } else { capacity / 2 } || !self.is_new(&event) {
            return;
        }
        let Event { subject: ObjectReference { kind, name, .. }, reason, message, .. } = &event;
        match (is_about_pod, event.is_warning) {
            (true, _) => tracing::debug!(kind, name, reason, "{message}"),
            (false, true) => tracing::warn!(kind, name, reason, "{message}"),
            (false, false) => tracing::info!(kind, name, reason, "{message}"),
        }
        waiting.push_back(event);
        queue.wake.notify_one();
    }

    fn is_new(&self, event: &Event) -> bool {
        let (mut quiet_until, now, key) = (self.quiet_until.lock(), Instant::now(), event.key());
        if quiet_until.get(&key).is_some_and(|until| now < *until) {
            return false;
        }
        if quiet_until.len() == quiet_until.capacity() {
            quiet_until.retain(|_, until| now < *until);
            let live = quiet_until.len();
            quiet_until.reserve(live);
        }
        quiet_until.insert(key, now + event.repeat_after);
        true
    }

    /// Publishes each condition whose status or reason changed, under the condition's type.
    pub fn transitions(&self, subject: ObjectReference, old: &Conditions, new: &Conditions) {
        let is_new = |c: &&Condition| match old.get(&c.kind) {
            Some(was) => was.status != c.status || (was.reason != c.reason && c.kind != condition::READY),
            None => c.status != Status::Unknown || c.kind == condition::DRAINED,
        };
        for condition in new.iter().filter(is_new) {
            let Condition { kind, status, reason, message, .. } = condition;
            let cause = if reason == kind { String::new() } else { format!(" ({reason})") };
            let detail = if message.is_empty() { String::new() } else { format!(": {message}") };
            let event = Event::normal(&subject, kind, format!("{kind} is {status:?}{cause}{detail}"));
            let is_warning =
                *status == if kind == condition::ROLLOUT_HALTED { Status::True } else { Status::False };
            self.publish(Event { is_warning, ..event });
        }
        for gone in old.iter().filter(|condition| new.get(&condition.kind).is_none()) {
            self.normal(&subject, &gone.kind, format!("{} no longer holds", gone.kind));
        }
    }

    /// Sends events for ever.
    pub async fn run(&self, client: &Client) {
        tokio::join!(self.general.send(client, Duration::ZERO), self.pods.send(client, POD_SPACING));
    }
}

impl Backlog {
    async fn send(&self, client: &Client, spacing: Duration) {
        loop {
            let Some(event) = self.events.lock().pop_front() else {
                self.wake.notified().await;
                continue;
            };
            let api = client.namespaced(event.subject.namespace.as_deref().unwrap_or("default"));
            let object = event.to_object();
            for attempt in 1..=3 {
                match api.create(Write::Upkeep, &object).await {
                    Err(Error::Unreachable(_) | Error::Timeout) => {
                        tokio::time::sleep(Duration::from_secs(attempt)).await
                    }
                    Err(error) => {
                        tracing::debug!(%error, "an event was not stored");
                        break;
                    }
                    Ok(_) => break,
                }
            }
            if !spacing.is_zero() {
                tokio::time::sleep(spacing).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_dropped_but_a_new_message_is_not() {
        let (recorder, node) = (Recorder::default(), NodeInfo::default());
        ["pod a", "pod a", "pod b"]
            .into_iter()
            .for_each(|message| recorder.warning(&node, "FailedDraining", message));
        let messages: Vec<_> =
            recorder.general.events.lock().iter().map(|event| event.message.clone()).collect();
        assert_eq!(messages, ["pod a", "pod b"]);
    }
}
