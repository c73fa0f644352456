//! Status conditions.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{names::condition::READY, text};

const LONGEST_MESSAGE: usize = 2048;
const AWAITING: &str = "AwaitingReconciliation";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Status {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    #[serde(rename = "type")]
    #[schemars(length(max = 316))]
    pub kind: String,
    /// Whether it holds.
    pub status: Status,
    /// The cause, as one CamelCase word.
    #[serde(default)]
    #[schemars(length(max = 1024), !default)]
    pub reason: String,
    /// The cause, for people.
    #[serde(default)]
    #[schemars(length(max = 32768), !default)]
    pub message: String,
    /// When the status last changed.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_transition_time: Timestamp,
    /// The generation of the object that the condition describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub observed_generation: Option<i64>,
}

impl Condition {
    /// A condition without a time or generation; [`Conditions::set`] supplies both.
    pub fn new(kind: &str, status: Status, reason: &str, message: impl AsRef<str>) -> Self {
        Self {
            kind: kind.to_owned(),
            status,
            reason: reason.to_owned(),
            message: text::shorten(message.as_ref(), LONGEST_MESSAGE),
            last_transition_time: Timestamp::UNIX_EPOCH,
            observed_generation: None,
        }
    }

    /// True, with the type as its reason.
    pub fn met(kind: &str, message: impl AsRef<str>) -> Self {
        Self::new(kind, Status::True, kind, message)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub const NONE: &Self = &Self(Vec::new());

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.iter().find(|condition| condition.kind == kind)
    }

    /// The condition, if it is true.
    pub fn holding(&self, kind: &str) -> Option<&Condition> {
        self.get(kind).filter(|condition| condition.status == Status::True)
    }

    pub fn is_true(&self, kind: &str) -> bool {
        self.holding(kind).is_some()
    }

    /// When the condition became true, if it is.
    pub fn true_since(&self, kind: &str) -> Option<Timestamp> {
        self.holding(kind).map(|condition| condition.last_transition_time)
    }

    /// Adds or replaces a condition. Its time moves only when its status does.
    pub fn set(&mut self, mut condition: Condition, generation: Option<i64>, now: Timestamp) {
        condition.observed_generation = generation;
        condition.last_transition_time = match self.get(&condition.kind) {
            Some(old) if old.status == condition.status => old.last_transition_time,
            _ => Timestamp::from_second(now.as_second()).unwrap_or(now),
        };
        match self.0.iter_mut().find(|old| old.kind == condition.kind) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.kind != kind);
    }

    /// Sets `Ready` from the conditions it depends on, adding those that are missing as unknown.
    pub fn summarize(&mut self, dependents: &[&str], generation: Option<i64>, now: Timestamp) {
        for kind in dependents {
            if self.get(kind).is_none() {
                self.set(Condition::new(kind, Status::Unknown, AWAITING, ""), generation, now);
            }
        }
        let with = |status| {
            let found = dependents.iter().filter_map(|kind| self.get(kind)).filter(|c| c.status == status);
            let described = found.map(|c| match c.message.as_str() {
                "" => format!("{}={status:?}", c.kind),
                message => format!("{}={status:?} ({message})", c.kind),
            });
            Some(described.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
        };
        let ready = match (with(Status::False), with(Status::Unknown)) {
            (Some(failed), _) => Condition::new(READY, Status::False, "UnhealthyDependents", failed),
            (None, Some(open)) => Condition::new(READY, Status::Unknown, "ReconcilingDependents", open),
            (None, None) => Condition::met(READY, ""),
        };
        self.set(ready, generation, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ready_follows_its_dependents_and_times_move_only_with_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut conditions = Conditions::default();
        conditions.set(Condition::met("A", ""), Some(1), at(1));
        conditions.summarize(&["A", "B"], Some(1), at(1));
        assert_eq!(conditions.get(READY).unwrap().reason, "ReconcilingDependents");

        conditions.set(Condition::new("B", Status::False, "Broken", "spec.x is wrong"), Some(1), at(2));
        conditions.summarize(&["A", "B"], Some(1), at(2));
        assert_eq!(conditions.get(READY).unwrap().message, "B=False (spec.x is wrong)");

        conditions.set(Condition::met("A", "still"), Some(2), at(3));
        conditions.set(Condition::met("B", ""), Some(2), at(3));
        conditions.summarize(&["A", "B"], Some(2), at(3));
        assert_eq!((conditions.true_since("A"), conditions.true_since(READY)), (Some(at(1)), Some(at(3))));
    }
}
