//! What etcd and the API server's registries do: versions, generations, finalizers and graceful deletion.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Deref,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde_json::{Value, json};
use tenon_runtime::now;
use tokio::sync::watch;

use super::{Kind, Object, Objects};

/// How many changes of a kind a watch can fall behind before it expires.
const WATCH_CACHE: usize = 2000;
/// Without this, the log of a kind that seldom changes would grow for days.
const OLDEST_CHANGE: Duration = Duration::from_hours(1);

#[derive(Clone)]
pub(crate) struct Change {
    pub version: u64,
    pub at: Timestamp,
    pub object: Arc<Object>,
    /// `ADDED`, `MODIFIED` or `DELETED`.
    pub verb: &'static str,
}

#[derive(Default)]
pub(crate) struct Log {
    pub changes: VecDeque<Change>,
    /// A watch from an earlier version gets 410 Gone.
    pub oldest: u64,
    /// The version of the last change.
    pub latest: watch::Sender<u64>,
}

#[derive(Default)]
pub(crate) struct Store {
    objects: Objects,
    pub version: u64,
    logs: BTreeMap<Kind, Log>,
    /// The changes that the auditor has not seen.
    pub unseen: Vec<Change>,
}

impl Deref for Store {
    type Target = Objects;

    fn deref(&self) -> &Objects {
        &self.objects
    }
}

fn has_finalizers(json: &Value) -> bool {
    json["metadata"]["finalizers"].as_array().is_some_and(|all| !all.is_empty())
}

impl Store {
    pub fn log(&mut self, kind: Kind) -> &mut Log {
        self.logs.entry(kind).or_default()
    }

    fn commit(&mut self, kind: Kind, mut json: Value, verb: &'static str) -> Arc<Object> {
        self.version += 1;
        json["metadata"]["resourceVersion"] = self.version.to_string().into();
        let object = Object::new(kind, json);
        self.objects.set(kind, &object.name, (verb != "DELETED").then(|| object.clone()));
        let change = Change { version: self.version, at: now(), object: object.clone(), verb };
        let log = self.logs.entry(kind).or_default();
        while log.changes.len() == WATCH_CACHE
            || log.changes.front().is_some_and(|it| it.at + OLDEST_CHANGE < now())
        {
            log.oldest = log.changes.pop_front().map_or(0, |dropped| dropped.version).max(log.oldest);
        }
        log.changes.push_back(change.clone());
        log.latest.send_replace(self.version);
        self.unseen.push(change);
        object
    }

    /// `None` if the name is taken.
    pub fn create(&mut self, kind: Kind, mut json: Value) -> Option<Arc<Object>> {
        if self.get(kind, json["metadata"]["name"].as_str()?).is_some() {
            return None;
        }
        (json["apiVersion"], json["kind"]) = (kind.api_version().into(), kind.name().into());
        let identity = json!({
            "uid": format!("uid-{}", self.version + 1), "generation": 1,
            "creationTimestamp": format!("{:.0}", now()),
        });
        json_patch::merge(&mut json["metadata"], &identity);
        Some(self.commit(kind, json, "ADDED"))
    }

    /// Stores an object as it is, in place of any of its name.
    pub fn restore(&mut self, kind: Kind, json: Value) {
        self.commit(kind, json, "ADDED");
    }

    /// Changes an object, if it exists. A change that changes nothing makes no new version.
    pub fn edit(&mut self, kind: Kind, name: &str, change: impl FnOnce(&mut Value)) -> Option<Arc<Object>> {
        let old = self.get(kind, name)?.clone();
        let mut json = old.json.clone();
        change(&mut json);
        if json == old.json {
            return Some(old);
        }
        if json["spec"] != *old.spec() {
            json["metadata"]["generation"] =
                (json["metadata"]["generation"].as_i64().unwrap_or(0) + 1).into();
        }
        let is_released = json["metadata"]["deletionGracePeriodSeconds"] == 0 && !has_finalizers(&json);
        Some(self.commit(kind, json, if is_released { "DELETED" } else { "MODIFIED" }))
    }

    pub fn merge(&mut self, kind: Kind, name: &str, patch: &Value) -> Option<Arc<Object>> {
        self.edit(kind, name, |json| json_patch::merge(json, patch))
    }

    /// Finalizers keep an object, and so does a bound pod's grace period, which a later call can only shorten.
    pub fn delete(&mut self, kind: Kind, name: &str, grace: Option<u64>) -> Option<Arc<Object>> {
        let old = self.get(kind, name)?.clone();
        let runs = kind == Kind::Pod && old.pod().node().is_some() && !old.pod().is_finished();
        let own = old.spec()["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
        let grace = if runs { grace.unwrap_or(own) } else { 0 };
        let end = now() + Duration::from_secs(grace);
        let end = old.deleted_at.map_or(end, |earlier| earlier.min(end));
        let patch = json!({"deletionTimestamp": format!("{end:.0}"), "deletionGracePeriodSeconds": grace});
        self.merge(kind, name, &json!({"metadata": patch}))
    }
}
