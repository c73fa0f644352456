//! `AzureNodeClass`, and the controller that checks it against Azure and the cluster.
//!
//! The watch fills `cache`. For each class that changes or is due, `reconcile` asks `step` what to do next, and does
//! it through `resolve` (the checks) or `writes`.

pub mod aks;
mod bootstrap;
mod cache;
mod devices;
mod drift;
mod drift_prediction;
mod hash;
mod image_policy;
mod images;
mod kubelet;
mod linux;
mod local_dns;
mod readiness_prediction;
mod reconcile;
mod reservations;
mod resolve;
mod spec;
mod status;
mod step;
mod version;
mod writes;

pub use self::{
    bootstrap::*,
    devices::DeclaredDevices,
    drift_prediction::predicted_drift,
    hash::HASH_VERSION,
    image_policy::ImagePolicy,
    kubelet::Kubelet,
    linux::*,
    local_dns::*,
    readiness_prediction::predicted_problem,
    reservations::{CapacityReservation, ReservedUnits},
    spec::*,
    status::*,
};
pub(crate) use self::{
    cache::ClassCache,
    drift::{annotations, drift},
    hash::Fingerprint,
    images::{ImageHistory, System, Urn},
    reconcile::ClassController,
    resolve::{CheckFailure, Checks, Resolved, Resolver},
    version::Version,
};

pub const CLASS_KIND: tenon_cloud::ClassKind =
    tenon_cloud::ClassKind { group: "tenon.dev", kind: "AzureNodeClass" };
/// Holds a deleted class until its last claim is gone.
pub const FINALIZER: &str = "tenon.dev/termination";

pub(crate) const DEFAULT_CLUSTER_DNS: &str = "10.0.0.10";

pub mod annotation {
    /// On a class and its claims.
    pub const HASH: &str = "tenon.dev/azurenodeclass-hash";
    pub const HASH_VERSION: &str = "tenon.dev/azurenodeclass-hash-version";
    /// On a claim: the hashed fields as they were, so that drift can say what changed.
    pub const FIELDS: &str = "tenon.dev/azurenodeclass-fields";
    /// On a claim: the version that its node was asked to run.
    pub const KUBERNETES_VERSION: &str = "tenon.dev/kubernetes-version";
}
