//! Recognizes a patch that no kustomization announces: it names the same workload as another document, and lacks what
//! an API server needs to create one. Either may come first.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// The most errors that are held back. Finding the line of each has cost another parse of its document.
const MOST_DEFERRED: usize = 100;

/// Kind, name and namespace.
type Key = (String, String, String);

#[derive(Default)]
pub struct Patches {
    complete: BTreeSet<Key>,
    /// The incomplete documents that no complete one has followed yet.
    incomplete: BTreeSet<Key>,
    /// The errors in incomplete documents, which do not matter if those turn out to be patches.
    deferred: BTreeMap<Key, (usize, anyhow::Error)>,
}

#[derive(Default)]
pub struct Sighting {
    key: Key,
    pub is_incomplete: bool,
    /// Of this document and an earlier one, one is complete and the other is not.
    pub meets_patch: bool,
    /// It is complete, and an earlier incomplete one has its name in the default namespace.
    pub may_follow_patch: bool,
}

/// `None` for a kind that is no workload, and for an object from an API server.
fn is_incomplete(object: &Value) -> Option<bool> {
    let needed = match object["kind"].as_str().filter(|_| object["metadata"].get("uid").is_none())? {
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => "/spec/selector",
        "Job" => "/spec/template/spec/restartPolicy",
        "CronJob" => "/spec/jobTemplate/spec/template/spec/restartPolicy",
        "HorizontalPodAutoscaler" => "/spec/scaleTargetRef",
        _ => return None,
    };
    let lacks_image =
        |list: &Value| list.as_array().is_none_or(|all| all.iter().any(|it| it.get("image").is_none()));
    let template = object.pointer("/spec/template").map(|template| &template["spec"]["containers"]);
    Some(object.pointer(needed).is_none() || template.map_or(needed == "/spec/selector", lacks_image))
}

impl Patches {
    pub fn see(&mut self, object: &Value, default_namespace: &str) -> Sighting {
        let Some((is_incomplete, name)) = is_incomplete(object).zip(object["metadata"]["name"].as_str())
        else {
            return Sighting::default();
        };
        let (kind, stated) =
            (object["kind"].as_str().unwrap_or_default(), object["metadata"]["namespace"].as_str());
        let in_namespace = |namespace: &str| (kind.to_owned(), name.to_owned(), namespace.to_owned());
        let key = in_namespace(stated.unwrap_or(default_namespace));
        let unplaced = in_namespace(default_namespace);
        let may_follow_patch = !is_incomplete && key != unplaced && self.incomplete.remove(&unplaced);
        if may_follow_patch {
            self.deferred.remove(&unplaced);
        }
        let meets_patch = if !is_incomplete {
            self.complete.insert(key.clone());
            self.deferred.remove(&key);
            self.incomplete.remove(&key)
        } else if stated.is_some() {
            self.complete.contains(&key)
        } else {
            // A patch often leaves its namespace to the kustomization.
            self.complete
                .range(in_namespace("")..)
                .next()
                .is_some_and(|other| other.0 == kind && other.1 == name)
        };
        if is_incomplete && !meets_patch {
            self.incomplete.insert(key.clone());
        }
        Sighting { key, is_incomplete, meets_patch, may_follow_patch }
    }

    /// Returns the error, unless the document may yet turn out to be a patch.
    pub fn defer(&mut self, sighting: Sighting, error: anyhow::Error) -> anyhow::Result<()> {
        if !sighting.is_incomplete {
            return Err(error);
        }
        let order = self.complete.len() + self.incomplete.len();
        self.deferred.entry(sighting.key).or_insert((order, error));
        if self.deferred.len() > MOST_DEFERRED { self.finish() } else { Ok(()) }
    }

    /// The first error that is still deferred.
    pub fn finish(&mut self) -> anyhow::Result<()> {
        std::mem::take(&mut self.deferred)
            .into_values()
            .min_by_key(|(order, _)| *order)
            .map_or(Ok(()), |(_, error)| Err(error))
    }
}
