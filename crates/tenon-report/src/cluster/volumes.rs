//! The PersistentVolumeClaims that applying the manifests would create.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec, PodSpec},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ObjectMeta};
use tenon_api::{QuantityError, text};
use tenon_planner::storage_class_of;
use tenon_state::Index;

const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";

#[derive(Default)]
pub struct Volumes {
    classes: BTreeMap<String, StorageClass>,
    /// The namespace and name of each claim that the input has.
    given: BTreeSet<(String, String)>,
    /// The claims that exist in no cluster yet, with the StorageClass that each names.
    future: BTreeMap<(String, String), Option<String>>,
}

/// A claim that is made for each pod, named by putting text around the pod's name.
pub struct ClaimTemplate {
    prefix: String,
    suffix: String,
    class: Option<String>,
}

impl ClaimTemplate {
    pub fn of_stateful_set(claim: PersistentVolumeClaim) -> Self {
        let prefix = format!("{}-", claim.name_any());
        Self { prefix, suffix: String::new(), class: storage_class_of(&claim).cloned() }
    }
}

pub fn ephemeral(spec: Option<&PodSpec>) -> impl Iterator<Item = ClaimTemplate> {
    spec.into_iter().flat_map(|spec| spec.volumes.iter().flatten()).filter_map(|volume| {
        let class =
            volume.ephemeral.as_ref()?.volume_claim_template.as_ref()?.spec.storage_class_name.clone();
        Some(ClaimTemplate { prefix: String::new(), suffix: format!("-{}", volume.name), class })
    })
}

impl Volumes {
    pub fn add_class(&mut self, class: &StorageClass) {
        self.classes.insert(class.name_any(), class.clone());
    }

    pub fn add_claim(&mut self, claim: &PersistentVolumeClaim) {
        let key = (claim.namespace().unwrap_or_default(), claim.name_any());
        let spec = claim.spec.clone().unwrap_or_default();
        if claim.metadata.uid.is_none() && spec.volume_name.is_none_or(|name| name.is_empty()) {
            self.future.insert(key.clone(), storage_class_of(claim).cloned());
        } else {
            self.future.remove(&key);
        }
        self.given.insert(key);
    }

    /// Returns the name of the pod's claim. If the input has that claim, it keeps its volume, and so its zone.
    pub fn add_from_template(&mut self, template: &ClaimTemplate, namespace: &str, pod: &str) -> String {
        let name = format!("{}{pod}{}", template.prefix, template.suffix);
        let key = (namespace.to_owned(), name.clone());
        if !self.given.contains(&key) {
            self.future.insert(key, template.class.clone());
        }
        name
    }

    pub fn add_ephemeral_claims(&mut self, metadata: &ObjectMeta, pod: &str, spec: Option<&PodSpec>) {
        for template in ephemeral(spec) {
            self.add_from_template(&template, metadata.namespace.as_deref().unwrap_or_default(), pod);
        }
    }

    /// Stores the future claims in the index. Returns a note on the StorageClasses that had to be guessed.
    pub fn apply_to(
        &mut self,
        index: &mut Index,
        guess: fn(&str) -> StorageClass,
    ) -> Result<Option<String>, QuantityError> {
        let is_default =
            |class: &&StorageClass| class.annotations().get(DEFAULT_CLASS).is_some_and(|is| is == "true");
        let default =
            self.classes.values().find(is_default).map_or("default".to_owned(), ResourceExt::name_any);
        let mut used = BTreeSet::new();
        for ((namespace, name), class) in std::mem::take(&mut self.future) {
            let class = class.unwrap_or_else(|| default.clone());
            // An empty class asks for a volume that someone makes by hand.
            let storage_class_name = (!class.is_empty()).then(|| copy_name(&class));
            used.extend(Some(class).filter(|class| !class.is_empty()));
            index.apply(PersistentVolumeClaim {
                metadata: ObjectMeta {
                    namespace: Some(namespace),
                    name: Some(name),
                    ..ObjectMeta::default()
                },
                spec: Some(PersistentVolumeClaimSpec { storage_class_name, ..Default::default() }),
                status: None,
            })?;
        }
        for name in &used {
            let mut copy = self.classes.get(name).cloned().unwrap_or_else(|| guess(name));
            copy.metadata.name = Some(copy_name(name));
            copy.volume_binding_mode = Some("WaitForFirstConsumer".to_owned());
            index.apply(copy)?;
        }
        used.retain(|name| !self.classes.contains_key(name));
        let described = |name: &String| {
            let StorageClass { provisioner, parameters, .. } = guess(name);
            format!(
                "{name} ({})",
                text::list([provisioner].into_iter().chain(parameters.unwrap_or_default().into_values()), 2)
            )
        };
        let guesses = text::list(used.iter().map(described), 5);
        Ok((!used.is_empty())
            .then(|| format!("Assumed StorageClasses that are not in the input: {guesses}.")))
    }
}

/// The planner does not place a pod whose claim is unbound, unless the class is `WaitForFirstConsumer`. A future
/// claim will be bound in time whatever its class, so it is given a copy of the class that has that mode.
fn copy_name(class: &str) -> String {
    format!("{class} (planned)")
}
