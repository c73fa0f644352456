//! Everything that Tenon stores as JSON in an annotation, and the one way to read and write it.
//!
//! Records outlive the release that wrote them, in both directions. Add only fields that have defaults, and
//! rename none.

mod disruption;
mod history;
mod launch;
mod pause;
mod plan;
mod rollout;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

pub use self::{
    disruption::DisruptionRecord,
    history::LaunchHistory,
    launch::DaemonOverhead,
    pause::{Pause, PauseNote},
    plan::{Booking, Choice, PlanRecord},
    rollout::{ConsolidationBaseline, Halt, HaltReason, Move, RolloutRecord, Setback, TotalRequests},
};
use crate::claim::lookup;

/// What an object's annotation holds. A record that cannot be read may have forbidden something, so callers
/// that evict or delete must not treat it as absent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stored<T> {
    Absent,
    Valid(T),
    /// With the parser's message.
    Unreadable(String),
}

impl<T> Stored<T> {
    pub fn valid(self) -> Option<T> {
        match self {
            Self::Valid(record) => Some(record),
            Self::Absent | Self::Unreadable(_) => None,
        }
    }

    /// The record, or an empty one if it is absent or unreadable.
    pub fn or_default(self) -> T
    where
        T: Default,
    {
        self.valid().unwrap_or_default()
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }
}

/// A value that is stored as JSON in one annotation.
pub trait Record: Serialize + DeserializeOwned {
    const ANNOTATION: &str;

    fn read(metadata: &ObjectMeta) -> Stored<Self> {
        match stored_json::<Self>(metadata).map(serde_json::from_str) {
            None => Stored::Absent,
            Some(Ok(record)) => Stored::Valid(record),
            Some(Err(error)) => Stored::Unreadable(error.to_string()),
        }
    }

    /// Replaces the stored record, and keeps the fields in it that only a later release knows, so that a
    /// rollback loses nothing. A nested object keeps such fields only while its known fields are unchanged:
    /// what was said about one halt is not true of the next.
    fn write(&self, metadata: &mut ObjectMeta) {
        store::<Self>(metadata, updated_json(self, metadata));
    }

    fn remove(metadata: &mut ObjectMeta) {
        if let Some(annotations) = &mut metadata.annotations {
            annotations.remove(Self::ANNOTATION);
        }
    }

    /// The annotation's value on an object that has none yet. To change a stored record, use [`Self::write`].
    fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

fn stored_json<R: Record>(metadata: &ObjectMeta) -> Option<&str> {
    lookup(metadata.annotations.as_ref(), R::ANNOTATION)
}

fn store<R: Record>(metadata: &mut ObjectMeta, json: String) {
    metadata.annotations.get_or_insert_default().insert(R::ANNOTATION.to_owned(), json);
}

fn updated_json<R: Record>(record: &R, metadata: &ObjectMeta) -> String {
    let merged = stored_json::<R>(metadata).and_then(|json| with_unknown_fields(record, json));
    merged.unwrap_or_else(|| record.to_json())
}

/// `record` with the unknown fields of `json`, or `None` if there are none to keep. A field is unknown if it
/// does not survive being parsed and serialized again.
fn with_unknown_fields<R: Record>(record: &R, json: &str) -> Option<String> {
    let stored: Value = serde_json::from_str(json).ok()?;
    let known = serde_json::to_value(serde_json::from_str::<R>(json).ok()?).ok()?;
    let mut updated = serde_json::to_value(record).ok()?;
    let is_unchanged = updated == known;
    let has_copied = copy_unknown_fields(&stored, &known, &mut updated, true);
    // Serializing a `Value` sorts its keys, which would turn a write of an unchanged record into a change.
    has_copied.then(|| if is_unchanged { json.to_owned() } else { updated.to_string() })
}

/// Returns whether it copied any.
fn copy_unknown_fields(stored: &Value, known: &Value, updated: &mut Value, is_top_level: bool) -> bool {
    let keeps_unknown = is_top_level || updated == known;
    let (Value::Object(stored), Value::Object(updated)) = (stored, updated) else { return false };
    let mut has_copied = false;
    for (key, value) in stored {
        match (known.get(key), updated.get_mut(key)) {
            (Some(known), Some(updated)) => has_copied |= copy_unknown_fields(value, known, updated, false),
            (None, None) if keeps_unknown => {
                updated.insert(key.clone(), value.clone());
                has_copied = true;
            }
            _ => {}
        }
    }
    has_copied
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
