//! Objects as the API server stores them, with the fields that the models read already parsed.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, OnceLock},
};

use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tenon_sandbox::kubelet_rules::millis;

use super::{Kind, Labels, Pod, Taint};

#[derive(Debug)]
pub struct Object {
    pub kind: Kind,
    pub name: String,
    pub json: Value,
    pub(crate) labels: Labels,
    /// For a pod, when its grace period ends.
    pub deleted_at: Option<Timestamp>,
    /// A node's.
    pub(crate) taints: Vec<Taint>,
    /// Whether the condition `Ready` is true.
    pub is_ready: bool,
    pod: Option<Box<Pod>>,
    text: OnceLock<String>,
    template_hash: OnceLock<String>,
}

pub(super) fn parse<T: DeserializeOwned + Default>(value: &Value) -> T {
    Option::<T>::deserialize(value).expect("the simulated world makes only valid objects").unwrap_or_default()
}

impl Object {
    pub fn new(kind: Kind, json: Value) -> Arc<Self> {
        let metadata = &json["metadata"];
        let mut object = Self {
            kind,
            name: parse(&metadata["name"]),
            labels: parse(&metadata["labels"]),
            deleted_at: parse(&metadata["deletionTimestamp"]),
            taints: parse(&json["spec"]["taints"]),
            is_ready: false,
            pod: (kind == Kind::Pod).then(|| Box::new(Pod::new(&json))),
            text: OnceLock::new(),
            template_hash: OnceLock::new(),
            json,
        };
        object.is_ready = object.true_since("Ready").is_some();
        Arc::new(object)
    }

    pub(crate) fn pod(&self) -> &Pod {
        self.pod.as_ref().expect("only pods are read as pods")
    }

    /// The node of a pod or of a claim.
    pub fn node_name(&self) -> Option<&str> {
        self.spec()["nodeName"].as_str().or(self.json["status"]["nodeName"].as_str())
    }

    pub(crate) fn text(&self) -> &str {
        self.text.get_or_init(|| self.json.to_string())
    }

    /// A workload's.
    pub(crate) fn template_hash(&self) -> &str {
        self.template_hash.get_or_init(|| {
            let mut hasher = DefaultHasher::new();
            self.spec()["template"].hash(&mut hasher);
            format!("{:04x}", hasher.finish() >> 48)
        })
    }

    pub fn spec(&self) -> &Value {
        &self.json["spec"]
    }

    pub fn uid(&self) -> &str {
        self.json["metadata"]["uid"].as_str().unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.json["metadata"]["annotations"][key].as_str()
    }

    /// An annotation that holds JSON. Null if it is absent or damaged.
    pub fn record(&self, key: &str) -> Value {
        self.annotation(key).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn created_at(&self) -> Timestamp {
        parse(&self.json["metadata"]["creationTimestamp"])
    }

    pub fn list(&self, pointer: &str) -> &[Value] {
        self.json.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn condition(&self, kind: &str) -> Option<&Value> {
        self.json["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind)
    }

    pub fn true_since(&self, kind: &str) -> Option<Timestamp> {
        let condition = self.condition(kind).filter(|condition| condition["status"] == "True")?;
        Some(parse(&condition["lastTransitionTime"]))
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// A node's allocatable CPU, memory and pods, in thousandths.
    pub(crate) fn allocatable(&self) -> [i128; 3] {
        let amounts = &self.json["status"]["allocatable"];
        ["cpu", "memory", "pods"].map(|name| amounts[name].as_str().and_then(millis).unwrap_or(0))
    }
}

/// A cluster's objects by kind and name. No scenario uses one name in two namespaces.
#[derive(Debug)]
pub struct Objects([BTreeMap<String, Arc<Object>>; Kind::ALL.len()]);

impl Default for Objects {
    fn default() -> Self {
        Self(Kind::ALL.map(|_| BTreeMap::new()))
    }
}

impl Objects {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Arc<Object>> {
        self.0[kind as usize].get(name)
    }

    pub fn all(&self, kind: Kind) -> impl ExactSizeIterator<Item = &Arc<Object>> + Clone {
        self.0[kind as usize].values()
    }

    /// For a caller that changes objects as it goes through them.
    pub(crate) fn copies(&self, kind: Kind) -> Vec<Arc<Object>> {
        self.all(kind).cloned().collect()
    }

    /// Stores or removes an object, and returns what was there.
    pub(crate) fn set(&mut self, kind: Kind, name: &str, object: Option<Arc<Object>>) -> Option<Arc<Object>> {
        match object {
            Some(object) => self.0[kind as usize].insert(name.to_owned(), object),
            None => self.0[kind as usize].remove(name),
        }
    }

    pub(crate) fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Object>> {
        self.all(Kind::Pod).filter(move |pod| pod.pod().node() == Some(node) && !pod.pod().is_finished())
    }

    /// The PersistentVolumes that a pod's claims are bound to.
    pub(crate) fn volumes_of<'a>(&'a self, pod: &'a Object) -> impl Iterator<Item = &'a Arc<Object>> {
        let claims =
            pod.pod().kubelet.claims().filter_map(|name| self.get(Kind::PersistentVolumeClaim, name));
        claims.filter_map(|claim| self.get(Kind::PersistentVolume, claim.spec()["volumeName"].as_str()?))
    }
}
