//! Where real nodes differ from the catalog's predictions, so that a size that is too small is not bought twice.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use tenon_api::{
    NodeClaim, Resources,
    names::{condition, label},
};
use tenon_planner::{Catalog, DaemonSet, NodeFeatures, Observed, PodShape, devices::Devices};

use crate::node::NodeInfo;

/// What one initialized node showed about its size.
#[derive(Clone, Debug)]
pub(crate) struct Observation {
    size: String,
    node: String,
    /// It is remembered with more devices than its node had, from an earlier node.
    had_fewer_devices: bool,
    /// The observation counts only while the catalog still predicts this allocatable.
    predicted: Resources,
    observed: Observed,
}

impl Observation {
    pub fn of<'a>(
        claim: &NodeClaim,
        node: &NodeInfo,
        daemon_sets: impl Iterator<Item = &'a DaemonSet>,
        devices: &Devices,
    ) -> Option<Self> {
        let status =
            claim.status.as_ref().filter(|status| status.conditions.is_true(condition::INITIALIZED))?;
        let predicted_labels = claim.metadata.labels.as_ref()?;
        // A DaemonSet that selects one host says nothing about the next node of the size.
        let is_unexpected = |shape: &PodShape| {
            let mut requirements = shape.node_selector.iter().chain(shape.required_terms.iter().flatten());
            !shape.selects(predicted_labels)
                && requirements.all(|requirement| {
                    !matches!(requirement.key.as_str(), label::HOSTNAME | label::NODE_NAME)
                })
        };
        let unexpected =
            daemon_sets.filter(|set| set.shape.selects(&node.labels) && is_unexpected(&set.shape));
        let daemon_sets = unexpected.map(|set| set.id.clone()).collect();
        Some(Self {
            size: claim.label(label::INSTANCE_TYPE)?.to_owned(),
            node: node.name.clone(),
            had_fewer_devices: false,
            predicted: (&status.allocatable).into(),
            observed: Observed {
                allocatable: node.allocatable.clone(),
                daemon_sets,
                devices: devices.on_node(&node.name),
            },
        })
    }
}

/// What one initialized node showed about its kubelet and its CSI drivers.
#[derive(Clone, Debug)]
pub(crate) struct Abilities {
    pub joined_at: Option<Timestamp>,
    pub seen_at: Timestamp,
    pub is_drifted: bool,
    pub features: NodeFeatures,
    pub missing_drivers: BTreeSet<String>,
}

/// The observations of nodes that are gone, by pool and size.
#[derive(Debug, Default)]
pub(crate) struct ObservedNodes(BTreeMap<(String, String), Observation>);

impl ObservedNodes {
    pub fn remember(&mut self, pool: String, mut observation: Observation) {
        let key = (pool, observation.size.clone());
        if let Some(earlier) = self.0.get(&key) {
            let (known, seen) = (&earlier.observed.devices, &observation.observed.devices);
            let corrected = known.corrected_by(seen);
            // One node may have lost a GPU. It takes a second to show that the size has fewer.
            let is_same_node = earlier.node == observation.node;
            let is_confirmed = earlier.had_fewer_devices && !is_same_node;
            let is_doubted = corrected.len() < known.len() && !is_confirmed;
            observation.had_fewer_devices = if is_same_node { earlier.had_fewer_devices } else { is_doubted };
            observation.observed.devices = if is_doubted { known.clone() } else { corrected };
        }
        self.0.insert(key, observation);
    }

    pub fn forget_pool(&mut self, pool: &str) {
        self.0.retain(|(of, _), _| of != pool);
    }

    pub fn forget_daemon_set(&mut self, id: &str) {
        for observation in self.0.values_mut() {
            observation.observed.daemon_sets.remove(id);
        }
    }

    /// The corrections for one pool, by size. The observation of a `live` node overrules that of one that is gone.
    pub fn corrections(
        &self,
        pool: &str,
        live: impl Iterator<Item = Observation>,
        catalog: &Catalog,
    ) -> BTreeMap<String, Observed> {
        let past = self.0.range((pool.to_owned(), String::new())..).take_while(|((of, _), _)| of == pool);
        let past = past.map(|(_, observation)| observation.clone());
        // Of the live nodes, the one with the most devices comes last: another may have lost some.
        let mut live: Vec<_> = live.collect();
        live.sort_by_key(|it| it.observed.devices.len());
        let mut corrections = BTreeMap::<String, Observed>::new();
        for Observation { size, predicted, observed, .. } in past.chain(live) {
            if catalog.get(&size).is_some_and(|size| size.allocatable == predicted) {
                let entry = corrections.entry(size).or_default();
                entry.allocatable = observed.allocatable;
                entry.daemon_sets.extend(observed.daemon_sets);
                if !observed.devices.is_empty() {
                    entry.devices = entry.devices.corrected_by(&observed.devices);
                }
            }
        }
        corrections
    }
}
