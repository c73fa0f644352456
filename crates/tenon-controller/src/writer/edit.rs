//! Optimistic edits. An edit is a function of the latest object, and is applied again after a conflict. One that
//! changes nothing sends nothing.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::api::Patch;
use serde_json::{Map, Value, json};
use tenon_api::{Labels, NodeClaim, NodePool};
use tenon_runtime::{Api, Client, Error, Result, Write, WriteIntent};
use tenon_state::{Index, Indexed, NodeInfo};
use tokio::sync::Semaphore;

use crate::{
    raw::{Kind, RawObject},
    reader::{Reader, read_back},
};

const ATTEMPTS: usize = 8;
/// Hundreds of claims can be edited at once. Each request in flight needs a connection, whose buffers
/// stay in the pool after it.
const EDITS_IN_FLIGHT: usize = 16;

/// The index's form of an object that Tenon edits.
pub trait Editable: Clone + PartialEq {
    type Object: Indexed;
    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>>;
    /// The fields that may change, and the resource version, as they are on the wire.
    fn fields(&self) -> Value;
}

impl Editable for NodeClaim {
    type Object = Self;

    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>> {
        index.claim(name)
    }

    fn fields(&self) -> Value {
        json!({"metadata": self.metadata, "status": self.status})
    }
}

impl Editable for NodePool {
    type Object = Self;

    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>> {
        index.pool(name)
    }

    fn fields(&self) -> Value {
        json!({"metadata": self.metadata, "status": self.status})
    }
}

impl Editable for NodeInfo {
    type Object = Node;

    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>> {
        index.node(name)
    }

    fn fields(&self) -> Value {
        let metadata = json!({
            "resourceVersion": self.resource_version,
            "labels": self.labels,
            "finalizers": self.finalizers,
            "ownerReferences": self.owners,
        });
        json!({"metadata": metadata, "spec": {"taints": self.taints}})
    }
}

/// The JSON merge patch that turns `old` into `new`.
pub fn merge_patch(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed =
        changed.map(|(key, value)| (key.clone(), merge_patch(old.get(key).unwrap_or(&Value::Null), value)));
    Value::Object(removed.chain(changed).collect::<Map<_, _>>())
}

/// The paths of a patch. A policy that refuses one change to an object may allow another.
fn changed_fields(patch: &Value) -> String {
    let fields = patch.as_object().into_iter().flatten();
    fields.map(|(key, value)| format!("{key}({})", changed_fields(value))).collect()
}

pub enum Part<'a> {
    Status,
    /// With annotations to add, which the index does not keep for nodes.
    Main(&'a Labels),
}

pub const MAIN: Part = Part::Main(&Labels::new());

pub struct Editor {
    client: Client,
    reader: Arc<Reader>,
    in_flight: Semaphore,
}

enum Reply {
    Patched(RawObject),
    /// With the object as it is now.
    Conflict(RawObject),
    Gone,
}

impl Editor {
    pub fn new(client: Client, reader: Arc<Reader>) -> Self {
        Self { client, reader, in_flight: Semaphore::new(EDITS_IN_FLIGHT) }
    }

    /// Returns the object before and after, or `None` if it is gone.
    pub async fn edit<K: Editable>(
        &self,
        name: &str,
        part: Part<'_>,
        change: &(dyn Fn(&mut K) + Sync),
    ) -> Result<Option<(Arc<K>, K)>> {
        let kind = Kind::of::<K::Object>();
        let mut permit = None;
        for _ in 0..=ATTEMPTS {
            let Some(old) = K::cached(&self.reader.store.index(), name).cloned() else { return Ok(None) };
            let mut new = K::clone(&old);
            change(&mut new);
            if new == *old {
                return Ok(Some((old, new)));
            }
            if permit.is_none() {
                // The object may change during the wait.
                drop((old, new));
                permit = Some(self.in_flight.acquire().await);
                continue;
            }
            let api = kind.api(&self.client);
            let reply = patch(&api, &kind, name, &part, old.fields(), new.fields()).await;
            if reply.as_ref().is_err_and(Error::is_unanswered) {
                read_back(&api, name).await.iter().for_each(|latest| self.cache_reply::<K>(name, latest));
            }
            match reply? {
                Reply::Gone => return Ok(None),
                Reply::Conflict(latest) => self.cache_reply::<K>(name, &latest),
                Reply::Patched(latest) => {
                    self.cache_reply::<K>(name, &latest);
                    return Ok(Some((old, new)));
                }
            }
        }
        Err(Error::Contended)
    }

    /// Puts a reply in the index, unless the watch has seen the object go meanwhile.
    pub fn cache_reply<K: Editable>(&self, name: &str, latest: &RawObject) {
        self.cache::<K::Object>(latest, &|index| K::cached(index, name).is_some());
    }

    pub fn cache<K: Indexed>(&self, latest: &RawObject, still_exists: &dyn Fn(&Index) -> bool) {
        let Reader { store, events, .. } = &*self.reader;
        Kind::of::<K>().store(store, events, latest, still_exists);
    }
}

async fn patch(
    api: &Api<RawObject>,
    kind: &Kind,
    name: &str,
    part: &Part<'_>,
    old: Value,
    new: Value,
) -> Result<Reply> {
    let mut patch = merge_patch(&old, &new);
    patch["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
    let intent = WriteIntent::repeated(Write::Upkeep, (&kind.resource.kind, name, changed_fields(&patch)));
    let reply = match part {
        Part::Status => api.patch_status(intent, name, &Patch::Merge(patch)).await,
        Part::Main(annotations) => {
            for (key, value) in *annotations {
                patch["metadata"]["annotations"][key] = value.as_str().into();
            }
            api.patch(intent, name, &Patch::Merge(patch)).await
        }
    };
    match reply {
        Ok(object) => Ok(Reply::Patched(object)),
        Err(error) if error.code() == Some(409) => {
            Ok(api.get_opt(name).await?.map_or(Reply::Gone, Reply::Conflict))
        }
        Err(error) if error.code() == Some(404) => Ok(Reply::Gone),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_holds_only_what_changed() {
        let old = json!({"labels": {"kept": "1", "gone": "2"}, "taints": [1], "same": {"a": 1}});
        let new = json!({"labels": {"kept": "1", "new": "3"}, "taints": [], "same": {"a": 1}});
        assert_eq!(merge_patch(&old, &new), json!({"labels": {"gone": null, "new": "3"}, "taints": []}));
    }
}
