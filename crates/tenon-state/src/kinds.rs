//! The kinds that the index keeps. The controller watches them, and the commands list them.

use k8s_openapi::api::{
    apps::v1 as apps, core::v1 as core, node::v1 as node, policy::v1 as policy, resource::v1 as dra,
    storage::v1 as storage,
};
use tenon_api::{
    CapacityBuffer, Commitment, ControllerStatus, DisruptionPolicy, NodeClaim, NodeOverlay, NodePool,
    ProvisioningRequest,
};

use crate::index::Indexed;

/// When a kind is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requirement {
    Always,
    /// Without its CRD there is no such object.
    IfInstalled,
    /// The roles or the CRDs of earlier releases lack it, and Tenon then does without.
    IfPermitted,
    /// If it is installed, and the feature gate of the kind's name is on.
    IfFeatureGate,
    /// As that, with the gate `ProvisioningRequest`. The roles of earlier releases lack it.
    IfServingRequests,
}

pub trait KindVisitor {
    fn visit<K: Indexed>(&mut self, requirement: Requirement);
}

pub fn for_each_kind(visitor: &mut impl KindVisitor) {
    use Requirement::{Always, IfFeatureGate, IfInstalled, IfPermitted, IfServingRequests};
    visitor.visit::<core::Node>(Always);
    visitor.visit::<NodePool>(Always);
    visitor.visit::<NodeClaim>(Always);
    visitor.visit::<DisruptionPolicy>(IfInstalled);
    visitor.visit::<Commitment>(IfPermitted);
    visitor.visit::<ControllerStatus>(IfPermitted);
    visitor.visit::<NodeOverlay>(IfFeatureGate);
    visitor.visit::<CapacityBuffer>(IfFeatureGate);
    visitor.visit::<core::Namespace>(Always);
    visitor.visit::<core::Pod>(Always);
    visitor.visit::<apps::DaemonSet>(Always);
    visitor.visit::<policy::PodDisruptionBudget>(Always);
    visitor.visit::<core::PersistentVolumeClaim>(Always);
    visitor.visit::<core::PersistentVolume>(Always);
    visitor.visit::<storage::StorageClass>(Always);
    visitor.visit::<storage::CSIDriver>(IfPermitted);
    visitor.visit::<storage::CSINode>(Always);
    visitor.visit::<storage::VolumeAttachment>(Always);
    visitor.visit::<apps::Deployment>(Always);
    visitor.visit::<apps::StatefulSet>(IfPermitted);
    visitor.visit::<core::LimitRange>(IfPermitted);
    visitor.visit::<node::RuntimeClass>(IfPermitted);
    visitor.visit::<dra::DeviceClass>(IfPermitted);
    visitor.visit::<dra::ResourceClaimTemplate>(IfPermitted);
    visitor.visit::<dra::ResourceClaim>(IfPermitted);
    visitor.visit::<dra::ResourceSlice>(IfPermitted);
    visitor.visit::<core::PodTemplate>(IfServingRequests);
    visitor.visit::<ProvisioningRequest>(IfServingRequests);
}
