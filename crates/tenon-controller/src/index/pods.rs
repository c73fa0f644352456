//! The index's pods, by name and by node.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use tenon_planner::{Node, Pod, pod::Phase};

use super::{Change, Index, Transition};

/// Each map is keyed by `namespace/name`.
#[derive(Debug, Default)]
pub(super) struct Pods {
    /// Its order is the same in every process, so a simulation repeats.
    pub all: FxHashMap<Arc<str>, Arc<Pod>>,
    pub by_node: HashMap<String, BTreeMap<Arc<str>, Arc<Pod>>>,
    pub unbound: BTreeMap<Arc<str>, Arc<Pod>>,
    /// The node that each unschedulable DaemonSet pod is meant for.
    pub stranded: BTreeMap<String, String>,
    pub last_event: HashMap<String, Timestamp>,
    /// For each node that its last pod event left idle, the first of the events in a row that did.
    pub idle_since: HashMap<String, Timestamp>,
}

impl Pods {
    fn remove(&mut self, id: &str) -> Option<Arc<Pod>> {
        let pod = self.all.remove(id)?;
        self.unbound.remove(id);
        self.stranded.remove(id);
        if let Some((node, pods)) =
            pod.node.as_ref().and_then(|node| Some((node, self.by_node.get_mut(node)?)))
        {
            pods.remove(id);
            if pods.is_empty() {
                self.by_node.remove(node);
            }
        }
        Some(pod)
    }

    fn insert(&mut self, id: Arc<str>, pod: Arc<Pod>) {
        match &pod.node {
            Some(node) => self.by_node.entry(node.clone()).or_default().insert(id.clone(), pod.clone()),
            None => self.unbound.insert(id.clone(), pod.clone()),
        };
        self.all.insert(id, pod);
    }
}

/// The node that a pod keeps busy, and which pod it is.
fn occupancy(pod: Option<&Arc<Pod>>) -> Option<(&String, &String)> {
    let pod = pod.filter(|pod| pod.deleted_at.is_none() && !pod.shape.belongs_to_node())?;
    Some((pod.node.as_ref()?, &pod.uid))
}

impl Index {
    /// `None` removes the pod.
    pub(super) fn set_pod(&mut self, id: &str, pod: Option<Pod>) {
        let new = pod.filter(|pod| !pod.is_finished()).map(Arc::new);
        if self.pods.all.get(id) == new.as_ref() {
            return;
        }
        let old = self.pods.remove(id);
        if let Some(new) = &new {
            self.pods.insert(id.into(), new.clone());
            let has_started =
                old.as_ref().is_some_and(|old| (old.phase, new.phase) == (Phase::Pending, Phase::Running));
            self.transitions.extend(
                new.created_at
                    .filter(|_| has_started)
                    .map(|created_at| Transition::PodStarted { created_at }),
            );
        }

        let (before, after) = (occupancy(old.as_ref()), occupancy(new.as_ref()));
        if before != after && self.changes.is_some() {
            before.into_iter().chain(after).for_each(|(node, _)| self.note_pod_event(node));
        }
        let was_waiting =
            |new: &Pod| old.as_ref().is_some_and(|old| old.is_provisionable() && old.uid == new.uid);
        if new.as_ref().is_some_and(|new| new.is_provisionable() && !was_waiting(new)) {
            self.note(Change::NewPending);
        }
        let mut places: Vec<_> = old.iter().chain(&new).map(|pod| pod.node.as_deref()).collect();
        places.dedup();
        for place in places {
            match place {
                Some(node) => self.note_node(node),
                None => self.note(Change::Unbound),
            }
        }
    }

    fn note_pod_event(&mut self, name: &str) {
        let Some(node) = self.nodes.get(name) else { return };
        let load = self
            .pods_on(name)
            .filter(|pod| occupancy(Some(pod)).is_some())
            .map(|pod| &pod.shape.requests)
            .sum();
        let now = tenon_runtime::now();
        if Node::is_idle(&load, &node.allocatable) {
            self.pods.idle_since.entry(name.to_owned()).or_insert(now);
        } else {
            self.pods.idle_since.remove(name);
        }
        self.pods.last_event.insert(name.to_owned(), now);
    }

    /// Shows a toleration that Tenon has just added, so that it is not added again before the watch reports it.
    pub fn add_reservation(&mut self, pod: &Pod, claim_uid: &str) {
        let id = pod.id();
        let known = self.pod(&id).filter(|known| known.uid == pod.uid);
        if let Some(known) = known.filter(|known| !known.reservations.iter().any(|uid| uid == claim_uid)) {
            let mut patched = Pod::clone(known);
            patched.reservations.push(claim_uid.to_owned());
            self.set_pod(&id, Some(patched));
        }
    }
}
