//! The index's pods, by name and by node.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use tenon_planner::{Node, Pod};

use crate::node::NodeInfo;

/// Pods are keyed by `namespace/name`.
#[derive(Debug, Default)]
pub(crate) struct Pods {
    /// Its order is the same in every process, so a simulation repeats.
    pub all: FxHashMap<Arc<str>, Arc<Pod>>,
    pub by_node: HashMap<String, BTreeMap<Arc<str>, Arc<Pod>>>,
    pub unbound: BTreeMap<Arc<str>, Arc<Pod>>,
    /// The node that each unschedulable DaemonSet pod is meant for.
    pub unschedulable_daemons: BTreeMap<String, String>,
    /// By node: the last pod event, which is a workload's pod arriving or leaving.
    pub last_event: HashMap<String, Timestamp>,
    /// By node: since when every pod event has left it idle.
    pub idle_since: HashMap<String, Timestamp>,
    /// The pod events that have no time yet: the node, and whether it was idle afterwards.
    unstamped: Vec<(String, bool)>,
}

/// The node of a workload's pod that is not being deleted, and the pod's UID.
fn occupancy(pod: Option<&Arc<Pod>>) -> Option<(&String, &String)> {
    let pod = pod.filter(|pod| pod.deleted_at.is_none() && !pod.shape.belongs_to_node())?;
    Some((pod.node.as_ref()?, &pod.uid))
}

impl Pods {
    /// Returns the pod that had this key.
    pub fn replace(&mut self, id: &str, new: Option<Arc<Pod>>) -> Option<Arc<Pod>> {
        let old = self.remove(id);
        if let Some(pod) = new {
            let id = Arc::<str>::from(id);
            match &pod.node {
                Some(node) => self.by_node.entry(node.clone()).or_default().insert(id.clone(), pod.clone()),
                None => self.unbound.insert(id.clone(), pod.clone()),
            };
            self.all.insert(id, pod);
        }
        old
    }

    fn remove(&mut self, id: &str) -> Option<Arc<Pod>> {
        let pod = self.all.remove(id)?;
        self.unbound.remove(id);
        self.unschedulable_daemons.remove(id);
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

    pub fn record_events(
        &mut self,
        old: Option<&Arc<Pod>>,
        new: Option<&Arc<Pod>>,
        nodes: &BTreeMap<String, Arc<NodeInfo>>,
    ) {
        let (before, after) = (occupancy(old), occupancy(new));
        if before == after {
            return;
        }
        for node in before.into_iter().chain(after).filter_map(|(name, _)| nodes.get(name)) {
            let pods = self.by_node.get(&node.name).into_iter().flat_map(BTreeMap::values);
            let load = pods.filter(|pod| occupancy(Some(pod)).is_some()).map(|pod| &pod.shape.requests).sum();
            self.unstamped.push((node.name.clone(), Node::is_idle(&load, &node.allocatable)));
        }
    }

    pub fn stamp_events(&mut self, now: Timestamp) {
        for (node, is_idle) in std::mem::take(&mut self.unstamped) {
            if is_idle {
                self.idle_since.entry(node.clone()).or_insert(now);
            } else {
                self.idle_since.remove(&node);
            }
            self.last_event.insert(node, now);
        }
    }

    pub fn forget_node(&mut self, node: &str) {
        self.last_event.remove(node);
        self.idle_since.remove(node);
    }
}
