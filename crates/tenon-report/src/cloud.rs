//! What the read-only commands need to know about a cloud.

use std::path::PathBuf;

use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::Value;
use tenon_api::{Labels, NodeClaim, NodePool, Requirement, validation::Problem};
use tenon_planner::{Catalog, InstanceType, drift::Drift};

use crate::input::FieldError;

/// A kind of node class, and how to read it.
#[derive(Clone, Copy, Debug)]
pub struct ClassApi {
    pub kind: &'static str,
    pub api_version: &'static str,
    pub plural: &'static str,
}

/// Where to read a region's public price list, and where to keep a copy.
#[derive(Clone, Debug)]
pub struct PriceRequest {
    pub endpoint: String,
    pub ca_bundle: Option<PathBuf>,
    pub cache: PathBuf,
}

/// Sentences on where prices are from and how old they are, and on why they may mislead.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    pub note: String,
    pub warning: Option<String>,
}

/// A cloud as far as it can be known without credentials.
pub trait OfflineCloud {
    /// A node class of any of the kinds below.
    type Class: Clone;
    /// The part of a class that decides its catalog. Classes that agree on it share one catalog.
    type CatalogSettings: PartialEq;

    /// A price list, other than the built-in one.
    type Prices;

    /// The kind that Tenon manages.
    const OWN_CLASS: ClassApi;
    /// Other provisioners' kinds. Every version of their group is read, and an unknown field is no error.
    const OTHER_CLASSES: &[ClassApi];
    /// The label that `tenon catalog --family` selects by.
    const FAMILY_LABEL: &str;

    /// Adds the fields that the kind does not have to `unknown`.
    fn read_class(
        kind: &str,
        object: Value,
        unknown: &mut Vec<FieldError>,
    ) -> Result<Self::Class, FieldError>;

    /// The drift that the controller would report for `claim` once its class has changed from `old` to `new`.
    fn class_drift(claim: &NodeClaim, old: &Self::Class, new: &Self::Class) -> Option<Drift>;

    /// Why the controller would find the class not Ready, as far as the class itself and the control plane's version
    /// show it.
    fn class_problem(class: &Self::Class, control_plane: Option<&str>) -> Option<String>;

    /// The control plane's version, if the class's status shows it.
    fn control_plane_version(class: &Self::Class) -> Option<&str>;

    /// What is wrong with a pool on this cloud, beyond [`NodePool::problems`].
    fn pool_problems(pool: &NodePool) -> Vec<Problem>;

    /// What is likely a mistake in a pool and does not stop it.
    fn pool_warnings(pool: &NodePool) -> Vec<Problem>;

    /// Why a size may surprise someone who did not ask for it, worded to follow "Such sizes".
    fn drawback(size: &InstanceType) -> Option<String>;

    /// The requirements of the pool that is assumed when the input has none, and a phrase that describes them.
    fn general_purpose_requirements() -> (Vec<Requirement>, &'static str);

    /// For a class that the input lacks, the defaults of its kind.
    fn catalog_settings(kind: &str, class: Option<&Self::Class>) -> Self::CatalogSettings;

    /// The region's own prices if `request` asks for them, and what to say of the prices either way.
    fn prices(
        region: Option<&str>,
        request: Option<&PriceRequest>,
    ) -> anyhow::Result<(Option<Self::Prices>, Provenance)>;

    /// `nodes` has the labels of the cluster's nodes, which show those that every node of that cluster gets.
    fn builtin_catalog(
        settings: &Self::CatalogSettings,
        region: Option<&str>,
        prices: Option<&Self::Prices>,
        nodes: &[&Labels],
    ) -> Catalog;

    /// Adds what holds for the whole cloud, and so is in no catalog file.
    fn complete_catalog(catalog: &mut Catalog);

    /// What a StorageClass is likely to be, if the input names it but does not have it.
    fn guess_storage_class(name: &str) -> StorageClass;
}
