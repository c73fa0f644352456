//! Where a pod's volumes let it run.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use tenon_api::{Operator, Requirement, names::label};

use crate::{Pod, pod::NodeTerm, pod::node_term};

const DISK_DRIVER: &str = "disk.csi.azure.com";
/// kube-scheduler sets this on an unbound claim once it has chosen the node that the volume is made for.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// The claims, volumes and storage classes of a cluster.
#[derive(Clone, Debug, Default)]
pub struct Storage {
    /// By `namespace/name`.
    claims: BTreeMap<String, Claim>,
    volumes: BTreeMap<String, Volume>,
    classes: BTreeMap<String, Class>,
    /// Grows with each change.
    pub(crate) revision: u64,
}

#[derive(Clone, Debug)]
struct Claim {
    volume: Option<String>,
    class: Option<String>,
    selected_node: Option<String>,
    deleting: bool,
    lost: bool,
    /// Only one node can mount it.
    exclusive: bool,
    /// The pod that owns it, as with a generic ephemeral volume. It is deleted with that pod.
    pod: Option<String>,
}

#[derive(Clone, Debug)]
struct Source {
    driver: Option<String>,
    /// A node must match one term of each list.
    topologies: Vec<Vec<NodeTerm>>,
    disk_type: Option<String>,
}

#[derive(Clone, Debug)]
struct Volume {
    source: Source,
    class: Option<String>,
    /// The values that its affinity lists for any key but the zone. A local volume names its node so.
    hosts: Vec<String>,
    /// Its data is on the node that its pod runs on, whatever its affinity says.
    is_on_node: bool,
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
    /// As the volumes or their StorageClasses spell them.
    pub disk_types: Vec<String>,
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
        "kubernetes.io/azure-disk" => DISK_DRIVER,
        other => other,
    }
    .to_owned()
}

/// The disk driver takes the names of its parameters in any letter case. Other drivers have a `skuName` too, which
/// asks nothing of the node.
fn disk_type(driver: Option<&str>, parameters: Option<&BTreeMap<String, String>>) -> Option<String> {
    let is_type =
        |key: &str| ["skuName", "storageAccountType"].iter().any(|name| key.eq_ignore_ascii_case(name));
    let (_, name) =
        parameters.filter(|_| driver == Some(DISK_DRIVER))?.iter().find(|(key, _)| is_type(key))?;
    Some(name.clone())
}

/// Before node affinity, a volume gave its zones and region as labels. kube-scheduler's VolumeZone plugin still
/// follows those.
fn labelled_topology(volume: &PersistentVolume) -> NodeTerm {
    let labels = volume.metadata.labels.iter().flatten();
    let places = labels.filter(|(key, _)| {
        key.contains("kubernetes.io/") && matches!(label::canonical(key), label::ZONE | label::REGION)
    });
    places.map(|(key, values)| Requirement::new(key, Operator::In, values.split("__")).canonical()).collect()
}

/// The StorageClass that a claim names. The annotation that came before the field still takes precedence.
pub fn storage_class_of(claim: &PersistentVolumeClaim) -> Option<&String> {
    let annotated = claim
        .metadata
        .annotations
        .as_ref()
        .and_then(|all| all.get("volume.beta.kubernetes.io/storage-class"));
    annotated.or_else(|| claim.spec.as_ref()?.storage_class_name.as_ref())
}

