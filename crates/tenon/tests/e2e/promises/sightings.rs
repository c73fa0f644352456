//! The breaches that last only a moment, and so need a watch.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use tenon_api::{
    NodeClaim,
    names::{annotation, condition, label},
};

use crate::harness::{node_name, witness::is_disrupted};

/// The app whose pods are under a PodDisruptionBudget.
pub const BUDGETED: &str = "budgeted";
/// The app whose pods have do-not-disrupt.
pub const PROTECTED: &str = "protected";

#[derive(Default)]
pub struct Sightings {
    /// How many nodes each pool may have disrupted at once.
    pub budgets: BTreeMap<String, usize>,
    /// The nodes, pods and sizes that the test itself took away.
    pub excused: BTreeSet<String>,
    pub breaches: Vec<String>,
    /// The budgeted pods that have left, and when. Each needs an eviction to explain it.
    pub departed: BTreeMap<String, Instant>,
    /// The node of each budgeted or protected pod.
    placed: BTreeMap<String, String>,
    claims: BTreeSet<String>,
}

impl Sightings {
    pub fn nodes(&mut self, nodes: &BTreeMap<String, Node>) {
        for (pool, budget) in &self.budgets {
            let is_counted = |node: &&Node| {
                node.labels().get(label::NODE_POOL) == Some(pool)
                    && node.labels().contains_key(label::INITIALIZED)
                    && !self.excused.contains(&node.name_any())
            };
            let disrupted: Vec<_> = nodes
                .values()
                .filter(is_counted)
                .filter(|node| is_disrupted(node))
                .map(Node::name_any)
                .collect();
            if disrupted.len() > *budget {
                self.breaches.push(format!("{disrupted:?} were disrupted under a budget of {budget}"));
            }
        }
    }

    pub fn pods(&mut self, pods: &BTreeMap<String, Pod>) {
        let staying = pods.iter().filter(|(_, pod)| pod.metadata.deletion_timestamp.is_none());
        let placed = staying.filter_map(|(name, pod)| Some((name.clone(), node_name(pod)?.to_owned())));
        for (pod, node) in std::mem::replace(&mut self.placed, placed.collect()) {
            if self.placed.contains_key(&pod) || self.excused.contains(&pod) || self.excused.contains(&node) {
                continue;
            }
            if pod.starts_with(PROTECTED) {
                self.breaches.push(format!("{pod} lost {node} in spite of do-not-disrupt"));
            } else {
                self.departed.insert(pod, Instant::now());
            }
        }
    }

    pub fn claims(&mut self, claims: &BTreeMap<String, NodeClaim>) {
        let is_on_its_way = |claim: &&NodeClaim| {
            claim.deleted_at().is_none()
                && claim.annotation(annotation::FAILED).is_none()
                && !claim.conditions().is_true(condition::INITIALIZED)
        };
        for new in claims.values().filter(is_on_its_way).filter(|claim| !self.claims.contains(claim.name())) {
            let pods = new.plan().pods;
            let mut others = claims.values().filter(is_on_its_way).filter(|other| other.name() != new.name());
            if let Some(other) = others.find(|other| other.plan().pods.iter().any(|pod| pods.contains(pod))) {
                self.breaches.push(format!("{} was bought for a pod that has {}", new.name(), other.name()));
            }
        }
        self.claims = claims.keys().cloned().collect();

        for claim in claims.values() {
            let size = claim.label(label::INSTANCE_TYPE).unwrap_or_default();
            let drift = claim.conditions().holding(condition::DRIFTED);
            if drift.is_some_and(|it| it.reason == "InstanceTypeNotFound") && !self.excused.contains(size) {
                self.breaches.push(format!("{} drifted for want of {size}, which is on sale", claim.name()));
            }
        }
    }
}
