//! The kinds of object that the simulated cluster has.

macro_rules! kinds {
    ($($kind:ident $api_version:literal $plural:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind { $($kind),* }

        impl Kind {
            pub const ALL: [Self; [$($plural),*].len()] = [$(Self::$kind),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => stringify!($kind)),* }
            }

            pub fn api_version(self) -> &'static str {
                match self { $(Self::$kind => $api_version),* }
            }

            pub fn plural(self) -> &'static str {
                match self { $(Self::$kind => $plural),* }
            }
        }
    };
}

kinds! {
    Pod "v1" "pods",
    Node "v1" "nodes",
    Namespace "v1" "namespaces",
    PersistentVolume "v1" "persistentvolumes",
    PersistentVolumeClaim "v1" "persistentvolumeclaims",
    ConfigMap "v1" "configmaps",
    Secret "v1" "secrets",
    PodTemplate "v1" "podtemplates",
    LimitRange "v1" "limitranges",
    Event "v1" "events",
    Deployment "apps/v1" "deployments",
    StatefulSet "apps/v1" "statefulsets",
    DaemonSet "apps/v1" "daemonsets",
    Job "batch/v1" "jobs",
    PodDisruptionBudget "policy/v1" "poddisruptionbudgets",
    StorageClass "storage.k8s.io/v1" "storageclasses",
    CSIDriver "storage.k8s.io/v1" "csidrivers",
    CSINode "storage.k8s.io/v1" "csinodes",
    VolumeAttachment "storage.k8s.io/v1" "volumeattachments",
    RuntimeClass "node.k8s.io/v1" "runtimeclasses",
    Lease "coordination.k8s.io/v1" "leases",
    NodePool "karpenter.sh/v1" "nodepools",
    NodeClaim "karpenter.sh/v1" "nodeclaims",
    NodeOverlay "karpenter.sh/v1alpha1" "nodeoverlays",
    CapacityBuffer "autoscaling.x-k8s.io/v1beta1" "capacitybuffers",
    ProvisioningRequest "autoscaling.x-k8s.io/v1" "provisioningrequests",
    DeviceClass "resource.k8s.io/v1" "deviceclasses",
    ResourceClaim "resource.k8s.io/v1" "resourceclaims",
    ResourceClaimTemplate "resource.k8s.io/v1" "resourceclaimtemplates",
    ResourceSlice "resource.k8s.io/v1" "resourceslices",
    DisruptionPolicy "tenon.dev/v1alpha1" "disruptionpolicies",
    Commitment "tenon.dev/v1alpha1" "commitments",
    ControllerStatus "tenon.dev/v1alpha1" "controllerstatuses",
    AzureNodeClass "tenon.dev/v1alpha1" "azurenodeclasses",
}

impl Kind {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    /// The kind, name and subresource in a request's path. The last two may be empty.
    pub(crate) fn route(path: &str) -> Option<(Self, &str, &str)> {
        let parts: Vec<_> = path.split('/').collect();
        let rest = match parts.as_slice() {
            ["", "api", _, rest @ ..] | ["", "apis", _, _, rest @ ..] => rest,
            _ => return None,
        };
        let rest = if rest.len() > 2 && rest[0] == "namespaces" { &rest[2..] } else { rest };
        let kind = Self::ALL.into_iter().find(|kind| Some(&kind.plural()) == rest.first())?;
        let part = |place: usize| rest.get(place).copied().unwrap_or_default();
        Some((kind, part(1), part(2)))
    }
}
