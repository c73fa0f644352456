//! Where a pod's volumes let it run.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use tenon_api::{Operator, Requirement, names::label};

use crate::{Pod, pod::NodeTerm, pod::node_term};

/// The claims, volumes and storage classes of a cluster.
#[derive(Clone, Debug, Default)]
pub struct Storage {
    /// By `namespace/name`.
    claims: BTreeMap<String, Claim>,
    volumes: BTreeMap<String, Source>,
    classes: BTreeMap<String, Class>,
    /// Grows with each change.
    pub(crate) revision: u64,
}

#[derive(Clone, Debug)]
struct Claim {
    volume: Option<String>,
    class: Option<String>,
    deleting: bool,
    lost: bool,
    /// Only one node can mount it.
    exclusive: bool,
    /// A generic ephemeral volume, which goes with its pod.
    ephemeral: bool,
}

#[derive(Clone, Debug)]
struct Source {
    driver: Option<String>,
    terms: Vec<NodeTerm>,
    /// The values that a volume's affinity leaves no choice of. For a local volume, one is the name of its node.
    pinned_to: Vec<String>,
}

#[derive(Clone, Debug)]
struct Class {
    source: Source,
    waits_for_pod: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodVolumes {
    /// For each volume that has a topology, its alternatives. A node must match one of each.
    pub topologies: Vec<Vec<NodeTerm>>,
    /// The CSI driver and `namespace/name` of each claim.
    pub attachments: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VolumeProblem {
    #[error("PersistentVolumeClaim {0} does not exist")]
    NoClaim(String),
    #[error("PersistentVolumeClaim {0} is being deleted")]
    Deleting(String),
    #[error("PersistentVolumeClaim {0} has lost its volume")]
    Lost(String),
    #[error("PersistentVolumeClaim {0} is not bound and has no StorageClass")]
    Classless(String),
    #[error("PersistentVolumeClaim {0} needs StorageClass {1}, which does not exist")]
    NoClass(String, String),
    #[error(
        "PersistentVolumeClaim {0} is not bound yet, and StorageClass {1} binds without waiting for a node"
    )]
    Immediate(String, String),
}

/// In-tree plugins are served by their CSI drivers, which is where attach limits are published.
fn csi_driver(provisioner: &str) -> String {
    match provisioner {
        "kubernetes.io/azure-disk" => "disk.csi.azure.com",
        other => other,
    }
    .to_owned()
}