impl Claim {
    fn ends_with(&self, pod: &Pod) -> bool {
        self.pod.as_ref() == Some(&pod.name)
    }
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
            class: named(storage_class_of(claim)),
            selected_node: named(claim.metadata.annotations.as_ref().and_then(|all| all.get(SELECTED_NODE))),
            exclusive: !spec
                .iter()
                .flat_map(|spec| spec.access_modes.iter().flatten())
                .any(|mode| mode.ends_with("Many")),
            pod: claim
                .metadata
                .owner_references
                .iter()
                .flatten()
                .find(|it| it.kind == "Pod")
                .map(|it| it.name.clone()),
            deleting: claim.metadata.deletion_timestamp.is_some(),
            lost: claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Lost"),
        };
        self.claims.insert(id.to_owned(), claim);
    }

    pub fn set_volume(&mut self, name: &str, volume: Option<&PersistentVolume>) {
        self.revision += 1;
        let Some((volume, spec)) = volume.and_then(|volume| Some((volume, volume.spec.as_ref()?))) else {
            return drop(self.volumes.remove(name));
        };
        let required = spec.node_affinity.as_ref().and_then(|affinity| affinity.required.as_ref());
        let terms: Vec<NodeTerm> =
            required.iter().flat_map(|r| &r.node_selector_terms).map(node_term).collect();
        // Drivers of local disks each have a key of their own for the node.
        let listed = terms.iter().flatten().filter(|it| it.operator == Operator::In && it.key != label::ZONE);
        let hosts: Vec<_> = listed.flat_map(|it| it.values.iter().cloned()).collect();
        let in_tree = spec.azure_disk.as_ref().map(|_| DISK_DRIVER.to_owned());
        let driver = spec.csi.as_ref().map(|csi| csi.driver.clone()).or(in_tree);
        let attributes = spec.csi.as_ref().and_then(|csi| csi.volume_attributes.as_ref());
        let labelled = Vec::from_iter(Some(labelled_topology(volume)).filter(|term| !term.is_empty()));
        let source = Source {
            topologies: [terms, labelled].into_iter().filter(|terms| !terms.is_empty()).collect(),
            disk_type: disk_type(driver.as_deref(), attributes),
            driver,
        };
        let (class, is_on_node) =
            (spec.storage_class_name.clone(), spec.host_path.is_some() || spec.local.is_some());
        self.volumes.insert(name.to_owned(), Volume { source, class, hosts, is_on_node });
    }

    pub fn set_class(&mut self, name: &str, class: Option<&StorageClass>) {
        self.revision += 1;
        let Some(class) = class else { return drop(self.classes.remove(name)) };
        let terms = class.allowed_topologies.iter().flatten().map(|term| {
            let expressions = term.match_label_expressions.iter().flatten();
            expressions.map(|e| Requirement::new(&e.key, Operator::In, &e.values).canonical()).collect()
        });
        let driver = csi_driver(&class.provisioner);
        let source = Source {
            topologies: Vec::from_iter(Some(terms.collect::<Vec<_>>()).filter(|terms| !terms.is_empty())),
            disk_type: disk_type(Some(&driver), class.parameters.as_ref()),
            driver: Some(driver),
        };
        let waits_for_pod = class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer");
        self.classes.insert(name.to_owned(), Class { source, waits_for_pod });
    }

    /// For each node that has data which would be lost with it, the `namespace/name` of one claim of such a volume.
    /// That is so whether or not a pod is using the claim just now.
    pub fn local_claims(&self) -> BTreeMap<&str, &str> {
        let lasting = self.claims.iter().filter(|(_, claim)| claim.pod.is_none() && !claim.deleting);
        let bound = lasting.filter_map(|(id, claim)| Some((id, self.volumes.get(claim.volume.as_ref()?)?)));
        bound
            .flat_map(|(id, volume)| volume.hosts.iter().map(move |node| (node.as_str(), id.as_str())))
            .collect()
    }

    /// The `namespace/name` of a claim of the pod whose data is on the pod's node, and must outlive the pod.
    pub fn host_path_claim(&self, pod: &Pod) -> Option<String> {
        let is_host_path = |claim: &Claim| {
            let volume = claim.volume.as_ref().and_then(|name| self.volumes.get(name));
            !claim.ends_with(pod) && volume.is_some_and(|volume| volume.is_on_node)
        };
        pod.claim_ids().find(|id| self.claims.get(id).is_some_and(is_host_path))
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

    /// What the pod's volumes ask of a node. For a pod that has a node, that is what its successor's will ask.
    pub fn resolve(&self, pod: &Pod) -> Result<PodVolumes, VolumeProblem> {
        let mut volumes = PodVolumes::default();
        for id in pod.claim_ids() {
            let claim = self.claims.get(&id).ok_or_else(|| VolumeProblem::NoClaim(id.clone()))?;
            let class = claim.class.as_ref().and_then(|name| self.classes.get(name));
            let source = match class.filter(|_| claim.ends_with(pod) && pod.node.is_some()) {
                Some(class) => &class.source,
                None => self.source(&id, claim)?,
            };
            volumes.topologies.extend(source.topologies.iter().cloned());
            if let Some(node) =
                claim.selected_node.as_ref().filter(|_| claim.volume.is_none() && pod.node.is_none())
            {
                volumes.topologies.push(vec![vec![Requirement::equals(label::NODE_NAME, node)]]);
            }
            let of_class = || {
                let volume = self.volumes.get(claim.volume.as_ref()?)?;
                self.classes.get(volume.class.as_ref()?)?.source.disk_type.as_ref()
            };
            volumes.disk_types.extend(source.disk_type.as_ref().or_else(of_class).cloned());
            volumes.attachments.extend(source.driver.clone().map(|driver| (driver, id)));
        }
        Ok(volumes)
    }

    fn source(&self, id: &str, claim: &Claim) -> Result<&Source, VolumeProblem> {
        if claim.deleting {
            return Err(VolumeProblem::Deleting(id.into()));
        }
        if let Some(volume) = &claim.volume {
            let volume = self.volumes.get(volume).filter(|_| !claim.lost);
            return volume.map(|volume| &volume.source).ok_or_else(|| VolumeProblem::Lost(id.into()));
        }
        let name = claim.class.as_ref().ok_or_else(|| VolumeProblem::Classless(id.into()))?;
        match self.classes.get(name) {
            Some(class) if class.waits_for_pod => Ok(&class.source),
            Some(_) => Err(VolumeProblem::Immediate(id.into(), name.clone())),
            None => Err(VolumeProblem::NoClass(id.into(), name.clone())),
        }
    }
}
