//! The features that a node declares in `status.declaredFeatures`, and that kube-scheduler requires for some pods.

use std::{fmt, ops::BitOr};

use k8s_openapi::api::core::v1::{Container, PodSpec};

struct Feature {
    name: &'static str,
    /// The minor version of Kubernetes from which a kubelet declares it without being told to.
    default_from: Option<u64>,
    is_used_by: fn(&PodSpec) -> bool,
}

/// Those that bear on scheduling up to Kubernetes 1.37. The others only bear on changes to a running pod.
const FEATURES: [Feature; 3] = [
    Feature {
        name: "RestartAllContainersOnContainerExits",
        default_from: Some(36),
        is_used_by: |spec| {
            let mut rules = containers(spec).flat_map(|it| it.restart_policy_rules.iter().flatten());
            rules.any(|rule| rule.action == "RestartAllContainers")
        },
    },
    Feature {
        name: "UserNamespacesHostNetworkSupport",
        default_from: None,
        is_used_by: |spec| spec.host_network == Some(true) && spec.host_users == Some(false),
    },
    Feature {
        name: "VolumeBindMountOptions",
        default_from: None,
        is_used_by: |spec| {
            let mut mounts = containers(spec).flat_map(|it| it.volume_mounts.iter().flatten());
            mounts.any(|mount| mount.bind_mount_options.as_ref().is_some_and(|options| !options.is_empty()))
        },
    },
];

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten())
}

/// A set of features, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeFeatures(u8);

impl NodeFeatures {
    fn matching(is_member: impl Fn(&Feature) -> bool) -> Self {
        Self(FEATURES.iter().enumerate().map(|(bit, feature)| u8::from(is_member(feature)) << bit).sum())
    }

    pub fn named(names: &[String]) -> Self {
        Self::matching(|feature| names.iter().any(|name| name == feature.name))
    }

    pub fn used_by(spec: &PodSpec) -> Self {
        Self::matching(|feature| (feature.is_used_by)(spec))
    }

    /// What a kubelet with its default feature gates declares, given whether it is at least of a minor version.
    pub fn of_kubelet(is_at_least: impl Fn(u64) -> bool) -> Self {
        Self::matching(|feature| feature.default_from.is_some_and(&is_at_least))
    }

    /// Those of these features that `declared` lacks, if there are any.
    pub fn missing_from(self, declared: Self) -> Option<Self> {
        Some(Self(self.0 & !declared.0)).filter(|missing| missing.0 != 0)
    }
}

impl BitOr for NodeFeatures {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for NodeFeatures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members = FEATURES.iter().enumerate().filter(|(bit, _)| self.0 & (1 << bit) != 0);
        f.write_str(&members.map(|(_, feature)| feature.name).collect::<Vec<_>>().join(" and "))
    }
}