impl Storage {
    /// `None` removes the claim. The same goes for volumes and classes.
    pub fn set_claim(&mut self, id: &str, claim: Option<&PersistentVolumeClaim>) {
        self.revision += 1;
        let Some(claim) = claim else { return drop(self.claims.remove(id)) };
        let named = |name: Option<&String>| name.filter(|name| !name.is_empty()).cloned();
        let spec = claim.spec.as_ref();
        let claim = Claim {
            volume: named(spec.and_then(|spec| spec.volume_name.as_ref())),
            class: named(spec.and_then(|spec| spec.storage_class_name.as_ref())),
            exclusive: !spec
                .iter()
                .flat_map(|spec| spec.access_modes.iter().flatten())
                .any(|mode| mode.ends_with("Many")),
            ephemeral: claim.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "Pod"),
            deleting: claim.metadata.deletion_timestamp.is_some(),
            lost: claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Lost"),
        };
        self.claims.insert(id.to_owned(), claim);
    }

    pub fn set_volume(&mut self, name: &str, volume: Option<&PersistentVolume>) {
        self.revision += 1;
        let Some(spec) = volume.and_then(|volume| volume.spec.as_ref()) else {
            return drop(self.volumes.remove(name));
        };
        let required = spec.node_affinity.as_ref().and_then(|affinity| affinity.required.as_ref());
        let mut terms: Vec<NodeTerm> =
            required.iter().flat_map(|r| &r.node_selector_terms).map(node_term).collect();
        // Drivers of local disks each have a key of their own for the node.
        let single = terms
            .iter()
            .flatten()
            .filter(|it| it.operator == Operator::In && it.values.len() == 1 && it.key != label::ZONE);
        let pinned_to =
            single.filter(|_| terms.len() == 1).flat_map(|it| it.values.iter().cloned()).collect();
        if spec.local.is_some() || spec.host_path.is_some() {
            // Such a volume is made anew on the pod's next node.
            terms.iter_mut().for_each(|term| term.retain(|requirement| requirement.key != label::HOSTNAME));
        }
        let in_tree = spec.azure_disk.as_ref().map(|_| csi_driver("kubernetes.io/azure-disk"));
        let driver = spec.csi.as_ref().map(|csi| csi.driver.clone()).or(in_tree);
        self.volumes.insert(name.to_owned(), Source { driver, terms, pinned_to });
    }

    pub fn set_class(&mut self, name: &str, class: Option<&StorageClass>) {
        self.revision += 1;
        let Some(class) = class else { return drop(self.classes.remove(name)) };
        let terms = class.allowed_topologies.iter().flatten().map(|term| {
            let expressions = term.match_label_expressions.iter().flatten();
            expressions.map(|e| Requirement::new(&e.key, Operator::In, &e.values).canonical()).collect()
        });
        let source = Source {
            driver: Some(csi_driver(&class.provisioner)),
            terms: terms.collect(),
            pinned_to: Vec::new(),
        };
        let waits_for_pod = class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer");
        self.classes.insert(name.to_owned(), Class { source, waits_for_pod });
    }

    /// For each node that has data which would be lost with it, the `namespace/name` of one claim of such a volume.
    /// That is so whether or not a pod is using the claim just now.
    pub fn local_claims(&self) -> BTreeMap<&str, &str> {
        let lasting = self.claims.iter().filter(|(_, claim)| !claim.ephemeral && !claim.deleting);
        let bound = lasting.filter_map(|(id, claim)| Some((id, self.volumes.get(claim.volume.as_ref()?)?)));
        bound
            .flat_map(|(id, volume)| volume.pinned_to.iter().map(move |node| (node.as_str(), id.as_str())))
            .collect()
    }

    /// The PersistentVolumes that a pod's claims are bound to.
    pub fn volume_names<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a str> {
        pod.claim_ids().filter_map(|id| self.claims.get(&id)?.volume.as_deref())
    }

    /// The `namespace/name` of a claim that the pod's successor could not mount on another node meanwhile.
    pub fn exclusive_claim(&self, pod: &Pod) -> Option<String> {
        // An ephemeral volume is named after its pod, and the successor gets its own.
        let own = format!("{}-", pod.id());
        pod.claim_ids()
            .find(|id| !id.starts_with(&own) && self.claims.get(id).is_none_or(|claim| claim.exclusive))
    }

    pub fn resolve(&self, pod: &Pod) -> Result<PodVolumes, VolumeProblem> {
        let mut volumes = PodVolumes::default();
        for id in pod.claim_ids() {
            let source = self.source(&id)?;
            if !source.terms.is_empty() {
                volumes.topologies.push(source.terms.clone());
            }
            volumes.attachments.extend(source.driver.clone().map(|driver| (driver, id)));
        }
        Ok(volumes)
    }

    fn source(&self, id: &str) -> Result<&Source, VolumeProblem> {
        let claim = self.claims.get(id).ok_or_else(|| VolumeProblem::NoClaim(id.into()))?;
        if claim.deleting {
            return Err(VolumeProblem::Deleting(id.into()));
        }
        if let Some(volume) = &claim.volume {
            return self
                .volumes
                .get(volume)
                .filter(|_| !claim.lost)
                .ok_or_else(|| VolumeProblem::Lost(id.into()));
        }
        let name = claim.class.as_ref().ok_or_else(|| VolumeProblem::Classless(id.into()))?;
        match self.classes.get(name) {
            Some(class) if class.waits_for_pod => Ok(&class.source),
            Some(_) => Err(VolumeProblem::Immediate(id.into(), name.clone())),
            None => Err(VolumeProblem::NoClass(id.into(), name.clone())),
        }
    }
}
