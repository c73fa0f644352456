//! Which pools, claims and nodes are Tenon's. Other provisioners use the same kinds, with classes of their own.

use std::sync::Arc;

use tenon_api::{NodeClaim, NodeClassRef, NodePool};
use tenon_cloud::ClassKind;
use tenon_state::{Index, NodeInfo};

#[derive(Clone, Debug)]
pub struct Ownership {
    managed: Vec<ClassKind>,
    observed: Vec<ClassKind>,
    /// A Node with one of these labels was made from a managed class.
    node_labels: Vec<String>,
}

impl Ownership {
    /// `observed` are other provisioners' kinds. Observe mode writes nothing, so it may treat those as its own.
    pub fn new(managed: &[ClassKind], observed: &[ClassKind]) -> Self {
        let label = |class: &ClassKind| NodeClassRef::new(class.group, class.kind, "").label_key();
        Self {
            managed: managed.to_vec(),
            observed: observed.to_vec(),
            node_labels: managed.iter().map(label).collect(),
        }
    }

    pub fn manages(&self, class: &NodeClassRef) -> bool {
        self.managed.iter().any(|kind| kind.matches(class)) || self.only_observes(class)
    }

    pub fn only_observes(&self, class: &NodeClassRef) -> bool {
        self.observed.iter().any(|kind| kind.matches(class))
    }

    pub fn node_labels(&self) -> &[String] {
        &self.node_labels
    }

    pub fn claims<'a>(&'a self, index: &'a Index) -> impl Iterator<Item = &'a Arc<NodeClaim>> {
        index.claims().filter(|claim| self.manages(claim.class()))
    }

    pub fn pools<'a>(&'a self, index: &'a Index) -> impl Iterator<Item = &'a Arc<NodePool>> {
        index.pools().filter(|pool| self.manages(pool.class()))
    }

    /// Whether a Node is Tenon's and has no claim.
    pub fn is_orphaned(&self, index: &Index, node: &NodeInfo) -> bool {
        self.node_labels.iter().any(|key| node.label(key).is_some()) && index.claim_of(node).is_none()
    }
}
