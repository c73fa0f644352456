//! Objects as they come from the API server, read as their kind only when they enter the index.
//! One that cannot be read then fails alone, and all kinds share one copy of the client's code.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Resource,
    core::{ApiResource, DynamicResourceScope},
};
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;
use tenon_planner::{Pod, pod::Shapes};

use tenon_runtime::{Api, Client};
use tenon_state::{Index, Indexed, key_of};

use crate::{events::Recorder, store::Store};

#[derive(Clone, Debug)]
pub struct RawObject {
    /// Only the fields that identify the object.
    pub metadata: ObjectMeta,
    /// The object without its `managedFields`, which are long and slow to parse.
    json: String,
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Envelope<'a> {
            #[serde(borrow)]
            metadata: Identity<'a>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity<'a> {
            name: Option<String>,
            namespace: Option<String>,
            uid: Option<String>,
            resource_version: Option<String>,
            deletion_timestamp: Option<k8s_openapi::apimachinery::pkg::apis::meta::v1::Time>,
            #[serde(borrow)]
            managed_fields: Option<&'a RawValue>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Envelope { metadata } = serde_json::from_str(json.get()).map_err(de::Error::custom)?;
        let Identity { name, namespace, uid, resource_version, deletion_timestamp, managed_fields } =
            metadata;
        let metadata = ObjectMeta {
            name,
            namespace,
            uid,
            resource_version,
            deletion_timestamp,
            ..ObjectMeta::default()
        };
        let json =
            managed_fields.map_or_else(|| json.get().to_owned(), |part| nulled(json.get(), part.get()));
        Ok(Self { metadata, json })
    }
}

impl RawObject {
    /// The error is the pod's `namespace/name`.
    pub fn to_pod(&self) -> Result<Pod, String> {
        let pod =
            serde_json::from_str(&self.json).ok().and_then(|object| Shapes::default().pod(&object).ok());
        pod.ok_or_else(|| key_of(&self.metadata))
    }
}

/// `text` with `null` in place of `part`, which is a slice of it.
fn nulled(text: &str, part: &str) -> String {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    [&text[..start], "null", &text[start + part.len()..]].concat()
}

impl Resource for RawObject {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// One kind of the index, with its type erased.
pub struct Kind {
    pub resource: ApiResource,
    pub remove: fn(&mut Index, &str),
    pub keys_unknown_to_watch: fn(&Index) -> Vec<Box<str>>,
    read: fn(&mut Index, &str) -> Result<(), String>,
    set_unreadable: fn(&mut Index, &str, String),
    salvage: fn(&mut Index, &str, &str),
}

impl Kind {
    pub fn of<K: Indexed>() -> Self {
        Self {
            resource: ApiResource::erase::<K>(&()),
            remove: Index::remove::<K>,
            keys_unknown_to_watch: K::keys_unknown_to_watch,
            read: |index, json| {
                let object: K = serde_json::from_str(json).map_err(|error| error.to_string())?;
                index.apply(object).map_err(|error| error.to_string())
            },
            set_unreadable: Index::set_unreadable::<K>,
            salvage: K::salvage,
        }
    }

    pub fn api(&self, client: &Client) -> Api<RawObject> {
        client.dynamic(&self.resource, None)
    }

    /// Puts an object in the index, if `is_wanted` says so at that moment.
    pub fn store(
        &self,
        store: &Store,
        events: &Recorder,
        object: &RawObject,
        is_wanted: &dyn Fn(&Index) -> bool,
    ) {
        let outcome =
            store.update(|index| if is_wanted(index) { (self.read)(index, &object.json) } else { Ok(()) });
        if let Err(cause) = outcome {
            let message = format!("Tenon cannot read this object: {cause}");
            events.warning(&object.object_ref(&self.resource), "Unreadable", message);
            let key = key_of(&object.metadata);
            store.update(|index| {
                (self.salvage)(index, &key, &object.json);
                (self.set_unreadable)(index, &key, cause);
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_managed_fields_are_dropped() {
        let read = |text| serde_json::from_str::<RawObject>(text).unwrap().json;
        assert_eq!(
            read(r#"{"spec":{"managedFields":["é"]},"metadata":{"managedFields": ["é"] ,"name":"a"}}"#),
            r#"{"spec":{"managedFields":["é"]},"metadata":{"managedFields": null ,"name":"a"}}"#
        );
        assert_eq!(read(r#"{"metadata":{"name":"a"}}"#), r#"{"metadata":{"name":"a"}}"#);
    }
}
