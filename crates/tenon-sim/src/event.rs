//! Kubernetes events, and finding them by their fields. The wording of a message is free to change.

use serde_json::Value;

use crate::Kind;

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: String,
    /// The kind of the involved object.
    pub kind: String,
    /// The name of the involved object.
    pub name: String,
    pub message: String,
}

impl From<&Value> for Event {
    fn from(event: &Value) -> Self {
        let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
        Self {
            is_warning: event["type"] == "Warning",
            reason: text("/reason"),
            kind: text("/involvedObject/kind"),
            name: text("/involvedObject/name"),
            message: text("/message"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct EventFilter {
    reason: String,
    is_warning: Option<bool>,
    subject: Option<(Kind, String)>,
    names: Vec<String>,
}

/// Events with this reason, of either type.
pub fn event(reason: &str) -> EventFilter {
    EventFilter { reason: reason.to_owned(), ..EventFilter::default() }
}

pub fn normal(reason: &str) -> EventFilter {
    EventFilter { is_warning: Some(false), ..event(reason) }
}

pub fn warning(reason: &str) -> EventFilter {
    EventFilter { is_warning: Some(true), ..event(reason) }
}

impl EventFilter {
    /// Only those whose involved object is this one.
    #[must_use]
    pub fn on(self, kind: Kind, name: &str) -> Self {
        Self { subject: Some((kind, name.to_owned())), ..self }
    }

    /// Only those whose message [`names`] this.
    #[must_use]
    pub fn naming(mut self, name: &str) -> Self {
        self.names.push(name.to_owned());
        self
    }

    pub fn reason(&self) -> &str {
        &self.reason
    }

    pub fn matches(&self, event: &Event) -> bool {
        event.reason == self.reason
            && self.is_warning.is_none_or(|is_warning| is_warning == event.is_warning)
            && self
                .subject
                .as_ref()
                .is_none_or(|(kind, name)| kind.name() == event.kind && *name == event.name)
            && self.names.iter().all(|name| names(&event.message, name))
    }
}

/// Whether a message has the whole of a name: that of an object, a field or a resource, or a code or a value.
#[track_caller]
pub fn names(message: &str, name: &str) -> bool {
    assert!(!name.contains(' '), "{name:?} is a piece of a sentence, and not a name");
    let is_part = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
    message
        .match_indices(name)
        .any(|(at, _)| !message[..at].ends_with(is_part) && !message[at + name.len()..].starts_with(is_part))
}
